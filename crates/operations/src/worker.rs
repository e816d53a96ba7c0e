//! A worker: a `sandkeep` process that does one piece of work for its parent.
//!
//! A sandbox can be made only by a process with one thread. So every run but that of a plain
//! `sandkeep run` has a worker as its supervisor. A node also starts one for each operation that a
//! client elsewhere needs done there. The worker sends a public key over its control socket, gets its
//! work sealed with that key, and sends [`Message`]s back.

use std::cell::RefCell;
use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;

use rustix::process::{Signal, getpid, ioctl_tiocsctty, kill_process, setsid};
use sandkeep_client::{Client, environment};
use sandkeep_config::{CALLER_ACCESS, GATEWAY_URL};
use sandkeep_console::{Console, Size, connect_to_parent, spawn_worker};
use sandkeep_journal::{read_frame, write_frame};
use sandkeep_protocol::{decode, encode};
use sandkeep_sealing::{KeyPair, seal};
use sandkeep_supervisor::{Publish, Report, RunObserver, Supervisor};
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId, some_of};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::agent::{self, AgentSandbox};
use crate::archive::{self, Location, Target};
use crate::caller::Caller;
use crate::launch::{self, RunRequest};
use crate::on_node::Task;
use crate::signals::{Interrupts, status_after, wait_or_stop};
use crate::{Observer, Session, block_on, daemon, hosted, ports};

#[derive(Serialize, Deserialize)]
pub(crate) enum Work {
    Run(RunRequest),
    /// Start a detached run, under a worker of its own.
    Detach(RunRequest, Option<Size>),
    /// A plan's step that puts this prompt to an agent.
    AgentStep {
        request: RunRequest,
        prompt: String,
        caller: Caller,
    },
    /// Offer these ports of a run on another node on this machine's loopback, until the run ends.
    Forward {
        run: RunId,
        wanted: Vec<Publish>,
        ports: Vec<u16>,
    },
    /// Write an archive to stdout.
    Pack {
        from: Location,
        name: Option<OsString>,
    },
    /// Read one from stdin.
    Unpack(Target),
    Task(Task),
}

/// How a worker stands to whoever gave it its work.
#[derive(Serialize, Deserialize)]
pub(crate) enum Standing {
    /// It ends with its parent.
    Child,
    /// The same, for a client on another machine. It works in the first of these directories that exists.
    Remote(Vec<HostPath>),
    /// Its parent leaves once the work has started. What it prints is recorded in `output`.
    Detached { output: Option<HostPath>, terminal: Option<Size> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub work: Work,
    pub standing: Standing,
}

/// From a worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    Key(ByteBuf),
    /// Only from one that is detached. The others have a stderr for that.
    Note(String),
    Published {
        port: u16,
        address: SocketAddr,
    },
    /// From here on it reads its stdin.
    Started,
    Done(Result<ByteBuf>),
}

/// Bytes from a worker that do not make a whole message yet.
#[derive(Default)]
pub(crate) struct Inbox(pub Vec<u8>);

impl Inbox {
    pub fn next(&mut self) -> Result<Option<Message>> {
        let mut rest = self.0.as_slice();
        let message = read_frame(&mut rest).map_err(|cause| {
            Error::io("understand a worker", cause)
                .hint("use the same version of Sandkeep on both sides")
        })?;
        let length = message.as_ref().map_or(0, |_| self.0.len() - rest.len());
        self.0.drain(..length);
        Ok(message)
    }
}

impl Assignment {
    /// The bytes to send to the worker that has `key`.
    pub fn sealed_for(&self, key: &[u8]) -> Result<Vec<u8>> {
        let (sealed, mut frame) = (ByteBuf::from(seal(key, encode(self)?)?), Vec::new());
        write_frame(&mut frame, &sealed).map(|()| frame).cannot(|| "give a worker its task")
    }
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

/// A worker on this machine, whose result is an `R`. Unless it is detached, it ends when this is
/// dropped or this process dies.
pub struct Worker<R> {
    pub process: Child,
    socket: ControlSocket,
    result: PhantomData<R>,
}

struct ControlSocket(tokio::net::UnixStream, Inbox);

impl ControlSocket {
    async fn next(&mut self) -> Result<Option<Message>> {
        loop {
            if let Some(message) = self.1.next()? {
                return Ok(Some(message));
            } else if !matches!(self.0.read_buf(&mut self.1.0).await, Ok(1..)) {
                return Ok(None);
            }
        }
    }
}

pub(crate) fn no_result(status: u8) -> Error {
    if Interrupts::ALL.iter().any(|signal| status_after(signal.as_raw()) == status) {
        return Error::failed("interrupted");
    }
    Error::failed(format!(
        "Sandkeep's worker process ended with status {status} before it had finished"
    ))
    .hint("`sandkeep log` shows how far it came")
}

impl<R: DeserializeOwned> Worker<R> {
    pub(crate) async fn start(
        client: &Client,
        assignment: Assignment,
        streams: Streams,
    ) -> Result<Self> {
        Self::start_after(client, assignment, streams, async |_| Ok(())).await
    }

