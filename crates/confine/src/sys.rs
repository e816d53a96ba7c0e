//! System calls that neither `std` nor `rustix` wraps.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, WaitStatus, waitpid};
use sandkeep_types::{Error, IoContext, Result};

use crate::process::Stat;

pub(crate) fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// Closes every descriptor above 2. Call it first thing in `main`, before anything owns one.
pub fn close_inherited_fds() {
    close_range(3, RawFd::MAX);
}

/// Gives the kernel the pages that the allocator has free.
pub fn release_memory() {
    // SAFETY: takes no pointer, and any thread may call it at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// In a static build, looks hosts and users up in files and the DNS alone. Call it first thing.
///
/// For any other source in `nsswitch.conf`, a static glibc loads the machine's module and with it a
/// second C library, which is safe only if that is the very version that was linked.
pub fn keep_to_built_in_lookups() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    for (database, sources) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        unsafe extern "C" {
            fn __nss_configure_lookup(_: *const libc::c_char, _: *const libc::c_char) -> i32;
        }
        // SAFETY: both strings end in NUL and last for good.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}

/// Nothing that will run again may own a descriptor in the range.
fn close_range(first: RawFd, last: RawFd) {
    // SAFETY: takes no pointer, and the callers see to it that nothing uses these descriptors.
    if first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0 {
        return;
    }
    // Older container runtimes refuse the call.
    let open = numbered_entries("/proc/self/fd").into_iter().map(u32::cast_signed);
    for fd in open.filter(|fd| (first..=last).contains(fd)) {
        // SAFETY: as above.
        unsafe { libc::close(fd) };
    }
}

/// The pids, threads or descriptors that a directory of `/proc` lists.
pub(crate) fn numbered_entries(directory: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// `action` completes the sentence "cannot …".
pub(crate) fn require_one_thread(action: &str) -> Result<()> {
    match Stat::read("/proc/self/stat").cannot(|| "read /proc/self/stat")?.threads {
        1 => Ok(()),
        threads => Err(Error::failed(format!("cannot {action} with {threads} threads running"))),
    }
}

/// Runs `child` in a copy of this process that has the new `namespaces`, and exits with its result.
///
/// # Safety
///
/// If this process has other threads, `child` must neither allocate nor take a lock.
pub(crate) unsafe fn fork(namespaces: libc::c_int, child: impl FnOnce() -> i32) -> io::Result<Pid> {
    let flags = libc::c_long::from(namespaces | libc::SIGCHLD);
    // SAFETY: with no stack and no shared memory this is `fork`; the caller answers for the locks.
    // The other arguments are all null, so their order, which differs by architecture, is moot.
    let pid =
        check(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    continue_after_fork(pid as i32, child)
}

/// As [`fork`], but through the C library, so that `child` may allocate.
///
/// # Safety
///
/// No other thread may hold a lock that `child` takes, but for the allocator's.
pub(crate) unsafe fn fork_thread(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: the caller answers for the locks.
    continue_after_fork(check(unsafe { libc::fork() })? as i32, child)
}

fn continue_after_fork(pid: i32, child: impl FnOnce() -> i32) -> io::Result<Pid> {
    if let Some(pid) = Pid::from_raw(pid) {
        return Ok(pid);
    }
    // Unwinding would run the parent's destructors a second time.
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(125);
    // SAFETY: ends the process, and skips the exit handlers, which are the parent's.
    unsafe { libc::_exit(status) }
}

/// How `attempt` fares in a child that has the new `namespaces`.
///
/// # Safety
///
/// As for [`fork`].
pub(crate) unsafe fn try_in_child(
    namespaces: libc::c_int,
    attempt: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let errno = || attempt().map_or_else(|e| e.raw_os_error().unwrap_or(libc::EPERM), |()| 0);
    // SAFETY: the caller answers for it.
    match wait_for(unsafe { fork(namespaces, errno) }?)?.exit_status() {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::EPERM))),
    }
}

pub(crate) fn wait_for(pid: Pid) -> io::Result<WaitStatus> {
    let waited = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
    Ok(waited.ok_or(Errno::CHILD)?.1)
}

pub(crate) fn unshare(namespaces: libc::c_int) -> io::Result<()> {
    // SAFETY: takes no pointer, and no caller unshares the descriptor table.
    check(unsafe { libc::unshare(namespaces) }).map(drop)
}

/// Closes every descriptor from `first` up but those kept. Nothing that will run again may own them.
pub(crate) fn close_all_but<const N: usize>(mut first: RawFd, kept: [BorrowedFd<'_>; N]) {
    let mut kept = kept.map(|fd| fd.as_raw_fd());
    kept.sort_unstable();
    for fd in kept {
        close_range(first, fd - 1);
        first = fd + 1;
    }
    close_range(first, RawFd::MAX);
}

/// A path that leads to exactly what `fd` has open, for calls that take no descriptor.
pub(crate) fn path_of(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

pub(crate) type Interest<'a> = Option<(BorrowedFd<'a>, PollFlags)>;

/// Says what is ready for each interest: nothing, after the deadline or a signal.
pub(crate) fn poll<const N: usize>(
    interests: [Interest<'_>; N],
    deadline: Option<Instant>,
) -> Result<[PollFlags; N]> {
    let mut fds: Vec<_> = interests.iter().flatten().map(|(fd, on)| PollFd::new(fd, *on)).collect();
    let timeout = deadline.map(|time| time.saturating_duration_since(Instant::now()));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(&mut fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(Error::io("wait for the command", error)),
    }
    let mut ready = fds.iter().map(PollFd::revents);
    Ok(interests.map(|interest| interest.and_then(|_| ready.next()).unwrap_or(PollFlags::empty())))
}
