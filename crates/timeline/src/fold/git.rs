//! The run's writes to repositories, whose refs and index go back together or not at all.

use std::collections::{BTreeMap, HashMap};

use sandkeep_tree::{Dir, Draft, Editor, Entry, Mtime, Node, PathSet, changes, lookup};
use sandkeep_types::{RelPath, Result};

use super::{Operation, Turn, Version, Write};
use crate::is_index_refresh;
use crate::repository::{Part, is_git_dir, is_position, stage_the_same};

/// A path at or within a git directory.
#[derive(Clone, Debug)]
pub struct GitFile {
    pub repository: RelPath,
    /// The earlier checkpoint had no such repository.
    pub is_in_new_repository: bool,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A ref, the index or the like: somebody who writes it moves the repository.
    Position,
    /// Logs and other state that follows those.
    Incidental,
    Object,
    /// It is merged like any of the user's files.
    Setting,
}

/// Gives each turn within a repository its [`GitFile`], and drops those that only refreshed an index.
pub fn classify(objects: &Draft, trees: [Dir; 2], writes: &mut Vec<Write>) -> Result<()> {
    let mut trees = trees.map(|tree| Editor::new(objects, tree));
    let mut known = HashMap::new();
    let mut telling = Vec::with_capacity(writes.len());
    for mut write in writes.drain(..) {
        if let Operation::Turn(turn) = &mut write.operation {
            let parent = turn.path.parent().unwrap_or_default();
            let repository = match known.get(&parent) {
                Some(repository) => repository,
                None => {
                    let repository = repository_of(&mut trees, &parent)?;
                    known.entry(parent).or_insert(repository)
                }
            };
            turn.git = repository.clone().map(|(repository, is_in_new_repository)| GitFile {
                role: role(turn, &repository),
                repository,
                is_in_new_repository,
            });
            if !turn.shared && turn.is_refresh(objects, turn.after.as_ref(), &turn.before)? {
                continue;
            }
        }
        telling.push(write);
    }
    *writes = telling;
    Ok(())
}

/// The git directory that holds `directory` or is it, and whether only the later tree has it.
fn repository_of(trees: &mut [Editor; 2], directory: &RelPath) -> Result<Option<(RelPath, bool)>> {
    let (mut at, mut names, mut found) = (RelPath::root(), directory.names(), None);
    loop {
        let [was_one, is_one] =
            [has_git_dir(&mut trees[0], &at)?, has_git_dir(&mut trees[1], &at)?];
        // A repository that is planted at the top must not change how the project merges.
        let is_repository = if at.is_root() {
            was_one && is_one
        } else {
            was_one || is_one || at.name() == b".git"
        };
        if is_repository {
            found = Some((at.clone(), !was_one));
        }
        match names.next() {
            Some(name) if !is_repository || Part::of(name) == Part::Submodules => {
                at = at.join(name)
            }
            _ => return Ok(found),
        }
    }
}

fn has_git_dir(tree: &mut Editor, path: &RelPath) -> Result<bool> {
    let mut entries = Vec::new();
    for name in ["HEAD", "commondir", "objects", "refs"] {
        let node = tree.node(&path.join(name))?;
        entries.extend(node.map(|node| Entry { name: name.as_bytes().into(), node }));
    }
    Ok(is_git_dir(&entries))
}

fn role(turn: &Turn, repository: &RelPath) -> Role {
    let inner = within(&turn.path, repository);
    let is_directory = |version: &Version| matches!(version, Version::Directory { .. });
    match Part::of(inner.names().next().unwrap_or_default()) {
        Part::Objects => Role::Object,
        Part::Settings => Role::Setting,
        _ if is_directory(&turn.before) || turn.after.as_ref().is_some_and(is_directory) => {
            Role::Incidental
        }
        _ if is_settled_position(&inner) => Role::Position,
        _ => Role::Incidental,
    }
}

/// A lock beside a ref moves nothing yet.
fn is_settled_position(inner: &RelPath) -> bool {
    is_position(inner) && !inner.name().ends_with(b".lock")
}

fn within(path: &RelPath, repository: &RelPath) -> RelPath {
    path.names().skip(repository.names().count()).fold(RelPath::root(), |at, name| at.join(name))
}

impl Turn {
    /// Whether this is a repository's index, and the two versions of it stage the same.
    pub fn is_refresh(&self, objects: &Draft, a: Option<&Version>, b: &Version) -> Result<bool> {
        let is_index = self.path.name() == b"index" && self.repository_it_moves().is_some();
        Ok(is_index && stage_the_same(objects, a.and_then(Version::leaf), b.leaf())?)
    }

    pub fn repository_it_moves(&self) -> Option<&RelPath> {
        let git = self.git.as_ref().filter(|git| git.role == Role::Position && !self.is_void());
        git.map(|git| &git.repository)
    }
}

/// The repositories in which, after the run had moved them, somebody else wrote a ref that the run
/// did not. `others` is the later checkpoint without the run's writes.
pub fn moved_afterwards<'a>(
    objects: &Draft,
    [base, others, present]: [Dir; 3],
    operations: impl Iterator<Item = &'a Operation>,
) -> Result<Vec<RelPath>> {
    // When the run first moved each. A deletion leaves no time.
    let mut first_moved = BTreeMap::<&RelPath, Option<Mtime>>::new();
    for operation in operations {
        if let Operation::Turn(turn) = operation
            && let Some(repository) = turn.repository_it_moves()
        {
            let time = turn.after.as_ref().and_then(Version::stamp).map(|stamp| stamp.mtime);
            let first = first_moved.entry(repository).or_default();
            *first = first.iter().copied().chain(time).min();
        }
    }
    let mut moved = Vec::new();
    for (repository, first) in first_moved {
        for change in changes(objects, [&base, &others], &PathSet(vec![repository.clone()]))? {
            let is_later = match &change.new {
                Some(Node::File(file)) => Some(file.mtime) > first,
                Some(_) => false,
                None => change.old.as_ref().is_some_and(|old| old.as_dir().is_none()),
            };
            if is_later
                && is_settled_position(&within(&change.path, repository))
                && lookup(objects, &present, &change.path)? == change.new
                && !is_index_refresh(objects, &change)?
            {
                moved.push(repository.clone());
                break;
            }
        }
    }
    Ok(moved)
}
