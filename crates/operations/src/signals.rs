//! Being told to end, and telling a child to.

use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use sandkeep_console::exit_code;
use sandkeep_types::{IoContext, Result};
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};

/// How long a process that is told to end has for that.
const GRACE: Duration = Duration::from_secs(3);

/// SIGINT, SIGTERM and SIGHUP, which no longer end this process once this exists.
pub struct Interrupts([unix::Signal; 3]);

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let [a, b, c] = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
            .map(|kind| unix::signal(kind).cannot(|| "catch signals"));
        Ok(Self([a?, b?, c?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            _ = hangup.recv() => Signal::HUP,
        }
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
