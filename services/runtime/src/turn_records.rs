//! A sandbox's turns, and which conversation each agent is to continue, as its events tell them.

use std::collections::{HashMap, HashSet};

use sandkeep_protocol::turns::ConversationChosen;
use sandkeep_timeline::{Action, PastRestore, Rewind, Span};
use sandkeep_types::{
    AgentName, ConversationId, Error, HostPath, RestoreId, Result, RunId, Timestamp, Version,
};

use crate::timeline::{RunRecord, Timeline};

#[derive(Default)]
pub struct Turns {
    /// A turn's number is its place here, from 1.
    pub all: Vec<TurnRecord>,
    /// What a rewind or its redo has chosen for each agent, until that has another prompt.
    pub chosen: HashMap<AgentName, Option<ConversationId>>,
    /// Oldest first.
    rewinds: Vec<PastRewind>,
}

struct PastRewind {
    id: RestoreId,
    ended_at: Version,
    rewind: Rewind,
    stands: bool,
}

#[derive(Clone)]
pub struct TurnRecord {
    pub number: u32,
    pub run: RunId,
    pub agent: Option<AgentName>,
    pub conversation: Option<ConversationId>,
    pub cwd: HostPath,
    pub time: Timestamp,
    pub opening: Version,
    /// How many calls its run had made before it.
    pub first_call: u32,
}

impl Turns {
    pub fn start(&mut self, turn: TurnRecord) {
        turn.agent.iter().for_each(|agent| _ = self.chosen.remove(agent));
        self.all.push(turn);
    }

    pub fn choose(&mut self, ConversationChosen { agent, conversation }: ConversationChosen) {
        self.chosen.insert(agent, conversation);
    }

    /// The event that ends a restore moves the conversation too, so the two cannot come apart.
    pub fn restored(&mut self, PastRestore { id, action, span }: &PastRestore) {
        if let Action::Undo { rewind: Some(rewind), .. } = action {
            self.chosen.insert(rewind.agent.clone(), rewind.to.clone());
            self.rewinds.push(PastRewind {
                id: *id,
                ended_at: span.to,
                rewind: rewind.clone(),
                stands: true,
            });
        }
        let is_reversed = |past: &&mut PastRewind| {
            past.stands
                && match action {
                    Action::Redo { undo } => past.id == *undo,
                    Action::Restore { version } => past.ended_at > *version,
                    _ => false,
                }
        };
        for past in self.rewinds.iter_mut().rev().filter(is_reversed) {
            past.stands = false;
            self.chosen.insert(past.rewind.agent.clone(), past.rewind.from.clone());
        }
    }

    pub fn rewound(&self) -> HashSet<u32> {
        self.rewinds.iter().filter(|it| it.stands).flat_map(|it| it.rewind.turns.clone()).collect()
    }

    /// `conversation`, and those that rewinds have forked it from.
    fn lineage<'a>(&'a self, conversation: Option<&'a ConversationId>) -> Vec<&'a ConversationId> {
        let mut all = Vec::from_iter(conversation);
        for PastRewind { rewind, .. } in self.rewinds.iter().rev() {
            if rewind.to.as_ref().is_some_and(|to| all.contains(&to)) {
                all.extend(
                    rewind
                        .turns
                        .first()
                        .and_then(|first| self.get(*first).ok()?.conversation.as_ref()),
                );
            }
        }
        all
    }

    /// Whether a restore was a rewind or the redo of one, and left the files as `conversation` has them.
    pub fn agrees_with(
        &self,
        conversation: Option<&ConversationId>,
        restore: &PastRestore,
    ) -> bool {
        let id = if let Action::Redo { undo } = restore.action { undo } else { restore.id };
        self.rewinds.iter().rfind(|past| past.id == id).is_some_and(|past| {
            past.stands
                == past
                    .rewind
                    .to
                    .as_ref()
                    .is_some_and(|to| self.lineage(conversation).contains(&to))
        })
    }

    /// What the agent's "continue" means now.
    pub fn current(&self, agent: &AgentName) -> Option<ConversationId> {
        let newest = || {
            self.all.iter().rfind(|turn| turn.agent.as_ref() == Some(agent))?.conversation.clone()
        };
        self.chosen.get(agent).cloned().unwrap_or_else(newest)
    }

