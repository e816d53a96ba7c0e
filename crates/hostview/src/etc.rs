//! Root owns the secrets in /etc, and needs no capability to read what it owns. So for root,
//! whatever there is not world-readable is hidden.
//!
//! Listing the directories takes most of the time, so the names are kept from run to run for as
//! long as no directory changes. The modes are always read afresh.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, FileType, Mode, Stat, statat};
use rustix::process::geteuid;
use sandkeep_confine::GuardKind;
use sandkeep_types::{Error, IoContext, Result};

use crate::Spec;
use crate::host::{entries, read_small};
use crate::layout::{Item, Layout};

/// The name of the kept listing in the sandbox's directory.
pub const LISTING: &str = "etc-listing";
/// A directory that changed this recently could change again without its time showing it.
const SETTLED_SECONDS: i64 = 2;
const ETC: &str = "/etc";

/// The secrets, and a new listing to keep if the old one would not do.
type Found = (Vec<PathBuf>, Option<Vec<u8>>);

/// It takes as long as all the rest of a survey, and so has a thread of its own.
pub struct Search(Option<JoinHandle<Found>>);

impl Search {
    pub fn start(spec: &Spec) -> Result<Self> {
        let private = spec.private_dir.clone();
        let start = || thread::Builder::new().spawn(move || find(&private));
        Ok(Self(geteuid().is_root().then(start).transpose().cannot(|| "start a thread")?))
    }

    /// Returns the listing to keep.
    pub fn hide_secrets(self, layout: &mut Layout) -> Result<Option<Vec<u8>>> {
        let found = self.0.map(JoinHandle::join).transpose();
        let found = found.map_err(|_| Error::failed("cannot search /etc for secrets"))?;
        let found = found.filter(|_| layout.source_of(Path::new(ETC)).is_some());
        let (secrets, listing) = found.unwrap_or_default();
        hide(secrets, layout);
        Ok(listing)
    }
}

fn find(private: &Path) -> Found {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let kept = read_small(&private.join(LISTING)).unwrap_or_default();
    match recheck(Path::new(ETC), &kept) {
        Some(secrets) => (secrets, None),
        None => search(Path::new(ETC), now.cast_signed() - SETTLED_SECONDS),
    }
}

fn hide(secrets: Vec<PathBuf>, layout: &mut Layout) {
    for secret in secrets {
        if layout.is_granted(&secret) {
            continue;
        }
        if layout.items.keys().any(|path| path.starts_with(&secret)) {
            layout.put(secret, Item::Mask);
        } else {
            layout.guard(secret, GuardKind::Hidden);
        }
    }
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

fn is_public(stat: &Stat) -> bool {
    let needed = if is_directory(stat) { Mode::ROTH | Mode::XOTH } else { Mode::ROTH };
    Mode::from_raw_mode(stat.st_mode).contains(needed)
}

/// Changes when a directory's entries or mode do.
fn stamp(stat: &Stat) -> String {
    match is_directory(stat) {
        true => format!("{}:{}.{}", stat.st_ino, stat.st_ctime, stat.st_ctime_nsec),
        false => String::new(),
    }
}

/// The listing has a relative path and a stamp for each entry but links, each ended by a NUL.
fn search(top: &Path, settled: i64) -> Found {
    let (mut secrets, mut listing, mut is_settled) = (Vec::new(), Vec::new(), true);
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let Ok(stat) = rustix::fs::lstat(&path) else { continue };
        let name = path.strip_prefix(top).unwrap_or(&path).as_os_str().as_bytes();
        listing.extend([name, b"\0", stamp(&stat).as_bytes(), b"\0"].concat());
        is_settled &= !is_directory(&stat) || stat.st_ctime < settled;
        if !is_public(&stat) {
            secrets.push(path);
        } else if is_directory(&stat) {
            let inner = entries(&path).filter(|(_, kind)| !kind.is_symlink());
            pending.extend(inner.map(|(path, _)| path));
        }
    }
    listing.extend(END);
    (secrets, is_settled.then_some(listing))
}

/// Tells a whole listing from one that a crash cut short.
const END: &[u8] = b"/end";

fn recheck(top: &Path, listing: &[u8]) -> Option<Vec<PathBuf>> {
    let (directory, mut secrets) = (File::open(top).ok()?, Vec::new());
    let mut fields = listing.strip_suffix(END)?.strip_suffix(b"\0")?.split(|byte| *byte == 0);
    while let Some(name) = fields.next() {
        let stat =
            statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH).ok()?;
        if stamp(&stat).as_bytes() != fields.next()? {
            return None;
        }
        if !is_public(&stat) {
            secrets.push(top.join(OsStr::from_bytes(name)));
        }
    }
    Some(secrets)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_kept_listing_misses_neither_a_new_mode_nor_a_new_file() {
        let directory = tempfile::tempdir().unwrap();
        let (top, file) = (directory.path(), directory.path().join("file"));
        let chmod = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode));
        fs::write(&file, "").and(chmod(&file, 0o644)).and(chmod(top, 0o755)).unwrap();
        assert_eq!(search(top, 0), (vec![], None));

        let listing = search(top, i64::MAX).1.unwrap();
        assert_eq!(recheck(top, &listing), Some(vec![]));
        assert_eq!(recheck(top, &listing[..listing.len() - END.len()]), None);
        chmod(&file, 0o600).unwrap();
        assert_eq!(recheck(top, &listing), Some(vec![file]));
        sandkeep_testkit::wait_until("the directory's time has moved on", || {
            let _new = tempfile::NamedTempFile::new_in(top).unwrap();
            recheck(top, &listing).is_none()
        });
    }
}
