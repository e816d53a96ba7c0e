//! A blob store in a bucket of an S3-compatible server.
//!
//! It must not know what a blob holds, and must not look for credentials anywhere but in its own
//! variables. Only `sandkeep-snapshot` links it.

mod http;
mod settings;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::time::Duration;

use hyper::Method;
use rusty_s3::S3Action;
use rusty_s3::actions::ListObjectsV2;
use sandkeep_bus::{BlobStore, Bytes, async_trait};
use sandkeep_types::{Error, ErrorKind, Result, printable};
use url::Url;

use crate::http::Http;
pub use crate::settings::Settings;

/// How long a signature is valid. It allows for a clock that is somewhat behind the server's.
const VALIDITY: Duration = Duration::from_secs(15 * 60);
/// The object that names the event log to which the others belong.
const OWNER: &str = "sandkeep-log-id";

/// A cluster deletes the blobs that its own log does not need, and would so delete another
/// cluster's. The first to write therefore becomes the owner, and any other may only read.
pub struct S3Store {
    settings: Settings,
    log_id: String,
    http: Http,
    names_per_page: usize,
}

impl S3Store {
    /// It sends nothing, so a service starts while the server is down.
    pub fn new(settings: Settings, log_id: String) -> Result<Self> {
        let http = Http::new(settings.bucket.base_url())?;
        Ok(Self { settings, log_id, http, names_per_page: 1000 })
    }

    /// Asked before each change, so that a cluster stops as soon as another has taken over.
    async fn require_ownership(&self) -> Result<()> {
        match self.get(OWNER).await {
            Ok(owner) if owner == self.log_id.as_bytes() => Ok(()),
            Ok(_) => Err(Error::refused(format!(
                "{} belongs to a cluster with another event log, so this one may only read it",
                self.settings
            ))
            .hint(format!(
                "give each cluster a prefix of its own in SANDKEEP_S3_URL; or, if this one was \
                 restored and replaces that one, delete the object {}",
                self.key(OWNER)
            ))),
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.write(OWNER, self.log_id.clone().into()).await
            }
            Err(error) => Err(error),
        }
    }

    async fn write(&self, name: &str, content: Bytes) -> Result<()> {
        let (Settings { bucket, credentials, .. }, key) = (&self.settings, self.key(name));
        let url = bucket.put_object(Some(credentials), &key).sign(VALIDITY);
        let stored = self.send(Method::PUT, url, content).await?;
        stored.map(drop).ok_or_else(|| self.fault("it did not store an object"))
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.settings.prefix)
    }

    /// `None` if the bucket has no such key. A missing bucket is an error, so that a wrong setting
    /// is not taken for lost data.
    async fn send(&self, method: Method, url: Url, body: Bytes) -> Result<Option<Bytes>> {
        let answer = self.http.send(method, &url, body).await.map_err(|why| self.fault(why))?;
        let hint = match answer.code() {
            _ if answer.status.is_success() => return Ok(Some(answer.body)),
            Some("NoSuchKey") => return Ok(None),
            Some("NoSuchBucket") => "create the bucket, or correct SANDKEEP_S3_URL",
            _ if answer.status.is_server_error() => "look at that server's log, and try again",
            _ => {
                "check SANDKEEP_S3_URL, _REGION, _KEY_ID and _SECRET and this node's clock, and \
                 that the key may list the bucket and get, put and delete its objects"
            }
        };
        let code = printable(answer.code().unwrap_or("no reason given"));
        Err(self.fault(format!("it answered {} ({code:.60})", answer.status)).hint(hint))
    }

    fn fault(&self, why: impl Display) -> Error {
        Error::unavailable(format!("cannot use the object store {}: {why}", self.settings)).hint(
            "check that the server is up; SSL_CERT_FILE names the authority of a private certificate",
        )
    }
}

#[async_trait]
impl BlobStore for S3Store {
    async fn put(&self, name: &str, content: Bytes) -> Result<()> {
        self.require_ownership().await?;
        self.write(name, content).await
    }

    async fn get(&self, name: &str) -> Result<Vec<u8>> {
        let (Settings { bucket, credentials, .. }, key) = (&self.settings, self.key(name));
        let url = bucket.get_object(Some(credentials), &key).sign(VALIDITY);
        let content = self.send(Method::GET, url, Bytes::new()).await?;
        content.map(Vec::from).ok_or_else(|| {
            Error::not_found(format!("the object store {} has no {name}", self.settings))
                .hint("every node needs the same SANDKEEP_S3_URL")
        })
    }

    async fn names(&self) -> Result<Vec<String>> {
        let Settings { bucket, credentials, prefix } = &self.settings;
        let (mut names, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut list = bucket.list_objects_v2(Some(credentials));
            list.with_prefix(prefix);
            list.with_max_keys(self.names_per_page);
            token.iter().for_each(|token| list.with_continuation_token(token.clone()));
            let page = self.send(Method::GET, list.sign(VALIDITY), Bytes::new()).await?;
            let page = page.unwrap_or_default();
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&page));
            let page = page.map_err(|cause| {
                self.fault(format!("its listing cannot be read: {}", printable(cause.to_string())))
                    .hint("SANDKEEP_S3_URL must name the server's S3 port")
            })?;
            let here = page.contents.iter().filter_map(|one| one.key.strip_prefix(prefix));
            names.extend(here.filter(|name| *name != OWNER).map(String::from));
            match page.next_continuation_token {
                None => return Ok(names),
                next if next == token => return Err(self.fault("its listing does not end")),
                next => token = next,
            }
        }
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.require_ownership().await?;
        let (Settings { bucket, credentials, .. }, key) = (&self.settings, self.key(name));
        let url = bucket.delete_object(Some(credentials), &key).sign(VALIDITY);
        self.send(Method::DELETE, url, Bytes::new()).await.map(drop)
    }
}
