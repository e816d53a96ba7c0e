//! Puts the guards in place, and back in place when the host replaces what they cover.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::FileType;
use rustix::fs::inotify::{self, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sandkeep_types::{Error, HostPath, IoContext, Result};

use super::mount::{self, HiddenTmpfs, READ_ONLY, WRITABLE};
use super::root::{Role, Root, names_beneath};
use crate::{MountGuard, MountGuardKind, ShownStat, sys, watches};

#[derive(Default)]
pub struct Guards {
    /// Parents first.
    held: Vec<Held>,
    watches: Watches,
}

struct Held {
    path: HostPath,
    kind: MountGuardKind,
    shown: Option<ShownStat>,
    /// A mount above it, which stays valid if the command renames the way there in its home.
    anchor: OwnedFd,
    names: Vec<OsString>,
}

/// An entry of a watched directory.
type Entry = (i32, OsString);

#[derive(Default)]
struct Watches {
    inotify: Option<OwnedFd>,
    /// Every entry on the way to a guard.
    steps: HashSet<Entry>,
    /// The lock files of read-only guards, and the guard that each belongs to.
    locks: HashMap<Entry, HostPath>,
    created_locks: HashSet<Entry>,
    refused: BTreeSet<HostPath>,
}

impl Guards {
    /// None may be at or above one that is in place already.
    pub fn place(&mut self, guards: &[MountGuard], root: &mut Root) -> Result<()> {
        let mut strictest = BTreeMap::new();
        for guard in guards {
            let known = strictest.entry(&guard.path).or_insert(guard);
            if guard.kind > known.kind {
                *known = guard;
            }
        }
        if !guards.is_empty() && self.watches.inotify.is_none() {
            self.watches.inotify = Some(watches::instance("the protected files")?);
        }
        for (path, guard) in strictest {
            self.add(guard, root).map_err(|cause| failure(path, cause))?;
        }
        Ok(())
    }

    fn add(&mut self, guard: &MountGuard, root: &mut Root) -> io::Result<()> {
        let &MountGuard { ref path, kind, shown } = guard;
        // The outermost of the host's mounts that lead straight down to it. Guards cover the inner
        // ones with copies, which only a walk from above would find.
        let above = root.placed().iter().rev().filter(|placed| path.starts_with(&placed.target));
        let mut above = above.peekable();
        let innermost = above.peek().copied();
        let anchor = above.take_while(|placed| matches!(placed.role, Role::Host(_))).last();
        let anchor = anchor.or(innermost).ok_or(io::ErrorKind::InvalidInput)?;
        let names = names_beneath(path, &anchor.target)?.into_iter().map(OsStr::to_owned).collect();
        let anchor = anchor.mount.try_clone()?;
        let held = Held { path: path.clone(), kind, shown, anchor, names };
        if held.names.is_empty() {
            return match kind {
                MountGuardKind::Writable => Ok(()),
                MountGuardKind::ReadOnly => mount::restrict(&held.anchor, READ_ONLY),
                _ => Err(io::Error::other("it is the top of a mount")),
            };
        }
        // What is absent now is the sandbox's to create, and stays unguarded when it does.
        let Some((_, depth)) = held.find(|_, _| Ok(()))? else { return Ok(()) };
        if kind == MountGuardKind::Writable && depth < held.names.len() {
            return Ok(());
        }
        held.apply(&mut root.hidden_tmpfs, &mut self.watches)?;
        self.held.push(held);
        Ok(())
    }

    /// Readable when [`Self::refresh`] has something to look at.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.watches.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn refresh(&mut self, hidden_tmpfs: &mut HiddenTmpfs) -> Result<()> {
        if self.watches.read().cannot(|| "watch the protected files")? {
            for held in &self.held {
                held.apply(hidden_tmpfs, &mut self.watches)
                    .map_err(|cause| failure(&held.path, cause))?;
            }
        }
        Ok(())
    }

    pub fn refused_rewrites(&mut self) -> Vec<HostPath> {
        let _ = self.watches.read();
        self.watches.refused.iter().cloned().collect()
    }
}

fn failure(path: &HostPath, cause: io::Error) -> Error {
    let is_full = cause.raw_os_error() == Some(libc::ENOSPC);
    let error = Error::io(format!("protect {path}"), cause);
    if is_full {
        return error.hint("raise `fs.inotify.max_user_watches` or `fs.mount-max` with sysctl");
    }
    error
}

