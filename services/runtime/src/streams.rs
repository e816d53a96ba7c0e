//! Relaying bytes between a client on another machine and a worker or a published port here.
//!
//! What a worker is asked to do is sealed for it, so nothing here knows that.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use rustix::process::{Pid, Signal, kill_process};
use sandkeep_config::{CALLER_ACCESS, GATEWAY_URL};
use sandkeep_console::{connect_in, exit_code, open_terminal, set_size, spawn_worker};
use sandkeep_protocol::runs::ListPorts;
use sandkeep_protocol::streams::{
    Channel, MAX_PART, Notice, NotifyStream, OpenStream, Peer, ReadStream, StreamOutput, Terminal,
    WriteStream,
};
use sandkeep_protocol::users::PORTS_SOCKET;
use sandkeep_rpc::Link;
use sandkeep_types::{Error, IoContext, Result, RunId, SandboxId, StreamId, UserName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::Runtime;

const LONG_POLL: Duration = Duration::from_secs(1);
/// A client that is silent for this long is taken for dead. It outlasts a NATS election.
const LEASE: Duration = Duration::from_secs(20);
const SUSPENDED_LEASE: Duration = Duration::from_secs(24 * 60 * 60);
/// What a worker wrote before its end arrives within this, even if a child keeps the pipe open.
const LAST_BYTES: Duration = Duration::from_millis(200);

const MAX_USERS_WORKERS: usize = 64;
const MAX_USERS_CONNECTIONS: usize = 1024;

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

#[derive(Default)]
pub struct Streams(parking_lot::Mutex<HashMap<StreamId, Arc<Stream>>>);

struct Stream {
    caller: Option<UserName>,
    is_worker: bool,
    inputs: Vec<(Channel, Mutex<Input>)>,
    outputs: Mutex<Outputs>,
    notices: mpsc::UnboundedSender<Notice>,
}

struct Input {
    next_part: u64,
    writer: Option<Writer>,
}

struct Outputs {
    /// Those that have not ended. The first is read first.
    readers: Vec<(Channel, Reader)>,
    exit_code: watch::Receiver<Option<u8>>,
    is_worker: bool,
    /// The last reply, in case it was lost.
    last: Option<(u64, StreamOutput)>,
}

/// This node's ends of a peer's channels.
#[derive(Default)]
struct Ends {
    writers: Vec<(Channel, Writer)>,
    readers: Vec<(Channel, Reader)>,
    worker: Option<Child>,
    terminal: Option<OwnedFd>,
}

impl Streams {
    fn require_room(&self, link: &Link, is_worker: bool) -> Result<()> {
        let Some(user) = link.caller() else { return Ok(()) };
        let (most, what) = if is_worker {
            (MAX_USERS_WORKERS, "commands")
        } else {
            (MAX_USERS_CONNECTIONS, "connections")
        };
        let is_counted =
            |one: &&Arc<Stream>| one.caller.as_ref() == Some(user) && one.is_worker == is_worker;
        match self.0.lock().values().filter(is_counted).count() < most {
            true => Ok(()),
            false => Err(Error::refused(format!(
                "{user} has {most} {what} under way on this node, which is the limit"
            ))
            .hint("try again when one has ended")),
        }
    }

    fn get(&self, link: &Link, id: StreamId) -> Result<Arc<Stream>> {
        self.0
            .lock()
            .get(&id)
            .filter(|stream| link.may_see(stream.caller.as_ref()))
            .cloned()
            .ok_or_else(|| {
                Error::failed(
                "the node has ended the command: it lost touch with this machine, or was restarted",
            )
            .hint("the sandbox's `log` shows how far it came; `run --detach` outlasts both")
            })
    }
}

/// The `sandkeep` that was installed with this service.
pub fn sandkeep_beside() -> Option<std::path::PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name("sandkeep")).filter(|path| path.is_file())
}

impl Runtime {
    pub async fn open_stream(self: Arc<Self>, link: Link, call: OpenStream) -> Result<()> {
        let is_worker = matches!(call.peer, Peer::Worker { .. });
        self.streams.require_room(&link, is_worker)?;
        let Ends { writers, readers, worker, terminal } = match call.peer {
            Peer::Worker { terminal, reads_only } => {
                self.start_worker(&link, terminal, reads_only).await?
            }
            Peer::Hosted { sandbox } => self.connect_to_hosted(sandbox).await?,
            Peer::Port { run, port } => self.connect_to_port(&link, run, port).await?,
        };
        let (ended, exit_code) = watch::channel(None);
        let (notices, received) = mpsc::unbounded_channel();
        let input =
            |(channel, writer)| (channel, Mutex::new(Input { next_part: 0, writer: Some(writer) }));
        let stream = Stream {
            caller: link.caller().cloned(),
            is_worker,
            inputs: writers.into_iter().map(input).collect(),
            outputs: Mutex::new(Outputs {
                readers,
                exit_code,
                is_worker: worker.is_some(),
                last: None,
            }),
            notices,
        };
        // A repeat's own peer ends here, before it has been given anything.
        if let std::collections::hash_map::Entry::Vacant(room) =
            self.streams.0.lock().entry(call.stream)
        {
            room.insert(Arc::new(stream));
            let runtime = Arc::clone(&self);
            tokio::spawn(async move {
                obey(received, worker, terminal, ended).await;
                runtime.streams.0.lock().remove(&call.stream);
            });
        }
        Ok(())
    }

