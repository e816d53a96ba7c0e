//! Copies of files that no snapshot has, one after the other in one file.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{FallocateFlags, OFlags, Stat, fallocate};
use rustix::io::{Errno, Result};
use sandkeep_journal::{Content, Directory, FileState, Fingerprint};

use super::copy::copy_data;
use super::entry::{Entry, Found, Inode};
use super::{errno_of, rights};

/// Each copy starts at a block, so that it can be freed alone, or share the original's blocks.
const BLOCK: u64 = 4096;

/// What shows that a file is as it was. Its `ctime` changes for many harmless reasons.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub inode: Inode,
    pub mode: u16,
    pub size: u64,
    mtime: (i64, u32),
}

impl Stamp {
    pub fn of(stat: &Stat) -> Self {
        Self {
            inode: Inode::of(stat),
            mode: (stat.st_mode & 0o7777) as u16,
            size: stat.st_size.cast_unsigned(),
            mtime: (stat.st_mtime, stat.st_mtime_nsec as u32),
        }
    }

    pub fn fingerprint(self, path: &sandkeep_types::RelPath) -> Fingerprint {
        Fingerprint::of(path, self.size, self.mtime)
    }

    pub fn has_content_of(self, other: Self) -> bool {
        Self { mode: other.mode, ..self } == other
    }

    pub fn with(self, content: Content) -> FileState {
        FileState { mode: self.mode, size: self.size, mtime: self.mtime, content }
    }
}

pub struct Contents {
    file: Found,
    end: AtomicU64,
    /// All before this has been freed.
    start: AtomicU64,
}

impl Contents {
    pub fn open(directory: BorrowedFd<'_>) -> Result<Self> {
        let file = Entry::new(directory, Directory::CONTENTS)?.find()?.ok_or(Errno::NOENT)?;
        Ok(Self { file, end: AtomicU64::new(0), start: AtomicU64::new(0) })
    }

    /// Returns where the copy is. It has the size that `file` was found with.
    pub fn keep(&self, file: &Found) -> Result<u64> {
        let size = file.stat.st_size.cast_unsigned();
        let from = File::from(rights::as_owner_if_need_be(|| {
            file.reopen(OFlags::RDONLY | OFlags::NONBLOCK)
        })?);
        let to = File::from(self.file.reopen(OFlags::WRONLY)?);
        let offset = self.end.fetch_add(size.next_multiple_of(BLOCK), SeqCst);
        let copy = || copy_data(&from, &to, offset, size);
        copy().map(|_| offset).map_err(|error| {
            self.free(offset, size);
            errno_of(&error)
        })
    }

    pub fn has(&self, offset: u64) -> bool {
        offset >= self.start.load(SeqCst)
    }

    pub fn free(&self, offset: u64, size: u64) {
        if let Ok(file) = self.file.reopen(OFlags::WRONLY) {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, flags, offset, size.next_multiple_of(BLOCK));
        }
    }

    pub fn free_all(&self) {
        let end = self.end.load(SeqCst);
        let start = self.start.swap(end, SeqCst);
        if start < end {
            self.free(start, end - start);
        }
    }
}
