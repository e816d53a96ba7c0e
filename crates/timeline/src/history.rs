//! Which stretches of a timeline are the sandbox's doing, and which of those still stand.

#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use sandkeep_types::{Error, RelPath, Result, RunId, SandboxId, Version};
use serde::{Deserialize, Serialize};

use crate::claims::{Claim, Edits};
use crate::span::Spans;
use crate::{Action, Restore, Run, Scope, Span, StepId, Stretch};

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
pub struct Step {
    pub id: StepId,
    pub stretch: Stretch,
    /// False for a gap in a service's or an agent's run, which only `--all` reverts.
    pub claimed: bool,
    pub undone: Undone,
}

/// One thing that an undo might revert.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Candidate {
    pub runs: Vec<RunId>,
    /// Newest first.
    pub reversals: Vec<Stretch>,
    /// The same, as [`Action::Undo`] records it.
    pub spans: Vec<Span>,
    pub edits: Vec<StepId>,
    /// Where another step may have made the changes.
    pub doubts: Vec<Stretch>,
    /// What `--all` would revert too.
    pub unclaimed: Vec<Stretch>,
}

pub struct History {
    /// By their end, oldest first.
    runs: Vec<Run>,
    claims: Vec<Claim>,
    edits: Edits,
    /// Where a step that is no edit was open.
    claimed: Spans,
    /// Those that no redo or later restore has cancelled, newest first.
    standing: Vec<Restore>,
    /// Where the changes were Sandkeep's own.
    restoring: Spans,
    /// What a restore went back over.
    hidden: Spans,
    /// Where all was reverted that no edit claims.
    undone: Spans,
    undone_edits: HashSet<StepId>,
    partly_undone: Vec<(Span, Vec<RelPath>)>,
}

impl History {
    /// `restores` is oldest first.
    pub fn new(mut runs: Vec<Run>, restores: &[Restore]) -> Self {
        runs.extend(restores.iter().filter_map(|restore| {
            let (id, span, calls) = (restore.as_run()?, restore.span, Vec::new());
            Some(Run { id, span, service: false, idle: false, shared: false, calls })
        }));
        runs.sort_by_key(|run| (run.span.to, run.span.from));
        let claims: Vec<_> = runs.iter().flat_map(Run::claims).collect();
        let span_of: HashMap<_, _> = claims.iter().map(|claim| (claim.id, claim.span)).collect();

        let (mut standing, mut hidden, mut undone) = (Vec::new(), Vec::new(), Vec::new());
        let (mut undone_edits, mut partly_undone) = (HashSet::new(), Vec::new());
        let (mut horizon, mut redone) = (Version::NOW, HashSet::new());
        for restore in restores.iter().rev() {
            if restore.span.to > horizon || redone.contains(&restore.id) {
                continue;
            }
            // A step that was still open was undone only so far.
            let so_far = |span: &Span| Span { to: span.to.min(restore.span.from), ..*span };
            match &restore.action {
                Action::Restore { version } => horizon = *version,
                Action::Fork { .. } => horizon = Version(0),
                Action::Redo { undo } => drop(redone.insert(*undo)),
                Action::Undo { spans, edits, paths } if paths.is_all() => {
                    undone.extend(spans.iter().map(so_far));
                    undone_edits.extend(edits);
                }
                Action::Undo { spans, edits, paths } => {
                    let spans = spans.iter().chain(edits.iter().filter_map(|id| span_of.get(id)));
                    partly_undone.extend(spans.map(|span| (so_far(span), paths.0.clone())));
                }
                _ => {}
            }
            hidden.push(Span { from: horizon, to: restore.span.from });
            standing.push(restore.clone());
        }
        // Setting aside takes back part of a run, and so belongs to it.
        let is_ours = |restore: &&Restore| {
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
        }
    }

