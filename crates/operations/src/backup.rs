//! Backups of a laptop or a cluster, in a directory of the caller's.
//!
//! Each sandbox is taken at one moment, under its lock. The log is read afterwards, and a restore
//! leaves out what a sandbox did after its moment. So nothing has to stop.

mod directory;
mod log;
mod make;
mod objects;
mod recovery;
mod restore;

use sandkeep_types::{Error, NodeName, SandboxName, Timestamp};
use serde::Serialize;

pub use self::make::make;
pub(crate) use self::recovery::Recovery;
pub use self::restore::{Restored, Stage, restore, verify};

/// What a backup holds.
#[derive(Serialize)]
pub struct Summary {
    pub created_at: Timestamp,
    pub sandboxes: u64,
    pub snapshots: u64,
    pub images: u64,
    pub events: u64,
    /// The size of the directory's objects.
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Checked {
    #[serde(flatten)]
    pub summary: Summary,
    /// What the backup has always lacked.
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct BackedUp {
    #[serde(flatten)]
    pub summary: Summary,
    pub added_bytes: u64,
    pub problems: Vec<Problem>,
}

/// Something that is not in the backup, or was not put back. The rest goes on.
#[derive(Serialize)]
pub struct Problem {
    pub node: NodeName,
    pub sandbox: Option<SandboxName>,
    pub error: Error,
}

impl Problem {
    fn of_node(node: &NodeName, error: Error) -> Self {
        Self { node: node.clone(), sandbox: None, error }
    }

    fn of(sandbox: &sandkeep_protocol::backup::ExportedSandbox, error: Error) -> Self {
        Self { node: sandbox.node.clone(), sandbox: Some(sandbox.name.clone()), error }
    }
}
