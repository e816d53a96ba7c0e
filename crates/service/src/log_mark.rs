//! Telling a log from an earlier copy of it, which has the same id.

use futures_util::TryStreamExt;
use sandkeep_protocol::event::Event;
use sandkeep_protocol::subject;
use sandkeep_rpc::Link;
use sandkeep_types::{Result, Timestamp};
use serde::{Deserialize, Serialize};

/// An event that the log has had.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LogMark {
    format: u8,
    pub seq: u64,
    time: Timestamp,
}

impl LogMark {
    pub fn of(event: &Event) -> Self {
        Self { format: 1, seq: event.seq, time: event.header.time }
    }

    /// False if the log ends before it, or has another event in its place. It may have been pruned.
    pub async fn is_borne_out(self, link: &Link) -> Result<bool> {
        let (mut nearest, _) = link.last(subject::ALL_EVENTS.into()).await?;
        if nearest.as_ref().is_some_and(|newest| newest.seq > self.seq) {
            nearest = link.events(subject::ALL_EVENTS, self.seq, false).await?.try_next().await?;
        }
        Ok(nearest.is_some_and(|event| {
            event.seq > self.seq || (event.seq, event.header.time) == (self.seq, self.time)
        }))
    }
}
