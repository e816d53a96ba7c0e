//! A workspace whose git directory is another root: a linked worktree or a submodule.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sandkeep_git::{Files, GitConfig, Refs, Updates, gitfile_target};
use sandkeep_tree::{Dir, Draft, Editor, Node, lookup, read_dir, without_roots};
use sandkeep_types::{RelPath, Result};

use crate::git_directory::{GitDirectory, edit};
use crate::repository::{Place, is_git_dir};

const MAX_POINTER: usize = 4096;
const MAX_CONFIG: usize = 1 << 20;

/// Where the files of the workspace's repository are in a sandbox's tree.
pub struct Linked {
    /// The checkout's own, such as `HEAD` and the index. For a submodule it is `common`.
    own: RelPath,
    pub common: RelPath,
}

fn dot_git() -> RelPath {
    RelPath::root().join(".git")
}

/// Whether an entry at the top of a git directory belongs to one checkout.
fn is_per_checkout(name: &[u8]) -> bool {
    let is_shared = matches!(name, b"logs" | b"worktrees" | b"shallow" | b"rr-cache" | b"branches");
    !is_shared && matches!(Place::of(&RelPath::root().join(name)), Place::Checkout { .. })
        || matches!(name, b"modules" | b"config.worktree")
}

impl Linked {
    /// `None` unless `tree` has such a git directory.
    pub fn find(objects: &Draft, tree: &Dir, workspace: &Path) -> Result<Option<Self>> {
        let follow = |from: &Path, text: &[u8]| {
            let within = RelPath::root()
                .resolve(from.join(OsStr::from_bytes(text)).as_os_str().as_bytes(), "/".as_ref())?;
            RelPath::outside(&within.under("/".as_ref()))
        };
        let pointer = GitDirectory::new(objects, *tree).read(b".git", 0, MAX_POINTER)?;
        let Some(own) =
            pointer.as_deref().and_then(gitfile_target).and_then(|text| follow(workspace, text))
        else {
            return Ok(None);
        };
        let Some(Node::Dir(dir)) = lookup(objects, tree, &own)? else { return Ok(None) };
        let named = GitDirectory::new(objects, dir).read(b"commondir", 0, MAX_POINTER)?;
        let common = named
            .and_then(|text| follow(&own.under(workspace), text.trim_ascii_end()))
            .unwrap_or(own.clone());
        let Some(Node::Dir(dir)) = lookup(objects, tree, &common)? else { return Ok(None) };
        Ok((is_git_dir(&read_dir(objects, &dir)?) && own.starts_with(&common))
            .then_some(Self { own, common }))
    }

    pub fn is_shared(&self) -> bool {
        self.own != self.common
    }

    /// The workspace alone, with a copy of the repository as its `.git`.
    pub fn detach(&self, objects: &Draft, tree: &Dir) -> Result<Dir> {
        let (mut source, git) = (Editor::new(objects, *tree), dot_git());
        let mut copy = Editor::new(objects, without_roots(objects, tree)?);
        copy.set(&git, source.node(&self.common)?)?;
        copy.set(&git.join("worktrees"), None)?;
        if self.is_shared() {
            copy_checkout(objects, (&mut source, &self.own), (&mut copy, &git))?;
            ["commondir", "gitdir", "locked"]
                .iter()
                .try_for_each(|name| copy.set(&git.join(name), None))?;
        }
        let Some(Node::Dir(dir)) = copy.node(&git)? else { return copy.tree() };
        let files = GitDirectory::new(objects, dir);
        let config =
            files.read(b"config", 0, MAX_CONFIG)?.and_then(|text| GitConfig::parse(&text).ok());
        let mut edits = Vec::from_iter(
            config.and_then(for_own_checkout).map(|text| (b"config".to_vec(), Some(text))),
        );
        // In a reftable, `HEAD` is one of the refs.
        if let Some(refs) =
            Refs::open(&files)?.filter(|refs| refs.is_reftable() && self.is_shared())
            && let Some(Node::Dir(own)) = source.node(&self.own)?
            && let Some(own) = Refs::open(&GitDirectory::new(objects, own))?
        {
            edits.extend(
                refs.edits(&Updates::from([(b"HEAD".to_vec(), own.get(b"HEAD")?)]))
                    .into_iter()
                    .flatten(),
            );
        }
        edit(objects, &mut copy, &git, edits)?;
        copy.tree()
    }

