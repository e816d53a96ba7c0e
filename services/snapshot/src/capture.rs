//! Keeping track of workspaces, and storing what is in them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandkeep_policy::{PathPattern, Roots};
use sandkeep_protocol::snapshot::{Import, Scan, Scanned};
use sandkeep_protocol::{Doing, capped};
use sandkeep_rpc::{Link, read_config};
use sandkeep_service::blocking;
use sandkeep_store::Store;
use sandkeep_timeline::git_dir_of;
use sandkeep_tree::{Dir, Entry, File, Mtime, Node, Reach, reach, write_dir, write_file};
use sandkeep_types::{Digest, HostPath, IoContext, RelPath, Result};
use sandkeep_worktree::{Depth, Rules, Tracker};

use crate::journals::without_mount_points;
use crate::{Snapshots, report};

/// Each costs memory and inotify watches. One that is dropped resumes from its saved scan.
const MAX_TRACKED: usize = 16;

/// Its lock also keeps a capture and a write-back of one workspace apart.
pub type Slot = Arc<Mutex<Option<Tracked>>>;

pub struct Tracked {
    tracker: Tracker,
    /// What the last scan went by. The watcher does not see these change.
    rules: (Vec<PathPattern>, Vec<RelPath>),
}

pub struct Trackers {
    cache_dir: PathBuf,
    /// The least recently used comes first.
    slots: Mutex<Vec<(HostPath, Slot)>>,
}

impl Trackers {
    pub fn new(cache_dir: PathBuf) -> Self {
        Self { cache_dir, slots: Mutex::default() }
    }

    pub fn slot(&self, workspace: &HostPath) -> Slot {
        let mut slots = self.slots.lock();
        let known = slots.iter().position(|(path, _)| path == workspace);
        let slot = known.map(|at| slots.remove(at).1).unwrap_or_default();
        slots.push((workspace.clone(), Arc::clone(&slot)));
        let unused = slots.iter().position(|(_, slot)| Arc::strong_count(slot) == 1);
        if let Some(at) = unused.filter(|_| slots.len() > MAX_TRACKED) {
            slots.remove(at).1.lock().iter_mut().for_each(|tracked| tracked.tracker.save());
        }
        slot
    }

    pub fn save(&self) {
        for (_, slot) in self.slots.lock().iter() {
            slot.lock().iter_mut().for_each(|tracked| tracked.tracker.save());
        }
    }

    /// Forgets each workspace whose last tree is about to lose objects.
    pub fn retain(&self, is_kept: impl Fn(&Dir) -> bool) {
        self.slots.lock().retain(|(workspace, slot)| {
            let root = slot.lock().as_ref().and_then(|tracked| tracked.tracker.root());
            let kept = root.is_some_and(|root| is_kept(&root));
            if !kept {
                let _ = std::fs::remove_file(self.cache_file(workspace));
            }
            kept
        });
    }

    fn cache_file(&self, workspace: &HostPath) -> PathBuf {
        self.cache_dir.join(format!("{:.32}", Digest::of(workspace.as_bytes())))
    }
}

impl Snapshots {
    pub async fn scan(self: Arc<Self>, link: Link, call: Scan) -> Result<Scanned> {
        let newest = self.catalogs.read(&link, call.sandbox, |all| all.newest_tree()).await?;
        blocking(move || {
            let config = read_config(&self.environment)?.snapshot;
            let store = self.store.read();
            store.notice_deletions()?;
            let slot = self.trackers.slot(&call.workspace);
            let mut slot = slot.lock();
            let rules = (config.exclude.clone(), call.protected.clone());
            let tracked = slot.get_or_insert_with(|| {
                let file = self.trackers.cache_file(&call.workspace);
                let is_kept = |root: &Dir| Some(*root) == newest || is_whole(&store, root);
                let tracker = Tracker::open(call.workspace.clone(), file, &store, &is_kept);
                Tracked { tracker, rules: rules.clone() }
            });
            let full = call.full || tracked.rules != rules;
            tracked.rules = rules;

            let excluded = |path: &RelPath| {
                let near = |other: &RelPath| other.starts_with(path) || path.starts_with(other);
                is_excluded(&config.exclude, path) && !call.protected.iter().any(near)
            };
            let rules = Rules {
                excluded: (!config.exclude.is_empty()).then_some(&excluded),
                previous: call.previous.or(newest),
                always_covered: &call.protected,
                max_entries: config.max_entries,
            };
            let depth = if full { Depth::Full } else { Depth::Watched };
            let progress = report(&link, Doing::Capturing);
            let captured = tracked.tracker.capture(&store, rules, depth, &progress)?;
            let (tree, mount_points) =
                without_mount_points(&store, &call.workspace, captured.root, &call.live)?;
            Ok(Scanned {
                tree,
                mount_points: capped(mount_points),
                entries: captured.totals.entries,
                bytes: captured.totals.bytes,
                watched: captured.watched,
                exclusions: config.exclude,
            })
        })
        .await
    }

    pub fn import(&self, _: &Link, call: Import) -> Result<Dir> {
        let path = &call.file;
        let file = std::fs::File::open(&**path).cannot(|| format!("read {path}"))?;
        let store = self.store.read();
        let batch = store.batch();
        let (content, size) = write_file(&batch, file, u64::MAX)?;
        let file = File { mode: 0o600, size, mtime: Mtime::default(), content, link: None };
        let name = path.file_name().unwrap_or_default().as_encoded_bytes().into();
        let tree = write_dir(&batch, 0o700, &[Entry { name, node: Node::File(file) }])?;
        batch.commit().map(|()| tree)
    }
}

/// Of a git directory only the objects can be left out: the rest has to be examined after a run.
pub fn is_excluded(patterns: &[PathPattern], path: &RelPath) -> bool {
    let top = Path::new("/");
    let roots = Roots { workspace: top, home: top };
    patterns.iter().any(|pattern| pattern.matches(&path.under(top), roots))
        && git_dir_of(path).is_none_or(|git| {
            path.starts_with(&git.join("objects")) || path.starts_with(&git.join("lfs"))
        })
}

pub fn is_whole(store: &Store, root: &Dir) -> bool {
    let mut found = Reach::default();
    reach(store, &RelPath::root(), root, &mut found).is_ok()
        && found.unreadable.is_empty()
        && found.objects.iter().all(|digest| store.contains(digest))
}
