//! Relays bytes between two sockets.

use std::io;
use std::os::fd::OwnedFd;

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::Semaphore;

use crate::dial::Wire;

const BUFFER: usize = 32 * 1024;
/// After this much, a stream is worth a pipe, through which the kernel moves it without a copy.
const BULK: usize = 512 * 1024;
const PIPE: usize = 1 << 20;
/// Pipes count against a quota of the user's, past which all their new ones are made tiny.
static PIPES: Semaphore = Semaphore::const_new(8);

/// An end of one direction is passed on, and the other goes on.
pub async fn relay(mut one: Wire, mut other: Wire) {
    let (from_one, to_one) = one.stream.split();
    let (from_other, to_other) = other.stream.split();
    let there = pump(&one.early, from_one, to_other);
    if tokio::try_join!(there, pump(&other.early, from_other, to_one)).is_err() {
        // A reset, so that neither side takes a broken stream for a finished one.
        let _ = (one.stream.set_zero_linger(), other.stream.set_zero_linger());
    }
}

async fn pump(early: &[u8], mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    to.write_all(early).await?;
    let (mut buffer, mut moved) = (Vec::with_capacity(BUFFER), 0);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        moved += buffer.len();
        buffer.clear();
        if moved >= BULK {
            moved = 0;
            if let (Ok(_held), Ok(pipe)) = (PIPES.try_acquire(), new_pipe()) {
                pump_through(pipe, &from, &to).await?;
                break;
            }
        }
    }
    // The other side may have gone already, which its own direction will find.
    let _ = to.shutdown().await;
    Ok(())
}

fn new_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let pipe = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    fcntl_setpipe_size(&pipe.0, PIPE)?;
    Ok(pipe)
}

/// The pipe is emptied each time, so only a socket can be what blocks.
async fn pump_through(
    (out, into): (OwnedFd, OwnedFd),
    from: &ReadHalf<'_>,
    to: &WriteHalf<'_>,
) -> io::Result<()> {
    let (from, to, flags) = (from.as_ref(), to.as_ref(), SpliceFlags::MOVE | SpliceFlags::NONBLOCK);
    loop {
        let fill = || Ok(splice(from, None, &into, None, PIPE, flags)?);
        let mut held = from.async_io(Interest::READABLE, fill).await?;
        if held == 0 {
            return Ok(());
        }
        while held > 0 {
            let drain = || Ok(splice(&out, None, to, None, held, flags)?);
            held -= to.async_io(Interest::WRITABLE, drain).await?;
        }
    }
}
