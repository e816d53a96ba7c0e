//! Having a worker on another node do something, with this process's streams relayed to it.

use std::env;
use std::io::{self, IsTerminal};
use std::time::Duration;

use rustix::process::{Signal, getpgrp, getpid, kill_process};
use rustix::termios::tcgetpgrp;
use sandkeep_client::Client;
use sandkeep_console::{RawMode, Size, cancellable_stdin, terminal_size};
use sandkeep_protocol::decode;
use sandkeep_protocol::streams::{
    Channel, MAX_PART, Notice, NotifyStream, OpenStream, Peer, ReadStream, StreamOutput, Terminal,
    WriteStream,
};
use sandkeep_types::{ErrorKind, HostPath, Result, StreamId};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::Session;
use crate::signals::Interrupts;
use crate::worker::{Assignment, Inbox, Message, Standing, Work, no_result};

/// For a bus that is electing a leader.
const PATIENCE: Duration = Duration::from_secs(15);
const STILL_HERE: Duration = Duration::from_secs(4);

/// A gateway may have hundreds of connections.
const CONNECTION_PART: usize = 64 << 10;

/// This side of a byte stream to a worker or a port on the client's node.
pub struct Stream {
    client: Client,
    id: StreamId,
}

impl Stream {
    pub async fn open(client: &Client, peer: Peer) -> Result<Self> {
        let id = StreamId::random()?;
        client
            .call(OpenStream { stream: id, peer })
            .await
            .map(|()| Self { client: client.clone(), id })
    }

    async fn read(&self, part: u64, close_stdout: bool) -> Result<StreamOutput> {
        self.client.insist(ReadStream { stream: self.id, part, close_stdout }, PATIENCE).await
    }

    async fn write(&self, channel: Channel, part: u64, bytes: Vec<u8>) -> Result<()> {
        self.client
            .insist(WriteStream { stream: self.id, channel, part, bytes: bytes.into() }, PATIENCE)
            .await
    }

    /// Copies `input` to the peer's stdin, until either ends.
    async fn feed(&self, mut input: impl AsyncRead + Unpin, part_size: usize) {
        // More is read while a part is on its way, so that the parts are large.
        let (mut ahead, mut read) = tokio::io::duplex(part_size);
        let read_ahead = async move {
            tokio::io::copy_buf(
                &mut tokio::io::BufReader::with_capacity(part_size, &mut input),
                &mut ahead,
            )
            .await
        };
        let send = async move {
            for part in 0.. {
                let mut bytes = Vec::with_capacity(part_size);
                let _ = read.read_buf(&mut bytes).await;
                if self.write(Channel::Stdin, part, bytes).await.is_err() {
                    break;
                }
            }
        };
        let _ = tokio::join!(read_ahead, send);
    }

    /// Carries bytes both ways between a connection and the peer, until the peer closes.
    pub async fn relay(self, visitor: impl AsyncRead + AsyncWrite) {
        let (from, mut to) = tokio::io::split(visitor);
        let answers = async {
            for part in 0.. {
                match self.read(part, false).await {
                    Ok(StreamOutput { chunk: Some((_, bytes)), .. })
                        if to.write_all(&bytes).await.is_ok() => {}
                    Ok(StreamOutput { chunk: None, exit_code: None }) => {}
                    _ => break,
                }
            }
            let _ = to.shutdown().await;
        };
        let requests = async {
            self.feed(from, CONNECTION_PART).await;
            std::future::pending().await
        };
        self.open_during(async {
            tokio::select! { () = answers => {}, never = requests => never }
        })
        .await;
    }

    async fn notify(&self, notice: Notice) {
        let _ = self.client.call(NotifyStream { stream: self.id, notice }).await;
    }

    /// Keeps the stream open until `work` has ended, and then closes it.
    async fn open_during<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        let remind = async {
            loop {
                tokio::time::sleep(STILL_HERE).await;
                self.notify(Notice::StillHere).await;
            }
        };
        let result = tokio::select! { result = &mut work => result, never = remind => never };
        let _ = tokio::time::timeout(STILL_HERE, self.notify(Notice::Close)).await;
        result
    }
}

/// What of this process a remote worker gets. Its stderr always comes to this process's.
pub struct Relay<'a> {
    pub input: Box<dyn AsyncRead + Unpin>,
    pub output: Box<dyn AsyncWrite + Unpin>,
    pub terminal: Option<Terminal>,
    /// Signals that would end this process go to the worker instead.
    pub signals: bool,
    /// Hears of each port that the worker has published on its node, in place of the observer.
    pub on_published: Option<&'a dyn Fn(u16) -> Result<()>>,
}

