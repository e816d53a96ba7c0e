//! Runs a command confined by the kernel: namespaces, then Landlock, then seccomp.
//!
//! This is the only crate with `unsafe`, so the few other raw system calls that Sandkeep needs live
//! here too. It must not know policy, the bus or an async runtime.
//!
//! A run has three processes. The *supervisor* is the caller: it stays outside, and relays the
//! terminal and signals. *Pid 1* is its fork in the new namespaces: it builds the root from a
//! [`ConfinementPlan`], keeps the guards in place, and has the threads of the write broker. The *command* is a
//! fork of that, with every privilege given up. The death of one ends all after it. In a container,
//! the [`container_init`] stands in for pid 1.
//!
//! ```no_run
//! # fn example(plan: sandkeep_confine::ConfinementPlan) -> sandkeep_types::Result<u8> {
//! let launcher = sandkeep_confine::Launcher::fork()?;
//! let outcome = launcher.prepare(plan)?.run()?;
//! # Ok(outcome.end.exit_code()) }
//! ```

#![allow(unsafe_code)]

mod attributes;
mod cgroup;
mod channel;
mod container_command;
pub mod container_init;
mod helper;
mod inside;
mod launcher;
mod lease;
mod network;
mod open_files;

mod pause;

mod probe;
mod process;
mod program;
mod question;
mod recording;
mod relay;
pub mod remount;
mod signals;
mod supervise;
mod sys;
mod terminal;
mod userns;
mod watches;

pub use attributes::{read_attributes, write_attributes};
pub use cgroup::CURE as CGROUP_CURE;
pub use launcher::{Building, Launcher, Prepared};
pub use lease::{has_writer, is_open_for_writing};
pub use network::{Network, SocketKind};
pub use open_files::{FileId, Writer, writers_of};

pub use pause::{pause, resume};
pub use probe::{Enforcement, Support, landlock_abi, probe, process_limit, try_seccomp};
pub use process::Process;
pub use question::{Choice, Question, Questions};
pub use recording::{BrokerRules, Enclosing, ask_broker, why_no_broker};
pub use sandkeep_execution::{
    ConfinementPlan, End, Fallback, Limits, Mount, MountAccess, MountGuard, MountGuardKind,
    MountKind, Outcome, PlanAdditions, ProcessId, ShownStat,
};
pub use sys::{close_inherited_fds, keep_to_built_in_lookups, release_memory};
pub use userns::{APPARMOR_PROFILE, gain_owner_access, try_user_namespace};
pub use watches::{MORE_WATCHES, try_watch};

/// Closes all but the standard streams. Call it before this process opens anything.
pub fn close_inherited_descriptors() {
    sys::close_all_but(3, []);
}

/// Has `command` lead a session of its own. If its stdin is a terminal, that becomes the session's.
pub fn lead_session(command: &mut std::process::Command) {
    let lead = || {
        rustix::process::setsid()?;
        let _ = rustix::process::ioctl_tiocsctty(rustix::stdio::stdin());
        Ok(())
    };
    // SAFETY: between the fork and the exec, this makes two system calls and allocates nothing.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, lead) };
}
