//! Protected files whose new content may prove harmless, as a git config with a new branch in it
//! does. The host then gets a fresh file with the very bytes that were judged.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{FileType, Mode, OFlags, RenameFlags, fchmod, fstat};
use rustix::io::{Errno, Result};
use sandkeep_journal::HeldFiles;
use sandkeep_types::RelPath;

use super::author::Author;
use super::copy::{self, read_small};
use super::entry::{Found, kind_of};
use super::held_calls::Protected;
use super::locate::Named;
use super::workspace::Workspace;
use super::{Attempt, errno_of, rights};
use crate::lease::has_writer;

/// To replace a file of the host's, its mount must go first. For that moment the run sees the old
/// content, so this is done while a caller waits, or once the writer has had time to read it back.
const QUIET: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    WhenQuiet,
    Now,
    /// Every process is dead.
    AtTheEnd,
}

impl Workspace {
    fn is_harmless(&self, path: &RelPath, old: Option<&[u8]>, new: Option<&[u8]>) -> bool {
        let is_nondirectory = |path: &RelPath| {
            self.locator.stat(path).is_some_and(|stat| kind_of(&stat) != FileType::Directory)
        };
        self.rules.is_harmless(path, old, new, &is_nondirectory)
    }

    /// For a file that is about to become one that is judged.
    pub fn let_stay(&mut self, path: &RelPath) -> bool {
        let found = self.locator.named(path.clone()).and_then(|at| at.entry.find()).ok().flatten();
        // Whoever has it open could write more with no call.
        let found = found.filter(|found| {
            let reader = rights::as_owner(|| found.reopen(OFlags::RDONLY | OFlags::NONBLOCK));
            found.kind() == FileType::RegularFile
                && !self.journal.writers.is_open(found.inode())
                && reader.is_ok_and(|reader| has_writer(reader.as_fd()) != Some(true))
        });
        let content = read_small(found.as_ref()).ok().flatten();
        let harmless = content.filter(|new| self.is_harmless(path, None, Some(new)));
        harmless.inspect(|new| self.rules.let_through(path, None, Some(new))).is_some()
    }

    /// Whether the host's own file may be deleted.
    pub fn may_simply_go(&self, Protected { top, is_judged }: &Protected, found: &Found) -> bool {
        *is_judged
            && !self.holds.has(top)
            && read_small(Some(found)).is_ok_and(|old| self.is_harmless(top, old.as_deref(), None))
    }

    /// Replaces the host's file with the content of `file`, if that is harmless.
    pub fn let_straight_through(
        &mut self,
        author: &Author,
        file: &Found,
        to: &Named,
        flags: RenameFlags,
    ) -> Attempt<bool> {
        let (Ok(old), Ok(Some(new))) =
            (read_small(to.entry.find()?.as_ref()), read_small(Some(file)))
        else {
            return Ok(false);
        };
        if self.holds.has(&to.path) || !self.is_harmless(&to.path, old.as_deref(), Some(&new)) {
            return Ok(false);
        }
        self.rules.let_through(&to.path, old.as_deref(), Some(&new));
        self.write_on_record(author, to, &new, file.mode(), flags).map(|()| true)
    }

    fn write_on_record(
        &mut self,
        author: &Author,
        to: &Named,
        content: &[u8],
        mode: Mode,
        flags: RenameFlags,
    ) -> Attempt<()> {
        let fill = |new: &_| copy::write_new(new, content, mode);
        self.journal.record(author, &[to], |_| Ok(copy::replace(&to.entry, flags, fill)?))
    }