impl Relay<'_> {
    pub fn quiet() -> Self {
        Self {
            input: Box::new(tokio::io::empty()),
            output: Box::new(tokio::io::stderr()),
            terminal: None,
            signals: false,
            on_published: None,
        }
    }

    pub fn interruptible() -> Self {
        Self { signals: true, ..Self::quiet() }
    }

    /// The worker gets a terminal if stdin and stdout are one here.
    pub fn everything() -> Self {
        let output = Box::new(tokio::io::stdout());
        // To read its terminal would stop a job in the background.
        if tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp()) {
            return Self { output, ..Self::interruptible() };
        }
        let is_interactive = io::stdin().is_terminal() && io::stdout().is_terminal();
        let size = is_interactive.then(|| terminal_size().unwrap_or(Size::USUAL));
        let terminal =
            size.map(|size| Terminal { size, is_stderr_too: io::stderr().is_terminal() });
        Self { input: cancellable_stdin(), output, terminal, ..Self::interruptible() }
    }
}

pub async fn perform<R: DeserializeOwned>(
    session: Session<'_>,
    work: Work,
    relay: Relay<'_>,
) -> Result<R> {
    let Relay { input, mut output, terminal, signals, on_published } = relay;
    let here = env::current_dir().ok().and_then(|here| HostPath::new(here).ok());
    let standing = Standing::Remote(here.into_iter().chain(session.workspace.cloned()).collect());
    let assignment = Assignment { work, standing };
    let interrupts = signals.then(Interrupts::catch).transpose()?;
    let stream =
        &Stream::open(session.client, Peer::Worker { terminal, reads_only: false }).await?;
    let started = Notify::new();

    let listen = async {
        let (mut inbox, mut result, mut _raw_mode) = (Inbox::default(), None, None);
        let (mut part, mut is_output_closed) = (0, false);
        loop {
            let StreamOutput { chunk, exit_code } = stream.read(part, is_output_closed).await?;
            match chunk {
                Some((Channel::Control, bytes)) => inbox.0.extend(bytes),
                Some((Channel::Stdout, bytes)) => {
                    is_output_closed = pass(&bytes, &mut output).await.is_err()
                }
                Some((_, bytes)) => drop(pass(&bytes, &mut tokio::io::stderr()).await),
                None => {}
            }
            while let Some(message) = inbox.next()? {
                match (message, on_published) {
                    (Message::Key(key), _) => {
                        for (part, bytes) in
                            (0..).zip(assignment.sealed_for(&key)?.chunks(MAX_PART))
                        {
                            stream.write(Channel::Control, part, bytes.into()).await?;
                        }
                    }
                    (Message::Note(note), _) => session.observer.note(&note),
                    (Message::Published { port, .. }, Some(on_published)) => on_published(port)?,
                    (Message::Published { port, address }, None) => {
                        session.observer.published(port, address)
                    }
                    (Message::Started, _) => {
                        session.observer.starting();
                        _raw_mode = terminal.map(|_| RawMode::enter()).transpose()?;
                        started.notify_one();
                    }
                    (Message::Done(done), _) => result = Some(done),
                }
            }
            if let Some(status) = exit_code {
                let result = result.unwrap_or_else(|| Err(no_result(status)));
                return decode(&result.map_err(|error| match error.kind {
                    ErrorKind::NotFound => error.context(format!("on {}", session.client.node())),
                    _ => error,
                })?);
            }
            part += 1;
        }
    };
    let talk = async {
        let feed = async {
            started.notified().await;
            stream.feed(input, MAX_PART).await;
        };
        tokio::join!(
            feed,
            pass_signals(stream, interrupts),
            pass_sizes(stream, terminal.is_some())
        );
        std::future::pending().await
    };
    stream
        .open_during(async {
            tokio::select! { result = listen => result, never = talk => never }
        })
        .await
}

async fn pass(bytes: &[u8], to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

async fn pass_signals(stream: &Stream, interrupts: Option<Interrupts>) {
    let Some(mut interrupts) = interrupts else { return };
    let Ok(mut stops) = signal(SignalKind::from_raw(Signal::TSTP.as_raw())) else { return };
    loop {
        tokio::select! {
            signal = interrupts.next() => stream.notify(Notice::Signal(signal.as_raw())).await,
            _ = stops.recv() => {
                stream.notify(Notice::Suspended).await;
                let _ = kill_process(getpid(), Signal::STOP);
            }
        }
    }
}

async fn pass_sizes(stream: &Stream, has_terminal: bool) {
    let mut resizes = has_terminal.then(|| signal(SignalKind::window_change()).ok()).flatten();
    while let Some(resizes) = &mut resizes {
        resizes.recv().await;
        if let Some(size) = terminal_size() {
            stream.notify(Notice::Resize(size)).await;
        }
    }
}
