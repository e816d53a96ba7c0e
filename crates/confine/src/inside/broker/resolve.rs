//! Follows a path as the kernel would for the caller.
//!
//! The kernel cannot be left to do it: the caller has its own root, its own `/proc/self`, and no
//! business in this process's part of `/proc`.

#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, PROC_SUPER_MAGIC, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::process::geteuid;
use rustix::thread::CapabilitySet;

use super::call::{At, Subject};
use super::caller::Caller;
use super::entry::{Entry, Found, open_beneath};
use super::rights;
use crate::sys::path_of;

/// The kernel's own limit.
const MAX_LINKS: u32 = 40;
const PROC_ROOT_INODE: u64 = 1;

/// Where a path ends.
pub enum Target {
    /// At a name, and what has that name.
    Entry(Entry, Option<Found>),
    /// At a file that was not reached by its name: by a descriptor, `.`, `..` or a closing `/`.
    Unnamed(Found),
}

impl Target {
    pub fn found(&self) -> Option<&Found> {
        match self {
            Self::Entry(_, found) => found.as_ref(),
            Self::Unnamed(found) => Some(found),
        }
    }

    pub fn into_found(self) -> Result<Found> {
        match self {
            Self::Entry(_, found) => found.ok_or(Errno::NOENT),
            Self::Unnamed(found) => Ok(found),
        }
    }
}

/// One path's resolution.
pub struct Walk<'a> {
    caller: &'a Caller<'a>,
    links: u32,
    /// The call makes a file where it finds none, which it cannot do for a path that ends in `/`.
    creates: bool,
}

enum Link {
    Text(Vec<u8>),
    /// One of `/proc` that leads to a file itself, whatever its text.
    Jump(Found),
}

impl<'a> Walk<'a> {
    pub fn new(caller: &'a Caller<'a>) -> Self {
        Self { caller, links: 0, creates: false }
    }

    pub fn creating(self, creates: bool) -> Self {
        Self { creates, ..self }
    }

    /// The last name of the path, which need not exist and is not followed.
    pub fn entry(&mut self, at: &At) -> Result<Entry> {
        let from = match at.path.first() {
            Some(b'/') => self.caller.root()?,
            _ => self.caller.place_of(at.from)?,
        };
        self.entry_from(from, &at.path)
    }

    pub fn target(&mut self, at: &At, follow: bool) -> Result<Target> {
        let entry = self.entry(at)?;
        self.follow(entry, follow)
    }

    pub fn subject(&mut self, subject: &Subject) -> Result<Target> {
        let fd = match subject {
            Subject::Path { at, follow } => return self.target(at, *follow),
            Subject::Place(fd) => self.caller.place_of(*fd)?,
            Subject::OpenFile(fd) => self.caller.open_file(*fd)?,
        };
        Found::of(fd).map(Target::Unnamed)
    }

    fn entry_from(&mut self, from: OwnedFd, path: &[u8]) -> Result<Entry> {
        let mut names: Vec<_> = path.split(|byte| *byte == b'/').collect();
        names.retain(|name| !name.is_empty());
        let name = names.pop().unwrap_or(b".").to_vec();
        let dir = self.directory(from, &names)?;
        Ok(Entry { dir, name, slash: path.ends_with(b"/") })
    }

    fn directory(&mut self, from: OwnedFd, names: &[&[u8]]) -> Result<OwnedFd> {
        if names.is_empty() {
            return Ok(from);
        }
        // With no link and no `..`, a path means the same to every process.
        if !names.contains(&&b".."[..]) {
            match open_beneath(&from, &names.join(&b'/')) {
                Err(Errno::LOOP) => {}
                opened => return opened,
            }
        }
        let creates = std::mem::take(&mut self.creates);
        let reached = names.iter().try_fold(from, |dir, name| {
            let entry = Entry { dir, name: name.to_vec(), slash: true };
            Ok(self.follow(entry, true)?.into_found()?.fd)
        });
        self.creates = creates;
        reached
    }

    fn follow(&mut self, mut entry: Entry, follow: bool) -> Result<Target> {
        let follow = follow || entry.slash;
        let found = loop {
            if entry.name == b".." && self.is_root(&entry.dir)? {
                entry.name.pop();
            }
            let found = entry.find();
            let is_reachable = !matches!(found, Err(Errno::ACCESS | Errno::NOTDIR));
            if self.creates && entry.slash && entry.has_plain_name() && is_reachable {
                return Err(Errno::ISDIR);
            }
            match found? {
                Some(link) if follow && link.kind() == FileType::Symlink => {
                    match self.read_link(&entry, &link)? {
                        Link::Jump(found) => break found,
                        Link::Text(text) => {
                            let is_absolute = text.starts_with(b"/");
                            let from = if is_absolute { self.caller.root()? } else { entry.dir };
                            let next = self.entry_from(from, &text)?;
                            entry = Entry { slash: next.slash || entry.slash, ..next };
                        }
                    }
                }
                found if entry.has_plain_name() && !entry.slash => {
                    return Ok(Target::Entry(entry, found));
                }
                found => break found.ok_or(Errno::NOENT)?,
            }
        };
        if entry.slash && !found.is_directory() {
            return Err(Errno::NOTDIR);
        }
        Ok(Target::Unnamed(found))
    }

    fn is_root(&self, dir: &OwnedFd) -> Result<bool> {
        let identity = |fd: &OwnedFd| {
            let wanted = StatxFlags::INO | StatxFlags::MNT_ID;
            fs::statx(fd, "", AtFlags::EMPTY_PATH, wanted).map(|it| (it.stx_mnt_id, it.stx_ino))
        };
        Ok(identity(dir)? == identity(&self.caller.root()?)?)
    }

    fn read_link(&mut self, entry: &Entry, link: &Found) -> Result<Link> {
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::LOOP);
        }
        let dir = fs::fstat(&entry.dir)?;
        if !link.is_on(PROC_SUPER_MAGIC) {
            // As with `fs.protected_symlinks`, which every distribution sets.
            let is_shared = Mode::from_raw_mode(dir.st_mode).contains(Mode::SVTX | Mode::WOTH);
            if is_shared && ![dir.st_uid, geteuid().as_raw()].contains(&link.stat.st_uid) {
                return Err(Errno::ACCESS);
            }
            return link.link_target().map(Link::Text);
        }
        let (process, thread) = (self.caller.process()?, self.caller.thread);
        Ok(match &*entry.name {
            _ if dir.st_ino != PROC_ROOT_INODE => Link::Jump(self.jump(entry)?),
            b"self" => Link::Text(format!("{process}").into()),
            b"thread-self" => Link::Text(format!("{process}/task/{thread}").into()),
            _ => Link::Text(link.link_target()?),
        })
    }

    fn jump(&self, entry: &Entry) -> Result<Found> {
        let path = fs::readlink(path_of(entry.dir.as_fd()), Vec::new())?;
        let owner = path.to_str().ok().and_then(|path| path.strip_prefix("/proc/"));
        let owner = owner.and_then(|rest| rest.split('/').next()?.parse::<u32>().ok());
        let owner = owner.ok_or(Errno::ACCESS)?;
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let open = || fs::openat(&entry.dir, &entry.name, flags, Mode::empty());
        if owner == self.caller.thread || owner == self.caller.process()? {
            return Found::of(open()?);
        }
        // The kernel lets a thread through its own process's links unchecked.
        if fs::stat(format!("/proc/self/task/{owner}")).is_ok() {
            return Err(Errno::ACCESS);
        }
        Found::of(rights::with(CapabilitySet::empty(), open)?)
    }
}
