//! Which mounts a run starts with.

use std::collections::BTreeMap;

use sandkeep_tree::{Dir, Node, find, lookup, read_dir};
use sandkeep_types::{RelPath, Result};

use crate::layout::{Layout, Route};
use crate::names::{AGENT_DIRECTORIES, OBEYED_BY_GIT, is_among};
use crate::{Guard, GuardKind, Protection};

/// Each mount slows the start, so only this many repositories get them, the shallowest first. The
/// others are put right by the sweep.
const MAX_MOUNTED: usize = 64;
/// With more worktrees outside the workspace, one mount covers them all, and none can be added.
const MAX_WORKTREES: usize = 64;

#[derive(Default)]
pub(crate) struct Cover {
    pub mounted: BTreeMap<RelPath, GuardKind>,
}

impl Cover {
    /// Whether the sandbox cannot write the host's `path`.
    pub fn shields(&self, path: &RelPath) -> bool {
        let mut upward = std::iter::successors(Some(path.clone()), RelPath::parent);
        upward.find_map(|path| self.mounted.get(&path)).is_some_and(|k| *k != GuardKind::Writable)
    }
}

impl Protection<'_> {
    /// Parents come first. A run with a write broker needs only those that keep it attached to
    /// checkouts outside the workspace.
    pub fn guards(&self, root: &Dir, brokered: bool) -> Result<Vec<Guard>> {
        let cover = self.cover(&self.layout(root)?, brokered)?;
        Ok(cover.mounted.into_iter().map(|(path, kind)| Guard { path, kind }).collect())
    }

    pub(crate) fn cover(&self, layout: &Layout, brokered: bool) -> Result<Cover> {
        let (root, mut cover) = (&layout.root, Cover::default());
        if !brokered {
            for top in self.checkouts(root)?.iter().take(MAX_MOUNTED) {
                self.mount(root, self.named_routes(root, top)?, &mut cover)?;
            }
        }
        let mut room = MAX_MOUNTED;
        for dir in layout.shallowest_first() {
            let Some(entries) = layout.git_dirs.get(dir) else { continue };
            // Those in the other roots get their mounts with the grant.
            if room == 0 || cover.shields(dir) || dir.is_outside() {
                continue;
            }
            room -= 1;
            if !brokered {
                let mut routes = self.git_routes(layout, dir)?;
                for name in OBEYED_BY_GIT {
                    routes.push(self.route(root, dir, name.as_bytes())?);
                }
                self.mount(root, routes, &mut cover)?;
            }
            if let Some(Node::Dir(linked)) = find(entries, b"worktrees") {
                self.keep_worktrees(root, &dir.join("worktrees"), linked, &mut cover)?;
            }
        }
        // A linked worktree's or submodule's own pointer, which leads out of the workspace.
        let top = RelPath::root().join(".git");
        if layout.pointers.contains_key(&top) {
            cover.mounted.insert(top, GuardKind::ReadOnly);
        }
        let beneath_another: Vec<_> = (cover.mounted.iter())
            .filter(|(_, kind)| **kind != GuardKind::Writable)
            .filter(|(path, _)| path.parent().is_some_and(|parent| cover.shields(&parent)))
            .map(|(path, _)| path.clone())
            .collect();
        beneath_another.iter().for_each(|path| _ = cover.mounted.remove(path));
        Ok(cover)
    }

    /// No mount can cover what does not exist, which is left to the sweep.
    fn mount(&self, root: &Dir, routes: Vec<Route>, cover: &mut Cover) -> Result<()> {
        for path in routes.into_iter().flat_map(Route::into_paths) {
            if path.is_outside() || lookup(self.objects, root, &path)?.is_none() {
                continue;
            }
            let worktrees = path.join("worktrees");
            let has_worktrees = is_among(path.name(), &AGENT_DIRECTORIES)
                && matches!(lookup(self.objects, root, &worktrees)?, Some(Node::Dir(_)));
            cover.mounted.insert(path, GuardKind::ReadOnly);
            if has_worktrees {
                cover.mounted.entry(worktrees).or_insert(GuardKind::Writable);
            }
        }
        Ok(())
    }

    /// Inside, a worktree elsewhere on the host looks deleted, and git would prune its record.
    fn keep_worktrees(&self, root: &Dir, at: &RelPath, dir: &Dir, cover: &mut Cover) -> Result<()> {
        let (mut near, mut far) = (Vec::new(), Vec::new());
        for entry in read_dir(self.objects, dir)? {
            let Node::Dir(record) = &entry.node else { continue };
            let path = at.join(&entry.name);
            match find(&read_dir(self.objects, record)?, b"gitdir") {
                Some(node) if self.pointer(root, &path.join("gitdir"), node)?.end.is_none() => {
                    far.push((path, GuardKind::ReadOnly));
                }
                _ => near.push((path, GuardKind::Writable)),
            }
        }
        if far.len() <= MAX_WORKTREES {
            cover.mounted.extend(far);
        } else {
            cover.mounted.insert(at.clone(), GuardKind::ReadOnly);
            cover.mounted.extend(near.into_iter().take(MAX_MOUNTED));
        }
        Ok(())
    }
}