    /// Oldest first.
    pub fn steps(&self) -> Vec<Step> {
        let claimed = self.claims.iter().map(|claim| {
            let Claim { id, span, .. } = *claim;
            let stretch = match claim.paths.clone() {
                None => self.edits.rest_of(span),
                only => Stretch { span, scope: Scope { only, except: Vec::new() } },
            };
            let left =
                if claim.paths.is_some() { self.left_of_edit(claim) } else { self.left(span) };
            Step { id, stretch, claimed: true, undone: self.how_undone(span, &left) }
        });
        let gaps = self.runs.iter().filter(|run| run.has_gaps()).flat_map(|run| {
            let parts = self.claimed.cut_from(run.span).into_iter();
            let parts = parts.flat_map(|part| self.restoring.cut_from(part));
            parts.flat_map(|part| self.edits.cut(part)).map(|span| Step {
                id: StepId { run: run.id, call: None },
                stretch: self.edits.rest_of(span),
                claimed: false,
                undone: self.how_undone(span, &self.left(span)),
            })
        });
        let mut steps: Vec<_> = claimed.chain(gaps).collect();
        steps.sort_by_key(|step| (step.stretch.span.to, step.stretch.span.from));
        steps
    }

    /// Where a claimed step and a gap end together, it is the claimed one.
    pub fn step_ending_at(&self, version: Version) -> Result<Step> {
        let steps = self.steps().into_iter().filter(|step| step.stretch.span.to == version);
        let best = steps.max_by_key(|step| (step.stretch.span.from < version, step.claimed));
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
    ) -> Result<Box<dyn Iterator<Item = Candidate> + Send + '_>> {
        let of_run = move |run: &Run| {
            self.candidate(vec![run.id], &|claim| claim.id.run == run.id, run.span, all)
        };
        let one = match selection {
            Selection::Newest => {
                let runs = self.runs.iter().rev().filter(|run| !run.idle);
                let found = runs.map(of_run).filter(|found| !found.reversals.is_empty());
                let unclaimed = self.stretches(self.gaps_after(Version(0), all));
                return Ok(Box::new(found.chain([Candidate { unclaimed, ..Default::default() }])));
            }
            Selection::Run(id) => {
                let run = self.runs.iter().find(|run| run.id == id);
                of_run(run.ok_or_else(|| Error::not_found(format!("there is no run {id}")))?)
            }
            Selection::Step(version) => {
                let Step { id, stretch, .. } = self.step_ending_at(version)?;
                self.candidate(vec![id.run], &|claim| claim.id == id, stretch.span, all)
            }
            Selection::Within(span) | Selection::Around(span, _) => {
                let is_spared =
                    |one| matches!(selection, Selection::Around(_, gap) if gap.contains(one));
                let is_taken = |one| span.contains(one) && !is_spared(one);
                let runs = self.runs.iter().filter(|run| is_taken(run.span));
                self.candidate(
                    runs.map(|run| run.id).collect(),
                    &|claim| is_taken(claim.span),
                    span,
                    all,
                )
            }
            Selection::Since(from) => {
                let runs = self.runs.iter().filter(|run| run.span.to > from);
                let to = runs.clone().next_back().map_or(from, |run| run.span.to);
                let ids = runs.map(|run| run.id).collect();
                self.candidate(ids, &|claim| claim.span.to > from, Span { from, to }, all)
            }
        };
        Ok(Box::new(std::iter::once(one)))
    }

    /// The span of the run that ended last, a service only if there is no other.
    pub fn last_run(&self) -> Option<Span> {
        self.runs.iter().rfind(|run| !run.service).or(self.runs.last()).map(|run| run.span)
    }

    /// The undo that a redo would reverse.
    pub fn last_undo(&self) -> Option<&Restore> {
        self.standing.iter().find(|restore| matches!(restore.action, Action::Undo { .. }))
    }

    /// The tree of `fork` that was merged last, unless that merge was undone.
    pub fn last_applied(&self, fork: SandboxId) -> Option<sandkeep_tree::Dir> {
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
            false if left.is_empty() => Undone::Yes,
            true if !is_partly() => Undone::No,
            _ => Undone::Partly,
        }
    }

    fn gaps_after(&self, from: Version, all: bool) -> Vec<Span> {
        let runs = self.runs.iter().filter(|run| run.has_gaps() && !run.idle && !all);
        let gaps =
            runs.filter(|run| run.span.to > from).flat_map(|r| self.claimed.cut_from(r.span));
        gaps.filter(|gap| gap.to > from).flat_map(|gap| self.left(gap)).collect()
    }

    fn stretches(&self, spans: Vec<Span>) -> Vec<Stretch> {
        let spans = spans.into_iter().collect::<Spans>().0.into_iter();
        spans.flat_map(|span| self.edits.cut(span)).map(|span| self.edits.rest_of(span)).collect()
    }

    fn candidate(
        &self,
        runs: Vec<RunId>,
        is_chosen: &dyn Fn(&Claim) -> bool,
        within: Span,
        all: bool,
    ) -> Candidate {
        let (mut rest, mut edited, mut edits, mut rivals) = (vec![], vec![], vec![], vec![]);
        for claim in &self.claims {
            let Some(span) = claim.span.overlap(within) else { continue };
            match (is_chosen(claim), &claim.paths) {
                (true, None) => rest.extend(self.left(span)),
                (false, None) => rivals.push(span),
                (true, Some(paths)) if !paths.is_empty() => {
                    let left = self.left_of_edit(claim).into_iter().filter_map(|s| s.overlap(span));
                    let before = edited.len();
                    edited.extend(left);
                    edits.extend((edited.len() > before).then_some(claim.id));
                }
                (_, Some(_)) => {}
            }
        }
        rivals.extend(self.runs.iter().filter(|run| run.shared).map(|run| run.span));
        let mut unclaimed = self.gaps_after(within.from, all);
        let between = self.claimed.cut_from(within).into_iter().flat_map(|gap| self.left(gap));
        if all { &mut rest } else { &mut unclaimed }.extend(between);

        let [rest, rivals] = [rest, rivals].map(Spans::from_iter);
        let (mut reversals, mut doubts) = (Vec::new(), Vec::new());
        let chosen: HashSet<_> = edits.iter().copied().collect();
        for whole in edited.into_iter().chain(rest.0.iter().copied()).collect::<Spans>().0 {
            let pieces = whole.cut_at(rest.during(whole).flat_map(|one| [one.from, one.to]));
            for span in pieces.into_iter().flat_map(|piece| self.edits.cut(piece)) {
                let is_rest = rest.during(span).next().is_some();
                let (reversal, contested) = self.reversal(span, is_rest, &chosen);
                reversals.push(reversal);
                doubts.extend(contested);
                let shared = rivals.during(span).filter_map(|one| one.overlap(span));
                doubts.extend(shared.filter(|_| is_rest).map(|span| self.edits.rest_of(span)));
            }
        }
        reversals.reverse();
        let unclaimed = self.stretches(unclaimed);
        Candidate { runs, reversals, spans: rest.0, edits, doubts, unclaimed }
    }

    /// What to revert in a span within which no edit starts or ends, and which of those paths an
    /// edit that stays has named too.
    fn reversal(
        &self,
        span: Span,
        with_rest: bool,
        chosen: &HashSet<StepId>,
    ) -> (Stretch, Option<Stretch>) {
        let paths = |wanted: bool| {
            let edits = self.edits.during(span).filter(|edit| chosen.contains(&edit.id) == wanted);
            edits.flat_map(Claim::named).cloned().collect::<Vec<_>>()
        };
        let ours = paths(true);
        let (both, mut except): (Vec<_>, _) =
            paths(false).into_iter().partition(|p| ours.contains(p));
        let earlier = self.partly_undone.iter().filter(|(undone, _)| undone.contains(span));
        except.extend(earlier.flat_map(|(_, paths)| paths).cloned());
        let contested = Some(both).filter(|both| !both.is_empty());
        (
            Stretch { span, scope: Scope { only: (!with_rest).then_some(ours), except } },
            contested
                .map(|both| Stretch { span, scope: Scope { only: Some(both), except: vec![] } }),
        )
    }
}
