//! The running command, as pid 1 sees it: its signals, its stops, its time and its end.

use std::fs::File;
use std::time::{Duration, Instant};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, kill_process_group, wait,
};
use rustix::termios::{tcgetpgrp, tcsetpgrp};
use sandkeep_types::{IoContext, Result};

use super::signal_all;
use super::streams::{Kept, Streams};
use crate::channel::Order;
use crate::{End, sys};

/// Between asking everything to end and killing it.
const GRACE: Duration = Duration::from_secs(2);

pub struct Job {
    pid: Pid,
    streams: Kept,
    /// The group that gets the terminal when the supervisor has the keyboard again.
    foreground: Pid,
    /// Says why, if the command never started.
    failure: File,
    timeout: Option<(Instant, Duration)>,
    timed_out: Option<Duration>,
    kill_at: Option<Instant>,
}

pub enum Change {
    Ended(Result<End>),
    Stopped(i32),
}

impl Job {
    /// `exec` runs in a child. If it returns, it has written a `Result<End>` to the file.
    pub fn start(streams: Streams, exec: impl FnOnce(&Streams, File) -> i32) -> Result<Self> {
        let (failure, reporter) =
            pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).cannot(|| "create a pipe")?;
        // SAFETY: the only other thread that there may be waits for this one to end.
        let pid = unsafe { sys::fork_thread(|| exec(&streams, reporter.into())) }
            .cannot(|| "start a process for the command")?;
        Ok(Self {
            pid,
            streams: streams.keep(),
            foreground: pid,
            failure: failure.into(),
            timeout: None,
            timed_out: None,
            kill_at: None,
        })
    }

    /// The time counts from now.
    pub fn limit(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout.and_then(|limit| Some((Instant::now().checked_add(limit)?, limit)));
    }

    pub fn obey(&mut self, order: &Order) {
        match *order {
            Order::Signal(number) => match Signal::from_named_raw(number) {
                // A terminal or a shell sends these to a whole job.
                Some(signal @ (Signal::INT | Signal::QUIT | Signal::HUP | Signal::TSTP)) => {
                    self.signal_group(signal);
                }
                Some(signal) => drop(kill_process(self.pid, signal)),
                None => {}
            },
            Order::Continue { foreground } => {
                self.move_terminal(foreground);
                self.signal_group(Signal::CONT);
            }
            Order::HangUp => self.wind_up(Signal::HUP),
            Order::Prepare { .. }
            | Order::Guard { .. }
            | Order::Enter { .. }
            | Order::Start { .. } => {}
        }
    }

    /// The kernel tells the terminal's foreground group, which is us while the command has no need.
    pub fn resized(&self) {
        self.signal_group(Signal::WINCH);
    }

    fn signal_group(&self, signal: Signal) {
        let _ = kill_process_group(self.pid, signal).or_else(|_| kill_process(self.pid, signal));
    }

    fn move_terminal(&mut self, to_command: bool) {
        let Some(terminal) = &self.streams.terminal else { return };
        match (tcgetpgrp(terminal), to_command) {
            (Ok(group), true) if group == getpid() => {
                let _ =
                    tcsetpgrp(terminal, self.foreground).or_else(|_| tcsetpgrp(terminal, self.pid));
            }
            (Ok(group), false) if group != getpid() => {
                self.foreground = group;
                let _ = tcsetpgrp(terminal, getpid());
            }
            _ => {}
        }
    }

    fn wind_up(&mut self, signal: Signal) {
        signal_all(signal);
        signal_all(Signal::CONT);
        self.kill_at.get_or_insert(Instant::now() + GRACE);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timeout.map(|(time, _)| time).into_iter().chain(self.kill_at).min()
    }

    pub fn keep_time(&mut self) {
        let now = Instant::now();
        if let Some((_, limit)) = self.timeout.take_if(|(time, _)| *time <= now) {
            self.timed_out = Some(limit);
            self.wind_up(Signal::TERM);
        }
        if self.kill_at.take_if(|time| *time <= now).is_some() {
            signal_all(Signal::KILL);
        }
    }

    /// Reaps the orphans too. A stop that a pause caused is none of the supervisor's business.
    pub fn reap(&self, paused: bool) -> Option<Change> {
        let mut options = WaitOptions::NOHANG;
        options.set(WaitOptions::UNTRACED, !paused);
        let mut change = None;
        while let Ok(Some((pid, status))) = wait(options) {
            match status.stopping_signal() {
                _ if pid != self.pid => {}
                Some(signal) => change = Some(Change::Stopped(signal)),
                None => return Some(Change::Ended(self.end(status))),
            }
        }
        change
    }

    fn end(&self, status: WaitStatus) -> Result<End> {
        if let Ok(failure) = rmp_serde::from_read(&self.failure) {
            return failure;
        }
        Ok(match (self.timed_out, status.terminating_signal()) {
            (Some(limit), _) => End::TimedOut(limit),
            (None, Some(signal)) => End::Signalled(signal as u8),
            (None, None) => End::Exited(status.exit_status().unwrap_or(1) as u8),
        })
    }
}
