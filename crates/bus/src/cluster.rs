//! What only a transport between machines has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use sandkeep_types::{Error, Result};

/// Lasting blobs of a few megabytes, which every node can reach.
#[async_trait]
pub trait BlobStore: Send + Sync {
    /// It is durable when this returns.
    async fn put(&self, name: &str, content: Bytes) -> Result<()>;

    async fn get(&self, name: &str) -> Result<Vec<u8>>;

    async fn names(&self) -> Result<Vec<String>>;

    /// One that is not there is no error.
    async fn delete(&self, name: &str) -> Result<()>;

    /// Sends all later blobs to `external`. Those of both stores are then read, listed and deleted
    /// through this one. Only a transport's own store can do this, and only once.
    fn redirect(&self, _external: Box<dyn BlobStore>) -> Result<()> {
        Err(Error::failed("this object store cannot be redirected"))
    }
}

pub struct Advert {
    pub name: String,
    pub version: &'static str,
    pub metadata: BTreeMap<&'static str, String>,
    pub endpoints: Arc<dyn Fn() -> Vec<EndpointStats> + Send + Sync>,
}

/// One kind of request, and how those have gone.
#[derive(Clone, Debug, Default)]
pub struct EndpointStats {
    pub name: &'static str,
    pub subject: String,
    pub group: String,
    pub requests: u64,
    pub errors: u64,
    pub took: Duration,
}
