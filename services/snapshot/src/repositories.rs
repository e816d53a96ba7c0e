//! What going from one tree to another does to the git repositories in them.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use sandkeep_git::{Files, RepositoryDifference, compare};
use sandkeep_protect::is_git_dir;
use sandkeep_protocol::snapshot::{ChangedRepository, CompareRepositories, Repositories};
use sandkeep_rpc::Link;
use sandkeep_store::Store;
use sandkeep_tree::{
    Dir, Entry, Holds, Node, ObjectSource, PathSet, align, changes, chunks, find, read_dir,
    write_dir,
};
use sandkeep_types::{Digest, RelPath, Result};

use crate::{Snapshots, draft};

/// These fit in one message, however much each has to say.
const MAX_BYTES: usize = 256 << 10;
const MAX_REPOSITORIES: usize = 16;
/// A search of a pack's index goes back and forth among a few chunks.
const CACHED_CHUNKS: usize = 32;
/// More than any real pack has.
const MAX_CHUNKS: usize = 1 << 20;
/// The entries of a git directory that a [`RepositoryDifference`] is about.
const COMPARED: [&str; 6] =
    ["HEAD", "config", "logs/refs/stash", "packed-refs", "refs", "reftable"];

impl Snapshots {
    pub fn compare_repositories(
        &self,
        _: &Link,
        call: CompareRepositories,
    ) -> Result<Repositories> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let empty = write_dir(objects, 0o755, &[])?;
        let compared = PathSet(COMPARED.iter().map(RelPath::new).collect::<Result<_>>()?);
        let (mut found, mut size) = (Repositories { changed: Vec::new(), more: false }, 0);
        let mut pending = VecDeque::from([(RelPath::root(), call.trees)]);
        while let Some((path, dirs)) = pending.pop_front() {
            let entries = [read_dir(objects, &dirs[0])?, read_dir(objects, &dirs[1])?];
            for (name, nodes) in align([&entries[0], &entries[1]]) {
                let below = nodes.map(|node| node.and_then(Node::as_dir).copied().unwrap_or(empty));
                if below[0] != below[1] && below.iter().any(|dir| dir.holds.has(Holds::GIT)) {
                    pending.push_back((path.join(name), below));
                }
            }
            // A linked worktree's own directory has no objects.
            let is_one =
                |entries: &Vec<_>| is_git_dir(entries) && find(entries, b"objects").is_some();
            if !entries.iter().any(is_one) {
                continue;
            }
            found.more = found.changed.len() == MAX_REPOSITORIES || size > MAX_BYTES;
            if found.more {
                break;
            }
            let changed = changes(objects, dirs.each_ref(), &compared)?.into_iter();
            let changed: Vec<_> = changed.map(|change| change.path.as_bytes().to_vec()).collect();
            let [old, new] = dirs.map(|dir| Stored::new(store, objects, dir));
            let difference = compare([&old, &new], &changed)?;
            if difference != RepositoryDifference::default() {
                size += sandkeep_protocol::encode(&difference)?.len();
                found.changed.push(ChangedRepository { path, difference });
            }
        }
        Ok(found)
    }
}

/// A file's chunks, with the offset at which each ends.
type Layout = Vec<(u64, Digest)>;

/// A git directory in a snapshot.
struct Stored<'a> {
    store: &'a Store,
    objects: &'a dyn ObjectSource,
    top: Dir,
    listings: RefCell<HashMap<Digest, Rc<Vec<Entry>>>>,
    layouts: RefCell<HashMap<Digest, Rc<Layout>>>,
    /// Those read last, newest first.
    chunks: RefCell<VecDeque<(Digest, Rc<Vec<u8>>)>>,
}

fn remembered<T>(
    all: &RefCell<HashMap<Digest, Rc<T>>>,
    key: Digest,
    make: impl FnOnce() -> Result<T>,
) -> Result<Rc<T>> {
    let known = all.borrow().get(&key).cloned();
    let value = known.map_or_else(|| make().map(Rc::new), Ok)?;
    all.borrow_mut().insert(key, Rc::clone(&value));
    Ok(value)
}

impl<'a> Stored<'a> {
    fn new(store: &'a Store, objects: &'a dyn ObjectSource, top: Dir) -> Self {
        Self {
            store,
            objects,
            top,
            listings: RefCell::default(),
            layouts: RefCell::default(),
            chunks: RefCell::default(),
        }
    }

    fn listing(&self, dir: &Dir) -> Result<Rc<Vec<Entry>>> {
        remembered(&self.listings, dir.listing, || read_dir(self.objects, dir))
    }

    fn node(&self, path: &[u8]) -> Result<Option<Node>> {
        let mut node = Some(Node::Dir(self.top));
        for name in path.split(|byte| *byte == b'/') {
            let Some(Node::Dir(dir)) = node else { return Ok(None) };
            node = find(&self.listing(&dir)?, name).cloned();
        }
        Ok(node)
    }

    fn chunk(&self, digest: Digest) -> Result<Rc<Vec<u8>>> {
        let mut chunks = self.chunks.borrow_mut();
        let known = chunks.iter().position(|(cached, _)| *cached == digest);
        let bytes = match known.and_then(|at| chunks.remove(at)) {
            Some((_, bytes)) => bytes,
            None => Rc::new(self.objects.get(&digest)?),
        };
        chunks.push_front((digest, Rc::clone(&bytes)));
        chunks.truncate(CACHED_CHUNKS);
        Ok(bytes)
    }
}

impl Files for Stored<'_> {
    fn read(&self, path: &[u8], offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let Some(Node::File(file)) = self.node(path)? else { return Ok(None) };
        let layout = remembered(&self.layouts, file.content, || {
            let mut end = 0;
            let place = |digest| {
                let size = self.store.size_of(&digest);
                end += size.map_or_else(|| self.chunk(digest).map(|it| it.len() as u64), Ok)?;
                Ok((end, digest))
            };
            chunks(self.objects, &file)?.in_order().take(MAX_CHUNKS).map(place).collect()
        })?;
        let mut bytes = Vec::new();
        for (end, digest) in &layout[layout.partition_point(|(end, _)| *end <= offset)..] {
            if bytes.len() == length {
                break;
            }
            let chunk = self.chunk(*digest)?;
            let rest = &chunk[chunk.len().saturating_sub((end - offset) as usize)..];
            bytes.extend(&rest[..rest.len().min(length - bytes.len())]);
        }
        Ok(Some(bytes))
    }

    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(Node::Dir(dir)) = self.node(path)? else { return Ok(Vec::new()) };
        Ok(self.listing(&dir)?.iter().map(|entry| entry.name.to_vec()).collect())
    }
}
