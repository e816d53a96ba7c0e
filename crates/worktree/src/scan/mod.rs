//! One pass over a workspace, or over the parts of it that may have changed.

mod caches;
mod earlier;
mod file;

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rayon::prelude::*;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, fstat, fstatfs, openat, readlinkat, statat};
use rustix::io::Errno;
use sandkeep_store::{Batch, Store};
use sandkeep_tree::{self as tree, Amendments, Dir, Entry, MAX_DEPTH, Metadata, Node, Skip};
use sandkeep_types::{Error, RelPath, Result};

use crate::cache::{Detail, Known, KnownDir, MAX_LEFT_IN_STORE};
use crate::fsutil::{self, open_dir};
use crate::room::Room;
use crate::watcher::{Touch, Touched, Watch, Watcher};
use crate::{WorkProgress, Written, pool};

/// How often to look again at a name that is swapped between two calls.
const ATTEMPTS: usize = 8;
/// File systems that others write to without this kernel hearing of it, by `statfs` type: NFS,
/// FUSE, 9P, SMB in three versions, Ceph, AFS, Lustre, VirtualBox's shares, GFS2 and OCFS2.
const SHARED_FILE_SYSTEMS: [u32; 12] = [
    0x6969,
    0x6573_5546,
    0x0102_1997,
    0x517b,
    0xff53_4d42,
    0xfe53_4d42,
    0x00c3_6400,
    0x5346_414f,
    0x0bd0_0bd0,
    0x786f_4256,
    0x0116_1970,
    0x7461_636f,
];

/// What a capture leaves out, and how much it may take in.
#[derive(Clone, Copy)]
pub struct ScanRules<'a> {
    pub excluded: Option<&'a (dyn Fn(&RelPath) -> bool + Sync)>,
    /// A cache tag cannot exclude what this tree covers.
    pub previous: Option<Dir>,
    /// Nor these paths.
    pub always_covered: &'a [RelPath],
    /// Directories that are not this root's to hold.
    pub elsewhere: &'a [RelPath],
    pub max_entries: u64,
    /// Once this is true, the capture fails soon.
    pub is_abandoned: &'a (dyn Fn() -> bool + Sync),
}

impl ScanRules<'_> {
    /// Nothing is left out but build caches.
    pub const NONE: Self = Self {
        excluded: None,
        previous: None,
        always_covered: &[],
        elsewhere: &[],
        max_entries: u64::MAX,
        is_abandoned: &|| false,
    };

    pub(crate) fn is_excluded(&self, path: &RelPath) -> bool {
        self.excluded.is_some_and(|excluded| excluded(path))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Totals {
    pub entries: u64,
    pub bytes: u64,
}

/// What a scan learnt beside the tree.
#[derive(Default)]
pub struct Findings {
    /// A directory cannot be watched, or its watch would miss writes.
    pub blind: AtomicBool,
    pub out_of_watches: AtomicBool,
    /// A file has gained a name, and the watcher does not say which other names it has.
    pub new_links: AtomicBool,
    pub dropped_dirs: AtomicBool,
    pub files_read: AtomicU64,
    pub examined: AtomicU64,
    bytes_read: AtomicU64,
    listed: AtomicU64,
    room: Room,
}

pub struct Scan<'a> {
    pub store: &'a Store,
    pub batch: &'a Batch<'a>,
    pub watcher: Option<&'a Watcher>,
    pub rules: ScanRules<'a>,
    pub progress: WorkProgress<'a>,
    pub findings: &'a Findings,
    pub written: &'a Written,
}

/// The directory whose entries are being looked at.
#[derive(Clone, Copy)]
struct At<'a> {
    fd: BorrowedFd<'a>,
    path: &'a RelPath,
    device: u64,
    watch: Option<Watch>,
    /// Look at every entry, not only at the touched ones.
    all: bool,
}

/// Why an entry was not captured.
enum Miss {
    /// It became something else between two calls.
    Swapped,
    Gone,
    Closed,
    Failed(Error),
}

impl From<Error> for Miss {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub fn too_many_entries(limit: u64) -> Error {
    Error::refused(format!("the workspace has more than the limit of {limit} entries")).hint(
        "leave directories out with `snapshot.exclude` in config.yaml, or raise \
         `snapshot.max_entries` there",
    )
}

fn unreadable(path: &RelPath, cause: Errno) -> Error {
    let error = Error::io(format!("read {path} for a snapshot"), cause);
    if matches!(cause, Errno::ACCESS | Errno::PERM) {
        return error.hint(
            "make it readable (`chmod u+rX`, or `chown` it to yourself), or leave it out with \
             `snapshot.exclude` in config.yaml",
        );
    }
    error
}

impl At<'_> {
    /// The user's own is never left out for its mode, or a run could hide a change that way.
    fn is_somebody_elses(&self, name: &[u8]) -> bool {
        let stat = statat(self.fd, name, AtFlags::SYMLINK_NOFOLLOW).or_else(|_| fstat(self.fd));
        stat.is_ok_and(|stat| stat.st_uid != rustix::process::geteuid().as_raw())
    }

