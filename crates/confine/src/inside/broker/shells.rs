//! Keeps a shell's calls from failing when one of its jobs ends.
//!
//! Before Linux 7.4, a signal that comes before the broker has taken a call interrupts that call,
//! and it is made again only if the handler asks for that. The Almquist shells do not ask for it with
//! `SIGCHLD`, and do not expect `cd` or a redirection to be interrupted. Nor do they rely on that
//! signal to interrupt anything, so the broker asks for them. Other programs may rely on it.

use rustix::io::Result;

use super::caller::Caller;

const SHELLS: [&[u8]; 4] = [b"ash", b"busybox", b"dash", b"sh"];

/// `action` is the address of the kernel's `sigaction`: the handler, then the flags. The C library
/// makes it anew for each call.
pub fn restart_after_children(caller: &Caller, action: u64) -> Result<()> {
    let mut words = [[0; 8]; 2];
    caller.read(action, words.as_flattened_mut())?;
    let [handler, flags] = words.map(u64::from_ne_bytes);
    let restart = libc::SA_RESTART as u64;
    if handler > libc::SIG_IGN as u64
        && flags & restart == 0
        && SHELLS.contains(&&*caller.program()?)
    {
        caller.write(action + 8, &(flags | restart).to_ne_bytes())?;
    }
    Ok(())
}
