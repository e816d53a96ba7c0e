//! Root owns the secrets in /etc, and needs no capability to read what it owns. So for root,
//! whatever there is not world-readable is hidden.
//!
//! Listing the directories takes most of the time, so the names are kept from run to run for as
//! long as no directory changes. The modes are always read afresh.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{AtFlags, FileType, Mode, Stat, statat};
use rustix::process::geteuid;
use sandkeep_confine::MountGuardKind;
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

/// It takes longer than all the rest of a survey. So a thread starts on it, and whoever wants the
/// answer joins in.
pub struct Search(Option<Started>);

struct Started {
    kept: Arc<Kept>,
    /// Gives the secrets among its share, or all that it found without the listing.
    helper: JoinHandle<Result<Vec<PathBuf>, Found>>,
}

impl Search {
    pub fn start(spec: &Spec) -> Result<Self> {
        if !geteuid().is_root() {
            return Ok(Self(None));
        }
        let listing = read_small(&spec.private_dir.join(LISTING)).unwrap_or_default();
        let kept = Arc::new(Kept::new(listing));
        let shared = Arc::clone(&kept);
        let help = move || shared.recheck(Path::new(ETC)).ok_or_else(search_afresh);
        let helper = thread::Builder::new().spawn(help);
        Ok(Self(Some(Started { kept, helper: helper.cannot(|| "start a thread")? })))
    }

    /// Returns the listing to keep.
    pub fn hide_secrets(self, layout: &mut Layout) -> Result<Option<Vec<u8>>> {
        let needed = self.0.filter(|_| layout.source_of(Path::new(ETC)).is_some());
        let (secrets, listing) = needed.map(Started::finish).transpose()?.unwrap_or_default();
        hide(secrets, layout);
        Ok(listing)
    }
}

impl Started {
    fn finish(self) -> Result<Found> {
        let (ours, theirs) = (self.kept.recheck(Path::new(ETC)), self.helper.join());
        Ok(match (ours, theirs.map_err(|_| Error::failed("cannot search /etc for secrets"))?) {
            (_, Err(all)) => all,
            (Some(ours), Ok(theirs)) => ([ours, theirs].concat(), None),
            (None, Ok(_)) => search_afresh(),
        })
    }
}

fn search_afresh() -> Found {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    search(Path::new(ETC), now.cast_signed() - SETTLED_SECONDS)
}

fn hide(mut secrets: Vec<PathBuf>, layout: &mut Layout) {
    secrets.sort();
    for secret in secrets {
        if layout.is_granted(&secret) {
            continue;
        }
        if layout.items.keys().any(|path| path.starts_with(&secret)) {
            layout.put(secret, Item::Mask);
        } else {
            layout.guard(secret, MountGuardKind::Hidden);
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

/// An earlier listing, whose entries any number of threads share out.
struct Kept {
    listing: Vec<u8>,
    /// How many entries have been claimed.
    claimed: AtomicUsize,
}

impl Kept {
    fn new(listing: Vec<u8>) -> Self {
        Self { listing, claimed: AtomicUsize::new(0) }
    }

    /// The secrets among this thread's share, or `None` if the listing is out of date.
    fn recheck(&self, top: &Path) -> Option<Vec<PathBuf>> {
        let (directory, mut secrets) = (File::open(top).ok()?, Vec::new());
        let fields = self.listing.strip_suffix(END)?.strip_suffix(b"\0")?;
        let fields: Vec<_> = fields.split(|byte| *byte == 0).collect();
        let (entries, []) = fields.as_chunks() else { return None };
        while let Some([name, old]) = entries.get(self.claimed.fetch_add(1, Ordering::Relaxed)) {
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
            let stat = statat(&directory, *name, flags).ok()?;
            if stamp(&stat).as_bytes() != *old {
                return None;
            }
            if !is_public(&stat) {
                secrets.push(top.join(OsStr::from_bytes(name)));
            }
        }
        Some(secrets)
    }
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

        let recheck = |top, listing: &[u8]| Kept::new(listing.into()).recheck(top);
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
