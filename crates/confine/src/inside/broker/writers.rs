//! The workspace's files that the run has open for writing: when the last descriptor or mapping of
//! each goes, and whether somebody else wrote to it meanwhile.
//!
//! Neither `write` nor `close` is trapped. But inotify reports each close, and the broker knows how
//! many opens were the run's. An event after the last of those is somebody else's.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{OFlags, fstat, fstatfs};
use rustix::io::{Errno, Result};

use super::entry::{Found, Inode};
use super::{Attempt, rights};
use crate::lease::has_writer;
use crate::sys::path_of;

/// The kernel reports a close just before it lets the file go. A writer who is still there after
/// this long is somebody else.
const CLOSING: Duration = Duration::from_millis(100);
/// Longer than a tick of the clock that files' times come from.
const TICK: Duration = Duration::from_millis(20);
/// NFS, CIFS and SMB2 refuse a lease for reasons of their own.
const NETWORK_FILESYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
const MAX_EVENTS: usize = 1 << 16;

#[derive(Clone, Copy)]
pub enum News {
    /// Nobody has it open for writing any more.
    Closed(Inode),
    Shared(Inode),
    /// Somebody else wrote it just after it was closed.
    Followed(Inode),
    /// It has been closed and left alone for a tick.
    Quiet(Inode),
}

struct Watched {
    /// Open for reading if it can be, which a lease needs.
    file: Found,
    watch: Option<i32>,
    opens: u32,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Its state is being taken, which a write would spoil.
    JustClosed,
    Closed(Instant),
}

#[derive(Default)]
pub struct Writers {
    has_leases: bool,
    inotify: Option<Arc<OwnedFd>>,
    files: HashMap<Inode, Watched>,
    watches: HashMap<i32, Inode>,
    /// Those that may have lost their last writer, and since when.
    closing: HashMap<Inode, Instant>,
    closed: VecDeque<(Inode, Instant)>,
    just_closed: Vec<Inode>,
    directories: HashSet<i32>,
    news: Vec<News>,
    /// A name was made in a directory that is watched.
    pub names_changed: bool,
}

impl Writers {
    pub fn new(workspace: &OwnedFd) -> Result<Self> {
        let has_leases = !NETWORK_FILESYSTEMS.contains(&(fstatfs(workspace)?.f_type as u32));
        Ok(Self { has_leases, ..Self::default() })
    }

    /// Readable when [`Self::news`] may have some.
    pub fn events(&self) -> Option<Arc<OwnedFd>> {
        self.inotify.clone()
    }

    /// Whether there may be news with no event.
    pub fn is_waiting(&self) -> bool {
        !self.closing.is_empty() || !self.closed.is_empty() || !self.news.is_empty()
    }

    /// Whether a file's last close has been seen, and it is not yet known whose that was.
    pub fn is_undecided(&self) -> bool {
        let is_unopened = |inode| self.files.get(inode).is_some_and(|one| one.opens == 0);
        self.closing.keys().any(is_unopened)
    }

    pub fn is_open(&self, inode: Inode) -> bool {
        self.files.get(&inode).is_some_and(|watched| watched.phase == Phase::Open)
    }

    /// As it is now.
    pub fn file(&mut self, inode: Inode) -> Option<&Found> {
        let file = &mut self.files.get_mut(&inode)?.file;
        file.stat = fstat(&file.fd).ok()?;
        Some(file)
    }

    /// Watches the file that `open` opens for writing. `found` is that file, if it exists.
    pub fn open(
        &mut self,
        found: Option<&Found>,
        open: impl FnOnce() -> Attempt<OwnedFd>,
    ) -> Attempt<OwnedFd> {
        let reader =
            found.filter(|found| !self.is_open(found.inode())).map(for_reading).transpose()?;
        if let Some(file) = reader.as_ref().filter(|file| self.has_writer(file) == Some(true)) {
            self.news.push(News::Shared(file.inode()));
        }
        let opened = Found::of(open()?)?;
        if self.is_open(opened.inode()) {
            self.files.entry(opened.inode()).and_modify(|watched| watched.opens += 1);
        } else if let Ok(file) = reader.map_or_else(|| for_reading(&opened), Ok) {
            self.add(file);
        }
        Ok(opened.fd)
    }

    fn add(&mut self, file: Found) {
        let inode = file.inode();
        self.forget(inode);
        let watch = self.watch(&file.fd, WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE);
        match watch {
            Some(watch) => drop(self.watches.insert(watch, inode)),
            None => drop(self.closing.insert(inode, Instant::now())),
        }
        self.files.insert(inode, Watched { file, watch, opens: 1, phase: Phase::Open });
    }

