//! The calls that land in the workspace. They are made one at a time, so that a path means the same
//! when it is judged, recorded and changed.

use std::os::fd::OwnedFd;

use rustix::fs::{FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use rustix::process::geteuid;
use sandkeep_protect::{ProtectionRules, Shape};
use sandkeep_types::{ENVIRONMENT_MARKERS, RelPath};

use super::author::Author;
use super::call::{Change, New};
use super::entry::{Found, Inode};
use super::hard_links::{HardLinks, announce_link};
use super::held::Holds;
use super::journal::Journal;
use super::judged::Urgency;
use super::locate::{Locator, Named};
use super::serve::open_entry;
use super::{Attempt, Stop, copy};
use crate::inside::mount::is_read_only;

const CACHE_TAG: &[u8] = b"CACHEDIR.TAG";

pub struct Workspace {
    pub locator: &'static Locator,
    pub rules: ProtectionRules,
    pub journal: Journal,
    pub holds: Holds,
    pub hard_links: HardLinks,
    /// Since the watcher last looked.
    pub had_call: bool,
}

pub fn shape_of(found: &Found) -> Shape {
    match found.kind() {
        FileType::RegularFile => Shape::File,
        FileType::Directory => Shape::Directory,
        _ => Shape::Other,
    }
}

impl Workspace {
    pub fn new(
        locator: &'static Locator,
        rules: ProtectionRules,
        journal: Journal,
        holds: Holds,
    ) -> Self {
        Self { locator, rules, journal, holds, hard_links: HardLinks::default(), had_call: false }
    }

    pub fn open(
        &mut self,
        author: &Author,
        at: &Named,
        flags: OFlags,
        mode: Mode,
    ) -> Attempt<OwnedFd> {
        let mut found = at.entry.find()?;
        if found.as_ref().is_some_and(|found| found.kind() != FileType::RegularFile) {
            return Err(Stop::Again);
        }
        if let Some(protected) = self.protection(&at.path, Shape::File) {
            found.iter().try_for_each(Found::require_writable)?;
            return self.on_own_copy(author, at, &protected, |own| match own.find()? {
                // The run has put something else there that no mount can show.
                Some(other) if other.kind() != FileType::RegularFile => Err(Errno::ISDIR.into()),
                found => open_entry(own, found.as_ref(), flags, mode),
            });
        }
        let mut others = Vec::new();
        match found.take() {
            Some(_) if flags.contains(OFlags::CREATE | OFlags::EXCL) => {
                return Err(Errno::EXIST.into());
            }
            Some(file) => {
                file.require_writable()?;
                let (file, names) = self.part_from_outside(at, file)?;
                (found, others) = (Some(file), names);
            }
            None => self.before_making(author, &at.path)?,
        }
        let access = flags & OFlags::ACCMODE;
        let is_watched = [OFlags::WRONLY, OFlags::RDWR].contains(&access)
            && !self.journal.originals.is_left_out(&at.path);
        let names: Vec<_> = [at].into_iter().chain(&others).collect();
        let open = || open_entry(&at.entry, found.as_ref(), flags, mode);
        let file = self.journal.record(author, &names, |writers| match is_watched {
            true => writers.open(found.as_ref(), open),
            false => open(),
        })?;
        self.follow_cache_tags(&at.path);
        Ok(file)
    }

    /// As a scan does, for an entry that was made at `path`.
    fn follow_cache_tags(&mut self, path: &RelPath) {
        let marks_environment =
            ENVIRONMENT_MARKERS.iter().any(|name| name.as_bytes() == path.name());
        let Some(directory) =
            path.parent().filter(|_| marks_environment || path.name() == CACHE_TAG)
        else {
            return;
        };
        if ENVIRONMENT_MARKERS.iter().any(|name| self.exists(&directory.join(name))) {
            self.journal.originals.left_out.remove(&directory);
        } else if !self.rules.is_hosted() {
            self.journal.note_cache_tag(&directory);
        }
    }

    /// It may be given a name while it is still open.
    pub fn opened_unnamed(&mut self, file: &OwnedFd) -> Attempt<()> {
        self.journal.writers.open(None, || Ok(rustix::io::fcntl_dupfd_cloexec(file, 0)?)).map(drop)
    }

    pub fn make(&mut self, author: &Author, at: &Named, new: &New) -> Attempt<()> {
        if at.entry.stat()?.is_some() && !self.holds.is_deleted(&at.path) {
            return Err(Errno::EXIST.into());
        }
        let shape = match new {
            New::Directory(_) => Shape::Directory,
            New::Node(FileType::RegularFile, ..) => Shape::File,
            _ => Shape::Other,
        };
        if let Some(protected) = self.protection(&at.path, shape) {
            return self.on_own_copy(author, at, &protected, |own| Ok(own.make(new)?));
        }
        self.before_making(author, &at.path)?;
        self.journal.record(author, &[at], |_| Ok(at.entry.make(new)?))?;
        self.follow_cache_tags(&at.path);
        if matches!(shape, Shape::Directory) && self.may_protect_beneath(&at.path) {
            self.holds.made_directories.insert(at.path.clone());
        }
        Ok(())
    }

    pub fn link(
        &mut self,
        author: &Author,
        (file, path): (&Found, &RelPath),
        to: &Named,
    ) -> Attempt<()> {
        if to.entry.stat()?.is_some() {
            return Err(Errno::EXIST.into());
        }
        let shape = shape_of(file);
        let protected = self.protection(&to.path, shape);
        if protected.is_some() || self.protection(path, shape).is_some() {
            // A protected file has no second name, so it gets a copy.
            return match protected {
                _ if is_read_only(&file.fd).unwrap_or(true) => Err(Errno::XDEV.into()),
                _ if file.is_directory() => Err(Errno::PERM.into()),
                Some(protected) => {
                    self.copy_in(author, file, to, &protected, RenameFlags::NOREPLACE)
                }
                None => self.copy_out(author, file, to, RenameFlags::NOREPLACE),
            };
        }
        self.before_making(author, &to.path)?;
        self.journal.record(author, &[to], |_| Ok(to.entry.link_to(file)?))?;
        self.hard_links.note(file.inode(), path);
        self.hard_links.note(file.inode(), &to.path);
        if self.journal.writers.is_open(file.inode()) {
            self.locator.named(path.clone()).iter().for_each(announce_link);
        }
        Ok(())
    }

    /// Puts a copy of a protected file at an ordinary name.
    pub fn copy_out(
        &mut self,
        author: &Author,
        file: &Found,
        to: &Named,
        flags: RenameFlags,
    ) -> Attempt<()> {
        to.entry.require_writable_directory()?;
        self.before_making(author, &to.path)?;
        let place = |_: &mut _| Ok(copy::replace(&to.entry, flags, |new| copy::copy(file, new))?);
        self.journal.record(author, &[to], place)
    }

    pub fn remove(&mut self, author: &Author, at: &Named, directory: bool) -> Attempt<()> {
        let Some(found) = at.entry.find()? else {
            return Err(if is_read_only(&at.entry.dir).unwrap_or(false) {
                Errno::ROFS
            } else {
                Errno::NOENT
            }
            .into());
        };
        if let Some(protected) = self.protection(&at.path, shape_of(&found))
            && !self.may_simply_go(&protected, &found)
        {
            return self.on_own_copy(author, at, &protected, |own| Ok(own.remove(directory)?));
        }
        match self.remove_on_record(author, at, directory) {
            Err(Stop::Failed(Errno::NOTEMPTY)) => self.remove_emptied(author, at),
            removed => removed,
        }
    }

    pub fn remove_on_record(
        &mut self,
        author: &Author,
        at: &Named,
        directory: bool,
    ) -> Attempt<()> {
        self.journal.record(author, &[at], |_| Ok(at.entry.remove(directory)?))?;
        if directory {
            self.journal.note_removal_of(&at.path);
        }
        Ok(())
    }

    pub fn change(&mut self, author: &Author, at: &Named, change: &Change) -> Attempt<()> {
        let file = super::rights::as_owner_if_need_be(|| at.entry.find())?.ok_or(Errno::NOENT)?;
        let is_owned = file.stat.st_uid == geteuid().as_raw();
        match change {
            _ if file.is_unaffected_by(change) => return Ok(file.change(change)?),
            Change::Size(_) if file.kind() != FileType::RegularFile => {
                return Ok(file.change(change)?);
            }
            Change::Mode(_) | Change::Owner(..) if !is_owned => return Err(Errno::PERM.into()),
            Change::Size(_) => file.require_writable()?,
            _ if !is_owned => file.require_writable()?,
            _ => {}
        }
        let protected = self.protection(&at.path, shape_of(&file));
        // Only its content is judged.
        let is_judged_alone = |is_judged| {
            is_judged && !matches!(change, Change::Size(_)) && !self.holds.has(&at.path)
        };
        if let Some(protected) = protected.filter(|protected| !is_judged_alone(protected.is_judged))
        {
            let change =
                |own: &super::entry::Entry| own.find()?.ok_or(Errno::NOENT)?.change(change);
            return self.on_own_copy(author, at, &protected, |own| Ok(change(own)?));
        }
        // A snapshot has neither the times of these, nor any attribute that is not a mode.
        let is_unseen = file.kind() != FileType::RegularFile && matches!(change, Change::Times(_));
        if is_unseen || is_read_only(&file.fd).unwrap_or(false) {
            return Ok(file.change(change)?);
        }
        let (file, others) = self.part_from_outside(at, file)?;
        let names: Vec<_> = [at].into_iter().chain(&others).collect();
        self.journal.record(author, &names, |_| Ok(file.change(change)?))
    }

    /// The name under which to change a file that was reached by a descriptor, and that has or had
    /// this path. `None` if it has no name that a change could reach.
    pub fn name_of(&mut self, file: &Found, path: RelPath) -> Attempt<Option<Named>> {
        if let Ok(named) = self.locator.named(path.clone()) {
            let is_it = named
                .entry
                .stat()
                .is_ok_and(|it| it.is_some_and(|it| Inode::of(&it) == file.inode()));
            if is_it || self.holds.covering(&named.path).is_some() {
                return Ok(Some(named));
            }
        }
        if file.stat.st_nlink == 0 || self.journal.writers.is_open(file.inode()) {
            return Ok(None);
        }
        // The caller needs no right to search the directories of a file that it has a descriptor of.
        if self.locator.stat(&path).is_some_and(|it| Inode::of(&it) == file.inode()) {
            return Ok(Some(super::rights::as_owner(|| self.locator.named(path))?));
        }
        // Otherwise its names are all outside the workspace, or protected.
        Ok(Some(self.names_of(file).pop().ok_or(Errno::ACCESS)?))
    }

    /// Does what is due between calls. Returns whether more will be, with no event to say so.
    pub fn catch_up(&mut self) -> bool {
        self.journal.hear_writers();
        if std::mem::take(&mut self.journal.writers.names_changed) {
            self.holds.show_again();
        }
        self.let_through_finished(Urgency::WhenQuiet);
        let is_stuck = self.journal.flush().is_err();
        let had_call = std::mem::take(&mut self.had_call);
        had_call || is_stuck || self.journal.writers.is_waiting() || self.holds.awaits_judgement()
    }

    /// Returns the journal's length.
    pub fn freeze(&mut self) -> Result<u64> {
        self.let_through_finished(Urgency::Now);
        self.journal.complete()
    }

    pub fn finish(&mut self) {
        self.let_through_finished(Urgency::AtTheEnd);
        // Such as a `.claude` that was made for a file which is now held.
        for directory in self.holds.finish() {
            if let Ok(at) = self.locator.named(directory) {
                let _ = self.remove_on_record(&Author::known(None), &at, true);
            }
        }
        let _ = self.journal.complete();
    }
}