    /// The worker gets its task only once `announce` has made its process known.
    pub(crate) async fn start_after(
        client: &Client,
        assignment: Assignment,
        streams: Streams,
        announce: impl AsyncFnOnce(&Child) -> Result<()>,
    ) -> Result<Self> {
        let mut command = Command::new(daemon::own_program());
        command
            .envs(client.variables())
            .stdin(streams.stdin)
            .stdout(streams.stdout)
            .stderr(streams.stderr);
        command.env_remove(CALLER_ACCESS);
        if !client.is_through_gateway() {
            command.env_remove(GATEWAY_URL);
        }
        if !client.is_clustered() {
            command.env_remove("SANDKEEP_NATS_URL");
        }
        let (process, socket) = spawn_worker(command).await?;
        let mut socket = ControlSocket(socket, Inbox::default());
        let Some(Message::Key(key)) = socket.next().await? else {
            return Err(Error::failed("a worker died as it started"));
        };
        announce(&process).await?;
        socket
            .0
            .write_all(&assignment.sealed_for(&key)?)
            .await
            .cannot(|| "give a worker its task")?;
        Ok(Self { process, socket, result: PhantomData })
    }

    /// Waits for its result. If `stop` comes first, it is told to end with that signal.
    pub async fn finish(
        mut self,
        observer: &dyn Observer,
        stop: impl Future<Output = Signal>,
    ) -> Result<R> {
        let listen = async {
            loop {
                match self.socket.next().await? {
                    Some(Message::Published { port, address }) => observer.published(port, address),
                    Some(Message::Done(result)) => return result.map(Some),
                    Some(_) => {}
                    None => return Ok(None),
                }
            }
        };
        let (result, status) = tokio::join!(listen, wait_or_stop(&mut self.process, stop));
        let status = status?;
        decode(&result?.ok_or_else(|| no_result(status))?)
    }
}

/// Returns once the work has started, with the ports that it has published. It goes on whatever
/// becomes of this process.
pub(crate) async fn detach(
    session: Session<'_>,
    assignment: Assignment,
    stdin: Stdio,
) -> Result<Vec<(u16, SocketAddr)>> {
    let streams = Streams { stdin, stdout: Stdio::null(), stderr: Stdio::null() };
    let mut socket = Worker::<()>::start(session.client, assignment, streams).await?.socket;
    let mut published = Vec::new();
    loop {
        match socket.next().await? {
            Some(Message::Note(note)) => session.observer.note(&note),
            Some(Message::Published { port, address }) => published.push((port, address)),
            Some(Message::Started) => return Ok(published),
            Some(Message::Done(Err(error))) => return Err(error),
            _ => return Err(Error::failed("the command ended before it had started")),
        }
    }
}

/// A worker's observer. What its parent needs goes there, and the rest to the worker's own stderr.
struct Parent<'a> {
    socket: RefCell<Option<UnixStream>>,
    is_detached: bool,
    stderr: &'a dyn Observer,
}

impl Parent<'_> {
    /// Returns whether the parent is still there.
    fn tell(&self, message: &Message) -> bool {
        self.socket.borrow_mut().as_mut().is_some_and(|socket| write_frame(socket, message).is_ok())
    }
}

impl RunObserver for Parent<'_> {
    fn note(&self, text: &str) {
        if !(self.is_detached && self.tell(&Message::Note(text.into()))) {
            self.stderr.note(text);
        }
    }

    fn published(&self, port: u16, address: SocketAddr) {
        self.tell(&Message::Published { port, address });
    }

    fn starting(&self) {
        self.stderr.starting();
        self.tell(&Message::Started);
        self.socket.borrow_mut().take_if(|_| self.is_detached);
    }
}

impl Observer for Parent<'_> {
    fn ended(&self, request: &RunRequest, report: &Report) {
        self.stderr.ended(request, report);
    }

    fn failed(&self, error: &Error) {
        self.stderr.failed(error);
    }

    fn answered(&self, text: &str) -> Result<()> {
        self.stderr.answered(text)
    }
}

