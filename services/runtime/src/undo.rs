//! Taking steps back, and bringing them again.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use sandkeep_protocol::capped;
use sandkeep_protocol::container::ContainerState;
use sandkeep_protocol::runtime::{Redo, Restored, Steps, Undo};
use sandkeep_protocol::snapshot::{DiffTrees, Merge, Planned};
use sandkeep_rpc::Link;
use sandkeep_timeline::{
    Action, History, PieceRange, Scope, Span, StandingPiece, Stretch, Style, UndoCandidate,
    git_dir_of,
};
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{Error, RelPath, Result, RunId, Version, some_of};

use crate::Runtime;
use crate::locked_sandbox::{LockedSandbox, Present};
use crate::pieces::{bare, ends, reversal};
use crate::restore::{Beside, refuse_conflicts};
use crate::timeline::{RestoreRecord, RunRecord, Timeline};

const MAX_BASELINES: usize = 500;
/// So many of the newest pieces of services are looked into, to name what an undo leaves.
const MAX_PASSED_OVER: usize = 32;

impl Runtime {
    pub async fn undo(self: Arc<Self>, link: Link, call: Undo) -> Result<Restored> {
        let locked = self.enter(&link, call.sandbox).await?;
        let chosen = locked.select(call.steps.clone()).await?;

        let stray =
            |all: &Timeline| call.paths.0.iter().find(|path| !all.has_covered(path)).cloned();
        if let Some(path) = locked.timeline(stray).await? {
            return Err(Error::usage(format!(
                "{path} is outside the workspace {}, and no run was granted it",
                locked.sandbox().workspace
            )));
        }
        let is_newest = call.steps == Steps::Newest;
        if is_newest && call.paths.is_all() {
            locked.timeline(refuse_to_pass_held).await??;
        }
        let (mut present, unrecorded, _quiesced) =
            if call.dry_run && !locked.brokered_runs().await?.is_empty() {
                let (present, unrecorded) = locked.scan_with_pieces().await?;
                (present, unrecorded, None)
            } else {
                let (present, quiesced) = locked.quiesce(false, call.dry_run).await?;
                (present, Vec::new(), quiesced)
            };

        let mut last = UndoCandidate::default();
        let likely = locked.timeline(|all| chosen.likely_start(all)).await?;
        for since in [likely].into_iter().chain((likely > Version(0)).then_some(Version(0))) {
            let history =
                locked.timeline(|all| all.history_of(all.runs_since(since), &unrecorded)).await?;
            let is_known = |id: &RunId| history.run(*id).is_some_and(|run| run.span.from >= since);
            let mut candidates = chosen.candidates(&history, call.all)?;
            while let Some((turn, candidate)) = candidates.next() {
                if since > Version(0)
                    && (candidate.runs.is_empty() || !candidate.runs.iter().all(is_known))
                {
                    break;
                }
                let roots = |all: &Timeline| {
                    Vec::from_iter(candidate.runs.iter().flat_map(|run| all.roots_of(*run)))
                };
                if locked.cover(locked.timeline(roots).await?) {
                    present = locked.scan(false).await?;
                }
                let planned = locked.plan_undo(&present, &history, &candidate, &call).await?;
                // Nobody else edits a container, so what changed there between the steps is theirs.
                let spans =
                    candidate.reversals.iter().chain(&candidate.unclaimed).map(|one| one.span);
                let spans =
                    spans.filter(|_| call.paths.is_all() && !candidate.reversals.is_empty());
                let spans: Vec<_> = spans.collect();
                let container = locked.container_without(&present, spans, call.force).await?;
                let notes = &planned.notes;
                if planned.changed.is_zero()
                    && !matches!(call.steps, Steps::Rewind(_))
                    && container.is_none()
                    && notes.conflicts.is_empty()
                    && notes.kept_repositories.is_empty()
                {
                    let beyond_undo = [&*notes.left_out, &notes.not_covered].concat();
                    if let ([run], [_, ..], true) = (&*candidate.runs, &*beyond_undo, is_newest) {
                        let earlier =
                            candidates.next().and_then(|(_, earlier)| earlier.runs.last().copied());
                        return Err(wrote_nothing_covered(
                            *run,
                            &beyond_undo,
                            "no snapshot holds",
                            earlier,
                        ));
                    }
                    if let Some(turn) = turn
                        && let Some(error) = locked.timeline(|all| wrote_nothing(all, turn)).await?
                    {
                        return Err(error);
                    }
                    last = candidate;
                    continue;
                }
                let undone = locked.revert(call, candidate, present, planned, container).await?;
                return Ok(Restored { turn, ..undone });
            }
        }
        let unclaimed = locked.passed_over(&last, &call.paths, &present).await?;
        Ok(Restored { unclaimed, ..locked.preview(&present, locked.plan_nothing(&present)) })
    }