    fn miss(&self, name: &[u8], cause: Errno) -> Miss {
        match cause {
            Errno::NOENT => Miss::Gone,
            Errno::ACCESS | Errno::PERM if self.is_somebody_elses(name) => Miss::Closed,
            Errno::LOOP | Errno::NOTDIR | Errno::NXIO | Errno::INVAL => Miss::Swapped,
            _ => Miss::Failed(unreadable(&self.path.join(name), cause)),
        }
    }
}

impl Scan<'_> {
    /// Captures the directory open at `fd`. Unless `all`, what `old` says of an entry that was not
    /// touched is believed.
    pub fn dir(
        &self,
        fd: BorrowedFd,
        path: &RelPath,
        parent_device: Option<u64>,
        old: Option<KnownDir>,
        touched: Option<&Touched>,
        all: bool,
    ) -> Result<KnownDir> {
        let stat = fstat(fd).map_err(|cause| unreadable(path, cause))?;
        let metadata = Metadata {
            mode: fsutil::permissions(&stat),
            attributes: self.attributes(fd, &stat, path)?,
        };
        let is_quiet = !all && touched.is_none_or(|touched| touched.below.is_empty());
        let old = match old {
            Some(mut old) if is_quiet && !old.needs_look => {
                old.dir = old.dir.with(metadata);
                return Ok(old);
            }
            old => {
                old.and_then(|old| Some((Some(old.dir), old.watch, old.into_entries(self.store)?)))
            }
        };
        let all = all || old.is_none();
        let (old_dir, mut watch, mut entries) = old.unwrap_or_default();
        let names = if all {
            watch = self.watch(fd, path, parent_device != Some(stat.st_dev));
            self.list(fd, path)?
        } else {
            touched.map(|touched| touched.below.keys().cloned().collect()).unwrap_or_default()
        };
        let at = At { fd, path, device: stat.st_dev, watch, all };

        let is_wide = all || names.len() > pool::NOT_WORTH_SHARING;
        let mut changed = self.admit(names, &mut entries, all);
        let mut amendments = Amendments::new();
        let look = |known: &mut Known| {
            let touched = touched.and_then(|touched| touched.below.get(&known.entry.name));
            self.entry(at, known, touched)
        };
        if is_wide {
            changed |= pool::shared(|| {
                entries.par_iter_mut().map(look).try_reduce(|| false, |a, b| Ok(a | b))
            })?;
        } else {
            for known in &mut entries {
                if look(known)? {
                    let Entry { name, node } = known.entry.clone();
                    let is_there = !matches!(known.detail, Detail::Absent);
                    amendments.insert(name, is_there.then_some(node));
                    changed = true;
                }
            }
        }
        entries.retain(|known| !matches!(known.detail, Detail::Absent));
        entries.shrink_to_fit();
        let write = || tree::write_dir(self.batch, 0, entries.iter().map(|known| &known.entry));
        let dir = match old_dir {
            Some(old) if !changed => old,
            Some(old) if !is_wide && entries.len() > MAX_LEFT_IN_STORE => {
                let amended = tree::amend_pages(self.store, self.batch, &old, &amendments)?;
                amended.map_or_else(write, Ok)?
            }
            _ => write()?,
        };
        Ok(KnownDir::new(dir.with(metadata), watch, entries))
    }

    /// Brings up to date the entry at `path`, in a directory of which nothing else is looked at.
    pub fn lone_entry(&self, parent: BorrowedFd, path: &RelPath, known: &mut Known) -> Result<()> {
        let at = At {
            fd: parent,
            path: &path.parent().unwrap_or_default(),
            device: 0,
            watch: None,
            all: true,
        };
        self.entry(at, known, Some(&Touched { touch: Touch::Opened, ..Touched::default() }))
            .map(drop)
    }

    fn watch(&self, fd: BorrowedFd, path: &RelPath, new_device: bool) -> Option<Watch> {
        let shared = new_device
            && fstatfs(fd).map_or(true, |fs| SHARED_FILE_SYSTEMS.contains(&(fs.f_type as u32)));
        let add = |watcher: &Watcher| {
            watcher.add(fd, path).inspect_err(|cause| {
                let is_limit = cause.kind() == ErrorKind::StorageFull;
                self.findings.out_of_watches.fetch_or(is_limit, Relaxed);
            })
        };
        let watch = self.watcher.and_then(|watcher| add(watcher).ok());
        if shared || watch.is_none() {
            self.findings.blind.store(true, Relaxed);
        }
        watch
    }

    fn list(&self, fd: BorrowedFd, path: &RelPath) -> Result<Vec<Box<[u8]>>> {
        let names = match fsutil::list(fd) {
            Err(Errno::NOENT) => Vec::new(),
            listed => listed.map_err(|cause| unreadable(path, cause))?,
        };
        let count = names.len() as u64;
        if self.findings.listed.fetch_add(count, Relaxed) + count > self.rules.max_entries {
            return Err(too_many_entries(self.rules.max_entries));
        }
        Ok(names)
    }

    /// Gives each of the sorted names an entry. If they are `complete`, it drops the others, and says
    /// whether there were any.
    fn admit(&self, names: Vec<Box<[u8]>>, entries: &mut Vec<Known>, complete: bool) -> bool {
        let (mut names, mut new, count) = (names.into_iter().peekable(), Vec::new(), entries.len());
        entries.retain(|Known { entry, .. }| {
            new.extend(std::iter::from_fn(|| names.next_if(|name| *name < entry.name)));
            let stays = names.next_if_eq(&entry.name).is_some() || !complete;
            if !stays && entry.node.as_dir().is_some() {
                self.findings.dropped_dirs.store(true, Relaxed);
            }
            stays
        });
        let lost = entries.len() < count;
        new.extend(names);
        if !new.is_empty() {
            entries.reserve_exact(new.len());
            entries.extend(new.into_iter().map(Known::absent));
            entries.sort_by(|a, b| a.entry.name.cmp(&b.entry.name));
        }
        lost
    }

    /// Brings an entry up to date, and says whether it has changed.
    fn entry(&self, at: At, known: &mut Known, touched: Option<&Touched>) -> Result<bool> {
        if !at.all && touched.is_none() && !known.needs_look() {
            return Ok(false);
        }
        self.findings.examined.fetch_add(1, Relaxed);
        let mut detail = std::mem::replace(&mut known.detail, Detail::Absent);
        let Entry { name, node: old } = &known.entry;
        let old = Some(old).filter(|_| !matches!(detail, Detail::Absent));
        let was_dir = matches!(detail, Detail::Dir(_));
        if was_dir && touched.is_some_and(|touched| touched.touch == Touch::Replaced) {
            self.findings.dropped_dirs.store(true, Relaxed);
        }
        for _ in 0..ATTEMPTS {
            let old_detail = std::mem::replace(&mut detail, Detail::None);

            let (node, detail) = match self.node(at, name, old, old_detail, touched) {
                Ok(found) => found,
                Err(Miss::Closed) => (Node::Skipped(Skip::Unreadable), Detail::None),
                Err(Miss::Gone) => return Ok(old.is_some()),
                Err(Miss::Failed(error)) => return Err(error),
                Err(Miss::Swapped) => continue,
            };
            let differs = old != Some(&node);
            (known.entry.node, known.detail) = (node, detail);
            return Ok(differs);
        }
        Err(Error::conflict(format!("{} keeps changing its type", at.path.join(name)))
            .hint("stop the program that is replacing it, and try again"))
    }

    fn node(
        &self,
        at: At,
        name: &[u8],
        old: Option<&Node>,
        detail: Detail,
        touched: Option<&Touched>,
    ) -> Result<(Node, Detail), Miss> {
        let stat = statat(at.fd, name, AtFlags::SYMLINK_NOFOLLOW).map_err(|e| at.miss(name, e))?;
        if self.rules.excluded.is_some_and(|excluded| excluded(&at.path.join(name))) {
            return Ok((Node::Skipped(Skip::Configured), Detail::None));
        }
        let node = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => return self.subdir(at, name, old, detail, touched),
            FileType::RegularFile => {
                let touch = touched.map_or(Touch::None, |touched| touched.touch);
                return self.file(at, name, &stat, (old, detail), touch);
            }
            FileType::Symlink => {
                let target = readlinkat(at.fd, name, Vec::new()).map_err(|e| at.miss(name, e))?;
                Node::Symlink(target.into_bytes().into())
            }
            FileType::Fifo => {
                // Not for reading, which would let a waiting writer go on.
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let fifo =
                    openat(at.fd, name, flags, Mode::empty()).map_err(|e| at.miss(name, e))?;
                let attributes = self.attributes(fifo.as_fd(), &stat, &at.path.join(name))?;
                Node::Fifo { mode: fsutil::permissions(&stat), attributes }
            }
            _ => Node::Skipped(Skip::Special),
        };
        Ok((node, Detail::None))
    }

    fn subdir(
        &self,
        at: At,
        name: &[u8],
        old: Option<&Node>,
        detail: Detail,
        touched: Option<&Touched>,
    ) -> Result<(Node, Detail), Miss> {
        let path = at.path.join(name);
        if path.names().count() > MAX_DEPTH {
            return Ok((Node::Skipped(Skip::TooDeep), Detail::None));
        }
        if self.rules.elsewhere.contains(&path) {
            return Ok((Node::Skipped(Skip::Elsewhere), Detail::None));
        }
        let fd = open_dir(at.fd, name).map_err(|cause| at.miss(name, cause))?;
        let covered = old.is_some_and(|old| !matches!(old, Node::Skipped(_)));
        if !covered && self.rules.is_cache(self.store, fd.as_fd(), &path) {
            return Ok((Node::Skipped(Skip::Cache), Detail::None));
        }
        let old = if let Detail::Dir(old) = detail { Some(*old) } else { None };
        let all = at.all || touched.is_some_and(|touched| touched.touch == Touch::Replaced);
        let known = self.dir(fd.as_fd(), &path, Some(at.device), old, touched, all)?;
        Ok((Node::Dir(known.dir), Detail::Dir(Box::new(known))))
    }
}
