//! Answers that change nothing: the log, what to compare, and the status.

use std::collections::HashMap;
use std::sync::Arc;

use sandkeep_protocol::event::ToolDenied;
use sandkeep_protocol::runtime::{
    Between, Compare, Compared, Condition, Log, Sandbox, Status, Step,
};
use sandkeep_protocol::snapshot::{Find, Guards, Inspect, Manifest};
use sandkeep_protocol::{capped, encode};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Scope, Span, StepId, Stretch, Undone};
use sandkeep_tree::Dir;
use sandkeep_types::{Error, Result, RunId, SandboxId, Version};

use crate::Runtime;
use crate::desk::Desk;
use crate::timeline::{CallRecord, RunRecord, Timeline};

/// The first pages are small, so that they come at once.
const PAGE_STEPS: [usize; 2] = [32, 1000];
const PAGE_BYTES: usize = 512 << 10;

impl Runtime {
    /// The past can be read whatever has become of the workspace.
    pub async fn look<'a>(&'a self, link: &'a Link, sandbox: SandboxId) -> Result<Desk<'a>> {
        let desk = self.hold(link, sandbox).await?;
        if let Err(error) = desk.settle().await {
            tracing::warn!(%sandbox, "{error}");
        }
        Ok(desk)
    }

    pub async fn log(self: Arc<Self>, link: Link, call: Log) -> Result<Vec<Step>> {
        let desk = self.look(&link, call.sandbox).await?;
        if call.skip == 0 {
            self.timelines.hear_of::<ToolDenied>(&link, call.sandbox).await?;
        }
        let page = |timeline: &Timeline| -> Result<_> {
            let run = call.run.as_deref().map(|id| timeline.run_by_prefix(id)).transpose()?;
            Ok(page(timeline, run, call.skip as usize))
        };
        let mut steps = desk.timeline(page).await??;
        let span = |step: &Step| Span { from: step.from, to: step.version.unwrap_or(Version::NOW) };
        let spans: Vec<_> = steps.iter().map(span).collect();
        let now = desk.now_if_needed(&spans).await.unwrap_or_default();
        for (step, trees) in steps.iter_mut().zip(desk.trees(&spans, now).await?) {
            step.trees = trees;
        }
        for (step, changed) in steps.iter_mut().zip(desk.container_changes(&spans).await?) {
            step.container = changed;
        }
        let mut size = 0;
        steps.retain(|step| {
            size += encode(step).map_or(0, |bytes| bytes.len());
            size < PAGE_BYTES
        });
        Ok(steps)
    }

    pub async fn compare(self: Arc<Self>, link: Link, call: Compare) -> Result<Option<Compared>> {
        let Compare { sandbox, between } = call;
        let whole = |trees| Ok(Some(Compared { trees, scope: Scope::default() }));
        let named = async |name: String| match self.fork_named(&link, sandbox, &name).await? {
            Some([_, present]) => Ok(present),
            None => link.call(Find { sandbox, name: Some(name) }).await.map(|it| it.snapshot.tree),
        };
        let step = match between {
            Between::Snapshots(from, to) => return whole([named(from).await?, named(to).await?]),
            Between::SnapshotAndNow(from) => {
                if let Some(trees) = self.fork_named(&link, sandbox, &from).await? {
                    return whole(trees);
                }
                let desk = self.look(&link, sandbox).await?;
                return whole([desk.find(Some(from)).await?.snapshot.tree, desk.now().await?]);
            }
            Between::StepEndingAt(name) => Some(name),
            Between::LastRun => None,
        };
        let desk = self.look(&link, sandbox).await?;
        let history = desk.timeline(Timeline::history).await?;
        let Stretch { span, scope } = match (step, history.last_run()) {
            (Some(name), _) => history.step_ending_at(desk.version_named(name).await?)?.stretch,
            (None, Some(span)) => Stretch { span, scope: Scope::default() },
            (None, None) => return Ok(None),
        };
        let now = desk.now_if_needed(&[span]).await?;
        Ok(desk.kept_trees(&[span], now).await?.pop().map(|trees| Compared { trees, scope }))
    }

