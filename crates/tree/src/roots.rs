//! The roots of a sandbox beside its workspace, such as a granted directory.
//!
//! They lie in the workspace's own tree, beneath an entry named `/` at its top, so that one diff,
//! merge or write-back covers them all. The directories on the way to a root are *partial*: the tree
//! has only those of their entries that lead to one, and says nothing of the others.

use sandkeep_types::{RelPath, Result};

use crate::{
    Dir, Draft, Editor, Entry, FoundEntry, Metadata, Node, ObjectSource, Skip, align, lookup,
    read_dir, set,
};

const PARTIAL: Metadata = Metadata { mode: 0x8000, attributes: None };

static UNKNOWN: Node = Node::Skipped(Skip::Elsewhere);

impl Dir {
    pub fn is_partial(&self) -> bool {
        self.mode == PARTIAL.mode
    }
}

/// [`align`], with a [`Skip::Elsewhere`] where one of `dirs` does not know of a name. `listings` are
/// their entries.
pub fn align_known<'a, const N: usize>(
    dirs: [Option<&Dir>; N],
    listings: [&'a [Entry]; N],
) -> impl Iterator<Item = (&'a [u8], [Option<&'a Node>; N])> + use<'a, N> {
    let are_partial = dirs.map(|dir| dir.is_some_and(Dir::is_partial));
    align(listings).map(move |(name, nodes)| {
        let unknown =
            |side: usize| (are_partial[side] || name == RelPath::HOST).then_some(&UNKNOWN);
        (name, std::array::from_fn(|side| nodes[side].or_else(|| unknown(side))))
    })
}

/// `tree` with each of `roots`, whose paths are absolute. None may lie within another.
pub fn with_roots(objects: &Draft, tree: Dir, roots: Vec<(RelPath, Node)>) -> Result<Dir> {
    let mut editor = Editor::new(objects, tree);
    for (path, node) in roots {
        for above in path.ancestors().skip(1).filter(|above| !above.is_root()) {
            if editor.find(&above)? != FoundEntry::Directory(PARTIAL) {
                editor.set_directory(&above, PARTIAL)?;
            }
        }
        editor.set(&path, Some(node))?;
    }
    editor.tree()
}

/// The workspace alone.
pub fn without_roots(objects: &Draft, tree: &Dir) -> Result<Dir> {
    set(objects, tree, &RelPath::root().join(RelPath::HOST), None)
}

pub fn roots(source: &dyn ObjectSource, tree: &Dir) -> Result<Vec<(RelPath, Node)>> {
    let top = RelPath::root().join(RelPath::HOST);
    lookup(source, tree, &top)?.map_or(Ok(Vec::new()), |node| roots_beneath(source, top, node))
}

/// Anything but a partial directory is its own result.
pub fn roots_beneath(
    source: &dyn ObjectSource,
    path: RelPath,
    node: Node,
) -> Result<Vec<(RelPath, Node)>> {
    let (mut pending, mut found) = (vec![(path, node)], Vec::new());
    while let Some((path, node)) = pending.pop() {
        match node.as_dir().filter(|dir| dir.is_partial()) {
            None => found.push((path, node)),
            Some(dir) => {
                let entries = read_dir(source, dir)?.into_iter().rev();
                pending.extend(entries.map(|entry| (path.join(entry.name), entry.node)));
            }
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PathSet, changes};

    #[test]
    fn only_what_both_trees_know_of_can_differ() {
        let objects = &Draft::default();
        let tree = |roots: &[(&str, u16)]| {
            let root = |(path, mode): &(&str, u16)| {
                (
                    RelPath::outside(path.as_ref()).unwrap(),
                    Node::Fifo { mode: *mode, attributes: None },
                )
            };
            let empty = Editor::empty(objects).tree().unwrap();
            with_roots(objects, empty, roots.iter().map(root).collect()).unwrap()
        };
        let changed = |old: Dir, new: Dir| -> Vec<_> {
            let all = changes(objects, [&old, &new], &PathSet::ALL).unwrap();
            all.iter().map(|change| change.path.to_string()).collect()
        };
        let (both, one) = (tree(&[("/a/b", 1), ("/a/c", 1)]), tree(&[("/a/b", 2)]));
        assert_eq!(changed(both, one), ["/a/b"]);
        assert_eq!(changed(tree(&[]), both), [""; 0]);
        assert_eq!(roots(objects, &both).unwrap().len(), 2);
        assert_eq!(without_roots(objects, &both).unwrap(), tree(&[]));
    }
}
