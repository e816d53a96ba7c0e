//! The seccomp listener: trapped calls come in, and their results go back.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};

use crate::probe::kernel_is_before;

/// Too new for `libc`. It keeps a caller and the thread that serves it on one processor.
const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: libc::c_ulong = 1;

pub struct Listener {
    fd: OwnedFd,
    /// See [`Self::shut_out_signals`].
    loses_quick_answers: bool,
}

/// A call whose thread waits for its result.
#[derive(Clone, Copy)]
pub struct Trapped {
    id: u64,
    pub thread: u32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

impl Listener {
    pub fn new(fd: OwnedFd) -> Self {
        // SAFETY: this command takes an integer. An older kernel refuses it, which costs only time.
        unsafe { libc::ioctl(fd.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Self { fd, loses_quick_answers: kernel_is_before([6, 18]) }
    }

    /// # Safety
    ///
    /// `T` must be the structure that `command` reads or writes.
    unsafe fn command<T>(&self, command: libc::Ioctl, argument: &mut T) -> Result<i32> {
        // SAFETY: the argument outlives the call, and the caller answers for its type.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), command, std::ptr::from_mut(argument)) } {
            -1 => Err(super::last_error()),
            result => Ok(result),
        }
    }

    /// Waits for a call. `None` once no process is left that could make one.
    pub fn receive(&self) -> Option<Trapped> {
        loop {
            // SAFETY: the structure holds only integers, and the kernel wants them zero.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: this command writes one `seccomp_notif`.
            if unsafe { self.command(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }.is_ok() {
                let libc::seccomp_notif { id, pid, data, .. } = call;
                let call =
                    Trapped { id, thread: pid, number: data.nr.into(), arguments: data.args };
                self.shut_out_signals(&call);
                return Some(call);
            }
            // Otherwise a signal has taken the call back, and it will come again.
            let mut state = [PollFd::new(&self.fd, PollFlags::IN)];
            let _ = rustix::event::poll(&mut state, Some(&Timespec::default()));
            if state[0].revents().contains(PollFlags::HUP) {
                return None;
            }
        }
    }

    /// A caller stops heeding signals only when it next wakes. Before Linux 6.18, one that a signal
    /// woke just as it was answered dropped the answer, and made the call again. So it is woken
    /// first, by a request for a descriptor number that cannot be had.
    fn shut_out_signals(&self, call: &Trapped) {
        if self.loses_quick_answers {
            let flags = libc::SECCOMP_ADDFD_FLAG_SETFD as u32;
            let _ = self.add(call, &self.fd, flags, i32::MAX.cast_unsigned(), false);
        }
    }

    /// False once the caller has been killed, when its id may be another thread's.
    pub fn is_waiting(&self, call: &Trapped) -> bool {
        // SAFETY: this command reads one id.
        unsafe { self.command(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.is_ok()
    }

    pub fn answer(&self, call: &Trapped, result: Result<i32>) {
        let (val, error) = result.map_or_else(|e| (0, -e.raw_os_error()), |val| (val.into(), 0));
        self.send(libc::seccomp_notif_resp { id: call.id, val, error, flags: 0 });
    }

    /// Has the kernel make the call after all. Its path may have changed since it was read, so this
    /// is only for calls that Landlock would stop in any place where they matter.
    pub fn let_continue(&self, call: &Trapped) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.send(libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags });
    }

    fn send(&self, mut answer: libc::seccomp_notif_resp) {
        // SAFETY: this command reads one `seccomp_notif_resp`. It fails only if the caller is dead.
        let _ = unsafe { self.command(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }

    /// Answers with a descriptor of `file`. After an error, the call has not been answered.
    ///
    /// With `close_first`, the caller goes on only once it has the last descriptor. That takes one
    /// more exchange.
    pub fn answer_with(
        &self,
        call: &Trapped,
        file: OwnedFd,
        close_on_exec: bool,
        close_first: bool,
    ) -> Result<()> {
        let flags = if close_first { 0 } else { libc::SECCOMP_ADDFD_FLAG_SEND as u32 };
        let number = self.add(call, &file, flags, 0, close_on_exec)?;
        drop(file);
        if close_first {
            self.answer(call, Ok(number));
        }
        Ok(())
    }

    fn add(
        &self,
        call: &Trapped,
        file: &OwnedFd,
        flags: u32,
        newfd: u32,
        close_on_exec: bool,
    ) -> Result<i32> {
        let newfd_flags = if close_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 };
        let srcfd = file.as_raw_fd().cast_unsigned();
        let mut request =
            libc::seccomp_notif_addfd { id: call.id, flags, srcfd, newfd, newfd_flags };
        loop {
            // SAFETY: this command reads one `seccomp_notif_addfd`.
            match unsafe { self.command(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) } {
                Err(Errno::INTR) => {}
                added => return added,
            }
        }
    }
}
