//! Mounting by descriptor. No path is looked up twice, so none can be swapped between a check and
//! its use.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    CWD, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags, fstat, fstatvfs, mkdirat, openat,
    openat2,
};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attributes, MoveMountFlags, OpenTreeFlags,
    fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
    open_tree,
};

use crate::sys;

/// Devices work on a read-only mount; changing their owner or mode does not.
pub const DEVICE: Attributes = Attributes::MOUNT_ATTR_NOSUID.union(Attributes::MOUNT_ATTR_RDONLY);
pub const WRITABLE: Attributes = Attributes::MOUNT_ATTR_NOSUID.union(Attributes::MOUNT_ATTR_NODEV);
pub const READ_ONLY: Attributes = WRITABLE.union(Attributes::MOUNT_ATTR_RDONLY);

/// Opens a path of the host, failing if any part of it is a symlink.
pub fn open_source(path: &Path) -> io::Result<OwnedFd> {
    open_from(CWD, path)
}

pub fn open_from(directory: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(openat2(directory, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

/// Opens one entry of a directory. A symlink is opened itself.
pub fn open_entry(
    directory: impl AsFd,
    name: impl rustix::path::Arg,
) -> rustix::io::Result<OwnedFd> {
    openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub fn type_of(fd: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fstat(fd)?.st_mode))
}

pub fn is_read_only(fd: impl AsFd) -> io::Result<bool> {
    Ok(fstatvfs(fd)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// A new filesystem, not yet attached. An option with an empty value is a flag.
pub fn create(kind: &str, options: &[(&str, &str)], attributes: Attributes) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in [("source", kind)].iter().chain(options) {
        match *value {
            "" => fsconfig_set_flag(&context, *key)?,
            value => fsconfig_set_string(&context, *key, value)?,
        }
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

pub fn tmpfs(mode: &str) -> io::Result<OwnedFd> {
    create("tmpfs", &[("mode", mode)], WRITABLE)
}

fn copy(source: BorrowedFd<'_>, depth: OpenTreeFlags) -> rustix::io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    open_tree(source, c"", flags | OpenTreeFlags::AT_EMPTY_PATH | depth)
}

/// A view of `source` and of the mounts beneath it, not yet attached.
pub fn bind(source: impl AsFd, attributes: Attributes) -> io::Result<OwnedFd> {
    let tree = copy(source.as_fd(), OpenTreeFlags::AT_RECURSIVE)?;
    restrict(&tree, attributes)?;
    Ok(tree)
}

/// Adds attributes to a mount and to those beneath it.
pub fn restrict(mount: impl AsFd, attributes: Attributes) -> io::Result<()> {
    change(mount.as_fd(), libc::AT_RECURSIVE, attributes, Attributes::empty())
}

/// Makes one mount read-only, and leaves those beneath it alone.
pub fn seal(mount: impl AsFd) -> io::Result<()> {
    change(mount.as_fd(), 0, Attributes::MOUNT_ATTR_RDONLY, Attributes::empty())
}

/// Fails with `EPERM` if it was the host that made it read-only.
pub fn unseal(mount: impl AsFd) -> io::Result<()> {
    change(mount.as_fd(), 0, Attributes::empty(), Attributes::MOUNT_ATTR_RDONLY)
}

fn change(mount: BorrowedFd<'_>, depth: i32, set: Attributes, clear: Attributes) -> io::Result<()> {
    let request = libc::mount_attr {
        attr_set: set.bits().into(),
        attr_clr: clear.bits().into(),
        propagation: 0,
        userns_fd: 0,
    };
    let (fd, flags, size) = (mount.as_raw_fd(), libc::AT_EMPTY_PATH | depth, size_of_val(&request));
    // SAFETY: the path and the request outlive the call, and `size` is the request's.
    sys::check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const request, size)
    })?;
    Ok(())
}

pub fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, c"", target, c"", flags)?)
}

