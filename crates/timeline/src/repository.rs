//! What the files of a git directory are to a merge.

pub(crate) use sandkeep_protect::is_git_dir;

use std::collections::BTreeSet;

use sandkeep_git::{Refs, merge_indexes, staged_digest};
use sandkeep_tree::{
    Dir, Draft, Editor, File, Holds, Node, ObjectSource, PathSet, TreeChange, align, changes,
    read_dir, read_file, write_file,
};
use sandkeep_types::{RelPath, Result};

/// A larger index is not read, and any change to it counts as staging.
const MAX_INDEX: u64 = 32 << 20;

/// What a path within a git directory is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Objects,
    /// Repositories of their own.
    Submodules,
    /// Files that the user keeps, which no git command moves along with a branch.
    Settings,
    /// A loose ref, by its name.
    Ref(RelPath),
    /// The log of that ref.
    RefLog(RelPath),
    /// `packed-refs`, a reftable, or the directory of loose refs.
    RefFiles,
    /// The state of the checkout whose own files are in this directory. To write a *position*, such
    /// as `HEAD` or the index, moves the checkout. The rest follows those.
    Checkout {
        directory: RelPath,
        is_position: bool,
    },
}

impl Place {
    pub fn of(path: &RelPath) -> Self {
        let names: Vec<_> = path.names().collect();
        let joined = |names: &[&[u8]]| names.iter().fold(RelPath::root(), |at, name| at.join(name));
        match &*names {
            [b"objects" | b"lfs", ..] => Self::Objects,
            [b"modules", ..] => Self::Submodules,
            // Git lists the refs there for a web server, at each repack.
            [b"info", b"refs"] => Self::Checkout { directory: RelPath::root(), is_position: false },
            [b"config" | b"config.worktree" | b"description" | b"hooks" | b"info", ..] => {
                Self::Settings
            }
            [b"refs", _, ..] => Self::Ref(path.clone()),
            [b"logs", name @ ..] if matches!(name, [b"refs", _, ..]) => Self::RefLog(joined(name)),
            [b"refs" | b"packed-refs" | b"reftable", ..] => Self::RefFiles,
            names => {
                let is_linked = matches!(names, [b"worktrees", _, ..]);
                let (directory, rest) = names.split_at(if is_linked { 2 } else { 0 });
                Self::Checkout { directory: joined(directory), is_position: is_position(rest) }
            }
        }
    }
}

fn is_position(names: &[&[u8]]) -> bool {
    match names {
        [.., name] if name.ends_with(b".lock") => false,
        [b"refs" | b"reftable" | b"rebase-merge" | b"rebase-apply" | b"sequencer", ..] => true,
        [name] if is_incidental(name) => false,
        [name] => matches!(*name, b"index" | b"shallow") || name.ends_with(b"HEAD"),
        _ => false,
    }
}

/// What differs between two states of a git directory. A refresh of an index does not count.
#[derive(Default)]
pub(crate) struct Moves {
    /// The files that hold refs.
    pub ref_files: Vec<RelPath>,
    /// The checkouts that were switched, or in which a merge or the like began or ended.
    pub checkouts: BTreeSet<RelPath>,
    /// Those that stage something else.
    pub indexes: BTreeSet<RelPath>,
    /// Those in which anything differs, if only a log.
    pub touched: BTreeSet<RelPath>,
}

impl Moves {
    pub fn between(source: &dyn ObjectSource, dirs: [&Dir; 2]) -> Result<Self> {
        let (mut moves, [old, new]) = (Self::default(), dirs.map(|dir| read_dir(source, dir)));
        let (old, new) = (old?, new?);
        let differing = align([&old, &new])
            .filter(|(_, [old, new])| old != new)
            .map(|(name, _)| RelPath::root().join(name));
        let paths = PathSet(
            differing
                .filter(|path| !matches!(Place::of(path), Place::Objects | Place::Submodules))
                .collect(),
        );
        for change in if paths.0.is_empty() { Vec::new() } else { changes(source, dirs, &paths)? } {
            match Place::of(&change.path) {
                Place::Ref(_) | Place::RefFiles => moves.ref_files.push(change.path),
                // An older stash is named only by this log.
                Place::RefLog(name) if name.as_bytes() == sandkeep_git::STASH => {
                    moves.ref_files.push(change.path)
                }
                Place::Checkout { directory, is_position } => {
                    if is_position && change.path.name() != b"index" {
                        moves.checkouts.insert(directory.clone());
                    } else if is_position && !is_index_refresh(source, &change)? {
                        moves.indexes.insert(directory.clone());
                    }
                    moves.touched.insert(directory);
                }
                _ => {}
            }
        }
        Ok(moves)
    }

