//! Renames that the kernel refuses with `EXDEV` only because of the sandbox's mounts: between the
//! workspace, the private home and `/tmp`, or of a directory in the lower layer of an overlay.
//!
//! The source is copied to a temporary name beside the destination, renamed into place, and then
//! removed. Each part is a call as the command could have made it, and is judged and recorded so.
//! Where a copy could lose something, the answer stays `EXDEV` and nothing changes.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, StatxAttributes, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::process::geteuid;

use super::call::{At, Call, New, Subject};
use super::contents::Stamp;
use super::copy::{self, MAX_DEPTH};
use super::entry::{Entry, Found, Inode};
use super::{errno_of, rights};
use crate::lease::has_writer;

/// Acts for the process that asked for the rename.
pub trait Mover {
    fn entry(&self, at: &At) -> Result<Entry>;
    /// Fails for a name that is refused to the run, and reports that name.
    fn may_make(&self, at: &At) -> Result<()>;
    /// Returns the file, if the call opens one.
    fn call(&self, call: &Call) -> Result<Option<OwnedFd>>;
    /// False once that process has been killed.
    fn is_wanted(&self) -> bool;
}

/// The source, or an entry beneath it.
struct Item {
    /// What follows the source's path: nothing, or names that each have a `/` in front.
    suffix: Vec<u8>,
    stamp: Stamp,
    is_directory: bool,
}

impl Item {
    fn under(&self, top: &At) -> At {
        At { from: top.from, path: [without_slash(&top.path), &self.suffix].concat() }
    }

    /// Fails if it has changed since it was listed.
    fn find(&self, mover: &impl Mover, top: &At) -> Result<Found> {
        let found = mover.entry(&self.under(top))?.find()?;
        found.filter(|found| Stamp::of(&found.stat) == self.stamp).ok_or(Errno::XDEV)
    }
}

pub fn rename(mover: &impl Mover, from: &At, to: &At, flags: RenameFlags) -> Result<()> {
    let (old, new) = (mover.entry(from)?, mover.entry(to)?);
    if !old.has_plain_name()
        || !new.has_plain_name()
        || !(flags - RenameFlags::NOREPLACE).is_empty()
    {
        return Err(Errno::XDEV);
    }
    let source = old.find()?.ok_or(Errno::NOENT)?;
    match new.find()? {
        Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
        // Two mounts can show one file, which the move would then remove.
        Some(other) if other.inode() == source.inode() => return Ok(()),
        None if source.is_directory() => {}
        _ if !source.is_directory() && (old.slash || new.slash) => return Err(Errno::NOTDIR),
        _ => {}
    }
    // `mv` then copies what it can, and says what it could not remove.
    old.require_writable_directory().map_err(|_| Errno::XDEV)?;
    new.require_writable_directory()?;
    mover.may_make(to)?;

    let mut items = Vec::new();
    rights::as_owner(|| list(&source, Vec::new(), 0, &mut items)).map_err(|_| Errno::XDEV)?;
    let destination = Inode::of(&fs::fstat(&new.dir)?);
    if items.iter().any(|item| item.stamp.inode == destination) {
        return Err(Errno::INVAL);
    }
    // Two names of one file would arrive as two files.
    if items.iter().map(|item| item.stamp.inode).collect::<HashSet<_>>().len() < items.len() {
        return Err(Errno::XDEV);
    }
    let path = without_slash(&to.path);
    let parent = path.iter().rposition(|byte| *byte == b'/').map_or(&[][..], |at| &path[..=at]);
    let staged = At { from: to.from, path: [parent, copy::staging_name().as_bytes()].concat() };
    let placed = rights::as_owner(|| fill(mover, &items, from, &staged))
        .and_then(|()| mover.call(&Call::Rename { from: staged.clone(), to: to.clone(), flags }));
    rights::as_owner(|| match placed {
        Ok(_) => {
            let is_as_copied = |item: &Item| {
                item.find(mover, from)
                    .is_ok_and(|it| it.kind() != FileType::RegularFile || has_no_writer(&it))
            };
            // What has been changed or opened since it was copied stays, and the call fails.
            let remove = |item: &Item| match item.is_directory || is_as_copied(item) {
                true => remove(mover, item, from),
                false => Err(Errno::BUSY),
            };
            Vec::from_iter(items.iter().rev().map(remove)).into_iter().collect()
        }
        Err(error) => {
            items.iter().rev().for_each(|item| _ = remove(mover, item, &staged));
            Err(error)
        }
    })
}

fn without_slash(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1)]
}

/// Adds `found` and all beneath it, parents first. Fails if a copy could not stand for one of them.
fn list(found: &Found, suffix: Vec<u8>, depth: usize, items: &mut Vec<Item>) -> Result<()> {
    let about = fs::statx(&found.fd, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
    let is_copyable = match found.kind() {
        FileType::RegularFile => has_no_writer(found),
        FileType::Directory => depth < MAX_DEPTH,
        kind => kind == FileType::Symlink,
    };
    let is_mount = about.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    if !is_copyable || is_mount || found.stat.st_uid != geteuid().as_raw() {
        return Err(Errno::XDEV);
    }
    let is_directory = found.is_directory();
    items.push(Item { suffix: suffix.clone(), stamp: Stamp::of(&found.stat), is_directory });
    for name in if is_directory { found.names()? } else { Vec::new() } {
        let inner = Entry::new(&found.fd, &name)?.find()?.ok_or(Errno::XDEV)?;
        list(&inner, [&suffix[..], b"/", &name].concat(), depth + 1, items)?;
    }
    Ok(())
}

/// What is later written through an open descriptor would not reach the copy.
fn has_no_writer(file: &Found) -> bool {
    let reader = file.reopen(OFlags::RDONLY | OFlags::NONBLOCK);
    reader.is_ok_and(|reader| has_writer(reader.as_fd()) == Some(false))
}

fn fill(mover: &impl Mover, items: &[Item], from: &At, staged: &At) -> Result<()> {
    for item in items {
        if !mover.is_wanted() {
            return Err(Errno::INTR);
        }
        let (found, at) = (item.find(mover, from)?, item.under(staged));
        let new = match found.kind() {
            FileType::Directory => New::Directory(Mode::RWXU),
            FileType::Symlink => New::Symlink(found.link_target()?),
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                let made = mover.call(&Call::Open { at, flags, mode: Mode::RUSR | Mode::WUSR })?;
                let writer = File::from(made.ok_or(Errno::XDEV)?);
                let reader = File::from(found.reopen(OFlags::RDONLY)?);
                copy::copy_data(&reader, &writer, 0, item.stamp.size)
                    .map_err(|error| errno_of(&error))?;
                continue;
            }
        };
        mover.call(&Call::Make { at, new })?;
    }
    // Children first, since a directory's time changes with its entries.
    for item in items.iter().rev() {
        let found = item.find(mover, from)?;
        if found.kind() == FileType::RegularFile && !has_no_writer(&found) {
            return Err(Errno::XDEV);
        }
        copy::with_details_of(&found, |change| {
            let subject = Subject::Path { at: item.under(staged), follow: false };
            mover.call(&Call::Change { subject, change }).map(drop)
        })?;
    }
    Ok(())
}

fn remove(mover: &impl Mover, item: &Item, top: &At) -> Result<()> {
    mover.call(&Call::Remove { at: item.under(top), directory: item.is_directory }).map(drop)
}