    /// The trees that a fork began with and has now. It comes before the start of a snapshot's id,
    /// which a fork named `a` would be one time in sixteen.
    async fn fork_named(&self, link: &Link, of: SandboxId, name: &str) -> Result<Option<[Dir; 2]>> {
        let is_it = |one: &Sandbox| !one.destroyed && one.name.as_str() == name;
        let fork = self.local_entries(link, is_it).await?.pop();
        let Some(fork) = fork.filter(|_| name.parse::<Version>().is_err()) else { return Ok(None) };
        let desk = self.look(link, fork.sandbox.id).await?;
        let Some((_, first)) = desk.timeline(Timeline::origin).await? else { return Ok(None) };
        let found = link.call(Find { sandbox: of, name: Some(name.into()) }).await;
        if let Ok(Manifest { snapshot, .. }) = found
            && snapshot.label.is_some_and(|label| label.as_str() == name)
        {
            let version = snapshot.version;
            return Err(Error::refused(format!(
                "{name} is both a fork and the label of {version}"
            ))
            .hint(format!("give {version}; or for the fork, `sandkeep -n {name} diff v1`")));
        }
        Ok(Some([first, desk.now().await?]))
    }

    pub async fn status(self: Arc<Self>, link: Link, call: Status) -> Result<Condition> {
        let desk = self.enter(&link, call.sandbox).await?;
        let present = desk.scan(false).await?;
        let (tree, workspace) = (present.scanned.tree, desk.sandbox().workspace.clone());
        let waiting = desk.timeline(Timeline::set_aside).await?;
        let kept = desk.trees(&waiting.values().copied().collect::<Vec<_>>(), None).await?;
        let waiting = waiting.into_iter().zip(kept).filter(|(_, trees)| trees.is_some());
        let Status { protected, hooks_paths, .. } = call;
        let guards = Guards { workspace, tree, protected, hooks_paths, brokered: false };
        Ok(Condition {
            inspected: link.call(Inspect { tree }).await?,
            guards: link.call(guards).await?.guards,
            scanned: present.scanned,
            policy: present.policy,
            live_runs: desk.open_runs().await?.iter().map(|open| open.started.run).collect(),
            set_aside: capped(waiting.map(|((path, _), _)| path)),
        })
    }
}

impl Desk<'_> {
    async fn now_if_needed(&self, spans: &[Span]) -> Result<Option<Dir>> {
        if spans.iter().all(|span| span.to != Version::NOW) {
            return Ok(None);
        }
        self.now().await.map(Some)
    }

    async fn now(&self) -> Result<Dir> {
        self.require_in_place()?;
        Ok(self.scan(false).await?.scanned.tree)
    }
}

/// No run has a bearing on a step that ended before it began, so an early page needs only early runs.
fn page(timeline: &Timeline, only: Option<RunId>, skip: usize) -> Vec<Step> {
    let size = skip.clamp(PAGE_STEPS[0], PAGE_STEPS[1]);
    let mut count = if only.is_some() { usize::MAX } else { skip.saturating_add(2 * size) };
    loop {
        let (early, later) = timeline.runs.split_at(count.min(timeline.runs.len()));
        let is_final = |step: &Step| {
            later.first().is_none_or(|next| step.version.is_some_and(|to| to < next.opening))
        };
        let page: Vec<_> =
            steps(timeline, early, only).take_while(is_final).skip(skip).take(size).collect();
        if page.len() == size || later.is_empty() {
            return page;
        }
        count = count.saturating_mul(4);
    }
}

