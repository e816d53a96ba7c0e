//! The backward pass: taking each write back out of the scanned tree.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem::discriminant;
use std::num::NonZeroU64;

use sandkeep_tree::{
    Dir, Draft, Editor, File, FoundEntry, Holds, MAX_DEPTH, Mtime, Node, Skip, lookup, read_dir,
    walk,
};
use sandkeep_types::{Digest, RelPath, Result};

use super::git::{GitFile, Role};
use super::order::Segment;
use super::refs::Packer;
use super::resolve::is_too_deep;
use super::{Move, Operation, Stint, Version, mark_for};
use crate::database::database_files;
use crate::git_directory::point_stash_at_its_log;
use crate::merge::{Syntax, merge_files};
use crate::{Mark, Piece};

pub struct Reverser<'a> {
    objects: &'a Draft<'a>,
    base: Dir,
    tree: Editor<'a>,
    last_heard: Option<Mtime>,
    /// The parts of repositories that are to stay as they are: see [`GitFile::part`].
    kept: &'a BTreeSet<RelPath>,
    /// Files of databases that somebody else has written too.
    databases: &'a BTreeSet<RelPath>,
    /// The parts that somebody else has moved after the run did.
    pub moved_by_others: BTreeSet<RelPath>,
    /// Directories that were made only to hold a path that came back, and what was in their place.
    /// An earlier stint usually accounts for each.
    made: HashMap<RelPath, Option<Node>>,
    /// How many levels of directories each listing has beneath it.
    heights: HashMap<Digest, usize>,
    /// These two are of the piece that is being made. `links` has the hard links that came back.
    marks: BTreeMap<RelPath, Mark>,
    links: HashSet<NonZeroU64>,
    /// The repositories whose stash somebody else has changed too.
    shared_stashes: BTreeSet<RelPath>,
}