    pub fn positions(&self) -> BTreeSet<RelPath> {
        &self.checkouts | &self.indexes
    }

    /// Returns the names that differ. In a reftable, the main checkout's `HEAD` is one of them.
    pub fn add_refs(&mut self, old: &Refs, new: &Refs) -> Result<BTreeSet<Vec<u8>>> {
        let names = old.differences(new, self.ref_files.iter().map(RelPath::as_bytes))?;
        if names.iter().any(|name| !name.starts_with(b"refs/") && !is_incidental(name)) {
            self.checkouts.insert(RelPath::root());
        }
        Ok(names)
    }
}

/// The git directory that `path` lies in, or is, going by its name. A bare repository counts only
/// as a root, since in a workspace it is mostly the data of a test.
pub fn git_dir_of(path: &RelPath) -> Option<RelPath> {
    let depth = path.names().position(|name| {
        name == b".git" || path.is_outside() && (name.ends_with(b".git") || name == b".bare")
    })?;
    Some(path.names().take(depth + 1).fold(RelPath::root(), |dir, name| dir.join(name)))
}

/// Whether `change` is git noting new file times in an index, as `git status` does.
pub fn is_index_refresh(source: &dyn ObjectSource, change: &TreeChange) -> Result<bool> {
    if change.path.name() != b"index" {
        return Ok(false);
    }
    stage_the_same(source, change.old.as_ref(), change.new.as_ref())
}

pub(crate) fn stage_the_same(
    source: &dyn ObjectSource,
    old: Option<&Node>,
    new: Option<&Node>,
) -> Result<bool> {
    let staged = |node: Option<&Node>| match node {
        Some(Node::File(file)) if file.size <= MAX_INDEX => {
            read_file(source, file).map(|bytes| staged_digest(&bytes))
        }
        _ => Ok(None),
    };
    let old = staged(old)?;
    Ok(old.is_some() && old == staged(new)?)
}

/// The index of ours with what theirs stages differently from the base. `None` if they conflict.
pub(crate) fn merge_index(
    objects: &Draft,
    sides: [Option<&Node>; 3],
) -> Result<Option<Option<Node>>> {
    if stage_the_same(objects, sides[0], sides[1])? {
        return Ok(Some(sides[2].cloned()));
    }
    let (Some([base, ours, theirs]), Some(Node::File(file))) =
        (small_files(objects, sides, MAX_INDEX)?, sides[1])
    else {
        return Ok(None);
    };
    let Some(index) = merge_indexes([&base, &ours, &theirs]) else { return Ok(None) };
    let (content, size) = write_file(objects, &*index, 0)?;
    Ok(Some(Some(Node::File(File { content, size, ..*file }))))
}

/// No file is an empty one. `None` if one is something else, or larger than `limit`.
pub(crate) fn small_files(
    objects: &Draft,
    sides: [Option<&Node>; 3],
    limit: u64,
) -> Result<Option<[Vec<u8>; 3]>> {
    let mut all = <[Vec<u8>; 3]>::default();
    for (text, side) in all.iter_mut().zip(sides) {
        match side {
            None => {}
            Some(Node::File(file)) if file.size <= limit => *text = read_file(objects, file)?,
            Some(_) => return Ok(None),
        }
    }
    Ok(Some(all))
}

/// Whether anyone committed, staged, switched or the like between two states of a git directory.
/// What an editor does in the background, fetching and refreshing, does not count.
pub(crate) fn has_moved(source: &dyn ObjectSource, trees: [&Dir; 2]) -> Result<bool> {
    let moves = Moves::between(source, trees)?;
    Ok(!moves.positions().is_empty()
        || moves.ref_files.iter().any(|path| !is_incidental(path.as_bytes())))
}

