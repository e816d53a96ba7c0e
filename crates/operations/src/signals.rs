//! Being told to end, and telling a child to.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_all;
use rustix::process::{Pid, Signal, kill_process};
use sandkeep_console::exit_code;
use sandkeep_types::{Error, IoContext, Result};
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};

/// How long a process that is told to end has for that.
const GRACE: Duration = Duration::from_secs(3);

/// The signals that would end this process. Once this exists, they no longer do.
pub struct Interrupts(Vec<(Signal, unix::Signal)>);

impl Interrupts {
    pub const ALL: [Signal; 4] = [Signal::INT, Signal::TERM, Signal::HUP, Signal::QUIT];

    pub fn catch() -> Result<Self> {
        let catch = |one: Signal| Ok((one, unix::signal(SignalKind::from_raw(one.as_raw()))?));
        let all: std::io::Result<_> = Self::ALL.into_iter().map(catch).collect();
        all.map(Self).cannot(|| "catch signals")
    }

    pub async fn next(&mut self) -> Signal {
        let each =
            self.0.iter_mut().map(|(signal, caught)| Box::pin(caught.recv().map(|_| *signal)));
        select_all(each).await.0
    }

    /// Those that have come, and that [`Self::next`] has not returned.
    pub fn pending(mut self) -> Vec<Signal> {
        std::iter::from_fn(|| self.next().now_or_never()).collect()
    }

    /// Drops `work` if a signal comes first.
    pub async fn or<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! { done = work => done, _ = self.next() => Err(Error::failed("interrupted")) }
    }
}

/// What a shell reports for a process that `signal` ended.
pub fn status_after(signal: i32) -> u8 {
    u8::try_from(signal + 128).unwrap_or(u8::MAX)
}

/// Waits for `child`. If `stop` comes first, the child is sent that signal, and then SIGTERM and
/// SIGKILL in turn for as long as it stays.
pub async fn wait_or_stop(child: &mut Child, stop: impl Future<Output = Signal>) -> Result<u8> {
    let mut signal = tokio::select! {
        status = child.wait() => return status.map(exit_code).cannot(|| "wait for a command"),
        signal = stop => signal,
    };
    loop {
        child
            .id()
            .and_then(|id| Pid::from_raw(id.cast_signed()))
            .inspect(|pid| _ = kill_process(*pid, signal));
        if let Ok(status) = tokio::time::timeout(GRACE, child.wait()).await {
            return status.map(exit_code).cannot(|| "wait for a command");
        }
        signal = if signal == Signal::TERM { Signal::KILL } else { Signal::TERM };
    }
}
