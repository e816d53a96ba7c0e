//! Requests with no deadline, on core NATS.
//!
//! A responder sends several messages to the reply inbox, told apart by the `Sandkeep-Answer`
//! header: `alive` every second, `progress`, and last either `failed` with an error in JSON or the
//! reply itself, which has no such header.

use std::time::Duration;

use async_nats::connection::State;
use async_nats::{Client, HeaderMap, Message, RequestErrorKind, StatusCode, Subscriber};
use futures_util::{StreamExt, stream};
use sandkeep_bus::{
    Answer, Answers, BoxStream, Bytes, Filter, ProgressSink, Request, Subject, check_group,
    check_size, no_responder,
};
use sandkeep_types::{Error, Result};
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendError;
use tokio::time::timeout;

use crate::connection::Connection;

const HEADER: &str = "Sandkeep-Answer";
const ALIVE: &str = "alive";
const PROGRESS: &str = "progress";
const FAILED: &str = "failed";

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Silence is counted in beats rather than measured, so that a requester that was suspended for a
/// while does not blame the responder.
const MISSED_BEATS: u32 = 5;

pub(crate) async fn request(
    connection: &Connection,
    subject: &Subject,
    payload: Bytes,
    progress: Option<ProgressSink>,
) -> Result<Bytes> {
    check_size("request", subject, &payload)?;
    let client = connection.ready().await?;
    let reply = client.new_inbox();
    let mut inbox =
        client.subscribe(reply.clone()).await.map_err(|it| connection.unreachable(it))?;
    let sent = client.publish_with_reply(subject.to_string(), reply, payload);
    sent.await.map_err(|cause| connection.unreachable(cause))?;
    let mut missed = 0;
    while missed < MISSED_BEATS {
        let Ok(message) = timeout(HEARTBEAT, inbox.next()).await else {
            connection.check_permitted(subject.as_str())?;
            missed += 1;
            continue;
        };
        missed = 0;
        let message = message.ok_or_else(|| connection.unreachable("the connection is closed"))?;
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return Err(no_responder(subject));
        }
        let kind = message.headers.as_ref().and_then(|headers| headers.get(HEADER));
        match (kind.map(|kind| kind.as_str()), &progress) {
            (None, _) => return Ok(message.payload),
            (Some(PROGRESS), Some(progress)) => progress(message.payload),
            (Some(FAILED), _) => {
                return Err(serde_json::from_slice(&message.payload).unwrap_or_else(|_| {
                    Error::unavailable(format!("the service for {subject} failed"))
                }));
            }
            _ => {}
        }
    }
    Err(Error::unavailable(format!("the service for {subject} does not answer"))
        .hint("check that it and NATS run; what was asked may or may not have been done"))
}

pub(crate) async fn serve(
    connection: &Connection,
    filter: &Filter,
    group: &str,
) -> Result<BoxStream<'static, Request>> {
    check_group(group)?;
    let client = connection.ready().await?;
    let subscribed = client.queue_subscribe(filter.to_string(), group.to_owned());
    let subscriber = subscribed.await.map_err(|cause| connection.unreachable(cause))?;
    let (requests, mut queue) = mpsc::unbounded_channel();
    tokio::spawn(receive(client.clone(), filter.clone(), subscriber, requests));
    round_trip(client).await.map_err(|cause| connection.unreachable(cause))?;
    Ok(stream::poll_fn(move |context| queue.poll_recv(context)).boxed())
}

/// A reply to any other subject would be published with our permissions, not the requester's.
pub(crate) fn is_inbox(subject: &str) -> bool {
    // The second is the server's own, for a request from another account.
    subject.starts_with("_INBOX.") || subject.starts_with("_R_.")
}

/// Returns once the server has handled all that was sent before. `flush` only writes it out.
async fn round_trip(client: &Client) -> Result<(), async_nats::RequestError> {
    let inbox = client.new_inbox();
    let echo = async_nats::Request::new().inbox(inbox.clone());
    match client.send_request(inbox, echo).await {
        Err(cause) if cause.kind() != RequestErrorKind::NoResponders => Err(cause),
        _ => Ok(()),
    }
}

/// A task of its own, so that a request has heartbeats while it waits for a busy responder.
async fn receive(
    client: Client,
    filter: Filter,
    mut subscriber: Subscriber,
    requests: mpsc::UnboundedSender<Request>,
) {
    let take = |message: Message| {
        if let (Some(inbox), Ok(subject)) = (message.reply, Subject::new(message.subject.as_str()))
            && is_inbox(&inbox)
            // A consumer can be told to deliver here, and its messages keep their own subjects.
            && filter.matches(&subject)
        {
            let (request, answers) = Request::relayed(subject, message.payload);
            tokio::spawn(relay(client.clone(), inbox, answers));
            // Nothing has been done about it, so the requester may turn to another replica.
            if let Err(SendError(request)) = requests.send(request) {
                let unserved = no_responder(&request.subject);
                tokio::spawn(request.finish(Err(unserved)));
            }
        }
    };
    loop {
        tokio::select! {
            message = subscriber.next() => match message {
                Some(message) => take(message),
                None => return,
            },
            () = requests.closed() => break,
        }
    }
    // Draining lets the requests that are on their way fail at once, not after a silence.
    if subscriber.drain().await.is_ok() {
        while let Ok(Some(message)) = timeout(HEARTBEAT, subscriber.next()).await {
            take(message);
        }
    }
}

async fn relay(client: Client, inbox: async_nats::Subject, mut answers: Answers) {
    let send = |kind: &'static str, payload: Bytes| {
        let mut headers = HeaderMap::new();
        headers.insert(HEADER, kind);
        client.publish_with_headers(inbox.clone(), headers, payload)
    };
    let outcome = loop {
        let (kind, payload) = match timeout(HEARTBEAT, answers.next()).await {
            Ok(Answer::Done(outcome)) => break outcome,
            Ok(Answer::Progress(report)) => (PROGRESS, report),
            Err(_) => (ALIVE, Bytes::new()),
        };
        // In an outage these would only fill the client's queue and hold up the reply.
        if client.connection_state() == State::Connected {
            let _ = timeout(HEARTBEAT, send(kind, payload)).await;
        }
    };
    let finish = async {
        match outcome {
            Ok(reply) => client.publish(inbox.clone(), reply).await.ok()?,
            Err(error) => send(FAILED, serde_json::to_vec(&error).ok()?.into()).await.ok()?,
        }
        client.flush().await.ok()
    };
    if timeout(HEARTBEAT * MISSED_BEATS, finish).await.ok().flatten().is_none() {
        tracing::warn!("a reply may not have reached NATS");
    }
}