impl Held {
    /// Opens the guarded path, or a symlink that stands on the way to it, and counts the names
    /// passed. `visit` sees each directory, with the index of the name about to be looked up there.
    fn find(
        &self,
        mut visit: impl FnMut(BorrowedFd<'_>, usize) -> io::Result<()>,
    ) -> io::Result<Option<(OwnedFd, usize)>> {
        let mut at = self.anchor.try_clone()?;
        for (index, name) in self.names.iter().enumerate() {
            match mount::type_of(&at)? {
                FileType::Directory => visit(at.as_fd(), index)?,
                FileType::Symlink => return Ok(Some((at, index))),
                _ => return Ok(None),
            }
            at = match mount::open_entry(&at, name) {
                Err(Errno::NOENT) => return Ok(None),
                entry => entry?,
            };
        }
        Ok(Some((at, self.names.len())))
    }

    /// Changes nothing if the guard holds already.
    fn apply(&self, hidden_tmpfs: &mut HiddenTmpfs, watches: &mut Watches) -> io::Result<()> {
        let found = self.find(|directory, index| {
            watches.add(directory, self, index)?;
            if index > 0 { hidden_tmpfs.pin(directory) } else { Ok(()) }
        });
        let applied = found.and_then(|found| match found {
            Some((target, depth)) => self.cover(&target, depth < self.names.len(), hidden_tmpfs),
            None => Ok(()),
        });
        match applied {
            // The host has replaced it once more, and that event is on its way.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            applied => applied,
        }
    }

    fn cover(
        &self,
        target: &OwnedFd,
        is_blocked: bool,
        hidden_tmpfs: &mut HiddenTmpfs,
    ) -> io::Result<()> {
        let kind = mount::type_of(target)?;
        let cover = match self.kind {
            MountGuardKind::Writable => {
                if kind == FileType::Symlink || !mount::is_read_only(target)? {
                    return Ok(());
                }
                let view = mount::bind(target, WRITABLE)?;
                match mount::unseal(&view) {
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(()),
                    unsealed => unsealed.map(|()| view)?,
                }
            }
            MountGuardKind::Hidden if !is_blocked => {
                if hidden_tmpfs.holds(target)? {
                    return Ok(());
                }
                hidden_tmpfs.blank_for(target, self.shown)?
            }
            _ if mount::is_read_only(target)? => return Ok(()),
            _ => mount::bind(target, READ_ONLY)?,
        };
        mount::attach(cover, target)
    }
}

impl Watches {
    /// Called before the lookup, so that no replacement falls between the two.
    fn add(&mut self, directory: BorrowedFd<'_>, held: &Held, index: usize) -> io::Result<()> {
        let (Some(inotify), Some(name)) = (&self.inotify, held.names.get(index)) else {
            return Ok(());
        };
        let events = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let watch = match inotify::add_watch(inotify, sys::path_of(directory), events) {
            // Another user's directory, which we may pass through but not list.
            Err(Errno::ACCESS) => return Ok(()),
            watch => watch?,
        };
        self.steps.insert((watch, name.clone()));
        if index + 1 == held.names.len() && held.kind == MountGuardKind::ReadOnly {
            let mut lock = name.clone();
            lock.push(".lock");
            self.locks.insert((watch, lock), held.path.clone());
        }
        Ok(())
    }

    /// Returns whether a guard may have come off.
    fn read(&mut self) -> io::Result<bool> {
        let Some(inotify) = &self.inotify else { return Ok(false) };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        let mut changed = false;
        // As many as the kernel queues by default, so that a flood cannot hold us here.
        for _ in 0..16 * 1024 {
            let event = match events.next() {
                Err(Errno::AGAIN) => return Ok(changed),
                event => event?,
            };
            let name = event.file_name().map_or(&[][..], |name| name.to_bytes());
            let (entry, what) = ((event.wd(), OsStr::from_bytes(name).to_owned()), event.events());
            changed |= what.contains(ReadFlags::QUEUE_OVERFLOW) || self.steps.contains(&entry);
            if let Some(path) = self.locks.get(&entry) {
                if what.contains(ReadFlags::CREATE) {
                    self.created_locks.insert(entry);
                } else if self.created_locks.remove(&entry) && what.contains(ReadFlags::DELETE) {
                    self.refused.insert(path.clone());
                }
            }
        }
        // Events may have been left in the buffer unseen.
        Ok(true)
    }
}
