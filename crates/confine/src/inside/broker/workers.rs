//! The threads that serve calls.
//!
//! One is enough while calls are quick, and waking a second for each would slow them all. So
//! another is started only when a call lasts, and the first to find itself spare ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::Duration;

use super::Broker;
use super::listener::Listener;
use crate::sys;

/// How long a call may keep the others waiting.
const PATIENCE: Duration = Duration::from_millis(2);

struct Workers {
    broker: &'static Broker,
    listener: Listener,
    /// How many threads wait for a call.
    receiving: AtomicUsize,
    received: AtomicU64,
    monitor: Thread,
    monitor_sleeps: AtomicBool,
}

/// Never returns. The threads have the rights of the calling one.
pub fn serve(broker: &'static Broker, listener: Listener) {
    let workers = Arc::new(Workers {
        broker,
        listener,
        receiving: AtomicUsize::new(0),
        received: AtomicU64::new(0),
        monitor: thread::current(),
        monitor_sleeps: AtomicBool::new(false),
    });
    let mut seen = 0;
    loop {
        let received = workers.received.load(SeqCst);
        if std::mem::replace(&mut seen, received) == received {
            workers.monitor_sleeps.store(true, SeqCst);
            if workers.receiving.load(SeqCst) > 0 {
                thread::park();
            } else {
                workers.add();
            }
            workers.monitor_sleeps.store(false, SeqCst);
        }
        thread::sleep(PATIENCE);
    }
}

impl Workers {
    fn add(self: &Arc<Self>) {
        self.receiving.fetch_add(1, SeqCst);
        let workers = Arc::clone(self);
        if super::spawn(move || workers.work()).is_err() {
            self.receiving.fetch_sub(1, SeqCst);
        }
    }

    fn work(&self) {
        // For an umask of its own.
        if sys::unshare(libc::CLONE_FS).is_err() {
            super::end_the_run();
        }
        // At the end it still counts as receiving, so that none is started in its place.
        while let Some(call) = self.listener.receive() {
            self.received.fetch_add(1, SeqCst);
            self.receiving.fetch_sub(1, SeqCst);
            if self.monitor_sleeps.swap(false, SeqCst) {
                self.monitor.unpark();
            }
            self.broker.serve(&self.listener, &call);
            if self.receiving.compare_exchange(0, 1, SeqCst, SeqCst).is_err() {
                return;
            }
        }
    }
}
