//! Keeping one workspace's tree up to date.

mod root;

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::fs::{fstat, fstatfs};
use sandkeep_store::Store;
use sandkeep_tree::Dir;
use sandkeep_types::{HostPath, IoContext, RelPath, Result};

use crate::cache::{Known, KnownDir};
use crate::scan::{Findings, Scan, too_many_entries};
use crate::watcher::Watcher;
use crate::{ScanRules, Totals, WorkProgress, Written, fsutil};

pub use root::{CapturedRoot, make_root};

/// A scan that read this many files is worth saving at once, in case of a crash.
const WORTH_SAVING: u64 = 2000;
/// How long the watches stay given up, once the kernel has refused one.
const WITHOUT_WATCHES: Duration = Duration::from_secs(600);
/// Write times are not kept for mapped files there, so stamps hold only while we watch.
const TMPFS: u32 = 0x0102_1994;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// What the watcher saw, and what it is known to miss.
    Watched,
    /// Every entry.
    Full,
}

#[derive(Clone, Copy, Debug)]
pub struct Captured {
    pub root: Dir,
    pub totals: Totals,
    pub files_read: u64,
    /// How many entries were looked at on the disk.
    pub examined: u64,
    /// False when each capture has to look at every entry.
    pub watched: bool,
}

pub struct Tracker {
    workspace: HostPath,
    /// Where its tree belongs in a sandbox's: the top, or for another root its absolute path.
    top: RelPath,
    /// A root that is no directory, or is left out.
    lone: Option<Known>,
    cache_file: PathBuf,
    watcher: Option<Watcher>,
    /// When the kernel refused a watch.
    refused_at: Option<Instant>,
    known: Option<KnownDir>,
    /// The device and inode whose every directory has a watch that misses nothing.
    watching: Option<(u64, u64)>,
    /// For the next scan.
    written: Arc<Written>,
    losses: u64,
    unsaved_reads: u64,
    can_save: bool,
}

/// Stores a directory once, with nothing excluded and no watch. The tree is durable on return.
pub fn capture_whole(store: &Store, directory: &HostPath) -> Result<Dir> {
    let root = fsutil::open_workspace(directory).cannot(|| format!("open {directory}"))?;
    let (batch, findings, top) = (store.batch(), &Findings::default(), [RelPath::root()]);
    let rules = ScanRules { always_covered: &top, ..ScanRules::NONE };
    let scan = Scan {
        store,
        batch: &batch,
        watcher: None,
        rules,
        progress: &|_| {},
        findings,
        written: &Written::default(),
    };
    let known = scan.dir(root.as_fd(), &RelPath::root(), None, None, None, true)?;
    batch.commit().map(|()| known.dir)
}

impl Tracker {
    /// Resumes from `cache_file` if it describes a tree that `is_kept` finds whole in the store.
    pub fn open(
        workspace: HostPath,
        cache_file: PathBuf,
        store: &Store,
        is_kept: &dyn Fn(&Dir) -> bool,
    ) -> Self {
        let losses = store.losses();
        let known = (losses == 0).then(|| KnownDir::load(&cache_file, is_kept)).flatten();
        let watcher = Watcher::start()
            .inspect_err(|cause| tracing::warn!(%workspace, "cannot watch: {cause}"))
            .ok();
        Self {
            workspace,
            top: RelPath::root(),
            lone: None,
            cache_file,
            watcher,
            refused_at: Default::default(),
            known,
            watching: Default::default(),
            written: Arc::default(),
            losses,
            unsaved_reads: Default::default(),
            can_save: Default::default(),
        }
    }

    /// For a root other than the workspace, which has this path in a sandbox's tree.
    #[must_use]
    pub fn at(self, top: RelPath) -> Self {
        Self { top, ..self }
    }

    pub fn expect(&mut self, written: Arc<Written>) {
        self.written = written;
    }

    pub fn watches(&self) -> usize {
        self.watcher.as_ref().map_or(0, Watcher::count)
    }

    /// The tree of the last capture, whose objects must stay in the store.
    pub fn root(&self) -> Option<Dir> {
        self.known.as_ref().map(|known| known.dir)
    }

