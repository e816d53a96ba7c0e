//! The client's side of one connection, which all of its calls share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use sandkeep_bus::{Answer, Answers, Bytes, Request};
use sandkeep_types::Result;
use tokio::io::BufReader;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::wire::{Call, Outbox, Returned, ToClient, ToServer, read_frame};

/// Where the frames for each open call go. `None` once the connection has ended.
type Calls = Mutex<Option<HashMap<u64, mpsc::UnboundedSender<Incoming>>>>;

pub(crate) struct Link {
    outbox: Outbox<ToServer>,
    calls: Arc<Calls>,
    next_id: AtomicU64,
    task: AbortHandle,
}

pub(crate) enum Incoming {
    Progress(Bytes),
    Done(Result<Returned>),
    Request(Request),
    /// The server has closed without beginning this call.
    NotBegun,
}

/// A call that has been sent. Dropping it cancels what the server still does for it.
pub(crate) struct Pending {
    link: Arc<Link>,
    id: u64,
    incoming: mpsc::UnboundedReceiver<Incoming>,
    outlives_done: bool,
    ended: bool,
}

/// Ends every open call when the connection's task ends, also when its runtime is shut down.
struct EndCalls(Arc<Calls>);

impl Link {
    pub fn new(from: BufReader<OwnedReadHalf>, to: OwnedWriteHalf) -> Self {
        let (outbox, writer) = Outbox::new(to);
        let calls = Arc::new(Mutex::new(Some(HashMap::new())));
        let reader = read(from, EndCalls(Arc::clone(&calls)), outbox.clone());
        let task = tokio::spawn(async {
            let write = async {
                // After a failed write, replies that the server sent before may still be unread.
                let _ = writer.await;
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = reader => {}
                () = write => {}
            }
        });
        Self { outbox, calls, next_id: AtomicU64::new(0), task: task.abort_handle() }
    }

    pub fn is_open(&self) -> bool {
        self.calls.lock().is_some() && self.outbox.is_open()
    }

    pub fn close(&self) {
        self.task.abort();
        *self.calls.lock() = None;
    }

    /// `None` if the server cannot have got the call, which may then be sent again.
    pub async fn send(self: Arc<Self>, call: Call) -> Option<Pending> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, incoming) = mpsc::unbounded_channel();
        self.calls.lock().as_mut()?.insert(id, sender);
        let outlives_done = matches!(call, Call::Serve { .. });
        let pending = Pending { link: self, id, incoming, outlives_done, ended: false };
        pending.link.outbox.send(ToServer::Call { id, call }).await.then_some(pending)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

impl Pending {
    /// `None` when the connection has ended.
    pub async fn next(&mut self) -> Option<Incoming> {
        let incoming = self.incoming.recv().await?;
        self.ended = matches!(incoming, Incoming::Done(_)) && !self.outlives_done;
        Some(incoming)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(calls) = &mut *self.link.calls.lock() {
            calls.remove(&self.id);
        }
        if !self.ended {
            self.link.outbox.post(ToServer::Cancel { id: self.id });
        }
    }
}

impl Drop for EndCalls {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

async fn read(mut from: BufReader<OwnedReadHalf>, calls: EndCalls, outbox: Outbox<ToServer>) {
    loop {
        let (id, incoming) = match read_frame(&mut from).await {
            Ok(ToClient::Progress { id, report }) => (id, Incoming::Progress(report)),
            Ok(ToClient::Done { id, outcome }) => (id, Incoming::Done(outcome)),
            Ok(ToClient::Deliver { id, delivery, subject, payload }) => {
                let (request, answers) = Request::relayed(subject, payload);
                tokio::spawn(relay(delivery, answers, outbox.clone()));
                (id, Incoming::Request(request))
            }
            Ok(ToClient::Closed) => {
                let open = calls.0.lock().take().unwrap_or_default();
                return open.values().for_each(|call| _ = call.send(Incoming::NotBegun));
            }
            Err(error) => return tracing::debug!(%error, "the connection to the daemon ended"),
        };
        if let Some(call) = calls.0.lock().as_ref().and_then(|calls| calls.get(&id)) {
            let _ = call.send(incoming);
        }
    }
}

async fn relay(delivery: u64, mut answers: Answers, outbox: Outbox<ToServer>) {
    loop {
        let answer = answers.next().await;
        let is_last = matches!(answer, Answer::Done(_));
        if !outbox.send(ToServer::Answer { delivery, answer }).await || is_last {
            return;
        }
    }
}
