//! The run's writes to repositories, in which a checkout and its branch go back together or not at all.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sandkeep_git::{STASH_LOG, merge_stashes};
use sandkeep_tree::{
    Dir, Draft, Editor, Entry, File, Mtime, Node, PathSet, changes, lookup, write_file,
};
use sandkeep_types::{MAX_TEXT, RelPath, Result};

use super::{Operation, Stint, Version, Write};
use crate::git_directory::GitDirectory;
use crate::is_index_refresh;
use crate::repository::{
    Place, is_git_dir, is_incidental, merge_index, small_files, stage_the_same,
};

/// A path at or within a git directory.
#[derive(Clone, Debug)]
pub struct GitFile {
    pub repository: RelPath,
    /// The earlier checkpoint had no such repository.
    pub is_in_new_repository: bool,
    pub role: Role,
    /// What it goes back with, or stays with: a ref's own file, a checkout's `HEAD`, or the whole
    /// repository.
    pub part: RelPath,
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

/// Gives each stint within a repository its [`GitFile`], and drops those that only refreshed an index.
pub fn classify(objects: &Draft, trees: [Dir; 2], writes: &mut Vec<Write>) -> Result<()> {
    let mut trees = trees.map(|tree| Editor::new(objects, tree));
    let mut known = HashMap::new();
    let mut telling = Vec::with_capacity(writes.len());
    for mut write in writes.drain(..) {
        if let Operation::Stint(stint) = &mut write.operation {
            let parent = stint.path.parent().unwrap_or_default();
            let repository = match known.get(&parent) {
                Some(repository) => repository,
                None => {
                    let repository = repository_of(&mut trees, &parent)?;
                    known.entry(parent).or_insert(repository)
                }
            };
            stint.git = repository
                .clone()
                .map(|(repository, is_new)| GitFile::of(stint, repository, is_new));
            if !stint.shared && stint.is_refresh(objects, stint.after.as_ref(), &stint.before)? {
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
            Some(name) if !is_repository || name == b"modules" => at = at.join(name),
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

impl GitFile {
    fn of(stint: &Stint, repository: RelPath, is_in_new_repository: bool) -> Self {
        let (mut role, part) = role_and_part(&stint.path, &repository);
        let is_directory = |version: &Version| matches!(version, Version::Directory(_));
        if role == Role::Position
            && (is_directory(&stint.before) || stint.after.as_ref().is_some_and(is_directory))
        {
            role = Role::Incidental;
        }
        let part = if is_in_new_repository { repository.clone() } else { part };
        Self { repository, is_in_new_repository, role, part }
    }
}

fn role_and_part(path: &RelPath, repository: &RelPath) -> (Role, RelPath) {
    // A lock beside a ref moves nothing yet.
    let role = |moves: bool| {
        if moves && !path.name().ends_with(b".lock") { Role::Position } else { Role::Incidental }
    };
    match Place::of(&path.after(repository)) {
        Place::Objects => (Role::Object, repository.clone()),
        Place::Settings => (Role::Setting, repository.clone()),
        Place::Ref(name) => (role(!is_incidental(name.as_bytes())), path.clone()),
        Place::RefLog(name) => {
            (role(name.as_bytes() == sandkeep_git::STASH), repository.join_all(&name))
        }
        Place::RefFiles | Place::Submodules => (role(true), repository.clone()),
        Place::Checkout { directory, is_position } => {
            (role(is_position), repository.join_all(&directory).join("HEAD"))
        }
    }
}

impl Stint {
    /// Whether this is a repository's index, and the two versions of it stage the same.
    pub fn is_refresh(&self, objects: &Draft, a: Option<&Version>, b: &Version) -> Result<bool> {
        let is_index = self.path.name() == b"index" && self.part_it_moves().is_some();
        Ok(is_index && stage_the_same(objects, a.and_then(Version::leaf), b.leaf())?)
    }

    /// For an index or the stash, what to put in place of `now` to take back only this stint's entries.
    /// `None` if that cannot be done.
    pub fn without_own_entries(&self, objects: &Draft, now: &Version) -> Result<Option<Version>> {
        let (Some(git), Some(after), false) = (self.part_it_moves(), &self.after, self.shared)
        else {
            return Ok(None);
        };
        let sides = [after, now, &self.before];
        let version = |node: Option<Node>| node.map_or(Version::Absent, Version::Leaf);
        let inner = self.path.after(&git.repository);
        if inner.as_bytes() == sandkeep_git::STASH {
            // The caller has it follow the log.
            return Ok(now.leaf().is_some().then(|| now.clone()));
        }
        if sides.iter().any(|side| !matches!(side, Version::Absent | Version::Leaf(_))) {
            return Ok(None);
        }
        let sides = sides.map(Version::leaf);
        if self.path.name() == b"index" && !git.is_in_new_repository {
            return Ok(merge_index(objects, sides)?.map(version));
        }
        let (STASH_LOG, Some(Node::File(file))) = (inner.as_bytes(), sides[1]) else {
            return Ok(None);
        };
        let Some([base, ours, theirs]) = small_files(objects, sides, MAX_TEXT)? else {
            return Ok(None);
        };
        let (content, size) = write_file(objects, &*merge_stashes([&base, &ours, &theirs]).0, 0)?;
        Ok(Some(Version::Leaf(Node::File(File { content, size, ..*file }))))
    }

    pub fn part_it_moves(&self) -> Option<&GitFile> {
        self.git.as_ref().filter(|git| git.role == Role::Position && !self.is_void())
    }
}

/// The parts that must stay as they are: `moved`, which somebody else wrote after the run did, the
/// checkouts in which they wrote another file afterwards, and what goes with those. `others` is the
/// later checkpoint without the run's writes.
pub fn kept(
    objects: &Draft,
    [base, others, present]: [Dir; 3],
    stints: &[&Stint],
    mut moved: BTreeSet<RelPath>,
) -> Result<BTreeSet<RelPath>> {
    // When the run first moved each. A deletion leaves no time.
    let mut first_moved = BTreeMap::<(&RelPath, bool), Option<Mtime>>::new();
    for stint in stints {
        if let Some(git) = stint.part_it_moves() {
            let time = stint.after.as_ref().and_then(Version::stamp).map(|stamp| stamp.mtime);
            let first = first_moved.entry((&git.repository, git.is_in_new_repository)).or_default();
            *first = first.iter().copied().chain(time).min();
        }
    }
    for ((repository, is_new), first) in first_moved {
        for change in changes(objects, [&base, &others], &PathSet(vec![repository.clone()]))? {
            let is_later = match &change.new {
                Some(Node::File(file)) => Some(file.mtime) > first,
                Some(_) => false,
                None => change.old.as_ref().is_some_and(|old| old.as_dir().is_none()),
            };
            let (role, part) = role_and_part(&change.path, repository);
            if is_later
                && role == Role::Position
                && (is_new || part.name() == b"HEAD")
                && lookup(objects, &present, &change.path)? == change.new
                && (change.path.name() != b"index"
                    || is_new && !is_index_refresh(objects, &change)?)
            {
                moved.insert(if is_new { repository.clone() } else { part });
            }
        }
        let Some(Node::Dir(dir)) = lookup(objects, &present, repository)? else { continue };
        let now = GitDirectory::new(objects, dir);
        for checkout in now.checkouts()? {
            let Some(branch) = now.branch_of(&checkout)?.and_then(|name| RelPath::new(name).ok())
            else {
                continue;
            };
            let mut both =
                vec![repository.join_all(&checkout).join("HEAD"), repository.join_all(&branch)];
            if both.iter().any(|part| moved.contains(part)) {
                // A reftable's files have all the refs in them.
                both.extend(
                    now.node(&RelPath::root().join("reftable"))?.map(|_| repository.clone()),
                );
                moved.extend(both);
            }
        }
    }
    Ok(moved)
}