    async fn start_worker(
        &self,
        link: &Link,
        terminal: Option<Terminal>,
        reads_only: bool,
    ) -> Result<Ends> {
        let mut command = Command::new(sandkeep_beside().unwrap_or("sandkeep".into()));
        command.envs(self.environment.variables()).kill_on_drop(true);
        let access =
            link.caller().map(|_| (CALLER_ACCESS, if reads_only { "read" } else { "write" }));
        command.envs(link.variables()).envs(access).env_remove(GATEWAY_URL);
        let mut ends = Ends::default();
        ends.become_streams_of(&mut command, terminal).cannot(|| "make a worker's streams")?;
        let started = spawn_worker(command).await;
        let (worker, control) =
            started.map_err(|error| error.context(format!("on the node {}", link.node())))?;
        let (reader, writer) = control.into_split();
        ends.readers.insert(0, (Channel::Control, Box::new(reader)));
        ends.writers.push((Channel::Control, Box::new(writer)));
        Ok(Ends { worker: Some(worker), ..ends })
    }

    async fn connect_to_hosted(&self, sandbox: SandboxId) -> Result<Ends> {
        let (reader, writer) =
            connect_in(&self.private_dir_of(sandbox), PORTS_SOCKET).await?.into_split();
        Ok(Ends {
            writers: vec![(Channel::Stdin, Box::new(writer))],
            readers: vec![(Channel::Stdout, Box::new(reader))],
            ..Ends::default()
        })
    }

    async fn connect_to_port(self: &Arc<Self>, link: &Link, run: RunId, port: u16) -> Result<Ends> {
        let published = Arc::clone(self).list_ports(link.clone(), ListPorts { run }).await?;
        let published = published.into_iter().find(|one| one.port == port);
        let published = published
            .ok_or_else(|| Error::not_found(format!("run {run} has not published port {port}")))?;
        let connection = TcpStream::connect(published.address).await;
        let connection = connection.and_then(|it| it.set_nodelay(true).map(|()| it));
        let (reader, writer) = connection.cannot(|| format!("reach port {port}"))?.into_split();
        Ok(Ends {
            writers: vec![(Channel::Stdin, Box::new(writer))],
            readers: vec![(Channel::Stdout, Box::new(reader))],
            ..Ends::default()
        })
    }

    pub async fn write_stream(self: Arc<Self>, link: Link, call: WriteStream) -> Result<()> {
        let (stream, closed) =
            (self.streams.get(&link, call.stream)?, || Error::refused("that input is closed"));
        let (_, input) = stream
            .inputs
            .iter()
            .find(|(channel, _)| *channel == call.channel)
            .ok_or_else(closed)?;
        let Input { next_part, writer } = &mut *input.lock().await;
        if call.part == *next_part
            && let Some(open) = writer
        {
            *next_part += 1;
            if call.bytes.is_empty() || open.write_all(&call.bytes).await.is_err() {
                *writer = None;
            }
        }
        writer.as_ref().map(drop).ok_or_else(closed)
    }

    pub async fn read_stream(
        self: Arc<Self>,
        link: Link,
        call: ReadStream,
    ) -> Result<StreamOutput> {
        let stream = self.streams.get(&link, call.stream)?;
        let mut outputs = stream.outputs.lock().await;
        if let Some((_, output)) = outputs.last.as_ref().filter(|(part, _)| *part == call.part) {
            return Ok(output.clone());
        }
        outputs.readers.retain(|(channel, _)| !(call.close_stdout && *channel == Channel::Stdout));
        let output = outputs.next().await;
        outputs.last = Some((call.part, output.clone()));
        Ok(output)
    }

    pub async fn notify_stream(self: Arc<Self>, link: Link, call: NotifyStream) -> Result<()> {
        let _ = self.streams.get(&link, call.stream)?.notices.send(call.notice);
        Ok(())
    }
}