    pub fn get(&self, number: u32) -> Result<&TurnRecord> {
        let found = (number as usize).checked_sub(1).and_then(|at| self.all.get(at));
        found.ok_or_else(|| {
            Error::not_found(format!("there is no turn {number}"))
                .hint("`sandkeep log` lists the turns")
        })
    }

    /// `turn`, and the later turns of its conversation and of the forks that rewinds made of that.
    pub fn from(&self, turn: &TurnRecord) -> Vec<&TurnRecord> {
        let (mut conversations, mut found) =
            (HashSet::<&ConversationId>::from_iter(&turn.conversation), Vec::new());
        for later in
            self.all.iter().skip(turn.number as usize - 1).filter(|it| it.agent == turn.agent)
        {
            if later
                .conversation
                .as_ref()
                .map_or(later.run == turn.run, |it| conversations.contains(it))
            {
                let rewinds =
                    self.rewinds.iter().filter(|it| it.rewind.turns.contains(&later.number));
                conversations.extend(rewinds.flat_map(|it| &it.rewind.to));
                found.push(later);
            }
        }
        found
    }
}

impl Timeline {
    /// Until the next turn of its run, or that run's end.
    pub fn span_of(&self, turn: &TurnRecord) -> (RunId, Span) {
        let run = self.run(turn.run);
        let next = run.and_then(|run| run.turns.iter().find(|it| **it > turn.number));
        let next = next.and_then(|number| Some(self.turns.get(*number).ok()?.opening));
        (
            turn.run,
            Span {
                from: turn.opening,
                to: next.or(run.map(|run| run.span().to)).unwrap_or(Version::NOW),
            },
        )
    }

    pub fn conversation_of(&self, run: &RunRecord) -> Option<&ConversationId> {
        self.turns.get(*run.turns.last()?).ok()?.conversation.as_ref()
    }

    /// Whether the run wrote anything in that span. If its writer is unknown, whether it may have.
    pub fn has_written(&self, (run, span): &(RunId, Span)) -> bool {
        self.run(*run).is_some_and(|run| match &run.pieces {
            Some(pieces) => {
                pieces.iter().any(|it| it.span.to > span.from && it.span.from < span.to)
            }
            None => run.calls.iter().any(|it| (span.from..span.to).contains(&it.started.version)),
        })
    }

    /// How many turns these runs have that are not rewound.
    pub fn standing_turns(&self, runs: &[RunId]) -> u32 {
        let rewound = self.turns.rewound();
        let turns = runs.iter().filter_map(|id| self.run(*id)).flat_map(|run| &run.turns);
        turns.filter(|turn| !rewound.contains(turn)).count() as u32
    }

    /// With no number, the newest.
    pub fn turn(&self, number: Option<u32>) -> Result<&TurnRecord> {
        number.map_or_else(
            || self.turns.all.last().ok_or_else(no_turns),
            |number| self.turns.get(number),
        )
    }

    /// The newest checkpoint at which the agent of `run`, or of `conversation`, began a turn or a call.
    pub fn last_heard(&self, run: RunId, conversation: Option<&ConversationId>) -> Option<Version> {
        let own = self.run(run)?;
        let last_call = |run: &RunRecord, end: Version| {
            run.calls.iter().map(|call| call.started.version).rfind(|at| *at < end)
        };
        if conversation.is_none() || self.conversation_of(own) == conversation {
            let turn =
                own.turns.last().and_then(|number| Some(self.turns.get(*number).ok()?.opening));
            return turn.max(last_call(own, Version::NOW));
        }
        // What it heard in the turns that a rewind has cut from it, it has forgotten.
        let lineage = self.turns.lineage(conversation);
        let cuts = self
            .turns
            .rewinds
            .iter()
            .map(|it| &it.rewind)
            .filter(|it| it.to.as_ref().is_some_and(|to| lineage.contains(&to)));
        let cut = HashSet::<_>::from_iter(cuts.flat_map(|it| &it.turns));
        let is_kept = |turn: &&TurnRecord| {
            turn.conversation.as_ref().is_some_and(|it| lineage.contains(&it))
                && !cut.contains(&turn.number)
        };
        let turn = self.turns.all.iter().rfind(is_kept)?;
        Some(turn.opening).max(last_call(self.run(turn.run)?, self.span_of(turn).1.to))
    }
}

pub fn no_turns() -> Error {
    Error::not_found("no agent has been given a prompt here, or every turn has been rewound")
        .hint("`sandkeep undo` reverts a whole run")
}
