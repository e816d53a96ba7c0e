//! What one writer did between two checkpoints.

use std::collections::{BTreeMap, HashSet};

use sandkeep_journal::CallNumber;
use sandkeep_tree::{
    Dir, Draft, Editor, FoundEntry, Holds, Node, ObjectSource, PathSet, TreeChange, changes, walk,
};
use sandkeep_types::{RelPath, Result};
use serde::{Deserialize, Serialize};

use crate::merge::{Syntax, merge_files};

/// The writes of one tool call, or of the run itself, between two checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// Absent: the run itself, outside any tool call.
    pub call: Option<CallNumber>,
    /// The whole workspace without these writes, and with them. Both have everybody else's.
    pub trees: [Dir; 2],
    /// A tree of only the paths that could not simply be taken back, each with its [`Mark`].
    pub marks: Option<Dir>,
}

/// Why a piece's writes to a path could not simply be taken back. The gravest comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// The path is a build cache or is excluded, and the piece wrote to it or beneath it.
    LeftOut,
    /// The old content was never stored, so both trees have the new.
    NotCovered,
    /// The path is the `HEAD` of a repository that somebody else moved afterwards. Both trees have
    /// those refs and that checkout as they are now.
    KeptRepository,
    /// Somebody else's write cannot be told from the piece's. The first tree has neither.
    Contested,
}

impl Piece {
    /// All that must stay in the store for it.
    pub fn all_trees(&self) -> impl Iterator<Item = Dir> {
        self.trees.into_iter().chain(self.marks)
    }
}

impl Mark {
    /// It is stored as a symlink with this target.
    fn name(self) -> &'static [u8] {
        match self {
            Self::LeftOut => b"left-out",
            Self::NotCovered => b"not-covered",
            Self::KeptRepository => b"kept-repository",
            Self::Contested => b"contested",
        }
    }

    pub(crate) fn write(objects: &Draft, marks: &BTreeMap<RelPath, Self>) -> Result<Option<Dir>> {
        if marks.is_empty() {
            return Ok(None);
        }
        // Where one path is beneath another, the graver mark stays, and else the outer one.
        let mut sorted: Vec<_> = marks.iter().rev().collect();
        sorted.sort_by_key(|(_, mark)| **mark);
        let mut tree = Editor::empty(objects);
        for (path, mark) in sorted {
            tree.set(path, Some(Node::Symlink(mark.name().into())))?;
        }
        tree.tree().map(Some)
    }

    /// One that a later release added counts as the gravest.
    pub fn read(source: &dyn ObjectSource, marks: &Dir) -> Result<Vec<(RelPath, Self)>> {
        let mut all = Vec::new();
        walk(source, &RelPath::root(), marks, Holds::NOTHING, &mut |dir, entries| {
            for entry in entries {
                let Node::Symlink(name) = &entry.node else { continue };
                let mut known = [Self::LeftOut, Self::NotCovered, Self::KeptRepository].into_iter();
                let mark = known.find(|mark| *mark.name() == **name).unwrap_or(Self::Contested);
                all.push((dir.join(&entry.name), mark));
            }
            Ok(())
        })?;
        Ok(all)
    }
}

/// One pair of trees that differs by what all of `pairs` do, for showing them as one step. They are
/// oldest first. What others wrote between them is left out, by line where it can be.
pub fn combine(objects: &Draft, pairs: &[[Dir; 2]]) -> Result<[Dir; 2]> {
    let start = match pairs.first() {
        Some([start, _]) => *start,
        None => Editor::empty(objects).tree()?,
    };
    let [mut old, mut new] = [start; 2].map(|tree| Editor::new(objects, tree));
    let mut seen = HashSet::new();
    for [without, with] in pairs {
        let mut with_tree = Editor::new(objects, *with);
        for change in changes(objects, [without, with], &PathSet::ALL)? {
            let TreeChange { path, old: before, new: mut after } = change;
            if seen.insert(path.clone()) {
                set_entry(&mut old, &path, before)?;
            } else if let (Some(Node::File(base)), FoundEntry::Leaf(Node::File(ours))) =
                (&before, new.find(&path)?)
                && let Some(Node::File(theirs)) = &mut after
            {
                *theirs =
                    merge_files(objects, [base, &ours, theirs], Syntax::Lines)?.unwrap_or(*theirs);
            }
            set_entry(&mut new, &path, after)?;
            // A diff does not list a directory that goes with its last entry.
            for parent in std::iter::successors(path.parent(), RelPath::parent) {
                if with_tree.find(&parent)? != FoundEntry::Nothing
                    || new.has_entries(&parent, |_| false)?
                {
                    break;
                }
                new.set(&parent, None)?;
            }
        }
    }
    Ok([old.tree()?, new.tree()?])
}

/// A directory's entries are changes of their own.
fn set_entry(tree: &mut Editor, path: &RelPath, node: Option<Node>) -> Result<()> {
    match node {
        Some(Node::Dir(dir)) => tree.set_directory(path, dir.metadata()),
        node => tree.set(path, node),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{show, tree};

    fn check(pairs: &[[&str; 2]], expected: [&str; 2]) {
        let objects = Draft::default();
        let trees = |pair: &[&str; 2]| pair.map(|text| tree(&objects, text));
        let combined = combine(&objects, &Vec::from_iter(pairs.iter().map(trees))).unwrap();
        let shown = |pair: [Dir; 2]| pair.map(|one| show(&objects, &one));
        assert_eq!(shown(combined), shown(trees(&expected)));
    }

    #[test]
    fn what_others_wrote_between_two_pieces_is_not_shown() {
        check(&[["", "a=1"], ["a=1 mine=1", "a=1 b=1 mine=1"]], ["", "a=1 b=1"]);
        check(
            &[["f=1|2|3|4|5|", "f=A|2|3|4|5|"], ["f=A|2|me|4|5|", "f=A|2|me|4|B|"]],
            ["f=1|2|3|4|5|", "f=A|2|3|4|B|"],
        );
    }

    #[test]
    fn a_later_piece_shows_its_change_to_a_file_that_somebody_else_made() {
        check(&[["", "a=1"], ["a=1 b=mine c=mine", "a=1 b=run"]], ["b=mine c=mine", "a=1 b=run"]);
    }

    #[test]
    fn what_one_piece_makes_and_another_removes_is_no_change() {
        check(&[["k=1", "k=1 d/e/f=1"], ["k=1 d/e/f=1 m=1", "k=1 m=1"]], ["k=1", "k=1"]);
        check(&[], ["", ""]);
    }

    #[test]
    fn of_two_marks_on_one_branch_the_graver_stays() {
        let objects = Draft::default();
        let marks = [
            ("a", Mark::NotCovered),
            ("a/b", Mark::Contested),
            ("a/b/c", Mark::Contested),
            ("g/HEAD", Mark::KeptRepository),
        ];
        let marks = marks.map(|(path, mark)| (RelPath::new(path).unwrap(), mark));
        let stored = Mark::write(&objects, &marks.clone().into()).unwrap().unwrap();
        assert_eq!(Mark::read(&objects, &stored).unwrap(), [marks[1].clone(), marks[3].clone()]);
    }
}