    pub async fn redo(self: Arc<Self>, link: Link, call: Redo) -> Result<Restored> {
        let locked = self.enter(&link, call.sandbox).await?;
        let undo = locked
            .timeline(|timeline| timeline.history_of(&[], &Vec::new()).last_undo().cloned())
            .await?;
        let undo = undo.ok_or_else(|| Error::not_found("there is no undo to reverse"))?;
        let trees = locked.kept_trees(&[undo.span], None).await?;
        let except = Vec::from_iter(locked.lost_roots(undo.span.to).await?);
        let merge = |[before, after]: [Dir; 2]| Merge {
            except: except.clone(),
            ..Merge::new(after, before)
        };
        let merges = trees.into_iter().map(merge).collect();
        let roots = |all: &Timeline| {
            all.restores.iter().rfind(|one| one.restore.id == undo.id).map(|one| one.roots.clone())
        };
        locked.cover(locked.timeline(roots).await?.unwrap_or_default());
        let (present, _quiesced) = locked.quiesce(false, call.dry_run).await?;
        let planned = locked.plan(&present, merges, Style::Revert, call.force).await?;
        refuse_conflicts(&planned, call.force, "`--force` takes the content from before the undo")?;
        let container = locked.container_without(&present, vec![undo.span], call.force).await?;
        let beside = Beside { container, policy: None };
        locked
            .carry_out(Action::Redo { undo: undo.id }, present, planned, beside, call.dry_run)
            .await
    }
}

/// The user may well mean this run, so an undo does not go on to the `earlier` one by itself.
fn wrote_nothing_covered(
    run: RunId,
    paths: &[RelPath],
    why: &str,
    earlier: Option<RunId>,
) -> Error {
    let error = Error::refused(format!(
        "nothing was changed: the last run, {run}, wrote only to {}, which {why}",
        some_of(paths)
    ));
    error.hint(match earlier {
        Some(earlier) => format!("`sandkeep undo --run {earlier}` reverts the run before it"),
        None => "`sandkeep status` lists what waits, and what snapshots leave out".to_owned(),
    })
}

/// `None` if it did write. The user may well mean this turn, so an undo does not go on by itself.
fn wrote_nothing(all: &Timeline, turn: u32) -> Option<Error> {
    let has_written =
        |number: &u32| all.turns.get(*number).is_ok_and(|it| all.has_written(&all.span_of(it)));
    let error = || {
        Error::not_found(format!("nothing was changed: turn {turn} changed no file of the project"))
            .hint(match (1..turn).rfind(has_written) {
                Some(earlier) => format!(
                    "`sandkeep undo --turn {earlier}` reverts the last one before it that did"
                ),
                None => "`sandkeep log` lists the turns".into(),
            })
    };
    (!has_written(&turn)).then(error)
}

/// Fails if the last run wrote only its own copies of protected files, and nothing was undone since.
fn refuse_to_pass_held(all: &Timeline) -> Result<()> {
    let mut runs = all.runs.iter().rev().filter(|run| !run.service);
    let has_pieces = |run: &&RunRecord| run.pieces.as_ref().is_none_or(|it| !it.is_empty());
    let last = runs.next().filter(|run| !has_pieces(run)).and_then(|run| run.finished.as_ref());
    let Some(last) = last.filter(|end| !end.set_aside.is_empty()) else { return Ok(()) };
    let is_accept = |one: &RestoreRecord| matches!(one.restore.action, Action::Accept { .. });
    if !all.restores_since(last.version).all(is_accept) {
        return Ok(());
    }
    let (why, earlier) = ("only `accept` changes", runs.find(has_pieces).map(|run| run.id));
    earlier.map_or(Ok(()), |_| Err(wrote_nothing_covered(last.run, &last.set_aside, why, earlier)))
}

/// Fails where the plan would take somebody's later work, unless that is forced.
fn refuse_losses(planned: &Planned, &Undo { force, ref steps, .. }: &Undo) -> Result<()> {
    let cure = match steps {
        Steps::Rewind(_) => "`--force` takes the old content, and `sandkeep redo` can reverse that",
        _ => {
            "`--force` takes the old content, and `sandkeep redo` can reverse that; or name the other paths after `--`"
        }
    };
    refuse_conflicts(planned, force, cure)?;
    match &*planned.notes.displaced {
        moved @ [_, ..] if !force => Err(Error::conflict(format!(
            "nothing was changed: the excluded {} is no longer in its place, and may be in a \
             directory that this would delete",
            some_of(moved)
        ))
        .hint("move it back first; or go on with `--force`")),
        _ => Ok(()),
    }
}

