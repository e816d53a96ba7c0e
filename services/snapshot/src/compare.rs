//! Reading trees out: what differs, what a file holds, and what was left out.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use sandkeep_protocol::capped;
use sandkeep_protocol::snapshot::{
    Change, Count, Counted, DiffPage, DiffTrees, DifferInContent, EntryKind, FindUncovered,
    Inspect, Inspected, LeftOut, Read, Side,
};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Mark, git_dir_of, is_index_refresh};
use sandkeep_tree::{
    Dir, File, Holds, Mtime, Node, ObjectSource, PathSet, Skip, TreeChange, chunks, diff,
    read_file, walk,
};
use sandkeep_types::{Error, RelPath, Result};
use serde_bytes::ByteBuf;

use crate::{Snapshots, draft};

/// A page ends once it has this many bytes. With one more change it still fits a message.
const PAGE_BYTES: usize = 512 << 10;
const BYTES_PER_CHANGE: usize = 300;
const MAX_INLINE: u64 = 128 << 10;
/// The largest object, which is larger than a message, is read in this many parts.
const PARTS_PER_OBJECT: u64 = 2;

impl Snapshots {
    pub fn diff(&self, _: &Link, call: DiffTrees) -> Result<DiffPage> {
        let store = &*self.store.read();
        page(&draft(store)?, &call, &mut |_| true)
    }

    pub fn count(&self, _: &Link, call: Count) -> Result<Counted> {
        count(&draft(&self.store.read())?, call.trees.each_ref())
    }

    pub fn differ_in_content(&self, _: &Link, call: DifferInContent) -> Result<bool> {
        let (store, mut differs) = (&*self.store.read(), false);
        diff(&draft(store)?, call.trees.each_ref(), &PathSet::ALL, None, &mut |change| {
            differs = match (&change.old, &change.new) {
                // The first release listed every chunk of a huge file, and so gave it another digest.
                (Some(Node::File(old)), Some(Node::File(new))) => {
                    old.size != new.size || chunks(store, old)? != chunks(store, new)?
                }
                (Some(Node::Dir(_)), Some(Node::Dir(_))) => false,
                _ => true,
            } && !is_index_refresh(store, &change)?;
            Ok(if differs { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(differs)
    }

    pub fn uncovered(&self, _: &Link, call: FindUncovered) -> Result<Vec<RelPath>> {
        let (store, mut paths) = (&*self.store.read(), BTreeSet::new());
        let is_meant = |(_, mark): &(RelPath, Mark)| {
            *mark == Mark::NotCovered || *mark == Mark::LeftOut && call.with_caches
        };
        for marks in &call.marks {
            paths.extend(
                Mark::read(store, marks)?.into_iter().filter(is_meant).map(|(path, _)| path),
            );
        }
        Ok(capped(paths))
    }

    pub fn read(&self, _: &Link, call: Read) -> Result<ByteBuf> {
        let store = &*self.store.read();
        let (content, size) = (call.digest, call.size);
        let file =
            File { mode: 0, size, mtime: Mtime::default(), content, link: None, attributes: None };
        let chunks = chunks(store, &file)?;
        let Some(digest) = chunks.in_order().nth((call.part / PARTS_PER_OBJECT) as usize) else {
            return Ok(ByteBuf::new());
        };
        let object = store.get(&digest)?;
        let mut parts = object.chunks(object.len().div_ceil(PARTS_PER_OBJECT as usize).max(1));
        Ok(ByteBuf::from(parts.nth((call.part % PARTS_PER_OBJECT) as usize).unwrap_or_default()))
    }

    pub fn inspect(&self, _: &Link, call: Inspect) -> Result<Inspected> {
        let store = &*self.store.read();
        let mut left_out = skipped(store, &call.tree)?;
        left_out.truncate(capped(left_out.iter().map(|one| one.path.clone())).len());
        Ok(Inspected { left_out, usage: self.usage(store)? })
    }
}

/// One page of the changes for which `is_listed` holds.
pub fn page(
    store: &dyn ObjectSource,
    call: &DiffTrees,
    is_listed: &mut dyn FnMut(&TreeChange) -> bool,
) -> Result<DiffPage> {
    let (mut page, mut size) = (DiffPage { changes: Vec::new(), more: false }, 0);
    diff(store, call.trees.each_ref(), &call.paths, call.after.as_ref(), &mut |change| {
        page.more = size >= PAGE_BYTES;
        if page.more {
            return Ok(ControlFlow::Break(()));
        }
        if is_listed(&change) && !is_index_refresh(store, &change)? {
            let inline = call.contents && git_dir_of(&change.path).is_none();
            let [old, new] = [change.old, change.new]
                .map(|node| node.map(|node| side(store, node, inline)).transpose());
            let named = |error: Error| error.context(&change.path);
            let (old, new) = (old.map_err(named)?, new.map_err(named)?);
            let contents = [&old, &new].into_iter().flatten().flat_map(|side| &side.content);
            size += contents.map(|bytes| bytes.len()).sum::<usize>();
            size += BYTES_PER_CHANGE + change.path.as_bytes().len();
            page.changes.push(Change { path: change.path, old, new });
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(page)
}

pub fn skipped(source: &dyn ObjectSource, tree: &Dir) -> Result<Vec<LeftOut>> {
    let mut left_out = Vec::new();
    walk(source, &RelPath::root(), tree, Holds::SKIPPED, &mut |dir, entries| {
        left_out.extend(entries.iter().filter_map(|entry| match entry.node {
            Node::Skipped(why) if why != Skip::Elsewhere => {
                Some(LeftOut { path: dir.join(&entry.name), why })
            }
            _ => None,
        }));
        Ok(())
    })?;
    Ok(left_out)
}

pub fn count(source: &dyn ObjectSource, trees: [&Dir; 2]) -> Result<Counted> {
    let mut counted = Counted::default();
    diff(source, trees, &PathSet::ALL, None, &mut |change| {
        match git_dir_of(&change.path) {
            None => counted.files += 1,
            Some(_) => counted.git_files += u64::from(!is_index_refresh(source, &change)?),
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(counted)
}

fn side(source: &dyn ObjectSource, node: Node, inline: bool) -> Result<Side> {
    let bare = |kind, mode| Side { kind, mode, size: 0, digest: None, content: None };
    Ok(match node {
        Node::File(file) => {
            let content = (inline && file.size <= MAX_INLINE).then(|| read_file(source, &file));
            let (size, digest) = (file.size, Some(file.content));
            let content = content.transpose()?.map(ByteBuf::from);
            Side { size, digest, content, ..bare(EntryKind::File, file.mode) }
        }
        Node::Symlink(target) => {
            let (size, content) = (target.len() as u64, Some(ByteBuf::from(target)));
            Side { size, content, ..bare(EntryKind::Symlink, 0o777) }
        }
        Node::Dir(dir) => bare(EntryKind::Directory, dir.mode),
        Node::Fifo { mode, .. } => bare(EntryKind::Special, mode),
        Node::Skipped(_) => bare(EntryKind::Special, 0),
    })
}
