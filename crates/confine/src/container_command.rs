//! The supervisor's handle on commands in a container.
//!
//! No descriptor of the host goes inside, where root could change its file's owner or mode. The
//! commands get pipes and a terminal of the container's, and threads here copy.

use std::io::{self, PipeReader};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use rustix::event::PollFlags;
use rustix::fs::fstat;
use rustix::io::{Errno, ioctl_fionread, read, write};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::isatty;
use sandkeep_types::{IoContext, Result};

use crate::channel::{Channel, Order, Report, Stream};
use crate::container_init::{Entry, Stay};
use crate::launcher::unexpected;
use crate::terminal::Terminal;
use crate::{Outcome, supervise, sys};

pub struct ContainerCommand {
    channel: Channel,
    terminal: Option<Terminal>,
    /// Each pipe, with the caller's stream that it stands for.
    input: Option<[OwnedFd; 2]>,
    outputs: Vec<[OwnedFd; 2]>,
}

/// Ends a command from another thread.
pub struct Stopper(UnixStream);

impl Stopper {
    pub fn stop(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

impl ContainerCommand {
    pub(crate) fn prepare(channel: Channel, entry: Entry) -> Result<Self> {
        let own = |fd| if isatty(fd) { Stream::Terminal } else { Stream::Pipe };
        let identity = |fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        let (streams, callers) = match entry.stay {
            // One pipe keeps the order of what goes to one place.
            Stay::Run
                if own(stdout()) == Stream::Pipe && identity(stdout()) == identity(stderr()) =>
            {
                ([own(stdin()), Stream::Pipe, Stream::Stdout], [stdin(), stdout(), stderr()])
            }
            Stay::Run => {
                let callers = [stdin(), stdout(), stderr()];
                (callers.map(own), callers)
            }
            Stay::Prelude => ([Stream::Null, Stream::Pipe, Stream::Stdout], [stderr(); 3]),
            Stay::Daemon => ([Stream::Null; 3], [stderr(); 3]),
        };
        channel.order(&Order::Enter { entry: Box::new(entry), streams }, &[])?;
        let mut fds = match channel.report()? {
            (Report::Ready { .. }, fds) => fds.into_iter(),
            (report, _) => return Err(unexpected(&report)),
        };
        let mut pipe = |index: usize| -> Result<_> {
            let Some(pipe) = (streams[index] == Stream::Pipe).then(|| fds.next()).flatten() else {
                return Ok(None);
            };
            Ok(Some([pipe, callers[index].try_clone_to_owned().cannot(|| "copy a descriptor")?]))
        };
        let (input, outputs) = (pipe(0)?, [pipe(1)?, pipe(2)?].into_iter().flatten().collect());
        let is_terminal = streams.map(|stream| stream == Stream::Terminal);
        let terminal = fds.next().map(|master| Terminal::new(master, is_terminal)).transpose()?;
        Ok(Self { channel, terminal, input, outputs })
    }

    pub fn stopper(&self) -> Result<Stopper> {
        let socket = self.channel.as_fd().try_clone_to_owned();
        Ok(Stopper(socket.cannot(|| "copy a descriptor")?.into()))
    }

    /// As [`crate::Prepared::run_with`].
    pub fn run(self, questions: crate::Questions) -> Result<Outcome> {
        if let Some([pipe, source]) = self.input {
            // It may wait for input that never comes, so nobody waits for it.
            thread::spawn(
                move || while pass(source.as_fd(), pipe.as_fd(), usize::MAX).is_some() {},
            );
        }
        let (ended, running) = io::pipe().cannot(|| "create a pipe")?;
        let copy = |[pipe, sink]: [OwnedFd; 2]| -> Result<JoinHandle<()>> {
            let ended = ended.try_clone().cannot(|| "copy a descriptor")?;
            Ok(thread::spawn(move || relay(pipe.as_fd(), sink.as_fd(), &ended)))
        };
        let copying: Vec<_> = self.outputs.into_iter().map(copy).collect::<Result<_>>()?;
        let outcome = supervise::run(&self.channel, self.terminal, Some(questions));
        drop(running);
        copying.into_iter().for_each(|thread| drop(thread.join()));
        outcome
    }
}

/// What stays in the container may hold the pipe open, so it ends with what is there at the end.
fn relay(pipe: BorrowedFd<'_>, sink: BorrowedFd<'_>, ended: &PipeReader) {
    let interests = [pipe, ended.as_fd()].map(|fd| Some((fd, PollFlags::IN)));
    while let Ok([output, end]) = sys::poll(interests, None)
        && end.is_empty()
    {
        if !output.is_empty() && pass(pipe, sink, usize::MAX).is_none() {
            return;
        }
    }
    let mut left = ioctl_fionread(pipe).map_or(0, |left| left as usize);
    while let Some(passed) = pass(pipe, sink, left) {
        left -= passed;
    }
}

/// Copies what one read gives, up to `most`. `None` at the end of either stream.
fn pass(from: BorrowedFd<'_>, to: BorrowedFd<'_>, most: usize) -> Option<usize> {
    let mut buffer = [0; 64 << 10];
    let most = most.min(buffer.len());
    let length = patiently(from, PollFlags::IN, || read(from, &mut buffer[..most]))?;
    let mut sent = 0;
    while sent < length {
        sent += patiently(to, PollFlags::OUT, || write(to, &buffer[sent..length]))?;
    }
    Some(length)
}

/// The caller's streams may be non-blocking.
fn patiently(
    fd: BorrowedFd<'_>,
    ready: PollFlags,
    mut attempt: impl FnMut() -> Result<usize, Errno>,
) -> Option<usize> {
    loop {
        match attempt() {
            Err(Errno::INTR | Errno::AGAIN) => {
                sys::poll([Some((fd, ready))], None).ok()?;
            }
            done => return done.ok().filter(|length| *length > 0),
        }
    }
}
