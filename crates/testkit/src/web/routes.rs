//! What a [`super::WebServer`] answers.

use std::convert::Infallible;
use std::io::{Seek, Write};
use std::process::Command;
use std::sync::Arc;

use futures_util::{SinkExt, Stream, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::{Request, Response, Version};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::{Seen, State};

pub type Failure = Box<dyn std::error::Error + Send + Sync>;
type Body = UnsyncBoxBody<Bytes, Infallible>;

static ZEROS: [u8; 256 * 1024] = [0; _];

fn whole(content: impl Into<Bytes>) -> Body {
    Full::new(content.into()).boxed_unsync()
}

fn streamed(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
}

impl State {
    fn note(&self, seen: Seen) {
        self.seen.lock().expect("a sound lock").push(seen);
    }
}

pub async fn answer(
    state: Arc<State>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let uri = request.uri().clone();
    let is_h2 = request.version() == Version::HTTP_2;
    let headers = request.headers().iter();
    let seen = Seen {
        method: request.method().to_string(),
        target: uri
            .path_and_query()
            .filter(|_| is_h2)
            .map_or_else(|| uri.to_string(), ToString::to_string),
        is_h2,
        headers: headers
            .map(|(name, value)| {
                (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())
            })
            .collect(),
    };
    state.note(seen.clone());

    let response = Response::builder();
    if let Some(key) = seen.headers.get("sec-websocket-key") {
        tokio::spawn(echo_messages(state, request));
        let response =
            response.status(101).header("connection", "upgrade").header("upgrade", "websocket");
        return Ok(response
            .header("sec-websocket-accept", derive_accept_key(key.as_bytes()))
            .body(whole(""))?);
    }
    if seen.method == "CONNECT" {
        let mut server =
            tokio::net::TcpStream::connect(("127.0.0.1", uri.port_u16().unwrap_or(0))).await?;
        tokio::spawn(async move {
            let mut client = TokioIo::new(hyper::upgrade::on(request).await?);
            Ok::<_, Failure>(tokio::io::copy_bidirectional(&mut client, &mut server).await?)
        });
        return Ok(response.body(whole(""))?);
    }
    let path = uri.path().trim_start_matches('/');
    Ok(match path.split_once('/').unwrap_or((path, "")) {
        ("echo", _) => {
            let text: String =
                seen.headers.iter().map(|(name, value)| format!("{name}: {value}\n")).collect();
            let echoed = seen.headers.iter().map(|(name, value)| (format!("x-echo-{name}"), value));
            echoed
                .fold(response, |response, (name, value)| response.header(name, value))
                .body(whole(text))
        }
        ("bytes", length) => {
            let length: usize = length.parse()?;
            let sizes =
                (0..length).step_by(ZEROS.len()).map(move |at| ZEROS.len().min(length - at));
            let chunks = stream::iter(sizes.map(|size| Bytes::from_static(&ZEROS[..size])));
            response.header("content-length", length).body(streamed(chunks))
        }
        ("count", _) => {
            let (mut body, mut length) = (request.into_body(), 0);
            while let Some(frame) = body.frame().await {
                length += frame?.data_ref().map_or(0, Bytes::len);
            }
            response.body(whole(length.to_string()))
        }
        ("events", _) => {
            let later = stream::unfold(state.events.subscribe(), async |mut events| {
                Some((events.recv().await.ok()?, events))
            });
            let events = stream::iter(["open".to_owned()]).chain(later);
            let events = events.map(|data| format!("data: {data}\n\n").into());
            response.header("content-type", "text/event-stream").body(streamed(events))
        }
        ("redirect", _) => {
            response.status(302).header("location", uri.query().unwrap_or("/")).body(whole(""))
        }
        ("git", path) => {
            let body = request.into_body().collect().await?.to_bytes();
            return git(&state, &seen, path, uri.query().unwrap_or_default(), &body);
        }
        ("files", path) => {
            let path =
                state.files.join(path.replace("%2F", "/").replace("%2f", "/").replace("..", ""));
            let index =
                || Ok::<_, std::io::Error>((std::fs::read(path.join("index.html"))?, "text/html"));
            let file = std::fs::read(&path).map(|content| (content, "application/octet-stream"));
            match file.or_else(|_| index()) {
                Ok((content, kind)) => response.header("content-type", kind).body(whole(content)),
                Err(_) => response.status(404).body(whole("")),
            }
        }
        _ => response.body(whole("ok")),
    }?)
}

async fn echo_messages(state: Arc<State>, request: Request<Incoming>) -> Result<(), Failure> {
    let stream = TokioIo::new(hyper::upgrade::on(request).await?);
    let mut socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
    while let Some(message) = socket.next().await.transpose()? {
        if message.is_text() || message.is_binary() {
            state.note(Seen {
                method: "MESSAGE".into(),
                target: message.to_string(),
                ..Seen::default()
            });
            socket.send(message).await?;
        }
    }
    Ok(())
}

/// Git's own CGI program, with both bodies held whole.
fn git(
    state: &State,
    seen: &Seen,
    path: &str,
    query: &str,
    body: &[u8],
) -> Result<Response<Body>, Failure> {
    let mut input = tempfile::tempfile()?;
    input.write_all(body).and_then(|()| input.rewind())?;
    let header = |name: &str| seen.headers.get(name).map_or("", String::as_str);
    let mut backend = Command::new("git");
    backend.arg("http-backend").stdin(input).env("GIT_PROJECT_ROOT", &state.files).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "tester"),
        ("REQUEST_METHOD", &seen.method),
        ("PATH_INFO", &format!("/{path}")),
        ("QUERY_STRING", query),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
    ]);
    let output = backend.output()?.stdout;
    let end = output.windows(4).position(|four| four == b"\r\n\r\n").ok_or("git gave no header")?;
    let mut response = Response::builder();
    for (name, value) in
        str::from_utf8(&output[..end])?.lines().filter_map(|line| line.split_once(": "))
    {
        response = if name == "Status" {
            response.status(&value[..3])
        } else {
            response.header(name, value)
        };
    }
    Ok(response.body(whole(output[end + 4..].to_vec()))?)
}
