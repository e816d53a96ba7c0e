//! One sandbox's runs and restores, as its events tell them.

mod facts;

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_confine::{Process, ProcessId};
use sandkeep_protocol::CallOutcome;
use sandkeep_protocol::container::ContainerChanged;
use sandkeep_protocol::event::{RestoreStarted, RunFinished, RunStarted, StepStarted};
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::runtime::Denied;
use sandkeep_timeline::{Action, CallSpan, History, PastRestore, Piece, RecordedPiece, Run, Span};
use sandkeep_tree::Dir;
use sandkeep_types::{
    Error, HostPath, RelPath, Result, RunId, SandboxId, Timestamp, Version, printable,
};

use self::facts::note;
use crate::journals::Unrecorded;
use crate::turn_records::Turns;

#[derive(Default)]
pub struct Timeline {
    /// By their start.
    pub runs: Vec<RunRecord>,
    pub open: Vec<OpenRun>,
    pub turns: Turns,
    pub restores: Vec<RestoreRecord>,
    /// A restore that has begun and not ended.
    pub pending: Option<RestoreStarted>,
    /// The newest end of a run that opened a step.
    pub last_step_end: Option<Timestamp>,
    pub container: Option<ContainerChanged>,
    /// What runs wrote to protected paths, and has not been accepted since. Of each path, the newest.
    pub waiting: BTreeMap<RelPath, Waiting>,
    /// Every root that a run or a restore has had beside the workspace.
    pub roots: BTreeSet<HostPath>,
    /// What was waiting until a later run wrote the same path, with that run.
    pub superseded: Vec<(RelPath, Waiting, Option<RunId>)>,
    /// How often it has changed nodes, and where its runs have seen the workspace since.
    pub moves: u32,
    seen_since_move: Option<HostPath>,
    /// The newest snapshot that was taken on a node which was lost.
    recovered_from: Option<Version>,
}

/// Where a protected file waits to be accepted.
#[derive(Clone, Copy)]
pub struct Waiting {
    pub run: Option<RunId>,
    /// They must stay. For a file that was taken out of the workspace, they are with it and without.
    pub snapshots: Span,
    /// For one that never got there, the user's version and the run's.
    pub held: Option<[Dir; 2]>,
}

pub struct RunRecord {
    pub id: RunId,
    pub command: Vec<String>,
    pub time: Timestamp,
    pub service: bool,
    pub detached: bool,
    pub supervisor: ProcessId,
    pub opening: Version,
    pub roots: Vec<HostPath>,
    pub finished: Option<RunFinished>,
    pub calls: Vec<CallRecord>,
    /// Their numbers.
    pub turns: Vec<u32>,
    /// Oldest first. Absent: the writer of what changed during it is unknown.
    pub pieces: Option<Vec<RecordedPiece>>,
    /// Those that came while no call was open.
    pub denied: Vec<Denied>,
    pub denied_tools: Vec<ToolUse>,
}

pub struct CallRecord {
    pub started: StepStarted,
    pub time: Timestamp,
    pub closing: Option<Version>,
    pub outcome: CallOutcome,
    pub denied: Vec<Denied>,
}

#[derive(Clone)]
pub struct OpenRun {
    pub time: Timestamp,
    pub started: RunStarted,
    /// How much of its journal is on record, and the tree that the rest refers to.
    pub folded: (u64, Dir),
    /// The newest snapshot that is known to come before the rest.
    pub quiet_at: Version,
}

pub struct RestoreRecord {
    pub restore: PastRestore,
    pub time: Timestamp,
    pub run: Option<RunId>,
    pub roots: Vec<HostPath>,
}

impl RunRecord {
    pub fn all_denied(&self) -> Vec<Denied> {
        let mut all = self.denied.clone();
        self.calls.iter().flat_map(|call| &call.denied).for_each(|one| note(&mut all, one.clone()));
        all
    }

