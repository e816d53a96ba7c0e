//! The server's side of one connection.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use sandkeep_bus::{Answer, BoxStream, Bus, Bytes, Request, Subject};
use sandkeep_types::Result;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedReadHalf;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::LocalBus;
use crate::pages::Pages;
use crate::wire::{Call, Outbox, Returned, ToClient, ToServer, read_frame, unanswered};

/// How long a client that has stopped reading can hold up a closing server.
const CLOSING_GRACE: Duration = Duration::from_secs(2);

struct Session {
    bus: LocalBus,
    outbox: Outbox<ToClient>,
    closing: watch::Receiver<bool>,
    /// The requests that the client is serving. They fail when the session is dropped.
    delivered: Mutex<HashMap<u64, Request>>,
    next_delivery: AtomicU64,
}

/// Serves one client until it leaves, or `closing` turns true or is dropped.
pub(crate) async fn run(
    mut stream: UnixStream,
    bus: LocalBus,
    hello: Arc<[u8]>,
    closing: watch::Receiver<bool>,
) -> io::Result<()> {
    bus.notice_losses().await;
    stream.write_all(&hello).await?;
    let (from, to) = stream.into_split();
    let (outbox, writer) = Outbox::new(to);
    let session = Arc::new(Session {
        bus,
        outbox,
        closing,
        delivered: Default::default(),
        next_delivery: Default::default(),
    });
    let mut calls = JoinSet::new();
    let write = async {
        // A client that replied and left may still have frames to be read.
        let _ = writer.await;
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = session.read(from, &mut calls) => outcome,
        never = write => never,
    };
    // Leave no task behind that holds the log open.
    calls.shutdown().await;
    outcome
}

impl Session {
    async fn read(
        self: &Arc<Self>,
        from: OwnedReadHalf,
        calls: &mut JoinSet<u64>,
    ) -> io::Result<()> {
        // As a stream, a frame that is half read survives the other branches of the select.
        let mut frames = pin!(stream::unfold(BufReader::new(from), |mut from| async {
            Some((read_frame(&mut from).await, from))
        }));
        let mut running = HashMap::new();
        loop {
            tokio::select! {
                Some(frame) = frames.next() => match frame? {
                    ToServer::Call { id, call } => {
                        running.insert(id, calls.spawn(Arc::clone(self).run_call(id, call)));
                    }
                    ToServer::Cancel { id } => {
                        if let Some(call) = running.remove(&id) {
                            call.abort();
                        }
                    }
                    ToServer::Answer { delivery, answer } => self.pass_on(delivery, answer).await,
                },
                Some(ended) = calls.join_next() => match ended {
                    Ok(id) => drop(running.remove(&id)),
                    // Hanging up is the only way left to tell the caller.
                    Err(cause) if cause.is_panic() => return Err(io::Error::other(cause)),
                    Err(_) => {}
                },
                () = self.closed() => break,
            }
        }
        let finish = async {
            while let Some(ended) = calls.join_next().await {
                if ended.is_err_and(|cause| cause.is_panic()) {
                    return;
                }
            }
            self.outbox.send(ToClient::Closed).await;
        };
        Ok(tokio::time::timeout(CLOSING_GRACE, finish).await?)
    }

    async fn closed(&self) {
        let _ = self.closing.clone().wait_for(|closing| *closing).await;
    }

    /// For work that could go on for ever. What is ready at once still counts.
    async fn unless_closed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            outcome = work => Some(outcome),
            () = self.closed() => None,
        }
    }

    async fn run_call(self: Arc<Self>, id: u64, call: Call) -> u64 {
        let bus = &self.bus;
        let outcome = match call {
            Call::Request { subject, payload } => Some(self.request(id, &subject, &payload).await),
            Call::Serve { filter, group } => match bus.broker.serve(&filter, &group) {
                Ok(requests) => {
                    self.outbox.post(ToClient::Done { id, outcome: Ok(Returned::Nothing) });
                    self.unless_closed(self.deliver(id, requests)).await;
                    None
                }
                Err(error) => Some(Err(error)),
            },
            Call::Append { subject, payload, expect } => {
                Some(bus.append(&subject, payload, expect).await.map(Returned::Seq))
            }
            Call::Last { filter } => Some(bus.last(&filter).await.map(Returned::Last)),
            Call::Page { query } => {
                self.unless_closed(bus.page(query)).await.map(|page| page.map(Returned::Page))
            }
            Call::Delete { seqs } => Some(bus.delete(&seqs).await.map(|()| Returned::Nothing)),
            Call::LogId => Some(bus.log_id().await.map(Returned::LogId)),
        };
        if let Some(outcome) = outcome {
            self.outbox.send(ToClient::Done { id, outcome }).await;
        }
        id
    }

    async fn request(&self, id: u64, subject: &Subject, payload: &Bytes) -> Result<Returned> {
        let mut answers = self.bus.broker.dispatch(subject, payload)?;
        loop {
            match self
                .unless_closed(answers.next())
                .await
                .ok_or_else(|| unanswered("the daemon"))?
            {
                Answer::Progress(report) => {
                    self.outbox.send(ToClient::Progress { id, report }).await
                }
                Answer::Done(outcome) => return outcome.map(Returned::Reply),
            };
        }
    }

    async fn deliver(&self, id: u64, mut requests: BoxStream<'static, Request>) {
        while let Some(mut request) = requests.next().await {
            let delivery = self.next_delivery.fetch_add(1, Ordering::Relaxed);
            let (subject, payload) =
                (request.subject.clone(), std::mem::take(&mut request.payload));
            self.delivered.lock().insert(delivery, request);
            self.outbox.send(ToClient::Deliver { id, delivery, subject, payload }).await;
        }
    }

    async fn pass_on(&self, delivery: u64, answer: Answer) {
        match answer {
            Answer::Progress(report) => {
                if let Some(request) = self.delivered.lock().get(&delivery) {
                    request.progress()(report);
                }
            }
            Answer::Done(outcome) => {
                let request = self.delivered.lock().remove(&delivery);
                if let Some(request) = request {
                    request.finish(outcome).await;
                }
            }
        }
    }
}
