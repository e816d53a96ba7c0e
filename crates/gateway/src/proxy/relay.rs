//! One request to a server inside a sandbox, and its answer, in bounded memory.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use sandkeep_operations::{Session, hosted};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::users::{ENVD_PORT, HAS_PROCESSES_HEADER};
use sandkeep_types::{Error, ErrorKind, Result};
use serde_json::json;
use tokio::net::UnixStream;

use crate::failure::{Failure, Outcome};
use crate::user::{User, header};

/// An envd that is ending takes its closing checkpoint before another can start.
const WAKING: Duration = Duration::from_secs(60);
/// Between two parts of an upload.
const SILENCE: Duration = Duration::from_secs(60);
const BUFFER: usize = 64 << 10;
const CONNECT_STREAM: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
const CREDENTIALS: [&str; 3] = ["x-api-key", "x-access-token", "e2b-traffic-access-token"];
/// All that a sandbox may set in an answer at the gateway's own origin.
const HARMLESS: [&str; 4] =
    ["content-type", "content-length", "content-encoding", "connect-content-encoding"];

async fn reach(user: &User, sandbox: &Sandbox, port: u16) -> Outcome<UnixStream> {
    let (began, mut sandbox, mut woken) = (Instant::now(), sandbox.clone(), None);
    loop {
        if let Some(connection) = hosted::connect(&user.client, &sandbox, port).await? {
            return Ok(connection);
        } else if port != ENVD_PORT || began.elapsed() > WAKING {
            return Err(Failure::new(
                StatusCode::BAD_GATEWAY,
                format!(
                    "the sandbox is running, but its port is not open: nothing listens on {port}"
                ),
            ));
        }
        // It did not wake, so it may have ended or moved.
        if let Some(outcome) = woken.take() {
            let id = sandbox.id.to_string();
            match user.sandbox(&id).await {
                Ok((now, _)) if !now.settings.can_run() => return Err(super::gone(&id)),
                Ok((now, _)) if now.moves > sandbox.moves => sandbox = now,
                Ok(_) => outcome?,
                Err(error) if error.kind == ErrorKind::NotFound => return Err(super::gone(&id)),
                Err(error) => return Err(error.into()),
            }
            tokio::time::sleep(began.elapsed() / 16).await;
        }
        let asleep = sandbox.clone();
        let wake = async move |session: Session<'_>| hosted::wake(session.client, &asleep).await;
        woken = Some(user.perform(user.client.clone(), wake).await);
    }
}

async fn send(
    connection: UnixStream,
    request: Request,
) -> hyper::Result<hyper::Response<Incoming>> {
    let (mut sender, driver) =
        http1::Builder::new().max_buf_size(BUFFER).handshake(TokioIo::new(connection)).await?;
    tokio::spawn(driver.with_upgrades());
    sender.send_request(request).await
}

fn with_deadline(body: Body) -> Body {
    Body::from_stream(stream::unfold(body.into_data_stream(), async |mut parts| {
        let next = tokio::time::timeout(SILENCE, parts.next()).await;
        Some((next.unwrap_or_else(|late| Some(Err(axum::Error::new(late))))?, parts))
    }))
}

pub async fn exchange(
    user: User,
    sandbox: Sandbox,
    port: u16,
    has_own_origin: bool,
    mut request: Request,
) -> Outcome<Response> {
    let connection = reach(&user, &sandbox, port).await?;
    CREDENTIALS.into_iter().for_each(|name| drop(request.headers_mut().remove(name)));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let visitor = hyper::upgrade::on(&mut request);
    // Input for a command may pause for as long as it likes.
    if request.body().size_hint().exact() != Some(0)
        && !request.uri().path().ends_with("/StreamInput")
    {
        request = request.map(with_deadline);
    }
    let sent = send(connection, request).await;
    let mut response = sent.map_err(|cause| {
        Failure::new(StatusCode::BAD_GATEWAY, format!("the sandbox gave no answer: {cause}"))
    })?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS && has_own_origin {
        let server = hyper::upgrade::on(&mut response);
        let join = async move {
            let (visitor, server) = tokio::try_join!(visitor, server).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(visitor), &mut TokioIo::new(server))
                .await
                .ok()
        };
        tokio::spawn(async move {
            tokio::select! { _ = join => {}, () = user.dismissal() => {} }
        });
    } else if !has_own_origin {
        disarm(response.headers_mut());
    }
    if header(response.headers(), "content-type") == Some(CONNECT_STREAM) {
        return Ok(response.map(|body| {
            Body::from_stream(
                Body::new(body)
                    .into_data_stream()
                    .map(|part| part.or_else(|_| Ok::<_, Infallible>(cut_short()))),
            )
        }));
    }
    Ok(response.map(Body::new))
}

/// The last message of a stream whose server has gone. Without it an SDK would report a broken connection.
fn cut_short() -> Bytes {
    let message = "the sandbox was killed or reached its end of life, was paused, or passed its limit of memory, processes or disk";
    let json = json!({ "error": { "code": "unavailable", "message": message } }).to_string();
    [&[END_OF_STREAM], &(json.len() as u32).to_be_bytes()[..], json.as_bytes()].concat().into()
}

/// A browser must not take what a sandbox sends for a page of the gateway's.
fn disarm(headers: &mut HeaderMap) {
    let all = std::mem::take(headers);
    for name in HARMLESS {
        all.get(name).map(|value| headers.insert(name, value.clone()));
    }
    for (name, value) in [
        ("content-security-policy", "sandbox; default-src 'none'"),
        ("x-content-type-options", "nosniff"),
        ("content-disposition", "attachment"),
    ] {
        headers.insert(name, HeaderValue::from_static(value));
    }
}

/// It wakes no sandbox.
pub async fn has_processes(user: &User, sandbox: &Sandbox) -> Result<bool> {
    let Some(connection) = hosted::connect(&user.client, sandbox, ENVD_PORT).await? else {
        return Ok(false);
    };
    let mut request = Request::default();
    *request.uri_mut() = Uri::from_static("/health");
    let response = send(connection, request)
        .await
        .map_err(|cause| Error::unavailable(format!("the sandbox gave no answer: {cause}")))?;
    Ok(header(response.headers(), HAS_PROCESSES_HEADER) != Some("false"))
}
