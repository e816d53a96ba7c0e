//! The run's own copies of protected paths, and the mounts that show them to it.
//!
//! A copy is made at the run's first write, and mounted over the path. The host keeps what it has;
//! where it has nothing, it gets an empty mount point until the run ends.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use sandkeep_journal::{CallNumber, Directory, HeldFiles};
use sandkeep_types::RelPath;

use super::call::{Change, New};
use super::entry::{Entry, Found, Inode, open_beneath};
use super::locate::{Locator, keys_beneath, moved, take_beneath};
use super::mounter::{Mounter, Order};
use super::{copy, rights};

/// An empty directory, which shows in place of one that the run has deleted.
const EMPTY: &str = "empty";
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

pub struct Hold {
    /// Its [`HeldFiles`].
    files: OwnedFd,
    shown: Shown,
    /// What the broker has made in the workspace.
    pub mount_point: Option<Found>,
    /// When it was last written, and by which call, if it has not been judged since.
    pub unjudged: Option<(Instant, Option<CallNumber>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shown {
    Nothing,
    Copy,
    Absence,
}

pub struct Holds {
    locator: &'static Locator,
    directory: OwnedFd,
    pub mounter: Option<Mounter>,
    count: u64,
    pub all: BTreeMap<RelPath, Hold>,
    /// Those that the run has made, and that may come to have only mount points in them.
    pub made_directories: BTreeSet<RelPath>,
}

impl Hold {
    pub fn entry(&self, name: &str) -> Result<Entry> {
        Entry::new(&self.files, name)
    }

    pub fn find(&self, name: &str) -> Result<Option<Found>> {
        self.entry(name)?.find()
    }

    pub fn write(&self, name: &str, content: &[u8], mode: Mode) -> Result<()> {
        let fill = |new: &Entry| copy::write_new(new, content, mode);
        copy::replace(&self.entry(name)?, RenameFlags::empty(), fill)
    }

    /// It has become the host's file, or is gone.
    pub fn forget_mount_point(&mut self) {
        if self.mount_point.take().is_some() {
            let _ = self.entry(HeldFiles::MOUNT_POINT).and_then(|marker| marker.remove(false));
        }
    }

    /// It stays if the user has put anything in it.
    fn remove_mount_point(&mut self, at: &Entry) {
        if let (Some(made), Ok(Some(now))) = (&self.mount_point, at.find())
            && now.inode() == made.inode()
            && (now.is_directory() || now.stat.st_size == 0)
        {
            let _ = at.remove(now.is_directory());
            // After a power cut the name must not be back, with nothing to say that it was ours.
            let directory = Entry::new(&at.dir, ".").and_then(|it| it.find()?.ok_or(Errno::NOENT));
            let _ =
                directory.and_then(|it| rustix::fs::fsync(it.reopen(rustix::fs::OFlags::RDONLY)?));
        }
        self.forget_mount_point();
    }

    fn make_mount_point(&mut self, at: &Entry, is_directory: bool) -> Result<()> {
        self.write(HeldFiles::MOUNT_POINT, b"", PRIVATE)?;
        let made = match is_directory {
            true => {
                at.make(&New::Directory(Mode::RWXU)).and_then(|()| at.find()?.ok_or(Errno::NOENT))
            }
            // Not kept open for writing, which would make scans take it for a busy file.
            false => at.create(OFlags::RDONLY, PRIVATE).and_then(Found::of),
        };
        let made = made
            .inspect_err(|_| _ = self.entry(HeldFiles::MOUNT_POINT).map(|it| it.remove(false)))?;
        let mode = Mode::from_raw_mode(if is_directory { 0o755 } else { 0o644 });
        self.mount_point.insert(made).change(&Change::Mode(mode))
    }
}

impl Holds {
    pub fn open(records: BorrowedFd<'_>, locator: &'static Locator) -> Result<Self> {
        Ok(Self {
            locator,
            directory: open_beneath(records, Directory::HELD.as_bytes())?,
            mounter: None,
            count: 0,
            all: BTreeMap::new(),
            made_directories: BTreeSet::new(),
        })
    }

    pub fn has(&self, top: &RelPath) -> bool {
        self.all.contains_key(top)
    }

    pub fn covering(&self, path: &RelPath) -> Option<RelPath> {
        let first = Some(path).filter(|_| !self.all.is_empty()).cloned();
        std::iter::successors(first, RelPath::parent).find(|above| self.has(above))
    }

    pub fn beneath(&self, directory: &RelPath) -> Vec<RelPath> {
        keys_beneath(&self.all, directory)
    }

    pub fn is_deleted(&self, top: &RelPath) -> bool {
        self.all.get(top).is_some_and(|hold| matches!(hold.find(HeldFiles::OWN), Ok(None)))
    }

    pub fn await_judgement(&mut self, top: &RelPath, call: Option<CallNumber>) {
        self.all.entry(top.clone()).and_modify(|hold| hold.unjudged = Some((Instant::now(), call)));
    }

    pub fn awaits_judgement(&self) -> bool {
        self.all.values().any(|hold| hold.unjudged.is_some())
    }

    /// Starts the run's copy from `found`, which is the user's if `is_base`. Nothing shows yet.
    pub fn begin(&mut self, top: &RelPath, found: Option<&Found>, is_base: bool) -> Result<()> {
        self.count += 1;
        let place = Entry::new(&self.directory, self.count.to_string())?;
        let hold = rights::as_owner(|| {
            place.make(&New::Directory(Mode::RWXU))?;
            let files = place.find()?.ok_or(Errno::NOENT)?;
            files.change(&Change::Mode(Mode::RWXU))?;
            let hold =
                Hold { files: files.fd, shown: Shown::Nothing, mount_point: None, unjudged: None };
            if let Some(found) = found {
                copy::copy(found, &hold.entry(HeldFiles::OWN)?)?;
            }
            // From the copy, so that the two are equal even if the user is writing.
            if let Some(own) = hold.find(HeldFiles::OWN)?.filter(|_| is_base) {
                copy::copy(&own, &hold.entry(HeldFiles::BASE)?)?;
            }
            hold.write(HeldFiles::PATH, top.as_bytes(), PRIVATE).map(|()| hold)
        })?;
        self.all.insert(top.clone(), hold);
        Ok(())
    }

    /// What stands for `path` in the copy of `top`.
    pub fn own_entry(&self, top: &RelPath, path: &RelPath) -> Result<Entry> {
        let hold = self.all.get(top).ok_or(Errno::NOENT)?;
        // A deleted directory still shows, so a program has no reason to make it again.
        if path != top && self.is_deleted(top) {
            hold.entry(HeldFiles::OWN)?.make(&New::Directory(Mode::from_raw_mode(0o777)))?;
        }
        Entry::beneath(&hold.files, &moved(path, top, &RelPath::root().join(HeldFiles::OWN)))
    }

    /// Makes the run see its copy as that now is.
    pub fn show(&mut self, top: &RelPath) -> Result<()> {
        rights::as_owner(|| self.mount(top, true))
    }

    /// A mount goes with the file that it covers, when the user replaces that.
    pub fn show_again(&mut self) {
        for top in self.all.keys().cloned().collect::<Vec<_>>() {
            // With no new mount point: the user's program may be about to make that very name.
            let _ = rights::as_owner(|| self.mount(&top, false));
        }
    }

    fn mount(&mut self, top: &RelPath, may_make: bool) -> Result<()> {
        let Some(hold) = self.all.get(top) else { return Ok(()) };
        let (at, own) = (self.locator.named(top.clone())?.entry, hold.find(HeldFiles::OWN)?);
        let seen = at.stat()?.as_ref().map(Inode::of);
        let empty = || hold.find(EMPTY).map(|empty| empty.as_ref().map(Found::inode));
        match &own {
            Some(own) if seen == Some(own.inode()) => return Ok(()),
            None if hold.shown == Shown::Absence && (seen.is_none() || seen == empty()?) => {
                return Ok(());
            }
            _ => self.uncover(top),
        }
        let (Some(hold), Some(mounter)) = (self.all.get_mut(top), &self.mounter) else {
            return Err(Errno::IO);
        };
        let made = hold.mount_point.as_ref().map(|made| (made.inode(), made.is_directory()));
        let is_still_there = at.stat()?.as_ref().map(Inode::of) == made.map(|(inode, _)| inode);
        if !is_still_there || made.map(|(_, is)| is) != own.as_ref().map(Found::is_directory) {
            hold.remove_mount_point(&at);
        }
        if own.is_none() && hold.find(HeldFiles::BASE)?.is_none() {
            self.end(top);
            return Ok(());
        }
        if let (Some(own), None, true) = (&own, at.stat()?, may_make) {
            hold.make_mount_point(&at, own.is_directory())?;
        }
        let Some(point) = at.find()? else { return Ok(()) };
        let (order, shown) = match own {
            // No file can be mounted on a directory. The copy is kept all the same.
            Some(own) if own.is_directory() != point.is_directory() => return Ok(()),
            Some(own) => (Order::Mount { source: own.fd, point: point.fd }, Shown::Copy),
            None if point.is_directory() => {
                let _ = hold.entry(EMPTY)?.make(&New::Directory(Mode::from_raw_mode(0o777)));
                let source = hold.find(EMPTY)?.ok_or(Errno::NOENT)?.fd;
                (Order::Mount { source, point: point.fd }, Shown::Absence)
            }
            None => (Order::MountAbsence { point: point.fd }, Shown::Absence),
        };
        mounter.ask(order).map(|()| hold.shown = shown)
    }

    /// Lets the host's version show.
    pub fn uncover(&mut self, top: &RelPath) {
        if let (Some(hold), Some(mounter)) = (self.all.get_mut(top), &self.mounter)
            && std::mem::replace(&mut hold.shown, Shown::Nothing) != Shown::Nothing
            && let Ok(at) = self.locator.named(top.clone())
        {
            // It fails if the mount has gone with the host's file.
            let _ = mounter.ask(Order::Unmount(at.entry));
        }
    }

    fn clear_workspace(&mut self, top: &RelPath) {
        let _ = rights::as_owner(|| {
            self.uncover(top);
            let at = self.locator.named(top.clone())?;
            self.all.get_mut(top).map(|hold| hold.remove_mount_point(&at.entry)).ok_or(Errno::NOENT)
        });
    }

    /// Nothing of it is left to accept.
    pub fn end(&mut self, top: &RelPath) {
        self.clear_workspace(top);
        if let Some(hold) = self.all.remove(top) {
            let _ = hold.entry(HeldFiles::PATH).and_then(|path| path.remove(false));
        }
    }

    /// Mounts move with the directories above them.
    pub fn follow_move(&mut self, [from, to]: [&RelPath; 2], exchanged: bool) {
        let forth = take_beneath(&mut self.all, from);
        let back = if exchanged { take_beneath(&mut self.all, to) } else { Vec::new() };
        for (holds, old, new) in [(forth, from, to), (back, to, from)] {
            for (top, hold) in holds {
                let top = moved(&top, old, new);
                let _ = hold.write(HeldFiles::PATH, top.as_bytes(), PRIVATE);
                self.all.insert(top, hold);
            }
        }
    }

    /// Takes the mount points away. Returns the run's own directories that had one, deepest first.
    pub fn finish(&mut self) -> Vec<RelPath> {
        let made = self.all.iter().filter(|(_, hold)| hold.mount_point.is_some());
        let mut parents = BTreeSet::new();
        for top in made.map(|(top, _)| top.clone()).collect::<Vec<_>>() {
            self.clear_workspace(&top);
            parents.extend(top.parent().filter(|parent| self.made_directories.contains(parent)));
        }
        // So that nothing is mounted again.
        self.all.clear();
        parents.into_iter().rev().collect()
    }
}