/// The whole life of a worker. Call it first thing, with one thread.
pub fn serve(socket_name: &str, stderr: &dyn Observer) -> Result<()> {
    sandkeep_confine::close_inherited_descriptors();
    let (keys, action) = (KeyPair::new()?, || "hear from the process that started this one");
    let mut socket = connect_to_parent(socket_name).cannot(action)?;
    write_frame(&mut socket, &Message::Key(keys.public.clone().into())).cannot(action)?;
    let sealed: Option<ByteBuf> = read_frame(&mut socket).cannot(action)?;
    let Assignment { work, standing } = decode(&keys.open(&sealed.unwrap_or_default())?)
        .map_err(|error| error.hint("use the same version of Sandkeep on both sides"))?;

    // A gateway's user names no directory of the node's.
    let standing = match env::var_os(CALLER_ACCESS) {
        Some(_) => Standing::Remote(vec![HostPath::new("/")?]),
        None => standing,
    };
    let is_detached = matches!(standing, Standing::Detached { .. });
    let lifeline = (!is_detached).then(|| socket.try_clone()).transpose().cannot(action)?;
    let parent = Parent { socket: RefCell::new(Some(socket)), is_detached, stderr };
    let (console, result) = match standing.take_up() {
        Ok(console) => (console.clone(), work.perform(console, lifeline, &parent)),
        Err(error) => (None, Err(error)),
    };
    if !parent.tell(&Message::Done(result.clone().map(Into::into)))
        && let Err(error) = result
    {
        stderr.failed(&error);
    }
    console.inspect(|console| console.flush());
    Ok(())
}

impl Standing {
    fn take_up(self) -> Result<Option<Arc<Console>>> {
        match self {
            Self::Child => return Ok(None),
            Self::Detached { output: Some(output), terminal } => {
                return Console::take_over(&output, terminal).map(Some);
            }
            Self::Detached { .. } => {}
            Self::Remote(directories) => {
                if !directories.iter().any(|one| env::set_current_dir(one).is_ok()) {
                    return Err(Error::not_found(format!(
                        "the node {} has no {}",
                        environment()?.node,
                        some_of(&directories)
                    ))
                    .hint("name a sandbox with `-n`, or start from a directory that it has"));
                }
            }
        }
        setsid().cannot(|| "start a session")?;
        if io::stdin().is_terminal() {
            ioctl_tiocsctty(io::stdin()).cannot(|| "take the terminal")?;
        }
        Ok(None)
    }
}

impl Work {
    /// This process is killed when `lifeline` closes.
    fn perform(
        self,
        console: Option<Arc<Console>>,
        lifeline: Option<UnixStream>,
        observer: &dyn Observer,
    ) -> Result<Vec<u8>> {
        let supervisor =
            matches!(self, Self::Run(_)).then(|| Supervisor::fork().with_console(console.clone()));
        console.as_ref().map(Console::start).transpose()?;
        if let Some(mut lifeline) = lifeline {
            let end_with_the_parent = move || {
                let _ = lifeline.read(&mut [0]);
                let _ = kill_process(getpid(), Signal::KILL);
            };
            std::thread::Builder::new().spawn(end_with_the_parent).cannot(|| "start a thread")?;
        }
        block_on(async {
            let client = &daemon::connect(environment()?).await?;
            let session = Session { client, workspace: None, observer };
            let work = match env::var_os(CALLER_ACCESS) {
                Some(access) => hosted::checked(client, self, access == "write").await?,
                None => self,
            };
            match work {
                Self::Run(request) => {
                    let supervisor =
                        supervisor.ok_or_else(|| Error::failed("no supervisor was made"))?;
                    encode(&launch::run(session, supervisor, request).await?)
                }
                Self::Detach(request, terminal) => {
                    encode(&launch::detach_here(session, request, terminal).await?)
                }
                Self::AgentStep { request, prompt, caller } => encode(
                    &agent::step(session, AgentSandbox { client, request, caller }, prompt).await?,
                ),
                Self::Forward { run, wanted, ports } => {
                    encode(&ports::forward_until_ended(session, run, &wanted, &ports).await?)
                }
                Self::Pack { from, name } => encode(&archive::pack(
                    &from,
                    name.as_deref(),
                    &mut |_| true,
                    archive::standard(io::stdout())?,
                )?),
                Self::Unpack(target) => {
                    let (room, _turn) = hosted::room_in(client, &target.place.top).await?;
                    observer.starting();
                    encode(&archive::unpack(archive::standard(io::stdin())?, &target, room)?)
                }
                Self::Task(task) => task.perform(session).await,
            }
        })
    }
}
