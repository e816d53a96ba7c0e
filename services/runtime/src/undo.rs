//! Taking steps back, bringing them again, and accepting what was set aside.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandkeep_protocol::capped;
use sandkeep_protocol::runtime::{Accept, Redo, Restored, Steps, Undo};
use sandkeep_protocol::snapshot::{Diff, Merge, Planned};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Candidate, Scope, Selection, Span, Stretch, Style, git_dir_of};
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{Error, RelPath, Result, Version, some_of};

use crate::Runtime;
use crate::desk::{Desk, Present};
use crate::restore::{Beside, refuse_conflicts};
use crate::timeline::Timeline;

const MAX_BASELINES: usize = 500;

impl Runtime {
    pub async fn undo(self: Arc<Self>, link: Link, call: Undo) -> Result<Restored> {
        let desk = self.enter(&link, call.sandbox).await?;
        let selection = desk.select(call.steps.clone()).await?;
        let history = desk.timeline(Timeline::history).await?;
        let candidates = history.candidates(selection, call.all)?;
        let paused = desk.pause().await?;
        // A live run has not said whether it made a hard link, which the watcher can miss.
        let present = desk.scan(paused.any()).await?;
        let now = Some(present.scanned.tree);

        let mut unclaimed = Vec::new();
        for candidate in candidates {
            let planned = desk.plan_undo(&present, &candidate, &call).await?;
            // Nobody else edits a container, so what changed there between the steps is theirs.
            let spans = candidate.reversals.iter().chain(&candidate.unclaimed).map(|one| one.span);
            let spans = spans.filter(|_| call.paths.is_all() && !candidate.reversals.is_empty());
            let spans: Vec<_> = spans.collect();
            let container = desk.container_without(&present, spans, call.force).await?;
            unclaimed = candidate.unclaimed;
            let notes = &planned.notes;
            if planned.changed.is_zero()
                && container.is_none()
                && notes.conflicts.is_empty()
                && notes.kept_repositories.is_empty()
            {
                continue;
            }
            if call.paths.0.is_empty() && !call.force {
                desk.refuse_doubts(&candidate.doubts, now).await?;
            }
            let cure = "`--force` takes the old content, and `sandkeep redo` can reverse that; or \
                        name the other paths after `--`";
            refuse_conflicts(&planned, call.force, cure)?;
            if let (moved @ [_, ..], false) = (&*planned.notes.displaced, call.force) {
                return Err(Error::conflict(format!(
                    "nothing was changed: the excluded {} is no longer in its place, and may be in a \
                     directory that this would delete",
                    some_of(moved)
                ))
                .hint("move it back first; or go on with `--force`"));
            }
            let unclaimed = desk.changed_paths(&unclaimed, &call.paths, now).await?;
            let action =
                Action::Undo { spans: candidate.spans, edits: candidate.edits, paths: call.paths };
            let beside = Beside { container, policy: None };
            let done = desk.carry_out(action, present, planned, beside, call.dry_run).await?;
            let of_newest = |all: &Timeline| all.command_of(*candidate.runs.last()?);
            let command = desk.timeline(of_newest).await?.unwrap_or_default();
            let snapshot = candidate.reversals.last().map(|oldest| oldest.span.from);
            return Ok(Restored { runs: candidate.runs, command, snapshot, unclaimed, ..done });
        }
        let unclaimed = desk.changed_paths(&unclaimed, &call.paths, now).await?;
        Ok(Restored { unclaimed, ..desk.preview(&present, desk.plan_nothing(&present)) })
    }

    pub async fn redo(self: Arc<Self>, link: Link, call: Redo) -> Result<Restored> {
        let desk = self.enter(&link, call.sandbox).await?;
        let undo = desk.timeline(|timeline| timeline.history().last_undo().cloned()).await?;
        let undo = undo.ok_or_else(|| Error::not_found("there is no undo to reverse"))?;
        let trees = desk.kept_trees(&[undo.span], None).await?;
        let merges = trees.into_iter().map(|[before, after]| Merge::new(after, before)).collect();
        let paused = desk.pause().await?;
        let present = desk.scan(paused.any()).await?;
        let planned = desk.plan(&present, merges, Style::Revert, call.force).await?;
        refuse_conflicts(&planned, call.force, "`--force` takes the content from before the undo")?;
        let container = desk.container_without(&present, vec![undo.span], call.force).await?;
        let beside = Beside { container, policy: None };
        desk.carry_out(Action::Redo { undo: undo.id }, present, planned, beside, call.dry_run).await
    }

    pub async fn accept(self: Arc<Self>, link: Link, call: Accept) -> Result<Restored> {
        let desk = self.enter(&link, call.sandbox).await?;
        let waiting = desk.timeline(Timeline::set_aside).await?;
        let mut wanted = BTreeMap::<Span, Vec<RelPath>>::new();
        for asked in &call.paths {
            let mut found = waiting.iter().filter_map(|(path, span)| match () {
                () if path.starts_with(asked) => Some((path, span)),
                () => asked.starts_with(path).then_some((asked, span)),
            });
            let first = found.next().ok_or_else(|| {
                Error::not_found(format!("nothing was set aside at {asked}"))
                    .hint("`sandkeep status` lists what can be accepted")
            })?;
            for (path, span) in std::iter::once(first).chain(found) {
                wanted.entry(*span).or_default().push(path.clone());
            }
        }
        let trees = desk.kept_trees(&wanted.keys().copied().collect::<Vec<_>>(), None).await?;
        let merges = trees.into_iter().zip(wanted.values()).map(|([aside, clean], paths)| Merge {
            paths: PathSet(paths.clone()),
            ..Merge::new(clean, aside)
        });
        let merges = merges.collect();
        let paused = desk.pause().await?;
        let present = desk.scan(paused.any()).await?;
        let planned = desk.plan(&present, merges, Style::Plain, call.force).await?;
        refuse_conflicts(&planned, call.force, "`--force` takes what the run wrote")?;
        let action = Action::Accept { paths: capped(wanted.into_values().flatten()) };
        desk.carry_out(action, present, planned, Beside::default(), call.dry_run).await
    }
}

