//! The three-way merge of trees, by which every restore, undo and apply finds its target.

mod databases;
mod files;
mod refs;

pub(crate) use self::files::{Syntax, merge_files, pick};

use std::collections::BTreeMap;

use sandkeep_tree::{
    Dir, Draft, Editor, Entry, Holds, Metadata, Node, PathSet, Skip, align_known, find, lookup,
    read_dir, roots_beneath, write_dir,
};
use sandkeep_types::{RelPath, Result};
use serde::{Deserialize, Serialize};

use self::refs::RefPlan;
use crate::Mark;
use crate::database::is_database_directory;
use crate::repository::{Place, git_dir_of, has_moved, is_git_dir, merge_index};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    /// Text merges by line, a database as one, and a repository by its refs.
    Revert,
    /// Text merges by line, within a repository too.
    Text,
    /// Each entry is one side's, whatever it is.
    Plain,
}

#[derive(Clone, Copy)]
pub struct MergeRules<'a> {
    pub style: Style,
    pub paths: &'a PathSet,
    /// These stay as they are in ours, with all beneath them.
    pub except: Option<&'a dyn Fn(&RelPath) -> bool>,
    /// On a conflict, theirs wins.
    pub force: bool,
    /// A ref of theirs that cannot move becomes a branch beneath this name.
    pub rescue: Option<&'a str>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MergeNotes {
    pub conflicts: Vec<RelPath>,
    /// Git directories in which a ref or a checkout stays, because it has moved since the base.
    pub kept_repositories: Vec<RelPath>,
    /// The refs and indexes that stay in those, where they can be told.
    pub kept_refs: Vec<RelPath>,
    /// Paths that should change, but one side's content was never captured.
    pub not_covered: Vec<RelPath>,
    /// Those of them that the user excluded, and that are no longer in their place.
    pub displaced: Vec<RelPath>,
    pub deletes_a_directory: bool,
    /// Build caches and excluded paths that a run wrote to.
    pub left_out: Vec<RelPath>,
    /// The branches that [`MergeRules::rescue`] has made.
    pub rescued: Vec<RelPath>,
}

/// `ours` with the changes that lead from `base` to `theirs`. What `ours` did not capture stays.
pub fn merge(
    objects: &Draft,
    [base, ours, theirs]: [&Dir; 3],
    rules: MergeRules,
    notes: &mut MergeNotes,
) -> Result<Dir> {
    let zone = match rules.style {
        Style::Revert => Zone::Work,
        Style::Text => Zone::Text,
        Style::Plain => Zone::Plain,
    };
    let kept_before = notes.kept_refs.len();
    let mut merger = Merger { objects, rules, notes };
    let merged = merger.dirs(&RelPath::root(), [Some(base), Some(ours), Some(theirs)], zone)?;
    // A linked worktree that somebody has worked in would keep its index, and lose its files.
    let is_worktree = |dir: &RelPath| {
        dir.parent().is_some_and(|it| it.name() == b"worktrees" && git_dir_of(&it) == it.parent())
    };
    for worktree in
        notes.kept_refs.iter().skip(kept_before).filter_map(RelPath::parent).filter(is_worktree)
    {
        if lookup(objects, theirs, &worktree)?.is_none()
            && lookup(objects, base, &worktree)?.is_some()
        {
            notes.conflicts.push(worktree);
        }
    }
    Ok(merged.unwrap_or(*ours))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Zone {
    /// The user's files, among which repositories are looked for.
    Work,
    Text,
    Plain,
    /// What the user keeps in a git directory.
    Settings,
    /// A repository's objects: none is deleted. With `refill`, all of theirs come back.
    Objects {
        refill: bool,
    },
    /// The state of a repository that nobody has moved: what else differs in ours is incidental.
    State,
}

/// What becomes of a repository's refs and index.
enum Fate {
    /// It is in all three trees.
    ByRef(RefPlan),
    Stay,
    Move,
    /// They move, to where they no longer make a repository.
    Go,
}

struct Merger<'a> {
    objects: &'a Draft<'a>,
    rules: MergeRules<'a>,
    notes: &'a mut MergeNotes,
}

type Sides<'a, T> = [Option<&'a T>; 3];

fn holds(node: Option<&Node>, wanted: Holds) -> bool {
    node.and_then(Node::as_dir).is_some_and(|dir| dir.holds.has(wanted))
}

