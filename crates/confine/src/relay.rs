//! Pipes in place of streams that a command could open anew with more rights than it was given.
//!
//! `/dev/stdout` leads to the very file, so a command could read a log that it may only append to.
//! Landlock stops that. This is for kernels on which Landlock is not used.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::{self, JoinHandle};

use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat, makedev};

/// Drop it once the sandbox has ended: it waits until the output has been copied.
#[derive(Default)]
pub(crate) struct Relays {
    outputs: Vec<JoinHandle<()>>,
}

impl Relays {
    /// The command's stdin, stdout and stderr, for the caller's.
    pub fn replace(&mut self, streams: [BorrowedFd<'_>; 3]) -> io::Result<[OwnedFd; 3]> {
        let [stdin, stdout, stderr] = streams;
        let identity = |fd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let input =
            if needs_relay(stdin)? { relay_input(stdin)? } else { stdin.try_clone_to_owned()? };
        let output = self.output(stdout)?;
        // One pipe keeps the two in order.
        let is_shared = identity(stdout)? == identity(stderr)?;
        let errors = if is_shared { output.try_clone()? } else { self.output(stderr)? };
        Ok([input, output, errors])
    }

    fn output(&mut self, stream: BorrowedFd<'_>) -> io::Result<OwnedFd> {
        let own = stream.try_clone_to_owned()?;
        if !needs_relay(stream)? {
            return Ok(own);
        }
        let (reader, writer) = io::pipe()?;
        self.outputs.push(copy(OwnedFd::from(reader), own)?);
        Ok(writer.into())
    }
}

impl Drop for Relays {
    fn drop(&mut self) {
        self.outputs.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn relay_input(stream: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let (reader, writer) = io::pipe()?;
    copy(stream.try_clone_to_owned()?, writer.into()).map(|_| reader.into())
}

/// A failure closes the pipe, which is how the command learns of it.
fn copy(from: OwnedFd, to: OwnedFd) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().spawn(|| drop(io::copy(&mut File::from(from), &mut File::from(to))))
}

/// Pid 1 has its own ways with a terminal, `/dev/null` and a file that is only read.
fn needs_relay(stream: BorrowedFd<'_>) -> io::Result<bool> {
    let stat = fstat(stream)?;
    Ok(match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => fcntl_getfl(stream)? & OFlags::RWMODE != OFlags::RDONLY,
        FileType::CharacterDevice => {
            stat.st_rdev != makedev(1, 3) && !rustix::termios::isatty(stream)
        }
        kind => kind == FileType::BlockDevice,
    })
}