    /// Stores the workspace as it is now. It only reads it. The tree is durable on return.
    pub fn capture(
        &mut self,
        store: &Store,
        rules: ScanRules,
        depth: Depth,
        progress: WorkProgress,
    ) -> Result<Captured> {
        let (mut captured, new_links) = match self.scan(store, rules, depth, progress) {
            // It met damage. Nothing is believed now, so all that is lost is stored again.
            Err(_) if self.losses != store.losses() => self.scan(store, rules, depth, progress)?,
            scanned => scanned?,
        };
        if new_links {
            let first = captured;
            (captured, _) = self.scan(store, rules, Depth::Full, progress)?;
            captured.files_read += first.files_read;
            captured.examined += first.examined;
        }
        self.unsaved_reads += captured.files_read;
        if self.unsaved_reads >= WORTH_SAVING {
            self.save();
        }
        Ok(captured)
    }

    /// Keeps what is known for the next start. Failing to costs only time.
    pub fn save(&mut self) {
        if let Some(known) = self.known.as_ref().filter(|_| self.can_save)
            && let Err(cause) = known.save(&self.cache_file)
        {
            tracing::warn!("cannot save {}: {cause}", self.cache_file.display());
        }
        self.unsaved_reads = 0;
    }

    /// Also says whether a partial scan met a hard link whose other names it did not look at.
    fn scan(
        &mut self,
        store: &Store,
        rules: ScanRules,
        depth: Depth,
        progress: WorkProgress,
    ) -> Result<(Captured, bool)> {
        let open = || format!("open the workspace {}", self.workspace);
        let root = match self.top.is_outside() {
            true => fsutil::open_beneath(rustix::fs::CWD, &self.top),
            false => fsutil::open_workspace(&self.workspace),
        };
        let root = root.cannot(open)?;
        let stat = fstat(&root).cannot(open)?;
        let place = (stat.st_dev, stat.st_ino);
        self.can_save = fstatfs(&root).cannot(open)?.f_type as u32 != TMPFS;

        // Taken, not borrowed: after an error nothing of a half-stored scan may be believed.
        let losses = std::mem::replace(&mut self.losses, store.losses());
        let old = self.known.take().filter(|_| losses == self.losses);
        self.refused_at.take_if(|at| at.elapsed() > WITHOUT_WATCHES);
        let watcher = self.watcher.as_ref().filter(|_| self.refused_at.is_none());
        let (touched, overflowed) = watcher.map(Watcher::take).unwrap_or_default();
        let has_missed = self.watching.take() != Some(place) || overflowed;
        let old = old.filter(|_| self.can_save || !has_missed);
        let root_watch = watcher.zip(old.as_ref().and_then(|old| old.watch));
        let all = has_missed
            || depth == Depth::Full
            || !root_watch.is_some_and(|(watcher, watch)| watcher.is_watching(watch));

        let (batch, findings) = (store.batch(), Findings::default());
        // After a loss, the store may have a file's list of chunks and lack one of them.
        let written = Some(std::mem::take(&mut self.written));
        let written = &*written.filter(|_| self.can_save && self.losses == 0).unwrap_or_default();
        let scan =
            Scan { store, batch: &batch, watcher, rules, progress, findings: &findings, written };
        let touched = self.top.names().try_fold(&touched, |above, name| above.below.get(name));
        let known = scan.dir(root.as_fd(), &self.top, None, old, touched, all);
        watcher.inspect(|watcher| watcher.end_scan());
        let known = known?;
        batch.commit()?;
        if known.totals.entries > rules.max_entries {
            return Err(too_many_entries(rules.max_entries));
        }

        // The limit is the user's, so to hold on to them would leave none for a run or an editor.
        if let Some(watcher) = watcher.filter(|_| findings.out_of_watches.load(Relaxed)) {
            watcher.keep_only(&HashSet::new());
            self.refused_at = Some(Instant::now());
        } else if let Some(watcher) = watcher.filter(|_| all || findings.dropped_dirs.load(Relaxed))
        {
            watcher.keep_only(&known.watches());
        }
        let watched = !findings.blind.load(Relaxed);
        self.watching = watched.then_some(place);
        let [files_read, examined] =
            [&findings.files_read, &findings.examined].map(|n| n.load(Relaxed));
        let captured =
            Captured { root: known.dir, totals: known.totals, files_read, examined, watched };
        self.known = Some(known);
        Ok((captured, !all && findings.new_links.load(Relaxed)))
    }
}
