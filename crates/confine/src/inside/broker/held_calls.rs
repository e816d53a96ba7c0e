//! Which calls concern a protected path, and how they are made on the run's own copy instead.

use rustix::fs::RenameFlags;
use rustix::io::{Errno, Result};
use sandkeep_protect::{PathVerdict, Shape};
use sandkeep_types::RelPath;

use super::author::Author;
use super::entry::{Entry, Found};
use super::judged::Urgency;
use super::locate::Named;
use super::workspace::{Workspace, shape_of};
use super::{Attempt, copy, rights};
use crate::inside::mount::is_read_only;

pub struct Protected {
    /// What the run gets a copy of: the path, or a directory above it.
    pub top: RelPath,
    /// It is a file whose new content may prove harmless.
    pub is_judged: bool,
}

impl Workspace {
    pub fn exists(&self, path: &RelPath) -> bool {
        self.locator.stat(path).is_some()
    }

    pub fn may_protect_beneath(&self, directory: &RelPath) -> bool {
        self.rules.may_protect_beneath(directory, &|path| self.exists(path))
    }

    pub fn protection(&self, path: &RelPath, shape: Shape) -> Option<Protected> {
        let verdict = self.rules.verdict(path, shape, &|path| self.exists(path));
        match (self.holds.covering(path), verdict) {
            (None, PathVerdict::Ordinary) => None,
            (None, PathVerdict::Judged) => Some(Protected { top: path.clone(), is_judged: true }),
            (Some(top), PathVerdict::Judged) => Some(Protected { is_judged: top == *path, top }),
            (Some(top), _) | (None, PathVerdict::Held { top }) => {
                Some(Protected { top, is_judged: false })
            }
        }
    }

    /// Has `act` do to the run's copy what was meant for `at`.
    pub fn on_own_copy<T>(
        &mut self,
        author: &Author,
        at: &Named,
        protected: &Protected,
        act: impl FnOnce(&Entry) -> Attempt<T>,
    ) -> Attempt<T> {
        self.on_own_copies(author, [(at, protected)], |[own]| act(own))
    }

    pub fn on_own_copies<T, const N: usize>(
        &mut self,
        author: &Author,
        all: [(&Named, &Protected); N],
        act: impl FnOnce([&Entry; N]) -> Attempt<T>,
    ) -> Attempt<T> {
        let own = all.map(|(at, protected)| self.own_entry(at, protected));
        let result = match own.iter().find_map(|entry| entry.as_ref().err()) {
            Some(error) => Err((*error).into()),
            None => {
                let entries: Vec<_> = own.iter().flatten().collect();
                entries.try_into().map_err(|_| Errno::INVAL.into()).and_then(act)
            }
        };
        for (_, Protected { top, is_judged }) in all {
            let shown = self.holds.show(top);
            if *is_judged {
                self.holds.await_judgement(top, author.tool_call(top));
            }
            if result.is_ok() {
                shown?;
            }
        }
        self.let_through_finished(Urgency::Now);
        result
    }

    fn own_entry(&mut self, at: &Named, Protected { top, .. }: &Protected) -> Result<Entry> {
        // A deny is a read-only mount, and holds for the run's own copy too.
        let found = at.entry.find()?;
        let mounts = [&at.entry.dir].into_iter().chain(found.iter().map(|found| &found.fd));
        if mounts.into_iter().any(|fd| is_read_only(fd).unwrap_or(true)) {
            return Err(Errno::ROFS);
        }
        if found.is_none() {
            at.entry.require_writable_directory()?;
        }
        self.hold(top)?;
        Ok(Entry { slash: at.entry.slash, ..self.holds.own_entry(top, &at.path)? })
    }

    fn hold(&mut self, top: &RelPath) -> Result<()> {
        if !self.holds.has(top) {
            let at = self.locator.named(top.clone())?;
            self.holds.begin(top, at.entry.find()?.as_ref(), true)?;
            self.journal.writers.watch_names_in(&at.entry.dir);
        }
        Ok(())
    }

    /// A process sees no mount that is later made over the directory that it is in. So the run gets
    /// its copy of a protected directory as soon as it enters one.
    pub fn enter(&mut self, directory: &RelPath) -> Attempt<()> {
        let inner = self.protection(&directory.join("entry"), Shape::File);
        if let Some(Protected { top, .. }) = inner.filter(|it| directory.starts_with(&it.top)) {
            let found = self.locator.named(top.clone())?.entry.find()?.ok_or(Errno::NOENT)?;
            if !is_read_only(&found.fd).unwrap_or(true) {
                self.hold(&top)?;
                self.holds.show(&top)?;
            }
        }
        Ok(())
    }

