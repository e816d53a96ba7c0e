//! The last steps, in the process that becomes the command: give up everything, then `exec`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::thread;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, Signal, chdir, getpid, setpgid, setrlimit};
use rustix::termios::tcsetpgrp;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set, set_no_new_privs};
use sandkeep_types::{Error, IoContext, Result, printable};

use super::broker::Broker;
use super::job::Job;
use super::landlock::Rules;
use super::limits::Watchdog;
use super::seccomp;
use super::streams::Streams;
use crate::channel::Channel;
use crate::signals::{self, Blocked};
use crate::{ConfinementPlan, End, sys, userns};

pub struct Command<'a> {
    pub plan: &'a ConfinementPlan,
    pub rules: Option<Rules>,
    pub watchdog: &'a Watchdog,
    pub blocked: &'a Blocked,
    /// The caller's limit, which pid 1 raised for itself.
    pub open_files: Rlimit,
    pub gate: Gate,
    /// Where the write broker waits for its listener.
    pub broker: Option<Channel>,
}

/// Holds the command's process back until the sandbox is to start.
pub struct Gate(PipeReader);

pub struct Opener(PipeWriter);

pub fn gate() -> Result<(Gate, Opener)> {
    let (reader, writer) = io::pipe().cannot(|| "create a pipe")?;
    Ok((Gate(reader), Opener(writer)))
}

impl Gate {
    /// Returns whether the command gets the keyboard.
    fn pass(mut self) -> Result<bool> {
        let mut foreground = [0];
        self.0.read_exact(&mut foreground).cannot(|| "wait for the start")?;
        Ok(foreground == [1])
    }
}

impl Opener {
    /// If the process has died, its status says why.
    pub fn open(mut self, foreground: bool) {
        let _ = self.0.write_all(&[foreground.into()]);
    }
}

impl Command<'_> {
    pub fn start(self, streams: Streams) -> Result<Job> {
        Job::start(streams, |streams, reporter| self.exec(streams, reporter))
    }

    /// Forks it from a thread that has taken on the broker's `rules`, as the broker's then do.
    pub fn start_brokered(
        self,
        streams: Streams,
        broker: &'static Broker,
        rules: Rules,
    ) -> Result<Job> {
        let start = || {
            let (ours, theirs) = Channel::pair().cannot(|| "create a socket")?;
            rules.enforce()?;
            let job = Self { broker: Some(theirs), ..self }.start(streams)?;
            broker.start(ours).map(|()| job)
        };
        let started = thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, start);
            let ended = thread.cannot(|| "start the write broker")?.join();
            ended.unwrap_or_else(|_| Err(Error::failed("the write broker did not start")))
        });
        started.and_then(|job| broker.start_mounter().map(|()| job))
    }

    /// Returns only if the command did not start, having told `reporter` why.
    fn exec(self, streams: &Streams, mut reporter: File) -> i32 {
        let plan = self.plan;
        let failure: Result<End> =
            self.confine(streams, &reporter).map(|()| exec(&plan.argv, &plan.env));
        let _ = reporter.write_all(&rmp_serde::to_vec(&failure).unwrap_or_default());
        125
    }

    fn confine(self, streams: &Streams, reporter: &File) -> Result<()> {
        self.watchdog.join()?;
        drop_capabilities()?;
        set_no_new_privs(true).cannot(|| "give up new privileges")?;
        self.rules.map(Rules::enforce).transpose()?;
        seccomp::enforce().cannot(|| "install the seccomp filter")?;
        if let Some(broker) = self.broker {
            let listener = seccomp::Filter::for_writes().listen();
            let sent = listener.and_then(|listener| broker.send(&(), &[listener.as_fd()]));
            sent.cannot(|| "hand the command's writes to the broker")?;
        }
        take_streams(streams, self.gate.pass()?)?;
        // Close-on-exec is too late: a path through /proc/self/fd is followed before it acts.
        sys::close_all_but(3, [reporter.as_fd()]);
        setrlimit(Resource::Nofile, self.open_files).cannot(|| "restore the open-file limit")?;
        chdir(&*self.plan.cwd).cannot(|| format!("enter {} in the sandbox", self.plan.cwd))?;
        self.blocked.restore();
        Ok(())
    }
}

pub fn take_streams(streams: &Streams, foreground: bool) -> Result<()> {
    // A group of its own under a parent in the same session, or Ctrl-Z would be discarded.
    setpgid(None, None).cannot(|| "start a process group")?;
    if let Some(terminal) = streams.terminal() {
        // These are how the command asks for the keyboard, and `$(…)` has them ignored.
        signals::set_default(Signal::TTIN);
        signals::set_default(Signal::TTOU);
        if foreground {
            // If it has just hung up, the supervisor is about to say so.
            let _ = tcsetpgrp(terminal, getpid());
        }
    }
    streams.install().cannot(|| "connect the standard streams")
}

fn drop_capabilities() -> Result<()> {
    // Root regains whatever is in the bounding set at every `exec`.
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            Err(Errno::INVAL) if bit > 0 => break,
            dropped => dropped.cannot(|| "empty the capability bounding set")?,
        }
    }
    userns::keep_capabilities(CapabilitySet::empty())
}

/// `std` searches the new `PATH`, and gives SIGPIPE, which Rust ignores, its default back.
pub fn of(argv: &[OsString], env: &[(OsString, OsString)]) -> std::process::Command {
    let mut command = std::process::Command::new(argv.first().cloned().unwrap_or_default());
    command.args(argv.iter().skip(1)).env_clear().envs(env.iter().cloned());
    command
}

pub fn exec(argv: &[OsString], env: &[(OsString, OsString)]) -> End {
    not_started(argv, of(argv, env).exec())
}

pub fn not_started(argv: &[OsString], cause: io::Error) -> End {
    let program = argv.first().map_or(OsStr::new(""), |program| program);
    let name = printable(&program.as_bytes()[..program.len().min(256)]);
    let is_path = program.as_bytes().contains(&b'/');
    match cause.kind() {
        io::ErrorKind::NotFound if is_path && Path::new(program).exists() => End::NotFound(
            Error::not_found(format!("{name}: its interpreter was not found in the sandbox"))
                .hint("check its `#!` line, or grant the interpreter with `--read PATH`"),
        ),
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            End::NotFound(Error::not_found(format!("{name}: command not found")).hint(
                "check the name; a program outside the workspace and the directories on PATH \
                 needs `--read PATH`",
            ))
        }
        io::ErrorKind::PermissionDenied => End::NotExecutable(
            Error::io(format!("execute {name}"), cause)
                .hint("it must be a file with the execute bit: `chmod +x` it"),
        ),
        _ => End::NotExecutable(Error::io(format!("execute {name}"), cause)),
    }
}
