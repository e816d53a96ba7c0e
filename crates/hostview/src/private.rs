//! The sandbox's lasting directory on the host.
//!
//! ```text
//! home/                         the private home
//! tools/NAME/                   stands in for a tool's directory outside the home
//! caches/SLOT/lock              held by the run that uses this slot
//! caches/SLOT/NAME/{upper,work} an overlay: one for all caches in the home, one for each other
//! etc-listing                   the names in /etc, for root
//! mount-points                  what runs have mounted on in those, shared by the live ones
//! settings/NAME                 a settings file as it was last copied in
//! ```

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, renameat, unlinkat};
use sandkeep_types::{Error, IoContext, Result};

use crate::host::{entries, read_small};
use crate::shown;

/// The name of the private home.
pub const HOME: &str = "home";
/// As many runs of one sandbox can be live at once.
const MAX_SLOTS: usize = 1024;

pub fn make_directory(path: &Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.cannot(|| format!("create {}", shown(path)))
}

pub fn slot(private: &Path, number: usize) -> PathBuf {
    private.join("caches").join(number.to_string())
}

/// The first slot that no live run has, since two overlays may not share their directories.
pub fn take_slot(private: &Path) -> Result<(PathBuf, File)> {
    let (number, lock) = take_number(&private.join("caches"), MAX_SLOTS)?;
    Ok((slot(private, number), lock))
}

/// The lowest that is free. It is taken for as long as the file is kept.
pub fn take_number(directory: &Path, limit: usize) -> Result<(usize, File)> {
    for number in 0..limit {
        let slot = directory.join(number.to_string());
        let path = slot.join("lock");
        let open = || File::options().append(true).create(true).open(&path);
        let lock = match open() {
            Ok(lock) => lock,
            Err(_) => {
                make_directory(&slot)?;
                open().cannot(|| format!("create {}", shown(&path)))?
            }
        };
        match lock.try_lock() {
            Ok(()) => return Ok((number, lock)),
            Err(fs::TryLockError::WouldBlock) => {}
            Err(fs::TryLockError::Error(cause)) => {
                return Err(Error::io(format!("lock {}", shown(&path)), cause));
            }
        }
    }
    Err(Error::refused(format!("this sandbox has {limit} live runs, which is the limit"))
        .hint("wait for some to end"))
}

/// A file for a private directory.
pub struct Settings {
    /// Relative to the sandbox's directory.
    pub path: PathBuf,
    pub content: Vec<u8>,
}

/// Copies in each file that has changed on the host, and takes out each that is no longer wanted.
///
/// They are copies and not mounts so that `git config --global` and `npm config set` work. Such an
/// edit lasts until the host's file changes.
pub fn update_settings(private: &Path, wanted: &[Settings]) -> Result<()> {
    let records = private.join("settings");
    let record_of = |path: &Path| records.join(path.to_string_lossy().replace('/', "%"));
    for (record, _) in entries(&records) {
        let name = record.file_name().unwrap_or_default().to_string_lossy().replace('%', "/");
        if !wanted.iter().any(|settings| settings.path == Path::new(&name)) {
            if let Ok((directory, name)) = open_parent(private, Path::new(&name)) {
                let _ = unlinkat(directory, name, AtFlags::empty());
            }
            let _ = fs::remove_file(record);
        }
    }
    for Settings { path, content } in wanted {
        let record = record_of(path);
        let is_there = || fs::symlink_metadata(private.join(path)).is_ok();
        if read_small(&record).as_ref() == Some(content) && is_there() {
            continue;
        }
        make_directory(&records)?;
        let staged = stage(private, content)?;
        let moved = open_parent(private, path)
            .and_then(|(directory, name)| Ok(renameat(CWD, &staged, directory, name)?));
        match moved {
            Ok(()) => fs::write(&record, content).cannot(|| format!("write {}", shown(&record)))?,
            // The sandbox has put something of its own in the way, which is its loss alone.
            Err(_) => drop(fs::remove_file(&staged)),
        }
    }
    Ok(())
}

/// A file that is whole by the time that it is renamed to its place.
fn stage(private: &Path, content: &[u8]) -> Result<PathBuf> {
    let staged = private.join(format!("staged-{}", std::process::id()));
    fs::write(&staged, content).cannot(|| format!("write {}", shown(&staged)))?;
    Ok(staged)
}

/// Keeps something that only saves time.
pub fn remember(private: &Path, name: &str, content: &[u8]) {
    if let Ok(staged) = stage(private, content) {
        let _ = fs::rename(staged, private.join(name));
    }
}

/// The sandbox writes these directories, perhaps at this moment, so no link is followed.
pub fn open_parent<'p>(top: &Path, path: &'p Path) -> io::Result<(OwnedFd, &'p std::ffi::OsStr)> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut directory = openat(CWD, top, flags, Mode::empty())?;
    for name in path.parent().into_iter().flatten() {
        let _ = mkdirat(&directory, name, Mode::RWXU);
        directory = openat(&directory, name, flags, Mode::empty())?;
    }
    Ok((directory, path.file_name().ok_or(io::ErrorKind::InvalidInput)?))
}
