//! The forward pass: records become stints and moves, and each old content is found.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use sandkeep_journal::{Content, FileState, JournalRecord, PathState, StintId};
use sandkeep_tree::{
    Class, Dir, Draft, Editor, File, FoundEntry, MAX_DEPTH, Metadata, Mtime, Node, ObjectSource,
    PathSet, Sink, Skip, diff,
};
use sandkeep_types::{Attributes, Digest, RelPath, Result};

use super::{Extent, Interval, Move, Operation, Stamp, Stint, Version, Write, mark_for};

/// Files by their name, size and time.
type ByStamp = HashMap<(Box<[u8]>, u64, Mtime), Vec<(RelPath, File)>>;

struct Resolver<'a> {
    objects: &'a Draft<'a>,
    trees: [Dir; 2],
    copies: &'a HashMap<Extent, Digest>,
    /// The earlier checkpoint, with the directories that the run has moved so far in their new places.
    base: Editor<'a>,
    /// The files of the earlier checkpoint that the later one lacks, once they are needed.
    departed: Option<ByStamp>,
    present: Editor<'a>,
}

/// In the order in which they began.
pub fn writes(objects: &Draft, interval: Interval) -> Result<Vec<Write>> {
    let Interval { trees, records, copies, .. } = interval;
    let base = Editor::new(objects, trees[0]);
    let mut resolver = Resolver {
        objects,
        trees,
        copies,
        base,
        departed: None,
        present: Editor::new(objects, trees[1]),
    };
    let (mut writes, mut places, mut uncovered) = (Vec::new(), HashMap::new(), HashSet::new());
    for record in records {
        match record {
            JournalRecord::Began { stint, call, path, before, attributes } => {
                if let Some((top, node)) = resolver.left_out(&path, &before)?
                    && uncovered.insert((call, top.clone()))
                {
                    writes.push(Write {
                        call,
                        operation: Operation::Uncovered(top, mark_for(&node)),
                    });
                }
                let is_from_checkpoint = before == PathState::Checkpointed;
                if let Some(mut before) = resolver.before(&path, before)? {
                    if !is_from_checkpoint {
                        before = before.with_attributes(resolver.attributes(&path, &attributes)?);
                    }
                    places.insert(stint, writes.len());
                    let stint = Stint {
                        path,
                        before,
                        after: Default::default(),
                        keeps_attributes: Default::default(),
                        shared: Default::default(),
                        followed: Default::default(),
                        git: Default::default(),
                    };
                    writes.push(Write { call, operation: Operation::Stint(stint) });
                }
            }
            JournalRecord::Moved { call, from, to, exchanged } => {
                let moved = resolver.moved(from, to, exchanged)?;
                writes.push(Write { call, operation: Operation::Move(moved) });
            }
            JournalRecord::Ended { stint, after, has_same_attributes } => {
                update(&mut writes, &places, stint, |stint| {
                    (stint.after, stint.keeps_attributes) =
                        (resolver.version(after), has_same_attributes);
                })
            }
            JournalRecord::Resumed { stint } => update(&mut writes, &places, stint, |stint| {
                (stint.after, stint.keeps_attributes) = (None, false)
            }),
            JournalRecord::Shared { stint } => {
                update(&mut writes, &places, stint, |stint| stint.shared = true)
            }
            JournalRecord::Followed { stint } => {
                update(&mut writes, &places, stint, |stint| stint.followed = true);
            }
        }
    }
    Ok(writes)
}

/// A stint that is not known was taken by an earlier checkpoint, or is left out of snapshots.
fn update(
    writes: &mut [Write],
    places: &HashMap<StintId, usize>,
    stint: StintId,
    change: impl FnOnce(&mut Stint),
) {
    let write = places.get(&stint).and_then(|place| writes.get_mut(*place));
    if let Some(Write { operation: Operation::Stint(stint), .. }) = write {
        change(stint);
    }
}

pub fn is_too_deep(path: &RelPath) -> bool {
    // A directory at the greatest depth still has its files.
    path.names().count() > MAX_DEPTH + 1
}

impl From<FoundEntry> for Version {
    fn from(found: FoundEntry) -> Self {
        match found {
            FoundEntry::Nothing
            | FoundEntry::Beneath(..)
            | FoundEntry::Leaf(Node::Skipped(Skip::Special)) => Self::Absent,
            FoundEntry::Directory(metadata) => Self::Directory(metadata),
            FoundEntry::Leaf(node) => Self::Leaf(node),
        }
    }
}