impl<'a> Reverser<'a> {
    pub fn new(
        objects: &'a Draft<'a>,
        [base, present]: [Dir; 2],
        last_heard: Option<Mtime>,
        [kept, databases]: [&'a BTreeSet<RelPath>; 2],
    ) -> Self {
        Self {
            objects,
            base,
            tree: Editor::new(objects, present),
            last_heard,
            kept,
            databases,
            moved_by_others: BTreeSet::new(),
            made: HashMap::new(),
            heights: HashMap::new(),
            marks: BTreeMap::new(),
            links: HashSet::new(),
            shared_stashes: BTreeSet::new(),
        }
    }

    /// Call it for the newest segment first.
    pub fn piece(&mut self, segment: &Segment) -> Result<Piece> {
        let with = self.tree.tree()?;
        for operation in segment.operations.iter().rev() {
            match operation {
                Operation::Stint(stint) => self.stint(stint)?,
                Operation::Move(moved) => self.move_back(moved)?,
                Operation::Uncovered(path, mark) => self.note(path, *mark),
            }
        }
        self.relink()?;
        for repository in &self.shared_stashes {
            point_stash_at_its_log(self.objects, &mut self.tree, repository)?;
        }
        for (path, displaced) in &mut self.made {
            if displaced.take().is_some() {
                self.marks.insert(path.clone(), Mark::Contested);
            }
        }
        let marks = Mark::write(self.objects, &std::mem::take(&mut self.marks))?;
        Ok(Piece { call: segment.call, trees: [self.tree.tree()?, with], marks })
    }

    fn stint(&mut self, stint: &Stint) -> Result<()> {
        let Stint { path, before, after, .. } = stint;
        let made = self.made.remove(path);
        if stint.is_void() && made.is_none() || self.stays_with_its_repository(stint) {
            return Ok(());
        }
        if self.databases.contains(path) {
            return self.contest_database(path);
        }
        let mut now = match (made.clone().flatten(), self.tree.find(path)?) {
            (Some(displaced), _) => Version::Leaf(displaced),
            (_, FoundEntry::Leaf(node)) if node.is_uncaptured() => {
                self.note(path, mark_for(&node));
                return Ok(());
            }
            (_, FoundEntry::Beneath(top, node)) if node.is_uncaptured() => {
                self.note(&top, mark_for(&node));
                return Ok(());
            }
            (_, found) => found.into(),
        };

        let mut is_own = self.is_own(stint, &now)? || made == Some(None);
        if !is_own {
            let mut packer =
                Packer { objects: self.objects, base: self.base, tree: &mut self.tree };
            let Some(by_value) = packer.unpack(stint, now)? else { return Ok(()) };
            (is_own, now) = (self.is_own(stint, &by_value)?, by_value);
        }
        match (before, &now) {
            // No snapshot had it, so all that can be told is that it is gone.
            (Version::Leaf(old), now) if old.is_uncaptured() && *now != Version::Absent => Ok(()),
            (Version::Directory(_), Version::Directory(_)) if !is_own => Ok(()),
            (Version::Directory(_), Version::Directory(_)) if made.is_some() => {
                self.put(path, before)
            }
            (Version::Directory(_), Version::Directory(_)) => self.put(path, &stint.undone(&now)),
            (_, Version::Directory(_)) => {
                let was_made = is_own || matches!(after, Some(Version::Directory(_)));
                match was_made && !self.tree.has_entries(path, is_special)? {
                    true => self.put(path, before),
                    false if *before == Version::Absent => Ok(()),
                    false => self.contest(stint),
                }
            }
            _ if is_own => self.put(path, &stint.undone(&now)),
            _ if now.is_alike(before) => Ok(()),
            _ => self.separate(stint, &now),
        }
    }

    fn note(&mut self, path: &RelPath, mark: Mark) {
        if !self.marks.contains_key(path) {
            self.marks.insert(path.clone(), mark);
        }
    }

    /// Only at the earlier checkpoint are its files known to have belonged together.
    fn contest_database(&mut self, path: &RelPath) -> Result<()> {
        for path in database_files(path) {
            self.tree.set(&path, lookup(self.objects, &self.base, &path)?)?;
            self.marks.insert(path, Mark::Contested);
        }
        Ok(())
    }

    fn stays_with_its_repository(&mut self, stint: &Stint) -> bool {
        let git = stint
            .git
            .as_ref()
            .filter(|git| self.kept.contains(&git.repository) || self.kept.contains(&git.part));
        let Some(GitFile { repository, is_in_new_repository, role, .. }) = git else {
            return false;
        };
        if stint.part_it_moves().is_some() {
            self.marks.insert(repository.join("HEAD"), Mark::KeptRepository);
        }
        match role {
            Role::Position | Role::Incidental => true,
            Role::Object => stint.before == Version::Absent,
            Role::Setting => *is_in_new_repository,
        }
    }

    /// Whether `now` is what the stint left.
    fn is_own(&self, stint: &Stint, now: &Version) -> Result<bool> {
        let time = now.stamp().map(|stamp| stamp.mtime);
        Ok(match &stint.after {
            _ if stint.shared => false,
            None => self.last_heard.is_none_or(|last| time <= Some(last)),
            Some(Version::Unstored(stamp)) => !stint.followed && now.stamp() == Some(*stamp),
            Some(after) => {
                after.is_alike(now) || stint.is_refresh(self.objects, Some(after), now)?
            }
        })
    }

    /// Takes the stint's changes out of `now`, which has somebody else's too and is no directory.
    fn separate(&mut self, stint: &Stint, now: &Version) -> Result<()> {
        let Stint { path, before, after, .. } = stint;
        if let Some(version) = stint.without_own_entries(self.objects, now)? {
            let stash = stint.git.iter().filter(|_| path.name() == b"stash");
            self.shared_stashes.extend(stash.map(|git| git.repository.clone()));
            return self.put(path, &version);
        }
        if let Some(git) = stint.part_it_moves()
            && !stint.is_refresh(self.objects, Some(before), now)?
        {
            self.moved_by_others.insert(git.part.clone());
        }
        if stint.git.as_ref().is_some_and(|git| git.role != Role::Setting) {
            return Ok(());
        }
        let Some(after) = after.as_ref().filter(|_| !stint.shared) else {
            return self.contest(stint);
        };
        // Where only the mode differs from another version's, that one has the content.
        let known = [before].into_iter().chain((!stint.followed).then_some(now));
        let attributes = if stint.keeps_attributes { before } else { now }.attributes();
        let after = &with_content(after, known).with_attributes(attributes);
        let files = [after, now, before].map(|version| version.leaf().and_then(Node::as_file));
        let is_other_type = match (after, now) {
            (Version::Leaf(a), Version::Leaf(b)) => discriminant(a) != discriminant(b),
            (Version::Unstored(_), now) => now.stamp().is_none(),
            _ => true,
        };
        let nothing_is_left = match before {
            Version::Absent => is_other_type,
            Version::Directory(_) => matches!(after, Version::Directory(_)),
            _ => after.is_alike(before),
        };
        if nothing_is_left {
            return Ok(());
        }
        if after.is_alike(now) {
            return self.put(path, &stint.undone(now));
        }
        let is_config = stint.git.is_some() && path.name() == b"config";
        let syntax = if is_config { Syntax::GitConfig } else { Syntax::Lines };
        if let [Some(base), Some(ours), Some(theirs)] = files
            && let Some(merged) = merge_files(self.objects, [base, ours, theirs], syntax)?
        {
            return self.put(path, &Version::Leaf(Node::File(merged)));
        }
        self.contest(stint)
    }

    fn contest(&mut self, stint: &Stint) -> Result<()> {
        self.marks.insert(stint.path.clone(), Mark::Contested);
        self.put(&stint.path, &stint.before)
    }

    fn put(&mut self, path: &RelPath, version: &Version) -> Result<()> {
        match version {
            Version::Unstored(_) => {
                self.marks.entry(path.clone()).or_insert(Mark::NotCovered);
                return Ok(());
            }
            Version::Absent => self.tree.set(path, None)?,
            Version::Directory(metadata) => {
                self.make_parents(path)?;
                self.tree.set_directory(path, *metadata)?;
            }
            Version::Leaf(node) => {
                self.links.extend(node.as_file().and_then(|file| file.link));
                self.make_parents(path)?;
                self.tree.set(path, Some(node.clone()))?;
            }
        }
        // An earlier stint has the content that a later one lacked.
        if self.marks.get(path) == Some(&Mark::NotCovered) {
            self.marks.remove(path);
        }
        Ok(())
    }

    /// Notes the directories that to put something at `path` will make.
    fn make_parents(&mut self, path: &RelPath) -> Result<()> {
        for parent in std::iter::successors(path.parent(), RelPath::parent) {
            let displaced = match self.tree.find(&parent)? {
                FoundEntry::Directory(_) => break,
                FoundEntry::Leaf(node) => Some(node),
                FoundEntry::Nothing | FoundEntry::Beneath(..) => None,
            };
            self.made.insert(parent, displaced);
        }
        Ok(())
    }

    fn move_back(&mut self, moved: &Move) -> Result<()> {
        let Move { from, to, exchanged, checkpointed } = moved;
        let is_kept = |path: &RelPath| self.kept.iter().any(|git| path.starts_with(git));
        if is_kept(to) {
            return Ok(());
        }
        let mut directory = self.tree.node(to)?;
        if is_too_deep(to) || self.is_left_out(to)? {
            // It went into a build cache or the like, where it stays too.
            directory = checkpointed.clone();
        } else if *exchanged {
            let other = self.tree.node(from)?;
            self.tree.set(from, None)?;
            self.tree.set(to, None)?;
            self.bring(to, other)?;
        } else if matches!(directory, Some(Node::Dir(_))) {
            self.tree.set(to, None)?;
        } else {
            // Somebody else has moved it on, or removed it.
            return Ok(());
        }
        self.bring(from, directory)
    }

    fn is_left_out(&mut self, path: &RelPath) -> Result<bool> {
        let found = self.tree.find(path)?;
        Ok(
            matches!(found, FoundEntry::Leaf(node) | FoundEntry::Beneath(_, node) if node.is_uncaptured()),
        )
    }

    /// Puts a node that the run had moved at its old `path`.
    fn bring(&mut self, path: &RelPath, node: Option<Node>) -> Result<()> {
        let Some(node) = node else { return Ok(()) };
        if is_too_deep(path) || self.is_left_out(path)? {
            return Ok(());
        }
        if let Node::Dir(dir) = &node
            && self.height(dir, MAX_DEPTH + 2)? + path.names().count() > MAX_DEPTH
        {
            self.marks.entry(path.clone()).or_insert(Mark::NotCovered);
            return Ok(());
        }
        self.make_parents(path)?;
        self.join(path, node)
    }

    /// Somebody else may have made the path anew. Their entries stay beside those of `node`.
    fn join(&mut self, path: &RelPath, node: Node) -> Result<()> {
        match (self.tree.find(path)?.into(), &node) {
            (Version::Absent, _) => {}
            (Version::Directory(_), Node::Dir(dir)) => {
                self.made.remove(path);
                self.tree.set_directory(path, dir.metadata())?;
                let mut entries = read_dir(self.objects, dir)?.into_iter();
                return entries.try_for_each(|entry| self.join(&path.join(entry.name), entry.node));
            }
            (there, _) if Node::alike(there.leaf(), Some(&node)) => {}
            _ => drop(self.marks.insert(path.clone(), Mark::Contested)),
        }
        self.tree.set(path, Some(node))
    }

    /// It looks no further than `room` levels down.
    fn height(&mut self, dir: &Dir, room: usize) -> Result<usize> {
        if let Some(height) = self.heights.get(&dir.listing) {
            return Ok(*height);
        }
        let Some(room) = room.checked_sub(1) else { return Ok(0) };
        let mut height = 0;
        for entry in read_dir(self.objects, dir)? {
            if let Node::Dir(child) = &entry.node {
                height = height.max(1 + self.height(child, room)?);
            }
        }
        self.heights.insert(dir.listing, height);
        Ok(height)
    }

    /// A file whose other names were all removed was scanned as having none. They are back now.
    fn relink(&mut self) -> Result<()> {
        let (links, tree) = (std::mem::take(&mut self.links), &mut self.tree);
        if links.is_empty() {
            return Ok(());
        }
        walk(self.objects, &RelPath::root(), &self.base, Holds::HARD_LINKS, &mut |dir, entries| {
            for entry in entries {
                if let Node::File(file @ File { link: Some(link), .. }) = entry.node
                    && links.contains(&link)
                    && let path = dir.join(&entry.name)
                    && tree.find(&path)?
                        == FoundEntry::Leaf(Node::File(File { link: None, ..file }))
                {
                    tree.set(&path, Some(Node::File(file)))?;
                }
            }
            Ok(())
        })
    }
}

/// A socket, or a live run's mount point. It does not keep a directory for the user.
fn is_special(node: &Node) -> bool {
    *node == Node::Skipped(Skip::Special)
}

/// `version`, with the content of the first of `known` that has its size and time if it lacks its own.
fn with_content<'a>(version: &Version, known: impl Iterator<Item = &'a Version>) -> Version {
    let Version::Unstored(stamp) = version else { return version.clone() };
    let mut files = known.filter_map(|known| known.leaf()?.as_file());
    let same = files.find(|file| (file.size, file.mtime) == (stamp.size, stamp.mtime));
    same.map_or(version.clone(), |file| {
        Version::Leaf(Node::File(File { mode: stamp.mode, ..*file }))
    })
}
