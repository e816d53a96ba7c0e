//! Answers that change nothing: the log, what to compare, and the status.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use sandkeep_protocol::event::ToolDenied;
use sandkeep_protocol::moves::CompareFork;
use sandkeep_protocol::runtime::{
    Between, Compare, Compared, Condition, InspectSandbox, Log, Sandbox, Step,
};
use sandkeep_protocol::snapshot::{Find, Guards, Inspect, Manifest};
use sandkeep_protocol::{CallOutcome, encode};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, RecordedPiece, Scope, Span, StepId, Stretch, Undone};
use sandkeep_tree::Dir;
use sandkeep_types::{Error, ErrorKind, Result, RunId, SandboxId, SandboxName, Version};

use crate::Runtime;
use crate::journals::Unrecorded;
use crate::locked_sandbox::LockedSandbox;
use crate::pieces::{bare, ends};
use crate::timeline::{CallRecord, RunRecord, Timeline};
use crate::transfer::Origin;

/// The first pages are small, so that they come at once.
const PAGE_STEPS: [usize; 2] = [32, 1000];
const PAGE_BYTES: usize = 512 << 10;

/// A step without its trees, and its pieces unless its writer is unknown.
type Listed = (Step, Option<Vec<RecordedPiece>>);

impl Runtime {
    /// The past can be read whatever has become of the workspace.
    pub async fn look<'a>(
        &'a self,
        link: &'a Link,
        sandbox: SandboxId,
    ) -> Result<LockedSandbox<'a>> {
        let locked = self.hold(link, sandbox).await?;
        if let Err(error) = locked.settle().await {
            tracing::warn!(%sandbox, "{error}");
        }
        Ok(locked)
    }

    pub async fn log(self: Arc<Self>, link: Link, call: Log) -> Result<Vec<Step>> {
        let locked = self.look(&link, call.sandbox).await?;
        if call.skip == 0 {
            self.timelines.hear_of::<ToolDenied>(&link, call.sandbox).await?;
        }
        let only = |all: &Timeline| call.run.as_deref().map(|id| all.run_by_prefix(id)).transpose();
        let only = locked.timeline(only).await??;
        let mut found = locked.timeline(|all| page(all, only, &call, &Vec::new())).await?;
        let (live, mut now) = (locked.brokered_runs().await?, None);
        if found.iter().any(|(step, _)| step.version.is_none() || live.contains(&step.run))
            && let Ok((present, unrecorded)) = locked.scan_with_pieces().await
        {
            now = Some(present.scanned.tree);
            found = locked.timeline(|all| page(all, only, &call, &unrecorded)).await?;
        }
        let mut steps = locked.with_trees(found, now).await?;
        let mut size = 0;
        steps.retain(|step| {
            size += encode(step).map_or(0, |bytes| bytes.len());
            size < PAGE_BYTES
        });
        Ok(steps)
    }

    pub async fn compare(self: Arc<Self>, link: Link, call: Compare) -> Result<Option<Compared>> {
        let Compare { sandbox, between } = call;
        let whole = |trees: [Dir; 2]| {
            Ok(Some(Compared { trees, scope: Scope::default(), rules: trees[0] }))
        };

        let named = async |name: String| match self.fork_named(&link, sandbox, &name).await? {
            Some([_, present]) => Ok(present),
            None => link.call(Find { sandbox, name: Some(name) }).await.map(|it| it.snapshot.tree),
        };
        let (step, turn) = match between {
            Between::Snapshots(from, to) => return whole([named(from).await?, named(to).await?]),
            Between::SnapshotAndNow(from) => {
                if let Some(trees) = self.fork_named(&link, sandbox, &from).await? {
                    return whole(trees);
                }
                let locked = self.look(&link, sandbox).await?;
                let snapshot = locked.find(Some(from)).await?.snapshot;
                if !locked.timeline(|all| all.has_lost_roots(snapshot.version)).await? {
                    locked.cover(snapshot.roots);
                }
                return whole([snapshot.tree, locked.now().await?]);
            }
            Between::StepEndingAt(name) => (Some(name), None),
            Between::LastRun => (None, None),
            Between::Turn(number) => (None, Some(number)),
        };
        let locked = self.look(&link, sandbox).await?;
        let version = match step {
            Some(name) => Some(locked.version_named(name).await?),
            None => None,
        };
        let find = |all: &Timeline, unrecorded: &Unrecorded| -> Result<_> {
            let since = match turn {
                Some(number) => all.turn(number)?.opening,
                None => version
                    .or_else(|| Some(all.runs.iter().rfind(|run| !run.service)?.opening))
                    .unwrap_or(Version(0)),
            };
            let history = all.history_of(all.runs_since(since), unrecorded);
            if let Some(version) = version {
                let step = history.step_ending_at(version)?;
                return Ok(Some((step.id.run, step.stretch, step.pieces)));
            }
            let whole = |span| Stretch { span, scope: Scope::default() };
            if let Some(number) = turn {
                let (run, span) = all.span_of(all.turn(number)?);
                let is_within =
                    |piece: &RecordedPiece| piece.span.to > span.from && piece.span.from < span.to;
                let pieces = history.run(run).and_then(|run| run.pieces.clone());
                return Ok(Some((
                    run,
                    whole(span),
                    pieces.map(|all| all.into_iter().filter(is_within).collect()),
                )));
            }
            Ok(history.last_run().map(|run| (run.id, whole(run.span), run.pieces.clone())))
        };
        let (mut found, mut now) = (locked.timeline(|all| find(all, &Vec::new())).await??, None);
        if let Some((run, Stretch { span, .. }, _)) = &found
            && (span.to == Version::NOW || locked.brokered_runs().await?.contains(run))
        {
            let (present, unrecorded) = locked.scan_with_pieces().await?;
            now = Some(present.scanned.tree);
            found = locked.timeline(|all| find(all, &unrecorded)).await??;
        }
        let Some((run, Stretch { span, scope }, pieces)) = found else { return Ok(None) };
        let trees = match pieces {
            None => locked.kept_trees(&[span], now).await?.pop(),
            Some(pieces) => {
                locked.require_kept(&pieces).await?;
                locked.combined(&bare(&pieces)).await?
            }
        };
        let opening =
            locked.timeline(|all| all.run(run).map(|run| run.opening)).await?.unwrap_or(span.from);
        let rules = locked.kept([opening]).await?.tree(opening);
        // With no rules from before the run, nothing is taken for ignored.
        let rules =
            rules.map_or_else(|| sandkeep_tree::write_dir(&sandkeep_tree::Discard, 0, &[]), Ok)?;
        Ok(trees.map(|trees| Compared { trees, scope, rules }))
    }

    /// The trees that a fork began with and has now. It comes before the start of a snapshot's id,
    /// which a fork named `a` would be one time in sixteen.
    async fn fork_named(&self, link: &Link, of: SandboxId, name: &str) -> Result<Option<[Dir; 2]>> {
        let (Err(_), Ok(as_name)) = (name.parse::<Version>(), name.parse::<SandboxName>()) else {
            return Ok(None);
        };
        // Each owner has their own names.
        let owner = self.known(link, of).await?.and_then(|entry| entry.sandbox.owner);
        let is_it = |one: &Sandbox| !one.destroyed && one.name == as_name && one.owner == owner;
        self.refresh(link).await?;
        let Some(fork) = self.entries(link, is_it).await?.pop().map(|it| it.sandbox) else {
            return Ok(None);
        };
        let (is_here, there) = (self.is_home_of(link, &fork), link.on(&fork.node));
        let trees = match is_here {
            true => self.trees_of_fork(link, fork.id).await?,
            false => there.call(CompareFork { fork: fork.id }).await?,
        };
        let Some(trees) = trees else { return Ok(None) };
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
        if !is_here {
            Origin::Node(there).fetch(link, trees.into()).await?;
        }
        Ok(Some(trees))
    }

    async fn trees_of_fork(&self, link: &Link, fork: SandboxId) -> Result<Option<[Dir; 2]>> {
        let locked = self.look(link, fork).await?;
        let Some((_, first)) = locked.timeline(Timeline::origin).await? else { return Ok(None) };
        Ok(Some([first, locked.now().await?]))
    }

    pub async fn compare_fork(
        self: Arc<Self>,
        link: Link,
        call: CompareFork,
    ) -> Result<Option<[Dir; 2]>> {
        self.trees_of_fork(&link, call.fork).await
    }

    pub async fn status(self: Arc<Self>, link: Link, call: InspectSandbox) -> Result<Condition> {
        let locked = self.enter_with(&link, call.sandbox, &call.roots).await?;
        let present = locked.scan(false).await?;
        let (tree, workspace) = (present.scanned.tree, locked.sandbox().workspace.clone());
        let InspectSandbox { protected, hooks_paths, .. } = call;
        let guards = Guards { workspace, tree, protected, hooks_paths, brokered: false };
        Ok(Condition {
            inspected: link.call(Inspect { tree }).await?,
            guards: link.call(guards).await?.guards,
            scanned: present.scanned,
            policy: present.policy,
            live_runs: locked.open_runs().await?.iter().map(|open| open.started.run).collect(),
            set_aside: locked.acceptable().await?,
        })
    }
}

