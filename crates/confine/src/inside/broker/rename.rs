//! Renames within the workspace.

use std::mem::discriminant;

use rustix::fs::RenameFlags;
use rustix::io::Errno;
use sandkeep_types::RelPath;

use super::Attempt;
use super::author::Author;
use super::call::{Change, New};
use super::copy::MAX_DEPTH;
use super::entry::{Entry, Found};
use super::locate::{Named, moved};
use super::workspace::{Workspace, shape_of};

impl Workspace {
    pub fn rename(
        &mut self,
        author: &Author,
        from: &Named,
        to: &Named,
        flags: RenameFlags,
    ) -> Attempt<()> {
        let Some(source) = from.entry.find()?.filter(|_| !self.holds.is_deleted(&from.path)) else {
            return Err(Errno::NOENT.into());
        };
        let replaced = to.entry.find()?.filter(|_| !self.holds.is_deleted(&to.path));
        let exchanged = flags.contains(RenameFlags::EXCHANGE);
        let is_protected = |moving: &Found, old: &RelPath, new: &RelPath| {
            [old, new].iter().any(|path| self.protection(path, shape_of(moving)).is_some())
                || moving.is_directory() && self.changes_protection(old, new)
        };
        let coming_back = replaced.as_ref().filter(|_| exchanged);
        if is_protected(&source, &from.path, &to.path)
            || coming_back.is_some_and(|other| is_protected(other, &to.path, &from.path))
        {
            return match refusal([from, to], &source, replaced.as_ref(), flags) {
                Some(error) => Err(error.into()),
                None if from.path == to.path => Ok(()),
                None => self.move_protected(author, [from, to], &source, flags),
            };
        }
        self.before_making(author, &to.path)?;
        let rename = || from.entry.rename(&to.entry, flags);
        if from.path == to.path {
            return Ok(rename()?);
        }
        if source.is_directory() || coming_back.is_some_and(Found::is_directory) {
            self.journal.originals.require_within_reach(&from.path, &source)?;
            let paths = [&from.path, &to.path];
            self.journal.record_move(author, paths, replaced.as_ref(), exchanged, rename)?;
            self.holds.follow_move(paths, exchanged);
            self.move_hard_links(&from.path, &to.path);
            coming_back.inspect(|_| self.move_hard_links(&to.path, &from.path));
        } else {
            self.journal.record(author, &[from, to], |_| Ok(rename()?))?;
        }
        for (file, path) in [(Some(&source), &to.path), (coming_back, &from.path)] {
            if let Some(file) = file.filter(|file| !file.is_directory() && file.stat.st_nlink > 1) {
                self.hard_links.note(file.inode(), path);
            }
        }
        Ok(())
    }

    /// Whether anything in a directory would gain or lose its protection by the move.
    fn changes_protection(&self, from: &RelPath, to: &RelPath) -> bool {
        let now = &|path: &RelPath| self.exists(path);
        let then = &|path: &RelPath| !path.starts_with(from) && self.exists(&moved(path, to, from));
        let may_matter = |directory: &RelPath| {
            self.rules.may_protect_beneath(directory, now)
                || self.rules.may_protect_beneath(&moved(directory, from, to), then)
        };
        // What cannot be looked through cannot be vouched for.
        self.entries_beneath(from, &may_matter).map_or(true, |entries| {
            entries.into_iter().any(|(path, shape)| {
                let after = self.rules.verdict(&moved(&path, from, to), shape, then);
                discriminant(&self.rules.verdict(&path, shape, now)) != discriminant(&after)
            })
        })
    }

    fn move_protected(
        &mut self,
        author: &Author,
        [from, to]: [&Named; 2],
        source: &Found,
        flags: RenameFlags,
    ) -> Attempt<()> {
        from.entry.require_writable_directory()?;
        to.entry.require_writable_directory()?;
        let [old, new] = [from, to].map(|at| self.protection(&at.path, shape_of(source)));
        author.get_under_way();
        match (old, new) {
            (Some(old), Some(new)) => {
                self.on_own_copies(author, [(from, &old), (to, &new)], |[a, b]| {
                    Ok(a.rename(b, flags)?)
                })
            }
            _ if source.is_directory() => self.move_entries(author, [from, to], source),
            (_, Some(new)) => {
                self.copy_in(author, source, to, &new, flags)?;
                self.remove(author, from, false)
            }
            (_, None) => {
                self.copy_out(author, source, to, flags)?;
                self.remove(author, from, false)
            }
        }
    }

    /// Moves a directory as `mv` does between filesystems, so that each entry is judged as it goes.
    fn move_entries(
        &mut self,
        author: &Author,
        [from, to]: [&Named; 2],
        source: &Found,
    ) -> Attempt<()> {
        if to.path.names().count() > MAX_DEPTH {
            return Err(Errno::XDEV.into());
        }
        let names = super::rights::as_owner(|| source.names())?;
        if to.entry.stat()?.is_some() && !self.holds.is_deleted(&to.path) {
            self.remove(author, to, true)?;
        }
        if to.entry.stat()?.is_none() || self.holds.is_deleted(&to.path) {
            self.make(author, to, &New::Directory(rustix::fs::Mode::RWXU))?;
        }
        super::rights::as_owner(|| {
            for name in names {
                let inner = |above: &Named| -> Attempt<Named> {
                    let directory = above.entry.find()?.ok_or(Errno::NOENT)?;
                    Ok(Named {
                        entry: Entry::new(directory.fd, &name)?,
                        path: above.path.join(&name),
                    })
                };
                let (old, new) = (inner(from)?, inner(to)?);
                if !self.holds.is_deleted(&old.path) {
                    self.rename(author, &old, &new, RenameFlags::empty())?;
                }
            }
            Attempt::Ok(())
        })?;
        self.change(author, to, &Change::Mode(source.mode()))?;
        self.remove(author, from, true)
    }
}

/// The error that the kernel would give, for a rename that is not left to it.
fn refusal(
    [from, to]: [&Named; 2],
    source: &Found,
    replaced: Option<&Found>,
    flags: RenameFlags,
) -> Option<Errno> {
    let is_directory = source.is_directory();
    Some(match replaced.map(Found::is_directory) {
        // As on a filesystem that lacks them, which every program that uses them allows for.
        _ if flags.intersects(RenameFlags::EXCHANGE | RenameFlags::WHITEOUT) => Errno::INVAL,
        Some(_) if flags.contains(RenameFlags::NOREPLACE) => Errno::EXIST,
        _ if !is_directory && (from.entry.slash || to.entry.slash) => Errno::NOTDIR,
        _ if from.path == to.path => return None,
        _ if to.path.starts_with(&from.path) => Errno::INVAL,
        _ if from.path.starts_with(&to.path) => Errno::NOTEMPTY,
        Some(true) if !is_directory => Errno::ISDIR,
        Some(false) if is_directory => Errno::NOTDIR,
        _ if crate::inside::mount::is_read_only(&source.fd).unwrap_or(true) => Errno::BUSY,
        _ => return None,
    })
}
