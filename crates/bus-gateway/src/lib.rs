//! A user's way to the bus: a WebSocket to a gateway, which passes on only what is theirs.
//!
//! It must not know what a request means, nor decide who may make it.

mod connection;
pub mod frames;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkeep_bus::{
    BoxStream, Bus, Bytes, Expect, Filter, ProgressSink, Record, Request, Seq, Subject,
    async_trait, check_size,
};
use sandkeep_protocol::decode;
use sandkeep_types::{Error, ErrorKind, NodeName, Result};
use tokio::sync::Mutex;

use crate::connection::Connection;
pub use crate::connection::cryptography;
use crate::frames::{Batch, Topic};

#[derive(Clone)]
pub struct GatewayBus {
    url: Arc<str>,
    token: Arc<str>,
    connection: Arc<Mutex<Connection>>,
}

impl GatewayBus {
    /// Also returns the name of a node that is up.
    pub async fn connect(url: &str, token: &str) -> Result<(Self, NodeName)> {
        let (connection, node) = Connection::open(url, token).await?;
        Ok((
            Self { url: url.into(), token: token.into(), connection: Arc::new(connection.into()) },
            node,
        ))
    }

    /// A connection that was lost is made again, perhaps to another gateway.
    async fn ask(&self, about: Topic, progress: Option<ProgressSink>) -> Result<Bytes> {
        let mut shared = self.connection.lock().await;
        if shared.is_closed() {
            *shared = Connection::open(&self.url, &self.token).await?.0;
        }
        let connection = shared.clone();
        drop(shared);
        connection.ask(about, progress).await
    }

    fn events(
        &self,
        filter: &Filter,
        from: Seq,
        waits: bool,
    ) -> BoxStream<'static, Result<Record>> {
        let (bus, filter) = (self.clone(), filter.clone());
        let batches = stream::try_unfold(Some(from), move |from| {
            let (bus, filter) = (bus.clone(), filter.clone());
            async move {
                let Some(from) = from else { return Ok(None) };
                let Batch { records, next, is_last } = loop {
                    match bus.ask(Topic::Events { filter: filter.clone(), from, waits }, None).await
                    {
                        Err(error) if waits && error.kind == ErrorKind::Unavailable => {
                            tokio::time::sleep(Duration::from_millis(500)).await
                        }
                        answer => break decode(&answer?)?,
                    }
                };
                Ok::<_, Error>(Some((
                    stream::iter(records).map(Ok),
                    (waits || !is_last).then_some(next),
                )))
            }
        });
        batches.try_flatten().boxed()
    }
}

fn only_for_services() -> Error {
    Error::refused("that cannot be done through a gateway").hint("unset SANDKEEP_URL")
}

#[async_trait]
impl Bus for GatewayBus {
    async fn request(
        &self,
        subject: &Subject,
        payload: Bytes,
        progress: Option<ProgressSink>,
    ) -> Result<Bytes> {
        check_size("request", subject, &payload)?;
        self.ask(Topic::Request { subject: subject.clone(), payload }, progress).await
    }

    async fn serve(&self, _: &Filter, _: &str) -> Result<BoxStream<'static, Request>> {
        Err(only_for_services())
    }

    async fn append(&self, _: &Subject, _: Bytes, _: Expect) -> Result<Seq> {
        Err(only_for_services())
    }

    async fn last(&self, filter: &Filter) -> Result<Option<Record>> {
        decode(&self.ask(Topic::Last(filter.clone()), None).await?)
    }

    async fn follow(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        Ok(self.events(filter, from, true))
    }

    async fn replay(
        &self,
        filter: &Filter,
        from: Seq,
    ) -> Result<BoxStream<'static, Result<Record>>> {
        Ok(self.events(filter, from, false))
    }

    async fn delete(&self, _: &[Seq]) -> Result<()> {
        Err(only_for_services())
    }

    async fn log_id(&self) -> Result<String> {
        decode(&self.ask(Topic::LogId, None).await?)
    }
}
