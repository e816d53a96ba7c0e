//! The command line's way in: a WebSocket that carries a user's requests to the bus, and their events back.

mod requests;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use sandkeep_bus::{Answer, Bytes, Filter, MAX_PAYLOAD, ProgressSink, Record, Seq, Subject};
use sandkeep_bus_gateway::frames::{Batch, Question, Reply, Topic, socket_config};
use sandkeep_protocol::event::{About, Event, EventData, envelope};
use sandkeep_protocol::node::NodeStarted;
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::{Cause, decode, encode, subject};
use sandkeep_types::Result;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use self::requests::Channel;
use crate::api::Visibility;
use crate::failure::{Failure, Outcome};
use crate::user::{MAX_CHANNELS, User};

/// Further questions on a connection are not read until one has been answered.
const MAX_AT_ONCE: usize = 32;
const SENDING: Duration = Duration::from_secs(60);
const PING: Duration = Duration::from_secs(15);
/// The most events that are looked at for one batch.
const MAX_LOOKED_AT: usize = 2000;

pub async fn upgrade(user: User, mut request: Request) -> Outcome<Response> {
    let key = request
        .headers()
        .get("sec-websocket-key")
        .ok_or_else(|| Failure::bad("this route is the command line's WebSocket"))?;
    let place = Arc::clone(&user.share.channels).try_acquire_owned().map_err(|_| {
        Failure::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!(
                "{} has {MAX_CHANNELS} commands connected, which is the limit",
                user.token.user
            ),
        )
    })?;
    let (accept, upgraded) = (derive_accept_key(key.as_bytes()), hyper::upgrade::on(&mut request));
    tokio::spawn(async move {
        let _place = place;
        if let Ok(upgraded) = upgraded.await {
            tokio::select! { _ = converse(user.clone(), upgraded) => {}, () = user.dismissal() => {} }
        }
    });
    let headers =
        [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

async fn converse(user: User, upgraded: Upgraded) -> Option<()> {
    let socket = WebSocketStream::from_raw_socket(
        TokioIo::new(upgraded),
        Role::Server,
        Some(socket_config()),
    )
    .await;
    let ((mut sink, mut messages), (replies, mut outbox)) = (socket.split(), mpsc::channel(4));
    replies.try_send(Reply::Greeting(user.client.node().clone())).ok()?;
    let channel = Arc::new(Channel::new(user));
    let send = async {
        loop {
            let message = match tokio::time::timeout(PING, outbox.recv()).await {
                Ok(reply) => Message::binary(encode(&reply?).ok()?),
                Err(_) => Message::Ping(Bytes::new()),
            };
            tokio::time::timeout(SENDING, sink.send(message)).await.ok()?.ok()?;
        }
    };
    let receive = async {
        let mut answering = JoinSet::new();
        loop {
            while answering.try_join_next().is_some() {}
            if answering.len() >= MAX_AT_ONCE {
                answering.join_next().await;
            }
            let Message::Binary(bytes) = messages.next().await?.ok()? else { continue };
            let (Question { id, about }, channel, replies) =
                (decode(&bytes).ok()?, Arc::clone(&channel), replies.clone());
            let place = Arc::clone(&channel.user.share.questions).acquire_owned().await;
            answering.spawn(async move {
                let reports = replies.clone();
                let progress: ProgressSink = Arc::new(move |report| {
                    _ = reports.try_send(Reply::To(id, Answer::Progress(report)))
                });
                let (done, _place) = (answer(&channel, about, progress).await, place);
                let _ = replies.send(Reply::To(id, Answer::Done(done))).await;
            });
        }
    };
    tokio::select! { ended = send => ended, ended = receive => ended }
}

async fn answer(channel: &Channel, about: Topic, progress: ProgressSink) -> Result<Bytes> {
    let (user, bus) = (&channel.user, channel.user.client.link().bus());
    let reply = match about {
        Topic::Request { subject, payload } => {
            return channel.pass_on(&subject, &payload, progress).await;
        }
        Topic::LogId => encode(&bus.log_id().await?),
        Topic::Events { filter, from, .. } if filter.to_string() == subject::ALL_NODES => {
            encode(&nodes(user, from).await?)
        }
        Topic::Events { filter, from, waits } => {
            encode(&batch(user, &filter, from.max(Seq::FIRST), waits).await?)
        }
        Topic::Last(filter) => match bus.last(&filter).await? {
            Some(record) if is_visible(&mut Visibility::new(&user.client), &record).await? => {
                encode(&Some(record))
            }
            _ => encode(&None::<Record>),
        },
    };
    reply.map(Into::into)
}

async fn is_visible(visibility: &mut Visibility, record: &Record) -> Result<bool> {
    visibility.allows(&Event::decode(record.seq.0, &record.payload)?.header).await
}

/// With `waits`, it returns as soon as it has an event, and else after a while.
async fn batch(user: &User, filter: &Filter, from: Seq, waits: bool) -> Result<Batch> {
    let bus = user.client.link().bus();
    let mut records =
        if waits { bus.follow(filter, from).await? } else { bus.replay(filter, from).await? };
    let (mut batch, mut size) = (Batch { records: Vec::new(), next: from, is_last: false }, 0);
    let (mut visibility, due) = (Visibility::new(&user.client), tokio::time::Instant::now() + PING);
    for _ in 0..MAX_LOOKED_AT {
        let next = match (waits, batch.records.is_empty()) {
            (false, _) => Some(records.try_next().await),
            (true, true) => tokio::time::timeout_at(due, records.try_next()).await.ok(),
            (true, false) => records.try_next().now_or_never(),
        };
        let Some(record) = next.transpose()?.flatten() else {
            return Ok(Batch { is_last: true, ..batch });
        };
        batch.next = record.seq.next();
        if is_visible(&mut visibility, &record).await? {
            size += record.payload.len();
            batch.records.push(record);
        }
        if size > MAX_PAYLOAD / 4 {
            break;
        }
    }
    Ok(batch)
}

/// A client learns of the nodes from these events. The embedded daemon writes none, so they are made here.
async fn nodes(user: &User, from: Seq) -> Result<Batch> {
    let (about, mut records): (About, _) = (user_wide(), Vec::new());
    for node in user.client.nodes().await? {
        let started = NodeStarted { version: node.status.map(|it| it.version).unwrap_or_default() };
        let subject = Subject::new(subject::of_event(NodeStarted::TYPE, &about, &node.name, None))?;
        records.push(Record {
            seq: from,
            subject,
            payload: envelope(&about, &node.name, &Cause::default(), &started)?.into(),
        });
    }
    Ok(Batch { records, next: from, is_last: true })
}
