//! One call, from its arguments to its answer. What concerns the workspace goes on to
//! [`Workspace`]; anywhere else, the call is simply made.

use std::os::fd::OwnedFd;
use std::sync::PoisonError;
use std::thread;
use std::time::Duration;

use rustix::fs::{self, FileType, Mode, OFlags, PROC_SUPER_MAGIC, RenameFlags};
use rustix::io::Errno;
use rustix::process::umask;

use super::author::Author;
use super::call::{At, Call, Change, New, Subject};
use super::caller::Caller;
use super::cross_mount::{self, Mover};
use super::entry::{Entry, Found};
use super::judged::Urgency;
use super::listener::{Listener, Trapped};
use super::locate::{Located, Named};
use super::resolve::{Target, Walk};
use super::workspace::Workspace;
use super::{Attempt, Broker, Stop, fifo, rights, shells};

const PIPEFS_MAGIC: fs::FsWord = 0x5049_5045;
/// Sandkeep's own scans hold a lease for microseconds, and must not fail a call that will not wait.
const BRIEF_LEASE_ATTEMPTS: u32 = 20;
const LEASE_PAUSE: Duration = Duration::from_millis(1);

enum Answer {
    Done,
    /// Landlock decides. See [`Listener::let_continue`].
    Continue,
    File {
        fd: OwnedFd,
        is_new: bool,
    },
}

struct Serving<'a> {
    broker: &'static Broker,
    caller: &'a Caller<'a>,
    is_waiting: &'a dyn Fn() -> bool,
    author: Author<'a>,
    /// Of [`super::locate::Locator::moves`], from before any path was looked at.
    moves: u64,
}

impl Broker {
    pub(super) fn serve(&'static self, listener: &Listener, trapped: &Trapped) {
        // While another thread still has a file that it has handed over, a lock on that file
        // outlasts the caller's `close`, and the file cannot be executed.
        drop(self.handing_over.write());
        let caller = &Caller::new(&self.processes, trapped.thread);
        if trapped.number == libc::SYS_rt_sigaction {
            let _ = shells::restart_after_children(caller, trapped.arguments[1]);
            return listener.let_continue(trapped);
        }
        let call = match Call::read(trapped, caller) {
            Ok(call) => call,
            Err(_) if trapped.number == libc::SYS_chdir => return listener.let_continue(trapped),
            Err(error) => return listener.answer(trapped, Err(error)),
        };
        let is_waiting = &|| listener.is_waiting(trapped);
        let author = Author::new(caller, &self.tool_calls);
        let mut serving = Serving { broker: self, caller, is_waiting, author, moves: 0 };
        let mut result = serving.until_settled(&call);
        if matches!(result, Err(Errno::ACCESS | Errno::PERM))
            && let Some(rights) = rights::like(caller.capabilities())
        {
            result = rights::with(rights, || serving.until_settled(&call));
        }
        if let (Err(Errno::XDEV), Call::Rename { from, to, flags }) = (&result, &call) {
            result = cross_mount::rename(&serving, from, to, *flags).map(|()| Answer::Done);
        }
        match (result, &call) {
            (Ok(Answer::File { fd, is_new }), Call::Open { at, flags, .. }) => {
                let _handing = self.handing_over.read().unwrap_or_else(PoisonError::into_inner);
                // It could be executed, or a FIFO read to its end, with no call in between.
                let is_plain = |mode| mode & (libc::S_IFMT | 0o111) == libc::S_IFREG;
                let close_first = !fs::fstat(&fd).is_ok_and(|stat| is_plain(stat.st_mode));
                let close_on_exec = flags.contains(OFlags::CLOEXEC);
                if let Err(error) = listener.answer_with(trapped, fd, close_on_exec, close_first) {
                    // The kernel looks for a free descriptor before it makes a file.
                    if is_new && error == Errno::MFILE {
                        let _ = serving.take_back(at);
                    }
                    listener.answer(trapped, Err(error));
                }
            }
            (Ok(Answer::Continue), _) | (_, Call::Enter { .. }) => listener.let_continue(trapped),
            // The caller may have a way through `/proc` that is closed to all others.
            (Err(Errno::ACCESS), Call::Open { flags, .. }) if landlock_judges(*flags) => {
                listener.let_continue(trapped);
            }
            (result, _) => listener.answer(trapped, result.map(|_| 0)),
        }
    }
}