/// [`merge`], for the two trees of a piece that has `marks`. A contested path that would change is a
/// conflict.
pub fn merge_marked(
    objects: &Draft,
    sides: [&Dir; 3],
    marks: &Dir,
    rules: MergeRules,
    notes: &mut MergeNotes,
) -> Result<Dir> {
    let merged = merge(objects, sides, rules, notes)?;
    let [mut ours, mut merged] = [*sides[1], merged].map(|tree| Editor::new(objects, tree));
    for (path, mark) in Mark::read(objects, marks)? {
        if !rules.paths.touches(&path) || rules.except.is_some_and(|except| except(&path)) {
            continue;
        }
        match mark {
            Mark::LeftOut => notes.left_out.push(path),
            Mark::NotCovered => notes.not_covered.push(path),
            Mark::KeptRepository => notes.kept_repositories.extend(path.parent()),
            Mark::Contested => {
                let node = ours.node(&path)?;
                if !Node::alike(node.as_ref(), merged.node(&path)?.as_ref()) {
                    if !rules.force {
                        merged.set(&path, node)?;
                    }
                    notes.conflicts.push(path);
                }
            }
        }
    }
    merged.tree()
}

impl Merger<'_> {
    fn is_excepted(&self, path: &RelPath) -> bool {
        self.rules.except.is_some_and(|except| except(path))
    }

    fn node(&mut self, path: &RelPath, sides: Sides<Node>, zone: Zone) -> Result<Option<Node>> {
        let kept = sides[1].cloned();
        // A socket cannot be made again, and gives way only to something else.
        let sides = sides.map(|side| side.filter(|node| **node != Node::Skipped(Skip::Special)));
        let [base, ours, theirs] = sides;
        let refill = zone == Zone::Objects { refill: true };
        if ours == theirs
            || (base == theirs && !refill)
            || !self.rules.paths.touches(path)
            || self.is_excepted(path)
        {
            return Ok(kept);
        }
        if sides.iter().flatten().any(|node| node.is_uncaptured()) {
            let is_known = |node: &Node| *node != Node::Skipped(Skip::Elsewhere);
            if theirs.is_some_and(|node| !node.is_uncaptured() || ours.is_none())
                && base.into_iter().chain(theirs).all(is_known)
            {
                for node in theirs.into_iter().cloned() {
                    let roots = roots_beneath(self.objects, path.clone(), node)?;
                    self.notes.not_covered.extend(roots.into_iter().map(|(path, _)| path));
                }
            }
            if ours.is_none() && theirs == Some(&Node::Skipped(Skip::Configured)) {
                self.notes.displaced.push(path.clone());
            }
            return Ok(kept);
        }
        let covered = self.rules.paths.covers(path);
        let has_git = zone == Zone::Work && (holds(ours, Holds::GIT) || path.name() == b".git");
        let needs_look = has_git
            || sides.iter().any(|side| side.and_then(Node::as_dir).is_some_and(Dir::is_partial))
            || matches!(zone, Zone::Objects { .. })
            || self.rules.except.is_some()
            || holds(ours, Holds::SKIPPED)
            || holds(theirs, Holds::SKIPPED);
        self.notes.deletes_a_directory |=
            theirs.is_none() && ours.is_some_and(|n| n.as_dir().is_some());
        if base == ours && covered && !needs_look {
            return Ok(theirs.cloned().or(kept.filter(|_| ours.is_none())));
        }

        let dirs = sides.map(|side| side.and_then(Node::as_dir));
        let is_leaf = |node: Option<&Node>| node.is_some_and(|node| node.as_dir().is_none());
        match (is_leaf(ours), is_leaf(theirs)) {
            (false, false) if dirs != [None; 3] => {
                Ok(self.dirs(path, dirs, zone)?.map(Node::Dir).or(kept.filter(|_| ours.is_none())))
            }
            (true, false) if dirs[2].is_some() && Node::alike(base, ours) => {
                Ok(self.dirs(path, [None, None, dirs[2]], zone)?.map(Node::Dir).or(kept))
            }
            _ if !covered => Ok(kept),
            // Ours has replaced the directory, and so has deleted all that theirs would.
            (true, false) if dirs[0].is_some() && dirs[2].is_some() => {
                let earlier = self.notes.conflicts.len();
                let left = self.dirs(path, dirs, zone)?;
                let inside = self.notes.conflicts.drain(earlier..).count();
                Ok(if left.is_none() && inside == 0 { kept } else { self.conflict(path, sides) })
            }
            (false, true) if dirs[0].is_some() && dirs[1].is_some() => {
                match self.dirs(path, dirs, zone)? {
                    None => Ok(theirs.cloned()),
                    Some(_) if base == ours && holds(ours, Holds::SKIPPED) => Ok(theirs.cloned()),
                    Some(_) => Ok(self.conflict(path, sides)),
                }
            }
            _ => self.leaf(path, sides, zone),
        }
    }

    fn leaf(&mut self, path: &RelPath, sides: Sides<Node>, zone: Zone) -> Result<Option<Node>> {
        let [base, ours, theirs] = sides;
        if matches!(zone, Zone::Objects { .. }) && (ours.is_none() || theirs.is_none()) {
            return Ok(ours.or(theirs).cloned());
        }
        if base == ours {
            return Ok(theirs.cloned());
        }
        if Node::alike(base, theirs) || Node::alike(ours, theirs) {
            return Ok(ours.cloned());
        }
        // An indexer or a later release may have noted attributes, which is no reason to keep a file.
        let bare = |node: Option<&Node>| node.map(|node| node.with_attributes(None));
        if Node::alike(base, ours)
            || theirs.is_none() && Node::alike(bare(base).as_ref(), bare(ours).as_ref())
        {
            return Ok(theirs.cloned());
        }
        if zone == Zone::State && path.name() == b"index" {
            return Ok(merge_index(self.objects, sides)?.unwrap_or(ours.cloned()));
        }
        if zone == Zone::State || zone == Zone::Settings && path.as_bytes().ends_with(b"/info/refs")
        {
            return Ok(ours.cloned());
        }
        let syntax = match zone {
            Zone::Text if path.name() == b"config" && git_dir_of(path).is_some() => {
                Syntax::GitConfig
            }
            Zone::Work | Zone::Text => Syntax::Lines,
            Zone::Settings if path.name() == b"config" => Syntax::GitConfig,
            _ => Syntax::Binary,
        };
        if let [Some(Node::File(base)), Some(Node::File(ours)), Some(Node::File(theirs))] = sides
            && let Some(file) = merge_files(self.objects, [base, ours, theirs], syntax)?
        {
            return Ok(Some(Node::File(file)));
        }
        Ok(self.conflict(path, sides))
    }

    fn conflict(&mut self, path: &RelPath, [_, ours, theirs]: Sides<Node>) -> Option<Node> {
        self.notes.conflicts.push(path.clone());
        if self.rules.force { theirs } else { ours }.cloned()
    }

    fn dirs(&mut self, path: &RelPath, sides: Sides<Dir>, zone: Zone) -> Result<Option<Dir>> {
        let [base, ours, theirs] = sides.map(|side| match side {
            Some(dir) => read_dir(self.objects, dir),
            None => Ok(Vec::new()),
        });
        let listings = [&*base?, &*ours?, &*theirs?];
        let is_repository = zone == Zone::Work
            && (path.name() == b".git" || listings.iter().any(|entries| is_git_dir(entries)))
            // A repository that is planted at the top must not change how the project merges.
            && (!path.is_root() || listings.iter().all(|entries| is_git_dir(entries))) && !sides.iter().flatten().any(|dir| dir.is_partial());
        let fate = is_repository.then(|| self.fate(path, sides, listings)).transpose()?;
        let mut decided = BTreeMap::new();
        // Objects that an earlier undo left are of no use without their repository, and would keep its directory.
        if matches!(fate, Some(Fate::Go))
            && sides[2].is_none()
            && is_git_dir(listings[0])
            && self.rules.except.is_none()
            && !holds(find(listings[1], b"objects"), Holds::SKIPPED)
        {
            decided.insert(b"objects"[..].into(), None);
        }
        if zone == Zone::Work && !is_repository {
            if let [Some(base), Some(ours), Some(theirs)] = sides
                && !path.is_root()
                && listings.iter().all(|entries| is_database_directory(entries))
                && let Some(whole) = self.database_directory(path, [base, ours, theirs])?
            {
                return Ok(Some(whole));
            }
            decided = self.sqlite_files(path, listings)?;
        }

        let mut entries = Vec::new();
        for (name, nodes) in align_known(sides, listings) {
            let zone = match &fate {
                None if name == b"info" && matches!(zone, Zone::Objects { .. }) => {
                    Some(Zone::State)
                }
                None => Some(zone),
                // The user removed it, or has made it their own.
                Some(Fate::Stay) if sides[1].is_none() || sides[2].is_none() => None,
                Some(fate) => fate.zone_of(name),
            };
            let node = match (decided.remove(name), zone) {
                (Some(node), _) => node,
                (None, Some(zone)) if nodes[1] != nodes[2] => {
                    self.node(&path.join(name), nodes, zone)?
                }
                _ => nodes[1].cloned(),
            };
            // What ours does not know of stays unknown.
            let node = node.filter(|_| find(listings[1], name).is_some() || nodes[1].is_none());
            entries.extend(node.map(|node| Entry { name: name.into(), node }));
        }

        let [_, ours, theirs] = sides;
        let covered = self.rules.paths.covers(path);
        // A directory that was made only to hold the named paths goes with them.
        let was_emptied = !listings[1].is_empty() && theirs.is_none();
        let exists = pick(sides.map(|side| side.is_some())).filter(|_| covered || was_emptied);
        if entries.is_empty() && !exists.unwrap_or(ours.is_some()) {
            return Ok(None);
        }
        let all = sides.map(|side| side.map(Dir::metadata));
        let is_meant = covered && !sides.iter().flatten().any(|dir| dir.is_partial());
        let forced = all[2].filter(|_| self.rules.force);
        let metadata = pick(all).flatten().or(forced).filter(|_| is_meant).or(all[1]).or(all[2]);
        let merged =
            write_dir(self.objects, 0, &entries)?.with(metadata.unwrap_or(Metadata::PARENT));
        match (fate, ours) {
            (Some(Fate::ByRef(plan)), Some(ours)) => {
                plan.apply(self.objects, merged, *ours).map(Some)
            }
            _ => Ok(Some(merged)),
        }
    }

    fn fate(&mut self, path: &RelPath, sides: Sides<Dir>, listings: [&[Entry]; 3]) -> Result<Fate> {
        if !self.rules.paths.covers(path) {
            return Ok(Fate::Stay);
        }
        if let [Some(base), Some(ours), Some(theirs)] = sides
            && listings.iter().all(|entries| is_git_dir(entries))
        {
            let plan = RefPlan::new(self.objects, [base, ours, theirs], self.rules.rescue)?;
            self.notes.kept_repositories.extend(plan.keeps_anything.then(|| path.clone()));
            self.notes
                .rescued
                .extend(plan.rescued.iter().filter_map(|name| RelPath::new(name).ok()));
            self.notes.kept_refs.extend(plan.kept_paths().map(|inner| path.join_all(&inner)));
            return Ok(Fate::ByRef(plan));
        }
        let empty = write_dir(self.objects, 0o755, &[])?;
        let [base, ours, wanted] = sides.map(|side| side.unwrap_or(&empty));
        if !has_moved(self.objects, [base, ours])? {
            return Ok(if is_git_dir(listings[2]) { Fate::Move } else { Fate::Go });
        }
        if has_moved(self.objects, [base, wanted])? && has_moved(self.objects, [ours, wanted])? {
            self.notes.kept_repositories.push(path.clone());
            // A clone that somebody has worked in would keep its index, and lose its files.
            if is_git_dir(listings[0]) && is_git_dir(listings[1]) && !is_git_dir(listings[2]) {
                self.notes.conflicts.push(path.clone());
            }
        }
        Ok(Fate::Stay)
    }
}

impl Fate {
    /// How the entry `name` at the top of the git directory is merged. `None`: ours stays.
    fn zone_of(&self, name: &[u8]) -> Option<Zone> {
        Some(match (self, Place::of(&RelPath::root().join(name))) {
            (Self::Go, Place::Objects) => Zone::State,
            (Self::ByRef(plan), Place::Objects) => Zone::Objects { refill: plan.moves_anything },
            (_, Place::Objects) => Zone::Objects { refill: matches!(self, Self::Move) },
            (_, Place::Submodules) => Zone::Work,
            (_, Place::Settings) => Zone::Settings,
            (Self::Stay, _) => return None,
            (Self::ByRef(plan), _) if plan.spares(name) => return None,
            _ => Zone::State,
        })
    }
}

#[cfg(test)]
mod tests;