/// Whether the ref `name` is one that an editor moves in the background, or git as a note to itself.
pub(crate) fn is_incidental(name: &[u8]) -> bool {
    name.starts_with(b"refs/remotes")
        || name.starts_with(b"refs/prefetch")
        || matches!(name, b"FETCH_HEAD" | b"ORIG_HEAD" | b"AUTO_MERGE")
}

/// `wanted` without the lock files that it would bring into a git directory of `present`. The git
/// that held one has long ended, and every other would stop at it.
pub fn without_new_locks(objects: &Draft, present: &Dir, wanted: Dir) -> Result<Dir> {
    let mut editor = Editor::new(objects, wanted);
    let mut pending = vec![(RelPath::root(), Some(*present), wanted, false)];
    while let Some((path, old, new, in_git)) = pending.pop() {
        let (old, new) = (
            old.map(|dir| read_dir(objects, &dir)).transpose()?.unwrap_or_default(),
            read_dir(objects, &new)?,
        );
        let in_git = in_git || is_git_dir(&new) && !path.is_root();
        for (name, nodes) in align([&old, &new]).filter(|(_, [old, new])| old != new) {
            match nodes {
                [old, Some(Node::Dir(new))] if in_git || new.holds.has(Holds::GIT) => {
                    // Some keep their checkouts inside a bare repository.
                    let in_git = in_git
                        && sandkeep_tree::lookup(objects, new, &RelPath::root().join(".git"))?
                            .is_none();
                    pending.push((
                        path.join(name),
                        old.and_then(Node::as_dir).copied(),
                        *new,
                        in_git,
                    ));
                }
                [old, Some(Node::File(_))]
                    if in_git && (name.ends_with(b".lock") || name == b"gc.pid") =>
                {
                    editor.set(&path.join(name), old.cloned())?
                }
                _ => {}
            }
        }
    }
    editor.tree()
}

#[cfg(test)]
mod tests {
    use sandkeep_protect::gitlinks;
    use sandkeep_tree::{Draft, File, read_dir};

    use super::*;
    use crate::testing::{index, tree};

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn only_what_somebody_did_moves_a_repository() {
        let moves = "HEAD MERGE_HEAD index packed-refs shallow refs/tags/a reftable/a rebase-merge/a \
            rebase-apply/a sequencer/a logs/refs/stash worktrees/w/HEAD";
        let stays = "FETCH_HEAD refs/remotes/o/a refs/prefetch/a logs/HEAD config objects/a \
            ORIG_HEAD info/refs worktrees/w/FETCH_HEAD";
        let objects = Draft::default();
        for (names, expected) in [(moves, true), (stays, false)] {
            for name in names.split(' ') {
                let trees =
                    ["z=1".into(), format!("{name}=1 z=2")].map(|text| tree(&objects, &text));
                assert_eq!(has_moved(&objects, trees.each_ref()).unwrap(), expected, "{name}");
            }
        }
    }

    #[test]
    fn a_git_directory_is_known_by_its_name_or_its_entries() {
        assert_eq!(git_dir_of(&path("a/.git/b/.git/c")), Some(path("a/.git")));
        assert_eq!(git_dir_of(&path("a/b")), None);
        let objects = Draft::default();
        let is_one = |text| is_git_dir(&read_dir(&objects, &tree(&objects, text)).unwrap());
        assert!(is_one("HEAD=a commondir=b") && is_one("HEAD=a objects/ refs/"));
        assert!(!is_one("HEAD=a objects/") && !is_one("HEAD=a refs/") && !is_one("commondir=b"));
    }

    #[test]
    fn an_index_is_read_up_to_its_limit_and_new_times_in_it_stage_nothing() {
        let objects = Draft::default();
        let old = index(&objects, 1, 1);
        let is_refresh = |name, new| {
            let [old, new] = [old, new].map(|file| Some(Node::File(file)));
            is_index_refresh(&objects, &TreeChange { path: path(name), old, new }).unwrap()
        };
        let later = index(&objects, 1, 2);
        assert!(is_refresh(".git/index", later) && !is_refresh(".git/other", later));
        assert!(!is_refresh(".git/index", index(&objects, 2, 1)));
        assert_eq!(gitlinks(&objects, &old).unwrap(), Some(vec![path("part")]));

        let large = File { size: (32 << 20) + 1, ..later };
        assert!(!is_refresh(".git/index", large));
        assert_eq!(gitlinks(&objects, &large).unwrap(), None);
    }
}