impl LockedSandbox<'_> {
    /// Fills in each step's trees, and what it changed of the container.
    async fn with_trees(&self, found: Vec<Listed>, now: Option<Dir>) -> Result<Vec<Step>> {
        let span = |step: &Step| Span { from: step.from, to: step.version.unwrap_or(Version::NOW) };
        let spans: Vec<_> = found.iter().map(|(step, _)| span(step)).collect();
        let mut versions: Vec<_> = spans.iter().flat_map(|span| [span.from, span.to]).collect();
        versions.extend(found.iter().filter_map(|(_, pieces)| pieces.as_deref()).flat_map(ends));
        let opening = |all: &Timeline| {
            HashMap::from_iter(
                all.runs_since(spans.iter().map(|span| span.from).min().unwrap_or(Version::NOW))
                    .iter()
                    .take_while(|run| spans.iter().any(|span| run.opening <= span.to))
                    .map(|run| (run.id, run.opening)),
            )
        };
        let openings: HashMap<_, _> = self.timeline(opening).await?;
        versions.extend(openings.values());
        let mut prompts = HashMap::new();
        let (kept, mut steps) = (self.kept(versions).await?, Vec::new());
        for ((step, pieces), container) in
            found.into_iter().zip(self.container_changes(&spans).await?)
        {
            let (from, to) = (kept.tree(step.from), step.version.map_or(now, |to| kept.tree(to)));
            let trees = match pieces.as_deref() {
                None => from.zip(to).map(Into::into),
                Some([]) => to.or(from).map(|tree| [tree; 2]),
                Some(pieces) if !pieces.iter().all(|piece| kept.has(piece)) => None,
                Some(pieces) => match self.combined(&bare(pieces)).await {
                    // The other steps show what can still be had.
                    Err(error) if error.kind == ErrorKind::Damaged => None,
                    combined => combined?,
                },
            };
            let stored = pieces.as_deref().filter(|_| trees.is_some()).unwrap_or_default();
            let not_covered = self.uncovered(stored, true).await.unwrap_or_default();
            let rules = openings.get(&step.run).and_then(|opening| kept.tree(*opening));
            let read =
                |turn| self.runtime.read_prompt(self.sandbox().id, turn).map(|it| it.first_line());
            let prompt = step
                .turn
                .and_then(|turn| prompts.entry(turn).or_insert_with(|| read(turn)).clone());
            steps.push(Step { rules, prompt, trees, container, not_covered, ..step });
        }
        Ok(steps)
    }

    async fn now(&self) -> Result<Dir> {
        self.require_in_place()?;
        Ok(self.scan(false).await?.scanned.tree)
    }
}

