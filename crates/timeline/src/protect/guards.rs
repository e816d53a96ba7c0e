//! Which mounts a run starts with.

use std::collections::{BTreeMap, BTreeSet};

use sandkeep_tree::{Dir, Holds, Node, find, lookup, read_dir};
use sandkeep_types::{RelPath, Result};

use super::layout::{CONFIGS, Layout, Route};
use super::{Guard, GuardKind, Protection};

/// Each mount slows the start, so only this many repositories get them, the shallowest first. The
/// others are put right by the sweep.
const MAX_MOUNTED: usize = 64;
/// A directory with more in it is read-only instead of copied.
const MAX_COPIED_ENTRIES: usize = 256;
const MAX_COPIED_BYTES: u64 = 1 << 20;

/// How a tree is protected while a run lasts.
#[derive(Default)]
pub(super) struct Cover {
    pub mounted: BTreeMap<RelPath, GuardKind>,
    /// Paths that must end the run as they began it, absent or not, and that no mount covers.
    pub watched: BTreeSet<RelPath>,
}

impl Cover {
    /// Whether the sandbox cannot write the host's `path`.
    pub fn shields(&self, path: &RelPath) -> bool {
        let mut upward = std::iter::successors(Some(path.clone()), RelPath::parent);
        upward.find_map(|path| self.mounted.get(&path)).is_some_and(|k| *k != GuardKind::Writable)
    }
}

impl Protection<'_> {
    /// Parents come first.
    pub fn guards(&self, root: &Dir) -> Result<Vec<Guard>> {
        let cover = self.cover(&self.layout(root)?)?;
        Ok(cover.mounted.into_iter().map(|(path, kind)| Guard { path, kind }).collect())
    }

    pub(super) fn cover(&self, layout: &Layout) -> Result<Cover> {
        let (root, mut cover) = (&layout.root, Cover::default());
        for path in self.paths {
            let route = self.route(root, &RelPath::root(), path.as_bytes())?;
            self.protect(root, route, true, &mut cover)?;
        }
        let mut git_dirs: Vec<_> = layout.git_dirs.iter().collect();
        git_dirs.sort_by_key(|(path, _)| path.names().count());
        let mut room = MAX_MOUNTED;
        for (dir, entries) in git_dirs {
            if cover.shields(dir) {
                continue;
            }
            let mount = room > 0;
            room = room.saturating_sub(1);
            let mut routes = self.config_routes(layout, dir)?;
            for name in [CONFIGS[0], CONFIGS[1], b"commondir", b"hooks"] {
                // The sweep judges a new one by what it says.
                match find(entries, name) {
                    Some(Node::Symlink(_)) => routes.push(self.route(root, dir, name)?),
                    Some(_) if mount => routes.push(self.route(root, dir, name)?),
                    _ => {}
                }
            }
            // A hook is often a link to a script in the project.
            if let Some(Node::Dir(hooks)) = find(entries, b"hooks") {
                for hook in read_dir(self.objects, hooks)? {
                    if let Node::Symlink(target) = &hook.node {
                        routes.push(self.route(root, &dir.join("hooks"), target)?);
                    }
                }
            }
            routes
                .into_iter()
                .try_for_each(|route| self.protect(root, route, mount, &mut cover))?;
            if let (Some(Node::Dir(linked)), true) = (find(entries, b"worktrees"), mount) {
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

    fn protect(&self, root: &Dir, route: Route, mount: bool, cover: &mut Cover) -> Result<()> {
        for path in route.links.into_iter().chain(route.end).filter(|path| !path.is_root()) {
            match lookup(self.objects, root, &path)? {
                Some(Node::Dir(dir)) if mount && self.is_small(&dir)? => {
                    cover.mounted.insert(path, GuardKind::Copy);
                }
                Some(_) if mount => drop(cover.mounted.insert(path, GuardKind::ReadOnly)),
                _ => drop(cover.watched.insert(path)),
            }
        }
        Ok(())
    }

    /// Whether `dir` is a few plain files, which are quick to copy.
    fn is_small(&self, dir: &Dir) -> Result<bool> {
        if dir.holds.has(Holds::SKIPPED) || dir.holds.has(Holds::GIT) {
            return Ok(false);
        }
        let (mut pending, mut entries, mut bytes) = (vec![*dir], 0, 0);
        while let Some(dir) = pending.pop() {
            for entry in read_dir(self.objects, &dir)? {
                entries += 1;
                match entry.node {
                    Node::Dir(child) => pending.push(child),
                    Node::File(file) => bytes = file.size.saturating_add(bytes),
                    _ => {}
                }
                if entries > MAX_COPIED_ENTRIES || bytes > MAX_COPIED_BYTES {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Inside, a worktree elsewhere on the host looks deleted, and git would prune its record.
    fn keep_worktrees(&self, root: &Dir, at: &RelPath, dir: &Dir, cover: &mut Cover) -> Result<()> {
        let (mut near, mut any_far) = (Vec::new(), false);
        for entry in read_dir(self.objects, dir)? {
            let Node::Dir(record) = &entry.node else { continue };
            let path = at.join(&entry.name);
            match find(&read_dir(self.objects, record)?, b"gitdir") {
                Some(node) if self.pointer(root, &path.join("gitdir"), node)?.end.is_none() => {
                    any_far = true;
                }
                _ => near.push((path, GuardKind::Writable)),
            }
        }
        if any_far {
            cover.mounted.insert(at.clone(), GuardKind::ReadOnly);
            cover.mounted.extend(near.into_iter().take(MAX_MOUNTED));
        }
        Ok(())
    }
}