    pub fn watch_names_in(&mut self, directory: &OwnedFd) {
        let watch = self.watch(directory, WatchFlags::CREATE | WatchFlags::MOVED_TO);
        self.directories.extend(watch);
    }

    fn watch(&mut self, file: &OwnedFd, events: WatchFlags) -> Option<i32> {
        if self.inotify.is_none() {
            let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
            self.inotify = inotify::init(flags).ok().map(Arc::new);
        }
        let inotify = self.inotify.as_ref()?;
        rights::as_owner_if_need_be(|| inotify::add_watch(inotify, path_of(file), events)).ok()
    }

    pub fn forget(&mut self, inode: Inode) {
        let watch = self.files.remove(&inode).and_then(|watched| watched.watch);
        if let (Some(watch), Some(inotify)) = (watch, &self.inotify) {
            self.watches.remove(&watch);
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    pub fn is_watched(&self, inode: Inode) -> bool {
        self.files.contains_key(&inode)
    }

    /// How many descriptors this holds.
    pub fn count(&self) -> usize {
        self.files.len()
    }

    /// Call it until there is none: a write while [`News::Closed`] was dealt with shows next time.
    pub fn news(&mut self) -> Vec<News> {
        self.read_events();
        let now = Instant::now();
        for inode in std::mem::take(&mut self.just_closed) {
            if let Some(file) =
                self.files.get_mut(&inode).filter(|it| it.phase == Phase::JustClosed)
            {
                file.phase = Phase::Closed(now);
                self.closed.push_back((inode, now));
            }
        }
        for (inode, since) in std::mem::take(&mut self.closing) {
            self.look_for_writer(inode, since, now);
        }
        while let Some((inode, since)) = self.closed.pop_front_if(|(_, since)| now - *since > TICK)
        {
            if self.files.get(&inode).is_some_and(|file| file.phase == Phase::Closed(since)) {
                self.news.push(News::Quiet(inode));
            }
        }
        std::mem::take(&mut self.news)
    }

    fn has_writer(&self, file: &Found) -> Option<bool> {
        self.has_leases.then(|| has_writer(file.fd.as_fd()))?
    }

    fn look_for_writer(&mut self, inode: Inode, since: Instant, now: Instant) {
        let Some(watched) = self.files.get(&inode).filter(|it| it.phase == Phase::Open) else {
            return;
        };
        if !self.has_writer(&watched.file).unwrap_or(watched.opens > 0) {
            // The run's last write and close may have come since the events were read.
            if watched.opens > 0 {
                self.read_events();
            }
            self.files.entry(inode).and_modify(|watched| watched.phase = Phase::JustClosed);
            self.just_closed.push(inode);
            self.news.push(News::Closed(inode));
        } else if watched.watch.is_none() || now - since < CLOSING {
            self.closing.insert(inode, since);
        } else if watched.opens == 0 {
            self.news.push(News::Shared(inode));
        }
    }

    fn read_events(&mut self) {
        let Some(inotify) = self.inotify.clone() else { return };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut events = inotify::Reader::new(&inotify, &mut buffer);
        for count in 0.. {
            if count > MAX_EVENTS && events.is_buffer_empty() {
                return;
            }
            let Ok(event) = events.next() else { return };
            let (watch, what) = (event.wd(), event.events());
            self.names_changed |= self.directories.contains(&watch);
            if what.contains(ReadFlags::QUEUE_OVERFLOW) {
                self.closing.extend(self.files.keys().map(|inode| (*inode, Instant::now())));
            } else if let Some(inode) = self.watches.get(&watch)
                && what.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE)
            {
                self.hear(*inode, what.contains(ReadFlags::CLOSE_WRITE));
            }
        }
    }

    fn hear(&mut self, inode: Inode, is_close: bool) {
        let Some(watched) = self.files.get_mut(&inode) else { return };
        match watched.phase {
            Phase::Open if watched.opens == 0 => self.news.push(News::Shared(inode)),
            Phase::Open => watched.opens -= u32::from(is_close),
            Phase::JustClosed => self.news.extend([News::Shared(inode), News::Followed(inode)]),
            Phase::Closed(_) => self.news.push(News::Followed(inode)),
        }
        if is_close {
            self.closing.insert(inode, Instant::now());
        }
    }
}

fn for_reading(file: &Found) -> Result<Found> {
    let fd = match rights::as_owner_if_need_be(|| file.reopen(OFlags::RDONLY | OFlags::NONBLOCK)) {
        Err(Errno::ACCESS | Errno::AGAIN) => file.reopen(OFlags::PATH),
        opened => opened,
    };
    Ok(Found { fd: fd?, stat: file.stat })
}
