//! Sending a signed request, and trying it again.

use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, StatusCode};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use sandkeep_bus::Bytes;
use sandkeep_types::{Error, IoContext, Result, printable};
use tokio::time::{sleep, timeout};
use url::Url;

const CONNECTING: Duration = Duration::from_secs(5);
/// For a request with all its attempts.
const PATIENCE: Duration = Duration::from_secs(120);
/// Before the second attempt and the third. S3 expects its clients to try again after a 5xx.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(1)];
/// Several times the largest blob.
const MAX_ANSWER: usize = 64 << 20;

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Http(Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

pub struct Answer {
    pub status: StatusCode,
    pub body: Bytes,
}

impl Answer {
    /// The `Code` of an error document, such as `NoSuchKey`.
    pub fn code(&self) -> Option<&str> {
        let (_, rest) = str::from_utf8(&self.body).ok()?.split_once("<Code>")?;
        rest.split_once('<').map(|(code, _)| code).filter(|_| !self.status.is_success())
    }
}

impl Http {
    /// Only a server at `https://` needs the machine to have root certificates.
    pub fn new(server: &Url) -> Result<Self> {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds with only cc"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = if server.scheme() == "https" {
            let tls = HttpsConnectorBuilder::new().with_provider_and_native_roots(provider);
            tls.cannot(|| "load the root certificates").map_err(|error| {
                error.hint("install ca-certificates, or name a PEM file in SSL_CERT_FILE")
            })?
        } else {
            let config = ClientConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()
                .map_err(|cause| Error::failed(format!("cannot set up TLS: {cause}")))?;
            let config = config.with_root_certificates(RootCertStore::empty());
            HttpsConnectorBuilder::new().with_tls_config(config.with_no_client_auth())
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECTING));
        let connector = tls.https_or_http().enable_http1().wrap_connector(tcp);
        Ok(Self(Client::builder(TokioExecutor::new()).build(connector)))
    }

    /// For a request that does no harm if it arrives twice. The error is the reason why no answer
    /// came, and never has `url`, whose query is a signature.
    pub async fn send(&self, method: Method, url: &Url, body: Bytes) -> Result<Answer, String> {
        let attempts = async {
            for pause in PAUSES {
                match self.attempt(&method, url, &body).await {
                    Ok(answer) if !is_passing(answer.status) => return Ok(answer),
                    _ => sleep(pause).await,
                }
            }
            self.attempt(&method, url, &body).await
        };
        let answer = timeout(PATIENCE, attempts).await;
        answer.map_err(|_| format!("it gave no answer in {PATIENCE:?}"))?.map_err(|failure| {
            let outer: &dyn std::error::Error = &*failure;
            let causes = std::iter::successors(Some(outer), |cause| cause.source());
            printable(causes.last().unwrap_or(outer).to_string())
        })
    }

    async fn attempt(&self, method: &Method, url: &Url, body: &Bytes) -> Result<Answer, Failure> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        // S3 wants the length of an empty object too, which hyper would leave out.
        if method == Method::PUT {
            request = request.header(hyper::header::CONTENT_LENGTH, body.len());
        }
        let (head, body) = self.0.request(request.body(body.clone().into())?).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await?.to_bytes();
        Ok(Answer { status: head.status, body })
    }
}

fn is_passing(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}
