//! The supervisor's side of the write broker: whether there can be one, and what it is given.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::fs::Stat;
use rustix::thread::set_no_new_privs;
use rustix::time::{ClockId, clock_gettime};
use sandkeep_journal::{BrokerRequest, Directory, Reply, read_frame, write_frame};
use sandkeep_protect::ProtectionRules;
use sandkeep_types::{HostPath, IoContext, RelPath, Result};
use serde::{Deserialize, Serialize};

use crate::inside::seccomp;
use crate::{probe, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Recording {
    pub workspace: HostPath,
    /// The sandbox's other roots.
    pub roots: Vec<HostPath>,
    pub directory: HostPath,
    /// From before the opening checkpoint.
    pub since: FileTime,
}

/// What the opening checkpoint has shown of the workspace.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BrokerRules {
    pub rules: ProtectionRules,
    /// Build caches and excluded paths.
    pub left_out: Vec<RelPath>,
    pub enclosing: Vec<Enclosing>,
}

/// A directory above the workspace that is not the host's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enclosing {
    pub path: HostPath,
    /// Programs keep their own files there, as in the home. So only a path that comes from the workspace is refused.
    pub has_other_uses: bool,
}

/// A reading of the clock that files get their times from: seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FileTime(i64, i64);

impl FileTime {
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self(now.tv_sec, now.tv_nsec)
    }

    pub fn is_after_change_of(self, file: &Stat) -> bool {
        // Some filesystems round down to two seconds.
        let rounding = if file.st_ctime_nsec == 0 { 2 } else { 0 };
        Self(file.st_ctime.saturating_add(rounding), file.st_ctime_nsec as i64) < self
    }
}

impl Recording {
    /// Makes the run's directory, and returns the socket in it.
    pub fn create(
        workspace: &HostPath,
        roots: Vec<HostPath>,
        directory: &Directory,
    ) -> Result<(Self, OwnedFd)> {
        let create = || -> io::Result<_> {
            DirBuilder::new().recursive(true).mode(0o700).create(directory.held())?;
            File::create(directory.journal())?;
            File::create(directory.contents())?;
            Ok((directory.0.canonicalize()?, at_socket(directory, UnixListener::bind)?))
        };
        let (path, socket) = create().cannot(|| format!("create {}", directory.0.display()))?;
        let (workspace, directory) = (workspace.clone(), HostPath::new(path)?);
        Ok((Self { workspace, roots, directory, since: FileTime::now() }, socket.into()))
    }
}

/// A socket's own path may have only about a hundred bytes.
fn at_socket<T>(directory: &Directory, act: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let directory = File::open(&directory.0)?;
    act(format!("{}/{}", sys::path_of(&directory), Directory::SOCKET))
}

/// Blocks until the broker of a live run has answered.
pub fn ask_broker(directory: &Directory, request: &BrokerRequest) -> Result<Reply> {
    let exchange = || {
        let mut stream = at_socket(directory, UnixStream::connect)?;
        write_frame(&mut stream, request)?;
        read_frame(&mut stream)?.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))
    };
    exchange().cannot(|| "reach the run's write broker")
}

/// Why runs have no write broker here, if that is so.
pub fn why_no_broker() -> Option<&'static str> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    // The same release brought this ABI, and calls that no signal interrupts once they are taken.
    if probe::landlock_abi().unwrap_or(0) < 2 || !seccomp::has_killable_waits() {
        return Some("it takes Linux 5.19");
    }
    if read("/proc/sys/kernel/yama/ptrace_scope").trim() == "3" {
        return Some("kernel.yama.ptrace_scope is 3, so no call's arguments can be read");
    }
    // SAFETY: takes no pointer.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } == 0 {
        return None;
    }
    let mut filter = seccomp::Filter::for_writes();
    let attempt =
        || set_no_new_privs(true).map_err(Into::into).and_then(|()| filter.listen().map(drop));
    // SAFETY: the child makes system calls only.
    let listened = unsafe { sys::try_in_child(0, attempt) };
    listened.err().map(
        |_| "a program around this one, such as a container runtime, has the one seccomp listener",
    )
}
