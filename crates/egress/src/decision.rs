//! What is recorded of each verdict, and the bounded queue that takes it.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use sandkeep_policy::{Host, HttpRequest, Method, RequestPath, Verdict};
use sandkeep_types::HostPath;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::Sender;

use crate::refusal::Refusal;

/// A longer path is recorded up to its last whole segment that fits.
const MAX_PATH: usize = 512;

/// One for each tunnel, each request and each denied lookup. It holds no header, query or body.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub host: Host,
    /// Absent for a lookup, unless the program's command line shows it.
    pub port: Option<u16>,
    /// Where the name led, if it was denied for that private address.
    pub address: Option<std::net::IpAddr>,
    /// Absent where the verdict is on the connection.
    pub request: Option<(Method, RequestPath)>,
    /// Known only where a rule has `binaries`.
    pub program: Option<HostPath>,
    pub verdict: Verdict,
}

impl Decision {
    pub(crate) fn on_host(host: Host, port: Option<u16>, verdict: Verdict) -> Self {
        Self { host, port, address: None, request: None, program: None, verdict }
    }
}

pub fn summarise(request: &HttpRequest) -> Option<(Method, RequestPath)> {
    let path = match request.path.as_str().get(..MAX_PATH) {
        Some(start) => start[..=start.rfind('/')?].parse().ok()?,
        None => request.path.clone(),
    };
    Some((request.method.clone(), path))
}

pub struct Sink {
    queue: Mutex<Option<Sender<Decision>>>,
    lost: AtomicU64,
}

impl Sink {
    pub fn new(queue: Sender<Decision>) -> Self {
        Self { queue: Mutex::new(Some(queue)), lost: AtomicU64::new(0) }
    }

    /// What cannot be recorded does not pass.
    pub fn record(&self, decision: Decision) -> Result<(), Refusal> {
        self.if_full(|queue| queue.try_send(decision).is_err())
    }

    pub fn check_room(&self) -> Result<(), Refusal> {
        self.if_full(|queue| queue.capacity() == 0 || queue.is_closed())
    }

    fn if_full(&self, is_full: impl FnOnce(&Sender<Decision>) -> bool) -> Result<(), Refusal> {
        if self.queue.lock().as_ref().is_none_or(is_full) {
            self.lost.fetch_add(1, Ordering::Relaxed);
            return Err(Refusal::Unrecorded);
        }
        Ok(())
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    pub fn close(&self) {
        self.queue.lock().take();
    }
}
