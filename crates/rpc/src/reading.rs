//! Reading the log, however many partitions it has.

use futures_util::future::{ready, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkeep_bus::{BoxStream, Filter, Record, Seq};
use sandkeep_protocol::event::{Data, Event, EventData};
use sandkeep_protocol::log::{LogPruned, LogSplit};
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::subject;
use sandkeep_types::{Error, Partition, Position, Result, Timestamp};

use crate::Link;
use crate::link::event;

type Events = BoxStream<'static, Result<Event>>;

fn splits() -> String {
    subject::event(user_wide().id, LogSplit::TYPE)
}

fn count_of(split: Option<&Event>) -> u8 {
    match split.map(|event| &event.data) {
        Some(Data::LogSplit(split)) => split.streams.min(Partition::MAX_COUNT),
        _ => 1,
    }
}

impl Link {
    pub async fn partition_count(&self) -> Result<u8> {
        Ok(count_of(self.last(splits()).await?.0.as_ref()))
    }

    pub async fn partitions(&self) -> Result<Vec<Partition>> {
        Ok((0..self.partition_count().await?).map(Partition).collect())
    }

    /// Adds partitions until there are `streams`. A log never has fewer again.
    pub async fn split_log(&self, streams: u8) -> Result<()> {
        let (split, expect) = self.last(splits()).await?;
        let count = count_of(split.as_ref());
        if count < streams {
            for number in count..streams {
                self.bus().add_partition(Partition(number)).await?;
            }
            self.append(&user_wide(), &LogSplit { streams }, expect).await?;
        }
        Ok(())
    }

    /// Whether a retention has been applied since `read_at` that may have deleted events from after `time`.
    /// No record up to the sequence `after` is looked at.
    pub async fn has_expired_unread(
        &self,
        time: Timestamp,
        read_at: Timestamp,
        after: u64,
    ) -> Result<bool> {
        let records = subject::event(user_wide().id, LogPruned::TYPE);
        if self
            .last(records.clone())
            .await?
            .0
            .is_none_or(|it| it.seq <= after || it.header.time < read_at)
        {
            return Ok(false);
        }
        // Each node has its own retention, so the newest record need not reach furthest.
        let reaches = move |event: Event| {
            ready(
                event.header.time >= read_at
                    && matches!(event.data, Data::LogPruned(it) if it.before > time),
            )
        };
        self.partition_events(&records, after + 1, false).await?.try_any(reaches).await
    }

    /// Where each partition ends now.
    pub async fn end(&self) -> Result<Position> {
        let all = |partition| self.last(subject::within(partition, subject::ALL_EVENTS));
        let newest = try_join_all(self.partitions().await?.into_iter().map(all)).await?;
        Ok(newest.into_iter().filter_map(|(event, _)| Some(event?.seq)).collect())
    }

    /// The first event that matches in one partition, from `from` on.
    pub async fn next(&self, filter: &str, from: u64) -> Result<Option<Event>> {
        let next = self.bus().next(&Filter::new(filter)?, Seq(from).max(Seq::FIRST)).await?;
        next.map(event).transpose()
    }

    /// What one partition has after the sequence `after`, as it is stored.
    pub async fn records(
        &self,
        partition: Partition,
        after: u64,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        let filter = Filter::new(subject::within(partition, subject::ALL_EVENTS))?;
        self.bus().replay(&filter, Seq(after).next()).await
    }

    /// The events of one partition from `from` on. With `follow`, new ones come too.
    pub async fn partition_events(&self, filter: &str, from: u64, follow: bool) -> Result<Events> {
        let (filter, from) = (Filter::new(filter)?, Seq(from).max(Seq::FIRST));
        let records = match follow {
            true => self.bus().follow(&filter, from).await?,
            false => self.bus().replay(&filter, from).await?,
        };
        Ok(records.map(|record| record.and_then(event)).boxed())
    }

    /// As [`Self::events_after`], from the sequence `from` on.
    pub async fn events(&self, filter: &str, from: u64, follow: bool) -> Result<Events> {
        self.events_after(filter, &Position::from_iter(from.checked_sub(1)), follow).await
    }

    /// The events of one sandbox come in order. If the filter names none, it stands for every
    /// partition: a replay takes them by their times, and with `follow` they come as they are read.
    pub async fn events_after(
        &self,
        filter: &str,
        after: &Position,
        follow: bool,
    ) -> Result<Events> {
        let from = |partition| after.of(partition).saturating_add(1);
        if let Some(partition) = subject::partition_of(filter) {
            return self.partition_events(filter, from(partition), follow).await;
        }
        let (split, _) = self.last(splits()).await?;
        let count = count_of(split.as_ref());
        let open = (0..count).map(Partition).map(|partition| async move {
            self.partition_events(&subject::within(partition, filter), from(partition), follow)
                .await
        });
        let opened = try_join_all(open.collect::<Vec<_>>()).await?;
        if !follow {
            return by_time(opened).await;
        }
        let later =
            self.partition_events(&splits(), split.map_or(0, |it| it.seq) + 1, true).await?;
        let (link, filter, after, mut known) =
            (self.clone(), filter.to_owned(), after.clone(), count);
        let added = later.map_ok(move |split| {
            let first = known;
            known = known.max(count_of(Some(&split)));
            stream::iter(first..known).map(|number| Ok::<_, Error>(Partition(number)))
        });
        let added = added.try_flatten().and_then(move |partition| {
            let (link, filter) = (link.clone(), subject::within(partition, &filter));
            let from = after.of(partition).saturating_add(1);
            async move { link.partition_events(&filter, from, true).await }
        });
        let all = stream::iter(opened).map(Ok).chain(added);
        let all =
            all.map(|opened| opened.unwrap_or_else(|it| stream::once(ready(Err(it))).boxed()));
        Ok(all.boxed().flatten_unordered(None).boxed())
    }
}

async fn by_time(mut streams: Vec<Events>) -> Result<Events> {
    if let [only] = &mut streams[..] {
        return Ok(std::mem::replace(only, stream::empty().boxed()));
    }
    let heads =
        try_join_all(streams.iter_mut().map(|events| events.try_next()).collect::<Vec<_>>());
    let heads: Vec<_> = heads.await?.into_iter().zip(streams).collect();
    let merged = stream::try_unfold(heads, |mut heads| async move {
        heads.retain(|(next, _)| next.is_some());
        let oldest =
            heads.iter_mut().min_by_key(|(next, _)| next.as_ref().map(|it| it.header.time));
        let Some((next, events)) = oldest else { return Ok(None) };
        let event = std::mem::replace(next, events.try_next().await?);
        Ok(event.map(|event| (event, heads)))
    });
    Ok(merged.boxed())
}