impl Mover for Serving<'_> {
    fn entry(&self, at: &At) -> Result<Entry, Errno> {
        self.walk().entry(at)
    }

    fn may_make(&self, at: &At) -> Result<(), Errno> {
        self.refuse_if_beside(at, &self.entry(at)?)
    }

    fn call(&self, call: &Call) -> Result<Option<OwnedFd>, Errno> {
        let author = Author::new(self.caller, &self.broker.tool_calls);
        // It is finished even if the caller dies, or a move could not be taken back.
        let mut part = Serving { author, is_waiting: &|| true, ..*self };
        Ok(match part.until_settled(call)? {
            Answer::File { fd, .. } => Some(fd),
            Answer::Done | Answer::Continue => None,
        })
    }

    fn is_wanted(&self) -> bool {
        (self.is_waiting)()
    }
}

/// Before ABI 3, Landlock does not see the truncation of a file that is not opened for writing.
fn landlock_judges(flags: OFlags) -> bool {
    let access = flags & OFlags::ACCMODE;
    access == OFlags::WRONLY || access == OFlags::RDWR || !flags.contains(OFlags::TRUNC)
}

impl Serving<'_> {
    fn until_settled(&mut self, call: &Call) -> Result<Answer, Errno> {
        let mut leases = 0;
        while (self.is_waiting)() {
            self.moves = self.broker.locator.moves();
            match self.attempt(call) {
                Ok(answer) => return Ok(answer),
                Err(Stop::Failed(error)) => return Err(error),
                Err(Stop::Again) => {}
                Err(Stop::AskFirst(question)) => self.broker.stored.ask(&question),
                Err(Stop::CopyFirst(file)) => {
                    self.author.copy_ahead(self.broker.contents, &file)?
                }
                Err(Stop::Leased) => {
                    let waits = !matches!(call, Call::Open { flags, .. } if flags.contains(OFlags::NONBLOCK));
                    leases += 1;
                    if leases > BRIEF_LEASE_ATTEMPTS && !waits {
                        return Err(Errno::AGAIN);
                    }
                    thread::sleep(LEASE_PAUSE);
                }
            }
        }
        Err(Errno::SRCH)
    }

    fn walk(&self) -> Walk<'_> {
        Walk::new(self.caller)
    }

    fn take_umask(&self) -> Attempt<()> {
        umask(self.caller.umask()?);
        Ok(())
    }

    fn locate(&self, at: &At) -> Attempt<Located> {
        Ok(self.broker.locator.locate(self.walk().entry(at)?)?)
    }

    fn refuse_if_beside(&self, at: &At, entry: &Entry) -> Result<(), Errno> {
        let locator = &self.broker.locator;
        let leaves_workspace = || {
            let Some(up) = at.path.windows(3).position(|part| part == b"../") else { return false };
            let start = self
                .walk()
                .target(&At { from: at.from, path: [&at.path[..up], b"."].concat() }, true)
                .and_then(Target::into_found);
            start.is_ok_and(|start| matches!(locator.path_within(&start.fd), Ok(Some(_))))
        };
        self.broker.beside.check(entry, leaves_workspace)
    }

    fn in_workspace<T>(&self, act: impl FnOnce(&mut Workspace) -> Attempt<T>) -> Attempt<T> {
        let mut workspace = self.broker.workspace();
        if self.broker.locator.moves() != self.moves {
            return Err(Stop::Again);
        }
        workspace.let_through_finished(Urgency::Now);
        let result = act(&mut workspace);
        self.broker.wake_watcher(&mut workspace);
        result
    }

    fn attempt(&self, call: &Call) -> Attempt<Answer> {
        let author = &self.author;
        match call {
            Call::Open { at, flags, mode } => return self.open(at, *flags, *mode),
            Call::Make { at, new } => {
                if !matches!(new, New::Symlink(_)) {
                    self.take_umask()?;
                }
                match self.locate(at)? {
                    Located::Inside(at) => self.in_workspace(|all| all.make(author, &at, new))?,
                    Located::Outside(entry) => {
                        self.refuse_if_beside(at, &entry)?;
                        entry.make(new)?
                    }
                }
            }
            Call::Link { from, to } => self.link(from, to)?,
            Call::Remove { at, directory } => self.remove(self.locate(at)?, *directory)?,
            Call::Rename { from, to, flags } => self.rename(from, to, *flags)?,
            Call::Change { subject, change } => self.change(subject, change)?,
            Call::Enter { at } => {
                let directory = self.walk().target(at, true)?.into_found()?;
                if let Some(path) = self.broker.locator.path_within(&directory.fd)? {
                    self.in_workspace(|all| all.enter(&path))?;
                }
            }
        }
        Ok(Answer::Done)
    }

    fn open(&self, at: &At, flags: OFlags, mode: Mode) -> Attempt<Answer> {
        if flags.contains(OFlags::TMPFILE) {
            return self.open_unnamed(at, flags, mode);
        }
        let creates = flags.contains(OFlags::CREATE);
        let is_exclusive = creates && flags.contains(OFlags::EXCL);
        let follow = !is_exclusive && !flags.contains(OFlags::NOFOLLOW);
        let target = self.walk().creating(creates).target(at, follow)?;
        let leave_to_kernel = || match landlock_judges(flags) {
            true => Ok(Answer::Continue),
            false => Err(Stop::Failed(Errno::ACCESS)),
        };
        match target.found().map(|found| (found.kind(), found)) {
            None if creates => self.take_umask()?,
            None => return Err(Errno::NOENT.into()),
            Some(_) if is_exclusive => return Err(Errno::EXIST.into()),
            Some((FileType::Directory, _)) => return Err(Errno::ISDIR.into()),
            Some(_) if flags.contains(OFlags::DIRECTORY) => return Err(Errno::NOTDIR.into()),
            Some((FileType::Symlink, _)) => return Err(Errno::LOOP.into()),
            // It only reads, since there is nothing to create.
            Some(_) if !flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) => {
                return leave_to_kernel();
            }
            Some((FileType::Socket, _)) => return Err(Errno::NXIO.into()),
            Some((FileType::Fifo, fifo)) if !fifo.is_on(PIPEFS_MAGIC) => {
                let is_interrupted = || !(self.is_waiting)() || self.caller.is_signalled();
                return Ok(Answer::File {
                    fd: fifo::open(fifo, flags, is_interrupted)?,
                    is_new: false,
                });
            }
            Some((FileType::RegularFile, file)) if !file.is_on(PROC_SUPER_MAGIC) => {}
            // These depend on who opens them, as `/dev/tty` and `uid_map` do.
            Some(_) => return leave_to_kernel(),
        }
        let is_new = target.found().is_none();
        let fd = match self.name_within(target)? {
            Ok(at) => self.in_workspace(|all| all.open(&self.author, &at, flags, mode))?,
            Err(Target::Entry(entry, None)) => {
                self.refuse_if_beside(at, &entry)?;
                open_entry(&entry, None, flags, mode)?
            }
            Err(target) => target.into_found()?.reopen(flags)?,
        };
        Ok(Answer::File { fd, is_new })
    }

    fn open_unnamed(&self, at: &At, flags: OFlags, mode: Mode) -> Attempt<Answer> {
        self.take_umask()?;
        let directory = self.walk().target(at, !flags.contains(OFlags::NOFOLLOW))?.into_found()?;
        let fd = fs::openat(&directory.fd, ".", flags | OFlags::CLOEXEC, mode)?;
        if self.broker.locator.path_within(&directory.fd)?.is_some() {
            self.in_workspace(|all| all.opened_unnamed(&fd))?;
        }
        Ok(Answer::File { fd, is_new: false })
    }

    /// The target's name in the workspace, or else the target again.
    fn name_within(&self, target: Target) -> Attempt<Result<Named, Target>> {
        let locator = &self.broker.locator;
        let found = match target {
            Target::Entry(entry, found) => {
                return Ok(match locator.locate(entry)? {
                    Located::Inside(named) => Ok(named),
                    Located::Outside(entry) => Err(Target::Entry(entry, found)),
                });
            }
            Target::Unnamed(found) => found,
        };
        let Some(path) = locator.path_within(&found.fd)? else {
            return Ok(Err(Target::Unnamed(found)));
        };
        let named = self.in_workspace(|all| all.name_of(&found, path))?;
        Ok(named.ok_or(Target::Unnamed(found)))
    }

    fn take_back(&mut self, at: &At) -> Attempt<()> {
        self.moves = self.broker.locator.moves();
        match self.walk().target(at, true)? {
            Target::Entry(entry, Some(found)) if found.stat.st_size == 0 => {
                self.remove(self.broker.locator.locate(entry)?, false)
            }
            _ => Ok(()),
        }
    }

    fn remove(&self, at: Located, directory: bool) -> Attempt<()> {
        if directory {
            self.broker.locator.require_off_the_way(&at)?;
        }
        match at {
            Located::Inside(at) => {
                self.in_workspace(|all| all.remove(&self.author, &at, directory))
            }
            Located::Outside(entry) => Ok(entry.remove(directory)?),
        }
    }

    fn link(&self, from: &Subject, to: &At) -> Attempt<()> {
        let file = self.walk().subject(from)?.into_found()?;
        match (self.locate(to)?, self.broker.locator.path_within(&file.fd)?) {
            (Located::Inside(to), Some(path)) => {
                self.in_workspace(|all| all.link(&self.author, (&file, &path), &to))
            }
            (Located::Outside(to), None) => Ok(to.link_to(&file)?),
            (Located::Inside(Named { entry, .. }) | Located::Outside(entry), _) => {
                Err(Stop::Failed(match entry.stat()? {
                    Some(_) => Errno::EXIST,
                    None if entry.slash => Errno::NOENT,
                    None => Errno::XDEV,
                }))
            }
        }
    }

    fn rename(&self, from: &At, to: &At, flags: RenameFlags) -> Attempt<()> {
        // The kernel checks that each directory can be searched before it looks for either name.
        let locate = |at| {
            let located = self.locate(at)?;
            fs::statat(&located.entry().dir, ".", fs::AtFlags::empty())?;
            Attempt::Ok(located)
        };
        let (from, to) = (locate(from)?, locate(to)?);
        [&from, &to].into_iter().try_for_each(|at| self.broker.locator.require_off_the_way(at))?;
        match (from, to) {
            (Located::Inside(from), Located::Inside(to)) => {
                self.in_workspace(|all| all.rename(&self.author, &from, &to, flags))
            }
            (Located::Outside(from), Located::Outside(to)) => Ok(from.rename(&to, flags)?),
            // The kernel refuses these, each in its own way.
            (from, to) if !from.entry().has_plain_name() || !to.entry().has_plain_name() => {
                Ok(from.entry().rename(to.entry(), flags)?)
            }
            // Also within one mount, so that whatever arrives is made entry by entry, on record.
            _ => Err(Errno::XDEV.into()),
        }
    }

    fn change(&self, subject: &Subject, change: &Change) -> Attempt<()> {
        let target = self.walk().subject(subject)?;
        let found = target.found().ok_or(Errno::NOENT)?;
        match change {
            Change::Size(_) if found.is_on(PROC_SUPER_MAGIC) => return Err(Errno::ACCESS.into()),
            Change::Size(size) if size.cast_signed() > found.stat.st_size => {
                self.caller.check_file_size(*size)?;
            }
            _ => {}
        }
        match self.name_within(target)? {
            Ok(at) => self.in_workspace(|all| all.change(&self.author, &at, change)),
            Err(target) => Ok(target.into_found()?.change(change)?),
        }
    }
}

/// Opens the regular file that `entry` was found to be, or makes it, and never waits.
pub fn open_entry(
    entry: &Entry,
    found: Option<&Found>,
    flags: OFlags,
    mode: Mode,
) -> Attempt<OwnedFd> {
    let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
    let Some(found) = found else {
        return match flags.contains(OFlags::CREATE).then(|| entry.create(flags, mode)) {
            None => Err(Errno::NOENT.into()),
            Some(Err(Errno::EXIST)) if !is_exclusive => Err(Stop::Again),
            Some(created) => Ok(created?),
        };
    };
    if is_exclusive {
        return Err(Errno::EXIST.into());
    }
    let fd = match found.reopen(flags | OFlags::NONBLOCK) {
        Err(Errno::AGAIN) => return Err(Stop::Leased),
        opened => opened?,
    };
    fs::fcntl_setfl(&fd, flags - OFlags::ASYNC)?;
    Ok(fd)
}
