//! The supervisor's handle on a sandbox, from the fork to the start of the command.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::isatty;
use sandkeep_journal::Directory;
use sandkeep_types::{Error, HostPath, IoContext, Result};

use crate::cgroup::Cgroup;
use crate::channel::{Channel, Order, Report};
use crate::inside::landlock::FIRST_USABLE_ABI;
use crate::recording::{BrokerRules, Recording};
use crate::relay::Relays;
use crate::signals::Blocked;
use crate::terminal::Terminal;
use crate::userns::{self, IdMaps};
use crate::{
    ConfinementPlan, MountGuard, Network, Outcome, Process, ProcessId, inside, probe, supervise,
    sys,
};

/// An empty sandbox that waits for its plan. Dropping it kills the sandbox, as does the death of
/// the thread that made it.
pub struct Launcher {
    pid: Pid,
    channel: Channel,
    network: Network,
    /// With the write broker's socket, and its end of the line for questions.
    recording: Option<(Recording, [OwnedFd; 2])>,
    /// Pid 1 has reported that it is the last process, and is on its way out.
    finished: bool,
    has_landlock: bool,
    relays: Relays,
}

impl Launcher {
    /// Call this while the process has one thread. It returns at once: the slow namespaces are made
    /// in the background.
    pub fn fork() -> Result<Self> {
        sys::require_one_thread("start a sandbox")?;
        let abi = probe::landlock_abi()?;
        let (channel, theirs) = Channel::pair().cannot(|| "create a socket")?;
        let (network, socket_server) = Channel::pair().cannot(|| "create a socket")?;
        let maps = IdMaps::of_this_user();
        // Blocked before the fork, so that pid 1 cannot miss a request to pause.
        let blocked = Blocked::all();
        let init = || inside::main([theirs, socket_server], &maps, abi, &blocked);
        // SAFETY: there is one thread, as checked above.
        let pid = unsafe { sys::fork(libc::CLONE_NEWUSER | libc::CLONE_NEWPID, init) };
        blocked.restore();
        Ok(Self {
            pid: pid.map_err(userns::refusal)?,
            channel,
            network: Network::new(network),
            recording: None,
            finished: false,
            has_landlock: abi >= FIRST_USABLE_ABI,
            relays: Relays::default(),
        })
    }

    /// The sandbox's pid 1, for [`crate::pause`].
    pub fn init(&self) -> Result<ProcessId> {
        ProcessId::of(self.pid.as_raw_pid().cast_unsigned())
    }

    /// Makes sockets in the sandbox's network, from now until the run ends.
    pub fn network(&self) -> Network {
        self.network.clone()
    }

    /// Gives the run a write broker, which keeps its records in a new `directory`. Call it before
    /// the opening checkpoint is taken, and only if [`crate::why_no_broker`] has no objection.
    ///
    /// The broker asks its [`sandkeep_journal::Question`]s on the socket that this returns.
    pub fn record_writes(
        &mut self,
        workspace: &HostPath,
        roots: Vec<HostPath>,
        directory: &Directory,
    ) -> Result<UnixStream> {
        let (recording, socket) = Recording::create(workspace, roots, directory)?;
        let (ours, theirs) = UnixStream::pair().cannot(|| "create a socket")?;
        self.recording = Some((recording, [socket, theirs.into()]));
        Ok(ours)
    }

    /// Builds the sandbox around this process's standard streams. The command does not start yet.
    pub fn prepare(self, plan: ConfinementPlan) -> Result<Prepared> {
        self.build(plan)?.guard(Vec::new(), BrokerRules::default())
    }

