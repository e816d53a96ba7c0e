//! The alternatives that runtime's requests choose among.

use sandkeep_types::Version;
use serde::{Deserialize, Serialize};

use crate::Rewind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BackendKind {
    Native,
    Container,
}

/// Which steps an undo reverts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Steps {
    /// The newest run that has changes left.
    Newest,
    /// The one that ended at this snapshot.
    EndingAt(String),
    Since(String),
    /// Those that lie wholly between two snapshots.
    Between(Version, Version),
    /// Those between the first and the last, but for those between the middle two.
    Around([Version; 4]),
    /// By a prefix of the run's id.
    OfRun(String),
    /// With no number, the newest that has changes left.
    Turn(Option<u32>),
    /// Its turns. It goes on record even if no file changes.
    Rewind(Rewind),
}

/// Two states of a workspace. Snapshots are named as for [`crate::snapshot::Find`]. The name of a
/// fork stands for its present state, and alone for all that changed in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Between {
    LastRun,
    /// With no number, the newest.
    Turn(Option<u32>),
    StepEndingAt(String),
    SnapshotAndNow(String),
    Snapshots(String, String),
}

/// What becomes of a workspace that Sandkeep made, when its sandbox is destroyed. No other is ever deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Disposal {
    /// Only a hosted one is deleted.
    #[default]
    Usual,
    /// A fork with changes that its source lacks is refused.
    DeleteIfApplied,
    Delete,
}
