//! One pass over a workspace, or over the parts of it that may have changed.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rayon::prelude::*;
use rustix::fs::{AtFlags, FileType, Stat, fstat, fstatfs, readlinkat, statat};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use sandkeep_confine::is_open_for_writing;
use sandkeep_store::{Batch, Store};
use sandkeep_tree::{self as tree, Dir, Entry, MAX_DEPTH, Mtime, Node, Skip};
use sandkeep_types::{Error, RelPath, Result};

use crate::cache::{Detail, Known, KnownDir, Stamp, Trust};
use crate::fsutil::{self, open_dir, open_file};
use crate::watcher::{Touch, Touched, Watch, Watcher};
use crate::{Progress, is_staging_name, pool};

const CACHE_TAG: &[u8; 43] = b"Signature: 8a477f597d28d172789f06886806bc55";
/// How often to look again at a name that is swapped between two calls.
const ATTEMPTS: usize = 8;
/// A file that is read in the tick of its last change must be read again, unless it is waited out.
const WORTH_A_TICK: i64 = 16 << 20;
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
pub struct Rules<'a> {
    pub excluded: Option<&'a (dyn Fn(&RelPath) -> bool + Sync)>,
    /// A cache tag cannot exclude what this tree covers.
    pub previous: Option<Dir>,
    /// Nor these paths.
    pub always_covered: &'a [RelPath],
    pub max_entries: u64,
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
}

