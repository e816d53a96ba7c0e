//! Merging a database as one.

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_tree::{Dir, Entry, Holds, Node, PathSet, changes, find};
use sandkeep_types::{RelPath, Result};

use super::Merger;
use crate::database::{accompanied_by, database_files, is_text};

impl Merger<'_> {
    /// What becomes of each file of the SQLite databases in the directory at `path`, by name.
    pub(super) fn sqlite_files(
        &mut self,
        path: &RelPath,
        listings: [&[Entry]; 3],
    ) -> Result<BTreeMap<Box<[u8]>, Option<Node>>> {
        let is_file = |name: &&[u8]| {
            listings
                .iter()
                .any(|entries| find(entries, name).is_some_and(|node| node.as_dir().is_none()))
        };
        let names =
            listings.iter().copied().flatten().filter_map(|entry| accompanied_by(&entry.name));
        let mut decided = BTreeMap::new();
        for name in names.filter(is_file).collect::<BTreeSet<_>>() {
            let files = database_files(&path.join(name));
            let [base, ours, theirs] =
                listings.map(|entries| files.each_ref().map(|file| find(entries, file.name())));
            let all = || [base, ours, theirs].into_iter().flatten().flatten();
            if all().any(|node| node.as_dir().is_some())
                || is_text(self.objects, &[base[0], ours[0], theirs[0]])?
            {
                continue;
            }
            let agree = |a: [Option<&Node>; 4], b: [Option<&Node>; 4], count| {
                (0..count).all(|at| Node::alike(a[at], b[at]))
            };
            let is_meant = files.iter().any(|file| self.rules.paths.covers(file))
                && !files.iter().any(|file| self.is_excepted(file));
            let takes_theirs = if !is_meant || agree(base, theirs, 4) || agree(ours, theirs, 4) {
                false
            } else if all().any(Node::is_uncaptured) {
                self.notes.not_covered.push(files[0].clone());
                false
            } else if agree(base, ours, 3) {
                true
            } else if agree(base, theirs, 3) {
                false
            } else {
                self.notes.conflicts.push(files[0].clone());
                self.rules.force
            };
            let nodes = if takes_theirs { theirs } else { ours };
            decided.extend(
                files.iter().zip(nodes).map(|(file, node)| (file.name().into(), node.cloned())),
            );
        }
        Ok(decided)
    }

    /// Whether the database that is the directory at `path` is to stay as it is, or to be theirs.
    /// `None` if a merge of its files does the same.
    pub(super) fn database_directory(
        &mut self,
        path: &RelPath,
        [base, ours, theirs]: [&Dir; 3],
    ) -> Result<Option<Dir>> {
        let differ = |a, b| changes(self.objects, [a, b], &PathSet::ALL).map(|all| !all.is_empty());
        let is_touched = differ(base, ours)?;
        if !is_touched && self.rules.paths.covers(path) {
            return Ok(None);
        }
        if !differ(base, theirs)? || !differ(ours, theirs)? {
            return Ok(Some(*ours));
        }
        if is_touched {
            self.notes.conflicts.push(path.clone());
        }
        let is_whole = !theirs.holds.has(Holds::SKIPPED) && !ours.holds.has(Holds::SKIPPED);
        Ok(if is_touched && !self.rules.force { Some(*ours) } else { is_whole.then_some(*theirs) })
    }
}