    /// The first half of [`Self::prepare`]. It goes on in the background.
    pub fn build(mut self, plan: ConfinementPlan) -> Result<Building> {
        if plan.argv.is_empty() {
            return Err(Error::usage("there is no command to run"));
        }
        let cgroup = Cgroup::for_limits(&plan.limits)?;
        let streams = [stdin(), stdout(), stderr()];
        let is_terminal = streams.map(isatty);
        let relayed = (!self.has_landlock).then(|| self.relays.replace(streams)).transpose();
        let relayed = relayed.cannot(|| "pass the standard streams to the command")?;
        let streams = relayed.as_ref().map_or(streams, |all| all.each_ref().map(AsFd::as_fd));
        let plain = streams.into_iter().zip(is_terminal).filter(|(_, is_terminal)| !is_terminal);
        let (recording, sockets) = self.recording.take().unzip();
        let others =
            sockets.iter().flatten().map(AsFd::as_fd).chain(cgroup.iter().map(AsFd::as_fd));
        let fds: Vec<_> = plain.map(|(fd, _)| fd).chain(others).collect();
        self.channel
            .order(&Order::Prepare { plan: Box::new(plan), is_terminal, recording }, &fds)?;
        Ok(Building { launcher: self, cgroup, is_terminal })
    }
}

/// A sandbox that waits for its last guards.
pub struct Building {
    // Dropped first: a cgroup can be removed only when it is empty.
    launcher: Launcher,
    cgroup: Option<Cgroup>,
    is_terminal: [bool; 3],
}

impl Building {
    /// No guard may be at or above one of the plan's. `protection` is for the write broker.
    pub fn guard(self, guards: Vec<MountGuard>, protection: BrokerRules) -> Result<Prepared> {
        self.launcher
            .channel
            .order(&Order::Guard { guards, protection: Box::new(protection) }, &[])?;
        let mut feeds = Vec::new();
        loop {
            let (report, mut fds) = self.launcher.channel.report()?;
            match (report, fds.pop()) {
                (Report::Feed(target), Some(directory)) => feeds.push((target, directory)),
                (Report::Ready { notes }, master) => {
                    let terminal =
                        master.map(|fd| Terminal::new(fd, self.is_terminal)).transpose()?;
                    let Self { launcher, cgroup, .. } = self;
                    return Ok(Prepared { launcher, cgroup, terminal, feeds, notes });
                }
                (report, _) => return Err(unexpected(&report)),
            }
        }
    }
}

pub(crate) fn unexpected(report: &Report) -> Error {
    Error::failed(format!("the sandbox's first process answered out of turn: {report:?}"))
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if self.finished {
            // Its exit takes the kernel milliseconds, for watches and namespaces. Nobody need wait.
            let _ = waitpid(Some(self.pid), WaitOptions::NOHANG);
        } else {
            // Pid 1 can be reaped only after every process in its namespace.
            let _ = kill_process(self.pid, Signal::KILL);
            let _ = sys::wait_for(self.pid);
        }
    }
}

/// A finished sandbox whose command has not started.
pub struct Prepared {
    // Dropped first: a cgroup can be removed only when it is empty.
    launcher: Launcher,
    #[expect(dead_code, reason = "held for its removal")]
    cgroup: Option<Cgroup>,
    terminal: Option<Terminal>,
    feeds: Vec<(HostPath, OwnedFd)>,
    notes: Vec<String>,
}

impl Prepared {
    /// The directory of the feed at `target`.
    pub fn feed(&self, target: &Path) -> Option<OwnedFd> {
        self.feeds.iter().find(|(path, _)| **path == *target)?.1.try_clone().ok()
    }

    /// See [`Launcher::network`].
    pub fn network(&self) -> Network {
        self.launcher.network()
    }

    /// Where the sandbox differs from the plan in a way that is safe but worth saying.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Starts the command, and returns when it has ended and every process in the sandbox is dead.
    ///
    /// Meanwhile it relays the terminal and passes signals on. Afterwards the first SIGINT, SIGTERM,
    /// SIGHUP or SIGQUIT of each kind is still swallowed, so that a Ctrl-C which was meant for the
    /// command does not cut the caller's clean-up short.
    pub fn run(self) -> Result<Outcome> {
        self.run_with(None)
    }

    /// The same, and it puts each of `questions` to the user.
    pub fn run_with(mut self, questions: Option<crate::Questions>) -> Result<Outcome> {
        let outcome = supervise::run(&self.launcher.channel, self.terminal.take(), questions)?;
        self.launcher.finished = true;
        Ok(outcome)
    }
}
