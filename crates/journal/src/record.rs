//! The journal's records.
//!
//! A *stint* is a series of writes to one path by one writer of the run, with nobody else's in
//! between. It has the path's state before the first and after the last. So where one stint's `after`
//! differs from what the path holds next, somebody outside the run wrote in between.

use sandkeep_types::{Attributes, RelPath};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A tool call's place among those of its run, from 0.
pub type CallNumber = u32;

/// Unique within a run. No stint lasts past a committed checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StintId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JournalRecord {
    /// Written before the stint's first system call. Until `Ended` follows, whatever the path holds
    /// counts as the stint's: the file is open for writing, or the broker died.
    Began {
        stint: StintId,
        /// Absent: the run itself, outside any tool call.
        call: Option<CallNumber>,
        /// As it is now. A later `Moved` can carry the file elsewhere while the stint goes on.
        path: RelPath,
        before: PathState,
        /// As the broker's user namespace shows them.
        attributes: Attributes,
    },
    /// The newest for a stint holds.
    Ended { stint: StintId, after: PathState, has_same_attributes: bool },
    /// The same writer goes on, so the stint's last `Ended` no longer holds.
    Resumed { stint: StintId },
    /// Somebody else wrote the file during the stint, so their changes cannot be told apart.
    Shared { stint: StintId },
    /// Somebody else wrote the file just after the stint, perhaps within the same tick of the clock.
    /// An equal size and time then prove nothing.
    Followed { stint: StintId },
    /// A directory was renamed, with all beneath it. Whatever it replaced has a stint just before.
    Moved { call: Option<CallNumber>, from: RelPath, to: RelPath, exchanged: bool },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PathState {
    /// Also a socket or a device, which no snapshot holds.
    Absent,
    /// It says nothing of the entries, which have their own stints.
    Directory {
        mode: u16,
    },
    Symlink(ByteBuf),
    Fifo {
        mode: u16,
    },
    File(FileState),
    /// Whatever the last committed checkpoint has there. Only for a file that was open for writing
    /// at that checkpoint.
    Checkpointed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileState {
    pub mode: u16,
    pub size: u64,
    /// Seconds and nanoseconds.
    pub mtime: (i64, u32),
    pub content: Content,
}

/// Where a file's bytes are to be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// The file has not changed since before the last committed checkpoint, which so has it, unless
    /// it is left out of snapshots. A directory above it may have been renamed since, by anybody.
    Checkpointed,
    /// `size` bytes at this offset of [`crate::Directory::contents`].
    Copied { offset: u64 },
    /// The state after a stint is kept only where a merge by line could use it, and nothing is kept
    /// of a file in a build cache.
    NotKept,
}
