//! An error as a client gets it, and reading a request so that each mistake in it becomes one.

use std::time::Duration;

use axum::Json;
use axum::body::to_bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use sandkeep_types::{Error, ErrorKind, printable};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_BODY: usize = 512 << 10;
const SENDING: Duration = Duration::from_secs(10);

pub type Outcome<T> = Result<T, Failure>;

#[derive(Debug, Serialize, JsonSchema)]
pub struct Failure {
    /// The HTTP status.
    pub code: u16,
    /// What is wrong, and how to fix it.
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { code: status.as_u16(), message: message.to_string() }
    }

    pub fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{:.400}", printable(message.to_string())))
    }
}

impl From<Error> for Failure {
    fn from(Error { kind, message, hint }: Error) -> Self {
        let status = match kind {
            ErrorKind::Usage => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Refused => StatusCode::FORBIDDEN,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Damaged | ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(
            status,
            hint.into_iter().fold(message, |message, hint| format!("{message}; {hint}")),
        )
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.code).unwrap_or_default(), Json(self)).into_response()
    }
}

/// A request's JSON object. No body stands for `{}`.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Outcome<Self> {
        let read = tokio::time::timeout(SENDING, to_bytes(request.into_body(), MAX_BODY)).await;
        let read = read.map_err(|_| {
            Failure::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("the body did not come within {SENDING:?}"),
            )
        })?;
        let bytes = read.map_err(|_| {
            Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is cut short, or larger than {} KiB", MAX_BODY >> 10),
            )
        })?;
        let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            [] => b"{}",
            text @ [b'{', ..] => text,
            _ => return Err(Failure::bad("the body must be a JSON object")),
        };
        Json::from_bytes(text)
            .map(|Json(value)| Self(value))
            .map_err(|cause| Failure::bad(cause.body_text()))
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Self> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|cause| Failure::bad(cause.body_text()))
    }
}

/// The one variable part of a route's path.
pub struct Id(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Outcome<Self> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|cause| Failure::bad(cause.body_text()))
    }
}
