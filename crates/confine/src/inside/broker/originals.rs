//! Guards the last copy of a file: before a write, its content is in the store or is copied.

use std::collections::{BTreeSet, HashSet};

use rustix::io::Errno;
use sandkeep_journal::Content;
use sandkeep_types::RelPath;

use super::author::Author;
use super::contents::{Contents, Stamp};
use super::copy::MAX_DEPTH;
use super::entry::{Found, Inode};
use super::locate::moved;
use super::stored::StoredCopies;
use super::{Attempt, Stop};
use crate::recording::FileTime;

/// A larger file is copied or checked before the workspace is locked.
const MAX_QUICK: u64 = 1 << 20;

pub struct Originals {
    pub contents: &'static Contents,
    stored: &'static StoredCopies,
    /// A file that last changed before this was there at the last checkpoint.
    since: FileTime,
    /// Build caches and excluded paths, whose files may simply go.
    pub left_out: BTreeSet<RelPath>,
    /// What the run has made and a snapshot may lack: large files, and all that is too deep.
    own: HashSet<Inode>,
}

/// A directory at the greatest depth still has its files.
fn is_too_deep(path: &RelPath, is_directory: bool) -> bool {
    path.names().count() > MAX_DEPTH + usize::from(!is_directory)
}

impl Originals {
    pub fn new(
        contents: &'static Contents,
        stored: &'static StoredCopies,
        since: FileTime,
        left_out: Vec<RelPath>,
    ) -> Self {
        Self {
            contents,
            stored,
            since,
            left_out: left_out.into_iter().collect(),
            own: HashSet::new(),
        }
    }

    pub fn is_left_out(&self, path: &RelPath) -> bool {
        !self.left_out.is_empty() && path.ancestors().any(|above| self.left_out.contains(&above))
    }

    /// For what the run has made at `path`.
    pub fn note_new(&mut self, path: &RelPath, stamp: Stamp) {
        if stamp.size > MAX_QUICK || is_too_deep(path, true) {
            self.own.insert(stamp.inode);
        }
    }

    /// Refuses a change to what lies deeper than any snapshot goes, which nothing could bring back.
    pub fn require_within_reach(&self, path: &RelPath, found: &Found) -> Attempt<()> {
        match is_too_deep(path, found.is_directory())
            && !self.own.contains(&found.inode())
            && !self.is_left_out(path)
        {
            true => Err(Errno::PERM.into()),
            false => Ok(()),
        }
    }

    /// Makes sure that the content of `file` can be had after a write, and says where.
    pub fn keep(
        &self,
        author: &Author,
        path: &RelPath,
        file: Found,
        is_open: bool,
    ) -> Attempt<Content> {
        let stamp = Stamp::of(&file.stat);
        let is_old = self.since.is_after_change_of(&file.stat) && !is_open;
        if self.is_left_out(path) || is_too_deep(path, false) {
            return Ok(if is_old { Content::Checkpointed } else { Content::NotKept });
        }
        if let Some(offset) = author.copy_of(stamp).filter(|offset| self.contents.has(*offset)) {
            return Ok(Content::Copied { offset });
        }
        let takes_long = stamp.size > MAX_QUICK && author.can_copy_ahead();
        if is_old {
            let is_stored = loop {
                match self.stored.has(path, stamp) {
                    Ok(is_stored) => break is_stored,
                    Err(question) if takes_long => return Err(Stop::AskFirst(Box::new(question))),
                    Err(question) => self.stored.ask(&question),
                }
            };
            if is_stored {
                return Ok(Content::Checkpointed);
            }
            // It was too large for the store, and to delete it may be the way to make room.
            if self.own.contains(&stamp.inode) {
                return Ok(Content::NotKept);
            }
        }
        if takes_long {
            return Err(Stop::CopyFirst(Box::new(file)));
        }
        match self.contents.keep(&file) {
            Err(Errno::AGAIN) => Err(Stop::Leased),
            kept => Ok(Content::Copied { offset: kept? }),
        }
    }

    pub fn follow_move(&mut self, from: &RelPath, to: &RelPath) {
        self.stored.follow_move(from, to);
        // What arrives in a build cache may be the user's, so that cache is one no longer.
        let is_kept =
            |dir: &RelPath| !to.starts_with(dir) || self.left_out.contains(&moved(dir, to, from));
        let left_out = self.left_out.iter().filter(|dir| from.starts_with(dir) || is_kept(dir));
        self.left_out = left_out.map(|dir| moved(dir, from, to)).collect();
    }

    /// A checkpoint has all the files that last changed before `since`.
    pub fn pass_checkpoint(&mut self, since: FileTime) {
        self.since = since;
        self.contents.free_all();
        self.stored.pass_checkpoint();
    }
}