/// Without their trees. What an agent's run did beside its calls comes in a last, empty step.
fn steps(timeline: &Timeline, of: &[RunRecord], only: Option<RunId>) -> impl Iterator<Item = Step> {
    let runs: HashMap<_, _> = of.iter().map(|run| (run.id, run)).collect();
    let applies: HashMap<_, _> = (timeline.restores.iter())
        .filter_map(|one| match &one.restore.action {
            Action::Apply { name, .. } => Some((one.restore.as_run()?, (one.time, name))),
            _ => None,
        })
        .collect();
    let mut all = timeline.history_of(of).steps();
    all.extend(of.iter().filter(|run| run.service || !run.calls.is_empty()).map(|run| {
        let span = Span { from: run.span().to, to: run.span().to };
        let (id, stretch) =
            (StepId { run: run.id, call: None }, Stretch { span, scope: Scope::default() });
        sandkeep_timeline::Step { id, stretch, claimed: false, undone: Undone::No }
    }));
    all.sort_by_key(|step| (step.stretch.span.to, step.stretch.span.from));
    all.retain(|step| only.is_none_or(|run| run == step.id.run));
    all.into_iter().filter_map(move |step| {
        let (StepId { run: id, call }, Stretch { span, scope }) = (step.id, step.stretch);
        let run = runs.get(&id);
        let (started_at, command) = match run {
            Some(run) => (run.time, run.command.clone()),
            None => {
                let (time, fork) = applies.get(&id)?;
                (*time, ["sandkeep", "apply", fork.as_str()].map(String::from).into())
            }
        };
        let mut described = Step {
            run: id,
            command,
            tool: None,
            argument: None,
            started_at,
            exit_code: run.map_or(Some(0), |run| run.finished.as_ref()?.exit_code),
            from: span.from,
            version: Some(span.to).filter(|to| *to != Version::NOW),
            claimed: step.claimed,
            undone: step.undone,
            set_aside: Vec::new(),
            denied: Vec::new(),
            denied_tools: Vec::new(),
            scope,
            trees: None,
            container: Vec::new(),
        };
        match (run, call) {
            (Some(run), Some(call)) => {
                let CallRecord { started, time, denied, .. } = run.calls.get(call as usize)?;
                (described.tool, described.argument) =
                    (Some(started.tool.clone()), Some(started.argument.clone()));
                (described.started_at, described.exit_code) = (*time, None);
                described.denied.clone_from(denied);
            }
            (Some(run), None) if step.claimed || span.from == span.to => {
                described.set_aside =
                    run.finished.iter().flat_map(|end| end.set_aside.clone()).collect();
                (described.denied, described.denied_tools) =
                    (run.denied.clone(), run.denied_tools.clone());
            }
            _ => {}
        }
        Some(described)
    })
}

#[cfg(test)]
mod tests {
    use sandkeep_protocol::event::{RunFinished, StepStarted};
    use sandkeep_types::{RelPath, Timestamp};

    use super::*;

    /// Services, plain runs and agents' runs, up to three at a time. The last ones are still open.
    fn random_timeline(seed: u64) -> Timeline {
        let (mut random, mut timeline) = (fastrand::Rng::with_seed(seed), Timeline::default());
        let (mut open, time) = (Vec::new(), Timestamp::now());
        for version in (1..1200).map(Version) {
            let chosen = random.usize(..3);
            let Some(run) = open.get(chosen).map(|at: &usize| &mut timeline.runs[*at]) else {
                open.push(timeline.runs.len());
                let (command, calls, denied, denied_tools, finished) = Default::default();
                let (id, service, opening) =
                    (RunId::random().unwrap(), random.u8(..9) == 0, version);
                timeline.runs.push(RunRecord {
                    id,
                    command,
                    time,
                    service,
                    opening,
                    finished,
                    calls,
                    denied,
                    denied_tools,
                });
                continue;
            };
            if random.bool() && !run.service {
                let (key, tool, argument, closing, denied) = Default::default();
                let paths = random.bool().then(|| vec![RelPath::root().join("edited")]);
                let call = run.calls.len() as u32;
                let started =
                    StepStarted { run: run.id, call, key, tool, argument, paths, version };
                run.calls.push(CallRecord { started, time, closing, denied });
            } else if !run.service || random.u8(..30) == 0 {
                let (end, exit_code, duration, files, git_files) = Default::default();
                let (set_aside, shared, late, damaged, container) = Default::default();
                run.finished = Some(RunFinished {
                    run: run.id,
                    end,
                    exit_code,
                    duration,
                    version,
                    files,
                    git_files,
                    set_aside,
                    shared,
                    late,
                    damaged,
                    container,
                });
                open.remove(chosen);
            }
        }
        timeline
    }

    #[test]
    fn the_pages_add_up_to_the_log_of_the_whole_history() {
        for timeline in (0..8).map(random_timeline) {
            let mut paged = Vec::new();
            while let next @ [_, ..] = &*page(&timeline, None, paged.len()) {
                paged.extend_from_slice(next);
            }
            let whole: Vec<_> = steps(&timeline, &timeline.runs, None).collect();
            assert!(timeline.runs.len() > 4 * PAGE_STEPS[0]);
            assert!(encode(&paged).unwrap() == encode(&whole).unwrap());
        }
    }
}
