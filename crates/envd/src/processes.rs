//! Starting processes, and collecting them and their orphans when they end.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{
    Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus, getpid, set_child_subreaper, wait,
    waitid,
};
use sandkeep_console::{Size, open_terminal};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::process::Process;

pub struct Processes {
    /// Those that a client has started, by their ids.
    pub running: Mutex<BTreeMap<u32, Arc<Process>>>,
    awaited: Arc<Mutex<HashMap<u32, oneshot::Sender<WaitStatus>>>>,
}

#[derive(Clone, Copy)]
pub enum Wiring {
    Terminal(Size),
    Pipes { has_stdin: bool },
}

pub struct Spawned {
    pub pid: u32,
    pub input: Option<Sender>,
    pub terminal: Option<OwnedFd>,
    /// Stdout or the terminal, and stderr.
    pub outputs: [Option<Receiver>; 2],
    pub exit: oneshot::Receiver<WaitStatus>,
}

impl Processes {
    /// Orphans become this process's children, so that it can tell whether anything still runs.
    pub fn new() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        // With a handler, a file past the disk limit is an error of that write, and not the end of the server.
        drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
        let (mut ended, all) = (
            signal(SignalKind::child())?,
            Self { running: Mutex::default(), awaited: Arc::default() },
        );
        let awaited = Arc::clone(&all.awaited);
        tokio::spawn(async move {
            while ended.recv().await.is_some() {
                let mut awaited = awaited.lock();
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    awaited
                        .remove(&pid.as_raw_pid().cast_unsigned())
                        .map(|waiter| waiter.send(status));
                }
            }
        });
        Ok(all)
    }

    pub fn has_any(&self) -> bool {
        waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT)
            .is_ok()
    }

    /// It leads a process group of its own.
    pub fn spawn(&self, mut command: Command, wiring: Wiring) -> io::Result<Spawned> {
        let (input, terminal, outputs) = match wiring {
            Wiring::Terminal(size) => {
                let (master, slave) = open_terminal(size)?;
                command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave);
                let (input, output) = (
                    Sender::from_owned_fd_unchecked(master.try_clone()?)?,
                    Receiver::from_owned_fd_unchecked(master.try_clone()?)?,
                );
                (Some(input), Some(master), [Some(output), None])
            }
            Wiring::Pipes { has_stdin } => {
                let ((stdin, input), (output, stdout), (errors, stderr)) =
                    (io::pipe()?, io::pipe()?, io::pipe()?);
                command
                    .stdin(if has_stdin { stdin.into() } else { Stdio::null() })
                    .stdout(stdout)
                    .stderr(stderr);
                let input = has_stdin.then(|| Sender::from_owned_fd(input.into())).transpose()?;
                (
                    input,
                    None,
                    [
                        Some(Receiver::from_owned_fd(output.into())?),
                        Some(Receiver::from_owned_fd(errors.into())?),
                    ],
                )
            }
        };
        sandkeep_confine::lead_session(&mut command);
        let (mut awaited, (waiter, exit)) = (self.awaited.lock(), oneshot::channel());
        let pid = command.spawn()?.id();
        awaited.insert(pid, waiter);
        Ok(Spawned { pid, input, terminal, outputs, exit })
    }
}
