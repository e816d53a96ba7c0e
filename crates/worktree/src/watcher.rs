//! Which names were touched since the last scan, from inotify.
//!
//! The scanner adds each directory's watch just before it lists it. A new directory therefore has
//! none until the next scan, which lists all of it, and a large install raises no flood of events.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, thread};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sandkeep_types::RelPath;

/// Past this many touched names, a full scan is cheaper than remembering them.
const MAX_TOUCHED: usize = 200_000;
/// Lets events gather, so that a build does not wake the reader for each file that it opens.
const GATHER: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Watch(i32);

/// What happened to a name. Each kind asks for more work than the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touch {
    #[default]
    None,
    /// Whoever opened it may have mapped it, and writes through a mapping raise no event.
    Opened,
    /// Its content may differ whatever `stat` says.
    Written,
    /// It may be another file or directory altogether.
    Replaced,
}

/// The touched names, as a tree.
#[derive(Default)]
pub struct Touched {
    pub touch: Touch,
    pub below: BTreeMap<Box<[u8]>, Touched>,
}

pub struct Watcher(Arc<Shared>);

struct Shared {
    inotify: OwnedFd,
    stop: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    paths: HashMap<Watch, RelPath>,
    touched: HashMap<Watch, HashMap<Box<[u8]>, Touch>>,
    touched_count: usize,
    overflowed: bool,
    /// Files that the scanner is opening itself. Each swallows one event.
    own_opens: HashSet<u64>,
    hasher: RandomState,
}

impl Watcher {
    pub fn start() -> io::Result<Self> {
        let shared = Arc::new(Shared {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            stop: eventfd(0, EventfdFlags::CLOEXEC)?,
            state: Mutex::default(),
        });
        let reader = Arc::clone(&shared);
        thread::Builder::new().name("watcher".into()).spawn(move || reader.keep_draining())?;
        Ok(Self(shared))
    }

    pub fn add(&self, dir: BorrowedFd, path: &RelPath) -> io::Result<Watch> {
        let events = WatchFlags::OPEN
            | WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE;
        let by_descriptor = format!("/proc/self/fd/{}", dir.as_raw_fd());
        let watch = Watch(inotify::add_watch(&self.0.inotify, by_descriptor, events)?);
        self.0.state.lock().paths.insert(watch, path.clone());
        Ok(watch)
    }

    pub fn count(&self) -> usize {
        self.0.state.lock().paths.len()
    }

    pub fn is_watching(&self, watch: Watch) -> bool {
        self.0.state.lock().paths.contains_key(&watch)
    }

    /// Drops the watches of directories that have left the workspace.
    pub fn keep_only(&self, wanted: &HashSet<Watch>) {
        for (watch, _) in self.0.state.lock().paths.extract_if(|watch, _| !wanted.contains(watch)) {
            // It may have gone with its directory already.
            let _ = inotify::remove_watch(&self.0.inotify, watch.0);
        }
    }

    /// Call before opening a file, or each scan would give the next one the same files to probe.
    pub fn expect_open(&self, watch: Watch, name: &[u8]) {
        let mut state = self.0.state.lock();
        let key = state.hasher.hash_one((watch, name));
        state.own_opens.insert(key);
        // A scan can keep every core busy, and must not starve the queue into overflowing.
        if state.own_opens.len().is_multiple_of(1024) {
            self.0.drain(&mut state);
        }
    }

    pub fn end_scan(&self) {
        let mut state = self.0.state.lock();
        self.0.drain(&mut state);
        state.own_opens = HashSet::new();
    }

    /// All that was touched up to this moment, and whether events were lost.
    pub fn take(&self) -> (Touched, bool) {
        let mut state = self.0.state.lock();
        self.0.drain(&mut state);
        let mut root = Touched::default();
        for (watch, names) in mem::take(&mut state.touched) {
            let Some(path) = state.paths.get(&watch) else { continue };
            let dir = path.names().fold(&mut root, |dir, n| dir.below.entry(n.into()).or_default());
            for (name, touch) in names {
                let known = &mut dir.below.entry(name).or_default().touch;
                *known = touch.max(*known);
            }
        }
        state.touched_count = 0;
        (root, mem::take(&mut state.overflowed))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.0.stop, &1u64.to_ne_bytes());
    }
}

impl Shared {
    fn keep_draining(&self) {
        loop {
            let mut ready = [&self.inotify, &self.stop].map(|fd| PollFd::new(fd, PollFlags::IN));
            // Should this thread end early, the queue overflows and the next scan is a full one.
            if !matches!(poll(&mut ready, None), Ok(_) | Err(Errno::INTR))
                || !ready[1].revents().is_empty()
            {
                return;
            }
            thread::sleep(GATHER);
            self.drain(&mut self.state.lock());
        }
    }

    /// Reads under the lock, so that no event is ever out of the queue and not yet in `state`.
    fn drain(&self, state: &mut State) {
        // What is queued now, and no more: a busy writer must not keep us here.
        let Ok(mut queued) = rustix::io::ioctl_fionread(&self.inotify) else {
            state.overflowed = true;
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while queued > 0 || !reader.is_buffer_empty() {
            match reader.next() {
                Ok(event) => {
                    let name = event.file_name().map_or(&b""[..], |name| name.to_bytes());
                    state.record(Watch(event.wd()), event.events(), name);
                    queued = queued.saturating_sub(16 + name.len() as u64);
                }
                Err(Errno::INTR) => {}
                Err(cause) => {
                    state.overflowed |= cause != Errno::AGAIN;
                    return;
                }
            }
        }
    }
}

impl State {
    fn record(&mut self, watch: Watch, what: ReadFlags, name: &[u8]) {
        if what.intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT) {
            self.overflowed = true;
        }
        if what.contains(ReadFlags::IGNORED) {
            self.paths.remove(&watch);
        }
        let renames = ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO;
        let touch = if name.is_empty() {
            return;
        } else if what.intersects(ReadFlags::CREATE | ReadFlags::DELETE | renames) {
            Touch::Replaced
        } else if !what.contains(ReadFlags::OPEN) {
            Touch::Written
        } else if what.contains(ReadFlags::ISDIR)
            || self.own_opens.remove(&self.hasher.hash_one((watch, name)))
        {
            return;
        } else {
            Touch::Opened
        };
        let names = self.touched.entry(watch).or_default();
        if let Some(known) = names.get_mut(name) {
            *known = touch.max(*known);
        } else if self.touched_count < MAX_TOUCHED {
            names.insert(name.into(), touch);
            self.touched_count += 1;
        } else {
            self.overflowed = true;
        }
    }
}
