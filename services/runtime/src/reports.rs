//! Answers that change nothing: the log, what to compare, and the status.

use std::collections::HashMap;
use std::sync::Arc;

use sandkeep_protocol::runtime::{Between, Compare, Compared, Condition, Log, Status, Step};
use sandkeep_protocol::snapshot::{Guards, Inspect};
use sandkeep_protocol::{capped, encode};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Scope, Span, StepId, Stretch, Undone};
use sandkeep_tree::Dir;
use sandkeep_types::{Result, RunId, SandboxId, Version};

use crate::Runtime;
use crate::desk::Desk;
use crate::timeline::{CallRecord, Timeline};

const PAGE_STEPS: usize = 1000;
const PAGE_BYTES: usize = 512 << 10;

impl Runtime {
    /// The past can be read whatever has become of the workspace.
    async fn look<'a>(&'a self, link: &'a Link, sandbox: SandboxId) -> Result<Desk<'a>> {
        let desk = self.hold(link, sandbox).await?;
        if let Err(error) = desk.settle().await {
            tracing::warn!(%sandbox, "{error}");
        }
        Ok(desk)
    }

    pub async fn log(self: Arc<Self>, link: Link, call: Log) -> Result<Vec<Step>> {
        let desk = self.look(&link, call.sandbox).await?;
        // The guard writes its own events.
        if call.skip == 0 {
            self.timelines.catch_up(&link).await?;
        }
        let page = |timeline: &Timeline| -> Result<_> {
            let run = call.run.as_deref().map(|id| timeline.run_by_prefix(id)).transpose()?;
            Ok(steps(timeline, run).skip(call.skip as usize).take(PAGE_STEPS).collect::<Vec<_>>())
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
        let desk = self.look(&link, call.sandbox).await?;
        let (history, mut scope) = (desk.timeline(Timeline::history).await?, Scope::default());
        let version = async |name| desk.find(Some(name)).await.map(|found| found.snapshot.version);
        let span = match call.between {
            Between::LastRun => match history.last_run() {
                Some(span) => span,
                None => return Ok(None),
            },
            Between::StepEndingAt(name) => {
                let stretch = history.step_ending_at(desk.version_named(name).await?)?.stretch;
                scope = stretch.scope;
                stretch.span
            }
            Between::SnapshotAndNow(from) => Span { from: version(from).await?, to: Version::NOW },
            Between::Snapshots(from, to) => {
                Span { from: version(from).await?, to: version(to).await? }
            }
        };
        let now = desk.now_if_needed(&[span]).await?;
        Ok(desk.kept_trees(&[span], now).await?.pop().map(|trees| Compared { trees, scope }))
    }

    pub async fn status(self: Arc<Self>, link: Link, call: Status) -> Result<Condition> {
        let desk = self.enter(&link, call.sandbox).await?;
        let present = desk.scan(false).await?;
        let (tree, workspace) = (present.scanned.tree, desk.sandbox().workspace.clone());
        let waiting = desk.timeline(Timeline::set_aside).await?;
        let kept = desk.trees(&waiting.values().copied().collect::<Vec<_>>(), None).await?;
        let waiting = waiting.into_iter().zip(kept).filter(|(_, trees)| trees.is_some());
        Ok(Condition {
            inspected: link.call(Inspect { tree }).await?,
            guards: link.call(Guards { workspace, tree, protected: call.protected }).await?,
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
        self.require_in_place()?;
        Ok(Some(self.scan(false).await?.scanned.tree))
    }
}

/// Without their trees. What an agent's run did beside its calls comes in a last, empty step.
fn steps(timeline: &Timeline, only: Option<RunId>) -> impl Iterator<Item = Step> {
    let runs: HashMap<_, _> = timeline.runs.iter().map(|run| (run.id, run)).collect();
    let applies: HashMap<_, _> = (timeline.restores.iter())
        .filter_map(|one| match &one.restore.action {
            Action::Apply { name, .. } => Some((one.restore.as_run()?, (one.time, name))),
            _ => None,
        })
        .collect();
    let mut all = timeline.history().steps();
    all.extend(timeline.runs.iter().filter(|run| run.service || !run.calls.is_empty()).map(
        |run| {
            let span = Span { from: run.span().to, to: run.span().to };
            let (id, stretch) =
                (StepId { run: run.id, call: None }, Stretch { span, scope: Scope::default() });
            sandkeep_timeline::Step { id, stretch, claimed: false, undone: Undone::No }
        },
    ));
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