/// No run has a bearing on a step that ended before it began, so an early page needs only early runs.
fn page(
    timeline: &Timeline,
    only: Option<RunId>,
    call: &Log,
    unrecorded: &Unrecorded,
) -> Vec<Listed> {
    let skip = call.skip as usize;
    let size = skip.clamp(PAGE_STEPS[0], PAGE_STEPS[1]);
    if let Some(first) =
        call.newest.and_then(|count| timeline.runs.iter().rev().nth(count as usize))
    {
        let is_recent = |(step, _): &Listed| step.version.is_none_or(|to| to >= first.opening);
        let recent = steps(timeline, timeline.runs_since(first.opening), only, unrecorded);
        return recent.filter(is_recent).skip(skip).take(size).collect();
    }
    let mut count = if only.is_some() { usize::MAX } else { skip.saturating_add(2 * size) };
    loop {
        let (early, later) = timeline.runs.split_at(count.min(timeline.runs.len()));
        let is_final = |(step, _): &Listed| {
            later.first().is_none_or(|next| step.version.is_some_and(|to| to < next.opening))
        };
        let page: Vec<_> = steps(timeline, early, only, unrecorded)
            .take_while(is_final)
            .skip(skip)
            .take(size)
            .collect();
        if page.len() == size || later.is_empty() {
            return page;
        }
        count = count.saturating_mul(4);
    }
}

