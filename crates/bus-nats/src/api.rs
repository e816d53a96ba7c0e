//! One exchange with JetStream, and the parts of its answers that the bus reads.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::{HeaderMap, Request, RequestErrorKind};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandkeep_bus::{Bytes, Record, Seq, Subject};
use sandkeep_types::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::connection::Connection;

const ATTEMPT: Duration = Duration::from_secs(3);
/// Long enough for a cluster to elect a leader, and far within the stream's duplicate window.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
pub(crate) const SHORTEST_DUPLICATE_WINDOW: Duration = Duration::from_secs(30);

pub(crate) const MESSAGE_ID: &str = "Nats-Msg-Id";
/// The key in the stream's metadata.
pub(crate) const LOG_ID: &str = "sandkeep.log_id";

/// JetStream's `err_code`s.
pub(crate) mod code {
    /// Also while a cluster starts, and its leader has not heard from the other servers yet.
    pub const NO_PEERS: u32 = 10005;
    pub const TEMPORARILY_UNAVAILABLE: u32 = 10008;
    pub const NO_MESSAGE: u32 = 10037;
    pub const NOT_ENABLED_FOR_ACCOUNT: u32 = 10039;
    pub const STREAM_NAME_IN_USE: u32 = 10058;
    pub const NO_STREAM: u32 = 10059;
    pub const WRONG_LAST_SEQUENCE: u32 = 10071;
    pub const NOT_ENABLED: u32 = 10076;
    pub const STREAM_OFFLINE: u32 = 10118;
    pub const DUPLICATE_IN_FLIGHT: u32 = 10158;
    /// In a cluster: another append to the subject is still being agreed on.
    pub const EXPECTATION_IN_FLIGHT: u32 = 10164;
    pub const TOO_MANY_REQUESTS: u32 = 10167;
}

#[derive(Debug, Deserialize)]
pub(crate) struct Refusal {
    #[serde(default)]
    pub err_code: u32,
    #[serde(default)]
    pub description: String,
}

/// What JetStream said. Not hearing from it at all is an [`Error`].
pub(crate) type Verdict<T> = std::result::Result<T, Refusal>;

#[derive(Deserialize)]
pub(crate) struct StreamInfo {
    pub config: StreamConfig,
    pub state: StreamState,
    created: String,
}

#[derive(Deserialize)]
pub(crate) struct StreamConfig {
    #[serde(default)]
    pub subjects: Vec<String>,
    pub storage: String,
    pub retention: String,
    pub max_age: i64,
    pub max_msgs: i64,
    pub max_bytes: i64,
    pub max_msgs_per_subject: i64,
    pub discard: String,
    pub num_replicas: u8,
    /// In nanoseconds.
    #[serde(default)]
    pub duplicate_window: u64,
    #[serde(default)]
    pub persist_mode: String,
    #[serde(default)]
    metadata: HashMap<String, String>,
}

#[derive(Deserialize)]
pub(crate) struct StreamState {
    pub last_seq: Seq,
}

#[derive(Deserialize)]
pub(crate) struct Ack {
    pub seq: Seq,
}

#[derive(Deserialize)]
pub(crate) struct Found {
    pub message: Stored,
}

#[derive(Deserialize)]
pub(crate) struct Stored {
    pub seq: Seq,
    subject: String,
    #[serde(default)]
    data: String,
    #[serde(default)]
    hdrs: String,
}

impl StreamInfo {
    /// A stream that an operator made has no id in its metadata.
    pub fn log_id(&self) -> String {
        self.config.metadata.get(LOG_ID).unwrap_or(&self.created).clone()
    }
}

impl Stored {
    pub fn into_record(self) -> Result<Record> {
        let payload = BASE64_STANDARD.decode(&self.data).map_err(|cause| {
            Error::damaged(format!("NATS sent event {} in bad base64: {cause}", self.seq))
        })?;
        Ok(Record { seq: self.seq, subject: Subject::new(self.subject)?, payload: payload.into() })
    }

