//! Runs a command confined by the kernel: namespaces, then Landlock, then seccomp.
//!
//! This is the only crate with `unsafe`, so the few other raw system calls that Sandkeep needs live
//! here too. It must not know policy, the bus or an async runtime.

#![allow(unsafe_code)]

mod lease;
mod pause;
mod process;
mod sys;
mod userns;

pub use lease::is_open_for_writing;
pub use pause::{pause, resume};
pub use process::ProcessId;
pub use sys::close_inherited_fds;
pub use userns::gain_owner_access;
