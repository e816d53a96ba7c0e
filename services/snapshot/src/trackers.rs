//! The roots that are being watched, within a budget of watches.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use sandkeep_policy::PathPattern;
use sandkeep_tree::Dir;
use sandkeep_types::{Digest, HostPath, RelPath};
use sandkeep_worktree::Tracker;

/// Whatever the kernel allows: each watch also stands for a directory's files in memory.
const MAX_WATCHES: usize = 100_000;

/// Its lock also keeps a capture and a write-back of one root apart.
pub type Slot = Arc<Mutex<Option<Tracked>>>;

pub struct Tracked {
    pub tracker: Tracker,
    /// What the last scan went by. The watcher does not see these change.
    pub rules: (Vec<PathPattern>, Vec<RelPath>),
}

/// One directory can be the workspace of one sandbox and another root of a second.
#[derive(Clone, PartialEq, Eq)]
pub enum Place {
    Workspace(HostPath),
    Root(HostPath),
}

pub struct Trackers {
    cache_dir: PathBuf,
    /// Half of what the kernel allows the user, which leaves the rest to their editor and their runs.
    max_watches: usize,
    max_trackers: usize,
    /// The least recently used comes first.
    slots: Mutex<Vec<(Place, Slot)>>,
}

impl Trackers {
    pub fn new(cache_dir: PathBuf) -> Self {
        let half = |name: &str, usual: usize| {
            let text = std::fs::read_to_string(format!("/proc/sys/fs/inotify/max_user_{name}"));
            text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(usual) / 2
        };
        let (max_watches, max_trackers) =
            (half("watches", 8192).min(MAX_WATCHES), half("instances", 128));
        Self { cache_dir, max_watches, max_trackers, slots: Mutex::default() }
    }

    pub fn slot(&self, place: &Place) -> Slot {
        let mut slots = self.slots.lock();
        let known = slots.iter().position(|(one, _)| one == place);
        let slot = known.map(|at| slots.remove(at).1).unwrap_or_default();
        slots.push((place.clone(), Arc::clone(&slot)));
        slot
    }

    /// Drops the least recently used until the rest are within the budget, but none of the `newest`.
    /// One that is dropped resumes from its saved scan.
    pub fn keep_to_budget(&self, newest: usize) {
        let mut slots = self.slots.lock();
        let watches = |slot: &Slot| {
            slot.try_lock().and_then(|it| Some(it.as_ref()?.tracker.watches())).unwrap_or(0)
        };
        let mut total: usize = slots.iter().map(|(_, slot)| watches(slot)).sum();
        while (total > self.max_watches || slots.len() > self.max_trackers)
            && let Some(at) = slots.iter().position(|(_, slot)| Arc::strong_count(slot) == 1)
            && at + newest < slots.len()
        {
            let (_, slot) = slots.remove(at);
            total = total.saturating_sub(watches(&slot));
            slot.lock().iter_mut().for_each(|tracked| tracked.tracker.save());
        }
    }

    pub fn save(&self) {
        for (_, slot) in self.slots.lock().iter() {
            slot.lock().iter_mut().for_each(|tracked| tracked.tracker.save());
        }
    }

    /// Forgets each root whose last tree is about to lose objects.
    pub fn retain(&self, is_kept: impl Fn(&Dir) -> bool) {
        self.slots.lock().retain(|(place, slot)| {
            let root = slot.lock().as_ref().and_then(|tracked| tracked.tracker.root());
            let kept = root.is_some_and(|root| is_kept(&root));
            if !kept {
                let _ = std::fs::remove_file(self.cache_file(place));
            }
            kept
        });
    }

    pub fn cache_file(&self, place: &Place) -> PathBuf {
        self.cache_dir.join(match place {
            Place::Workspace(path) => format!("{:.32}", Digest::of(path.as_bytes())),
            Place::Root(path) => format!("{:.32}-root", Digest::of(path.as_bytes())),
        })
    }
}
