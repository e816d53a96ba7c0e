//! The workspace paths that make the host run code.
//!
//! Those that exist when a run starts get a [`Guard`], which the kernel enforces. No mount can cover
//! one that does not exist yet, so when the run ends the tree is swept for them.

mod guards;
mod layout;
mod sweep;

use std::path::Path;

use sandkeep_tree::{Draft, Node};
use sandkeep_types::RelPath;
use serde::{Deserialize, Serialize};

pub struct Protection<'a> {
    pub objects: &'a Draft<'a>,
    /// Only to make sense of absolute paths in links and git's files.
    pub workspace: &'a Path,
    /// What the policy protects. Git's hooks and config are always protected.
    pub paths: &'a [RelPath],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    pub path: RelPath,
    pub kind: GuardKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardKind {
    /// A directory that the run sees a copy of. So a checkout that changes it can complete, and a
    /// new hook can be offered to the user.
    Copy,
    /// An exception beneath a read-only path.
    Writable,
    #[serde(other)]
    ReadOnly,
}

/// Whether mounts covered the protected paths while a tree was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shields {
    /// So a change beneath one was the host's, unless it came through another name of the file.
    Held,
    Absent,
}

/// What must stand at a path in place of what the run left there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replacement {
    pub path: RelPath,
    pub node: Option<Node>,
}

#[cfg(test)]
mod tests;
