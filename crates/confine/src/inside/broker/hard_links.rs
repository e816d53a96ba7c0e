//! A write changes a file under all its names. So before one, the workspace's ordinary names are
//! parted from any other: one in a package manager's store, or a protected or denied one.

use std::collections::HashMap;

use rustix::fs::{self, FileType, Mode, OFlags, RenameFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use sandkeep_protect::Shape;
use sandkeep_types::RelPath;

use super::call::Change;
use super::entry::{Found, Inode, kind_of};
use super::locate::{Named, moved};
use super::workspace::Workspace;
use super::{copy, rights};

/// Where the files that have several names were seen. The kernel keeps no such list.
#[derive(Default)]
pub struct HardLinks {
    names: HashMap<Inode, Vec<RelPath>>,
    has_searched: bool,
}

impl HardLinks {
    pub fn note(&mut self, inode: Inode, path: &RelPath) {
        let names = self.names.entry(inode).or_default();
        if !names.contains(path) {
            names.push(path.clone());
        }
    }
}

impl Workspace {
    /// Returns the file that may now be written at `at`, and its other names.
    pub(super) fn part_from_outside(
        &mut self,
        at: &Named,
        file: Found,
    ) -> Result<(Found, Vec<Named>)> {
        // A file that was granted by itself is a mount, and cannot be replaced.
        if !matches!(file.kind(), FileType::RegularFile | FileType::Fifo)
            || file.stat.st_nlink == 1
            || self.locator.root_of(&at.path) == at.path
        {
            return Ok((file, Vec::new()));
        }
        self.hard_links.note(file.inode(), &at.path);
        let mut others = self.names_of(&file);
        others.retain(|other| other.path != at.path);
        let is_ours_alone = others.len() + 1 >= file.stat.st_nlink as usize;
        // A name that was made after the run opened the file is the doing of whoever made it.
        if is_ours_alone || self.journal.writers.is_open(file.inode()) {
            others.iter().for_each(announce_link);
            return Ok((file, others));
        }
        rights::as_owner(|| {
            copy::replace(&at.entry, RenameFlags::empty(), |new| copy::copy(&file, new))?;
            let new = at.entry.find()?.filter(|new| new.stat.st_nlink == 1).ok_or(Errno::BUSY)?;
            for other in &others {
                copy::replace(&other.entry, RenameFlags::empty(), |name| name.link_to(&new))?;
                self.hard_links.note(new.inode(), &other.path);
            }
            Ok((new, others))
        })
    }

    /// Those that are ordinary names in the workspace.
    pub(super) fn names_of(&mut self, file: &Found) -> Vec<Named> {
        let names = self.known_names_of(file);
        if names.len() >= file.stat.st_nlink as usize || self.hard_links.has_searched {
            return names;
        }
        self.hard_links.has_searched = true;
        let _ = rights::as_owner(|| self.search_for_links());
        self.known_names_of(file)
    }

    fn known_names_of(&self, file: &Found) -> Vec<Named> {
        // A denied path has a mount of its own.
        let open = |path: &RelPath| {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let how = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
            let top = self.locator.root_of(path);
            let from = super::entry::open_beneath(&self.locator.workspace, top.as_bytes())?;
            Found::of(fs::openat2(from, path.after(&top).as_bytes(), flags, Mode::empty(), how)?)
        };
        let known = self.hard_links.names.get(&file.inode()).into_iter().flatten();
        let names = known
            .filter(|path| open(path).is_ok_and(|found| found.inode() == file.inode()))
            .filter(|path| self.protection(path, Shape::File).is_none())
            .filter_map(|path| self.locator.named(path.clone()).ok());
        rights::as_owner(|| Result::Ok(names.collect())).unwrap_or_default()
    }

    fn search_for_links(&mut self) -> Result<()> {
        let mut directories: Vec<_> = self.locator.tops().collect();
        while let Some(path) = directories.pop() {
            // Its names would count twice, and so hide one that is outside.
            if self.locator.leads_to_workspace(&path) {
                continue;
            }
            let found = self.locator.named(path.clone()).and_then(|named| named.entry.find());
            let Some(directory) = found.ok().flatten().filter(Found::is_directory) else {
                continue;
            };
            for name in directory.names().unwrap_or_default() {
                match fs::statat(&directory.fd, &name, fs::AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(stat) if kind_of(&stat) == FileType::Directory => {
                        directories.push(path.join(name));
                    }
                    Ok(stat) if stat.st_nlink > 1 => {
                        self.hard_links.note(Inode::of(&stat), &path.join(name));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    pub(super) fn move_hard_links(&mut self, from: &RelPath, to: &RelPath) {
        for names in self.hard_links.names.values_mut() {
            // The old names stay, since the two directories may have been exchanged.
            let new: Vec<_> = (names.iter())
                .filter(|name| name.starts_with(from))
                .map(|name| moved(name, from, to))
                .filter(|name| !names.contains(name))
                .collect();
            names.extend(new);
        }
    }
}

/// A write raises an event only in the directory that it came through. This raises one for another
/// name, by giving it the times that it has, so that the next checkpoint looks there too.
pub fn announce_link(name: &Named) {
    if let Ok(Some(found @ Found { stat, .. })) = &rights::as_owner(|| name.entry.find()) {
        let time = |tv_sec, nanoseconds| Timespec { tv_sec, tv_nsec: nanoseconds as _ };
        let _ = found.change(&Change::Times(Timestamps {
            last_access: time(stat.st_atime, stat.st_atime_nsec),
            last_modification: time(stat.st_mtime, stat.st_mtime_nsec),
        }));
    }
}