    /// Where steps go by time, what an agent's run set aside comes last, as an edit of those paths.
    fn claims(&self) -> Vec<CallSpan> {
        let calls = self.calls.iter().map(|CallRecord { started, closing, .. }| CallSpan {
            from: started.version,
            to: *closing,
            paths: started.paths.clone(),
        });
        let end = self
            .finished
            .as_ref()
            .filter(|end| !end.attributed && !end.set_aside.is_empty() && !self.calls.is_empty());
        let set_aside = end.map(|end| {
            let last =
                self.calls.iter().map(|call| call.closing.unwrap_or(call.started.version)).max();
            CallSpan {
                from: last.unwrap_or(self.opening),
                to: Some(end.version),
                paths: Some(end.set_aside.clone()),
            }
        });
        let mut calls: Vec<_> = calls.collect();
        // It is no call, so it must not end the one before it.
        if let (Some(last), Some(end)) = (calls.last_mut(), end) {
            last.to = last.to.or(Some(end.version));
        }
        calls.extend(set_aside);
        calls
    }

    /// Adds `new` to the run's `pieces`.
    fn extend(&self, pieces: &mut Vec<RecordedPiece>, new: &[Piece], span: Span) {
        for piece in new {
            let call = piece.call.filter(|call| (*call as usize) < self.calls.len());
            let (number, piece) = (pieces.len() as u32, Piece { call, ..*piece });
            pieces.push(RecordedPiece { run: self.id, number, span, piece });
        }
    }

    pub fn is_idle(&self) -> bool {
        let is_unchanged = |end: &RunFinished| match &self.pieces {
            Some(pieces) => pieces.is_empty(),
            None => end.files + end.git_files == 0 && end.container.is_empty(),
        };
        self.finished.as_ref().is_some_and(is_unchanged)
    }

    pub fn span(&self) -> Span {
        Span { from: self.opening, to: self.finished.as_ref().map_or(Version::NOW, |f| f.version) }
    }
}

impl OpenRun {
    pub fn is_alive(&self) -> bool {
        self.started.supervisor.is_alive() || self.started.init.is_alive()
    }
}

impl Timeline {
    pub fn history(&self) -> History {
        self.history_of(&self.runs, &Unrecorded::new())
    }

    /// All that bear on what has happened since `version`, and one that ended earlier if there is any.
    pub fn runs_since(&self, version: Version) -> &[RunRecord] {
        let over = self.runs.iter().take_while(|run| run.span().to < version).count();
        &self.runs[over.saturating_sub(1)..]
    }

    /// `runs` is a part of [`Self::runs`]. If it is a later part, so is the history.
    pub fn history_of(&self, runs: &[RunRecord], unrecorded: &Unrecorded) -> History {
        let is_later = |first: &&RunRecord| self.runs.first().is_some_and(|it| it.id != first.id);
        let from = runs.first().filter(is_later).map_or(Version(0), |first| first.opening);
        let earlier = self.restores.partition_point(|one| one.restore.span.to < from);
        let runs = runs.iter().map(|run| {
            let mut pieces = run.pieces.clone();
            if let Some(pieces) = &mut pieces
                && let Some((_, new)) = unrecorded.iter().find(|(id, _)| *id == run.id)
                && let Some(open) = self.open.iter().find(|open| open.started.run == run.id)
            {
                run.extend(pieces, new, Span { from: open.quiet_at, to: Version::NOW });
            }
            let (id, service, idle) = (run.id, run.service, run.is_idle());
            let turns = run
                .turns
                .iter()
                .filter_map(|number| Some(self.turns.get(*number).ok()?.opening))
                .collect();
            Run { id, span: run.span(), service, idle, calls: run.claims(), turns, pieces }
        });
        let restores: Vec<_> =
            self.restores[earlier..].iter().map(|one| one.restore.clone()).collect();
        History::new(runs.collect(), &restores)
    }

    pub fn run(&self, id: RunId) -> Option<&RunRecord> {
        self.runs.iter().rfind(|run| run.id == id)
    }

    /// What a run ran. For a merged fork it is the `apply`.
    pub fn command_of(&self, id: RunId) -> Option<Vec<String>> {
        let merge = || match &self
            .restores
            .iter()
            .rfind(|one| one.restore.as_run() == Some(id))?
            .restore
            .action
        {
            Action::Apply { name, .. } => {
                Some(vec!["sandkeep".into(), "apply".into(), name.to_string()])
            }
            _ => None,
        };
        self.run(id).map(|run| run.command.clone()).or_else(merge)
    }

