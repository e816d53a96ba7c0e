//! The bus that services share: requests with replies, and one durable log of events.
//!
//! This crate defines what every transport must do, and its `conformance` feature holds them to
//! it. It must not know Sandkeep's subjects or payloads, or any transport: everything is bytes.

mod cluster;
#[cfg(feature = "conformance")]
pub mod conformance;
mod event;
mod request;
mod subject;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use cluster::{Advert, BlobStore, EndpointStats};
pub use event::{Expect, Record, Seq, log_replaced};
use futures_util::TryStreamExt;
pub use futures_util::stream::BoxStream;
pub use request::{Answer, Answers, ProgressSink, Request, is_no_responder, no_responder};
use sandkeep_types::{Error, Partition, Result};
pub use subject::{Filter, Subject, check_group};

/// The most bytes in a request, a reply or an event. NATS allows 1 MiB, headers included.
pub const MAX_PAYLOAD: usize = 1024 * 1024 - 4096;

#[async_trait]
pub trait Bus: Send + Sync + 'static {
    /// Asks whoever serves `subject`, and waits for as long as they work on it.
    ///
    /// It fails promptly as `Unavailable` if nobody serves the subject, or if the responder dies or
    /// drops the request. A request that may have been delivered is never sent again.
    async fn request(
        &self,
        subject: &Subject,
        payload: Bytes,
        progress: Option<ProgressSink>,
    ) -> Result<Bytes>;

    /// Takes requests from when this returns until the stream is dropped, across reconnects.
    ///
    /// A request goes to one member of each `group` that matches it, and the first answer counts.
    async fn serve(&self, filter: &Filter, group: &str) -> Result<BoxStream<'static, Request>>;

    /// Adds an event, which is durable when this returns. A wrong `expect` is a `Conflict`.
    ///
    /// After any other error the event may or may not be in the log: [`Bus::last`] tells.
    async fn append(&self, subject: &Subject, payload: Bytes, expect: Expect) -> Result<Seq>;

    /// The newest event that matches. It is never stale.
    async fn last(&self, filter: &Filter) -> Result<Option<Record>>;

    /// The first matching event from `from` on. It is never stale.
    async fn next(&self, filter: &Filter, from: Seq) -> Result<Option<Record>> {
        self.replay(filter, from).await?.try_next().await
    }

    /// The matching events from `from` on, inclusive, and then new ones as they come: in order,
    /// with no gap or repeat, and in bounded memory however slow the reader is.
    ///
    /// It waits out an outage. It ends only after an error that waiting cannot cure, such as the
    /// log having been replaced by another.
    async fn follow(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>>;

    /// Like [`Bus::follow`], but it ends where the log ended when this was called, and a lasting
    /// outage ends it with an error.
    async fn replay(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>>;

    /// Removes events. One that is not in the log is no error.
    async fn delete(&self, seqs: &[Seq]) -> Result<()>;

    /// Makes a further partition of the log, unless it is there. Its subjects are the transport's
    /// to be told, and a filter reads only the partition that it names.
    async fn add_partition(&self, _: Partition) -> Result<()> {
        Err(Error::refused("only a log on NATS can be split").hint("set SANDKEEP_NATS_URL"))
    }

    /// Differs for another log, or one that was made again, so that a stale index is noticed.
    async fn log_id(&self) -> Result<String>;

    /// Fails if the log is damaged. It is for a process that keeps the log itself, and whose reads
    /// would not notice.
    async fn check_log(&self) -> Result<()> {
        Ok(())
    }

    /// Absent where there is only one node.
    fn blob_store(&self) -> Option<&dyn BlobStore> {
        None
    }

    /// Lets an operator's tools find this process for as long as it lives, where there are any.
    async fn advertise(&self, _: Advert) -> Result<()> {
        Ok(())
    }
}

/// Refuses a payload above [`MAX_PAYLOAD`]. `what` is "request", "reply" or "event".
pub fn check_size(what: &str, subject: &Subject, payload: &[u8]) -> Result<()> {
    if payload.len() <= MAX_PAYLOAD {
        return Ok(());
    }
    Err(Error::refused(format!(
        "the {what} on {subject} has {} bytes, and the bus carries at most {MAX_PAYLOAD}",
        payload.len()
    ))
    .hint("send less at a time"))
}
