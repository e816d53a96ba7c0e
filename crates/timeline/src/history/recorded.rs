//! The runs that had a write broker. Their steps are made of pieces, whatever else changed meanwhile.

use std::collections::HashMap;

use sandkeep_tree::PathSet;
use sandkeep_types::{RelPath, RunId, Version};
use serde::{Deserialize, Serialize};

use super::{History, HistoryStep, Undone};
use crate::{Piece, Run, Scope, Span, StepId, Stretch};

/// A piece in its place on the timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordedPiece {
    pub run: RunId,
    /// Its place among the pieces of its run, from 0.
    pub number: u32,
    /// The snapshot at its end keeps its trees. One that is not on record yet ends now.
    pub span: Span,
    pub piece: Piece,
}

/// A piece that has not been undone, or only in `except`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StandingPiece {
    pub recorded: RecordedPiece,
    pub except: Vec<RelPath>,
    /// An undo has had all the rest, and could not revert these.
    pub only: Option<Vec<RelPath>>,
}

/// What one undo did to some pieces of a run. See [`crate::Action::Undo`].
pub(super) struct UndonePieces {
    pub range: PieceRange,
    pub paths: PathSet,
    pub kept: Vec<RelPath>,
    pub unfinished: Vec<PieceRange>,
}

/// Consecutive pieces of one run, by their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PieceRange {
    pub run: RunId,
    pub first: u32,
    pub last: u32,
}

impl PieceRange {
    /// The fewest ranges that name `pieces`.
    pub fn of(pieces: &[StandingPiece]) -> Vec<Self> {
        let one = |StandingPiece { recorded, .. }: &StandingPiece| Self {
            run: recorded.run,
            first: recorded.number,
            last: recorded.number,
        };
        let mut ranges: Vec<_> = pieces.iter().map(one).collect();
        ranges.sort_by_key(|range| (range.run, range.first));
        ranges.dedup_by(|next, kept| {
            let follows = (next.run, next.first) == (kept.run, kept.last + 1);
            kept.last += u32::from(follows);
            follows
        });
        ranges
    }

    fn contains(&self, piece: &RecordedPiece) -> bool {
        self.run == piece.run && (self.first..=self.last).contains(&piece.number)
    }
}

impl RecordedPiece {
    pub(super) fn step(&self) -> StepId {
        StepId { run: self.run, call: self.piece.call }
    }
}

impl History {
    /// It may have been undone.
    pub fn first_piece_of(&self, id: RunId) -> Option<&RecordedPiece> {
        self.runs.iter().rfind(|run| run.id == id)?.pieces.as_ref()?.first()
    }

    /// Every run's that end after `version` and have not been undone, newest first.
    pub fn pieces_since(&self, version: Version) -> Vec<RecordedPiece> {
        self.pieces_after(version, |_, _| true).iter().map(|piece| piece.recorded).collect()
    }

    /// One for each call. The run's own writes are one more, if it has any or has no calls.
    /// With turns and no calls, they are one for each turn.
    pub(super) fn recorded_steps(&self, run: &Run) -> Vec<HistoryStep> {
        let Some(all) = &run.pieces else { return Vec::new() };
        let mut by_call = HashMap::<_, Vec<_>>::new();
        all.iter().for_each(|one| by_call.entry(one.piece.call).or_default().push(*one));
        let has_own = by_call.contains_key(&None) || !run.has_gaps();
        let cuts = run.turns.iter().skip(1).copied().filter(|_| run.calls.is_empty());
        let ends = Vec::from_iter([run.span.from].into_iter().chain(cuts).chain([run.span.to]));
        let spans =
            ends.windows(2).map(|pair| Span { from: pair[0], to: pair[1] }).filter(|_| has_own);
        let own = spans.map(|span| (StepId { run: run.id, call: None }, span));
        let calls = run.call_claims().map(|claim| (claim.id, claim.span));
        let step = |(id, span): (StepId, Span)| {
            let is_within = |piece: &mut RecordedPiece| {
                id.call.is_some() || span.to == run.span.to || piece.span.from < span.to
            };
            let pieces =
                Vec::from_iter(by_call.entry(id.call).or_default().extract_if(.., is_within));
            HistoryStep {
                id,
                stretch: Stretch { span, scope: Scope::default() },
                claimed: !run.service,
                undone: self.how_pieces_are_undone(&pieces),
                pieces: Some(pieces),
            }
        };
        calls.chain(own).map(step).collect()
    }

