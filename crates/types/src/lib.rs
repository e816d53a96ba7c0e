//! Ids, names, digests, paths and the error that users see.
//!
//! Values are parsed into these types at the edge, so the inside cannot hold a bad one. This crate
//! must not know any other part of Sandkeep.

mod attributes;
mod digest;
mod error;
mod id;
mod name;
mod partition;
mod path;
mod text;
mod time;

pub use attributes::Attributes;
pub use digest::Digest;
pub use error::{Error, ErrorKind, IoContext, Result};
pub use id::{
    ApprovalId, ParcelId, RestoreId, RunId, SandboxId, SnapshotId, StreamId, TraceId, Version,
};
pub use name::{AgentName, ConversationId, Label, NodeName, SandboxName, UserName};
pub use partition::{Partition, Position};
pub use path::{ENVIRONMENT_MARKERS, HostPath, RelPath};
pub use text::{count, did_you_mean, hidden_cause, nearest, printable, some_of};
pub use time::Timestamp;

/// Serialises a type as the text of its `Display`, and reads it back through its `FromStr`.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

/// Snapshots leave out directories that are nested deeper, which bounds every recursion over a tree.
pub const MAX_DEPTH: usize = 256;
/// Larger files are not merged by line, like binary ones.
pub const MAX_TEXT: u64 = 8 << 20;