impl Resolver<'_> {
    /// What the earlier checkpoint has left out at or above `path`, unless the broker has a copy.
    fn left_out(&mut self, path: &RelPath, before: &PathState) -> Result<Option<(RelPath, Node)>> {
        Ok(match self.base.find(path)? {
            FoundEntry::Beneath(top, node) => Some((top, node)),
            FoundEntry::Leaf(node) if !self.stands_in_for(&node, before) => {
                Some((path.clone(), node))
            }
            _ => None,
        }
        .filter(|(_, node)| node.is_uncaptured()))
    }

    /// Whether `state` is a copy of a file that the earlier checkpoint could not store.
    fn stands_in_for(&self, node: &Node, state: &PathState) -> bool {
        matches!(node, Node::Skipped(Skip::NoRoom | Skip::Unreadable))
            && matches!(self.version(state.clone()), Some(Version::Leaf(_)))
    }

    /// What the broker has `seen` of a path's attributes, completed from the checkpoints.
    fn attributes(&mut self, path: &RelPath, seen: &Attributes) -> Result<Option<Digest>> {
        if seen.is_empty() {
            return Ok(None);
        }
        let [old, new] = [self.base.find(path)?, self.present.find(path)?]
            .map(|it| Version::from(it).attributes());
        let known = old.or(new).map(|digest| self.objects.get(&digest)).transpose()?;
        let whole = seen.with_ids_of(&Attributes::from_bytes(known.unwrap_or_default()));
        (!whole.is_empty()).then(|| self.objects.put(Class::Listing, whole.as_bytes())).transpose()
    }

    /// `None` for a path that no snapshot could hold.
    fn before(&mut self, path: &RelPath, state: PathState) -> Result<Option<Version>> {
        if is_too_deep(path) {
            return Ok(None);
        }
        if state == PathState::Absent {
            return Ok(Some(Version::Absent));
        }
        let found = match self.base.find(path)? {
            FoundEntry::Beneath(_, node) if node.is_uncaptured() => return Ok(None),
            FoundEntry::Leaf(node)
                if node.is_uncaptured() && !self.stands_in_for(&node, &state) =>
            {
                return Ok(Some(Version::Leaf(node)));
            }
            found => Version::from(found),
        };
        let is_checkpointed =
            matches!(state, PathState::File(FileState { content: Content::Checkpointed, .. }));
        let in_base = found.leaf().and_then(Node::as_file).copied();
        let file = match self.version(state) {
            None => return Ok(Some(found)),
            Some(Version::Unstored(stamp)) if is_checkpointed => {
                let is_it = |file: &File| (file.size, file.mtime) == (stamp.size, stamp.mtime);
                let file = match in_base.filter(is_it) {
                    None => self.moved_by_somebody_else(path, stamp)?,
                    found => found,
                };
                let Some(file) = file else { return Ok(Some(Version::Unstored(stamp))) };
                File { mode: stamp.mode, ..file }
            }
            // To lose or gain a name is enough to have a file copied. It keeps its other names.
            Some(Version::Leaf(Node::File(copy))) => {
                let same =
                    in_base.filter(|file| File { link: None, attributes: None, ..*file } == copy);
                same.unwrap_or(copy)
            }
            other => return Ok(other),
        };
        Ok(Some(Version::Leaf(Node::File(file))))
    }

    /// Without a look at the earlier checkpoint. `None` if the state is only to be had there.
    fn version(&self, state: PathState) -> Option<Version> {
        Some(match state {
            PathState::Checkpointed => return None,
            PathState::Absent => Version::Absent,
            PathState::Directory { mode } => {
                Version::Directory(Metadata { mode, attributes: None })
            }
            PathState::Symlink(target) => Version::Leaf(Node::Symlink(target.into_boxed_slice())),
            PathState::Fifo { mode } => Version::Leaf(Node::Fifo { mode, attributes: None }),
            PathState::File(FileState { mode, size, mtime: (secs, nanos), content }) => {
                let mtime = Mtime { secs, nanos };
                let copy = match content {
                    Content::Copied { offset } => self.copies.get(&Extent { offset, size }),
                    Content::Checkpointed | Content::NotKept => None,
                };
                copy.map_or(Version::Unstored(Stamp { mode, size, mtime }), |&content| {
                    Version::Leaf(Node::File(File {
                        mode,
                        size,
                        mtime,
                        content,
                        link: None,
                        attributes: None,
                    }))
                })
            }
        })
    }

    fn moved(&mut self, from: RelPath, to: RelPath, exchanged: bool) -> Result<Move> {
        let mut checkpointed = None;
        if !is_too_deep(&from) && !is_too_deep(&to) {
            checkpointed = self.base.node(&from)?;
            let other = if exchanged { self.base.node(&to)? } else { None };
            for (path, node) in [(&from, other), (&to, checkpointed.clone())] {
                if !matches!(self.base.find(path)?, FoundEntry::Beneath(_, it) if it.is_uncaptured())
                {
                    self.base.set(path, node)?;
                }
            }
        }
        Ok(Move { from, to, exchanged, checkpointed })
    }

    /// The file that the earlier checkpoint had beneath a directory which somebody else has renamed
    /// to bring it to `path`. Of several, it is the one whose path ends most like it.
    fn moved_by_somebody_else(&mut self, path: &RelPath, stamp: Stamp) -> Result<Option<File>> {
        let departed = match &mut self.departed {
            Some(departed) => departed,
            empty => empty.insert(departed(self.objects, &self.trees)?),
        };
        let Some(found) = departed.get(&(path.name().into(), stamp.size, stamp.mtime)) else {
            return Ok(None);
        };
        let likeness = |other: &RelPath| {
            let [a, b] = [path, other].map(|path| path.as_bytes().rsplit(|byte| *byte == b'/'));
            a.zip(b).take_while(|(a, b)| a == b).count()
        };
        let most = found.iter().map(|(other, _)| likeness(other)).max();
        let mut best = found.iter().filter(|(other, _)| Some(likeness(other)) == most);
        let first = best.next().map(|(_, file)| *file);
        Ok(first.filter(|first| best.all(|(_, file)| file.content == first.content)))
    }
}

fn departed(objects: &Draft, trees: &[Dir; 2]) -> Result<ByStamp> {
    let mut all = ByStamp::new();
    diff(objects, trees.each_ref(), &PathSet::ALL, None, &mut |change| {
        if let Some(Node::File(file)) = change.old {
            let key = (change.path.name().into(), file.size, file.mtime);
            all.entry(key).or_default().push((change.path, file));
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(all)
}
