//! Merging a repository by what its refs and checkouts mean, wherever git has stored them.
//!
//! A ref moves unless somebody else has moved it since. A checkout's `HEAD`, index and branch make
//! sense only together, so they all stay once somebody else has moved one, or has staged a path that
//! would change.

use std::collections::BTreeSet;

use sandkeep_git::{Ref, RefEdit, Refs, STASH, STASH_LOG, Updates, Value, merge_stashes};
use sandkeep_tree::{Dir, Draft, Editor};
use sandkeep_types::{RelPath, Result};

use crate::git_directory::{GitDirectory, edit};
use crate::repository::{Moves, Place, is_incidental, merge_index};

/// What becomes of a repository that is in all three trees.
#[derive(Default)]
pub(super) struct RefPlan {
    /// Nobody else has touched the refs' files, so theirs can be taken as they are.
    pub takes_their_files: bool,
    /// Otherwise ours get these.
    edits: Vec<RefEdit>,
    deleted: Vec<Vec<u8>>,
    /// The refs that should move and cannot.
    kept: BTreeSet<Vec<u8>>,
    staying_checkouts: BTreeSet<RelPath>,
    /// Those of them that should move.
    kept_checkouts: Vec<RelPath>,
    pub moves_anything: bool,
    pub keeps_anything: bool,
    /// The branches that were made for commits of theirs which no other ref would reach.
    pub rescued: Vec<Vec<u8>>,
}

impl RefPlan {
    /// With `rescue`, a ref of theirs that cannot move becomes a branch beneath that name.
    pub fn new(objects: &Draft, dirs: [&Dir; 3], rescue: Option<&str>) -> Result<Self> {
        let [base, ours, theirs] = &dirs.map(|dir| GitDirectory::new(objects, *dir));
        let mut by_others = Moves::between(objects, [dirs[0], dirs[1]])?;
        let mut wanted = Moves::between(objects, [dirs[0], dirs[2]])?;
        let mut plan =
            Self { takes_their_files: by_others.ref_files.is_empty(), ..Self::default() };
        if wanted.ref_files.is_empty() && wanted.positions().is_empty() {
            return Ok(Self { staying_checkouts: by_others.positions(), ..plan });
        }
        let (Some(base_refs), Some(our_refs), Some(their_refs)) =
            (Refs::open(base)?, Refs::open(ours)?, Refs::open(theirs)?)
        else {
            plan.takes_their_files &= by_others.positions().is_empty();
            (plan.moves_anything, plan.keeps_anything) =
                (plan.takes_their_files, !plan.takes_their_files);
            plan.staying_checkouts
                .extend(ours.checkouts()?.into_iter().filter(|_| plan.keeps_anything));
            return Ok(plan);
        };
        let moved = wanted.add_refs(&base_refs, &their_refs)?;
        let moved_by_others = by_others.add_refs(&base_refs, &our_refs)?;
        let mut left = Moves::between(objects, [dirs[1], dirs[2]])?;
        let differing = left.add_refs(&our_refs, &their_refs)?;

        plan.staying_checkouts = by_others.checkouts;
        for checkout in by_others.indexes.intersection(&wanted.indexes) {
            let [base, ours, theirs] =
                [base, ours, theirs].map(|dir| dir.node(&checkout.join("index")));
            if merge_index(objects, [base?.as_ref(), ours?.as_ref(), theirs?.as_ref()])?.is_none() {
                plan.staying_checkouts.insert(checkout.clone());
            }
        }
        let mut branches = Vec::new();
        for checkout in ours.checkouts()? {
            branches.push(([ours.branch_of(&checkout)?, theirs.branch_of(&checkout)?], checkout));
        }
        let mut in_use = BTreeSet::new();
        for (both @ [own, next], checkout) in &branches {
            let has_moved = |name| moved_by_others.contains(name) && differing.contains(name);
            let is_taken = own != next
                && next.is_some()
                && branches.iter().any(|([a, b], _)| a == next && b == next);
            // A fork of one checkout does not know which branches the others are on.
            let is_unknown_to_fork =
                rescue.is_some() && branches.len() > 1 && !wanted.touched.contains(checkout);
            if both.iter().flatten().any(has_moved) || is_taken || is_unknown_to_fork {
                plan.staying_checkouts.insert(checkout.clone());
            }
            if plan.stays(checkout) {
                in_use.extend(ours.branches_held_by(checkout)?);
            }
        }
        for checkout in wanted.positions().intersection(&left.positions()) {
            let stays = plan.stays(checkout);
            plan.kept_checkouts.extend(stays.then(|| checkout.clone()));
            *if stays { &mut plan.keeps_anything } else { &mut plan.moves_anything } = true;
        }

        let (mut updates, mut stash_log) = (Updates::new(), None);
        for name in moved.intersection(&differing) {
            if name == STASH && moved_by_others.contains(name) && !our_refs.is_reftable() {
                let [base, ours, theirs] =
                    [&base_refs, &our_refs, &their_refs].map(Refs::stash_log);
                let (log, newest) = merge_stashes([&base?, &ours?, &theirs?]);
                stash_log = Some((STASH_LOG.to_vec(), newest.is_some().then_some(log)));
                updates.insert(name.clone(), newest.map(Ref::from));
                continue;
            }
            let is_checkouts_own = !name.starts_with(b"refs/");
            let stays = moved_by_others.contains(name)
                || in_use.contains(name)
                || is_checkouts_own && plan.stays(&RelPath::root())
                // The older stashes are in the reftable's log, which is not written.
                || name == STASH && our_refs.is_reftable() && !plan.takes_their_files;
            match stays {
                true => drop(plan.kept.insert(name.clone())),
                false => drop(updates.insert(name.clone(), their_refs.get(name)?)),
            }
        }
        for (name, new) in updates.clone() {
            if new.is_some() && our_refs.is_in_the_way_of(&name, &updates)? {
                updates.remove(&name);
                plan.kept.insert(name);
            }
        }
        plan.keeps_anything |= !plan.kept.iter().all(|name| is_incidental(name));
        if let Some(rescue) = rescue {
            let head = Some(b"HEAD".to_vec())
                .filter(|_| plan.keeps_anything && plan.stays(&RelPath::root()));
            for name in plan
                .kept
                .iter()
                .filter(|name| name.starts_with(b"refs/") && !is_incidental(name))
                .chain(&head)
            {
                let Some(new) =
                    their_refs.get(name)?.filter(|new| matches!(new.value, Value::Object(_)))
                else {
                    continue;
                };
                let short = name
                    .strip_prefix(b"refs/heads/")
                    .or(name.strip_prefix(b"refs/"))
                    .unwrap_or(name);
                let applied_before = base_refs.get(name)?;
                let Some(branch) = free_branch(
                    &our_refs,
                    [rescue.as_bytes(), short].join(&b'/'),
                    [Some(&new), applied_before.as_ref()],
                    &in_use,
                )?
                else {
                    continue;
                };
                updates.insert([b"refs/heads/", &branch[..]].concat(), Some(new));
                plan.rescued.push(branch);
            }
        }

        plan.takes_their_files &= plan.kept.is_empty() && plan.rescued.is_empty();
        plan.moves_anything |= !updates.is_empty();
        match our_refs.edits(&updates) {
            _ if plan.takes_their_files => {}
            Some(edits) => plan.edits = edits.into_iter().chain(stash_log).collect(),
            None => plan.keeps_anything = true,
        }
        plan.deleted =
            updates.into_iter().filter(|(_, new)| new.is_none()).map(|(name, _)| name).collect();
        Ok(plan)
    }