pub struct Scan<'a> {
    pub store: &'a Store,
    pub batch: &'a Batch<'a>,
    pub watcher: Option<&'a Watcher>,
    pub rules: Rules<'a>,
    pub progress: Progress<'a>,
    pub findings: &'a Findings,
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
    fn miss(&self, name: &[u8], cause: Errno) -> Miss {
        match cause {
            Errno::NOENT => Miss::Gone,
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
        let mode = fsutil::permissions(&stat);
        let is_quiet = !all && touched.is_none_or(|touched| touched.below.is_empty());
        let old = match old {
            Some(mut old) if is_quiet && !old.needs_look => {
                old.dir.mode = mode;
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
        let look = |known: &mut Known| {
            let touched = touched.and_then(|touched| touched.below.get(&known.entry.name));
            self.entry(at, known, touched)
        };
        changed |= match is_wide {
            true => pool::shared(|| {
                entries.par_iter_mut().map(look).try_reduce(|| false, |a, b| Ok(a | b))
            })?,
            false => entries
                .iter_mut()
                .try_fold(false, |any, known| Ok::<_, Error>(look(known)? | any))?,
        };
        entries.retain(|known| !matches!(known.detail, Detail::Absent));
        entries.shrink_to_fit();
        let dir = match old_dir {
            Some(old) if !changed => Dir { mode, ..old },
            _ => tree::write_dir(self.batch, mode, entries.iter().map(|known| &known.entry))?,
        };
        Ok(KnownDir::new(dir, watch, entries))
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
            match self.node(at, name, old, old_detail, touched) {
                Ok((node, detail)) => {
                    let differs = old != Some(&node);
                    (known.entry.node, known.detail) = (node, detail);
                    return Ok(differs);
                }
                Err(Miss::Gone) => return Ok(old.is_some()),
                Err(Miss::Failed(error)) => return Err(error),
                Err(Miss::Swapped) => {}
            }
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
                let old = match (old, detail) {
                    (Some(Node::File(file)), Detail::File(stamp)) => Some((*file, stamp)),
                    _ => None,
                };
                let touch = touched.map_or(Touch::None, |touched| touched.touch);
                let (file, stamp) = self.file(at, name, &stat, old, touch)?;
                return Ok((Node::File(file), Detail::File(stamp)));
            }
            FileType::Symlink => {
                let target = readlinkat(at.fd, name, Vec::new()).map_err(|e| at.miss(name, e))?;
                Node::Symlink(target.into_bytes().into())
            }
            FileType::Fifo => Node::Fifo { mode: fsutil::permissions(&stat) },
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
        let fd = open_dir(at.fd, name).map_err(|cause| at.miss(name, cause))?;
        let covered = old.is_some_and(|old| !matches!(old, Node::Skipped(_)));
        if !covered && has_cache_tag(fd.as_fd()) && self.may_skip(fd.as_fd(), &path)? {
            return Ok((Node::Skipped(Skip::Cache), Detail::None));
        }
        let old = if let Detail::Dir(old) = detail { Some(*old) } else { None };
        let all = at.all || touched.is_some_and(|touched| touched.touch == Touch::Replaced);
        let known = self.dir(fd.as_fd(), &path, Some(at.device), old, touched, all)?;
        Ok((Node::Dir(known.dir), Detail::Dir(Box::new(known))))
    }

    /// A tag must not hide what was covered, nor what the host might run.
    fn may_skip(&self, fd: BorrowedFd, path: &RelPath) -> Result<bool> {
        let has = |name| statat(fd, name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        let related = |other: &RelPath| path.starts_with(other) || other.starts_with(path);
        if has(".git")
            || has("HEAD")
            || path.names().any(|name| name == b".git" || is_staging_name(name, None))
            || self.rules.always_covered.iter().any(related)
        {
            return Ok(false);
        }
        let Some(previous) = &self.rules.previous else { return Ok(true) };
        // A damaged tree cannot say, and covering too much is the safe mistake.
        Ok(matches!(tree::lookup(self.store, previous, path), Ok(None | Some(Node::Skipped(_)))))
    }

    fn file(
        &self,
        at: At,
        name: &[u8],
        stat: &Stat,
        old: Option<(tree::File, Stamp)>,
        touch: Touch,
    ) -> Result<(tree::File, Stamp), Miss> {
        let unchanged = old.filter(|(file, stamp)| {
            touch <= Touch::Opened
                && stamp.trust == Trust::Settled
                && (stamp.inode, stamp.ctime) == (stat.st_ino, fsutil::ctime(stat))
                && *file == describe(stat, file.content, stat.st_size as u64)
                && self.store.contains(&file.content)
        });
        if let (Some(known), Touch::None) = (unchanged, touch) {
            return Ok(known);
        }

        if let Some((watcher, watch)) = self.watcher.zip(at.watch) {
            watcher.expect_open(watch, name);
        }
        let now = match stat.st_size > WORTH_A_TICK {
            true => tick_past(fsutil::ctime(stat)),
            false => coarse_time(),
        };
        let fd = open_file(at.fd, name).map_err(|cause| at.miss(name, cause))?;
        let busy = is_open_for_writing(fd.as_fd());
        if let (Some(known), false) = (unchanged, busy) {
            return Ok(known);
        }
        let stat = fstat(&fd).map_err(|cause| at.miss(name, cause))?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(Miss::Swapped);
        }
        // No further than its size now, or a file that keeps growing would never end.
        let expected = stat.st_size as u64;
        let (content, size) = tree::write_file(self.batch, File::from(fd).take(expected), expected)
            .map_err(|error| error.context(at.path.join(name)))?;
        let file = describe(&stat, content, size);

        if file.link.is_some() && old.is_none_or(|(old, _)| old.link != file.link) {
            self.findings.new_links.store(true, Relaxed);
        }
        (self.progress)(Totals {
            entries: self.findings.files_read.fetch_add(1, Relaxed) + 1,
            bytes: self.findings.bytes_read.fetch_add(size, Relaxed) + size,
        });
        let ctime = fsutil::ctime(&stat);
        // Whole seconds suggest a file system that keeps nothing finer, and FAT keeps even ones.
        let tick = if ctime.nanos == 0 { 2 } else { 0 };
        let settled = ctime < Mtime { secs: now.secs - tick, ..now };
        let trust = match (busy, settled) {
            (true, _) => Trust::Busy,
            (false, true) => Trust::Settled,
            (false, false) => Trust::Recent,
        };
        Ok((file, Stamp { inode: stat.st_ino, ctime, trust }))
    }
}

/// The clock that file times come from.
fn coarse_time() -> Mtime {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    Mtime { secs: now.tv_sec, nanos: now.tv_nsec as u32 }
}

/// Waits for that clock to pass `time`, but for no longer than its longest tick.
fn tick_past(time: Mtime) -> Mtime {
    for _ in (0..12).take_while(|_| coarse_time() <= time) {
        std::thread::sleep(Duration::from_millis(1));
    }
    coarse_time()
}

fn describe(stat: &Stat, content: sandkeep_types::Digest, size: u64) -> tree::File {
    let link = NonZeroU64::new(stat.st_ino).filter(|_| stat.st_nlink > 1);
    tree::File { mode: fsutil::permissions(stat), size, mtime: fsutil::mtime(stat), content, link }
}

fn has_cache_tag(dir: BorrowedFd) -> bool {
    let mut start = [0; CACHE_TAG.len()];
    open_file(dir, b"CACHEDIR.TAG")
        .is_ok_and(|tag| rustix::io::pread(tag, &mut start, 0).is_ok() && start == *CACHE_TAG)
}
