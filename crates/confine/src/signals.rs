//! Signal masks and handlers.

use std::io;
use std::mem::zeroed;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::event::{EventfdFlags, eventfd};
use rustix::process::Signal;
use sandkeep_types::{IoContext, Result};

use crate::sys::check;

fn set_of(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> libc::c_int) -> libc::sigset_t {
    // SAFETY: a signal set is plain bits, and `fill` is `sigemptyset` or `sigfillset`.
    unsafe {
        let mut set = zeroed();
        fill(&mut set);
        set
    }
}

/// Every signal is blocked in this thread. Remembers the mask from before.
pub(crate) struct Blocked(libc::sigset_t);

impl Blocked {
    pub fn all() -> Self {
        let mut before = set_of(libc::sigemptyset);
        // SAFETY: both sets are valid for the call.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &set_of(libc::sigfillset), &mut before) };
        Self(before)
    }

    pub fn restore(&self) {
        // SAFETY: the set is valid for the call, and the old one is not asked for.
        unsafe { libc::sigprocmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}

/// The blocked signals of a process whose threads all block them, as a descriptor.
pub(crate) struct Inbox(OwnedFd);

pub(crate) struct Received {
    pub signal: Option<Signal>,
    /// Sent with `kill` from outside our pid namespace, which a sender within cannot claim.
    pub from_outside: bool,
}

impl Inbox {
    pub fn open() -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the set is valid for the call.
        let fd = check(unsafe { libc::signalfd(-1, &set_of(libc::sigfillset), flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    pub fn next(&self) -> Option<Received> {
        let mut record = [0u8; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut record).ok()?;
        // SAFETY: the sizes are equal, and the structure holds only integers.
        let info: libc::signalfd_siginfo = unsafe { std::mem::transmute(record) };
        Some(Received {
            signal: Signal::from_named_raw(info.ssi_signo.cast_signed()),
            from_outside: info.ssi_code == libc::SI_USER && info.ssi_pid == 0,
        })
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn action(handler: libc::sighandler_t, flags: libc::c_int) -> libc::sigaction {
    // SAFETY: all zeros is a valid action, with an empty mask.
    libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { zeroed() } }
}

/// Installs `new`, if there is one, and returns what was there.
fn swap_action(signal: Signal, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(libc::SIG_DFL, 0);
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: both are valid for the call. Each handler is this file's, or was installed before.
    unsafe { libc::sigaction(signal.as_raw(), new, &mut old) };
    old
}

pub(crate) fn set_default(signal: Signal) {
    swap_action(signal, Some(&action(libc::SIG_DFL, 0)));
}

/// From now on, [`interrupt`] makes a system call of this thread fail with `EINTR`.
pub(crate) fn allow_interruption() {
    extern "C" fn ignore(_: libc::c_int) {}
    let handler = ignore as extern "C" fn(libc::c_int) as libc::sighandler_t;
    swap_action(Signal::URG, Some(&action(handler, 0)));
    let mut set = set_of(libc::sigemptyset);
    // SAFETY: the set is valid for both calls, and the old mask is not asked for.
    unsafe {
        libc::sigaddset(&mut set, libc::SIGURG);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
    }
}

/// `thread` is the id of one in this process.
pub(crate) fn interrupt(thread: i32) {
    // SAFETY: takes no pointer.
    unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGURG) };
}

static PENDING: AtomicU32 = AtomicU32::new(0);
/// Never closed, so that a late handler cannot write to a descriptor that was reused.
static WAKE_UP: OnceLock<OwnedFd> = OnceLock::new();

extern "C" fn note(signal: libc::c_int) {
    PENDING.fetch_or(1 << signal, Ordering::SeqCst);
    if let Some(wake_up) = WAKE_UP.get() {
        // It cannot fail short of 2^64 signals, so `errno` stays as it was.
        let _ = rustix::io::write(wake_up, &1u64.to_ne_bytes());
    }
}

fn noting(flags: libc::c_int) -> libc::sigaction {
    action(note as extern "C" fn(libc::c_int) as libc::sighandler_t, libc::SA_RESTART | flags)
}

const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
const OTHERS: [Signal; 5] = [Signal::USR1, Signal::USR2, Signal::TSTP, Signal::WINCH, Signal::CONT];

/// The signals that the supervisor answers for. Handlers, since other threads may be running with
/// masks that we cannot change.
pub(crate) struct Caught {
    wake_up: BorrowedFd<'static>,
    before: Vec<(Signal, libc::sigaction)>,
}

impl Caught {
    pub fn install() -> Result<Self> {
        let wake_up = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .cannot(|| "create a descriptor for signals")?;
        let wake_up = WAKE_UP.get_or_init(|| wake_up).as_fd();
        PENDING.store(0, Ordering::SeqCst);
        let before = (ENDING.into_iter().chain(OTHERS))
            // What `nohup` ignores stays ignored, here and in the command.
            .filter(|signal| swap_action(*signal, None).sa_sigaction != libc::SIG_IGN)
            .map(|signal| (signal, swap_action(signal, Some(&noting(0)))))
            .collect();
        Ok(Self { wake_up, before })
    }

    pub fn take(&self) -> impl Iterator<Item = Signal> + use<> {
        let _ = rustix::io::read(self.wake_up, &mut [0; 8]);
        let pending = PENDING.swap(0, Ordering::SeqCst);
        ENDING.into_iter().chain(OTHERS).filter(move |signal| pending >> signal.as_raw() & 1 == 1)
    }

    /// Runs `send` while `signal` has its default effect.
    pub fn uncaught<T>(&self, signal: Signal, send: impl FnOnce() -> T) {
        let ours = swap_action(signal, Some(&action(libc::SIG_DFL, 0)));
        send();
        swap_action(signal, Some(&ours));
    }
}

impl AsFd for Caught {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake_up
    }
}

impl Drop for Caught {
    fn drop(&mut self) {
        for (signal, before) in &self.before {
            let swallow = ENDING.contains(signal) && before.sa_sigaction == libc::SIG_DFL;
            swap_action(*signal, Some(&if swallow { noting(libc::SA_RESETHAND) } else { *before }));
        }
    }
}
