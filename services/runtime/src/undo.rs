//! Taking steps back, bringing them again, and accepting what was set aside.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sandkeep_protocol::capped;
use sandkeep_protocol::runtime::{Accept, Redo, Restored, Steps, Undo};
use sandkeep_protocol::snapshot::{Diff, Merge};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Candidate, Selection, Span, Style, git_dir_of};
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{Error, RelPath, Result, Version, some_of};

use crate::Runtime;
use crate::desk::Desk;
use crate::restore::refuse_conflicts;
use crate::timeline::Timeline;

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
            let merges = desk.reversals(&candidate, &call.paths, now).await?;
            let planned = desk.plan(&present, merges, Style::Revert, call.force).await?;
            unclaimed = candidate.unclaimed;
            let notes = &planned.notes;
            if planned.changed.is_zero()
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
            let spans = candidate.reversals.iter().map(|reversal| reversal.span).collect();
            let unclaimed = desk.changed_paths(&unclaimed, &call.paths, now).await?;
            let action = Action::Undo { spans, paths: call.paths };
            let done = desk.carry_out(action, present, planned, None, call.dry_run).await?;
            return Ok(Restored { runs: candidate.runs, unclaimed, ..done });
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
        desk.carry_out(Action::Redo { undo: undo.id }, present, planned, None, call.dry_run).await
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
        desk.carry_out(action, present, planned, None, call.dry_run).await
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
            Steps::OfRun(id) => Selection::Run(self.timeline(|all| all.run_by_prefix(&id)).await??),
        })
    }

    async fn reversals(
        &self,
        candidate: &Candidate,
        paths: &PathSet,
        now: Option<Dir>,
    ) -> Result<Vec<Merge>> {
        let spans: Vec<_> = candidate.reversals.iter().map(|reversal| reversal.span).collect();
        let trees = self.kept_trees(&spans, now).await?;
        self.timeline(|timeline| {
            let merge = |([before, after], reversal): ([Dir; 2], &sandkeep_timeline::Reversal)| {
                // What another run planted may have stood at the start, and must not come back.
                let others = timeline.restores_since(reversal.span.from).filter(|one| {
                    reversal.span.contains(one.restore.span)
                        && one.run.is_some_and(|run| !candidate.runs.contains(&run))
                });
                let planted = others.flat_map(|one| one.set_aside());
                let except = planted.chain(&reversal.except).cloned().collect();
                Merge { paths: paths.clone(), except, ..Merge::new(after, before) }
            };
            trees.into_iter().zip(&candidate.reversals).map(merge).collect()
        })
        .await
    }

    async fn refuse_doubts(&self, doubts: &[Span], now: Option<Dir>) -> Result<()> {
        let paths = self.changed_paths(doubts, &PathSet::ALL, now).await?;
        if paths.is_empty() {
            return Ok(());
        }
        Err(Error::conflict(format!(
            "nothing was changed: runs overlapped, and another may have changed {}",
            some_of(&paths)
        ))
        .hint("name the paths to revert after `--`, or revert them all with `--force`"))
    }

    /// The first of the paths that changed in any of `spans`. A repository counts as one.
    async fn changed_paths(
        &self,
        spans: &[Span],
        paths: &PathSet,
        now: Option<Dir>,
    ) -> Result<Vec<RelPath>> {
        let mut changed = BTreeSet::new();
        for trees in self.trees(spans, now).await?.into_iter().flatten() {
            let diff = Diff { trees, paths: paths.clone(), after: None, contents: false };
            let page = self.link.call(diff).await?.changes.into_iter();
            changed.extend(page.map(|change| git_dir_of(&change.path).unwrap_or(change.path)));
        }
        Ok(capped(changed))
    }
}