    pub fn has_id(&self, id: &str) -> bool {
        let headers = BASE64_STANDARD.decode(&self.hdrs).unwrap_or_default();
        let headers = String::from_utf8_lossy(&headers);
        let mut fields = headers.lines().filter_map(|line| line.split_once(':'));
        fields.any(|(name, value)| name == MESSAGE_ID && value.trim() == id)
    }
}

/// Calls `$JS.API.<endpoint>`.
pub(crate) async fn call<T: DeserializeOwned>(
    connection: &Connection,
    endpoint: &str,
    body: &serde_json::Value,
) -> Result<Verdict<T>> {
    let subject = format!("$JS.API.{endpoint}");
    Ok(exchange(connection, &subject, None, body.to_string().into()).await?.0)
}

/// Sends a message that is safe to repeat until JetStream answers. Also tells whether it was
/// repeated.
pub(crate) async fn exchange<T: DeserializeOwned>(
    connection: &Connection,
    subject: &str,
    headers: Option<HeaderMap>,
    payload: Bytes,
) -> Result<(Verdict<T>, bool)> {
    let deadline = Instant::now() + PATIENCE;
    let mut repeated = false;
    loop {
        let client = connection.ready().await?;
        let mut request = Request::new().payload(payload.clone()).timeout(Some(ATTEMPT));
        request.headers.clone_from(&headers);
        let trouble = match client.send_request(subject.to_owned(), request).await {
            Ok(answer) => match parse(connection, &answer.payload)? {
                Err(refusal) if refusal.passes() => refusal.description,
                verdict => return Ok((verdict, repeated)),
            },
            Err(cause) if cause.kind() == RequestErrorKind::NoResponders => {
                if !client.server_info().jetstream {
                    return Err(no_jetstream(connection));
                }
                format!("JetStream does not answer on {subject}")
            }
            Err(cause) => cause.to_string(),
        };
        if Instant::now() > deadline {
            return Err(connection.unreachable(trouble));
        }
        repeated = true;
        sleep(Duration::from_millis(50)).await;
    }
}

fn parse<T: DeserializeOwned>(connection: &Connection, answer: &[u8]) -> Result<Verdict<T>> {
    #[derive(Deserialize)]
    struct Failure {
        error: Option<Refusal>,
        seq: Option<u64>,
    }

    let verdict = serde_json::from_slice(answer).and_then(|Failure { error, seq }| match error {
        Some(refusal) => Ok(Err(refusal)),
        // Before 2.11, that is how a cluster reports a duplicate whose first is still in flight.
        None if seq == Some(0) => Ok(Err(Refusal {
            err_code: code::DUPLICATE_IN_FLIGHT,
            description: "no leader confirmed".into(),
        })),
        None => serde_json::from_slice(answer).map(Ok),
    });
    verdict.map_err(|cause| {
        Error::failed(format!("cannot read JetStream's answer from {}: {cause}", connection.server))
            .hint("check that no service answers on the log's subjects")
    })
}

impl Refusal {
    fn passes(&self) -> bool {
        matches!(
            self.err_code,
            code::NO_PEERS
                | code::TEMPORARILY_UNAVAILABLE
                | code::STREAM_OFFLINE
                | code::DUPLICATE_IN_FLIGHT
                | code::EXPECTATION_IN_FLIGHT
                | code::TOO_MANY_REQUESTS
        )
    }

    /// `action` completes the sentence "cannot …".
    pub fn into_error(self, connection: &Connection, action: &str) -> Error {
        let message = format!("cannot {action} at {}: {}", connection.server, self.description);
        match self.err_code {
            code::NOT_ENABLED | code::NOT_ENABLED_FOR_ACCOUNT => no_jetstream(connection),
            code::NO_STREAM => Error::damaged(message)
                .hint("restore the stream, or restart Sandkeep's services to make an empty one"),
            _ => Error::failed(message).hint("look at that server's log, limits and free space"),
        }
    }
}

fn no_jetstream(connection: &Connection) -> Error {
    Error::refused(format!("the NATS server at {} offers no JetStream", connection.server))
        .hint("enable it for the server and for this account, as deploy/nats-server.conf does")
}
