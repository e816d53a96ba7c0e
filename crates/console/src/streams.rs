//! Taking the place of this process's terminal or pipes, and recording what comes out of them.

use std::fs::DirBuilder;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use sandkeep_execution::{Size, Stream};
use sandkeep_types::{Error, IoContext, Result};
use tokio::sync::watch;

use crate::Modes;
use crate::record::{MAX_CHUNK, Recorder};
use crate::terminal::{open_terminal, set_size};

/// An attached client shows that it is there at least this often.
const PRESENCE: Duration = Duration::from_secs(3);
/// More reads than empty a pipe or a terminal, so that the last ones end even if somebody writes on.
const LAST_READS: usize = 64;

/// The other end of this process's own stdout and stderr, and of its stdin if that is a terminal.
pub struct Console {
    /// A terminal's master, or two pipes.
    sources: Vec<(Stream, OwnedFd)>,
    state: Mutex<State>,
    end: watch::Sender<u64>,
}

struct State {
    recorder: Recorder,
    modes: Modes,
    last_attached: Option<Instant>,
}

impl Console {
    /// Leaves the caller's session and terminal. With a `terminal`, this process gets a new one of
    /// that size. Without, it keeps its stdin.
    pub fn take_over(directory: &Path, terminal: Option<Size>) -> Result<Arc<Self>> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        made.cannot(|| format!("create {}", directory.display()))?;
        rustix::process::setsid().cannot(|| "leave the terminal")?;
        let sources =
            terminal.map_or_else(pipes, new_terminal).cannot(|| "make the run's streams")?;
        let state = State {
            recorder: Recorder::new(directory.into()),
            modes: Modes::default(),
            last_attached: None,
        };
        Ok(Arc::new(Self { sources, state: Mutex::new(state), end: watch::Sender::new(0) }))
    }

    /// Starts the thread that records.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        let console = Arc::clone(self);
        let record = move || loop {
            let mut all: Vec<_> =
                console.sources.iter().map(|(_, fd)| PollFd::new(fd, PollFlags::IN)).collect();
            let _ = poll(&mut all, None);
            console.record();
        };
        std::thread::Builder::new().spawn(record).map(drop).cannot(|| "start a thread")
    }

    /// Records all that has been written so far.
    pub fn flush(&self) {
        (0..LAST_READS).all(|_| self.record());
    }

    /// Returns whether there was anything.
    fn record(&self) -> bool {
        let (mut state, mut buffer, mut has_read) = (self.state.lock(), [0; MAX_CHUNK], false);
        for (stream, source) in &self.sources {
            let Ok(length @ 1..) = rustix::io::read(source, &mut buffer) else { continue };
            has_read = true;
            // On a full disk the run goes on, and this part of its output is not kept.
            let _ = state.recorder.append(*stream, &buffer[..length]);
            if self.is_terminal() {
                let answers = state.modes.follow(&buffer[..length]);
                if !answers.is_empty()
                    && state.last_attached.is_none_or(|it| it.elapsed() > PRESENCE)
                {
                    let _ = rustix::io::write(source, &answers);
                }
            }
        }
        self.end.send_replace(state.recorder.end);
        has_read
    }

    pub fn is_terminal(&self) -> bool {
        self.sources.len() == 1
    }

    /// A real terminal now answers the program's questions.
    pub fn note_attached(&self) {
        self.state.lock().last_attached = Some(Instant::now());
    }

    /// The positions of the scrollback's two ends, and what to print before it.
    pub fn scrollback(&self) -> ([u64; 2], String) {
        let State { recorder, modes, .. } = &*self.state.lock();
        let start = recorder.recent();
        ([start, recorder.end], if start > 0 { modes.entering() } else { String::new() })
    }

    /// Returns once there is output past `position`.
    pub async fn output_after(&self, position: u64) {
        let _ = self.end.subscribe().wait_for(|end| *end > position).await;
    }

    /// Returns how many of `keys` the terminal has room for.
    pub fn send_keys(&self, keys: &[u8]) -> Result<usize> {
        match rustix::io::write(self.master()?, keys) {
            Err(Errno::AGAIN) => Ok(0),
            written => written.cannot(|| "type into the run's terminal"),
        }
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        set_size(self.master()?, size).cannot(|| "resize the run's terminal")
    }

    fn master(&self) -> Result<&OwnedFd> {
        match &*self.sources {
            [(_, master)] => Ok(master),
            _ => Err(Error::refused("the run has no terminal")),
        }
    }
}

fn new_terminal(size: Size) -> io::Result<Vec<(Stream, OwnedFd)>> {
    let (master, slave) = open_terminal(size)?;
    rustix::process::ioctl_tiocsctty(&slave)?;
    [dup2_stdin, dup2_stdout, dup2_stderr].into_iter().try_for_each(|replace| replace(&slave))?;
    Ok(vec![(Stream::Stdout, master)])
}

fn pipes() -> io::Result<Vec<(Stream, OwnedFd)>> {
    let redirect = |stream| {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        ioctl_fionbio(&reader, true)?;
        if stream == Stream::Stdout { dup2_stdout(writer) } else { dup2_stderr(writer) }?;
        Ok((stream, reader))
    };
    [Stream::Stdout, Stream::Stderr].into_iter().map(redirect).collect()
}
