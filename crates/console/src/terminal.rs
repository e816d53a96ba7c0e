//! Making a terminal, and using this process's own.

use std::fs::File;
use std::io::{self, IsTerminal, stderr, stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::ioctl_fionbio;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, Termios, Winsize, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr, tcsetwinsize,
};
use sandkeep_execution::Size;
use sandkeep_types::{IoContext, Result};
use tokio::io::AsyncRead;
use tokio::net::unix::pipe::Receiver;

/// Returns the master, which does not block, and the side that a program gets.
pub fn open_terminal(size: Size) -> io::Result<(OwnedFd, File)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    let slave = File::from(ioctl_tiocgptpeer(&master, flags)?);
    set_size(&master, size)?;
    ioctl_fionbio(&master, true)?;
    Ok((master, slave))
}

pub fn set_size(terminal: impl AsFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(terminal, size)?)
}

/// That of whichever of this process's streams is a terminal.
pub fn terminal_size() -> Option<Size> {
    let size = tcgetwinsize(stdin())
        .or_else(|_| tcgetwinsize(stdout()))
        .or_else(|_| tcgetwinsize(stderr()));
    size.ok().filter(|it| it.ws_row > 0).map(|it| Size { rows: it.ws_row, columns: it.ws_col })
}

/// While this lives, the terminal on stdin passes each key on as it is typed.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` if stdin is no terminal.
    pub fn enter() -> Result<Option<Self>> {
        let Ok(saved) = tcgetattr(stdin()) else { return Ok(None) };
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).cannot(|| "set up the terminal")?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Stdin. If that is the terminal, dropping this leaves no read behind that would take the next key.
pub fn cancellable_stdin() -> Box<dyn AsyncRead + Unpin> {
    // A description of our own can be non-blocking without the user's shell noticing.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let is_own = stdin().is_terminal() && tcgetpgrp(stdin()).is_ok();
    let keyboard =
        is_own.then(|| rustix::fs::open("/dev/tty", flags, Mode::empty()).ok()).flatten();
    match keyboard.and_then(|keyboard| Receiver::from_owned_fd_unchecked(keyboard).ok()) {
        Some(keyboard) => Box::new(keyboard),
        None => Box::new(tokio::io::stdin()),
    }
}
