//! Sharing a file's blocks with one that has the same content, where the file system can.
//!
//! A later write to either gives that one blocks of its own, so it never reaches the other.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FileType, fstat, ftruncate, ioctl_ficlone};
use rustix::io::{Errno, Result};
use sandkeep_confine::is_open_for_writing;
use sandkeep_tree::{Discard, File, write_sparse};
use sandkeep_types::RelPath;

use crate::FileRange;
use crate::fsutil::{coarse_time, ctime, is_settled, open_file, open_place, open_workspace};

/// A directory that may have the same files at the same paths. Anybody may be writing to it.
pub struct Template {
    top: Option<OwnedFd>,
    is_unsupported: AtomicBool,
}

impl Template {
    pub fn at(path: Option<&Path>) -> Self {
        Self { top: path.and_then(|path| open_workspace(path).ok()), is_unsupported: false.into() }
    }

    /// Gives the empty `out` the content of `file`, and returns true, or leaves it empty.
    pub fn share(&self, path: &RelPath, file: &File, out: BorrowedFd) -> Result<bool> {
        let top = self
            .top
            .as_ref()
            .filter(|_| file.size > 0 && !path.is_outside() && !self.is_unsupported.load(Relaxed));
        let open = |top: &OwnedFd| {
            open_file(open_place(top.as_fd(), &path.parent().unwrap_or_default())?, path.name())
        };
        let now = coarse_time();
        let Some(Ok(twin)) = top.map(open) else { return Ok(false) };
        let before = fstat(&twin)?;
        if FileType::from_raw_mode(before.st_mode) != FileType::RegularFile
            || before.st_size as u64 != file.size
            || !is_settled(ctime(&before), now)
            || is_open_for_writing(twin.as_fd())
        {
            return Ok(false);
        }
        let cloned = ioctl_ficlone(out, &twin);
        if matches!(cloned, Err(Errno::OPNOTSUPP | Errno::NOTTY | Errno::XDEV)) {
            self.is_unsupported.store(true, Relaxed);
        }
        // The twin is read, and not the clone, since only that can be in the page cache.
        let content =
            || write_sparse(&Discard, FileRange::new(twin.as_fd(), 0, file.size), file.size);
        let is_right = cloned.is_ok()
            && content().is_ok_and(|content| content == (file.content, file.size))
            && ctime(&fstat(&twin)?) == ctime(&before);
        if is_right { Ok(true) } else { ftruncate(out, 0).map(|()| false) }
    }
}
