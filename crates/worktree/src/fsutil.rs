//! The few ways in which this crate opens things, and reads their times.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags, RawDir, Stat, open, openat};
use rustix::io::Result;
use rustix::time::{ClockId, clock_gettime};
use sandkeep_tree::Mtime;
use sandkeep_types::RelPath;

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub fn open_workspace(path: &Path) -> Result<OwnedFd> {
    open(path, DIRECTORY, Mode::empty())
}

pub fn open_dir(parent: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    openat(parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
}

/// One name at a time, so that no link is followed and no path is too long.
pub fn open_beneath(root: BorrowedFd, path: &RelPath) -> Result<OwnedFd> {
    open_dir(open_place(root, path)?, b".")
}

/// The same for a directory that is only passed through, and need not be readable.
pub fn open_place(root: BorrowedFd, path: &RelPath) -> Result<OwnedFd> {
    let flags = DIRECTORY | OFlags::PATH | OFlags::NOFOLLOW;
    let open = |from: BorrowedFd, name: &[u8]| openat(from, name, flags, Mode::empty());
    path.names().try_fold(open(root, b".")?, |at, name| open(at.as_fd(), name))
}

/// Does not block or take a terminal, should the name have become something else.
pub fn open_file(parent: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    openat(parent, name, OFlags::RDONLY | flags, Mode::empty())
}

/// The sorted names in a freshly opened directory.
pub fn list(dir: BorrowedFd) -> Result<Vec<Box<[u8]>>> {
    let mut buffer = Vec::with_capacity(32 << 10);
    let mut reader = RawDir::new(dir, buffer.spare_capacity_mut());
    let mut names = Vec::new();
    while let Some(entry) = reader.next() {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if RelPath::is_name(name) {
            names.push(name.into());
        }
    }
    names.sort_unstable();
    // A name that is renamed meanwhile can be listed twice.
    names.dedup();
    Ok(names)
}

pub fn permissions(stat: &Stat) -> u16 {
    (stat.st_mode & 0o7777) as u16
}

pub fn mtime(stat: &Stat) -> Mtime {
    Mtime { secs: stat.st_mtime, nanos: stat.st_mtime_nsec as u32 }
}

pub fn ctime(stat: &Stat) -> Mtime {
    Mtime { secs: stat.st_ctime, nanos: stat.st_ctime_nsec as u32 }
}

/// The clock that file times come from.
pub fn coarse_time() -> Mtime {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Mtime { secs: now.tv_sec, nanos: now.tv_nsec as u32 }
}

/// Waits for that clock to pass `time`, but for no longer than its longest tick.
pub fn tick_past(time: Mtime) -> Mtime {
    for _ in (0..12).take_while(|_| coarse_time() <= time) {
        std::thread::sleep(Duration::from_millis(1));
    }
    coarse_time()
}

/// Whether any write from `now` on gives a file another ctime than this.
pub fn is_settled(ctime: Mtime, now: Mtime) -> bool {
    // Whole seconds suggest a file system that keeps nothing finer, and FAT keeps even ones.
    let tick = if ctime.nanos == 0 { 2 } else { 0 };
    ctime < Mtime { secs: now.secs - tick, ..now }
}
