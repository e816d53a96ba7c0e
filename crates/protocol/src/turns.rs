//! A turn is a prompt and the steps that follow it. The prompt's text stays on its node.

use sandkeep_agents::{Position, Prompt};
use sandkeep_types::{
    AgentName, ConversationId, HostPath, RelPath, RunId, SandboxId, Timestamp, Version,
};

use crate::event::Writes;
use crate::{calls, messages};

messages! {
    /// The user has given an agent a prompt.
    TurnStarted {
        run: RunId,
        /// Its place among the sandbox's turns, from 1.
        turn: u32,
        /// Absent for an editor's agent that Sandkeep does not know.
        agent: Option<AgentName>,
        /// The agent's own id for the conversation.
        conversation: Option<ConversationId>,
        version: Version,
        /// What the run wrote before it.
        writes: Option<Writes>,
    }

    /// Which conversation an agent's "continue" means, until its next prompt. It is written before a rewind
    /// forks one, so that a fork which is never finished is never continued.
    ConversationChosen {
        agent: AgentName,
        /// Absent: a new one.
        conversation: Option<ConversationId>,
    }

    /// Takes a checkpoint. The reply has the first of the files that were put back since the agent last heard.
    BeginTurn { sandbox: SandboxId, run: RunId, agent: Option<AgentName>, prompt: Prompt }

    /// The same reply, for a tool call that is about to begin.
    FindPutBack { sandbox: SandboxId, run: RunId }

    /// One page of the turns after this number, oldest first.
    ListTurns { sandbox: SandboxId, after: u32 }
    Turn {
        turn: u32,
        run: RunId,
        started_at: Timestamp,
        /// Absent once the sandbox's private directory is gone.
        first_line: Option<String>,
        rewound: bool,
    }

    /// With no number, it is for the newest turn that has not been rewound.
    FindRewind { sandbox: SandboxId, turn: Option<u32> }
    RewindPoint {
        turn: u32,
        /// It, and the later turns of its conversation.
        dropped: Vec<u32>,
        agent: Option<AgentName>,
        /// Where its run began.
        cwd: HostPath,
        text: String,
        position: Position,
        /// What the agent's "continue" means now.
        current: Option<ConversationId>,
        /// The runs of the dropped turns that are still live.
        live: Vec<RunId>,
        /// The live runs that have had no prompt yet, with their commands.
        unprompted: Vec<(RunId, Vec<String>)>,
    }

    /// The text of a run's first prompt.
    FirstPrompt { sandbox: SandboxId, run: RunId }

    ChooseConversation { sandbox: SandboxId, chosen: ConversationChosen }
    /// The reply is absent if the agent is to choose for itself.
    FindConversation { sandbox: SandboxId, agent: AgentName }
}

impl ListTurns {
    pub const PAGE: u32 = 64;
}

calls! { Runtime:
    BeginTurn = "begin_turn" -> Vec<RelPath>;
    FindPutBack = "find_put_back" -> Vec<RelPath>;
    ListTurns = "list_turns" -> Vec<Turn>;
    FindRewind = "find_rewind" -> RewindPoint;
    FirstPrompt = "first_prompt" -> Option<String>;
    ChooseConversation = "choose_conversation" -> ();
    FindConversation = "find_conversation" -> Option<ConversationChosen>;
}