    /// Within the git directory.
    pub fn kept_paths(&self) -> impl Iterator<Item = RelPath> {
        let refs = self
            .kept
            .iter()
            .filter(|name| !is_incidental(name))
            .filter_map(|it| RelPath::new(it).ok());
        refs.chain(self.kept_checkouts.iter().map(|checkout| checkout.join("index")))
    }

    pub fn stays(&self, checkout: &RelPath) -> bool {
        self.staying_checkouts.contains(checkout)
    }

    /// Whether the entry `name` at the top of the git directory is to stay as it is in ours.
    pub fn spares(&self, name: &[u8]) -> bool {
        match Place::of(&RelPath::root().join(name)) {
            _ if matches!(name, b"logs" | b"worktrees") => false,
            Place::RefFiles => !self.takes_their_files,
            _ => self.stays(&RelPath::root()),
        }
    }

    /// Completes `merged`, in which logs and linked worktrees were merged as plain files.
    pub fn apply(self, objects: &Draft, merged: Dir, ours: Dir) -> Result<Dir> {
        let [mut tree, mut ours] = [merged, ours].map(|dir| Editor::new(objects, dir));
        let log = |name: &[u8]| RelPath::new([b"logs/", name].concat()).ok();
        let of_checkout = |at: RelPath| if at.is_root() { log(b"HEAD") } else { Some(at) };
        let logs = self.kept.iter().filter_map(|name| log(name));
        for path in self.staying_checkouts.into_iter().filter_map(of_checkout).chain(logs) {
            tree.set(&path, ours.node(&path)?)?;
        }
        for path in self.deleted.iter().filter_map(|name| log(name)) {
            if tree.node(&path)?.is_some_and(|node| node.as_file().is_some()) {
                tree.set(&path, None)?;
            }
        }
        edit(objects, &mut tree, &RelPath::root(), self.edits)?;
        tree.tree()
    }
}

/// `wanted` or a name like it, for a branch that is not there or has one of the values `replaceable`.
fn free_branch(
    refs: &Refs,
    wanted: Vec<u8>,
    replaceable: [Option<&Ref>; 2],
    in_use: &BTreeSet<Vec<u8>>,
) -> Result<Option<Vec<u8>>> {
    let flat: Vec<_> = wanted.iter().map(|byte| if *byte == b'/' { b'-' } else { *byte }).collect();
    let numbered = (2..1000).map(|number| [&flat, format!("-{number}").as_bytes()].concat());
    for branch in [wanted].into_iter().chain(numbered) {
        let name = [b"refs/heads/", &branch[..]].concat();
        let is_replaceable = |old| replaceable.contains(&Some(&old)) && !in_use.contains(&name);
        if refs.get(&name)?.is_none_or(is_replaceable)
            && !refs.is_in_the_way_of(&name, &Updates::new())?
        {
            return Ok(Some(branch));
        }
    }
    Ok(None)
}
