//! How the broker learns that the store has a sound copy of a file, before it destroys the original.
//!
//! It writes a [`CopyQuestion`] to the supervisor, and reads back the [`Fingerprint`]s of files that the
//! last checkpoint has whole.

use sandkeep_types::{Digest, RelPath};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyQuestion {
    /// Where the file was at that checkpoint.
    pub path: RelPath,
    pub file: Fingerprint,
    /// About how many of the files around it to check as well.
    pub neighbours: u32,
}

/// Of a file's size and time, and its path at that checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fingerprint(u64);

impl Fingerprint {
    pub fn of(path: &RelPath, size: u64, (seconds, nanoseconds): (i64, u32)) -> Self {
        let all = [
            path.as_bytes(),
            &size.to_le_bytes(),
            &seconds.to_le_bytes(),
            &nanoseconds.to_le_bytes(),
        ]
        .concat();
        Self(u64::from_le_bytes(Digest::of(&all).0.as_chunks().0[0]))
    }
}
