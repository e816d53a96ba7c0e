//! From a write broker's records to the pieces that each writer can have undone.
//!
//! A scan holds everybody's writes, and the records say which were the run's. So the fold starts at
//! the scanned tree and takes the run's writes back, newest first. What is left is the workspace as
//! it would be had only the others worked in it.

mod git;
#[cfg(test)]
mod model;
mod order;
mod resolve;
mod reverse;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::ops::ControlFlow;

use sandkeep_journal::{CallNumber, Content, FileState, Record, State};
use sandkeep_tree::{Dir, Draft, Mtime, Node, PathSet, diff};
use sandkeep_types::{Digest, RelPath, Result};

use self::git::GitFile;
use self::order::Segment;
use self::reverse::Reverser;
use crate::{Piece, is_index_refresh};

/// Some bytes of a journal's file of contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Extent {
    pub offset: u64,
    pub size: u64,
}

/// What is known of the time between two checkpoints of a run.
pub struct Interval<'a> {
    /// The trees of the earlier checkpoint and of the later one.
    pub trees: [Dir; 2],
    pub records: Vec<Record>,
    /// What each of [`extents`] was stored as. One that is not here could not be read.
    pub copies: &'a HashMap<Extent, Digest>,
    /// Nobody saw the run end, and this is the last that is known of it. A file that it had open,
    /// and that has changed since, may have been changed by anybody.
    pub last_heard: Option<Mtime>,
}

/// What a path held at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Version {
    Absent,
    Directory {
        mode: u16,
    },
    Leaf(Node),
    /// A file whose content was not stored.
    Unstored(Stamp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    mode: u16,
    size: u64,
    mtime: Mtime,
}

/// A turn of the journal, with its contents found.
struct Turn {
    path: RelPath,
    before: Version,
    /// Absent while it goes on.
    after: Option<Version>,
    shared: bool,
    followed: bool,
    git: Option<GitFile>,
}

struct Move {
    from: RelPath,
    to: RelPath,
    exchanged: bool,
    /// What the earlier checkpoint had of the directory.
    checkpointed: Option<Node>,
}

enum Operation {
    Turn(Turn),
    Move(Move),
}

struct Write {
    call: Option<CallNumber>,
    operation: Operation,
}

/// The copies that `records` need, in the order of the file.
pub fn extents(records: &[Record]) -> BTreeSet<Extent> {
    let of = |state: &State| match *state {
        State::File(FileState { content: Content::Copied { offset }, size, .. }) => {
            Some(Extent { offset, size })
        }
        _ => None,
    };
    // The broker frees the copy of an end that no longer holds.
    let (mut befores, mut afters) = (BTreeSet::new(), HashMap::new());
    for record in records {
        match record {
            Record::Began { before, .. } => befores.extend(of(before)),
            Record::Ended { turn, after } => drop(afters.insert(turn, of(after))),
            Record::Resumed { turn } => drop(afters.remove(turn)),
            _ => {}
        }
    }
    befores.extend(afters.into_values().flatten());
    befores
}

/// The run's writes in `interval`, oldest first. Each piece begins where the one before it ends,
/// but for new file times, and the last ends at the later checkpoint.
pub fn fold(objects: &Draft, interval: Interval) -> Result<Vec<Piece>> {
    let Interval { trees: [base, present], last_heard, .. } = interval;
    let mut writes = resolve::writes(objects, interval)?;
    git::classify(objects, [base, present], &mut writes)?;
    let segments = order::segments(writes);
    let reverse = |kept: &BTreeSet<RelPath>| -> Result<_> {
        let mut reverser = Reverser::new(objects, [base, present], last_heard, kept);
        let pieces = segments.iter().rev().map(|segment| reverser.piece(segment));
        Ok((pieces.collect::<Result<Vec<_>>>()?, reverser.moved_by_others))
    };
    let (mut pieces, mut kept) = reverse(&BTreeSet::new())?;
    if let Some(oldest) = pieces.last() {
        let writes = segments.iter().flat_map(|Segment { operations, .. }| operations);
        kept.extend(git::moved_afterwards(objects, [base, oldest.trees[0], present], writes)?);
    }
    if !kept.is_empty() {
        (pieces, _) = reverse(&kept)?;
    }
    let mut telling = Vec::new();
    for piece in pieces.into_iter().rev() {
        if piece.marks.is_some() || differ(objects, &piece.trees)? {
            telling.push(piece);
        }
    }
    Ok(telling)
}

/// Whether more differs than file times, in the tree or in a repository's index.
fn differ(objects: &Draft, trees: &[Dir; 2]) -> Result<bool> {
    let mut differs = false;
    diff(objects, trees.each_ref(), &PathSet::ALL, None, &mut |change| {
        differs = !is_index_refresh(objects, &change)?;
        Ok(if differs { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(differs)
}

impl Version {
    fn leaf(&self) -> Option<&Node> {
        if let Self::Leaf(node) = self { Some(node) } else { None }
    }

    fn stamp(&self) -> Option<Stamp> {
        match self {
            Self::Leaf(Node::File(file)) => {
                Some(Stamp { mode: file.mode, size: file.size, mtime: file.mtime })
            }
            Self::Unstored(stamp) => Some(*stamp),
            _ => None,
        }
    }

    /// Known to be equal in type, mode and content.
    fn is_alike(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Leaf(a), Self::Leaf(b)) => Node::alike(Some(a), Some(b)),
            (Self::Unstored(_), _) => false,
            _ => self == other,
        }
    }
}

impl Turn {
    /// It left the path as it found it, as with a temporary file.
    fn is_void(&self) -> bool {
        !self.shared && self.after.as_ref().is_some_and(|after| after.is_alike(&self.before))
    }
}
