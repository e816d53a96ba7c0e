//! Keeping out of a workspace what the host would run, and what a deny covers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::ControlFlow;

use parking_lot::Mutex;
use sandkeep_policy::Roots;
use sandkeep_protect::{PathVerdict, Protection, Replacement, Shape, Shields, gitlinks};
use sandkeep_protocol::event::WorkspaceRules;
use sandkeep_protocol::snapshot::{Guarded, Guards, RenameAside, Sweep, Swept, Vet, Vetted};
use sandkeep_protocol::{capped, covering};
use sandkeep_rpc::Link;
use sandkeep_tree::{Dir, Draft, Holds, Node, PathSet, Skip, diff, find, lookup, read_dir, set};
use sandkeep_types::{Digest, RelPath, Result};
use sandkeep_worktree::rename_aside;

use crate::compare::{count, skipped};
use crate::rewrite::save;
use crate::{Snapshots, draft};

const MAX_REMEMBERED: usize = 256;

/// The submodules that each index names, since most runs end with the index that they began with.
pub type Gitlinks = Mutex<HashMap<Digest, Vec<RelPath>>>;

impl Snapshots {
    pub fn guards(&self, _: &Link, call: Guards) -> Result<Guarded> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let Guards { workspace, tree, protected: paths, hooks_paths, brokered } = &call;
        let protection = Protection { objects, workspace, paths, hooks_paths };
        let left_out = skipped(store, tree)?
            .into_iter()
            .filter(|one| matches!(one.why, Skip::Cache | Skip::Configured));
        Ok(Guarded {
            guards: protection.guards(tree, *brokered)?,
            rules: protection.rules(tree)?,
            left_out: capped(left_out.map(|one| one.path)),
        })
    }

    pub fn sweep(&self, _: &Link, call: Sweep) -> Result<Swept> {
        let store = &*self.store.read();
        let (objects, workspace) = (&draft(store)?, &call.workspace);
        let WorkspaceRules { protected: paths, hooks_paths, .. } = &call.rules;
        let protection = Protection { objects, workspace, paths, hooks_paths };
        let (mut clean, mut paths) = (call.present, BTreeSet::new());
        let mut strays = if call.is_hosted {
            Vec::new()
        } else {
            self.unexamined_submodules(&protection, &call)?
        };
        for baseline in &call.baselines {
            let mut all = if call.is_hosted {
                Vec::new()
            } else {
                protection.sweep(baseline, &clean, Shields::Held)?
            };
            all.extend(newly_denied(objects, [baseline, &clean], &call)?);
            for Replacement { path, node } in all {
                if path.is_outside() && !call.is_attributed || was_asked_for(objects, &call, &path)?
                {
                    continue;
                }
                if lookup(objects, &clean, &path)?.is_some_and(|there| !is_held_whole(&there)) {
                    strays.push(path);
                } else {
                    clean = set(objects, &clean, &path, node)?;
                    paths.insert(path);
                }
            }
        }
        if !paths.is_empty() {
            save(store, objects)?;
        }
        Ok(Swept { clean, paths: covering(paths), strays: capped(strays) })
    }

    /// A plain `git status` enters every submodule of the index, and obeys its config. These are the
    /// ones whose config no snapshot has, but for those that the user has excluded all along.
    fn unexamined_submodules(&self, protection: &Protection, call: &Sweep) -> Result<Vec<RelPath>> {
        if !call.present.holds.has(Holds::SKIPPED) {
            return Ok(Vec::new());
        }
        let mut strays = Vec::new();
        for path in
            self.submodules(protection, &call.present)?.into_iter().filter(|it| !it.is_outside())
        {
            let is_stray = match (
                left_out(protection.objects, &call.present, &path)?,
                call.baselines.last(),
            ) {
                (None | Some(Skip::Unreadable), _) => false,
                (Some(Skip::Configured), Some(before)) => {
                    !self.submodules(protection, before)?.contains(&path)
                }
                (Some(_), _) => true,
            };
            strays.extend(is_stray.then(|| path.join(".git")));
        }
        Ok(strays)
    }

    fn submodules(&self, protection: &Protection, tree: &Dir) -> Result<Vec<RelPath>> {
        let mut all = Vec::new();
        for (top, index) in protection.indexes(tree)? {
            let known = self.gitlinks.lock().get(&index.content).cloned();
            let links = known.map_or_else(
                || gitlinks(protection.objects, &index).map(Option::unwrap_or_default),
                Ok,
            )?;
            all.extend(
                links.iter().map(|link| link.names().fold(top.clone(), |at, name| at.join(name))),
            );
            let mut remembered = self.gitlinks.lock();
            if remembered.len() >= MAX_REMEMBERED {
                remembered.clear();
            }
            remembered.insert(index.content, links);
        }
        Ok(all)
    }

    pub fn rename_aside(&self, _: &Link, call: RenameAside) -> Result<Vec<RelPath>> {
        let (store, mut renamed) = (&*self.store.read(), Vec::new());
        for path in &call.paths {
            let was_there =
                call.unless_in.map(|tree| lookup(store, &tree, path)).transpose()?.flatten();
            if was_there.is_none() {
                renamed.extend(rename_aside(&call.workspace, path)?);
            }
        }
        Ok(capped(renamed))
    }

    pub fn vet(&self, _: &Link, call: Vet) -> Result<Vetted> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let protection = Protection {
            objects,
            workspace: &call.workspace,
            paths: &call.protected,
            hooks_paths: &[],
        };
        // Only what no baseline vouches for.
        let unvouched = |tree: &Dir| -> Result<BTreeMap<RelPath, Option<Node>>> {
            let mut common: Option<BTreeMap<_, _>> = None;
            for baseline in &call.baselines {
                let found = protection.sweep(baseline, tree, Shields::Absent)?.into_iter();
                let found = found
                    .filter(|one| common.as_ref().is_none_or(|all| all.contains_key(&one.path)));
                if common.insert(found.map(|one| (one.path, one.node)).collect()).is_empty() {
                    break;
                }
            }
            Ok(common.unwrap_or_default())
        };
        let (found, mut tree, mut withheld) = (unvouched(&call.wanted)?, call.wanted, Vec::new());
        // What is in force already was the user's doing, and stays as it is.
        let mut in_force = BTreeMap::new();
        if !found.is_empty() {
            let rules = protection.rules(&call.present)?;
            let exists =
                |path: &RelPath| lookup(objects, &call.present, path).is_ok_and(|it| it.is_some());
            in_force = unvouched(&call.present)?;
            in_force.retain(|path, _| {
                rules.verdict(path, Shape::File, &exists) != PathVerdict::Ordinary
            });
        }
        for (path, node) in found.into_iter().filter(|(path, _)| {
            !call.accepted.iter().any(|one| one.starts_with(path) || path.starts_with(one))
        }) {
            let node = if in_force.contains_key(&path) {
                lookup(objects, &call.present, &path)?
            } else {
                node
            };
            if !Node::alike(lookup(objects, &tree, &path)?.as_ref(), node.as_ref()) {
                tree = set(objects, &tree, &path, node)?;
                withheld.push(path);
            }
        }
        if withheld.is_empty() {
            return Ok(Vetted { tree, changed: None, withheld });
        }
        save(store, objects)?;
        Ok(Vetted {
            tree,
            changed: Some(count(objects, [&call.present, &tree])?),
            withheld: capped(withheld),
        })
    }
}

