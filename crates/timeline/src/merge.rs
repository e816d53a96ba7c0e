//! The three-way merge of trees, by which every restore, undo and apply finds its target.

use sandkeep_tree::{
    Dir, Draft, Editor, Entry, File, Holds, Node, PathSet, Skip, align, read_dir, read_file,
    write_dir, write_file,
};
use sandkeep_types::{RelPath, Result};
use serde::{Deserialize, Serialize};

use crate::Mark;
use crate::repository::{Part, has_moved, is_git_dir, stage_the_same};

/// Larger files are not merged by line, like binary ones.
const MAX_TEXT: u64 = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    /// Text merges by line, and a repository moves as one.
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
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MergeNotes {
    pub conflicts: Vec<RelPath>,
    /// Git directories whose refs and index stay, because they have moved since the base.
    pub kept_repositories: Vec<RelPath>,
    /// Paths that should change, but one side's content was never captured.
    pub not_covered: Vec<RelPath>,
    /// Those of them that the user excluded, and that are no longer in their place.
    pub displaced: Vec<RelPath>,
    pub deletes_a_directory: bool,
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
    let mut merger = Merger { objects, rules, notes };
    let merged = merger.dirs(&RelPath::root(), [Some(base), Some(ours), Some(theirs)], zone)?;
    Ok(merged.unwrap_or(*ours))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Zone {
    /// The user's files, among which repositories are looked for.
    Work,
    Text,
    Plain,
    /// A repository's objects: none is deleted. With `refill`, all of theirs come back.
    Objects {
        refill: bool,
    },
    /// The state of a repository that nobody has moved: what else differs in ours is incidental.
    State,
}

/// What becomes of a repository's refs and index.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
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

/// The side that differs from the base. `None` if both do, in different ways.
fn pick<T: PartialEq + Copy>([base, ours, theirs]: [T; 3]) -> Option<T> {
    if base == ours { Some(theirs) } else { (base == theirs || ours == theirs).then_some(ours) }
}

/// `ours` with the changes that lead from `base` to `theirs`. `None` if they conflict.
pub(crate) fn merge_files(
    objects: &Draft,
    sides: [&File; 3],
    by_line: bool,
) -> Result<Option<File>> {
    let Some(mode) = pick(sides.map(|file| file.mode)) else { return Ok(None) };
    let (content, size) = match pick(sides.map(|file| (file.content, file.size))) {
        Some(one_side) => one_side,
        None if !by_line || sides.iter().any(|file| file.size > MAX_TEXT) => return Ok(None),
        None => {
            let [base, ours, theirs] = sides.map(|file| read_file(objects, file));
            let Some(text) = sandkeep_patch::merge(&base?, &ours?, &theirs?) else {
                return Ok(None);
            };
            write_file(objects, &*text, text.len() as u64)?
        }
    };
    Ok(Some(File { mode, size, content, ..*sides[1] }))
}

impl Merger<'_> {
    fn node(&mut self, path: &RelPath, sides: Sides<Node>, zone: Zone) -> Result<Option<Node>> {
        let kept = sides[1].cloned();
        // A socket cannot be made again, and gives way only to something else.
        let sides = sides.map(|side| side.filter(|node| **node != Node::Skipped(Skip::Special)));
        let [base, ours, theirs] = sides;
        let refill = zone == Zone::Objects { refill: true };
        if ours == theirs
            || (base == theirs && !refill)
            || !self.rules.paths.touches(path)
            || self.rules.except.is_some_and(|except| except(path))
        {
            return Ok(kept);
        }
        if sides.iter().flatten().any(|node| node.is_uncaptured()) {
            if theirs.is_some_and(|node| !node.is_uncaptured() || ours.is_none()) {
                self.notes.not_covered.push(path.clone());
            }
            if ours.is_none() && theirs == Some(&Node::Skipped(Skip::Configured)) {
                self.notes.displaced.push(path.clone());
            }
            return Ok(kept);
        }
        let covered = self.rules.paths.covers(path);
        let has_git = zone == Zone::Work && (holds(ours, Holds::GIT) || path.name() == b".git");
        let needs_look = has_git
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
        if Node::alike(base, ours) {
            return Ok(theirs.cloned());
        }
        if zone == Zone::State {
            let refreshed = path.name() == b"index" && stage_the_same(self.objects, base, ours)?;
            return Ok(if refreshed { theirs } else { ours }.cloned());
        }
        let by_line = matches!(zone, Zone::Work | Zone::Text);
        if let [Some(Node::File(base)), Some(Node::File(ours)), Some(Node::File(theirs))] = sides
            && let Some(file) = merge_files(self.objects, [base, ours, theirs], by_line)?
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
            && (!path.is_root() || listings.iter().all(|entries| is_git_dir(entries)));
        let fate = is_repository.then(|| self.fate(path, sides, listings[2])).transpose()?;

        let mut entries = Vec::new();
        for (name, nodes) in align(listings) {
            let zone = match (fate, Part::of(name)) {
                (None, _) if name == b"info" && matches!(zone, Zone::Objects { .. }) => {
                    Some(Zone::State)
                }
                (None, _) => Some(zone),
                // The user removed it, or has made it their own.
                (Some(Fate::Stay), _) if sides[1].is_none() || sides[2].is_none() => None,
                (Some(Fate::Go), Part::Objects) => Some(Zone::State),
                (Some(fate), Part::Objects) => Some(Zone::Objects { refill: fate == Fate::Move }),
                (Some(_), Part::Submodules) => Some(Zone::Work),
                (Some(_), Part::Settings) => Some(Zone::Plain),
                (Some(Fate::Stay), Part::State) => None,
                (Some(_), Part::State) => Some(Zone::State),
            };
            let node = match zone {
                Some(zone) if nodes[1] != nodes[2] => self.node(&path.join(name), nodes, zone)?,
                _ => nodes[1].cloned(),
            };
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
        let modes = sides.map(|side| side.map(|dir| dir.mode));
        let forced = modes[2].filter(|_| self.rules.force && covered);
        let mode = pick(modes).flatten().filter(|_| covered).or(forced);
        let mode = mode.or(ours.or(theirs).map(|dir| dir.mode)).unwrap_or(0o755);
        write_dir(self.objects, mode, &entries).map(Some)
    }

    fn fate(&mut self, path: &RelPath, sides: Sides<Dir>, theirs: &[Entry]) -> Result<Fate> {
        if !self.rules.paths.covers(path) {
            return Ok(Fate::Stay);
        }
        let empty = write_dir(self.objects, 0o755, &[])?;
        let [base, ours, wanted] = sides.map(|side| side.unwrap_or(&empty));
        if !has_moved(self.objects, [base, ours])? {
            return Ok(if is_git_dir(theirs) { Fate::Move } else { Fate::Go });
        }
        if has_moved(self.objects, [base, wanted])? && has_moved(self.objects, [ours, wanted])? {
            self.notes.kept_repositories.push(path.clone());
        }
        Ok(Fate::Stay)
    }
}

#[cfg(test)]
mod tests;