    fn how_pieces_are_undone(&self, pieces: &[RecordedPiece]) -> Undone {
        let standing: Vec<_> = pieces.iter().filter_map(|piece| self.standing(piece)).collect();
        let is_whole = |StandingPiece { recorded, except, only }: &StandingPiece| {
            except.is_empty()
                && only.is_none()
                && self.hidden.during(recorded.span).next().is_none()
        };
        match standing.iter().filter(|piece| is_whole(piece)).count() == pieces.len() {
            true => Undone::No,
            false if standing.is_empty() => Undone::Yes,
            false => Undone::Partly,
        }
    }

    fn standing(&self, piece: &RecordedPiece) -> Option<StandingPiece> {
        if self.hidden.cut_from(piece.span).is_empty() {
            return None;
        }
        let (mut except, mut only) = (Vec::new(), None);
        let undos = self.undone_pieces.get(&piece.run).into_iter().flatten();
        for undo in undos.filter(|undo| undo.range.contains(piece)) {
            match undo.unfinished.iter().any(|range| range.contains(piece)) {
                true if undo.paths.is_all() => drop(only.get_or_insert_with(|| undo.kept.clone())),
                false if undo.paths.is_all() => return None,
                _ => except.extend(
                    undo.paths
                        .0
                        .iter()
                        .filter(|path| !undo.kept.iter().any(|kept| kept.starts_with(path)))
                        .cloned(),
                ),
            }
        }
        Some(StandingPiece { recorded: *piece, except, only })
    }

    /// As [`Self::remains_after`], but without those that an undo has already done all it could to.
    pub(super) fn pieces_after(
        &self,
        from: Version,
        is_meant: impl Fn(&Run, &RecordedPiece) -> bool,
    ) -> Vec<StandingPiece> {
        let mut found = self.remains_after(from, is_meant);
        found.retain(|piece| piece.only.is_none());
        found
    }

    /// The standing pieces that end after `from` and that `is_meant` picks, newest first.
    pub(super) fn remains_after(
        &self,
        from: Version,
        is_meant: impl Fn(&Run, &RecordedPiece) -> bool,
    ) -> Vec<StandingPiece> {
        let mut found = Vec::new();
        for run in self.runs.iter().filter(|run| run.span.to > from) {
            let later = run.pieces.iter().flatten().filter(|piece| piece.span.to > from);
            found.extend(
                later.filter(|piece| is_meant(run, piece)).filter_map(|p| self.standing(p)),
            );
        }
        found.sort_by_key(|StandingPiece { recorded, .. }| (recorded.span.to, recorded.number));
        found.reverse();
        found
    }
}

#[cfg(test)]
mod tests {
    use sandkeep_tree::{Discard, PathSet, write_dir};

    use super::*;
    use crate::history::tests::{call, first, restore, run, span, states};
    use crate::{Action, PastRestore, Selection, UndoCandidate};

    /// Each piece is its call, and the checkpoints around it.
    fn brokered(from: u64, to: u64, pieces: &[(Option<u32>, u64, u64)]) -> Run {
        let (run, trees) = (run(from, to), [write_dir(&Discard, 0, &[]).unwrap(); 2]);
        let pieces = (0..).zip(pieces).map(|(number, &(call, from, to))| RecordedPiece {
            run: run.id,
            number,
            span: span(from, to),
            piece: Piece { call, trees, marks: None },
        });
        Run { pieces: Some(pieces.collect()), ..run }
    }

    fn ends(pieces: &[StandingPiece]) -> Vec<u64> {
        pieces.iter().map(|piece| piece.recorded.span.to.0).collect()
    }

