//! Which paths of a workspace make the host run code, such as `.envrc` and git's hooks.
//!
//! [`ProtectionRules`] judges one path or one new content. The write broker asks it about every write, and
//! the guard about a tool call. [`Protection`] works out the rules from a snapshot, names the mounts
//! that a run needs, and applies the rules to a whole tree when a run ends.
//!
//! This crate does no I/O. It must not know what enforces a verdict, nor steps or the bus.

mod concern;
mod config;
mod content;
mod denial;
mod guards;
mod harmless_part;
mod layout;
pub mod names;
mod rules;
mod survey;
mod sweep;

use sandkeep_tree::{Draft, Node};
use sandkeep_types::{HostPath, RelPath};
use serde::{Deserialize, Serialize};

pub use concern::Concern;
pub use config::{Reference, references};
pub use denial::{denial, policy_denial};
pub use harmless_part::harmless_part;
pub use layout::{gitlinks, is_git_dir};
pub use rules::{PathVerdict, ProtectionRules, Shape};

pub struct Protection<'a> {
    pub objects: &'a Draft<'a>,
    /// Only to make sense of absolute paths in links and git's files.
    pub workspace: &'a HostPath,
    /// What the policy protects. Git's hooks and config are always protected.
    pub paths: &'a [RelPath],
    /// Each relative `core.hooksPath` of the user's global and system git config.
    pub hooks_paths: &'a [String],
}

/// A mount that a run starts with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    pub path: RelPath,
    pub kind: GuardKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardKind {
    /// An exception beneath a read-only path.
    Writable,
    #[serde(other)]
    ReadOnly,
}

/// Whether read-only mounts covered the protected paths while a tree was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shields {
    /// So a change beneath one was the host's, unless it came through another name of the file.
    Held,
    /// A write broker stood in for them, or no run made the change.
    Absent,
}

/// What must stand at a path in place of what the run left there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replacement {
    pub path: RelPath,
    pub node: Option<Node>,
}

#[cfg(test)]
#[path = "../../timeline/src/testing.rs"]
#[allow(dead_code, reason = "the timeline's tests use the rest")]
mod testing;
#[cfg(test)]
mod tests;
