//! The passes through the restore path.

use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{
    AgentName, ConversationId, HostPath, RelPath, RestoreId, RunId, SandboxId, SandboxName, Version,
};
use serde::{Deserialize, Serialize};

use crate::{PieceRange, Span, StepId};

/// A finished pass through the restore path, from its safety snapshot to its result.
#[derive(Clone, Debug)]
pub struct PastRestore {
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
        /// The source's, if that lies outside its workspace. The fork has a copy as its `.git`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        git_directory: Option<HostPath>,
        /// Where the fork's runs see it, if not at its own path.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        seen_at: Option<HostPath>,
    },
    /// It reverted the pieces and the edits, and in the spans what no edit claims.
    Undo {
        spans: Vec<Span>,
        #[serde(default)]
        edits: Vec<StepId>,
        #[serde(default)]
        pieces: Vec<PieceRange>,
        paths: PathSet,
        /// What it could not revert, such as a repository that had moved since.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        kept: Vec<RelPath>,
        /// The pieces that wrote there.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        unfinished: Vec<PieceRange>,
        /// It took a conversation back too.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rewind: Option<Rewind>,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewind {
    pub turns: Vec<u32>,
    pub agent: AgentName,
    /// The conversation that the agent would have continued, and the one that it continues now. Absent: a new one.
    pub from: Option<ConversationId>,
    pub to: Option<ConversationId>,
}

impl PastRestore {
    /// A merged fork is undone like a run, under this id.
    pub fn as_run(&self) -> Option<RunId> {
        matches!(self.action, Action::Apply { .. }).then_some(RunId(self.id.0))
    }
}
