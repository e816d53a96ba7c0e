//! Copying the log into a backup, and writing it again with the same sequences.

use std::collections::{HashMap, HashSet};

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use sandkeep_bus::{Bytes, Expect, Filter, Record, Subject};
use sandkeep_fault::point;
use sandkeep_protocol::event::{About, Data, Event, EventData, envelope};
use sandkeep_protocol::log::LogRestored;
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::users::{TokenRevoked, account};
use sandkeep_protocol::{Cause, decode, encode, subject};
use sandkeep_rpc::{Link, LogMark};
use sandkeep_store::Store;
use sandkeep_tree::{Class, ObjectSource, Sink};
use sandkeep_types::{Error, IoContext, Partition, Result, SandboxId};
use serde::{Deserialize, Serialize};

use super::directory::{Index, LogCopy};

const SEGMENT_BYTES: usize = 1 << 20;
const DELETES_PER_MESSAGE: usize = 10_000;

/// It takes the sequence of an event that was deleted, and is then deleted itself.
#[derive(Serialize, Deserialize)]
struct Gap {}

impl EventData for Gap {
    const TYPE: &'static str = "log.gap";
}

/// Adds a partition's new events.
pub async fn copy(
    link: &Link,
    store: &Store,
    partition: Partition,
    mut copy: LogCopy,
) -> Result<LogCopy> {
    let mut records = link.records(partition, copy.newest.map_or(0, |mark| mark.seq)).await?;
    let (batch, mut segment, mut size) = (store.batch(), Vec::<Record>::new(), 0);
    loop {
        let next = records.try_next().await?;
        if let Some(last) = segment.last().filter(|_| next.is_none() || size >= SEGMENT_BYTES) {
            copy.newest = Some(LogMark::of(&Event::decode(last.seq.0, &last.payload)?));
            copy.events += segment.len() as u64;
            copy.segments.push(batch.put(Class::Content, &encode(&std::mem::take(&mut segment))?)?);
            size = 0;
        }
        let Some(record) = next else { return batch.commit().map(|()| copy) };
        size += record.payload.len();
        segment.push(record);
    }
}

fn events<'a>(
    store: &'a Store,
    copy: &'a LogCopy,
) -> impl Iterator<Item = Result<(Record, Event)>> + 'a {
    copy.segments.iter().flat_map(|digest| {
        let records = store.get(digest).and_then(|bytes| decode::<Vec<Record>>(&bytes));
        let (records, failure) =
            records.map_or_else(|error| (Vec::new(), Some(Err(error))), |all| (all, None));
        let decoded = |record: Record| {
            Event::decode(record.seq.0, &record.payload).map(|event| (record, event))
        };
        records.into_iter().map(decoded).chain(failure)
    })
}

/// Which of a backup's events belong to the restored log.
pub struct Cut {
    /// The last sequence of each sandbox that has one. It is 0 for one that was made during the backup.
    ends: HashMap<SandboxId, u64>,
}

impl Cut {
    /// It reads every event, so it fails if one cannot be read.
    pub fn of(store: &Store, index: &Index) -> Result<Self> {
        let (mut ends, mut purged) = (HashMap::new(), HashSet::new());
        for event in index.log.values().flat_map(|copy| events(store, copy)) {
            match event?.1 {
                Event { header, data: Data::SandboxCreated(_), .. } => {
                    _ = ends.insert(header.sandbox_id, 0)
                }
                Event { header, data: Data::SandboxDestroyed(end), .. } if end.purged => {
                    _ = purged.insert(header.sandbox_id)
                }
                _ => {}
            }
        }
        ends.extend(index.sandboxes.iter().map(|one| (one.exported.sandbox, one.exported.seq)));
        for whole in purged.iter().chain(index.unreached.iter().map(|one| &one.id)) {
            ends.remove(whole);
        }
        Ok(Self { ends })
    }

    fn keeps(&self, event: &Event) -> bool {
        match (self.ends.get(&event.header.sandbox_id), &event.data) {
            (None, _) => true,
            (Some(0), _) => false,
            // A name is in another partition. The backup may lack the objects of what was pruned later.
            (_, Data::NameClaimed(_) | Data::SnapshotPruned(_)) => true,
            (Some(end), _) => event.seq <= *end,
        }
    }
}