impl LockedSandbox<'_> {
    /// What stands for all that is outside the workspace, if this snapshot has a lost node's files there.
    async fn lost_roots(&self, version: Version) -> Result<Option<RelPath>> {
        let outside = || RelPath::root().join(RelPath::HOST);
        self.timeline(|all| all.has_lost_roots(version).then(outside)).await
    }

    /// Carries out `planned`, unless that would take what may be somebody else's.
    async fn revert(
        &self,
        call: Undo,
        candidate: UndoCandidate,
        present: Present,
        planned: Planned,
        container: Option<ContainerState>,
    ) -> Result<Restored> {
        let notes = &planned.notes;
        // A server that is still writing is the likelier cause, and `--force` no cure for it.
        if !notes.conflicts.is_empty() {
            self.refuse_in_use([present.scanned.tree, planned.tree], notes.conflicts.clone())
                .await?;
        }
        refuse_losses(&planned, &call)?;
        let writer_unknown = !candidate.unattributed.is_empty() && !planned.changed.is_zero();
        let is_confirmed = call.confirmed || call.force || !call.paths.0.is_empty();
        if writer_unknown && !is_confirmed && !call.dry_run {
            return Err(self
                .unknown_writer([present.scanned.tree, planned.tree], container.is_some())
                .await?);
        }
        let unclaimed = self.passed_over(&candidate, &call.paths, &present).await?;
        let UndoCandidate { runs, pieces, reversals, spans, edits, .. } = candidate;
        let starts = pieces.iter().map(|one| one.recorded.span.from);
        let snapshot = starts.chain(reversals.last().map(|oldest| oldest.span.from)).min();
        let kept = capped(notes.kept_repositories.iter().chain(&notes.not_covered).cloned());
        let unfinished = PieceRange::of(&self.those_writing(&pieces, &kept).await?);
        let action = Action::Undo {
            spans,
            edits,
            pieces: PieceRange::of(&pieces),
            paths: call.paths,
            kept,
            unfinished,
            rewind: if let Steps::Rewind(rewind) = call.steps { Some(rewind) } else { None },
        };
        let beside = Beside { container, policy: None };
        let done = self.carry_out(action, present, planned, beside, call.dry_run).await?;
        let prompts = self.timeline(|all| all.standing_turns(&runs)).await?;
        let of_newest = |all: &Timeline| all.command_of(*runs.last()?);
        let command = self.timeline(of_newest).await?.unwrap_or_default();
        Ok(Restored { prompts, runs, command, snapshot, unclaimed, writer_unknown, ..done })
    }

    async fn plan_undo(
        &self,
        present: &Present,
        history: &History,
        candidate: &UndoCandidate,
        call: &Undo,
    ) -> Result<Planned> {
        let pieces: Vec<_> = candidate.pieces.iter().map(|one| one.recorded).collect();
        self.require_kept(&pieces).await?;
        let of_piece = |StandingPiece { recorded, except, only }: &StandingPiece| {
            let paths = narrowed(&call.paths, &Scope { only: only.clone(), except: Vec::new() })?;
            Some((
                recorded.span.to,
                Merge { paths, except: except.clone(), ..reversal(&recorded.piece) },
            ))
        };
        let mut merges: Vec<_> = candidate.pieces.iter().filter_map(of_piece).collect();

        let spans: Vec<_> = candidate.reversals.iter().map(|reversal| reversal.span).collect();
        let trees = self.kept_trees(&spans, Some(present.scanned.tree)).await?;
        let by_time = |([before, after], Stretch { span, scope }): ([Dir; 2], &Stretch)| {
            let paths = narrowed(&call.paths, scope).filter(|_| before != after)?;
            Some((
                span.to,
                Merge { paths, except: scope.except.clone(), ..Merge::new(after, before) },
            ))
        };
        merges.extend(trees.into_iter().zip(&candidate.reversals).filter_map(by_time));
        merges.sort_by_key(|(end, _)| Reverse(*end));
        for (end, merge) in &mut merges {
            merge.except.extend(self.lost_roots(*end).await?);
        }
        let merges = merges.into_iter().map(|(_, merge)| merge).collect();
        let planned = self.plan(present, merges, Style::Revert, call.force).await?;
        if planned.changed.is_zero() {
            return Ok(planned);
        }

        // What comes back may be, or bring into force, what another step has planted.
        let mut baselines = self.openings(&spans).await?;
        let runs: BTreeSet<_> = pieces.iter().map(|piece| piece.run).collect();
        let firsts = runs.into_iter().filter_map(|run| history.first_piece_of(run));
        if let Some(first) = firsts.min_by_key(|first| first.span.from) {
            let since = first.span.from;
            let mut standing = history.pieces_since(since);
            let is_all_recorded = !history.has_steps_by_time_since(since);
            if is_all_recorded && standing.len() == pieces.len() && call.paths.is_all() {
                return Ok(planned);
            }
            let kept = self.kept([ends(&standing), vec![first.span.to]].concat()).await?;
            if is_all_recorded && standing.iter().all(|piece| kept.has(piece)) {
                standing.reverse();
                baselines.push(self.without(planned.tree, &bare(&standing)).await?);
            }
            baselines.extend(kept.has(first).then_some(first.piece.trees[0]));
        }
        baselines.extend(baselines.is_empty().then_some(present.scanned.tree));
        self.vet(present, planned, baselines, Vec::new()).await
    }

    /// Those of `pieces` that wrote at or beneath one of `paths`.
    async fn those_writing(
        &self,
        pieces: &[StandingPiece],
        paths: &[RelPath],
    ) -> Result<Vec<StandingPiece>> {
        let mut found = Vec::new();
        for one in pieces.iter().filter(|_| !paths.is_empty()) {
            let (piece, paths) = (one.recorded.piece, PathSet(paths.into()));
            let diff = DiffTrees { trees: piece.trees, paths, after: None, contents: false };
            found.extend(
                (piece.marks.is_some() || !self.link.call(diff).await?.changes.is_empty())
                    .then(|| one.clone()),
            );
        }
        Ok(found)
    }

    /// The trees from before the runs that were under way where `spans` start, which are newest first.
    async fn openings(&self, spans: &[Span]) -> Result<Vec<Dir>> {
        let Some(oldest) = spans.last() else { return Ok(Vec::new()) };
        let openings = |all: &Timeline| -> BTreeSet<_> {
            let runs = all.runs.iter().filter(|run| run.span().to > oldest.from);
            let begun_by = |at: Version| {
                runs.clone().filter(move |run| run.opening <= at && at < run.span().to)
            };
            let starts = spans.iter().rev().take(MAX_BASELINES).map(|span| span.from);
            starts.map(|at| begun_by(at).map(|run| run.opening).min().unwrap_or(at)).collect()
        };
        let openings = self.timeline(openings).await?;
        let kept = self.kept(openings.clone()).await?;
        Ok(openings.into_iter().filter_map(|version| kept.tree(version)).collect())
    }

    /// The refusal of an undo between these trees that nobody has agreed to.
    async fn unknown_writer(&self, trees: [Dir; 2], reverts_container: bool) -> Result<Error> {
        let paths = self.changed_paths(vec![(trees, Scope::default())], &PathSet::ALL).await?;
        Ok(Error::refused(format!(
            "nothing was changed: the run's writes cannot be told from yours, and this would revert {}{}",
            some_of(&paths),
            if reverts_container { ", and changes to the container's own files" } else { "" }
        ))
        .hint(
            "`--dry-run` lists them all; name the paths to revert after `--`, or revert them all \
             with `--force`",
        ))
    }

    /// The first of the paths that only `--all` would revert.
    async fn passed_over(
        &self,
        candidate: &UndoCandidate,
        paths: &PathSet,
        present: &Present,
    ) -> Result<Vec<RelPath>> {
        let spans: Vec<_> = candidate.unclaimed.iter().map(|stretch| stretch.span).collect();
        let gaps = self.trees(&spans, Some(present.scanned.tree)).await?.into_iter();
        let gaps = gaps.zip(&candidate.unclaimed);
        let mut all: Vec<_> =
            gaps.filter_map(|(trees, gap)| Some((trees?, gap.scope.clone()))).collect();

        let served = &candidate.of_services[..candidate.of_services.len().min(MAX_PASSED_OVER)];
        let kept = self.kept(Vec::from_iter(served.iter().map(|one| one.recorded.span.to))).await?;
        for StandingPiece { recorded, except, .. } in
            served.iter().filter(|it| kept.has(&it.recorded))
        {
            all.push((recorded.piece.trees, Scope { only: None, except: except.clone() }));
        }
        self.changed_paths(all, paths).await
    }

    /// The first of the paths that differ in any of `pairs`. A repository counts as one.
    async fn changed_paths(
        &self,
        pairs: Vec<([Dir; 2], Scope)>,
        paths: &PathSet,
    ) -> Result<Vec<RelPath>> {
        let mut changed = BTreeSet::new();
        for (trees, scope) in pairs.into_iter().filter(|([old, new], _)| old != new) {
            let diff = DiffTrees { trees, paths: paths.clone(), after: None, contents: false };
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
