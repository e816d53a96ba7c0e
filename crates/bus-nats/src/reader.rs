//! Reads the log in order, through pull consumers that are thrown away at the first doubt.
//!
//! Only the reader's own cursor is trusted. A consumer numbers its deliveries, so a lost one shows,
//! and the next consumer starts at the cursor. One batch at a time bounds the memory.
//!
//! The ordered consumer of async-nats 0.53 will not do. It recovers under a name, through
//! `CONSUMER.CREATE.<stream>.<name>.<filter>`, which the accounts in `deploy` do not allow. It then
//! starts at the stream's beginning if it has delivered nothing yet, and does not notice a stream
//! that was replaced.

use std::sync::Arc;
use std::time::Duration;

use async_nats::header::NATS_LAST_CONSUMER;
use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::jetstream::consumer::{AckPolicy, Config, DeliverPolicy, Info};
use async_nats::{Message, StatusCode, Subscriber};
use futures_util::{StreamExt, stream};
use sandkeep_bus::{BoxStream, Filter, Record, Seq, Subject, log_replaced};
use sandkeep_types::{ErrorKind, Result};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::api::PATIENCE;
use crate::log::Log;

const BATCH_EVENTS: usize = 256;
/// A replay asks for this many events one by one before it makes a consumer. Most need no more, and in
/// a cluster a new consumer may be put on a server that is down.
const SINGLE_READS: usize = 48;
const BATCH_BYTES: usize = 4 << 20;
const PULL_LIFE: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(3);
/// When the server removes the consumer of a reader that has died or paused.
const CONSUMER_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Follow,
    Replay,
}

struct Reader {
    log: Arc<Log>,
    log_id: String,
    filter: Filter,
    from: Seq,
    /// Where a replay ends.
    end: Option<Seq>,
    /// The newest event that the stream is known to have had. A copy that is put back has the
    /// stream's id, but lacks this.
    newest: Option<Record>,
    single_reads: usize,
    consumer: Option<Consumer>,
}

struct Consumer {
    log: Arc<Log>,
    name: String,
    delivered: u64,
    /// The batch being received, and how many more events it may hold.
    pull: Option<(Subscriber, usize)>,
}

pub(crate) async fn stream(
    log: &Arc<Log>,
    filter: &Filter,
    from: Seq,
    mode: Mode,
) -> Result<BoxStream<'static, Result<Record>>> {
    let info = log.info().await?;
    // A server that has just restarted may give the stream's state, with what it has so far.
    // Only the leader gives the last event, but it may find none if the newest was deleted.
    let newest = log.last(&log.stream.subjects).await?;
    let end = newest.as_ref().map(|last| last.seq).max(Some(log.seq(info.state.last_sequence)));
    let (end, newest) = match mode {
        Mode::Follow => (None, newest),
        Mode::Replay if newest.is_none() => {
            (end.max(log.last(filter).await?.map(|it| it.seq)), None)
        }
        Mode::Replay => (end, None),
    };
    let reader = Reader {
        log: Arc::clone(log),
        log_id: info.log_id(),
        filter: filter.clone(),
        from: from.max(log.seq(1)),
        end,
        newest,
        single_reads: SINGLE_READS,
        consumer: None,
    };
    Ok(stream::try_unfold(reader, Reader::next).fuse().boxed())
}

