//! Whether a directory that a path led to is in the workspace, and where. To the broker, the
//! sandbox's other roots are parts of the workspace that have absolute paths.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use sandkeep_types::{HostPath, RelPath};

use super::entry::{Entry, Found, Inode};
use super::rights;

/// An entry of the workspace.
pub struct Named {
    pub entry: Entry,
    pub path: RelPath,
}

pub enum Located {
    Inside(Named),
    /// Also `.` and `..`, which no call can make, remove or rename.
    Outside(Entry),
}

impl Located {
    pub fn entry(&self) -> &Entry {
        match self {
            Self::Inside(Named { entry, .. }) | Self::Outside(entry) => entry,
        }
    }
}

pub struct Locator {
    pub workspace: OwnedFd,
    path: PathBuf,
    pub roots: Vec<HostPath>,
    /// `/proc/self/fd`.
    descriptors: OwnedFd,
    moves: AtomicU64,
}

impl Locator {
    pub fn new(path: &Path, roots: &[HostPath]) -> Result<Self> {
        let open = |path| fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let (workspace, descriptors) = (open(path)?, open(Path::new("/proc/self/fd"))?);
        Ok(Self {
            workspace,
            path: path.into(),
            roots: roots.into(),
            descriptors,
            moves: AtomicU64::new(0),
        })
    }

    /// Counts the run's renames of directories. A path that was found before one may be stale.
    pub fn moves(&self) -> u64 {
        self.moves.load(Ordering::SeqCst)
    }

    pub fn note_move(&self) {
        self.moves.fetch_add(1, Ordering::SeqCst);
    }

    pub fn named(&self, path: RelPath) -> Result<Named> {
        Ok(Named { entry: Entry::beneath(&self.workspace, &path)?, path })
    }

    pub fn stat(&self, path: &RelPath) -> Option<fs::Stat> {
        rights::as_owner_if_need_be(|| Entry::beneath(&self.workspace, path)?.stat()).ok()?
    }

    pub fn locate(&self, entry: Entry) -> Result<Located> {
        if !entry.has_plain_name() {
            return Ok(Located::Outside(entry));
        }
        let whole = self.path_of(entry.dir.as_fd())?.join(OsStr::from_bytes(&entry.name));
        Ok(match self.covered(&whole)?.filter(|path| !path.is_root()) {
            Some(path) => Located::Inside(Named { path, entry }),
            None => Located::Outside(entry),
        })
    }

    /// For a file that has lost the name it was opened by, this ends in ` (deleted)`.
    pub fn path_within(&self, fd: impl AsFd) -> Result<Option<RelPath>> {
        self.covered(&self.path_of(fd.as_fd())?)
    }

    fn covered(&self, path: &Path) -> Result<Option<RelPath>> {
        if let Some(within) = RelPath::within(path, &self.path) {
            return Ok(Some(within));
        }
        // The host can move the workspace within a granted directory, or take its mount point.
        match self.path_of(self.workspace.as_fd())? {
            now if now.parent().is_none() => Err(Errno::STALE),
            now => Ok(RelPath::covered(path, &now, &self.roots)),
        }
    }

    /// A root is known by its path, so nothing on the way to one may be renamed or removed.
    pub fn require_off_the_way(&self, at: &Located) -> Result<()> {
        let entry = match at {
            Located::Inside(named) if !named.path.is_outside() => return Ok(()),
            _ => at.entry(),
        };
        let (workspace, name) =
            (self.path_of(self.workspace.as_fd())?, OsStr::from_bytes(&entry.name));
        for root in self.roots.iter().map(|root| &**root).chain([&*workspace]) {
            if root.iter().any(|part| part == name)
                && root.starts_with(self.path_of(entry.dir.as_fd())?.join(name))
            {
                return Err(Errno::BUSY);
            }
        }
        Ok(())
    }

    /// Whether `path` is the workspace as it is reached through a root around it.
    pub fn leads_to_workspace(&self, path: &RelPath) -> bool {
        path.as_bytes() == self.path.as_os_str().as_bytes()
    }

    /// The top of the root that `path` lies in.
    pub fn root_of(&self, path: &RelPath) -> RelPath {
        self.tops().rfind(|top| path.starts_with(top)).unwrap_or_default()
    }

    pub fn tops(&self) -> impl DoubleEndedIterator<Item = RelPath> {
        [RelPath::root()]
            .into_iter()
            .chain(self.roots.iter().filter_map(|root| RelPath::outside(root)))
    }

    fn link_of(&self, fd: BorrowedFd<'_>) -> Result<PathBuf> {
        let text = fs::readlinkat(&self.descriptors, fd.as_raw_fd().to_string(), Vec::new())?;
        Ok(std::ffi::OsString::from_vec(text.into_bytes()).into())
    }

    fn path_of(&self, fd: BorrowedFd<'_>) -> Result<PathBuf> {
        match self.link_of(fd) {
            Err(Errno::NAMETOOLONG) => rights::as_owner(|| self.long_path_of(fd)),
            path => path,
        }
    }

    /// The kernel spells no path of more than a page. So a deeper directory's last names are found
    /// in its parents' listings.
    fn long_path_of(&self, directory: BorrowedFd<'_>) -> Result<PathBuf> {
        let find = |dir: BorrowedFd<'_>, name| Entry::new(dir, name)?.find()?.ok_or(Errno::NOENT);
        let mut names = Vec::new();
        let mut at: Found = find(directory, ".").map_err(|_| Errno::NAMETOOLONG)?;
        loop {
            match self.link_of(at.fd.as_fd()) {
                Err(Errno::NAMETOOLONG) => {}
                path => return Ok(names.iter().rev().fold(path?, |path, name| path.join(name))),
            }
            let parent = find(at.fd.as_fd(), "..")?;
            let is_it = |name: &Vec<u8>| {
                let stat = fs::statat(&parent.fd, name, fs::AtFlags::SYMLINK_NOFOLLOW);
                stat.is_ok_and(|stat| Inode::of(&stat) == at.inode())
            };
            let name = parent.names()?.into_iter().find(is_it).ok_or(Errno::NOENT)?;
            names.push(std::ffi::OsString::from_vec(name));
            at = parent;
        }
    }
}

/// Where `path` is once `from` has been renamed to `to`.
pub fn moved(path: &RelPath, from: &RelPath, to: &RelPath) -> RelPath {
    if !path.starts_with(from) {
        return path.clone();
    }
    path.names().skip(from.names().count()).fold(to.clone(), |above, name| above.join(name))
}

/// The keys at and beneath `top`, which is not the workspace's top.
pub fn keys_beneath<T>(map: &BTreeMap<RelPath, T>, top: &RelPath) -> Vec<RelPath> {
    // Paths sort by their bytes, and no name comes before this one.
    let beneath = map.range(top.join([1])..).take_while(|(path, _)| path.starts_with(top));
    map.get_key_value(top).into_iter().chain(beneath).map(|(path, _)| path.clone()).collect()
}

pub fn take_beneath<T>(map: &mut BTreeMap<RelPath, T>, top: &RelPath) -> Vec<(RelPath, T)> {
    keys_beneath(map, top).iter().filter_map(|path| map.remove_entry(path)).collect()
}
