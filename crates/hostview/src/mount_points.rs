//! The mount points that runs have left in a sandbox's private directories.
//!
//! An empty `~/.aws` from an earlier run's grant would mislead a tool, and tell a later run its
//! name. Removing a mount point takes the mount from a live run, so that waits until there is none.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, statat, unlinkat};

use crate::private::open_parent;

/// Notes that a run will mount at `wanted`, which are relative to `private`, and clears away what
/// other runs have left. Keep the file for as long as the run lasts.
pub fn claim(private: &Path, wanted: &BTreeSet<PathBuf>) -> io::Result<File> {
    let path = private.join("mount-points");
    let mut ledger = File::options().read(true).append(true).create(true).open(path)?;
    let is_alone = ledger.try_lock().is_ok();
    if !is_alone {
        ledger.lock_shared()?;
    }
    let mut text = Vec::new();
    ledger.read_to_end(&mut text)?;
    let names = text.split(|byte| *byte == 0).filter(|name| !name.is_empty());
    let mut known: BTreeSet<_> = names.map(|name| PathBuf::from(OsStr::from_bytes(name))).collect();
    if is_alone && !known.is_subset(wanted) {
        // Children before their parents.
        known
            .iter()
            .rev()
            .filter(|old| !wanted.contains(*old))
            .for_each(|old| _ = remove(private, old));
        ledger.set_len(0)?;
        known.clear();
    }
    let new = wanted.difference(&known).flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]);
    ledger.write_all(&new.collect::<Vec<_>>().concat())?;
    ledger.lock_shared()?;
    Ok(ledger)
}

/// What a run has put there since stays.
fn remove(private: &Path, path: &Path) -> io::Result<()> {
    let (directory, name) = open_parent(private, path)?;
    let found = statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
    Ok(match FileType::from_raw_mode(found.st_mode) {
        FileType::Directory => unlinkat(directory, name, AtFlags::REMOVEDIR),
        FileType::RegularFile if found.st_size > 0 => Ok(()),
        _ => unlinkat(directory, name, AtFlags::empty()),
    }?)
}