/// What a service or an agent's run did beside its calls comes in a last step, which may be empty.
fn steps(
    timeline: &Timeline,
    of: &[RunRecord],
    only: Option<RunId>,
    unrecorded: &Unrecorded,
) -> impl Iterator<Item = Listed> {
    let runs: HashMap<_, _> = of.iter().map(|run| (run.id, run)).collect();
    let applies: HashMap<_, _> = (timeline.restores.iter())
        .filter_map(|one| match &one.restore.action {
            Action::Apply { name, .. } => Some((one.restore.as_run()?, (one.time, name))),
            _ => None,
        })
        .collect();
    let mut all = timeline.history_of(of, unrecorded).steps();
    let own = all.iter().filter(|step| step.pieces.is_some() && step.id.call.is_none());
    let have_own: HashSet<_> = own.map(|step| step.id.run).collect();
    let others = of.iter().filter(|run| !have_own.contains(&run.id));
    all.extend(others.filter(|run| run.service || !run.calls.is_empty()).map(|run| {
        let span = Span { from: run.span().to, to: run.span().to };
        let (id, stretch) =
            (StepId { run: run.id, call: None }, Stretch { span, scope: Scope::default() });
        let pieces = run.pieces.as_ref().map(|_| Vec::new());
        sandkeep_timeline::HistoryStep { id, stretch, claimed: false, undone: Undone::No, pieces }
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
            writer_unknown: run.is_some() && step.pieces.is_none(),
            undone: step.undone,
            set_aside: Vec::new(),
            denied: Vec::new(),
            denied_tools: Vec::new(),
            scope,
            trees: None,
            turn: None,
            prompt: None,
            outcome: CallOutcome::Done,
            rules: None,
            container: Vec::new(),
            not_covered: Vec::new(),
        };
        let turns = run
            .iter()
            .flat_map(|run| &run.turns)
            .filter_map(|number| timeline.turns.get(*number).ok());
        described.turn = match (call, run) {
            (Some(call), _) => turns.take_while(|turn| turn.first_call <= call).last(),
            (None, Some(run)) if run.calls.is_empty() && step.pieces.is_some() => {
                turns.take_while(|turn| turn.opening < span.to || span.from == span.to).last()
            }
            _ => None,
        }
        .map(|turn| turn.number);
        match (run, call) {
            (Some(run), Some(call)) => {
                let CallRecord { started, time, denied, outcome, closing } =
                    run.calls.get(call as usize)?;
                let is_open = closing.is_none() && run.finished.is_none();
                described.outcome = if is_open { CallOutcome::Done } else { *outcome };
                (described.tool, described.argument) =
                    (Some(started.tool.clone()), Some(started.argument.clone()));
                (described.started_at, described.exit_code) = (*time, None);
                described.denied.clone_from(denied);
            }
            (Some(run), None) if span.to < run.span().to && step.pieces.is_some() => {
                described.exit_code = Some(0)
            }
            (Some(run), None) if step.claimed || step.pieces.is_some() || span.from == span.to => {
                described.set_aside =
                    run.finished.iter().flat_map(|end| end.set_aside.clone()).collect();
                (described.denied, described.denied_tools) =
                    (run.denied.clone(), run.denied_tools.clone());
            }
            _ => {}
        }
        Some((described, step.pieces))
    })
}

#[cfg(test)]
mod tests;
