//! Finding the stream that a subject or a sequence belongs to.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkeep_bus::{Filter, Seq};
use sandkeep_types::{Error, Partition, Result};

use crate::StreamSettings;
use crate::connection::Connection;
use crate::log::Log;

const DELETES_AT_ONCE: usize = 16;

pub(crate) struct Partitions {
    first: Arc<Log>,
    /// All that there can be. Whether their streams exist shows when they are used.
    further: Vec<Arc<Log>>,
}

impl Partitions {
    pub async fn open(connection: Connection, stream: StreamSettings) -> Result<Self> {
        let further = (1..Partition::MAX_COUNT).map(|number| {
            let stream = StreamSettings {
                name: format!("{}_{number}", stream.name),
                subjects: Filter::new(format!("{}.{number}.>", stream.partition_prefix))?,
                ..stream.clone()
            };
            let (connection, partition) = (connection.clone(), Partition(number));
            Ok(Arc::new(Log { connection, stream, partition }))
        });
        let further = further.collect::<Result<_>>()?;
        let first = Arc::new(Log { connection, stream, partition: Partition::FIRST });
        first.open().await.map(|()| Self { first, further })
    }

    /// For a subject or a filter.
    pub fn of(&self, subject: &str) -> &Arc<Log> {
        let is_its = |log: &&Arc<Log>| subject.starts_with(log.stream.subjects.prefix());
        self.further.iter().find(is_its).unwrap_or(&self.first)
    }

    pub fn get(&self, partition: Partition) -> Result<&Arc<Log>> {
        let found = std::iter::once(&self.first).chain(&self.further).nth(partition.0.into());
        found.ok_or_else(|| Error::usage(format!("no log has a partition {partition}")))
    }

    pub async fn delete(&self, seqs: &[Seq]) -> Result<()> {
        let delete = async |seq: Seq| match self.get(Partition::of_seq(seq.0)) {
            Ok(log) => log.delete(seq).await,
            Err(_) => Ok(()),
        };
        stream::iter(seqs.to_vec()).map(Ok).try_for_each_concurrent(DELETES_AT_ONCE, delete).await
    }
}
