//! One exchange with JetStream, in async-nats's types.
//!
//! The typed calls of async-nats 0.53 are not used. Each makes one attempt and has an error type of
//! its own, while every call here must outlast an election by the same rule. Its publish also takes
//! an acknowledgement with sequence 0 for success, and its delete cannot ask for `no_erase`.

use std::time::Duration;

use async_nats::jetstream::publish::PublishAck;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::{Error as Refusal, ErrorCode, stream};
use async_nats::{HeaderMap, Request, RequestErrorKind};
use sandkeep_bus::Bytes;
use sandkeep_types::{Error, Result};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, sleep};

use crate::connection::Connection;

const ATTEMPT: Duration = Duration::from_secs(3);
/// Long enough for a cluster to elect a leader, and far within the stream's duplicate window.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// A new cluster's leader can place a stream only once it has had a periodic report from each server.
const PATIENCE_FOR_PEERS: Duration = Duration::from_secs(45);
pub(crate) const SHORTEST_DUPLICATE_WINDOW: Duration = Duration::from_secs(30);

/// The key in the stream's metadata.
pub(crate) const LOG_ID: &str = "sandkeep.log_id";

/// Refusals after which the same message is sent again.
const PASSING: [ErrorCode; 6] = [
    // Also while a cluster starts, and its leader has not heard from the other servers yet.
    ErrorCode::CLUSTER_NO_PEERS,
    ErrorCode::CLUSTER_NOT_AVAILABLE,
    ErrorCode::STREAM_OFFLINE,
    // In a cluster: this append, or another to its subject, is still being agreed on.
    ErrorCode::STREAM_DUPLICATE_MESSAGE_CONFLICT,
    ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT,
    ErrorCode::STREAM_TOO_MANY_REQUESTS,
];

/// What JetStream said. Not hearing from it at all is an [`Error`].
pub(crate) type Verdict<T> = std::result::Result<T, Refusal>;

#[derive(Deserialize)]
pub(crate) struct StreamInfo {
    pub config: stream::Config,
    pub state: stream::State,
    /// In the server's own spelling, since it can be the log's id.
    created: String,
}

impl StreamInfo {
    /// A stream that an operator made has no id in its metadata.
    pub fn log_id(&self) -> String {
        self.config.metadata.get(LOG_ID).unwrap_or(&self.created).clone()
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
    let (began, mut patience) = (Instant::now(), PATIENCE);
    let mut repeated = false;
    loop {
        let client = connection.ready().await?;
        let mut request = Request::new().payload(payload.clone()).timeout(Some(ATTEMPT));
        request.headers.clone_from(&headers);
        let trouble = match client.send_request(subject.to_owned(), request).await {
            Ok(answer) => match parse(connection, &answer.payload)? {
                Err(refusal) if PASSING.contains(&refusal.error_code()) => {
                    if refusal.error_code() == ErrorCode::CLUSTER_NO_PEERS {
                        patience = PATIENCE_FOR_PEERS;
                    }
                    refusal.to_string()
                }
                Ok(_) if is_unconfirmed(&answer.payload) => "no leader confirmed".to_owned(),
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
        if began.elapsed() > patience {
            return Err(connection.unreachable(trouble));
        }
        repeated = true;
        sleep(Duration::from_millis(50)).await;
    }
}

fn parse<T: DeserializeOwned>(connection: &Connection, answer: &[u8]) -> Result<Verdict<T>> {
    let verdict = serde_json::from_slice(answer).and_then(|response| match response {
        Response::Err { error } => Ok(Err(error)),
        // Read apart, since `Response` would not say what is wrong with an answer.
        Response::Ok(IgnoredAny) => serde_json::from_slice(answer).map(Ok),
    });
    verdict.map_err(|cause| {
        Error::failed(format!("cannot read JetStream's answer from {}: {cause}", connection.server))
            .hint("check that no service answers on the log's subjects")
    })
}

/// Before 2.11, that is how a cluster reports a duplicate whose first is still in flight.
fn is_unconfirmed(answer: &[u8]) -> bool {
    serde_json::from_slice(answer).is_ok_and(|ack: PublishAck| ack.sequence == 0)
}

/// `action` completes the sentence "cannot …".
pub(crate) fn refused(connection: &Connection, action: &str, refusal: Refusal) -> Error {
    let message = format!("cannot {action} at {}: {refusal}", connection.server);
    match refusal.error_code() {
        ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
            no_jetstream(connection)
        }
        ErrorCode::STREAM_NOT_FOUND => Error::damaged(message)
            .hint("restore the stream, or restart Sandkeep's services to make an empty one"),
        _ => Error::failed(message).hint("look at that server's log, limits and free space"),
    }
}

fn no_jetstream(connection: &Connection) -> Error {
    Error::refused(format!("the NATS server at {} offers no JetStream", connection.server))
        .hint("enable it for the server and for this account, as deploy/nats-server.conf does")
}