/// A tmpfs that lies under the sandbox's root, where no path leads. It holds what must be mounted
/// somewhere without being seen.
pub struct HiddenTmpfs {
    top: OwnedFd,
    entries: u32,
    /// Held open, so that their inode numbers cannot be reused.
    pinned: Vec<((u64, u64), OwnedFd)>,
}

impl HiddenTmpfs {
    /// Mounted over `/`, it hides nothing: paths still start from the root that we had.
    pub fn new() -> io::Result<Self> {
        let top = tmpfs("700")?;
        attach(&top, open_source(Path::new("/"))?)?;
        Ok(Self { top, entries: 0, pinned: Vec::new() })
    }

    fn new_name(&mut self) -> String {
        self.entries += 1;
        self.entries.to_string()
    }

    fn new_directory(&mut self) -> io::Result<OwnedFd> {
        let name = self.new_name();
        mkdirat(&self.top, &name, Mode::from_raw_mode(0o755))?;
        Ok(open_entry(&self.top, &name)?)
    }

    /// Attaches a directory mount here. Older kernels can copy only a mount that is attached.
    pub fn keep(&mut self, mount: impl AsFd) -> io::Result<()> {
        attach(mount, self.new_directory()?)
    }

    /// A read-only file, ready to be attached.
    pub fn file(&mut self, content: &[u8], mode: u32) -> io::Result<OwnedFd> {
        let (name, mode) = (self.new_name(), Mode::from_raw_mode(mode));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(&self.top, name, flags, mode)?);
        file.write_all(content)?;
        bind(file, READ_ONLY)
    }

    /// A directory or a file that cannot be opened, ready to be attached over `target`. Git would
    /// take the files of a directory that merely looks empty for deleted, and commit that.
    pub fn blank_for(
        &mut self,
        target: impl AsFd,
        shown: Option<crate::ShownStat>,
    ) -> io::Result<OwnedFd> {
        match (type_of(&target)?, shown) {
            (FileType::Directory, _) => {
                let closed = self.new_directory()?;
                rustix::fs::chmod(crate::sys::path_of(&closed), Mode::empty())?;
                bind(closed, READ_ONLY)
            }
            (_, None) => self.file(b"", 0),
            (_, Some(shown)) => {
                let name = self.new_name();
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mode = if shown.is_executable { Mode::XUSR } else { Mode::empty() };
                let blank = File::from(openat(&self.top, name, flags, mode)?);
                blank.set_len(shown.size.into())?;
                let (seconds, nanoseconds) = shown.modified;
                let time =
                    rustix::fs::Timespec { tv_sec: seconds.into(), tv_nsec: nanoseconds.into() };
                rustix::fs::futimens(
                    &blank,
                    &rustix::fs::Timestamps { last_access: time, last_modification: time },
                )?;
                bind(blank, READ_ONLY)
            }
        }
    }

    pub fn holds(&self, fd: impl AsFd) -> io::Result<bool> {
        Ok(fstat(fd)?.st_dev == fstat(&self.top)?.st_dev)
    }

    /// Keeps a writable directory from being renamed or removed in this namespace.
    ///
    /// The kernel refuses both for a directory that is a mount point anywhere in the namespace. So
    /// it becomes one here, through a second view, and files can still be moved in and out of it:
    /// a mount where the command sees it would make that `EXDEV`.
    pub fn pin(&mut self, directory: BorrowedFd<'_>) -> io::Result<()> {
        let stat = fstat(directory)?;
        let identity = (stat.st_dev, stat.st_ino);
        if self.pinned.iter().any(|(known, _)| *known == identity) || is_read_only(directory)? {
            return Ok(());
        }
        let view = match copy(directory, OpenTreeFlags::empty()) {
            // The host's mounts beneath it may not be left behind.
            Err(Errno::INVAL) => copy(directory, OpenTreeFlags::AT_RECURSIVE),
            view => view,
        }?;
        self.keep(&view)?;
        attach(copy(self.new_directory()?.as_fd(), OpenTreeFlags::empty())?, &view)?;
        self.pinned.push((identity, view));
        Ok(())
    }
}

impl AsFd for HiddenTmpfs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.top.as_fd()
    }
}
