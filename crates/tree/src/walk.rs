//! Finding, replacing and visiting the nodes of one tree.

use std::collections::HashSet;

use sandkeep_types::{Digest, Error, ErrorKind, RelPath, Result};

use crate::listing::{Listing, read_listing};
use crate::{Dir, Draft, Entry, Holds, Metadata, Node, ObjectSource, chunks, read_dir, write_dir};

/// The node at `path`. No symlink is followed.
pub fn lookup(source: &dyn ObjectSource, root: &Dir, path: &RelPath) -> Result<Option<Node>> {
    let mut node = Some(Node::Dir(*root));
    for name in path.names() {
        let Some(Node::Dir(dir)) = node else { return Ok(None) };
        node = Listing::open(source, &dir)?.find(source, name)?;
    }
    Ok(node)
}

/// The tree with `node` at `path`. Whatever is not a directory on the way to a new node becomes one.
pub fn set(objects: &Draft, root: &Dir, path: &RelPath, node: Option<Node>) -> Result<Dir> {
    set_in(objects, Some(root), &path.names().collect::<Vec<_>>(), node)
}

fn set_in(objects: &Draft, dir: Option<&Dir>, names: &[&[u8]], node: Option<Node>) -> Result<Dir> {
    let Some((name, rest)) = names.split_first() else {
        return Err(Error::usage("the top of a workspace cannot be replaced"));
    };
    let mut entries = dir.map(|dir| read_dir(objects, dir)).transpose()?.unwrap_or_default();
    let place = entries.binary_search_by(|entry| (*entry.name).cmp(name));
    let old = place.ok().map(|at| entries.remove(at).node);
    let below = old.as_ref().and_then(Node::as_dir);
    let new = match node {
        node if rest.is_empty() => node,
        None if below.is_none() => old,
        node => Some(Node::Dir(set_in(objects, below, rest, node)?)),
    };
    if let Some(node) = new {
        entries.insert(place.unwrap_or_else(|at| at), Entry { name: (*name).into(), node });
    }
    Ok(write_dir(objects, 0, &entries)?.with(dir.map_or(Metadata::PARENT, Dir::metadata)))
}

/// The tree as a release that kept no attributes would have stored it.
pub fn without_attributes(objects: &Draft, dir: &Dir) -> Result<Dir> {
    if !dir.holds.has(Holds::ATTRIBUTES) {
        return Ok(Dir { attributes: None, ..*dir });
    }
    let mut entries = read_dir(objects, dir)?;
    for Entry { node, .. } in &mut entries {
        *node = match node {
            Node::Dir(child) => Node::Dir(without_attributes(objects, child)?),
            _ => node.with_attributes(None),
        };
    }
    write_dir(objects, dir.mode, &entries)
}

/// Visits, parents first, each directory at or beneath `dir` that holds `wanted`, with its entries.
pub fn walk(
    source: &dyn ObjectSource,
    path: &RelPath,
    dir: &Dir,
    wanted: Holds,
    visit: &mut dyn FnMut(&RelPath, &[Entry]) -> Result<()>,
) -> Result<()> {
    if !dir.holds.has(wanted) {
        return Ok(());
    }
    let entries = read_dir(source, dir)?;
    visit(path, &entries)?;
    for entry in &entries {
        if let Node::Dir(child) = &entry.node {
            walk(source, &path.join(&entry.name), child, wanted, visit)?;
        }
    }
    Ok(())
}

/// The objects that some trees need.
#[derive(Default)]
pub struct Reach {
    pub objects: HashSet<Digest>,
    /// Paths whose listing or chunk list is damaged, so that what they need is not known.
    pub unreadable: Vec<RelPath>,
    /// Apart from `objects`, because a file may hold the very bytes of a listing.
    entered: HashSet<Digest>,
}

/// Adds all that `dir` needs to `found`, passing over directories that it already has.
pub fn reach(
    source: &dyn ObjectSource,
    path: &RelPath,
    dir: &Dir,
    found: &mut Reach,
) -> Result<()> {
    found.objects.extend(dir.attributes);
    if !found.entered.insert(dir.listing) {
        return Ok(());
    }
    found.objects.insert(dir.listing);
    let Some((entries, pages)) =
        found.unless_damaged(read_listing(source, dir), || path.clone())?
    else {
        return Ok(());
    };
    found.objects.extend(pages);
    for entry in &entries {
        match &entry.node {
            Node::Dir(child) => reach(source, &path.join(&entry.name), child, found)?,
            Node::File(file) => {
                found.objects.insert(file.content);
                found.objects.extend(file.attributes);
                let chunks =
                    found.unless_damaged(chunks(source, file), || path.join(&entry.name))?;
                found.objects.extend(chunks.unwrap_or_default().objects());
            }
            other => found.objects.extend(other.attributes()),
        }
    }
    Ok(())
}

impl Reach {
    fn unless_damaged<T>(
        &mut self,
        read: Result<T>,
        path: impl FnOnce() -> RelPath,
    ) -> Result<Option<T>> {
        match read {
            Err(error) if error.kind == ErrorKind::Damaged => {
                self.unreadable.push(path());
                Ok(None)
            }
            read => read.map(Some),
        }
    }
}
