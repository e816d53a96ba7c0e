//! What this kernel offers, and where that is less than it seems.

use std::{env, fmt, io};

use rustix::process::geteuid;
use rustix::thread::set_no_new_privs;
use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::inside::seccomp;
use crate::{cgroup, recording, sys, userns};

/// Caps the Landlock ABI, for tests. 0 acts as a kernel without Landlock.
const ABI_VARIABLE: &str = "SANDKEEP_LANDLOCK_ABI";
const LANDLOCK_CREATE_RULESET_VERSION: libc::c_uint = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Support {
    /// Why no command can be confined here, with the cure.
    pub refusal: Option<Error>,
    /// 0 without Landlock.
    pub landlock_abi: u32,
    pub memory_limit: Enforcement,
    pub process_limit: Enforcement,
    /// One sentence for each thing that is weaker than it looks.
    #[serde(default)]
    pub weaknesses: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Enforcement {
    Cgroup,
    /// An rlimit, with pid 1 watching the total.
    Rlimit,
    /// A run that asks for the limit is refused.
    Unavailable,
}

impl fmt::Display for Enforcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cgroup => "enforced by a cgroup",
            Self::Rlimit => "enforced by rlimits",
            Self::Unavailable => "refused without a cgroup",
        })
    }
}

/// Changes nothing, and may be called from any thread.
pub fn probe() -> Support {
    let abi = landlock_abi();
    let landlock_abi = *abi.as_ref().unwrap_or(&0);
    let memory_limit =
        cgroup::delegated(&["memory"]).map_or(Enforcement::Rlimit, |_| Enforcement::Cgroup);
    let lacks = |needed| (1..needed).contains(&landlock_abi);
    let no_broker = recording::why_no_broker().filter(|_| landlock_abi > 0).map(|why| {
        format!("no write broker ({why}): `undo` cannot tell your edits from a run's, and so asks")
    });
    let weaknesses = [
        (
            lacks(2),
            "before Linux 5.19, Landlock would break builds, so the mounts alone confine files, and a host FIFO in a visible directory can be written",
        ),
        (lacks(6), "before Linux 6.12, a command can disturb a pause by signalling pid 1"),
        (lacks(9), "before Linux 7.1, a host socket in a visible directory can be connected to"),
        (
            memory_limit == Enforcement::Rlimit,
            "without a cgroup, `--memory` is sampled: a command can overshoot for a few \
             milliseconds, and memory that no process maps is not counted",
        ),
        (geteuid().is_root(), "run as root, a command's files are root's and may be set-uid"),
    ];
    Support {
        refusal: userns::try_user_namespace().and(abi).err(),
        landlock_abi,
        memory_limit,
        process_limit: process_limit(),
        weaknesses: (weaknesses.into_iter())
            .filter(|(applies, _)| *applies)
            .map(|(_, text)| text.to_owned())
            .chain(no_broker)
            .collect(),
    }
}

pub fn process_limit() -> Enforcement {
    let rlimit = why_no_process_rlimit().map_or(Enforcement::Rlimit, |_| Enforcement::Unavailable);
    cgroup::delegated(&["pids"]).map_or(rlimit, |_| Enforcement::Cgroup)
}

/// Installs a run's filter in a child. Call it while there is one thread.
pub fn try_seccomp() -> Result<()> {
    sys::require_one_thread("try the seccomp filter")?;
    let attempt = || set_no_new_privs(true).map_err(Into::into).and_then(|()| seccomp::enforce());
    // SAFETY: there is one thread, as checked above.
    unsafe { sys::try_in_child(0, attempt) }.map_err(|cause| {
        Error::refused(format!("cannot install a seccomp filter: {cause}")).hint(
            "it takes a kernel built with CONFIG_SECCOMP_FILTER, and in a container a profile that \
             allows it",
        )
    })
}

/// The version of Landlock that the kernel offers.
pub fn landlock_abi() -> Result<u32> {
    let query = LANDLOCK_CREATE_RULESET_VERSION;
    // SAFETY: with this flag the call takes a null pointer and only returns a number.
    let kernel = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, query) };
    let kernel = sys::check(kernel).map_err(without_landlock)? as u32;
    let Some(cap) = env::var_os(ABI_VARIABLE) else { return Ok(kernel) };
    match cap.to_str().and_then(|cap| cap.parse::<u32>().ok()) {
        Some(0) => Err(without_landlock(io::Error::from_raw_os_error(libc::ENOSYS))),
        Some(cap) => Ok(kernel.min(cap)),
        None => Err(Error::usage(format!("{ABI_VARIABLE} must be a number"))),
    }
}

fn without_landlock(cause: io::Error) -> Error {
    let cure = match cause.raw_os_error() {
        Some(libc::EOPNOTSUPP) => "it is turned off: add `landlock` to the `lsm=` boot parameter",
        _ => {
            "it takes Linux 5.13 or newer, built with CONFIG_SECURITY_LANDLOCK, and in a container \
             a seccomp profile that allows it"
        }
    };
    Error::refused(format!("cannot confine a command without Landlock: {cause}")).hint(cure)
}

pub(crate) fn why_no_process_rlimit() -> Option<&'static str> {
    if geteuid().is_root() {
        Some("the kernel exempts root from the process rlimit")
    } else if kernel_is_before([5, 14]) {
        Some("this kernel counts all of a user's processes against one rlimit")
    } else {
        None
    }
}

pub(crate) fn kernel_is_before(version: [u32; 2]) -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split(['.', '-']).take(2).map(|part| part.parse().unwrap_or(0u32)).lt(version)
}
