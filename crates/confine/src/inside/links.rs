//! Notices whether the command makes a hard link.
//!
//! A write through a second name raises no event in the directory of the first, and that name may
//! be gone again by the end of the run. Whoever relies on a watcher has to know.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::seccomp;

pub struct Links {
    /// `None` where another program, such as a container runtime, has the one listener allowed.
    listener: Option<OwnedFd>,
    seen: bool,
}

impl Links {
    /// Covers this process and all that it starts. So pid 1 must never make a link: it would wait
    /// for its own answer.
    pub fn watch() -> Self {
        Self { listener: seccomp::listen_for_links().ok(), seen: false }
    }

    pub fn may_have_been_made(&self) -> bool {
        self.seen || self.listener.is_none()
    }

    /// Readable when a call waits for [`Self::admit`].
    pub fn calls(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(AsFd::as_fd)
    }

    /// Lets one call go on. Its paths are not looked at, since the caller could change them after.
    pub fn admit(&mut self) {
        let Some(listener) = self.calls().map(|fd| fd.as_raw_fd()) else { return };
        self.seen = true;
        // SAFETY: the structure holds only integers, and the kernel wants them zero.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this command writes one `seccomp_notif`, which outlives the call.
        if unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } != 0 {
            // The caller was interrupted, and will ask again if it lives.
            return;
        }
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // SAFETY: this command reads one `seccomp_notif_resp`, which outlives the call.
        unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer) };
    }
}
