//! Telling a log from an earlier copy of it, which has the same id.

use sandkeep_protocol::event::Event;
use sandkeep_protocol::subject;
use sandkeep_types::{Partition, Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Link;

/// An event that the log has had.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LogMark {
    format: u8,
    pub seq: u64,
    pub time: Timestamp,
}

/// What the log has in a mark's place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Same,
    /// Nothing, but it goes on after that.
    Deleted,
    /// Another event, or the log ends sooner.
    Contradicted,
}

impl LogMark {
    pub fn new(seq: u64, time: Timestamp) -> Self {
        Self { format: 1, seq, time }
    }

    pub fn of(event: &Event) -> Self {
        Self::new(event.seq, event.header.time)
    }

    pub fn partition(self) -> Partition {
        Partition::of_seq(self.seq)
    }

    pub fn is_before(self, other: Self) -> bool {
        match self.partition() == other.partition() {
            true => self.seq < other.seq,
            false => self.time < other.time,
        }
    }

    pub async fn look_up(self, link: &Link) -> Result<Finding> {
        Ok(match link.at_or_after(self.seq).await? {
            Some(event) if event.seq > self.seq => Finding::Deleted,
            Some(event) if event.header.time == self.time => Finding::Same,
            _ => Finding::Contradicted,
        })
    }

    /// False if the log ends before it, or has another event in its place. It may have been pruned.
    pub async fn is_borne_out(self, link: &Link) -> Result<bool> {
        Ok(self.look_up(link).await? != Finding::Contradicted)
    }
}

impl Link {
    /// The event `seq`, or else the next one in its partition.
    pub async fn at_or_after(&self, seq: u64) -> Result<Option<Event>> {
        let partition = Partition::of_seq(seq);
        if partition != Partition::FIRST && partition.0 >= self.partition_count().await? {
            return Ok(None);
        }
        self.next(&subject::within(partition, subject::ALL_EVENTS), seq).await
    }
}
