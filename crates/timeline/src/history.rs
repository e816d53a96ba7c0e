//! Which stretches of a timeline are the sandbox's doing, and which of those still stand.

use std::collections::HashSet;

use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{Error, RelPath, RestoreId, Result, RunId, SandboxId, SandboxName, Version};
use serde::{Deserialize, Serialize};

use crate::span::{Span, Spans};

#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub id: RunId,
    pub span: Span,
    /// A service opens no step.
    pub service: bool,
    /// It is known to have changed nothing.
    pub idle: bool,
    /// Another sandbox ran in the same workspace meanwhile.
    pub shared: bool,
}

/// A finished pass through the restore path, from its safety snapshot to its result.
#[derive(Clone, Debug)]
pub struct Restore {
    pub id: RestoreId,
    pub action: Action,
    pub span: Span,
}

/// Why the restore path was taken.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Action {
    Restore {
        version: Version,
    },
    /// `tree` is the snapshot's, and the base of a later merge back.
    Fork {
        source: SandboxId,
        version: Version,
        tree: Dir,
    },
    Undo {
        spans: Vec<Span>,
        paths: PathSet,
    },
    Redo {
        undo: RestoreId,
    },
    /// `tree` is the fork's, and the base of the next merge.
    Apply {
        fork: SandboxId,
        name: SandboxName,
        tree: Dir,
    },
    SetAside {
        paths: Vec<RelPath>,
    },
    Accept {
        paths: Vec<RelPath>,
    },
    Rebuild,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selection {
    /// The newest run that has changes left.
    Newest,
    /// The step that ended at this checkpoint.
    Step(Version),
    Since(Version),
    Run(RunId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Undone {
    No,
    Partly,
    Yes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub run: RunId,
    pub span: Span,
    /// False for a stretch of a service's run, which only `--all` reverts.
    pub claimed: bool,
    pub undone: Undone,
}

/// One thing that an undo might revert.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Candidate {
    pub runs: Vec<RunId>,
    /// Newest first.
    pub reversals: Vec<Reversal>,
    /// Where another run may have made the changes.
    pub doubts: Vec<Span>,
    /// What `--all` would revert too.
    pub unclaimed: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reversal {
    pub span: Span,
    /// These were reverted before, and may have been edited since.
    pub except: Vec<RelPath>,
}

pub struct History {
    /// By their end, oldest first.
    runs: Vec<Run>,
    /// Those that no redo or later restore has cancelled, newest first.
    standing: Vec<Restore>,
    /// Stretches in which the changes were Sandkeep's own.
    restoring: Spans,
    /// Stretches whose changes were all reverted.
    undone: Spans,
    partly_undone: Vec<(Span, Vec<RelPath>)>,
    claimed: Spans,
}

impl Restore {
    /// A merged fork is undone like a run, under this id.
    pub fn as_run(&self) -> Option<RunId> {
        matches!(self.action, Action::Apply { .. }).then_some(RunId(self.id.0))
    }
}

impl History {
    /// `restores` is oldest first.
    pub fn new(mut runs: Vec<Run>, restores: &[Restore]) -> Self {
        runs.extend(restores.iter().filter_map(|restore| {
            let (id, span) = (restore.as_run()?, restore.span);
            Some(Run { id, span, service: false, idle: false, shared: false })
        }));
        runs.sort_by_key(|run| (run.span.to, run.span.from));

        let (mut standing, mut undone, mut partly_undone) = (Vec::new(), Vec::new(), Vec::new());
        let (mut horizon, mut redone) = (Version::NOW, HashSet::new());
        for restore in restores.iter().rev() {
            if restore.span.to > horizon || redone.contains(&restore.id) {
                continue;
            }
            match &restore.action {
                Action::Restore { version } => horizon = *version,
                Action::Fork { .. } => horizon = Version(0),
                Action::Redo { undo } => drop(redone.insert(*undo)),
                Action::Undo { spans, paths } => {
                    // A step that was still open was undone only so far.
                    let so_far = |span: &Span| Span { to: span.to.min(restore.span.from), ..*span };
                    let spans = spans.iter().map(so_far);
                    match paths.is_all() {
                        true => undone.extend(spans),
                        false => partly_undone.extend(spans.map(|span| (span, paths.0.clone()))),
                    }
                }
                _ => {}
            }
            undone.push(Span { from: horizon, to: restore.span.from });
            standing.push(restore.clone());
        }
        // Setting aside takes back part of a run, and so belongs to it.
        let is_ours = |restore: &&Restore| {
            !matches!(restore.action, Action::SetAside { .. } | Action::Apply { .. })
        };
        Self {
            restoring: restores.iter().filter(is_ours).map(|restore| restore.span).collect(),
            undone: undone.into_iter().collect(),
            claimed: runs.iter().filter(|run| !run.service).map(|run| run.span).collect(),
            runs,
            standing,
            partly_undone,
        }
    }

    /// Oldest first.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        for run in &self.runs {
            let spans = if run.service { self.own_parts(run) } else { vec![run.span] };
            steps.extend(spans.into_iter().map(|span| Step {
                run: run.id,
                span,
                claimed: !run.service,
                undone: self.how_undone(span),
            }));
        }
        steps.sort_by_key(|step| (step.span.to, step.span.from));
        steps
    }

    /// What `selection` may mean, best first. The first that changes something is the one.
    pub fn candidates(
        &self,
        selection: Selection,
        all: bool,
    ) -> Result<Box<dyn Iterator<Item = Candidate> + Send + '_>> {
        let of_run = move |run: &Run| self.candidate(&[run], run.span, all);
        let one = match selection {
            Selection::Newest => {
                let runs = self.runs.iter().rev();
                let runs = runs.filter(move |run| !run.idle && (all || !run.service));
                let found = runs.map(of_run).filter(|found| !found.reversals.is_empty());
                let unclaimed = self.unclaimed_after(Version(0), all);
                return Ok(Box::new(found.chain([Candidate { unclaimed, ..Default::default() }])));
            }
            Selection::Run(id) => of_run(self.run(id)?),
            Selection::Step(version) => {
                let step = self.steps().into_iter().find(|step| step.span.to == version);
                let step = step.ok_or_else(|| {
                    Error::not_found(format!("no step ended at {version}"))
                        .hint("`sandkeep log` lists the steps")
                })?;
                self.candidate(&[self.run(step.run)?], step.span, all)
            }
            Selection::Since(from) => {
                let runs: Vec<_> = self.runs.iter().filter(|run| run.span.to > from).collect();
                let to = runs.last().map_or(from, |run| run.span.to);
                self.candidate(&runs, Span { from, to }, all)
            }
        };
        Ok(Box::new(std::iter::once(one)))
    }

    /// The undo that a redo would reverse.
    pub fn last_undo(&self) -> Option<&Restore> {
        self.standing.iter().find(|restore| matches!(restore.action, Action::Undo { .. }))
    }

    /// The tree of `fork` that was merged last, unless that merge was undone.
    pub fn last_applied(&self, fork: SandboxId) -> Option<Dir> {
        self.standing.iter().find_map(|restore| match &restore.action {
            Action::Apply { fork: merged, tree, .. }
                if *merged == fork && self.how_undone(restore.span) != Undone::Yes =>
            {
                Some(*tree)
            }
            _ => None,
        })
    }

    fn run(&self, id: RunId) -> Result<&Run> {
        let run = self.runs.iter().find(|run| run.id == id);
        run.ok_or_else(|| Error::not_found(format!("there is no run {id}")))
    }

    fn own_parts(&self, run: &Run) -> Vec<Span> {
        let parts = if run.service { self.claimed.cut_from(run.span) } else { vec![run.span] };
        parts.into_iter().flat_map(|part| self.restoring.cut_from(part)).collect()
    }

    /// The parts of `span` whose changes have not been reverted.
    fn left(&self, span: Span) -> Vec<Span> {
        let parts = self.restoring.cut_from(span);
        parts.into_iter().flat_map(|part| self.undone.cut_from(part)).collect()
    }

    fn how_undone(&self, span: Span) -> Undone {
        let left = self.left(span);
        if left.is_empty() {
            Undone::Yes
        } else if left != self.restoring.cut_from(span)
            || self.partly_undone.iter().any(|(undone, _)| undone.overlap(span).is_some())
        {
            Undone::Partly
        } else {
            Undone::No
        }
    }

    fn unclaimed_after(&self, from: Version, all: bool) -> Vec<Span> {
        let services = self.runs.iter().filter(|run| run.service && !run.idle && !all);
        let parts = services.flat_map(|run| self.own_parts(run)).filter(|part| part.to > from);
        parts.flat_map(|part| self.left(part)).collect()
    }

    fn candidate(&self, runs: &[&Run], within: Span, all: bool) -> Candidate {
        let of_steps = runs.iter().filter(|run| !run.service).map(|run| run.span);
        let of_steps: Spans = of_steps.filter_map(|span| span.overlap(within)).collect();
        let between = match runs {
            [only] if only.service && only.span.contains(within) => self.claimed.cut_from(within),
            _ => of_steps.cut_from(within),
        };
        let between = between.into_iter().flat_map(|span| self.left(span));
        let mut spans: Vec<_> = of_steps.0.iter().flat_map(|span| self.left(*span)).collect();
        let mut unclaimed = self.unclaimed_after(within.from, all);
        if all { &mut spans } else { &mut unclaimed }.extend(between);
        spans.sort_unstable();

        let ids: HashSet<_> = runs.iter().map(|run| run.id).collect();
        let is_rival = |run: &&Run| !run.service && (run.shared || !ids.contains(&run.id));
        let rivals: Spans = self.runs.iter().filter(is_rival).map(|run| run.span).collect();
        let doubts = spans.iter().flat_map(|span| rivals.0.iter().filter_map(|r| r.overlap(*span)));
        Candidate {
            runs: runs.iter().map(|run| run.id).collect(),
            reversals: spans.iter().rev().map(|span| self.reversal(*span)).collect(),
            doubts: doubts.collect(),
            unclaimed: unclaimed.into_iter().collect::<Spans>().0,
        }
    }

    fn reversal(&self, span: Span) -> Reversal {
        let earlier = self.partly_undone.iter().filter(|(undone, _)| undone.contains(span));
        Reversal { span, except: earlier.flat_map(|(_, paths)| paths).cloned().collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(from: u64, to: u64) -> Span {
        Span { from: Version(from), to: Version(to) }
    }

    fn run(from: u64, to: u64) -> Run {
        let id = RunId(from.to_be_bytes());
        Run { id, span: span(from, to), service: false, idle: false, shared: false }
    }

    fn restore(from: u64, action: Action) -> Restore {
        Restore { id: RestoreId(from.to_be_bytes()), action, span: span(from, from + 1) }
    }

    fn undo(at: u64, undone: Span) -> Restore {
        restore(at, Action::Undo { spans: vec![undone], paths: PathSet::ALL })
    }

    fn first(history: &History, selection: Selection, all: bool) -> Candidate {
        history.candidates(selection, all).unwrap().next().unwrap()
    }

    fn reverted(history: &History, selection: Selection, all: bool) -> Vec<Span> {
        first(history, selection, all).reversals.iter().map(|reversal| reversal.span).collect()
    }

    #[test]
    fn undo_and_redo_work_as_a_stack() {
        let runs = vec![run(1, 2), run(3, 4)];
        let mut restores = vec![undo(5, span(3, 4))];
        let history = History::new(runs.clone(), &restores);
        assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);

        restores.push(undo(7, span(1, 2)));
        restores.push(restore(9, Action::Redo { undo: restores[1].id }));
        let history = History::new(runs, &restores);
        assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);
        assert_eq!(history.last_undo().unwrap().id, restores[0].id);
    }

    #[test]
    fn a_restore_hides_later_runs_until_its_safety_snapshot_is_restored() {
        let runs = vec![run(1, 2), run(3, 4)];
        let mut restores = vec![restore(5, Action::Restore { version: Version(2) })];
        let history = History::new(runs.clone(), &restores);
        assert_eq!(reverted(&history, Selection::Newest, false), [span(1, 2)]);

        restores.push(restore(7, Action::Restore { version: Version(5) }));
        assert_eq!(
            reverted(&History::new(runs, &restores), Selection::Newest, false),
            [span(3, 4)]
        );
    }

    #[test]
    fn an_undo_during_a_run_is_not_that_runs_doing() {
        let history = History::new(vec![run(1, 2), run(3, 6)], &[undo(4, span(1, 2))]);
        assert_eq!(reverted(&history, Selection::Newest, false), [span(5, 6), span(3, 4)]);
    }

    #[test]
    fn overlapping_runs_are_in_doubt_unless_both_are_undone() {
        let history = History::new(vec![run(1, 3), run(2, 4)], &[]);
        assert_eq!(first(&history, Selection::Newest, false).doubts, [span(2, 3)]);
        let both = first(&history, Selection::Since(Version(1)), false);
        assert_eq!((both.reversals[0].span, both.doubts), (span(1, 4), vec![]));
    }

    #[test]
    fn what_no_step_claims_needs_all() {
        let history = History::new(vec![run(1, 2), run(3, 4)], &[]);
        let since = Selection::Since(Version(1));
        assert_eq!(first(&history, since, false).unclaimed, [span(2, 3)]);
        assert_eq!(reverted(&history, since, true), [span(3, 4), span(2, 3), span(1, 2)]);

        let history = History::new(vec![Run { service: true, ..run(1, 4) }, run(2, 3)], &[]);
        let step = first(&history, Selection::Newest, false);
        assert_eq!((step.reversals[0].span, step.doubts), (span(2, 3), vec![]));
        assert_eq!(step.unclaimed, [span(3, 4)]);
        assert_eq!(reverted(&history, Selection::Newest, true), [span(3, 4), span(1, 2)]);
    }
}
