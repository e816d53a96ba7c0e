//! A name in an open directory, a file found there, and the system calls on either.
//!
//! None of these follows a link, so what was looked at is what is changed.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use sandkeep_types::RelPath;

use super::call::{Change, New};
use crate::sys::path_of;

pub struct Entry {
    pub dir: OwnedFd,
    /// It may be `.` or `..`.
    pub name: Vec<u8>,
    /// The path ended in `/`, which asks for a directory.
    pub slash: bool,
}

pub struct Found {
    pub fd: OwnedFd,
    pub stat: Stat,
}

/// A device and an inode number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inode(u64, u64);

impl Inode {
    pub fn of(stat: &Stat) -> Self {
        Self(stat.st_dev, stat.st_ino)
    }
}

pub fn kind_of(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| if error == Errno::NOENT { Ok(None) } else { Err(error) })
}

/// Opens a directory beneath `top`, through no link.
pub fn open_beneath(top: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let open = |from: std::os::fd::BorrowedFd, part: &[u8]| {
        fs::openat2(from, part, flags, Mode::empty(), fs::ResolveFlags::NO_SYMLINKS)
    };
    match open(top.as_fd(), if path.is_empty() { b"." } else { path }) {
        Err(Errno::NAMETOOLONG) => {
            let mut names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
            let start = if path.starts_with(b"/") { b"/" } else { b"." };
            names.try_fold(open(top.as_fd(), start)?, |at, name| open(at.as_fd(), name))
        }
        opened => opened,
    }
}

impl Entry {
    pub fn new(dir: impl AsFd, name: impl AsRef<[u8]>) -> Result<Self> {
        Ok(Self { dir: fcntl_dupfd_cloexec(dir, 0)?, name: name.as_ref().into(), slash: false })
    }

    /// The top itself is its entry `.`.
    pub fn beneath(top: impl AsFd, path: &RelPath) -> Result<Self> {
        let Some(parent) = path.parent() else { return Self::new(top, ".") };
        let dir = open_beneath(top, parent.as_bytes())?;
        Ok(Self { dir, name: path.name().into(), slash: false })
    }

    pub fn has_plain_name(&self) -> bool {
        RelPath::is_name(&self.name)
    }

    fn spelt(&self) -> Vec<u8> {
        [&self.name[..], if self.slash { b"/" } else { b"" }].concat()
    }

    pub fn stat(&self) -> Result<Option<Stat>> {
        unless_absent(fs::statat(&self.dir, &self.name, AtFlags::SYMLINK_NOFOLLOW))
    }

    pub fn find(&self) -> Result<Option<Found>> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        unless_absent(fs::openat(&self.dir, &self.name, flags, Mode::empty()).and_then(Found::of))
    }

    pub fn create(&self, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        fs::openat(&self.dir, &self.name, flags, mode)
    }

    pub fn make(&self, new: &New) -> Result<()> {
        match new {
            New::Directory(mode) => fs::mkdirat(&self.dir, self.spelt(), *mode),
            New::Node(kind, mode, device) => {
                fs::mknodat(&self.dir, self.spelt(), *kind, *mode, *device)
            }
            New::Symlink(target) => fs::symlinkat(target, &self.dir, self.spelt()),
        }
    }

    pub fn link_to(&self, file: &Found) -> Result<()> {
        fs::linkat(CWD, path_of(&file.fd), &self.dir, self.spelt(), AtFlags::SYMLINK_FOLLOW)
    }

    pub fn remove(&self, directory: bool) -> Result<()> {
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(&self.dir, self.spelt(), flags)
    }

    pub fn rename(&self, to: &Self, flags: RenameFlags) -> Result<()> {
        fs::renameat_with(&self.dir, self.spelt(), &to.dir, to.spelt(), flags)
    }

    /// Fails unless this thread could make or remove it.
    pub fn require_writable_directory(&self) -> Result<()> {
        let wanted = fs::Access::WRITE_OK | fs::Access::EXEC_OK;
        fs::accessat(&self.dir, ".", wanted, AtFlags::EACCESS)
    }
}

impl Found {
    pub fn of(fd: OwnedFd) -> Result<Self> {
        Ok(Self { stat: fs::fstat(&fd)?, fd })
    }

    pub fn kind(&self) -> FileType {
        kind_of(&self.stat)
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn inode(&self) -> Inode {
        Inode::of(&self.stat)
    }

    pub fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.stat.st_mode)
    }

    pub fn is_on(&self, filesystem: fs::FsWord) -> bool {
        fs::fstatfs(&self.fd).is_ok_and(|about| about.f_type == filesystem)
    }

    pub fn link_target(&self) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.fd, "", Vec::new())?.into_bytes())
    }

    pub fn reopen(&self, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags - (OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW);
        fs::open(path_of(&self.fd), flags | OFlags::CLOEXEC | OFlags::NOCTTY, Mode::empty())
    }

    pub fn require_writable(&self) -> Result<()> {
        fs::accessat(CWD, path_of(&self.fd), fs::Access::WRITE_OK, AtFlags::EACCESS)
    }

    /// The names in a directory.
    pub fn names(&self) -> Result<Vec<Vec<u8>>> {
        let listing = Dir::new(self.reopen(OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        let names = listing.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
        names.filter(|name| name.as_deref().map_or(true, RelPath::is_name)).collect()
    }

    /// Whether `change` would leave it as it is. Archivers ask that for every file.
    pub fn is_unaffected_by(&self, change: &Change) -> bool {
        match change {
            Change::Mode(mode) => *mode == self.mode(),
            Change::Owner(user, group) => {
                user.is_none_or(|user| user.as_raw() == self.stat.st_uid)
                    && group.is_none_or(|group| group.as_raw() == self.stat.st_gid)
                    && !self.mode().intersects(Mode::SUID | Mode::SGID)
            }
            Change::OtherOwner(_) => true,
            _ => false,
        }
    }

    pub fn change(&self, change: &Change) -> Result<()> {
        let path = path_of(&self.fd);
        match change {
            // The kernel has no mode for a link, but an old one pretends.
            Change::Mode(_) if self.kind() == FileType::Symlink => Err(Errno::OPNOTSUPP),
            Change::Mode(mode) => fs::chmod(path, *mode),
            Change::Owner(user, group) => {
                fs::chownat(&self.fd, "", *user, *group, AtFlags::EMPTY_PATH)
            }
            Change::OtherOwner(error) => Err(*error),
            Change::Size(size) => match self.kind() {
                FileType::RegularFile => truncate(&path, *size),
                FileType::Directory => Err(Errno::ISDIR),
                _ => Err(Errno::INVAL),
            },
            Change::Times(times) => fs::utimensat(CWD, path, times, AtFlags::empty()),
            Change::SetAttribute { name, value, flags } => {
                fs::setxattr(path, OsStr::from_bytes(name), value, *flags)
            }
            Change::RemoveAttribute { name } => fs::removexattr(path, OsStr::from_bytes(name)),
        }
    }
}

/// By path, since a descriptor's close would be counted as one of the run's.
fn truncate(path: &str, size: u64) -> Result<()> {
    let path = std::ffi::CString::new(path).map_err(|_| Errno::INVAL)?;
    // SAFETY: the path is a C string that outlives the call.
    match unsafe { libc::truncate(path.as_ptr(), size.cast_signed()) } {
        -1 => Err(super::last_error()),
        _ => Ok(()),
    }
}
