//! Restoring a workspace whose own repository has linked worktrees elsewhere.

use std::path::Path;

use sandkeep_git::{Files, Refs, STASH_LOG, Updates, merge_stashes};
use sandkeep_tree::{Dir, Draft, Editor, Node, PathSet, changes};
use sandkeep_types::{Error, RelPath, Result, printable};

use crate::git_directory::{GitDirectory, edit, point_stash_at_its_log};

/// `wanted`, in which each worktree outside `workspace` has the `HEAD`, index and branch that it has
/// in `present`, and so no object or stash goes.
pub fn with_other_checkouts(
    objects: &Draft,
    [present, wanted]: [Dir; 2],
    workspace: &Path,
) -> Result<Dir> {
    let git = RelPath::root().join(".git");
    let [mut source, mut tree] = [present, wanted].map(|tree| Editor::new(objects, tree));
    let Some((Node::Dir(now), Node::Dir(then))) = source.node(&git)?.zip(tree.node(&git)?) else {
        return Ok(wanted);
    };
    let [files, old_files] = &[now, then].map(|dir| GitDirectory::new(objects, dir));
    let Some((refs, old_refs)) = Refs::open(files)?.zip(Refs::open(old_files)?) else {
        return Ok(wanted);
    };

    let (mut kept, mut updates) = (Vec::new(), Updates::new());
    for checkout in files.checkouts()?.into_iter().filter(|it| !it.is_root()) {
        let Some(pointer) = files.read(checkout.join("gitdir").as_bytes(), 0, 4096)? else {
            continue;
        };
        let pointer = git.join_all(&checkout).resolve(pointer.trim_ascii_end(), workspace);
        if pointer.is_some() {
            continue;
        }
        for branch in files.branches_held_by(&checkout)? {
            if !refs.agrees_on(&old_refs, &branch)? {
                kept.extend(RelPath::new([b"logs/", &branch[..]].concat()).ok());
                updates.insert(branch.clone(), refs.get(&branch)?);
            }
        }
        kept.push(checkout);
    }
    if kept.is_empty() {
        return Ok(wanted);
    }
    let stores = PathSet(["objects", "lfs"].map(|name| RelPath::root().join(name)).into());
    let added = changes(objects, [&then, &now], &stores)?.into_iter().filter(|it| it.old.is_none());
    kept.extend(
        added.map(|it| it.path).filter(|path| !path.as_bytes().starts_with(b"objects/info")),
    );
    for path in kept.iter().map(|inner| git.join_all(inner)) {
        tree.set(&path, source.node(&path)?)?;
    }
    for name in updates.keys() {
        if old_refs.is_in_the_way_of(name, &updates)? {
            let name = printable(name);
            let why = format!(
                "nothing was changed: another worktree is on {name}, whose name clashes with a ref of the snapshot"
            );
            return Err(Error::conflict(why).hint("rename that branch, and try again"));
        }
    }
    let too_many =
        || Error::refused("nothing was changed: the other worktrees have too many branches");
    let mut edits = old_refs.edits(&updates).ok_or_else(too_many)?;
    // All checkouts share the stash, so any newer entry may be another's.
    let (log, newest) = merge_stashes([b"", &refs.stash_log()?, &old_refs.stash_log()?]);
    edits.extend(
        newest
            .filter(|_| old_refs.stash_log().is_ok_and(|old| old != log))
            .map(|_| (STASH_LOG.to_vec(), Some(log))),
    );
    edit(objects, &mut tree, &git, edits)?;
    point_stash_at_its_log(objects, &mut tree, &git)?;
    tree.tree()
}