impl Reader {
    /// A cluster puts each consumer on any of its servers, even one that is still catching up. So a
    /// replay tries new ones for as long as a call would wait, however quickly they fail.
    async fn next(mut self) -> Result<Option<(Record, Self)>> {
        let (mut failures, mut failing_since) = (0, None);
        loop {
            match self.advance().await {
                Ok(record) => return Ok(record.map(|record| (record, self))),
                Err(error) => {
                    failures += 1;
                    let passes = matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Failed);
                    let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
                    if !passes || (self.end.is_some() && waited > PATIENCE) {
                        return Err(error);
                    }
                    tracing::debug!(%error, "reading on with a new consumer");
                    (self.consumer, self.single_reads) = (None, SINGLE_READS);
                    sleep(Duration::from_millis(50) * failures.min(20)).await;
                }
            }
        }
    }

    async fn advance(&mut self) -> Result<Option<Record>> {
        if let Some(end) = self.end.filter(|end| self.single_reads > 0 && self.from <= *end) {
            let next = self.log.next(&self.filter, self.from).await?.filter(|next| next.seq <= end);
            let Some(record) = next else { return self.check_log().await.map(|()| None) };
            (self.from, self.single_reads) = (record.seq.next(), self.single_reads - 1);
            return Ok(Some(record));
        }
        loop {
            if self.is_finished().await? {
                return Ok(None);
            }
            let consumer = match &mut self.consumer {
                Some(consumer) => consumer,
                None => self.consumer.insert(self.new_consumer().await?),
            };
            match consumer.next(self.end.is_none()).await? {
                Some(record) if self.end.is_some_and(|end| record.seq > end) => return Ok(None),
                // Asked to start beyond its end, a stream starts at its end.
                Some(record) if record.seq >= self.from => {
                    self.from = record.seq.next();
                    if self.end.is_none()
                        && self.newest.as_ref().is_none_or(|it| it.seq < record.seq)
                    {
                        self.newest = Some(record.clone());
                    }
                    return Ok(Some(record));
                }
                _ => {}
            }
        }
    }

    /// Between batches a replay asks the stream itself what is left. The event that it would end
    /// with may have been deleted, and a consumer's count of pending events is only an estimate.
    async fn is_finished(&self) -> Result<bool> {
        let Some(end) = self.end else { return Ok(false) };
        if self.from > end {
            return Ok(true);
        }
        if self.consumer.as_ref().is_some_and(|consumer| consumer.pull.is_some()) {
            return Ok(false);
        }
        if self.log.next(&self.filter, self.from).await?.is_some_and(|next| next.seq <= end) {
            return Ok(false);
        }
        self.check_log().await.map(|()| true)
    }

    async fn check_log(&self) -> Result<()> {
        if self.log.info().await?.log_id() == self.log_id { Ok(()) } else { Err(log_replaced()) }
    }

    async fn new_consumer(&self) -> Result<Consumer> {
        let config = Config {
            filter_subject: self.filter.to_string(),
            deliver_policy: DeliverPolicy::ByStartSequence {
                start_sequence: self.log.number(self.from),
            },
            ack_policy: AckPolicy::None,
            inactive_threshold: CONSUMER_LIFE,
            memory_storage: true,
            num_replicas: 1,
            ..Config::default()
        };
        let request = json!({ "stream_name": self.log.stream.name, "config": config });
        let created = self.log.call("CONSUMER.CREATE", &request).await?;
        let Info { name, .. } = created.map_err(|refusal| self.log.refused("read", refusal))?;
        let consumer = Consumer { log: Arc::clone(&self.log), name, delivered: 0, pull: None };
        // A consumer dies with its stream, so this holds for all that it delivers.
        self.check_log().await?;
        self.check_newest().await.map(|()| consumer)
    }

    /// A leader that has just been elected may lack the newest events for a moment.
    async fn check_newest(&self) -> Result<()> {
        let Some(newest) = &self.newest else { return Ok(()) };
        let since = Instant::now();
        loop {
            match self.log.next(&self.log.stream.subjects, newest.seq).await? {
                Some(found) if found.seq > newest.seq || found == *newest => return Ok(()),
                None if since.elapsed() < SILENCE => sleep(Duration::from_millis(50)).await,
                None if self.log.info().await?.state.last_sequence
                    >= self.log.number(newest.seq) =>
                {
                    return Ok(());
                }
                _ => return Err(log_replaced()),
            }
        }
    }
}

