//! What the files of a git directory are to a merge.

use std::ops::ControlFlow;

use sandkeep_git::staged_digest;
pub(crate) use sandkeep_protect::is_git_dir;
use sandkeep_tree::{Change, Dir, Node, PathSet, Source, diff, read_file};
use sandkeep_types::{RelPath, Result};

/// A larger index is not read, and any change to it counts as staging.
const MAX_INDEX: u64 = 32 << 20;

/// The role of an entry at the top of a git directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    Objects,
    /// Repositories of their own.
    Submodules,
    /// Files that the user keeps, which no git command moves along with a branch.
    Settings,
    /// Refs, the index, logs and operations in progress. They make sense only together.
    State,
}

impl Part {
    pub fn of(name: &[u8]) -> Self {
        match name {
            b"objects" | b"lfs" => Self::Objects,
            b"modules" => Self::Submodules,
            b"config" | b"config.worktree" | b"description" | b"hooks" | b"info" => Self::Settings,
            _ => Self::State,
        }
    }
}

/// The `.git` directory that `path` lies in, or is.
pub fn git_dir_of(path: &RelPath) -> Option<RelPath> {
    let depth = path.names().position(|name| name == b".git")?;
    Some(path.names().take(depth + 1).fold(RelPath::root(), |dir, name| dir.join(name)))
}

/// Whether `change` is git noting new file times in an index, as `git status` does.
pub fn is_index_refresh(source: &dyn Source, change: &Change) -> Result<bool> {
    if change.path.name() != b"index" {
        return Ok(false);
    }
    stage_the_same(source, change.old.as_ref(), change.new.as_ref())
}

pub(crate) fn stage_the_same(
    source: &dyn Source,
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

/// Whether anyone committed, staged, switched or the like between two states of a git directory.
/// What an editor does in the background, fetching and refreshing, does not count.
pub(crate) fn has_moved(source: &dyn Source, trees: [&Dir; 2]) -> Result<bool> {
    let mut moved = false;
    diff(source, trees, &PathSet::ALL, None, &mut |change| {
        moved = is_position(&change.path) && !is_index_refresh(source, &change)?;
        Ok(if moved { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(moved)
}

pub(crate) fn is_position(path: &RelPath) -> bool {
    let names: Vec<_> = path.names().collect();
    let names = if let [b"worktrees", _, rest @ ..] = &*names { rest } else { &names };
    match names {
        [b"refs", b"remotes" | b"prefetch", ..] | [b"FETCH_HEAD"] => false,
        [b"refs" | b"reftable" | b"rebase-merge" | b"rebase-apply" | b"sequencer", ..] => true,
        // An older stash is named only by this log.
        [b"logs", b"refs", b"stash"] => true,
        [name] => {
            matches!(*name, b"index" | b"packed-refs" | b"shallow") || name.ends_with(b"HEAD")
        }
        _ => false,
    }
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
        let moves = "HEAD ORIG_HEAD index packed-refs shallow refs/tags/a reftable/a rebase-merge/a \
            rebase-apply/a sequencer/a logs/refs/stash worktrees/w/HEAD";
        let stays = "FETCH_HEAD refs/remotes/o/a refs/prefetch/a logs/HEAD config objects/a \
            worktrees/w/FETCH_HEAD";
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
            is_index_refresh(&objects, &Change { path: path(name), old, new }).unwrap()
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
