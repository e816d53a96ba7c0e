use std::fmt;

use bytes::Bytes;
use sandkeep_types::Error;
use serde::{Deserialize, Serialize};

use crate::Subject;

/// An event's place in its partition of the log. It is never reused, even after a delete.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Seq(pub u64);

impl Seq {
    pub const FIRST: Self = Self(1);

    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Seq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An event in the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub seq: Seq,
    pub subject: Subject,
    pub payload: Bytes,
}

/// What an append needs to be true of its exact subject. Deleted events do not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expect {
    Any,
    /// The subject has no event.
    Empty,
    /// This is the subject's newest event.
    Last(Seq),
}

impl Expect {
    /// The sequence that the subject's newest event must have, where 0 stands for no event.
    pub fn seq(self) -> Option<Seq> {
        match self {
            Self::Any => None,
            Self::Empty => Some(Seq(0)),
            Self::Last(seq) => Some(seq),
        }
    }

    /// The error of an append to `subject` for which this did not hold.
    pub fn conflict(self, subject: &Subject) -> Error {
        Error::conflict(match self {
            Self::Last(seq) => format!("event {seq} is not the newest on {subject}"),
            Self::Any | Self::Empty => format!("{subject} already has an event"),
        })
        .hint("something else changed it at the same time; try again")
    }
}

/// The error that ends a stream whose sequences no longer mean what they did.
pub fn log_replaced() -> Error {
    Error::damaged("the event log was replaced, or put back from a copy, while it was being read")
        .hint("start the reader again, so that it reads the new log from its beginning")
}