impl Consumer {
    /// `None` at the end of a batch. After an error the consumer is of no more use.
    async fn next(&mut self, wait: bool) -> Result<Option<Record>> {
        let (mut inbox, left) = match self.pull.take() {
            Some(pull) => pull,
            None => (self.start_pull(wait).await?, BATCH_EVENTS),
        };
        let broken = |why: &str| self.log.connection.unreachable(format_args!("a consumer {why}"));
        let message = loop {
            let message = timeout(SILENCE, inbox.next()).await.ok().flatten();
            let message = message.ok_or_else(|| broken("fell silent"))?;
            let is_full = |why: &str| why.contains("MaxBytes") || why.contains("Batch Completed");
            match message.status {
                None => break message,
                // Otherwise a delivery lost in a reconnect would show only with the next one.
                Some(StatusCode::IDLE_HEARTBEAT) => {
                    if last_delivery(&message).is_some_and(|last| last != self.delivered) {
                        return Err(broken("lost an event"));
                    }
                }
                Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) if !wait => {
                    // The caller has seen that there is more, so this one has passed it by, or its
                    // server does not have it yet.
                    return if left == BATCH_EVENTS { Err(broken("ran dry")) } else { Ok(None) };
                }
                Some(StatusCode::TIMEOUT) => return Ok(None),
                Some(_) if message.description.as_deref().is_some_and(is_full) => return Ok(None),
                Some(status) => return Err(broken(&format!("ended with status {status}"))),
            }
        };
        let seq = match message.reply.as_deref().and_then(sequences) {
            Some((seq, delivery)) if delivery == self.delivered + 1 => self.log.seq(seq),
            _ => return Err(broken("lost an event")),
        };
        self.delivered += 1;
        self.pull = (left > 1).then_some((inbox, left - 1));
        let subject = Subject::new(message.subject.as_str())?;
        Ok(Some(Record { seq, subject, payload: message.payload }))
    }

    async fn start_pull(&self, wait: bool) -> Result<Subscriber> {
        let connection = &self.log.connection;
        let client = connection.ready().await?;
        let request = json!(BatchConfig {
            batch: BATCH_EVENTS,
            max_bytes: BATCH_BYTES,
            no_wait: !wait,
            expires: wait.then_some(PULL_LIFE),
            idle_heartbeat: if wait { HEARTBEAT } else { Duration::ZERO },
            ..BatchConfig::default()
        });
        let reply = client.new_inbox();
        let inbox =
            client.subscribe(reply.clone()).await.map_err(|it| connection.unreachable(it))?;
        let sent =
            client.publish_with_reply(self.endpoint("MSG.NEXT"), reply, request.to_string().into());
        sent.await.map_err(|cause| connection.unreachable(cause))?;
        Ok(inbox)
    }

    fn endpoint(&self, verb: &str) -> String {
        format!("$JS.API.CONSUMER.{verb}.{}.{}", self.log.stream.name, self.name)
    }
}

impl Drop for Consumer {
    /// Only a courtesy: the server removes an idle consumer by itself.
    fn drop(&mut self) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (client, delete) = (self.log.connection.client.clone(), self.endpoint("DELETE"));
            runtime.spawn(async move { client.request(delete, "".into()).await });
        }
    }
}

/// An event's sequences in the stream and in the consumer. They are in its reply subject,
/// `$JS.ACK.[domain.account.]stream.consumer.attempts.SEQ.DELIVERY.time.pending`.
fn sequences(reply: &str) -> Option<(u64, u64)> {
    let at = if reply.split('.').count() == 9 { 5 } else { 7 };
    let mut numbers = reply.split('.').skip(at).map(|number| number.parse().ok());
    Some((numbers.next()??, numbers.next()??))
}

fn last_delivery(heartbeat: &Message) -> Option<u64> {
    heartbeat.headers.as_ref()?.get(NATS_LAST_CONSUMER)?.as_str().parse().ok()
}
