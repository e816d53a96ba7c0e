//! Asks the kernel whether anybody can still write to a file.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The same on every architecture that we build for; `libc` lacks it on some.
const F_SETSIG: libc::c_int = 10;

/// Whether some process has the file open, or mapped, for writing. `fd` must be open read-only.
///
/// False where the kernel will not tell: another user's file, or a filesystem without leases.
pub fn is_open_for_writing(fd: BorrowedFd<'_>) -> bool {
    has_writer(fd) == Some(true)
}

/// The same, with `None` where the kernel will not tell.
pub fn has_writer(fd: BorrowedFd<'_>) -> Option<bool> {
    let fcntl = |command, argument: libc::c_int| {
        // SAFETY: these commands take an integer, and the descriptor is borrowed for the call.
        match unsafe { libc::fcntl(fd.as_raw_fd(), command, argument) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    };
    // A writer that arrives while we hold the lease raises SIGIO, which kills. SIGURG is ignored.
    match fcntl(F_SETSIG, libc::SIGURG).and_then(|()| fcntl(libc::F_SETLEASE, libc::F_RDLCK)) {
        Ok(()) => {
            let _ = fcntl(libc::F_SETLEASE, libc::F_UNLCK);
            Some(false)
        }
        Err(error) => (error.raw_os_error() == Some(libc::EAGAIN)).then_some(true),
    }
}
