use std::ops::ControlFlow;

use sandkeep_types::{RelPath, Result};
use serde::{Deserialize, Serialize};

use crate::listing::read_unshared;
use crate::{Dir, Entry, Node, ObjectSource, align_known, read_dir};

/// Some paths and all beneath them. With none it is the whole workspace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PathSet(pub Vec<RelPath>);

impl PathSet {
    pub const ALL: Self = Self(Vec::new());

    pub fn is_all(&self) -> bool {
        self.covers(&RelPath::root())
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        self.0.is_empty() || self.0.iter().any(|member| path.starts_with(member))
    }

    /// Whether it covers `path` or something beneath it.
    pub fn touches(&self, path: &RelPath) -> bool {
        self.covers(path) || self.0.iter().any(|member| member.starts_with(path))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TreeChange {
    pub path: RelPath,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

/// Each name in any of the sorted `listings`, in order, with its node in each.
pub fn align<const N: usize>(
    mut listings: [&[Entry]; N],
) -> impl Iterator<Item = (&[u8], [Option<&Node>; N])> {
    std::iter::from_fn(move || {
        let name: &[u8] = listings.iter().filter_map(|rest| Some(&*rest.first()?.name)).min()?;
        let nodes = listings.each_mut().map(|rest| {
            let (first, tail) = rest.split_first().filter(|(first, _)| *first.name == *name)?;
            *rest = tail;
            Some(&first.node)
        });
        Some((name, nodes))
    })
}

/// Visits what differs between two trees, parents first and by name, starting past `after`.
///
/// A directory counts as a change of its own only when its type or metadata changed, or when it is
/// empty and came or went. What either tree left out is no change.
pub fn diff(
    source: &dyn ObjectSource,
    [old, new]: [&Dir; 2],
    paths: &PathSet,
    after: Option<&RelPath>,
    visit: &mut dyn FnMut(TreeChange) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let (old, new) = (Node::Dir(*old), Node::Dir(*new));
    Differ { source, paths, after, visit }.node(RelPath::root(), Some(&old), Some(&new)).map(drop)
}

/// All of [`diff`] at once.
pub fn changes(
    source: &dyn ObjectSource,
    trees: [&Dir; 2],
    paths: &PathSet,
) -> Result<Vec<TreeChange>> {
    let mut all = Vec::new();
    diff(source, trees, paths, None, &mut |change| {
        all.push(change);
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(all)
}

struct Differ<'a> {
    source: &'a dyn ObjectSource,
    paths: &'a PathSet,
    after: Option<&'a RelPath>,
    visit: &'a mut dyn FnMut(TreeChange) -> Result<ControlFlow<()>>,
}

impl Differ<'_> {
    fn node(
        &mut self,
        path: RelPath,
        old: Option<&Node>,
        new: Option<&Node>,
    ) -> Result<ControlFlow<()>> {
        let seen = self.after.is_some_and(|after| path.names().le(after.names()));
        let all_seen = seen && !self.after.is_some_and(|after| after.starts_with(&path));
        let uncaptured = [old, new].iter().flatten().any(|node| node.is_uncaptured());
        let [old, new] = [old, new].map(|node| node.filter(|n| !matches!(n, Node::Skipped(_))));
        if all_seen || uncaptured || Node::alike(old, new) || !self.paths.touches(&path) {
            return Ok(ControlFlow::Continue(()));
        }
        let list = |node: Option<&Node>| match node {
            Some(Node::Dir(dir)) => read_dir(self.source, dir),
            _ => Ok(Vec::new()),
        };
        let [old_entries, new_entries] = match (old, new) {
            (Some(Node::Dir(old)), Some(Node::Dir(new))) => read_unshared(self.source, [old, new])?,
            _ => [list(old)?, list(new)?],
        };
        let is_change = match (old, new) {
            (Some(Node::Dir(old)), Some(Node::Dir(new))) => {
                old.metadata() != new.metadata() && !old.is_partial() && !new.is_partial()
            }
            (Some(Node::Dir(_)), None) => old_entries.is_empty(),
            (None, Some(Node::Dir(_))) => new_entries.is_empty(),
            _ => true,
        };
        if is_change && !seen && self.paths.covers(&path) {
            let change = TreeChange { path: path.clone(), old: old.cloned(), new: new.cloned() };
            if (self.visit)(change)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        let dirs = [old, new].map(|node| node.and_then(Node::as_dir));
        for (name, [old, new]) in align_known(dirs, [&old_entries, &new_entries]) {
            if !Node::alike(old, new) && self.node(path.join(name), old, new)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Draft, Skip, set, write_dir};

    fn tree(objects: &Draft, nodes: &[(&str, Node)]) -> Dir {
        nodes.iter().fold(write_dir(objects, 0o755, &[]).unwrap(), |root, (path, node)| {
            set(objects, &root, &RelPath::new(path).unwrap(), Some(node.clone())).unwrap()
        })
    }

    #[test]
    fn a_diff_resumes_after_any_of_its_changes_and_passes_over_what_was_left_out() {
        let objects = Draft::default();
        let fifo = |mode| Node::Fifo { mode, attributes: None };
        let old = [("a", fifo(1)), ("b/c", fifo(1)), ("same", fifo(1)), ("x/y", fifo(1))];
        let new = [
            ("a/z", fifo(1)),
            ("a.b", fifo(1)),
            ("b/c", fifo(2)),
            ("same", fifo(1)),
            ("target", Node::Skipped(Skip::Cache)),
            ("x", Node::Skipped(Skip::Configured)),
        ];
        let trees = [&tree(&objects, &old), &tree(&objects, &new)];
        let all = changes(&objects, trees, &PathSet::ALL).unwrap();
        let names: Vec<_> = all.iter().map(|change| change.path.to_string()).collect();
        assert_eq!(names, ["a", "a/z", "a.b", "b/c"]);
        for (index, change) in all.iter().enumerate() {
            let mut rest = Vec::new();
            diff(&objects, trees, &PathSet::ALL, Some(&change.path), &mut |change| {
                rest.push(change);
                Ok(ControlFlow::Continue(()))
            })
            .unwrap();
            assert_eq!(rest, all[index + 1..]);
        }
    }
}
