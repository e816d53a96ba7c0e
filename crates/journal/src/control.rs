//! What is said on the broker's socket: one request on each connection, and one reply.

use std::ffi::OsString;

use sandkeep_types::RelPath;
use serde::{Deserialize, Serialize};

use crate::CallNumber;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BrokerRequest {
    /// Holds back the run's calls in the workspace until the connection closes, so that a scan and
    /// the journal agree. The reply is [`Reply::Frozen`].
    ///
    /// With `checkpoint`, the records so far may be taken into a checkpoint, so every stint ends when
    /// the connection does. [`BrokerRequest::Commit`] may follow.
    Freeze {
        checkpoint: bool,
    },
    /// The checkpoint is on record. It has no reply.
    Commit,
    /// A tool call is about to run.
    Begin {
        call: CallNumber,
        /// Its command line, by which a process is told from those of parallel calls.
        command: OsString,
        /// The files that it says it writes, if it names them.
        paths: Option<Vec<RelPath>>,
    },
    End {
        call: CallNumber,
    },
    /// Which of the open calls have a live process?
    Busy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The journal's length.
    Frozen(u64),
    /// The journal cannot be written, for this `errno`. Nothing is held back.
    Failed(i32),
    Busy(Vec<CallNumber>),
}
