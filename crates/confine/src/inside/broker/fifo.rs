//! Opens a FIFO, which waits for its other end. A signal to the caller cuts that short, as it would
//! if the caller were waiting itself.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::entry::Found;
use crate::signals;

const LOOK_AGAIN: Duration = Duration::from_millis(5);
/// The kernel's own, which it turns into a restart or `EINTR` as it delivers the signal.
const ERESTARTSYS: i32 = 512;

pub fn open(fifo: &Found, flags: OFlags, is_interrupted: impl Fn() -> bool) -> Result<OwnedFd> {
    let (opener, given_up) = (&AtomicI32::new(0), &AtomicBool::new(false));
    let (done, result) = mpsc::channel();
    let open = move || {
        signals::allow_interruption();
        opener.store(rustix::thread::gettid().as_raw_pid(), Ordering::SeqCst);
        let opened = loop {
            match fifo.reopen(flags) {
                Err(Errno::INTR) if !given_up.load(Ordering::SeqCst) => {}
                Err(Errno::INTR) => break Err(Errno::from_raw_os_error(ERESTARTSYS)),
                opened => break opened,
            }
        };
        let _ = done.send(opened);
    };
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, open).map_err(|_| Errno::NOMEM)?;
        loop {
            match result.recv_timeout(LOOK_AGAIN) {
                Ok(opened) => return opened,
                Err(RecvTimeoutError::Disconnected) => return Err(Errno::IO),
                Err(RecvTimeoutError::Timeout) if is_interrupted() => {
                    given_up.store(true, Ordering::SeqCst);
                    signals::interrupt(opener.load(Ordering::SeqCst));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
    })
}
