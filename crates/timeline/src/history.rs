//! Which stretches of a timeline are the sandbox's doing, and which of those still stand.

mod recorded;
#[cfg(test)]
mod tests;

pub use self::recorded::{PieceRange, RecordedPiece, StandingPiece};

use std::collections::{HashMap, HashSet};

use sandkeep_tree::Dir;
use sandkeep_types::{Error, RelPath, Result, RunId, SandboxId, Version};
use serde::{Deserialize, Serialize};

use self::recorded::UndonePieces;
use crate::claims::{Claim, Edits};
use crate::span::Spans;
use crate::{Action, PastRestore, Run, Scope, Span, StepId, Stretch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    /// The newest run that has changes left.
    Newest,
    /// The step that ended at this checkpoint.
    Step(Version),
    Since(Version),
    /// The steps that lie wholly within it.
    Within(Span),
    /// Those within the first span, but for those within the second.
    Around(Span, Span),
    Run(RunId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Undone {
    No,
    Partly,
    Yes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HistoryStep {
    pub id: StepId,
    pub stretch: Stretch,
    /// False for what a plain undo passes over: a service's writes, or a gap between calls whose
    /// writer is unknown.
    pub claimed: bool,
    pub undone: Undone,
    /// Oldest first. Absent: it has the changes of its stretch, whoever made them.
    pub pieces: Option<Vec<RecordedPiece>>,
}

/// One thing that an undo might revert.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UndoCandidate {
    pub runs: Vec<RunId>,
    /// Newest first.
    pub pieces: Vec<StandingPiece>,
    /// What goes by time, newest first.
    pub reversals: Vec<Stretch>,
    /// The same, as [`Action::Undo`] records it.
    pub spans: Vec<Span>,
    pub edits: Vec<StepId>,
    /// The reversals within a run that had no write broker, so that anybody may have written.
    pub unattributed: Vec<Stretch>,
    /// What `--all` would revert too: by time, and the writes of services.
    pub unclaimed: Vec<Stretch>,
    pub of_services: Vec<StandingPiece>,
}

pub struct History {
    /// By their end, oldest first.
    runs: Vec<Run>,
    claims: Vec<Claim>,
    edits: Edits,
    /// Where a step that is no edit was open.
    claimed: Spans,
    /// Where a run without a write broker was open.
    unknown: Spans,
    /// Where only runs with one were. What their pieces leave is the user's.
    recorded: Spans,
    /// Those that no redo or later restore has cancelled, newest first.
    standing: Vec<PastRestore>,
    /// Where the changes were Sandkeep's own.
    restoring: Spans,
    /// What a restore went back over.
    hidden: Spans,
    /// Where all was reverted that no edit claims.
    undone: Spans,
    undone_edits: HashSet<StepId>,
    partly_undone: Vec<(Span, Vec<RelPath>)>,
    undone_pieces: HashMap<RunId, Vec<UndonePieces>>,
    /// Where an undo by time could not revert everything.
    unfinished: Spans,
}

impl History {
    /// `restores` is oldest first.
    pub fn new(mut runs: Vec<Run>, restores: &[PastRestore]) -> Self {
        let spans = |is_recorded| {
            runs.iter().filter(move |run| run.pieces.is_some() == is_recorded).map(|run| run.span)
        };
        let unknown: Spans = spans(false).collect();
        let recorded = spans(true).flat_map(|span| unknown.cut_from(span)).collect();
        runs.extend(restores.iter().filter_map(|restore| {
            let (id, span, calls) = (restore.as_run()?, restore.span, Vec::new());
            Some(Run {
                id,
                span,
                service: false,
                idle: false,
                calls,
                turns: Vec::new(),
                pieces: None,
            })
        }));
        runs.sort_by_key(|run| (run.span.to, run.span.from));
        let claims: Vec<_> = runs.iter().flat_map(Run::claims).collect();
        let span_of: HashMap<_, _> = claims.iter().map(|claim| (claim.id, claim.span)).collect();

        let (mut standing, mut hidden, mut undone) = (Vec::new(), Vec::new(), Vec::new());
        let (mut undone_edits, mut partly_undone) = (HashSet::new(), Vec::new());
        let (mut horizon, mut redone) = (Version::NOW, HashSet::new());
        let (mut undone_pieces, mut unfinished_spans) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for restore in restores.iter().rev() {
            if restore.span.to > horizon || redone.contains(&restore.id) {
                continue;
            }
            // A step that was still open was undone only so far.
            let so_far = |span: &Span| Span { to: span.to.min(restore.span.from), ..*span };
            if let Action::Undo { spans, pieces, paths, kept, unfinished, .. } = &restore.action {
                for range in pieces {
                    undone_pieces.entry(range.run).or_default().push(UndonePieces {
                        range: *range,
                        paths: paths.clone(),
                        kept: kept.clone(),
                        unfinished: unfinished.clone(),
                    });
                }
                unfinished_spans.extend(spans.iter().filter(|_| !kept.is_empty()).map(so_far));
            }
            match &restore.action {
                Action::Restore { version } => horizon = *version,
                Action::Fork { .. } => horizon = Version(0),
                Action::Redo { undo } => drop(redone.insert(*undo)),
                Action::Undo { spans, edits, paths, .. } if paths.is_all() => {
                    undone.extend(spans.iter().map(so_far));
                    undone_edits.extend(edits);
                }
                Action::Undo { spans, edits, paths, .. } => {
                    let spans = spans.iter().chain(edits.iter().filter_map(|id| span_of.get(id)));
                    partly_undone.extend(spans.map(|span| (so_far(span), paths.0.clone())));
                }
                _ => {}
            }
            hidden.push(Span { from: horizon, to: restore.span.from });
            standing.push(restore.clone());
        }
        // Setting aside takes back part of a run, and so belongs to it.
        let is_ours = |restore: &&PastRestore| {
            !matches!(restore.action, Action::SetAside { .. } | Action::Apply { .. })
        };
        Self {
            restoring: restores.iter().filter(is_ours).map(|restore| restore.span).collect(),
            hidden: hidden.into_iter().collect(),
            undone: undone.into_iter().collect(),
            claimed: claims.iter().filter(|c| c.paths.is_none()).map(|c| c.span).collect(),
            edits: Edits::among(&claims),
            runs,
            claims,
            standing,
            undone_edits,
            partly_undone,
            undone_pieces,
            unfinished: unfinished_spans.into_iter().collect(),
            unknown,
            recorded,
        }
    }

    /// Oldest first.
    pub fn steps(&self) -> Vec<HistoryStep> {
        let claimed = self.claims.iter().map(|claim| {
            let Claim { id, span, .. } = *claim;
            let stretch = match claim.paths.clone() {
                None => self.edits.rest_of(span),
                only => Stretch { span, scope: Scope { only, except: Vec::new() } },
            };
            let left =
                if claim.paths.is_some() { self.left_of_edit(claim) } else { self.left(span) };
            HistoryStep {
                id,
                stretch,
                claimed: true,
                undone: self.how_undone(span, &left),
                pieces: None,
            }
        });
        let gaps = self.runs_with_gaps().flat_map(|run| {
            let parts = self.claimed.cut_from(run.span).into_iter();
            let parts = parts.flat_map(|part| self.restoring.cut_from(part));
            parts.flat_map(|part| self.edits.cut(part)).map(|span| HistoryStep {
                id: StepId { run: run.id, call: None },
                stretch: self.edits.rest_of(span),
                claimed: false,
                undone: self.how_undone(span, &self.left(span)),
                pieces: None,
            })
        });
        let recorded = self.runs.iter().flat_map(|run| self.recorded_steps(run));
        let mut steps: Vec<_> = claimed.chain(gaps).chain(recorded).collect();
        steps.sort_by_key(|step| (step.stretch.span.to, step.stretch.span.from));
        steps
    }

    /// Where a claimed step and a gap end together, it is the claimed one. Next, a call comes first.
    pub fn step_ending_at(&self, version: Version) -> Result<HistoryStep> {
        let steps = self.steps().into_iter().filter(|step| step.stretch.span.to == version);
        let best = steps.max_by_key(|step| {
            (step.stretch.span.from < version, step.claimed, step.id.call.is_some())
        });
        best.ok_or_else(|| {
            Error::not_found(format!("no step ended at {version}"))
                .hint("`sandkeep log` lists the steps")
        })
    }

    /// What `selection` may mean, best first. The first that changes something is the one.
    pub fn candidates(
        &self,
        selection: Selection,
        all: bool,
    ) -> Result<Box<dyn Iterator<Item = UndoCandidate> + Send + '_>> {
        let of_run = move |run: &Run, is_named: bool| {
            let is_chosen = |id: StepId, _| id.run == run.id;
            self.candidate(vec![run.id], &is_chosen, run.span, all, is_named)
        };
        let one = match selection {
            Selection::Newest => {
                let runs = self.runs.iter().rev().filter(|run| !run.idle);
                let found = runs.map(move |run| of_run(run, false));
                let found = found.filter(|one| !one.reversals.is_empty() || !one.pieces.is_empty());
                let nothing = std::iter::once_with(move || UndoCandidate {
                    unclaimed: self.stretches(self.gaps_after(Version(0), all)),
                    of_services: self.pieces_after(Version(0), |run, _| run.service && !all),
                    ..UndoCandidate::default()
                });
                return Ok(Box::new(found.chain(nothing)));
            }
            Selection::Run(id) => {
                let run = self.runs.iter().find(|run| run.id == id);
                of_run(run.ok_or_else(|| Error::not_found(format!("there is no run {id}")))?, true)
            }
            Selection::Step(version) => {
                let HistoryStep { id, stretch, .. } = self.step_ending_at(version)?;
                // A run's own writes can be several steps, one for each turn.
                let is_chosen = |step, one: Span| {
                    step == id && (id.call.is_some() || one.from < stretch.span.to)
                };
                self.candidate(vec![id.run], &is_chosen, stretch.span, all, true)
            }
            Selection::Within(span) | Selection::Around(span, _) => {
                let is_spared =
                    |one| matches!(selection, Selection::Around(_, gap) if gap.contains(one));
                let is_taken = |one| span.contains(one) && !is_spared(one);
                let runs = self.runs.iter().filter(|run| is_taken(run.span));
                let ids = runs.map(|run| run.id).collect();
                self.candidate(ids, &|_, one| is_taken(one), span, all, false)
            }
            Selection::Since(from) => {
                let runs = self.runs.iter().filter(|run| run.span.to > from);
                let to = runs.clone().next_back().map_or(from, |run| run.span.to);
                let ids = runs.map(|run| run.id).collect();
                self.candidate(ids, &|_, one| one.to > from, Span { from, to }, all, false)
            }
        };
        Ok(Box::new(std::iter::once(one)))
    }

    /// What each of these runs wrote within its span.
    pub fn of_turns(&self, turns: &[(RunId, Span)], all: bool) -> UndoCandidate {
        let is_chosen = |id: StepId, one: Span| {
            turns
                .iter()
                .any(|(run, span)| *run == id.run && one.to > span.from && one.from < span.to)
        };
        let from = turns.iter().map(|(_, span)| span.from).min().unwrap_or(Version::NOW);
        let to = turns.iter().map(|(_, span)| span.to).max().unwrap_or(Version::NOW);
        let mut runs = Vec::from_iter(turns.iter().map(|(run, _)| *run));
        runs.dedup();
        self.candidate(runs, &is_chosen, Span { from, to }, all, true)
    }

    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.iter().rfind(|run| run.id == id)
    }

    /// The run that ended last, a service only if there is no other.
    pub fn last_run(&self) -> Option<&Run> {
        self.runs.iter().rfind(|run| !run.service).or(self.runs.last())
    }

    /// Whether a merged fork, or a run without a write broker, has changes left after `version`.
    pub fn has_steps_by_time_since(&self, version: Version) -> bool {
        let mut later =
            self.runs.iter().filter(|run| run.pieces.is_none() && run.span.to > version);
        later.any(|run| !run.idle && !self.left(run.span).is_empty())
    }

    /// The undo that a redo would reverse.
    pub fn last_undo(&self) -> Option<&PastRestore> {
        self.standing.iter().find(|restore| matches!(restore.action, Action::Undo { .. }))
    }

    /// The tree of `fork` that was merged last, unless that merge was undone.
    pub fn last_applied(&self, fork: SandboxId) -> Option<Dir> {
        self.standing.iter().find_map(|restore| match &restore.action {
            Action::Apply { fork: merged, tree, .. }
                if *merged == fork && !self.left(restore.span).is_empty() =>
            {
                Some(*tree)
            }
            _ => None,
        })
    }

    /// The parts of `span` that no restore made or went back over.
    fn in_effect(&self, span: Span) -> Vec<Span> {
        let parts = self.restoring.cut_from(span).into_iter();
        parts.flat_map(|part| self.hidden.cut_from(part)).collect()
    }

    /// The parts of `span` whose changes have not been reverted, edits aside.
    fn left(&self, span: Span) -> Vec<Span> {
        self.in_effect(span).into_iter().flat_map(|part| self.undone.cut_from(part)).collect()
    }

    fn left_of_edit(&self, edit: &Claim) -> Vec<Span> {
        if self.undone_edits.contains(&edit.id) { Vec::new() } else { self.in_effect(edit.span) }
    }

    fn how_undone(&self, span: Span, left: &[Span]) -> Undone {
        let is_partly = || self.partly_undone.iter().any(|(one, _)| one.overlap(span).is_some());
        match left == self.restoring.cut_from(span) {
            false if left.is_empty() && self.unfinished.during(span).next().is_none() => {
                Undone::Yes
            }
            true if !is_partly() => Undone::No,
            _ => Undone::Partly,
        }
    }

    fn runs_with_gaps(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().filter(|run| run.has_gaps() && run.pieces.is_none())
    }

    fn gaps_after(&self, from: Version, all: bool) -> Vec<Span> {
        let runs = self.runs_with_gaps().filter(|run| !run.idle && !all);
        let gaps =
            runs.filter(|run| run.span.to > from).flat_map(|r| self.claimed.cut_from(r.span));
        gaps.filter(|gap| gap.to > from).flat_map(|gap| self.left(gap)).collect()
    }

    fn stretches(&self, spans: Vec<Span>) -> Vec<Stretch> {
        let spans = spans.into_iter().collect::<Spans>().0.into_iter();
        spans.flat_map(|span| self.edits.cut(span)).map(|span| self.edits.rest_of(span)).collect()
    }

    /// `is_named`: the user has picked the run or the step, so it may be a service's.
    fn candidate(
        &self,
        runs: Vec<RunId>,
        is_chosen: &dyn Fn(StepId, Span) -> bool,
        within: Span,
        all: bool,
        is_named: bool,
    ) -> UndoCandidate {
        let is_taken = |run: &Run, piece: &RecordedPiece| {
            is_chosen(piece.step(), piece.span) && (all || is_named || !run.service)
        };
        let pieces = if is_named {
            self.remains_after(within.from, is_taken)
        } else {
            self.pieces_after(within.from, is_taken)
        };
        let of_services =
            self.pieces_after(within.from, |run, one| run.service && !all && !is_taken(run, one));

        let (mut rest, mut edited, mut edits) = (Vec::new(), Vec::new(), Vec::new());
        for claim in self.claims.iter().filter(|claim| is_chosen(claim.id, claim.span)) {
            let Some(span) = claim.span.overlap(within) else { continue };
            match &claim.paths {
                None => rest.extend(self.left(span)),
                Some(paths) if !paths.is_empty() => {
                    let left = self.left_of_edit(claim).into_iter().filter_map(|s| s.overlap(span));
                    let before = edited.len();
                    edited.extend(left);
                    edits.extend((edited.len() > before).then_some(claim.id));
                }
                Some(_) => {}
            }
        }
        let mut unclaimed = self.gaps_after(within.from, all);
        let between = self.claimed.cut_from(within).into_iter();
        let between = between.flat_map(|gap| self.recorded.cut_from(gap));
        if all { &mut rest } else { &mut unclaimed }.extend(between.flat_map(|gap| self.left(gap)));

        let (rest, mut reversals) = (Spans::from_iter(rest), Vec::new());
        let chosen: HashSet<_> = edits.iter().copied().collect();
        for whole in edited.into_iter().chain(rest.0.iter().copied()).collect::<Spans>().0 {
            let parts = whole.cut_at(rest.during(whole).flat_map(|one| [one.from, one.to]));
            for span in parts.into_iter().flat_map(|part| self.edits.cut(part)) {
                reversals.push(self.reversal(span, rest.during(span).next().is_some(), &chosen));
            }
        }
        reversals.reverse();
        let is_unknown = |one: &&Stretch| self.unknown.during(one.span).next().is_some();
        let unattributed = reversals.iter().filter(is_unknown).cloned().collect();
        let (spans, unclaimed) = (rest.0, self.stretches(unclaimed));
        UndoCandidate {
            runs,
            pieces,
            reversals,
            spans,
            edits,
            unattributed,
            unclaimed,
            of_services,
        }
    }

    /// What to revert in a span within which no edit starts or ends.
    fn reversal(&self, span: Span, with_rest: bool, chosen: &HashSet<StepId>) -> Stretch {
        let paths = |wanted: bool| {
            let edits = self.edits.during(span).filter(|edit| chosen.contains(&edit.id) == wanted);
            edits.flat_map(Claim::named).cloned().collect::<Vec<_>>()
        };
        let (ours, mut except) = (paths(true), paths(false));
        except.retain(|path| !ours.contains(path));
        let earlier = self.partly_undone.iter().filter(|(undone, _)| undone.contains(span));
        except.extend(earlier.flat_map(|(_, paths)| paths).cloned());
        Stretch { span, scope: Scope { only: (!with_rest).then_some(ours), except } }
    }
}
