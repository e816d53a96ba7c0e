//! Granted files that stay current. A mount shows one inode, and an editor saves a file by replacing that.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::inotify::{self, WatchFlags};
use rustix::fs::{FileType, fstat};
use rustix::mount::{UnmountFlags, unmount};

use super::mount::{self, HiddenTmpfs, READ_ONLY};
use crate::{sys, watches};

#[derive(Default)]
pub struct FollowedFiles {
    inotify: Option<OwnedFd>,
    files: Vec<Followed>,
}

struct Followed {
    /// The host's, mounted where no path leads.
    directory: OwnedFd,
    name: OsString,
    point: OwnedFd,
    shown: OwnedFd,
}

impl FollowedFiles {
    /// `shown` is the mount of `source` at `point`. Call it while the host's files are still in view.
    pub fn add(
        &mut self,
        source: &Path,
        point: OwnedFd,
        shown: OwnedFd,
        hidden_tmpfs: &mut HiddenTmpfs,
    ) -> io::Result<()> {
        let (parent, name) =
            source.parent().zip(source.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let directory = mount::bind(mount::open_source(parent)?, READ_ONLY)?;
        hidden_tmpfs.keep(&directory)?;
        let inotify = match self.inotify.take() {
            Some(inotify) => inotify,
            None => watches::instance("the granted files").map_err(io::Error::other)?,
        };
        inotify::add_watch(
            self.inotify.insert(inotify),
            sys::path_of(&directory),
            WatchFlags::CREATE | WatchFlags::MOVED_TO,
        )?;
        self.files.push(Followed { directory, name: name.into(), point, shown });
        Ok(())
    }

    /// Readable when [`Self::refresh`] has something to look at.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn refresh(&mut self) {
        let _ = self.inotify.as_ref().map(|inotify| rustix::io::read(inotify, &mut [0; 16 << 10]));
        // A file that is gone for the moment stays as it was.
        self.files.iter_mut().for_each(|file| _ = file.refresh());
    }
}

impl Followed {
    fn refresh(&mut self) -> io::Result<()> {
        let now = mount::open_entry(&self.directory, &self.name)?;
        if mount::type_of(&now)? != FileType::RegularFile
            || fstat(&now)?.st_ino == fstat(&self.shown)?.st_ino
        {
            return Ok(());
        }
        let new = mount::bind(now, READ_ONLY)?;
        // Nothing can be mounted on a file that has lost its name.
        let _ = unmount(sys::path_of(&self.shown), UnmountFlags::DETACH);
        mount::attach(&new, &self.point)?;
        self.shown = new;
        Ok(())
    }
}
