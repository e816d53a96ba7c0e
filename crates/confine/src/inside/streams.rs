//! The command's standard streams, made to lead no further than they were meant to.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{FileType, Mode, OFlags, SeekFrom, Stat, fcntl_getfl, fstat, makedev, seek, tell};
use rustix::process::ioctl_tiocsctty;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use sandkeep_types::{Error, IoContext, Result};

use super::mount;
use super::root::Root;
use crate::channel::Stream;
use crate::sys;

const NAMES: [&str; 3] = ["stdin", "stdout", "stderr"];

pub struct Streams {
    /// `None` stands for the terminal.
    plain: [Option<OwnedFd>; 3],
    terminal: Option<OwnedFd>,
    master: Option<OwnedFd>,
    shared_offsets: Vec<SharedOffset>,
}

/// What pid 1 keeps of the streams while the command runs.
pub struct Kept {
    pub terminal: Option<OwnedFd>,
    _shared_offsets: Vec<SharedOffset>,
}

/// A file that was opened again. The caller's next reader goes on where the command stopped.
struct SharedOffset {
    callers: OwnedFd,
    commands: OwnedFd,
}

impl Drop for SharedOffset {
    fn drop(&mut self) {
        let _ = tell(&self.commands).and_then(|at| seek(&self.callers, SeekFrom::Start(at)));
    }
}

impl Streams {
    /// Call it while the host's files are still in view.
    pub fn new(
        is_terminal: [bool; 3],
        given: &mut impl Iterator<Item = OwnedFd>,
        root: &Root,
    ) -> Result<Self> {
        let mut streams = Self {
            plain: [None, None, None],
            terminal: None,
            master: None,
            shared_offsets: Vec::new(),
        };
        for (index, name) in NAMES.into_iter().enumerate().filter(|(at, _)| !is_terminal[*at]) {
            let fd = given.next().ok_or_else(|| Error::failed(format!("{name} did not arrive")))?;
            streams.plain[index] = Some(streams.narrow(fd, name, root)?);
        }
        if is_terminal.contains(&true) {
            let (master, terminal) = root
                .open("dev/pts/ptmx", OFlags::RDWR | OFlags::NOCTTY)
                .and_then(open_terminal)
                .cannot(|| "create a terminal")?;
            (streams.master, streams.terminal) = (Some(master), Some(terminal));
        }
        Ok(streams)
    }

    /// New ones, which belong to `uid`. Returns the other end of each pipe, then of the terminal.
    pub fn made(kinds: [Stream; 3], uid: u32) -> io::Result<(Self, Vec<OwnedFd>)> {
        let (mut plain, mut ends, mut terminal) = ([None, None, None], Vec::new(), None);
        let owned = |fd: OwnedFd| std::os::unix::fs::fchown(&fd, Some(uid), None).map(|()| fd);
        let open = |path| rustix::fs::open(path, OFlags::RDWR | OFlags::NOCTTY, Mode::empty());
        for (index, kind) in kinds.into_iter().enumerate() {
            plain[index] = match kind {
                Stream::Terminal => None,
                Stream::Null => Some(open("/dev/null")?),
                Stream::Stdout => plain[1].as_ref().map(OwnedFd::try_clone).transpose()?,
                Stream::Pipe => {
                    let (reader, writer) = rustix::pipe::pipe()?;
                    let (ours, theirs) =
                        if index == 0 { (reader, writer) } else { (writer, reader) };
                    ends.push(theirs);
                    Some(owned(ours)?)
                }
            };
        }
        if kinds.contains(&Stream::Terminal) {
            let (master, ours) = open_terminal(open("/dev/pts/ptmx")?)?;
            terminal = Some(owned(ours)?);
            ends.push(master);
        }
        Ok((Self { plain, terminal, master: None, shared_offsets: Vec::new() }, ends))
    }

    /// A descriptor carries the host's writable mount with it, through which its file's mode can be
    /// changed, and a guarded file opened again for writing.
    fn narrow(&mut self, fd: OwnedFd, name: &str, root: &Root) -> Result<OwnedFd> {
        let action = || format!("pass {name} to the command");
        let (stat, flags) = (fstat(&fd).cannot(action)?, fcntl_getfl(&fd).cannot(action)?);
        let kind = FileType::from_raw_mode(stat.st_mode);
        let access = flags & OFlags::RWMODE;
        if kind == FileType::Directory || flags.contains(OFlags::PATH) {
            return Err(Error::refused(format!(
                "{name} is a directory or a path, which would lead out of the sandbox"
            ))
            .hint("redirect it from a file, a pipe or /dev/null"));
        }
        if kind == FileType::CharacterDevice && stat.st_rdev == makedev(1, 3) {
            return root.open("dev/null", access).cannot(action);
        }
        // A file with no name that we can open, such as a here-document, has nothing to protect.
        if kind == FileType::RegularFile
            && access == OFlags::RDONLY
            && let Ok(again) = reopen_read_only(&fd, &stat)
        {
            let commands = again.try_clone().cannot(action)?;
            self.shared_offsets.push(SharedOffset { callers: fd, commands });
            return Ok(again);
        }
        Ok(fd)
    }

    /// Only the supervisor may hold it, so that closing it there hangs the terminal up.
    pub fn take_master(&mut self) -> Option<OwnedFd> {
        self.master.take()
    }

    pub fn terminal(&self) -> Option<BorrowedFd<'_>> {
        self.terminal.as_ref().map(AsFd::as_fd)
    }

    pub fn plain(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.plain.iter().flatten().map(AsFd::as_fd)
    }

    pub fn install(&self) -> io::Result<()> {
        let stream = |index: usize| {
            self.plain[index].as_ref().or(self.terminal.as_ref()).ok_or(io::ErrorKind::NotFound)
        };
        dup2_stdin(stream(0)?)?;
        dup2_stdout(stream(1)?)?;
        Ok(dup2_stderr(stream(2)?)?)
    }

    /// Closes the rest, so that a pipe ends with the command's last use of it.
    pub fn keep(self) -> Kept {
        Kept { terminal: self.terminal, _shared_offsets: self.shared_offsets }
    }
}

fn reopen_read_only(fd: &OwnedFd, stat: &Stat) -> io::Result<OwnedFd> {
    let found = mount::open_source(&std::fs::read_link(sys::path_of(fd))?)?;
    let named = fstat(&found)?;
    if (named.st_dev, named.st_ino) != (stat.st_dev, stat.st_ino) {
        return Err(io::ErrorKind::NotFound.into());
    }
    let view = mount::bind(&found, mount::READ_ONLY)?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let again = rustix::fs::open(sys::path_of(&view), flags, Mode::empty())?;
    seek(&again, SeekFrom::Start(tell(fd)?))?;
    Ok(again)
}

/// Pid 1 leads the terminal's session, as a login shell does.
fn open_terminal(master: OwnedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    unlockpt(&master)?;
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    ioctl_tiocsctty(&terminal)?;
    Ok((master, terminal))
}
