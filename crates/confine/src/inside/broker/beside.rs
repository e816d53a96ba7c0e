//! Refusing what a run makes beside the workspace.
//!
//! Those directories are the sandbox's private ones. A write there would succeed, and never reach the user.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;

use rustix::fs;
use rustix::io::{Errno, Result};
use sandkeep_types::HostPath;

use super::entry::{Entry, Inode};
use super::lock;
use crate::recording::Enclosing;

const MAX_REPORTED: usize = 8;

pub struct Beside {
    directories: Vec<(Inode, Enclosing)>,
    refused: Mutex<BTreeSet<HostPath>>,
}

impl Beside {
    pub fn new(all: Vec<Enclosing>) -> Self {
        let found =
            all.into_iter().filter_map(|one| Some((Inode::of(&fs::stat(&*one.path).ok()?), one)));
        Self { directories: found.collect(), refused: Mutex::default() }
    }

    /// For a name that is to be made. `leaves_workspace` says whether its path went up from there.
    pub fn check(&self, entry: &Entry, leaves_workspace: impl FnOnce() -> bool) -> Result<()> {
        let within = Inode::of(&fs::fstat(&entry.dir)?);
        let Some((_, directory)) = self.directories.iter().find(|(inode, _)| *inode == within)
        else {
            return Ok(());
        };
        if directory.has_other_uses && !leaves_workspace() || entry.stat()?.is_some() {
            return Ok(());
        }
        let mut refused = lock(&self.refused);
        if refused.len() < MAX_REPORTED {
            refused.extend(HostPath::new(directory.path.join(OsStr::from_bytes(&entry.name))));
        }
        Err(Errno::ROFS)
    }

    pub fn refused(&self) -> Vec<HostPath> {
        lock(&self.refused).iter().cloned().collect()
    }
}
