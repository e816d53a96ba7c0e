//! The files that a process can change without an event.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// Those that it has mapped, shared and writable. None if it has made itself undumpable.
pub fn of(pid: u32) -> Vec<PathBuf> {
    let Ok(owner) = fs::metadata(format!("/proc/{pid}")) else { return Vec::new() };
    // Without CAP_SYS_PTRACE, not even root may read the map of another user's process.
    let ours = act_as((owner.uid(), owner.gid()));
    let map = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    act_as(ours);
    let path = |line: &[u8]| {
        let is_written = line.split(|byte| *byte == b' ').nth(1)? == b"rw-s";
        let path = &line[line.iter().position(|byte| *byte == b'/')?..];
        (is_written && !path.ends_with(b" (deleted)")).then(|| OsStr::from_bytes(path).into())
    };
    map.split(|byte| *byte == b'\n').filter_map(path).collect()
}

/// For this thread's access to files. Returns whom it acted as before.
fn act_as((uid, gid): (u32, u32)) -> (u32, u32) {
    // SAFETY: neither takes a pointer.
    let (uid, gid) = unsafe { (libc::setfsuid(uid), libc::setfsgid(gid)) };
    (uid.cast_unsigned(), gid.cast_unsigned())
}