    /// Those of a run, or of the merge of a fork.
    pub fn roots_of(&self, id: RunId) -> Vec<HostPath> {
        let merge = || {
            self.restores.iter().rfind(|one| one.restore.as_run() == Some(id)).map(|one| &one.roots)
        };
        self.run(id).map(|run| &run.roots).or_else(merge).cloned().unwrap_or_default()
    }

    /// Whether `path` is in the workspace, or meets a root that a run or a merge has had.
    pub fn has_covered(&self, path: &RelPath) -> bool {
        let roots = self
            .runs
            .iter()
            .map(|run| &run.roots)
            .chain(self.restores.iter().map(|one| &one.roots));
        let mut roots = roots.flatten().filter_map(|root| RelPath::outside(root));
        !path.is_outside() || roots.any(|root| root.starts_with(path) || path.starts_with(&root))
    }

    /// Whether the roots that this snapshot holds are paths of a lost node. They are never written here.
    pub fn has_lost_roots(&self, version: Version) -> bool {
        self.recovered_from.is_some_and(|newest| version <= newest)
    }

    /// Those that every scan must have, since a run or a restore is under way in them.
    pub fn roots_in_use(&self) -> Vec<HostPath> {
        let of_runs = self.open.iter().map(|open| &open.started.roots);
        of_runs.chain(self.pending.iter().map(|intent| &intent.roots)).flatten().cloned().collect()
    }

    /// The git directory outside its source's workspace that this fork has a copy of.
    pub fn copied_git_directory(&self) -> Option<HostPath> {
        self.restores.iter().rev().find_map(|one| match &one.restore.action {
            Action::Fork { git_directory, .. } => Some(git_directory.clone()),
            _ => None,
        })?
    }

    /// Where the runs of a fork, or of a sandbox that has moved, see its workspace. Only a fork's first
    /// restore counts, since what they made there knows that path.
    pub fn seen_at(&self) -> Option<HostPath> {
        if self.moves > 0 {
            return self.seen_since_move.clone();
        }
        match &self.restores.first()?.restore.action {
            Action::Fork { seen_at, .. } => seen_at.clone(),
            _ => None,
        }
    }

    pub fn run_by_prefix(&self, prefix: &str) -> Result<RunId> {
        let applied = self.restores.iter().filter_map(|one| one.restore.as_run());
        let ids = self.runs.iter().map(|run| run.id).chain(applied);
        let mut found = ids.filter(|id| id.starts_with(prefix));
        let prefix = printable(prefix);
        match (found.next(), found.next()) {
            (Some(id), None) => Ok(id),
            (None, _) => Err(Error::not_found(format!("there is no run {prefix}"))
                .hint("`sandkeep log` lists the runs")),
            _ => Err(Error::refused(format!("several runs have ids that start with {prefix}"))
                .hint("give more of the id")),
        }
    }

    /// The restores that have ended since `version`, newest first.
    pub fn restores_since(&self, version: Version) -> impl Iterator<Item = &RestoreRecord> {
        self.restores.iter().rev().take_while(move |one| one.restore.span.to > version)
    }

    pub fn accepted(&self) -> Vec<RelPath> {
        let accepts = self.restores.iter().filter_map(|one| match &one.restore.action {
            Action::Accept { paths } => Some(paths.clone()),
            _ => None,
        });
        accepts.flatten().collect()
    }

    /// The sandbox that this one was forked from, and the tree that they had in common.
    pub fn origin(&self) -> Option<(SandboxId, Dir)> {
        self.restores.iter().rev().find_map(|one| match one.restore.action {
            Action::Fork { source, tree, .. } => Some((source, tree)),
            _ => None,
        })
    }

    /// The trees from which merges to come will start: its own as a fork, and those of its forks.
    pub fn merge_bases(&self, is_wanted: impl Fn(SandboxId) -> bool) -> Vec<Dir> {
        let applied = self.restores.iter().filter_map(|one| match one.restore.action {
            Action::Apply { fork, tree, .. } if is_wanted(fork) => Some(tree),
            _ => None,
        });
        applied.chain(self.origin().map(|(_, tree)| tree)).collect()
    }

    /// The oldest snapshot that an open run or restore still needs.
    pub fn needed_from(&self) -> Version {
        let runs = self.open.iter().map(|open| open.started.version);
        runs.chain(self.pending.iter().map(|intent| intent.safety)).min().unwrap_or(Version::NOW)
    }
}