impl Ends {
    fn become_streams_of(
        &mut self,
        command: &mut Command,
        terminal: Option<Terminal>,
    ) -> io::Result<()> {
        match terminal {
            Some(Terminal { size, is_stderr_too }) => {
                let (master, slave) = open_terminal(size)?;
                let writer = pipe::Sender::from_owned_fd_unchecked(master.try_clone()?)?;
                let reader = pipe::Receiver::from_owned_fd_unchecked(master.try_clone()?)?;
                self.writers.push((Channel::Stdin, Box::new(writer)));
                self.readers.push((Channel::Stdout, Box::new(reader)));
                self.terminal = Some(master);
                command.stdin(slave.try_clone()?).stdout(slave.try_clone()?);
                command.stderr(if is_stderr_too {
                    slave.into()
                } else {
                    self.output(Channel::Stderr)?
                });
            }
            None => {
                let (theirs, ours) = large_pipe()?;
                self.writers
                    .push((Channel::Stdin, Box::new(pipe::Sender::from_owned_fd(ours.into())?)));
                command
                    .stdin(theirs)
                    .stdout(self.output(Channel::Stdout)?)
                    .stderr(self.output(Channel::Stderr)?);
            }
        }
        Ok(())
    }

    fn output(&mut self, channel: Channel) -> io::Result<Stdio> {
        let (ours, theirs) = large_pipe()?;
        self.readers.push((channel, Box::new(pipe::Receiver::from_owned_fd(ours.into())?)));
        Ok(theirs.into())
    }
}

/// It fills while a part is on its way, so that each round trip carries a whole one.
fn large_pipe() -> io::Result<(io::PipeReader, io::PipeWriter)> {
    io::pipe().inspect(|(reader, _)| _ = rustix::pipe::fcntl_setpipe_size(reader, MAX_PART))
}

/// Acts on the client's notices until it closes the stream or falls silent.
async fn obey(
    mut notices: mpsc::UnboundedReceiver<Notice>,
    mut worker: Option<Child>,
    terminal: Option<OwnedFd>,
    ended: watch::Sender<Option<u8>>,
) {
    let mut lease = LEASE;
    loop {
        let pid = worker.as_ref().and_then(|worker| Pid::from_raw(worker.id()?.cast_signed()));
        let notice = tokio::select! {
            Some(status) = async { Some(worker.as_mut()?.wait().await) } => {
                ended.send_replace(Some(status.map_or(u8::MAX, exit_code)));
                worker = None;
                continue;
            }
            notice = timeout(lease, notices.recv()) => notice.ok().flatten(),
        };
        lease = if matches!(notice, Some(Notice::Suspended)) { SUSPENDED_LEASE } else { LEASE };
        match notice {
            None | Some(Notice::Close) => return,
            Some(Notice::StillHere | Notice::Suspended) => {}
            Some(Notice::Resize(size)) => terminal.iter().for_each(|it| _ = set_size(it, size)),
            Some(Notice::Signal(number)) => {
                pid.zip(Signal::from_named_raw(number))
                    .inspect(|(pid, signal)| _ = kill_process(*pid, *signal));
            }
        }
    }
}

impl Outputs {
    async fn next(&mut self) -> StreamOutput {
        loop {
            let exit_code = *self.exit_code.borrow_and_update();
            if self.readers.is_empty() && (exit_code.is_some() || !self.is_worker) {
                return StreamOutput { chunk: None, exit_code: exit_code.or(Some(0)) };
            }
            let (at, bytes) = tokio::select! {
                biased;
                read = read_any(&mut self.readers) => read,
                Ok(()) = self.exit_code.changed(), if exit_code.is_none() => continue,
                () = sleep(if exit_code.is_some() { LAST_BYTES } else { LONG_POLL }) => {
                    return StreamOutput { chunk: None, exit_code };
                }
            };
            if bytes.is_empty() {
                self.readers.remove(at);
                continue;
            }
            let channel = self.readers[at].0;
            // One that never runs dry must not starve the others.
            if channel != Channel::Control {
                self.readers[at..].rotate_left(1);
            }
            return StreamOutput { chunk: Some((channel, bytes.into())), exit_code: None };
        }
    }
}

/// The place of the first reader that has something, and its bytes. None means that it has ended.
async fn read_any(readers: &mut [(Channel, Reader)]) -> (usize, Vec<u8>) {
    if readers.is_empty() {
        return std::future::pending().await;
    }
    let reads = readers.iter_mut().map(|(_, reader)| {
        Box::pin(async {
            let mut bytes = Vec::with_capacity(MAX_PART);
            let _ = reader.read_buf(&mut bytes).await;
            bytes
        })
    });
    let (bytes, at, _) = select_all(reads).await;
    (at, bytes)
}
