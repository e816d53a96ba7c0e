//! Many changes to one tree, each at the cost of its path's depth.

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_types::{RelPath, Result};

use crate::listing::Listing;
use crate::{Amendments, Dir, Draft, Entry, Metadata, Node, read_dir, write_dir};

/// A tree whose directories are read when first entered, and written only when asked for.
pub struct Editor<'a> {
    objects: &'a Draft<'a>,
    root: Directory,
}

/// What an [`Editor`] has at a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FoundEntry {
    Nothing,
    Directory(Metadata),
    /// Any node but a directory.
    Leaf(Node),
    /// The path is beneath this leaf.
    Beneath(RelPath, Node),
}

enum Slot {
    Leaf(Node),
    Directory(Directory),
}

struct Directory {
    metadata: Metadata,
    /// Absent once an entry may have changed.
    stored: Option<Dir>,
    /// Those that have been needed or changed so far.
    entries: Entries,
    /// Absent once `entries` has them all.
    rest: Option<Box<Rest>>,
}

/// Where the other entries of a [`Directory`] are.
struct Rest {
    dir: Dir,
    listing: Option<Listing>,
    removed: BTreeSet<Box<[u8]>>,
}

type Entries = BTreeMap<Box<[u8]>, Slot>;

impl From<Dir> for Directory {
    fn from(dir: Dir) -> Self {
        let rest = Some(Rest { dir, listing: None, removed: BTreeSet::new() }.into());
        Self { metadata: dir.metadata(), stored: Some(dir), entries: Entries::new(), rest }
    }
}

impl Rest {
    fn listing(&mut self, objects: &Draft) -> Result<&mut Listing> {
        let listing = self.listing.take().map_or_else(|| Listing::open(objects, &self.dir), Ok)?;
        Ok(self.listing.insert(listing))
    }
}

impl From<Node> for Slot {
    fn from(node: Node) -> Self {
        match node {
            Node::Dir(dir) => Self::Directory(dir.into()),
            leaf => Self::Leaf(leaf),
        }
    }
}

impl Directory {
    fn empty() -> Self {
        Self { metadata: Metadata::PARENT, stored: None, entries: Entries::new(), rest: None }
    }

    /// One entry. Of a large directory it reads a few pages.
    fn entry(&mut self, objects: &Draft, name: &[u8]) -> Result<Option<&mut Slot>> {
        if let Some(rest) = &mut self.rest
            && !self.entries.contains_key(name)
            && !rest.removed.contains(name)
            && let Some(node) = rest.listing(objects)?.find(objects, name)?
        {
            self.entries.insert(name.into(), node.into());
        }
        Ok(self.entries.get_mut(name))
    }

    fn all_entries(&mut self, objects: &Draft) -> Result<&Entries> {
        if let Some(rest) = &self.rest {
            let kept = read_dir(objects, &rest.dir)?.into_iter();
            let kept = kept.filter(|entry| !rest.removed.contains(&entry.name));
            let kept = kept.map(|entry| (entry.name, entry.node.into())).collect();
            let needed = std::mem::replace(&mut self.entries, kept);
            self.entries.extend(needed);
            self.rest = None;
        }
        Ok(&self.entries)
    }

    fn set(&mut self, name: &[u8], node: Option<Node>) {
        self.stored = None;
        if let Some(node) = node {
            self.entries.insert(name.into(), node.into());
            return;
        }
        self.entries.remove(name);
        if let Some(rest) = &mut self.rest {
            rest.removed.insert(name.into());
        }
    }

    fn write(&mut self, objects: &Draft) -> Result<Dir> {
        if let Some(dir) = self.stored {
            return Ok(dir.with(self.metadata));
        }
        let mut entries = Vec::new();
        for (name, slot) in &mut self.entries {
            let node = match slot {
                Slot::Leaf(node) => node.clone(),
                Slot::Directory(directory) => Node::Dir(directory.write(objects)?),
            };
            entries.push(Entry { name: name.clone(), node });
        }
        let dir = match &mut self.rest {
            None => write_dir(objects, 0, &entries)?,
            Some(rest) => {
                let mut amendments: Amendments =
                    rest.removed.iter().map(|name| (name.clone(), None)).collect();
                amendments.extend(entries.into_iter().map(|entry| (entry.name, Some(entry.node))));
                rest.listing(objects)?.amend(objects, objects, amendments)?
            }
        };
        Ok(*self.stored.insert(dir.with(self.metadata)))
    }
}

impl<'a> Editor<'a> {
    pub fn new(objects: &'a Draft<'a>, root: Dir) -> Self {
        Self { objects, root: root.into() }
    }

    pub fn empty(objects: &'a Draft<'a>) -> Self {
        Self { objects, root: Directory::empty() }
    }

    /// The tree as it is now.
    pub fn tree(&mut self) -> Result<Dir> {
        self.root.write(self.objects)
    }

    pub fn find(&mut self, path: &RelPath) -> Result<FoundEntry> {
        let (mut directory, mut names) = (&mut self.root, path.names().enumerate().peekable());
        while let Some((depth, name)) = names.next() {
            match directory.entry(self.objects, name)? {
                None => return Ok(FoundEntry::Nothing),
                Some(Slot::Directory(child)) => directory = child,
                Some(Slot::Leaf(node)) if names.peek().is_none() => {
                    return Ok(FoundEntry::Leaf(node.clone()));
                }
                Some(Slot::Leaf(node)) => {
                    let above = path.names().take(depth + 1);
                    let above = above.fold(RelPath::root(), |at, name| at.join(name));
                    return Ok(FoundEntry::Beneath(above, node.clone()));
                }
            }
        }
        Ok(FoundEntry::Directory(directory.metadata))
    }

