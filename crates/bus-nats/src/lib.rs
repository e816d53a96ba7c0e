//! The bus on NATS: requests on core subjects, and the log in JetStream, a stream for each partition.
//!
//! It must not know Sandkeep's subjects or payloads. It uses async-nats's types for JetStream, but
//! makes the calls on the log itself: `api` and `reader` say why.

mod advert;
mod api;
mod blob_store;
mod connection;
mod log;
mod partitions;
mod reader;
mod rpc;

pub use crate::connection::Credentials;

use std::sync::Arc;

use sandkeep_bus::{
    Advert, BlobStore, BoxStream, Bus, Bytes, Expect, Filter, ProgressSink, Record, Request, Seq,
    Subject, async_trait,
};
use sandkeep_types::{Partition, Result};

use crate::blob_store::Bucket;
use crate::connection::Connection;
use crate::partitions::Partitions;
use crate::reader::Mode;

/// The JetStream stream that holds the log, or its first partition.
#[derive(Clone, Debug)]
pub struct StreamSettings {
    pub name: String,
    /// Every event's subject matches this, and no request's may.
    pub subjects: Filter,
    /// Partition `N` has the subjects `PREFIX.N.>`, and the stream `NAME_N`.
    pub partition_prefix: String,
    /// The object store beside it.
    pub bucket: String,
    /// On how many servers to make either, if it is missing. Absent: this user makes none.
    pub replicas: Option<u8>,
}

/// It reconnects by itself. Its heartbeats need the runtime: a responder that blocks all of its
/// runtime's threads for five seconds is taken for dead.
#[derive(Clone)]
pub struct NatsBus {
    connection: Connection,
    log: Arc<Partitions>,
    bucket: Arc<Bucket>,
}

impl NatsBus {
    /// Connects to `nats://[user:password@ | token@]host[:port]`, or to `tls://…`. More of a
    /// cluster's servers may follow after commas, and the rest are found through those.
    pub async fn connect(url: &str, access: &Credentials, stream: StreamSettings) -> Result<Self> {
        let connection = Connection::open(url, access).await?;
        let bucket = Arc::new(Bucket::new(connection.clone(), &stream));
        let log = Arc::new(Partitions::open(connection.clone(), stream).await?);
        Ok(Self { connection, log, bucket })
    }
}

#[async_trait]
impl Bus for NatsBus {
    async fn request(
        &self,
        subject: &Subject,
        payload: Bytes,
        progress: Option<ProgressSink>,
    ) -> Result<Bytes> {
        rpc::request(&self.connection, subject, payload, progress).await
    }

    fn blob_store(&self) -> Option<&dyn BlobStore> {
        Some(&*self.bucket)
    }

    async fn advertise(&self, advert: Advert) -> Result<()> {
        advert::serve(&self.connection, advert).await
    }

    async fn serve(&self, filter: &Filter, group: &str) -> Result<BoxStream<'static, Request>> {
        rpc::serve(&self.connection, filter, group).await
    }

    async fn append(&self, subject: &Subject, payload: Bytes, expect: Expect) -> Result<Seq> {
        self.log.of(subject.as_str()).append(subject, payload, expect).await
    }

    async fn last(&self, filter: &Filter) -> Result<Option<Record>> {
        self.log.of(filter.as_str()).last(filter).await
    }

    async fn next(&self, filter: &Filter, from: Seq) -> Result<Option<Record>> {
        self.log.of(filter.as_str()).next(filter, from).await
    }

    async fn follow(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        reader::stream(self.log.of(filter.as_str()), filter, from, Mode::Follow).await
    }

    async fn replay(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        reader::stream(self.log.of(filter.as_str()), filter, from, Mode::Replay).await
    }

    async fn delete(&self, seqs: &[Seq]) -> Result<()> {
        self.log.delete(seqs).await
    }

    async fn add_partition(&self, partition: Partition) -> Result<()> {
        self.log.get(partition)?.open().await
    }

    async fn log_id(&self) -> Result<String> {
        Ok(self.log.get(Partition::FIRST)?.info().await?.log_id())
    }
}
