//! One tree that the init process looks after, at a cost that follows the change.
//!
//! Events only mark a directory as dirty, and wait in the kernel until the next look. That lists the
//! dirty directories, and all beneath those that are new or have moved.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown, lchown};
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sandkeep_types::{HostPath, IoContext, Result, Timestamp};

use crate::container_init::InitSettings;
use crate::sys;

/// The last unmapping of a file counts as its closing.
const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::ONLYDIR)
    .union(WatchFlags::DONT_FOLLOW);
/// More than the kernel queues by default, so that a flood cannot hold the init process.
const MAX_EVENTS: usize = 1 << 16;

/// File times lag the clock by up to this.
const TICK_MILLIS: i64 = 10;

#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// Root may work in anybody's directory, which is to stay theirs.
    pub fn or_owner_of(self, found: &fs::Metadata) -> Self {
        if self.uid == 0 { Self { uid: found.uid(), gid: found.gid() } } else { self }
    }
}

pub struct Area {
    place: HostPath,
    /// Its top is found through this, even after the way there has been renamed.
    _top: File,
    base: PathBuf,
    skipped: HashSet<PathBuf>,
    /// Who gets what is written here. Without one, changes are counted.
    new_owner: Option<Owner>,
    /// What last changed before this is not the container's doing. Absent: nothing is.
    pub since: Option<Timestamp>,
    /// Absent once the kernel has refused a watch: everything then counts as changed, always.
    inotify: Option<OwnedFd>,
    watched: HashMap<i32, PathBuf>,
    count: u64,
}

impl Area {
    pub fn open(
        place: &HostPath,
        new_owner: Option<Owner>,
        init_settings: &InitSettings,
    ) -> Result<Self> {
        let top = File::open(&**place).cannot(|| format!("open {place}"))?;
        let found = top.metadata().cannot(|| format!("open {place}"))?;
        let new_owner = new_owner.map(|new_owner| new_owner.or_owner_of(&found));
        let base = PathBuf::from(format!(
            "{}{}",
            sys::path_of(&top),
            if found.is_dir() { "/." } else { "" }
        ));
        let mounts = init_settings
            .counted
            .iter()
            .chain(&init_settings.handed_over)
            .chain(&init_settings.foreign);
        let skipped =
            mounts.filter_map(|mount| Some(base.join(mount.strip_prefix(&**place).ok()?)));
        let mut area = Self {
            place: place.clone(),
            _top: top,
            skipped: skipped.collect(),
            base,
            new_owner,
            since: init_settings.since,
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                .ok()
                .filter(|_| found.is_dir()),
            watched: HashMap::new(),
            count: 0,
        };
        area.walk_all();
        Ok(area)
    }

    /// A file that is mapped for writing counts as changed at every look.
    pub fn note_mapping(&mut self, file: &Path) {
        let Ok(file) = file.strip_prefix(&*self.place).map(|rest| self.base.join(rest)) else {
            return;
        };
        let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
        let is_skipped =
            file.ancestors().any(|above| above != self.base && self.skipped.contains(above));
        // On an overlay only directories have the device of the mount.
        self.count +=
            u64::from(!is_skipped && file.parent().and_then(device) == device(&self.base));
    }

    /// Returns the count, if it is kept.
    pub fn look(&mut self) -> Option<(HostPath, u64)> {
        match self.dirty() {
            Some(dirty) if dirty.is_empty() => {}
            Some(dirty) => {
                self.count += 1;
                self.walk(dirty.iter().filter_map(|one| self.watched.get(one).cloned()).collect());
            }
            None => {
                self.count += 1;
                self.walk_all();
            }
        }
        self.new_owner.is_none().then(|| (self.place.clone(), self.count))
    }

    /// `None` if any may be.
    fn dirty(&mut self) -> Option<BTreeSet<i32>> {
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(self.inotify.as_ref()?, &mut buffer);
        let mut dirty = BTreeSet::new();
        for _ in 0..MAX_EVENTS {
            let event = match events.next() {
                Err(Errno::AGAIN) => return Some(dirty),
                event => {
                    event.ok().filter(|one| !one.events().contains(ReadFlags::QUEUE_OVERFLOW))?
                }
            };
            if event.events().contains(ReadFlags::IGNORED) {
                self.watched.remove(&event.wd());
            }
            dirty.insert(event.wd());
        }
        None
    }

    fn walk_all(&mut self) {
        self.watched.clear();
        let top = self.base.clone();
        self.is_new(&top);
        if self.inotify.is_some() || self.new_owner.is_some() {
            self.walk(vec![top]);
        }
    }

    fn walk(&mut self, mut directories: Vec<PathBuf>) {
        while let Some(directory) = directories.pop() {
            self.hand_over(&directory);
            for entry in fs::read_dir(&directory).into_iter().flatten().flatten() {
                let path = entry.path();
                if self.skipped.contains(&path) {
                    continue;
                }
                self.hand_over(&path);
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) && self.is_new(&path) {
                    directories.push(path);
                }
            }
        }
    }

    /// Watches it, and says whether it was not watched under this name before.
    fn is_new(&mut self, directory: &Path) -> bool {
        let Some(inotify) = &self.inotify else { return true };
        match inotify::add_watch(inotify, directory, CHANGES) {
            Ok(watch) => self.watched.insert(watch, directory.into()).as_deref() != Some(directory),
            // Its parent has the event.
            Err(Errno::NOENT | Errno::NOTDIR) => false,
            Err(_) => {
                self.inotify = None;
                true
            }
        }
    }

    fn hand_over(&self, path: &Path) {
        let Some((Owner { uid, gid }, since)) = self.new_owner.zip(self.since) else { return };
        // The top is reached through its descriptor's link.
        let is_top = path == self.base;
        let Ok(found) = (if is_top { path.metadata() } else { path.symlink_metadata() }) else {
            return;
        };
        let changed = found.ctime() * 1000 + found.ctime_nsec() / 1_000_000;
        let lends_group =
            found.is_file() && found.mode() & libc::S_ISGID != 0 && found.gid() != gid;
        // The kernel drops the set-id bits as the file changes hands.
        if (found.uid() != uid || lends_group)
            && changed + TICK_MILLIS >= since.millis().cast_signed()
        {
            let _ = if is_top {
                chown(path, Some(uid), Some(gid))
            } else {
                lchown(path, Some(uid), Some(gid))
            };
        }
    }
}
