//! Why something did not get through, as an HTTP response that says what to do.

use std::error::Error;
use std::fmt::Display;

use http_body_util::{Either, Full};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use sandkeep_policy::Denial;
use sandkeep_types::{ErrorKind, printable};

use crate::body::Reply;

#[derive(Debug)]
pub enum Refusal {
    Denied(Denial),
    /// The queue of decisions is full.
    Unrecorded,
    Malformed(String),
    /// Its credential could not be renewed.
    NoCredential(sandkeep_types::Error),
    /// It was allowed, and the server could not be reached or understood.
    Failed(String),
}

impl Refusal {
    pub fn malformed(cause: impl Display) -> Self {
        Self::Malformed(cause.to_string())
    }

    /// `action` completes the sentence "cannot …".
    pub fn failed(action: impl Display, cause: &(dyn Error + 'static)) -> Self {
        // hyper's outer errors say only which step it was at.
        let innermost = std::iter::successors(Some(cause), |cause| (*cause).source()).last();
        Self::Failed(format!("cannot {action}: {}", innermost.unwrap_or(cause)))
    }

    pub fn into_response(self) -> Response<Reply> {
        let (status, reason, hint) = match self {
            Self::Denied(Denial { reason, hint, .. }) => {
                (StatusCode::FORBIDDEN, reason, Some(hint))
            }
            Self::Unrecorded => (
                StatusCode::SERVICE_UNAVAILABLE,
                "traffic cannot be recorded just now, so none is let out".to_owned(),
                Some("try again; `sandkeep daemon status` says whether the log is up".to_owned()),
            ),
            // Clients try a 502 again, and show the text of a 403.
            Self::NoCredential(error) if error.kind == ErrorKind::Unavailable => {
                (StatusCode::BAD_GATEWAY, error.message, error.hint)
            }
            Self::NoCredential(error) => (StatusCode::FORBIDDEN, error.message, error.hint),
            Self::Malformed(reason) => (StatusCode::BAD_REQUEST, reason, None),
            Self::Failed(reason) => (StatusCode::BAD_GATEWAY, reason, None),
        };
        let hint = hint.map(|hint| format!("hint: {hint}\n")).unwrap_or_default();
        let text = format!("sandkeep: {}\n{hint}", printable(&reason));
        // Of a refused CONNECT, most clients show the status line and nothing else.
        let line: String = text.trim_end().replace("\nhint:", ";").chars().take(600).collect();
        let line = line.replace(|c: char| !c.is_ascii() || c.is_control(), "?");
        let phrase = format!("{} ({line})", status.canonical_reason().unwrap_or_default());

        let mut response = Response::new(Either::Right(Full::from(text)));
        *response.status_mut() = status;
        let plain = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, plain);
        if let Ok(phrase) = ReasonPhrase::try_from(phrase) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}
