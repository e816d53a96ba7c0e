//! Makes a live container's guard mounts again, after the host has replaced what they covered.
//!
//! Nothing in that container may mount. So this runs for a moment in a second one, which has no
//! file of the first's, and whose process the first cannot see.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, fstat, statx};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use sandkeep_types::{HostPath, IoContext, Result};
use serde::{Deserialize, Serialize};

use crate::inside::mount::{self, READ_ONLY, WRITABLE};

/// The hidden command of `sandkeep` that takes a [`Remount`] as JSON.
pub const COMMAND: &str = "remount-container";
/// To mount, to enter the container's mounts, and to reach those through its init process.
pub const CAPABILITIES: [&str; 3] = ["SYS_ADMIN", "SYS_CHROOT", "SYS_PTRACE"];

#[derive(Debug, Serialize, Deserialize)]
pub struct Remount {
    /// The init process's pid, as the engine has it.
    pub container_init: u32,
    /// By their paths in the container, parents first. One that is in place is left alone.
    pub mounts: Vec<(HostPath, Cover)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Cover {
    ReadOnly,
    /// A writable mount on itself, which cannot be renamed.
    Writable,
    /// What stands in for a hidden path, by its path in the second container.
    Blank(HostPath),
}

impl Remount {
    /// Call it while there is one thread.
    pub fn carry_out(&self) -> Result<()> {
        let blank = |(_, cover): &(_, Cover)| match cover {
            Cover::Blank(path) => mount::bind(mount::open_source(path)?, READ_ONLY).map(Some),
            _ => Ok(None),
        };
        let blanks: io::Result<Vec<_>> = self.mounts.iter().map(blank).collect();
        let blanks = blanks.cannot(|| "open what covers a hidden path")?;
        let enter = || -> io::Result<()> {
            let mounts = File::open(format!("/proc/{}/ns/mnt", self.container_init))?;
            Ok(move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?)
        };
        enter().cannot(|| "enter the container's mounts")?;
        for ((path, cover), blank) in self.mounts.iter().zip(blanks) {
            put_in_place(path, cover, blank).cannot(|| format!("protect {path}"))?;
        }
        Ok(())
    }
}

fn put_in_place(path: &HostPath, cover: &Cover, blank: Option<OwnedFd>) -> io::Result<()> {
    let target = mount::open_source(path)?;
    let identity = |fd: &OwnedFd| fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    let about = statx(&target, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
    let is_mounted = about.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    let view = match (cover, blank) {
        (_, Some(blank)) if identity(&blank)? == identity(&target)? => return Ok(()),
        (_, Some(blank)) => blank,
        (Cover::Writable, _) if is_mounted => return Ok(()),
        (Cover::Writable, _) => {
            let view = mount::bind(&target, WRITABLE)?;
            mount::unseal(&view).map(|()| view)?
        }
        _ if is_mounted && mount::is_read_only(&target)? => return Ok(()),
        _ => {
            let view = mount::bind(&target, WRITABLE)?;
            mount::seal(&view).map(|()| view)?
        }
    };
    mount::attach(view, target)
}
