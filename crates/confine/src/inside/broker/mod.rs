//! The write broker: threads of pid 1 that make every call by which the command would change a name
//! or open a file for writing.
//!
//! seccomp hands them the call, and Landlock refuses it to the command itself. They work on their
//! own copy of its arguments, with no more rights than the command. In the workspace they also
//!
//! - record each write, with what it replaces ([`journal`]),
//! - see to it that this can be had again ([`originals`]),
//! - give the run its own copy of a protected path ([`held`]), and
//! - break a hard link that leads out ([`hard_links`]).

mod author;
mod beside;
pub(super) mod call;
mod caller;
mod contents;
mod control;
mod copy;
mod cross_mount;
mod entry;
mod fifo;
mod hard_links;
mod held;
mod held_calls;
mod journal;
mod judged;
mod listener;
mod locate;
mod mounter;
mod originals;
mod rename;
mod resolve;
mod rights;
mod serve;
mod shells;
mod stint;
mod stored;
mod tool_calls;
mod watcher;
mod workers;
mod workspace;
mod writers;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::{io, thread};

use rustix::io::Errno;
use sandkeep_journal::CopyQuestion;
use sandkeep_types::{IoContext, Result};

use self::caller::Processes;
use self::contents::Contents;
use self::entry::Found;
use self::held::Holds;
use self::journal::Journal;
use self::listener::Listener;
use self::locate::Locator;
use self::originals::Originals;
use self::stored::StoredCopies;
use self::tool_calls::ToolCalls;
use self::watcher::Watcher;
use self::workspace::Workspace;
use super::mount::{self, HiddenTmpfs, WRITABLE};
use crate::channel::Channel;
use crate::recording::{BrokerRules, Recording};

/// More than the broker has unless many calls wait at once.
pub const USUAL_THREADS: u64 = 16;

pub struct Broker {
    processes: Processes,
    locator: &'static Locator,
    pub beside: beside::Beside,
    contents: &'static Contents,
    stored: &'static StoredCopies,
    workspace: Mutex<Workspace>,
    tool_calls: Mutex<ToolCalls>,
    watcher: Watcher,
    /// Shared by the threads that are giving a caller its file.
    handing_over: RwLock<()>,
}

/// Why an attempt at a call gave no result.
enum Stop {
    Failed(Errno),
    /// A path has changed since it was looked at. Nothing was done.
    Again,
    /// Somebody holds a lease on the file, and has been asked to give it up.
    Leased,
    /// This file's content must be kept, and is too large to copy while other calls wait.
    CopyFirst(Box<Found>),
    /// The same for the check of its stored copy.
    AskFirst(Box<CopyQuestion>),
}

type Attempt<T> = std::result::Result<T, Stop>;

impl From<Errno> for Stop {
    fn from(error: Errno) -> Self {
        Self::Failed(error)
    }
}

/// The run's directory of records, brought into the sandbox where no path leads.
pub struct Records {
    pub directory: OwnedFd,
    pub socket: UnixListener,
    questions: OwnedFd,
    recording: Recording,
}

impl Records {
    /// Call it while the host's files are still in view.
    pub fn open(
        recording: Recording,
        [socket, questions]: [OwnedFd; 2],
        hidden_tmpfs: &mut HiddenTmpfs,
    ) -> Result<Self> {
        let mut bind = || -> io::Result<OwnedFd> {
            let directory = mount::bind(mount::open_source(&recording.directory)?, WRITABLE)?;
            hidden_tmpfs.keep(&directory).map(|()| directory)
        };
        let directory = bind().cannot(|| format!("open {}", recording.directory))?;
        Ok(Self { directory, socket: socket.into(), questions, recording })
    }
}

impl Broker {
    /// It lasts as long as pid 1. No thread is started yet.
    pub fn new(records: &Records, protection: BrokerRules) -> Result<&'static Self> {
        let build = || -> rustix::io::Result<Self> {
            let Records { directory, recording, questions, .. } = records;
            let locator =
                &*Box::leak(Box::new(Locator::new(&recording.workspace, &recording.roots)?));
            let contents = &*Box::leak(Box::new(Contents::open(directory.as_fd())?));
            let BrokerRules { rules, left_out, enclosing } = protection;
            let questions = rustix::io::fcntl_dupfd_cloexec(questions, 0)?;
            let stored = &*Box::leak(Box::new(StoredCopies::new(questions.into())));
            let originals = Originals::new(contents, stored, recording.since, left_out);
            let journal = Journal::open(directory.as_fd(), locator, originals)?;
            let holds = Holds::open(directory.as_fd(), locator)?;
            Ok(Self {
                processes: Processes::open()?,
                locator,
                beside: beside::Beside::new(enclosing),
                contents,
                stored,
                workspace: Mutex::new(Workspace::new(locator, rules, journal, holds)),
                tool_calls: Mutex::default(),
                watcher: Watcher::new()?,
                handing_over: RwLock::default(),
            })
        };
        Ok(Box::leak(Box::new(build().cannot(|| "start the write broker")?)))
    }

    /// Starts the one thread that may mount. Call it from a thread that is outside Landlock.
    pub fn start_mounter(&self) -> Result<()> {
        let mounter = mounter::start().cannot(|| "start the write broker")?;
        self.workspace().holds.mounter = Some(mounter);
        Ok(())
    }

    /// Serves the listener that will arrive on `channel`, under this thread's Landlock rules.
    pub fn start(&'static self, channel: Channel) -> Result<()> {
        rights::reduce().cannot(|| "drop the write broker's capabilities")?;
        let serve = move || {
            // If none comes, the command's process has failed, and says why.
            if let Some(listener) = channel.receive::<()>().ok().and_then(|(_, mut fds)| fds.pop())
            {
                workers::serve(self, Listener::new(listener));
            }
        };
        spawn(serve).cannot(|| "start the write broker")
    }

    /// Completes the journal and takes its mount points away. Every other process is dead.
    pub fn finish(&self) {
        self.workspace().finish();
    }

    fn workspace(&self) -> MutexGuard<'_, Workspace> {
        lock(&self.workspace)
    }
}

/// A panic ends the run, so no lock is ever found poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let guarded = || {
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
            end_the_run();
        }
    };
    thread::Builder::new().spawn(guarded).map(drop)
}

/// The kernel kills every process in the sandbox when its pid 1 exits.
fn end_the_run() -> ! {
    // SAFETY: ends the process, and skips the exit handlers, which are the supervisor's.
    unsafe { libc::_exit(125) }
}

fn errno_of(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

fn last_error() -> Errno {
    errno_of(&io::Error::last_os_error())
}
