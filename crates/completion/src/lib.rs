//! Sandkeep's own requests to a provider: a streamed completion, or one whole answer.
//!
//! It must not know any provider's protocol, which is `sandkeep-agents`' job, nor print anything.

mod events;

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioExecutor;
use sandkeep_agents::{Completion, Heard, Vendor};
use sandkeep_types::{Error, IoContext, Result, printable};
use tokio::time::timeout;

use crate::events::Events;

const CONNECTING: Duration = Duration::from_secs(20);
/// A model that reasons first can be silent for minutes.
const SILENCE: Duration = Duration::from_secs(600);
const MAX_ANSWER: usize = 64 << 20;
const MAX_REFUSAL: usize = 64 << 10;

/// Gives `hear` each part of the answer as it comes, up to its end or its failure.
pub async fn stream(
    agent: Vendor,
    completion: Completion,
    mut hear: impl FnMut(Heard) -> Result<()>,
) -> Result<()> {
    let silent = |_| Error::unavailable(format!("the provider was silent for {SILENCE:?}"));
    let mut request = Request::post(&completion.url).header("content-type", "application/json");
    for (name, value) in completion.headers {
        request = request.header(name, value);
    }
    let request = request.body(Full::from(completion.body.to_string())).map_err(|cause| {
        Error::failed(format!("cannot make the request: {cause}"))
            .hint("check the key and the base URL")
    })?;
    let response = timeout(SILENCE, send(request)).await.map_err(silent)??;
    let (status, mut body) = (response.status(), response.into_body());
    if !status.is_success() {
        let body = timeout(CONNECTING, Limited::new(body, MAX_REFUSAL).collect()).await;
        let body = body.ok().and_then(Result::ok).unwrap_or_default().to_bytes();
        return hear(Heard::Failure(match agent.hear_api(&body).pop() {
            Some(Heard::Failure(why)) => format!("{status}: {why}"),
            _ => status.to_string(),
        }));
    }
    let mut events = Events::default();
    while let Some(frame) = timeout(SILENCE, body.frame()).await.map_err(silent)? {
        let frame = frame.map_err(|cause| failure("the answer broke off", &cause))?;
        let data = events.feed(&frame.into_data().unwrap_or_default())?;
        for heard in data.iter().flat_map(|data| agent.hear_api(data)) {
            let is_last = matches!(heard, Heard::End | Heard::Failure(_));
            hear(heard)?;
            if is_last {
                return Ok(());
            }
        }
    }
    Err(Error::unavailable("the stream ended before the answer did"))
}

/// For a short answer, such as a token endpoint's.
pub async fn post(url: &str, content_type: &str, body: String) -> Result<(StatusCode, Bytes)> {
    ask(Request::post(url).header("content-type", content_type), url, body).await
}

pub async fn get(url: &str) -> Result<(StatusCode, Bytes)> {
    ask(Request::get(url), url, String::new()).await
}

async fn ask(
    request: hyper::http::request::Builder,
    url: &str,
    body: String,
) -> Result<(StatusCode, Bytes)> {
    let request = request.header("user-agent", "sandkeep");
    let request = request
        .body(Full::from(body))
        .map_err(|cause| failure("cannot make the request", &cause))?;
    let exchange = async {
        let (head, body) = send(request).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await;
        Ok((
            head.status,
            body.map_err(|cause| failure("the answer broke off", &*cause))?.to_bytes(),
        ))
    };
    let late = |_| Error::unavailable(format!("{} gave no answer", printable(url)));
    timeout(3 * CONNECTING, exchange).await.map_err(late)?
}

/// HTTPS goes through the caller's `HTTPS_PROXY`. Plain HTTP is for a server nearby, and does not.
async fn send(request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
    let uri = request.uri().clone();
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(Some(CONNECTING));
    let client = Client::builder(TokioExecutor::new());
    let response = if uri.scheme_str() == Some("http") {
        client.build(tcp).request(request)
    } else {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds with only cc"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = HttpsConnectorBuilder::new().with_provider_and_native_roots(provider);
        let tls = tls.cannot(|| "load the root certificates")?.https_only().enable_http1();
        match Matcher::from_env().intercept(&uri) {
            None => client.build(tls.wrap_connector(tcp)).request(request),
            Some(proxy) => {
                let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
                let tunnel =
                    proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                client.build(tls.wrap_connector(tunnel)).request(request)
            }
        }
    };
    let host = uri.host().unwrap_or_default();
    response.await.map_err(|cause| failure(&format!("cannot reach {host}"), &cause))
}

/// The innermost cause is the one that says something.
fn failure(what: &str, cause: &(dyn std::error::Error + 'static)) -> Error {
    let root = std::iter::successors(Some(cause), |cause| cause.source()).last().unwrap_or(cause);
    Error::unavailable(format!("{what}: {}", printable(root.to_string())))
}