impl Desk<'_> {
    /// A number needs no snapshot, since a step outlasts its checkpoints.
    pub async fn version_named(&self, name: String) -> Result<Version> {
        match name.parse() {
            Ok(version) => Ok(version),
            Err(_) => Ok(self.find(Some(name)).await?.snapshot.version),
        }
    }

    async fn select(&self, steps: Steps) -> Result<Selection> {
        Ok(match steps {
            Steps::Newest => Selection::Newest,
            Steps::EndingAt(name) => Selection::Step(self.version_named(name).await?),
            Steps::Since(name) => Selection::Since(self.find(Some(name)).await?.snapshot.version),
            Steps::Between(from, to) => Selection::Within(Span { from, to }),
            Steps::Around([from, pause, resume, to]) => {
                Selection::Around(Span { from, to }, Span { from: pause, to: resume })
            }
            Steps::OfRun(id) => Selection::Run(self.timeline(|all| all.run_by_prefix(&id)).await??),
        })
    }

    async fn plan_undo(
        &self,
        present: &Present,
        candidate: &Candidate,
        call: &Undo,
    ) -> Result<Planned> {
        let spans: Vec<_> = candidate.reversals.iter().map(|reversal| reversal.span).collect();
        let trees = self.kept_trees(&spans, Some(present.scanned.tree)).await?;
        let merge = |([before, after], Stretch { scope, .. }): ([Dir; 2], &Stretch)| {
            let paths = narrowed(&call.paths, scope).filter(|_| before != after)?;
            Some(Merge { paths, except: scope.except.clone(), ..Merge::new(after, before) })
        };
        let merges = trees.into_iter().zip(&candidate.reversals).filter_map(merge).collect();
        let planned = self.plan(present, merges, Style::Revert, call.force).await?;
        let Some(oldest) = spans.last().filter(|_| !planned.changed.is_zero()) else {
            return Ok(planned);
        };
        // Only a checkpoint that no run was under way at is free of what one planted.
        let openings = |all: &Timeline| -> BTreeSet<_> {
            let runs = all.runs.iter().filter(|run| run.span().to > oldest.from);
            let begun_by = |at: Version| {
                runs.clone().filter(move |run| run.opening <= at && at < run.span().to)
            };
            let starts = spans.iter().rev().take(MAX_BASELINES).map(|span| span.from);
            starts.map(|at| begun_by(at).map(|run| run.opening).min().unwrap_or(at)).collect()
        };
        let openings =
            self.timeline(openings).await?.into_iter().map(|at| Span { from: at, to: at });
        let kept = self.trees(&openings.collect::<Vec<_>>(), None).await?.into_iter().flatten();
        let mut baselines: Vec<_> = kept.map(|[tree, _]| tree).collect();
        baselines.extend(baselines.is_empty().then_some(present.scanned.tree));
        self.vet(present, planned, baselines, Vec::new()).await
    }

    async fn refuse_doubts(&self, doubts: &[Stretch], now: Option<Dir>) -> Result<()> {
        let paths = self.changed_paths(doubts, &PathSet::ALL, now).await?;
        if paths.is_empty() {
            return Ok(());
        }
        Err(Error::conflict(format!(
            "nothing was changed: steps overlapped, or the run's end was not seen; something else may have changed {}",
            some_of(&paths)
        ))
        .hint("name the paths to revert after `--`, or revert them all with `--force`"))
    }

    /// The first of the paths that changed in any of `stretches`. A repository counts as one.
    async fn changed_paths(
        &self,
        stretches: &[Stretch],
        paths: &PathSet,
        now: Option<Dir>,
    ) -> Result<Vec<RelPath>> {
        let spans: Vec<_> = stretches.iter().map(|stretch| stretch.span).collect();
        let mut changed = BTreeSet::new();
        for (trees, Stretch { scope, .. }) in
            self.trees(&spans, now).await?.into_iter().zip(stretches)
        {
            let Some(trees) = trees.filter(|[old, new]| old != new) else { continue };
            let diff = Diff { trees, paths: paths.clone(), after: None, contents: false };
            let page = self.link.call(diff).await?.changes.into_iter().map(|change| change.path);
            changed.extend(
                page.filter(|path| scope.covers(path)).map(|p| git_dir_of(&p).unwrap_or(p)),
            );
        }
        Ok(capped(changed))
    }
}

/// The paths that are in both. `None` if there is none.
fn narrowed(paths: &PathSet, scope: &Scope) -> Option<PathSet> {
    let Some(only) = &scope.only else { return Some(paths.clone()) };
    let within = paths.0.iter().filter(|path| only.iter().any(|member| path.starts_with(member)));
    let both: Vec<_> =
        only.iter().filter(|member| paths.covers(member)).chain(within).cloned().collect();
    (!both.is_empty()).then_some(PathSet(both))
}
