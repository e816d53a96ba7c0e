//! From a write broker's records to the pieces that each writer can have undone.
//!
//! A scan holds everybody's writes, and the records say which were the run's. So the fold starts at
//! the scanned tree and takes the run's writes back, newest first. What is left is the workspace as
//! it would be had only the others worked in it.

mod git;
#[cfg(test)]
mod model;
mod order;
mod refs;
mod resolve;
mod reverse;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::mem::discriminant;
use std::ops::ControlFlow;

use sandkeep_journal::{CallNumber, Content, FileState, JournalRecord, PathState};
use sandkeep_tree::{Dir, Draft, Metadata, Mtime, Node, PathSet, Skip, changes, diff, lookup};
use sandkeep_types::{Digest, RelPath, Result};

use self::git::GitFile;
use self::order::Segment;
use self::reverse::Reverser;
use crate::database::{database_files, is_text};
use crate::{Mark, Piece, is_index_refresh};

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
    pub records: Vec<JournalRecord>,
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
    Directory(Metadata),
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

/// A stint of the journal, with its contents found.
struct Stint {
    path: RelPath,
    before: Version,
    /// Absent while it goes on.
    after: Option<Version>,
    /// It has left the attributes as it found them. Its `after` says nothing of those.
    keeps_attributes: bool,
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
    Stint(Stint),
    Move(Move),
    /// A write to or beneath a path that the earlier checkpoint left out.
    Uncovered(RelPath, Mark),
}

struct Write {
    call: Option<CallNumber>,
    operation: Operation,
}

/// The copies that `records` need, in the order of the file.
pub fn extents(records: &[JournalRecord]) -> BTreeSet<Extent> {
    let of = |state: &PathState| match *state {
        PathState::File(FileState { content: Content::Copied { offset }, size, .. }) => {
            Some(Extent { offset, size })
        }
        _ => None,
    };
    // The broker frees the copy of an end that no longer holds.
    let (mut befores, mut afters) = (BTreeSet::new(), HashMap::new());
    for record in records {
        match record {
            JournalRecord::Began { before, .. } => befores.extend(of(before)),
            JournalRecord::Ended { stint, after, .. } => drop(afters.insert(stint, of(after))),
            JournalRecord::Resumed { stint } => drop(afters.remove(stint)),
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
    let reverse = |kept: &BTreeSet<RelPath>, databases: &BTreeSet<RelPath>| -> Result<_> {
        let mut reverser = Reverser::new(objects, [base, present], last_heard, [kept, databases]);
        let pieces = segments.iter().rev().map(|segment| reverser.piece(segment));
        Ok((pieces.collect::<Result<Vec<_>>>()?, reverser.moved_by_others))
    };
    let (mut pieces, moved_by_others) = reverse(&BTreeSet::new(), &BTreeSet::new())?;
    if let Some(oldest) =
        pieces.last().filter(|oldest| oldest.trees[0] != base || !moved_by_others.is_empty())
    {
        let operations = segments.iter().flat_map(|Segment { operations, .. }| operations);
        let stints: Vec<_> = operations
            .filter_map(|one| if let Operation::Stint(stint) = one { Some(stint) } else { None })
            .collect();
        let trees = [base, oldest.trees[0], present];
        let (kept, databases) = (
            git::kept(objects, trees, &stints, moved_by_others)?,
            shared_databases(objects, trees, &stints)?,
        );
        if !kept.is_empty() || !databases.is_empty() {
            (pieces, _) = reverse(&kept, &databases)?;
        }
    }

    let mut telling = Vec::new();
    for piece in pieces.into_iter().rev() {
        if piece.marks.is_some() || differ(objects, &piece.trees)? {
            telling.push(piece);
        }
    }
    Ok(telling)
}

/// The run's files of each database of which somebody else wrote another file afterwards. `others`
/// is the later checkpoint without the run's writes.
fn shared_databases(
    objects: &Draft,
    [base, others, present]: [Dir; 3],
    stints: &[&Stint],
) -> Result<BTreeSet<RelPath>> {
    let time =
        |stint: &Stint| stint.after.as_ref().and_then(Version::stamp).map(|stamp| stamp.mtime);
    let written: HashMap<_, _> = stints
        .iter()
        .filter(|stint| !stint.is_void())
        .map(|stint| (&stint.path, time(stint)))
        .collect();
    let mut shared = BTreeSet::new();
    for change in changes(objects, [&base, &others], &PathSet::ALL)?
        .iter()
        .filter(|change| !change.path.is_root())
    {
        let [files @ .., index] = database_files(&change.path);
        let when = change.new.as_ref().and_then(Node::as_file).map(|file| file.mtime);
        let is_earlier =
            |path: &RelPath| written.get(path).is_some_and(|time| when.is_none() || *time <= when);
        let own =
            |path: &&RelPath| change.path != index && **path != change.path && is_earlier(path);
        let own: Vec<_> = files.iter().filter(own).cloned().collect();
        if own.is_empty() {
            continue;
        }
        let [old, new] = [base, present].map(|tree| lookup(objects, &tree, &files[0]));
        if !is_text(objects, &[old?.as_ref(), new?.as_ref()])? {
            shared.extend(own);
        }
    }
    Ok(shared)
}

/// The mark for a write to what a snapshot has left out for this reason.
fn mark_for(node: &Node) -> Mark {
    match node {
        Node::Skipped(Skip::Cache | Skip::Configured) => Mark::LeftOut,
        _ => Mark::NotCovered,
    }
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

    fn attributes(&self) -> Option<Digest> {
        match self {
            Self::Directory(metadata) => metadata.attributes,
            _ => self.leaf()?.attributes(),
        }
    }

    fn with_attributes(&self, attributes: Option<Digest>) -> Self {
        match self {
            Self::Directory(metadata) => Self::Directory(Metadata { attributes, ..*metadata }),
            Self::Leaf(node) => Self::Leaf(node.with_attributes(attributes)),
            other => other.clone(),
        }
    }

    /// Known to be equal in type, mode and content.
    fn is_alike(&self, other: &Self) -> bool {
        match [self, other].map(|version| version.with_attributes(None)) {
            [Self::Leaf(a), Self::Leaf(b)] => Node::alike(Some(&a), Some(&b)),
            [Self::Unstored(_), _] => false,
            [a, b] => a == b,
        }
    }
}

impl Stint {
    /// What to put in place of `now`, which is what it left. Attributes that it did not change stay.
    fn undone(&self, now: &Version) -> Version {
        match self.keeps_attributes && discriminant(now) == discriminant(&self.before) {
            true => self.before.with_attributes(now.attributes()),
            false => self.before.clone(),
        }
    }

    /// It left the path as it found it, as with a temporary file.
    fn is_void(&self) -> bool {
        !self.shared
            && self.keeps_attributes
            && self.after.as_ref().is_some_and(|after| after.is_alike(&self.before))
    }
}