    /// The node at `path`. A directory that has changed is written for it.
    pub fn node(&mut self, path: &RelPath) -> Result<Option<Node>> {
        let objects = self.objects;
        if let FoundEntry::Leaf(node) = self.find(path)? {
            return Ok(Some(node));
        }
        self.directory(path)?.map(|directory| directory.write(objects).map(Node::Dir)).transpose()
    }

    /// Whether the directory at `path` has an entry beside those that `is_ignored` picks.
    pub fn has_entries(&mut self, path: &RelPath, is_ignored: fn(&Node) -> bool) -> Result<bool> {
        let objects = self.objects;
        let Some(directory) = self.directory(path)? else { return Ok(false) };
        let counts = |slot: &Slot| !matches!(slot, Slot::Leaf(node) if is_ignored(node));
        Ok(directory.all_entries(objects)?.values().any(counts))
    }

    /// Puts `node` at `path`, as [`crate::set`] does. The top can only be replaced by a directory.
    pub fn set(&mut self, path: &RelPath, node: Option<Node>) -> Result<()> {
        match (path.parent(), node) {
            (None, Some(Node::Dir(dir))) => self.root = dir.into(),
            (None, _) => {}
            (Some(parent), Some(node)) => {
                self.made_directory(&parent)?.set(path.name(), Some(node))
            }
            (Some(parent), None) => {
                if matches!(self.find(path)?, FoundEntry::Leaf(_) | FoundEntry::Directory(_)) {
                    self.made_directory(&parent)?.set(path.name(), None);
                }
            }
        }
        Ok(())
    }

    /// Makes `path` a directory with this metadata. If it is one already, it keeps its entries.
    pub fn set_directory(&mut self, path: &RelPath, metadata: Metadata) -> Result<()> {
        self.made_directory(path)?.metadata = metadata;
        Ok(())
    }

    fn directory(&mut self, path: &RelPath) -> Result<Option<&mut Directory>> {
        let mut directory = &mut self.root;
        for name in path.names() {
            match directory.entry(self.objects, name)? {
                Some(Slot::Directory(child)) => directory = child,
                _ => return Ok(None),
            }
        }
        Ok(Some(directory))
    }

    /// The directory at `path`, made if need be. All above it count as changed.
    fn made_directory(&mut self, path: &RelPath) -> Result<&mut Directory> {
        let mut directory = &mut self.root;
        for name in path.names() {
            let new = || Slot::Directory(Directory::empty());
            directory.entry(self.objects, name)?;
            directory.stored = None;
            let mut slot = directory.entries.entry(name.into()).or_insert_with(new);
            directory = loop {
                match slot {
                    Slot::Directory(child) => break child,
                    leaf => {
                        *leaf = new();
                        slot = leaf;
                    }
                }
            };
        }
        Ok(directory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{lookup, set};

    #[test]
    fn random_edits_give_the_trees_that_one_change_at_a_time_gives() {
        let (objects, mut random) = (Draft::default(), fastrand::Rng::with_seed(1));
        let mut expected = write_dir(&objects, Metadata::PARENT.mode, &[]).unwrap();
        let mut editor = Editor::empty(&objects);
        for _ in 0..5000 {
            let [path, other] = [(); 2].map(|()| {
                let depth = random.usize(1..4);
                (0..depth).fold(RelPath::root(), |at, _| at.join([random.u8(b'a'..b'd')]))
            });
            let there = lookup(&objects, &expected, &other).unwrap();
            let node = match random.u8(..8) {
                0 => {
                    assert_eq!(editor.node(&other).unwrap(), there);
                    there.filter(|_| path.names().count() <= other.names().count())
                }
                1 | 2 => None,
                _ => Some(Node::Fifo { mode: random.u16(..4), attributes: None }),
            };
            editor.set(&path, node.clone()).unwrap();
            expected = set(&objects, &expected, &path, node).unwrap();
            if random.u8(..20) == 0 {
                assert_eq!(editor.tree().unwrap(), expected);
            }
            if random.u8(..10) == 0 {
                let has_entries = editor.has_entries(&RelPath::root(), |_| false).unwrap();
                assert_eq!(has_entries, !read_dir(&objects, &expected).unwrap().is_empty());
            }
            if random.u8(..30) == 0 {
                editor = Editor::new(&objects, editor.tree().unwrap());
            }
        }
    }

    #[test]
    fn a_directory_keeps_its_entries_with_a_new_mode_and_a_leaf_has_nothing_beneath_it() {
        let (objects, fifo) = (Draft::default(), Node::Fifo { mode: 1, attributes: None });
        let [a, b, c] = ["a", "a/b", "a/b/c"].map(|path| RelPath::new(path).unwrap());
        let mut editor = Editor::empty(&objects);
        editor.set(&b, Some(fifo.clone())).unwrap();
        editor.tree().unwrap();
        let private = Metadata { mode: 0o700, attributes: None };
        editor.set_directory(&a, private).unwrap();
        let mut editor = Editor::new(&objects, editor.tree().unwrap());
        assert_eq!(editor.find(&a).unwrap(), FoundEntry::Directory(private));
        assert_eq!(editor.find(&c).unwrap(), FoundEntry::Beneath(b, fifo));
        assert!(editor.has_entries(&a, |_| false).unwrap());
        assert!(!editor.has_entries(&a, |_| true).unwrap());
    }
}
