//! Reading and editing a git directory in a tree.

use std::cell::RefCell;

use sandkeep_git::{Files, Ref, RefEdit, Refs, STASH, STASH_LOG, Updates};
use sandkeep_tree::{
    Dir, Draft, Editor, File, FoundEntry, Mtime, Node, read_dir, read_part, write_file,
};
use sandkeep_types::{RelPath, Result};

/// Of a larger file nothing is read. It shows as too long for any reader.
const MAX_READ: u64 = 64 << 20;

pub(crate) struct GitDirectory<'a> {
    objects: &'a Draft<'a>,
    tree: RefCell<Editor<'a>>,
}

impl<'a> GitDirectory<'a> {
    pub fn new(objects: &'a Draft<'a>, dir: Dir) -> Self {
        Self { objects, tree: RefCell::new(Editor::new(objects, dir)) }
    }

    pub fn node(&self, path: &RelPath) -> Result<Option<Node>> {
        self.tree.borrow_mut().node(path)
    }

    /// The directory of each checkout's own files: the top, and one for each linked worktree.
    pub fn checkouts(&self) -> Result<Vec<RelPath>> {
        let linked = self.list(b"worktrees")?.into_iter();
        let linked = linked.map(|name| RelPath::root().join("worktrees").join(name));
        Ok([RelPath::root()].into_iter().chain(linked).collect())
    }

    /// The branch that a checkout is on, and any that it has left for a rebase or a bisection.
    pub fn branches_held_by(&self, checkout: &RelPath) -> Result<Vec<Vec<u8>>> {
        let mut held = Vec::from_iter(self.branch_of(checkout)?);
        for (file, prefix) in [
            ("rebase-merge/head-name", ""),
            ("rebase-apply/head-name", ""),
            ("BISECT_START", "refs/heads/"),
        ] {
            let name = self.read(checkout.join_all(&RelPath::new(file)?).as_bytes(), 0, 4096)?;
            held.extend(name.map(|name| [prefix.as_bytes(), name.trim_ascii()].concat()));
        }
        Ok(held)
    }

    /// The full name of the branch that one of [`Self::checkouts`] is on.
    pub fn branch_of(&self, checkout: &RelPath) -> Result<Option<Vec<u8>>> {
        let Some(Node::Dir(dir)) = self.node(checkout)? else { return Ok(None) };
        let own = Self::new(self.objects, dir);
        // Its `HEAD` is never packed, and to read what is can take long.
        if own.node(&RelPath::root().join("reftable"))?.is_none() {
            let head = own.read(b"HEAD", 0, 4096)?.and_then(|text| Ref::parse(&text));
            return Ok(head.and_then(|head| head.value.into_symbolic()));
        }
        Refs::open(&own)?.map_or(Ok(None), |refs| refs.branch())
    }
}

impl Files for GitDirectory<'_> {
    fn read(&self, path: &[u8], offset: u64, length: usize) -> Result<Option<Vec<u8>>> {
        let Ok(path) = RelPath::new(path) else { return Ok(None) };
        let FoundEntry::Leaf(Node::File(file)) = self.tree.borrow_mut().find(&path)? else {
            return Ok(None);
        };
        if length == 0 || file.size > MAX_READ {
            return Ok(Some(vec![0; length]));
        }
        read_part(self.objects, &file, offset, length).map(Some)
    }

    fn list(&self, path: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(Node::Dir(dir)) = RelPath::new(path).map_or(Ok(None), |path| self.node(&path))?
        else {
            return Ok(Vec::new());
        };
        Ok(read_dir(self.objects, &dir)?.into_iter().map(|entry| entry.name.into()).collect())
    }
}

/// Makes `edits` in the git directory at `repository`. A new file gets the rights of its `HEAD`.
pub(crate) fn edit(
    objects: &Draft,
    tree: &mut Editor,
    repository: &RelPath,
    edits: Vec<RefEdit>,
) -> Result<()> {
    let head =
        tree.node(&repository.join("HEAD"))?.as_ref().and_then(Node::as_file).map(File::metadata);
    for (path, text) in edits {
        // A name in `packed-refs` or a reftable can be anything.
        let Some(path) = RelPath::new(path).ok().filter(is_for_refs) else { continue };
        let written = text.map(|text| write_file(objects, &*text, 0)).transpose()?;
        let file = written.map(|(content, size)| {
            let file = File {
                mode: 0o644,
                size,
                mtime: Mtime::default(),
                content,
                link: None,
                attributes: None,
            };
            Node::File(head.map_or(file, |metadata| file.with(metadata)))
        });
        tree.set(&repository.join_all(&path), file)?;
    }
    Ok(())
}

/// Has `refs/stash` name the newest entry of the stash's log, as git requires.
pub(crate) fn point_stash_at_its_log(
    objects: &Draft,
    tree: &mut Editor,
    repository: &RelPath,
) -> Result<()> {
    let Some(Node::Dir(dir)) = tree.node(repository)? else { return Ok(()) };
    let files = GitDirectory::new(objects, dir);
    let Some(refs) = Refs::open(&files)?.filter(|refs| !refs.is_reftable()) else { return Ok(()) };
    let newest = refs.stashes()?.first().cloned().map(Ref::from);
    if refs.get(STASH)? == newest {
        return Ok(());
    }
    let log = newest.is_none().then(|| (STASH_LOG.to_vec(), None));
    let edits = refs.edits(&Updates::from([(STASH.to_vec(), newest)])).into_iter().flatten();
    edit(objects, tree, repository, edits.chain(log).collect())
}

fn is_for_refs(path: &RelPath) -> bool {
    matches!(
        *Vec::from_iter(path.names()),
        [b"refs" | b"reftable", _, ..]
            | [b"packed-refs" | b"config"]
            | [b"logs", b"refs", b"stash"]
    ) && path.names().count() < sandkeep_tree::MAX_DEPTH / 2
}