    /// Judges each held file that the run has finished writing.
    pub fn let_through_finished(&mut self, urgency: Urgency) {
        let is_finished = |own: Result<Option<Found>>| match own {
            Ok(Some(own))
                if own.kind() == FileType::RegularFile && urgency != Urgency::AtTheEnd =>
            {
                let reader = rights::as_owner(|| own.reopen(OFlags::RDONLY | OFlags::NONBLOCK));
                reader.is_ok_and(|reader| has_writer(reader.as_fd()) == Some(false))
            }
            _ => true,
        };
        let mut due = Vec::new();
        for (top, hold) in &mut self.holds.all {
            let Some((written, call)) = hold.unjudged else { continue };
            let can_wait = urgency == Urgency::WhenQuiet && hold.mount_point.is_none();
            if !(can_wait && written.elapsed() < QUIET) && is_finished(hold.find(HeldFiles::OWN)) {
                hold.unjudged = None;
                due.push((top.clone(), call));
            }
        }
        for (top, call) in due {
            // If it fails, the file stays held.
            let _ = rights::as_owner(|| self.let_through(&Author::known(call), &top));
            let _ = self.holds.show(&top);
        }
    }

    fn let_through(&mut self, author: &Author, top: &RelPath) -> Attempt<()> {
        let hold = self.holds.all.get(top).ok_or(Errno::NOENT)?;
        let (file, base) = (hold.find(HeldFiles::OWN)?, hold.find(HeldFiles::BASE)?);
        let mode = file.as_ref().map_or(Mode::empty(), Found::mode);
        let (own, base) = (read_small(file.as_ref())?, read_small(base.as_ref())?);
        let is_harmless = |new: &[u8]| self.is_harmless(top, base.as_deref(), Some(new));
        let passing = match &own {
            _ if self.is_harmless(top, base.as_deref(), own.as_deref()) => own.clone(),
            Some(own) => {
                let part = sandkeep_protect::harmless_part(top, base.as_deref(), own, &is_harmless);
                Some(part.filter(|part| Some(part) != base.as_ref()).ok_or(Errno::PERM)?)
            }
            None => return Ok(()),
        };
        if passing != base {
            self.rules.let_through(top, base.as_deref(), passing.as_deref());
            self.give_to_host(author, top, [base.as_deref(), passing.as_deref()], mode)?;
        }
        match (self.holds.all.get(top), &passing) {
            (Some(hold), Some(part)) if passing != own => {
                hold.write(HeldFiles::BASE, part, mode)?
            }
            _ => self.holds.end(top),
        }
        Ok(())
    }

    fn give_to_host(
        &mut self,
        author: &Author,
        top: &RelPath,
        [base, new]: [Option<&[u8]>; 2],
        mode: Mode,
    ) -> Attempt<()> {
        let hold = self.holds.all.get_mut(top).ok_or(Errno::NOENT)?;
        let is_untouched =
            |made: &&Found| fstat(&made.fd).is_ok_and(|it| (it.st_size, it.st_nlink) == (0, 1));
        if let (Some(made), Some(new)) = (hold.mount_point.as_ref().filter(is_untouched), new) {
            // Filled beneath the mount, so that the run never sees it empty.
            let mut file = std::fs::File::from(made.reopen(OFlags::WRONLY)?);
            std::io::Write::write_all(&mut file, new).map_err(|error| errno_of(&error))?;
            fchmod(&file, mode)?;
            hold.forget_mount_point();
            self.journal.record_new(author, top, &Found::of(file.into())?);
            return Ok(());
        }
        self.holds.uncover(top);
        let at = self.locator.named(top.clone())?;
        let present = read_small(at.entry.find()?.as_ref())?;
        let merged = match (base, present.as_deref(), new) {
            (base, present, new) if base == present => new.map(<[u8]>::to_vec),
            // The user has changed it meanwhile.
            (Some(base), Some(present), Some(new)) => {
                let merged = sandkeep_patch::merge(base, present, new);
                let is_harmless = |new: &Vec<u8>| self.is_harmless(top, Some(present), Some(new));
                Some(merged.filter(is_harmless).ok_or(Errno::PERM)?)
            }
            _ => return Err(Errno::PERM.into()),
        };
        match merged {
            Some(merged) => self.write_on_record(author, &at, &merged, mode, RenameFlags::empty()),
            None => self.remove_on_record(author, &at, false),
        }
    }
}