fn is_held_whole(node: &Node) -> bool {
    !matches!(node, Node::Skipped(_))
        && !node.as_dir().is_some_and(|dir| dir.holds.has(Holds::SKIPPED))
}

/// Why the tree does not hold `path`, if something on the way was left out.
fn left_out(objects: &Draft, root: &Dir, path: &RelPath) -> Result<Option<Skip>> {
    let mut dir = *root;
    for name in path.names().chain([&b".git"[..]]) {
        match find(&read_dir(objects, &dir)?, name) {
            Some(Node::Dir(next)) => dir = *next,
            Some(Node::Skipped(why)) => return Ok(Some(*why)),
            _ => break,
        }
    }
    Ok(None)
}

/// The paths under a deny that no mount could cover, because the first tree did not have them.
fn newly_denied(objects: &Draft, trees: [&Dir; 2], call: &Sweep) -> Result<Vec<Replacement>> {
    let (WorkspaceRules { denied, home, .. }, workspace) = (&call.rules, &call.workspace);
    let (mut outermost, mut found) = (BTreeSet::new(), Vec::new());
    if denied.is_empty() {
        return Ok(found);
    }
    let roots = Roots { workspace, home: home.as_ref().unwrap_or(workspace) };
    let is_denied =
        |path: &RelPath| denied.iter().any(|one| one.matches(&path.under(workspace), roots));
    diff(objects, trees, &PathSet::ALL, None, &mut |change| {
        let upward = std::iter::successors(Some(change.path), RelPath::parent);
        outermost.extend(upward.take_while(is_denied).last().filter(|_| change.new.is_some()));
        Ok(ControlFlow::Continue(()))
    })?;
    for path in outermost {
        if lookup(objects, trees[0], &path)?.is_none() {
            found.push(Replacement { path, node: None });
        }
    }
    Ok(found)
}

/// Whether a restore put at `path` exactly what is there now.
fn was_asked_for(objects: &Draft, call: &Sweep, path: &RelPath) -> Result<bool> {
    let now = lookup(objects, &call.present, path)?;
    for trees in &call.exempt {
        let [before, after] = trees.each_ref().map(|tree| lookup(objects, tree, path));
        if Node::alike(after?.as_ref(), now.as_ref())
            && !Node::alike(before?.as_ref(), now.as_ref())
        {
            return Ok(true);
        }
    }
    Ok(false)
}
