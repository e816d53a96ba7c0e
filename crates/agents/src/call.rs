//! One tool call, whichever agent made it.

use sandkeep_types::{AgentName, HostPath};
use serde::{Deserialize, Serialize};

use crate::Script;
use crate::hook::short;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    pub agent: AgentName,
    /// The vendor's name for it.
    pub tool: String,
    /// The same in the hook after the call.
    pub key: String,
    /// What to show of it: short, printable, and with no file content or query.
    pub argument: String,
    pub effect: CallEffect,
    pub targets: Vec<CallTarget>,
    pub urls: Vec<String>,
    pub script: Option<Script>,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallOutcome {
    Failed,
    Interrupted,
    /// One of the user's hooks stopped it, or put another call in its place.
    Refused,
    /// The agent never said that it ended, as when the user refuses or interrupts it.
    Unfinished,
    #[default]
    #[serde(other)]
    Done,
}

impl CallOutcome {
    pub fn is_done(&self) -> bool {
        *self == Self::Done
    }
}

/// What a call can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallEffect {
    /// Only the targets that it writes.
    Named,
    /// Nothing itself: it starts a subagent, whose calls come one by one.
    Delegated,
    #[serde(other)]
    Anything,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallTarget {
    pub access: PathUse,
    /// With `.` and `..` taken out.
    pub spelt: HostPath,
    /// Where that leads, in the hook's own view of the files.
    pub real: HostPath,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PathUse {
    /// A file's content, or the names beneath a directory.
    Read,
    /// The content of every file beneath it.
    Search,
    /// A write to whichever file beneath it the tool comes to.
    Find,
    Write,
}

impl ToolCall {
    /// For one that came from a sandbox, where anything can pose as the hook.
    #[must_use]
    pub fn made_printable(self) -> Self {
        let [tool, key, argument] = [&self.tool, &self.key, &self.argument].map(|text| short(text));
        Self { tool, key, argument, ..self }
    }

    /// Whether it changes no file anywhere, and fetches nothing.
    pub fn only_reads(&self) -> bool {
        let reads = |target: &CallTarget| matches!(target.access, PathUse::Read | PathUse::Search);
        self.effect == CallEffect::Named && self.urls.is_empty() && self.targets.iter().all(reads)
    }
}
