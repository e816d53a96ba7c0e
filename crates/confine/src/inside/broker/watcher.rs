//! The thread that does what is due between calls, above all noticing that files were closed.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFlags, eventfd};
use rustix::io::Result;

use super::Broker;
use super::workspace::Workspace;
use crate::sys;

const LOOK_AGAIN: Duration = Duration::from_millis(5);
/// It wakes at once, so as to see a file as the run left it. But after this many times within
/// `WINDOW` it lets events gather, since each waking takes time from the run.
const PROMPT_WAKINGS: u32 = 12;
const WINDOW: Duration = Duration::from_millis(50);
const GATHER: Duration = Duration::from_millis(2);

pub struct Watcher {
    wake_up: OwnedFd,
    is_started: AtomicBool,
    /// It waits for an event or a wake-up, with no deadline.
    sleeps: AtomicBool,
}

impl Watcher {
    pub fn new() -> Result<Self> {
        let wake_up = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { wake_up, is_started: false.into(), sleeps: false.into() })
    }
}

impl Broker {
    /// After each call in the workspace.
    pub(super) fn wake_watcher(&'static self, workspace: &mut Workspace) {
        let Watcher { wake_up, is_started, sleeps } = &self.watcher;
        workspace.had_call = true;
        if !is_started.load(SeqCst) {
            is_started.store(super::spawn(|| self.watch()).is_ok(), SeqCst);
        } else if sleeps.swap(false, SeqCst) {
            let _ = rustix::io::write(wake_up, &1u64.to_ne_bytes());
        }
    }

    fn watch(&self) {
        let (mut window, mut wakings) = (Instant::now(), 0);
        loop {
            let mut workspace = self.workspace();
            let has_more = workspace.catch_up();
            let events = workspace.journal.writers.events();
            self.watcher.sleeps.store(!has_more, SeqCst);
            drop(workspace);
            let sources = [Some(self.watcher.wake_up.as_fd()), events.as_ref().map(AsFd::as_fd)];
            let interests = sources.map(|fd| fd.map(|fd| (fd, PollFlags::IN)));
            let deadline = has_more.then(|| Instant::now() + LOOK_AGAIN);
            if sys::poll(interests, deadline).is_ok_and(|[rung, _]| !rung.is_empty()) {
                let _ = rustix::io::read(&self.watcher.wake_up, &mut [0; 8]);
            }
            if window.elapsed() > WINDOW {
                (window, wakings) = (Instant::now(), 0);
            }
            wakings += 1;
            if wakings > PROMPT_WAKINGS {
                thread::sleep(GATHER);
            }
        }
    }
}