    fn undo(at: u64, candidate: &UndoCandidate, paths: PathSet) -> PastRestore {
        let pieces = PieceRange::of(&candidate.pieces);
        restore(
            at,
            Action::Undo {
                spans: vec![],
                edits: vec![],
                pieces,
                paths,
                kept: Vec::new(),
                unfinished: Vec::new(),
                rewind: None,
            },
        )
    }

    #[test]
    fn runs_that_overlap_are_each_undone_alone_and_nothing_goes_by_time() {
        let runs = vec![brokered(1, 3, &[(None, 1, 3)]), brokered(2, 4, &[(None, 2, 4)])];
        let newest = first(&History::new(runs.clone(), &[]), Selection::Newest, true);
        assert_eq!(ends(&newest.pieces), [4]);
        assert!(newest.reversals.is_empty() && newest.unclaimed.is_empty());

        let mut restores = vec![undo(5, &newest, PathSet::ALL)];
        let history = History::new(runs.clone(), &restores);
        assert_eq!(states(&history), [Undone::No, Undone::Yes]);
        assert_eq!(ends(&first(&history, Selection::Newest, false).pieces), [3]);
        restores.push(restore(7, Action::Redo { undo: restores[0].id }));
        assert_eq!(states(&History::new(runs, &restores)), [Undone::No; 2]);
    }

    #[test]
    fn a_call_has_what_its_background_job_wrote_later_and_the_run_has_the_rest() {
        let pieces = [(Some(0), 1, 2), (None, 2, 3), (Some(0), 3, 4), (Some(1), 3, 4)];
        let calls = vec![call(1, 2, ""), call(3, 4, "")];
        let runs = vec![Run { calls, ..brokered(1, 5, &pieces) }];
        let history = History::new(runs.clone(), &[]);
        let step = |version| first(&history, Selection::Step(Version(version)), false);
        assert_eq!([2, 4, 5].map(|at| ends(&step(at).pieces)), [vec![4, 2], vec![4], vec![3]]);
        assert_eq!(PieceRange::of(&step(2).pieces).len(), 2);

        let history = History::new(runs, &[undo(6, &step(2), PathSet::ALL)]);
        assert_eq!(states(&history), [Undone::Yes, Undone::No, Undone::No]);
        assert_eq!(ends(&first(&history, Selection::Newest, false).pieces), [4, 3]);
    }

    #[test]
    fn a_service_is_passed_over_unless_it_is_named() {
        let service = Run { service: true, ..brokered(1, 4, &[(None, 1, 4)]) };
        let history = History::new(vec![service.clone(), brokered(2, 3, &[(None, 2, 3)])], &[]);
        for selection in [Selection::Newest, Selection::Since(Version(1))] {
            let found = first(&history, selection, false);
            assert_eq!((ends(&found.pieces), ends(&found.of_services)), (vec![3], vec![4]));
        }
        assert_eq!(ends(&first(&history, Selection::Since(Version(1)), true).pieces), [4, 3]);
        let named = first(&history, Selection::Run(service.id), false);
        assert_eq!((ends(&named.pieces), ends(&named.of_services)), (vec![4], vec![]));
    }

    #[test]
    fn a_piece_is_undone_in_part_by_paths_or_by_a_restore_to_its_middle() {
        let runs = vec![brokered(1, 3, &[(None, 1, 3)])];
        let whole = first(&History::new(runs.clone(), &[]), Selection::Newest, false);
        let paths = PathSet(vec![RelPath::new("a").unwrap()]);
        let history = History::new(runs.clone(), &[undo(4, &whole, paths.clone())]);
        assert_eq!(states(&history), [Undone::Partly]);
        assert_eq!(first(&history, Selection::Newest, false).pieces[0].except, paths.0);
        for (version, state) in [(1, Undone::Yes), (2, Undone::Partly), (3, Undone::No)] {
            let back = restore(4, Action::Restore { version: Version(version) });
            assert_eq!(states(&History::new(runs.clone(), &[back])), [state]);
        }
    }
}
