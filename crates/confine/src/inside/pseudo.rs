//! The kernel's own filesystems: `/proc`, `/dev` and `/sys`, made harmless.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat, symlinkat};
use rustix::io::Errno;
use rustix::mount::MountAttrFlags as Attributes;
use rustix::process::geteuid;

use super::mount::{self, DEVICE, HiddenTmpfs, READ_ONLY, WRITABLE};
use super::place::{Shape, ensure};

pub const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const NO_EXEC: Attributes = Attributes::MOUNT_ATTR_NOEXEC;

fn attach_as(mount: &OwnedFd, parent: &OwnedFd, name: &str, shape: Shape<'_>) -> io::Result<()> {
    mount::attach(mount, ensure(parent.as_fd(), OsStr::new(name), shape)?)
}

fn hide(
    parent: &OwnedFd,
    name: impl rustix::path::Arg,
    hidden_tmpfs: &mut HiddenTmpfs,
) -> io::Result<()> {
    match mount::open_entry(parent, name) {
        Err(Errno::NOENT) => Ok(()),
        entry => {
            let entry = entry?;
            mount::attach(hidden_tmpfs.blank_for(&entry, None)?, entry)
        }
    }
}

/// The host's `/proc` must still be mounted: the kernel checks that we reveal no more than it does.
pub fn proc(root: &OwnedFd, hidden_tmpfs: &mut HiddenTmpfs) -> io::Result<OwnedFd> {
    let proc = mount::create("proc", &[], WRITABLE | NO_EXEC)?;
    attach_as(&proc, root, "proc", Shape::Directory)?;
    // No namespace covers the user's keyrings.
    hide(&proc, "keys", hidden_tmpfs)?;
    if geteuid().is_root() {
        take_from_root(&proc, hidden_tmpfs)?;
    }
    Ok(proc)
}

/// Many files here go by the uid alone, so that root, even with no capability, could read kernel
/// addresses or set `core_pattern`. They are found by their modes, to catch those yet to be added.
fn take_from_root(proc: &OwnedFd, hidden_tmpfs: &mut HiddenTmpfs) -> io::Result<()> {
    let listing = openat(proc, c".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    for entry in Dir::new(listing)? {
        let entry = entry?;
        let (name, kind) = (entry.file_name(), entry.file_type());
        if kind == FileType::Symlink || matches!(name.to_bytes(), [b'.' | b'0'..=b'9', ..]) {
            continue;
        }
        let mode = Mode::from_raw_mode(statat(proc, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode);
        if !mode.contains(Mode::ROTH) && !mode.is_empty() {
            hide(proc, name, hidden_tmpfs)?;
        } else if kind == FileType::Directory || mode.contains(Mode::WUSR) {
            let entry = mount::open_entry(proc, name)?;
            mount::attach(mount::bind(&entry, READ_ONLY)?, entry)?;
        }
    }
    Ok(())
}

pub fn dev(root: &OwnedFd) -> io::Result<OwnedFd> {
    let dev = mount::tmpfs("755")?;
    attach_as(&dev, root, "dev", Shape::Directory)?;
    let hosts = mount::open_source(Path::new("/dev"))?;
    for name in DEVICES {
        attach_as(
            &mount::bind(mount::open_entry(&hosts, name)?, DEVICE)?,
            &dev,
            name,
            Shape::File,
        )?;
    }
    for (name, to) in DEVICE_LINKS {
        symlinkat(to, &dev, name)?;
    }
    let options = [("ptmxmode", "666"), ("mode", "620")];
    let terminals = mount::create("devpts", &options, Attributes::MOUNT_ATTR_NOSUID | NO_EXEC)?;
    attach_as(&terminals, &dev, "pts", Shape::Directory)?;
    Ok(dev)
}

/// A fresh one shows our network and none of the host's debug, cgroup or firmware filesystems.
pub fn sys(root: &OwnedFd, hidden_tmpfs: &mut HiddenTmpfs) -> io::Result<()> {
    // The kernel refuses where the host's is partly covered, as in a container.
    let sys = mount::create("sysfs", &[("ro", "")], READ_ONLY | NO_EXEC)
        .or_else(|_| mount::bind(mount::open_source(Path::new("/sys"))?, READ_ONLY));
    // Few programs miss it.
    let Ok(sys) = sys else { return Ok(()) };
    attach_as(&sys, root, "sys", Shape::Directory)?;
    if geteuid().is_root() {
        hide(&sys, "firmware", hidden_tmpfs)?;
    }
    Ok(())
}
