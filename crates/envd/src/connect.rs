//! Connect RPC with the JSON codec: errors, and streams of messages.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::StreamReader;

const MAX_MESSAGE: usize = 2 << 20;
const END_OF_STREAM: u8 = 2;
/// Proxies close a connection that is silent for long.
const KEEPALIVE: Duration = Duration::from_secs(20);

pub type Outcome<T> = Result<T, Fault>;

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    code: Code,
    message: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    InvalidArgument,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    FailedPrecondition,
    ResourceExhausted,
    #[serde(rename = "resource_exhausted")]
    DiskFull,
    DeadlineExceeded,
    Unimplemented,
    Internal,
}

/// A message with no fields.
#[derive(Clone, Serialize, serde::Deserialize)]
pub struct Empty {}

impl Fault {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string() }
    }

    /// `action` completes the sentence "cannot … PATH".
    pub fn io(action: &str, path: &Path, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let code = match cause.kind() {
            ErrorKind::NotFound => Code::NotFound,
            ErrorKind::AlreadyExists => Code::AlreadyExists,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Code::PermissionDenied,
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Code::DiskFull
            }
            _ => Code::InvalidArgument,
        };
        Self::new(code, format!("cannot {action} {}: {cause}", path.display()))
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let status = match self.code {
            Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists => StatusCode::CONFLICT,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self)).into_response()
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Outcome<T> + Send + 'static,
) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Fault::new(Code::Internal, cause))?
}

/// How long the caller waits for the whole call.
pub fn patience(headers: &HeaderMap) -> Option<Duration> {
    let millis = headers.get("connect-timeout-ms")?.to_str().ok()?.parse().ok();
    millis.filter(|millis| *millis > 0).map(Duration::from_millis)
}

/// Each is a byte of flags, a length of four bytes, and JSON.
pub fn messages<T: DeserializeOwned>(body: Body) -> impl Stream<Item = Outcome<T>> + Unpin {
    let bad = |cause: &dyn ToString| {
        Fault::new(Code::InvalidArgument, format!("cannot read the request: {}", cause.to_string()))
    };
    let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let frames = LengthDelimitedCodec::builder()
        .length_field_offset(1)
        .max_frame_length(MAX_MESSAGE)
        .new_read(bytes);
    frames.map(move |frame| {
        serde_json::from_slice(&frame.map_err(|cause| bad(&cause))?).map_err(|cause| bad(&cause))
    })
}

pub async fn only_message<T: DeserializeOwned>(body: Body) -> Outcome<T> {
    messages(body)
        .next()
        .await
        .unwrap_or_else(|| Err(Fault::new(Code::InvalidArgument, "the request is empty")))
}

fn frame(flags: u8, message: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(message).unwrap_or_default();
    [&[flags], &(json.len() as u32).to_be_bytes()[..], &json].concat().into()
}

/// The stream ends with the first error, or when every sender has gone.
pub fn respond<T: Serialize + Clone + Send + 'static>(
    messages: mpsc::Receiver<Outcome<T>>,
    keepalive: T,
) -> Response {
    #[derive(Serialize)]
    struct End {
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<Fault>,
    }
    let frames = stream::unfold(Some((messages, keepalive)), async |state| {
        let (mut messages, keepalive) = state?;
        let next = tokio::time::timeout(KEEPALIVE, messages.recv()).await;
        Some(match next.unwrap_or(Some(Ok(keepalive.clone()))) {
            Some(Ok(message)) => (frame(0, &message), Some((messages, keepalive))),
            last => (frame(END_OF_STREAM, &End { error: last.and_then(Result::err) }), None),
        })
    });
    (
        [("content-type", "application/connect+json")],
        Body::from_stream(frames.map(Ok::<_, Infallible>)),
    )
        .into_response()
}
