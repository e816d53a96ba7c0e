//! The blob store, as a bucket of JetStream's object store, until it is redirected to another.

use std::fmt::Display;
use std::sync::OnceLock;
use std::time::Duration;

use async_nats::jetstream::object_store::{Config, DeleteErrorKind, GetErrorKind, ObjectStore};
use futures_util::TryStreamExt;
use sandkeep_bus::{BlobStore, Bytes, async_trait};
use sandkeep_types::{Error, ErrorKind, Result};
use tokio::io::AsyncReadExt;
use tokio::sync::OnceCell;

use crate::StreamSettings;
use crate::connection::Connection;

/// The client waits for ever for a part that a lost server never sends.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Bucket {
    connection: Connection,
    config: Config,
    store: OnceCell<ObjectStore>,
    external: OnceLock<Box<dyn BlobStore>>,
}

impl Bucket {
    pub fn new(connection: Connection, stream: &StreamSettings) -> Self {
        let (bucket, num_replicas) = (stream.bucket.clone(), stream.replicas.unwrap_or(1).into());
        let config = Config { bucket, num_replicas, ..Config::default() };
        Self { connection, config, store: OnceCell::new(), external: OnceLock::new() }
    }

    /// It is made when it is first used.
    async fn with<T>(&self, work: impl AsyncFnOnce(&ObjectStore) -> Result<T>) -> Result<T> {
        let jetstream = async_nats::jetstream::new(self.connection.ready().await?.clone());
        let open = async || match jetstream.get_object_store(&self.config.bucket).await {
            Ok(store) => Ok(store),
            Err(_) => jetstream.create_object_store(self.config.clone()).await,
        };
        let store = self.store.get_or_try_init(open).await.map_err(|cause| self.fault(cause))?;
        tokio::time::timeout(PATIENCE, work(store)).await.map_err(|cause| self.fault(cause))?
    }

    async fn get_own(&self, name: &str) -> Result<Vec<u8>> {
        let get = self.with(async |store| {
            let mut object = store.get(name).await.map_err(|cause| match cause.kind() {
                GetErrorKind::NotFound => {
                    Error::not_found(format!("the object store has no {name}"))
                        .hint("if other nodes push to S3, give this one the same SANDKEEP_S3_URL")
                }
                _ => self.fault(cause),
            })?;
            let mut content = Vec::new();
            object.read_to_end(&mut content).await.map_err(|cause| self.fault(cause))?;
            Ok(content)
        });
        get.await
    }

    fn fault(&self, cause: impl Display) -> Error {
        let (bucket, server) = (&self.config.bucket, &self.connection.server);
        Error::unavailable(format!("cannot use the object store {bucket} at {server}: {cause}"))
            .hint("look at that server's log, limits and free space, and try again")
    }
}

#[async_trait]
impl BlobStore for Bucket {
    async fn put(&self, name: &str, content: Bytes) -> Result<()> {
        if let Some(external) = self.external.get() {
            return external.put(name, content).await;
        }
        let put = self.with(async |store| {
            store.put(name, &mut &*content).await.map(drop).map_err(|cause| self.fault(cause))
        });
        put.await
    }

    /// This bucket is asked first, so what it has can be read while the external store is down.
    async fn get(&self, name: &str) -> Result<Vec<u8>> {
        match (self.get_own(name).await, self.external.get()) {
            (Err(own), Some(external)) => external.get(name).await.map_err(|error| {
                // A blob is missing only if both stores say so.
                let is_in_doubt = own.kind != ErrorKind::NotFound;
                if is_in_doubt && error.kind == ErrorKind::NotFound { own } else { error }
            }),
            (own, _) => own,
        }
    }

    async fn names(&self) -> Result<Vec<String>> {
        let list = self.with(async |store| {
            let all = store.list().await.map_err(|cause| self.fault(cause))?;
            all.map_ok(|one| one.name).try_collect().await.map_err(|cause| self.fault(cause))
        });
        let mut names: Vec<_> = list.await?;
        if let Some(external) = self.external.get() {
            names.extend(external.names().await?);
        }
        Ok(names)
    }

    async fn delete(&self, name: &str) -> Result<()> {
        let delete = self.with(async |store| match store.delete(name).await {
            Err(cause) if cause.kind() != DeleteErrorKind::NotFound => Err(self.fault(cause)),
            _ => Ok(()),
        });
        delete.await?;
        match self.external.get() {
            Some(external) => external.delete(name).await,
            None => Ok(()),
        }
    }

    fn redirect(&self, external: Box<dyn BlobStore>) -> Result<()> {
        self.external
            .set(external)
            .map_err(|_| Error::failed("the object store is redirected already"))
    }
}
