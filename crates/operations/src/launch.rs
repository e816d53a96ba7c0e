//! Starting a run under a supervisor process of its own.
//!
//! A sandbox can be made only by a process with one thread. So every run but that of a plain
//! `sandkeep run` is `sandkeep supervise`, which gets its [`Request`] over a socket.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, io};

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, getppid, kill_process};
use sandkeep_client::{Client, own_program};
use sandkeep_config::FORWARDED;
use sandkeep_console::Size;
use sandkeep_devcontainer::Origin;
use sandkeep_journal::{read_frame, write_frame};
use sandkeep_protocol::container::Describe;
use sandkeep_protocol::runtime::{PrivateDir, Sandbox};
use sandkeep_protocol::supervisor::output_dir;
use sandkeep_supervisor::Job;
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};

/// The subcommand of `sandkeep` that is such a supervisor.
pub const COMMAND: &str = "supervise";
/// How long a process that is told to end has for that.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub job: Job,
    pub purpose: Purpose,
    /// The user named the sandbox, so the commands that are suggested to them must too.
    pub is_named: bool,
    pub detached: Option<Detached>,
}

/// What a run is part of, which decides what its supervisor says at the end.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Plain,
    /// Its sandbox is a fork that was made for it.
    NewFork,
    /// A plan is taken back as a whole.
    PlanStep,
}

#[derive(Serialize, Deserialize)]
pub struct Detached {
    pub output: HostPath,
    pub terminal: Option<Size>,
}

/// What the supervisor of a detached run tells its caller, who leaves at either of the last two.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    Note(String),
    Started,
    Failed(Error),
}

pub struct Streams {
    pub stdin: Stdio,
    pub stdout: Stdio,
    pub stderr: Stdio,
}

impl Streams {
    /// No input, and all output to this process's stderr.
    pub fn to_stderr() -> Self {
        Self { stdin: Stdio::null(), stdout: io::stderr().into(), stderr: Stdio::inherit() }
    }
}

/// A run that ends when this is dropped, or this process dies.
pub struct ChildRun {
    pub process: Child,
    line: UnixStream,
}

pub async fn start(client: &Client, request: &Request, streams: Streams) -> Result<ChildRun> {
    let (name, action) = (format!("sandkeep-{}", RunId::random()?), || "start a supervisor");
    let listen = || {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        listener.set_nonblocking(true).and_then(|()| tokio::net::UnixListener::from_std(listener))
    };
    let listener = listen().cannot(action)?;
    let mut command = Command::new(own_program());
    command.arg0("sandkeep").args([COMMAND, &name]).current_dir("/").env_remove(FORWARDED);
    command
        .envs(client.variables())
        .stdin(streams.stdin)
        .stdout(streams.stdout)
        .stderr(streams.stderr);
    let mut process = command.spawn().cannot(action)?;
    // To wait for the process would close this.
    let stdin = process.stdin.take();
    // Anybody on the machine can connect to such a name.
    let line = loop {
        let pid = process.id().map(u32::cast_signed);
        tokio::select! {
            _ = process.wait() => return Err(Error::failed("a supervisor died as it started")),
            accepted = listener.accept() => {
                let (line, _) = accepted.cannot(action)?;
                if line.peer_cred().is_ok_and(|peer| peer.pid() == pid) {
                    break line;
                }
            }
        }
    };
    process.stdin = stdin;
    let mut line = line.into_std().cannot(action)?;
    line.set_nonblocking(false).and_then(|()| write_frame(&mut line, request)).cannot(action)?;
    Ok(ChildRun { process, line })
}

/// The supervisor's side of [`start`].
pub fn receive(name: &str) -> Result<(Request, UnixStream)> {
    let receive = || {
        let mut line = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        if Some(socket_peercred(&line)?.pid) != getppid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        io::Result::Ok((read_frame(&mut line)?.ok_or(io::ErrorKind::UnexpectedEof)?, line))
    };
    receive().cannot(|| "hear which run to supervise")
}

/// Returns once the command has started. It goes on whatever becomes of this process.
pub async fn detach(
    client: &Client,
    mut request: Request,
    terminal: Option<Size>,
    on_note: impl Fn(&str),
) -> Result<RunId> {
    let run = *request.job.id.insert(RunId::random()?);
    let private = client.call(PrivateDir { sandbox: request.job.sandbox.id }).await?;
    let output = HostPath::new(output_dir(&private.path, run))?;
    request.detached = Some(Detached { output: output.clone(), terminal });
    let stdin = if terminal.is_some() { Stdio::null() } else { Stdio::inherit() };
    let streams = Streams { stdin, stdout: Stdio::null(), stderr: Stdio::null() };
    let ChildRun { mut line, .. } = start(client, &request, streams).await?;
    let error = loop {
        match tokio::task::block_in_place(|| read_frame(&mut line)) {
            Ok(Some(Progress::Note(note))) => on_note(&note),
            Ok(Some(Progress::Started)) => return Ok(run),
            Ok(Some(Progress::Failed(error))) => break error,
            _ => break Error::failed("the run's supervisor died as it started"),
        }
    };
    let _ = fs::remove_dir_all(&output);
    Err(error)
}

/// As a shell would report it.
pub fn exit_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)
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

/// Runs a devcontainer's lifecycle commands, confined. Any other sandbox has none.
pub async fn set_up(client: &Client, sandbox: &Sandbox) -> Result<()> {
    let state = client.call(Describe { sandbox: sandbox.id }).await?;
    if !matches!(state.map(|it| it.creation.definition.origin), Some(Origin::Devcontainer(_))) {
        return Ok(());
    }
    let job = Job { set_up: true, ..Job::new(sandbox.clone(), vec!["true".into()]) };
    let request = Request { job, purpose: Purpose::Plain, is_named: true, detached: None };
    let mut run = start(client, &request, Streams::to_stderr()).await?;
    let (name, status) =
        (&sandbox.name, wait_or_stop(&mut run.process, std::future::pending()).await?);
    if status == 0 {
        return Ok(());
    }
    Err(Error::failed(format!("{name} is kept, but its set-up failed with status {status}")).hint(
        format!(
            "lifecycle commands run under the policy; if they were denied a host, `sandkeep -n \
         {name} policy add PRESET` or `policy allow HOST`; then `sandkeep -n {name} rebuild`"
        ),
    ))
}
