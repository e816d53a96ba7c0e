use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::{MAX_PAYLOAD, Subject, check_size};

/// How many progress reports may wait for a slow requester before further ones are dropped.
const PROGRESS_BACKLOG: usize = 1024;

const NO_RESPONDER: &str = "no service answers on";

/// Takes reports on a request that is still being worked on. It must not block.
pub type ProgressSink = Arc<dyn Fn(Bytes) + Send + Sync>;

/// A request being served. Dropping it unanswered tells the requester so.
pub struct Request {
    pub subject: Subject,
    pub payload: Bytes,
    progress: mpsc::Sender<Bytes>,
    outcome: oneshot::Sender<Result<Bytes>>,
    relayed: bool,
}

/// A transport's end of a [`Request`]: what the responder has to say.
pub struct Answers {
    subject: Subject,
    progress: mpsc::Receiver<Bytes>,
    outcome: oneshot::Receiver<Result<Bytes>>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Progress(Bytes),
    /// The last answer.
    Done(Result<Bytes>),
}

impl Request {
    /// For a transport whose requester is in this process.
    pub fn direct(subject: Subject, payload: Bytes) -> (Self, Answers) {
        let (progress, reports) = mpsc::channel(PROGRESS_BACKLOG);
        let (outcome, done) = oneshot::channel();
        let answers = Answers { subject: subject.clone(), progress: reports, outcome: done };
        (Self { subject, payload, progress, outcome, relayed: false }, answers)
    }

    /// For a transport that sends the answers on. [`Request::reply`] waits until the transport
    /// drops them, so that a process may exit as soon as it has replied.
    pub fn relayed(subject: Subject, payload: Bytes) -> (Self, Answers) {
        let (request, answers) = Self::direct(subject, payload);
        (Self { relayed: true, ..request }, answers)
    }

    /// A way to report progress from any thread, without blocking.
    ///
    /// Reports arrive in order and before the reply. They are advisory: one is dropped if it is
    /// too large, or if the requester has fallen far behind.
    pub fn progress(&self) -> ProgressSink {
        let progress = self.progress.clone();
        Arc::new(move |report| {
            if report.len() <= MAX_PAYLOAD {
                let _ = progress.try_send(report);
            }
        })
    }

    /// A way to learn that the requester has gone. Only the embedded bus can tell.
    pub fn abandonment(&self) -> impl Fn() -> bool + use<> {
        let progress = self.progress.clone();
        move || progress.is_closed()
    }

    /// Fails, for the requester too, if `payload` is too large. A requester that has gone is no
    /// error.
    pub async fn reply(self, payload: Bytes) -> Result<()> {
        let checked = check_size("reply", &self.subject, &payload);
        self.finish(checked.clone().map(|()| payload)).await;
        checked
    }

    /// Passes on the outcome that a responder in another process gave.
    pub async fn finish(self, outcome: Result<Bytes>) {
        if self.outcome.send(outcome).is_ok() && self.relayed {
            self.progress.closed().await;
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({}, {} bytes)", self.subject, self.payload.len())
    }
}

impl Answers {
    /// Safe to cancel. It must not be called again after [`Answer::Done`].
    pub async fn next(&mut self) -> Answer {
        let outcome = tokio::select! {
            biased;
            Some(report) = self.progress.recv() => return Answer::Progress(report),
            outcome = &mut self.outcome => outcome,
        };
        let outcome = outcome.unwrap_or_else(|_| {
            Err(Error::unavailable(format!("the service for {} gave no reply", self.subject))
                .hint("it may have stopped or crashed; look at its log, then try again"))
        });
        // A last report can slip in between the two polls above. The outcome then waits its turn.
        match self.progress.try_recv() {
            Ok(report) => {
                let (again, later) = oneshot::channel();
                let _ = again.send(outcome);
                self.outcome = later;
                Answer::Progress(report)
            }
            Err(_) => Answer::Done(outcome),
        }
    }
}

/// The error of a request that nobody serves.
pub fn no_responder(subject: &Subject) -> Error {
    Error::unavailable(format!("{NO_RESPONDER} {subject}"))
        .hint("start the service, or check that it uses the same bus")
}

/// Whether the request reached nobody, so that sending it again is safe.
pub fn is_no_responder(error: &Error) -> bool {
    error.kind == sandkeep_types::ErrorKind::Unavailable && error.message.starts_with(NO_RESPONDER)
}