/// Whether the log is that of this backup, and has been written whole.
pub async fn is_restored(link: &Link, index: &Index) -> Result<bool> {
    let (newest, _) = link.last(subject::event(user_wide().id, LogRestored::TYPE)).await?;
    let is_ours = |it: LogRestored| it.backup_time == index.created_at && it.log == index.log_id;
    Ok(matches!(newest.map(|event| event.data), Some(Data::LogRestored(it)) if is_ours(it.clone())))
}

/// Writes the log, or its rest after an attempt that was cut short. It must have nothing else.
/// Returns how many tokens it has revoked.
pub async fn restore(
    link: &Link,
    store: &Store,
    index: &Index,
    cut: &Cut,
    keeps_tokens: bool,
) -> Result<u64> {
    let not_blank = || {
        Error::refused("nothing was restored: this Sandkeep has been used, and its log has events")
            .hint("restore with an empty SANDKEEP_HOME, or on a cluster with an empty NATS before any service starts")
    };
    if link.bus().log_id().await? == index.log_id {
        return Err(not_blank());
    }
    let (mut ends, empty) = (Vec::new(), LogCopy::default());
    for (partition, copy) in
        index.log.iter().chain(index.log.is_empty().then_some((&Partition::FIRST, &empty)))
    {
        if *partition != Partition::FIRST {
            link.bus().add_partition(*partition).await?;
        }
        let newest =
            link.bus().last(&Filter::new(subject::within(partition, subject::ALL_EVENTS))?).await?;
        if let Some(newest) = newest.as_ref().filter(|it| !is_written_by_restore(it))
            && !events(store, copy).flatten().any(|(record, _)| record == *newest)
        {
            return Err(not_blank());
        }
        ends.push((*partition, copy, newest.map_or(partition.base(), |it| it.seq.0)));
    }
    let write = |(partition, copy, end)| restore_partition(link, store, cut, partition, copy, end);
    try_join_all(ends.into_iter().map(write)).await?;
    let revoked = if keeps_tokens { 0 } else { revoke_tokens(link).await? };
    let restored = LogRestored { log: index.log_id.clone(), backup_time: index.created_at };
    link.append(&user_wide(), &restored, Expect::Any).await.map(|_| revoked)
}

fn is_written_by_restore(record: &Record) -> bool {
    let data = Event::decode(record.seq.0, &record.payload).map(|event| event.data);
    record.subject.as_str().ends_with(Gap::TYPE)
        || matches!(data, Ok(Data::TokenRevoked(TokenRevoked { by_restore: true })))
}

/// Any of them may have been revoked after the backup, and the record of that is lost.
async fn revoke_tokens(link: &Link) -> Result<u64> {
    let tokens = crate::users::unrevoked_tokens(link).await?;
    for token in &tokens {
        let about = About { id: token.id, ..account(&token.user) };
        link.append(&about, &TokenRevoked { by_restore: true }, Expect::Any).await?;
    }
    Ok(tokens.len() as u64)
}

async fn restore_partition(
    link: &Link,
    store: &Store,
    cut: &Cut,
    partition: Partition,
    copy: &LogCopy,
    mut end: u64,
) -> Result<()> {
    let gap_subject =
        Subject::new(subject::within(partition, &subject::event(user_wide().id, Gap::TYPE)))?;
    let gap = Bytes::from(envelope(&user_wide(), link.node(), &Cause::default(), &Gap {})?);
    for event in events(store, copy) {
        let (record, event) = event?;
        while cut.keeps(&event) && end < event.seq {
            end += 1;
            let (subject, payload) = if end == event.seq {
                (&record.subject, &record.payload)
            } else {
                (&gap_subject, &gap)
            };
            point("restore an event").cannot(|| "write the event log")?;
            if link.bus().append(subject, payload.clone(), Expect::Any).await?.0 != end {
                return Err(Error::conflict(
                    "something else has written to the log during the restore",
                )
                .hint("stop it, empty the log and restore again"));
            }
        }
    }
    let gaps = link.bus().replay(&gap_subject.into(), Default::default()).await?;
    let mut gaps =
        gaps.map_ok(|record| record.seq).try_chunks(DELETES_PER_MESSAGE).map_err(|failed| failed.1);
    while let Some(seqs) = gaps.try_next().await? {
        link.bus().delete(&seqs).await?;
    }
    Ok(())
}