    /// Puts a copy of `file`, which is no directory, at a protected name.
    pub fn copy_in(
        &mut self,
        author: &Author,
        file: &Found,
        to: &Named,
        protected: &Protected,
        flags: RenameFlags,
    ) -> Attempt<()> {
        if protected.is_judged && self.let_straight_through(author, file, to, flags)? {
            return Ok(());
        }
        let place = |own: &Entry| Ok(copy::replace(own, flags, |new| copy::copy(file, new))?);
        self.on_own_copy(author, to, protected, place)
    }

    /// Answers the removal of a directory in which the run has deleted all that is left, while the
    /// user's versions stay. A git directory then goes whole, since nothing obeys its remains.
    pub fn remove_emptied(&mut self, author: &Author, at: &Named) -> Attempt<()> {
        let deleted = self.holds.beneath(&at.path);
        let entries = self.entries_beneath(&at.path, &|path| {
            !self.holds.has(path) && !self.holds.beneath(path).is_empty()
        });
        let is_gone = |(path, _): &(RelPath, Shape)| match self.holds.has(path) {
            true => self.holds.is_deleted(path),
            false => !self.holds.beneath(path).is_empty(),
        };
        if deleted.is_empty() || !entries?.iter().all(is_gone) {
            return Err(Errno::NOTEMPTY.into());
        }
        if self.rules.is_git_directory(&at.path) {
            author.get_under_way();
            deleted.iter().for_each(|top| self.holds.end(top));
            rights::as_owner(|| self.remove_all(author, &at.path))?;
        }
        Ok(())
    }

    fn remove_all(&mut self, author: &Author, top: &RelPath) -> Attempt<()> {
        let at = self.locator.named(top.clone())?;
        let shape = shape_of(&at.entry.find()?.ok_or(Errno::NOENT)?);
        let beneath = self.entries_beneath(top, &|_| true)?;
        for (path, shape) in beneath.into_iter().rev().chain([(at.path, shape)]) {
            let at = self.locator.named(path)?;
            self.remove_on_record(author, &at, matches!(shape, Shape::Directory))?;
        }
        Ok(())
    }

    /// A `HEAD` can make a directory one that git obeys. What would then be run is held first.
    pub fn before_making(&mut self, author: &Author, new: &RelPath) -> Attempt<()> {
        let Some(parent) = new.parent().filter(|_| self.rules.may_complete_repository(new)) else {
            return Ok(());
        };
        let then = &|path: &RelPath| path == new || self.exists(path);
        let mut tops = Vec::new();
        for (path, shape) in
            self.entries_beneath(&parent, &|dir| self.rules.may_protect_beneath(dir, then))?
        {
            match self.rules.verdict(&path, shape, then) {
                _ if self.protection(&path, shape).is_some() => {}
                PathVerdict::Held { top } => tops.push((top, false)),
                PathVerdict::Judged => tops.push((path, true)),
                PathVerdict::Ordinary => {}
            }
        }
        for (top, is_judged) in tops {
            if !(self.holds.has(&top) || is_judged && self.let_stay(&top)) {
                author.get_under_way();
                let found = self.locator.named(top.clone())?.entry.find()?;
                self.holds.begin(&top, found.as_ref(), false)?;
                rights::as_owner(|| self.remove_all(author, &top))?;
                self.holds.show(&top)?;
            }
        }
        Ok(())
    }

    /// All in the directories at and beneath `top` that `enters` allows, parents first.
    pub fn entries_beneath(
        &self,
        top: &RelPath,
        enters: &dyn Fn(&RelPath) -> bool,
    ) -> Result<Vec<(RelPath, Shape)>> {
        if !enters(top) {
            return Ok(Vec::new());
        }
        rights::as_owner(|| {
            let (mut entries, mut directories) = (Vec::new(), vec![top.clone()]);
            while let Some(path) = directories.pop() {
                let found = self.locator.named(path.clone())?.entry.find()?;
                let Some(directory) = found.filter(Found::is_directory) else { continue };
                for name in directory.names()? {
                    let Some(found) = Entry::new(&directory.fd, &name)?.find()? else { continue };
                    let path = path.join(name);
                    directories
                        .extend((found.is_directory() && enters(&path)).then(|| path.clone()));
                    entries.push((path, shape_of(&found)));
                }
            }
            Ok(entries)
        })
    }
}