    /// A tree that [`Self::detach`] has made, with its repository in the places that `present` has.
    pub fn attach(&self, objects: &Draft, detached: &Dir, present: &Dir) -> Result<Dir> {
        let [mut source, mut now] = [detached, present].map(|tree| Editor::new(objects, *tree));
        let (mut tree, git) = (Editor::new(objects, *detached), dot_git());
        let Some(repository @ Node::Dir(_)) = source.node(&git)? else { return Ok(*detached) };
        for path in [git.clone(), RelPath::root().join(RelPath::HOST)] {
            tree.set(&path, now.node(&path)?)?;
        }
        tree.set(&self.common, Some(repository))?;
        if self.is_shared() {
            let worktrees = self.common.join("worktrees");
            tree.set(&worktrees, now.node(&worktrees)?)?;
            copy_checkout(objects, (&mut now, &self.common), (&mut tree, &self.common))?;
            copy_checkout(objects, (&mut source, &git), (&mut tree, &self.own))?;
            for path in ["commondir", "gitdir", "locked"].map(|name| self.own.join(name)) {
                tree.set(&path, now.node(&path)?)?;
            }
            // The copy's `HEAD` is this checkout's, and must not move the main one.
            if let Some((Node::Dir(old), Node::Dir(new))) =
                now.node(&self.common)?.zip(tree.node(&self.common)?)
            {
                let [old, new] = &[old, new].map(|dir| GitDirectory::new(objects, dir));
                if let Some((old, new)) =
                    Refs::open(old)?.zip(Refs::open(new)?.filter(Refs::is_reftable))
                {
                    let own = new
                        .differences(&old, [])?
                        .into_iter()
                        .filter(|name| !name.starts_with(b"refs/"));
                    let updates = own
                        .map(|name| old.get(&name).map(|value| (name, value)))
                        .collect::<Result<_>>()?;
                    edit(
                        objects,
                        &mut tree,
                        &self.common,
                        new.edits(&updates).unwrap_or_default(),
                    )?;
                }
            }
        }
        tree.tree()
    }

    /// `present`, with this checkout's own files, its branch and the objects from `snapshot`. Other
    /// checkouts keep theirs, and so the branch stays if one of them is on it.
    pub fn with_checkout_of(&self, objects: &Draft, snapshot: &Dir, present: &Dir) -> Result<Dir> {
        let [mut old, mut tree] = [snapshot, present].map(|tree| Editor::new(objects, *tree));
        let Some((Node::Dir(then), Node::Dir(now))) =
            old.node(&self.common)?.zip(tree.node(&self.common)?)
        else {
            return Ok(*present);
        };
        for path in [self.own.clone(), self.common.join("objects")] {
            tree.set(&path, old.node(&path)?)?;
        }
        let [then, now] = &[then, now].map(|dir| GitDirectory::new(objects, dir));
        let own = self.own.after(&self.common);
        let mut branch = then.branch_of(&own)?;
        for other in now.checkouts()?.iter().filter(|checkout| **checkout != own) {
            let theirs = now.branch_of(other)?;
            branch.take_if(|branch| Some(&*branch) == theirs.as_ref());
        }
        if let (Some(branch), Some(then), Some(now)) = (branch, Refs::open(then)?, Refs::open(now)?)
            && !then.agrees_on(&now, &branch)?
        {
            let updates = Updates::from([(branch.clone(), then.get(&branch)?)]);
            edit(objects, &mut tree, &self.common, now.edits(&updates).unwrap_or_default())?;
        }
        tree.tree()
    }
}

/// Gives one git directory the checkout of another, in place of its own.
fn copy_checkout(
    objects: &Draft,
    (from, source): (&mut Editor, &RelPath),
    (to, target): (&mut Editor, &RelPath),
) -> Result<()> {
    let mut paths = vec![RelPath::root().join("logs").join("HEAD")];
    for dir in [from.node(source)?, to.node(target)?].iter().flatten().filter_map(Node::as_dir) {
        let names =
            read_dir(objects, dir)?.into_iter().filter(|entry| is_per_checkout(&entry.name));
        paths.extend(names.map(|entry| RelPath::root().join(entry.name)));
    }
    paths
        .iter()
        .try_for_each(|path| to.set(&target.join_all(path), from.node(&source.join_all(path))?))
}

/// The config without what says that its checkout is elsewhere, or that it has none. `None` if it
/// says neither.
fn for_own_checkout(config: GitConfig) -> Option<Vec<u8>> {
    let places_checkout = |entry: &&sandkeep_git::Entry| {
        entry.section == "core"
            && (entry.key == "worktree"
                || entry.key == "bare" && entry.value.as_deref() != Some(b"false"))
    };
    config.entries().iter().find(places_checkout)?;
    let others = config.entries().iter().filter(|entry| !places_checkout(entry)).cloned();
    GitConfig::from_entries(others).ok().map(|config| config.to_bytes())
}
