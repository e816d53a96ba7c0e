//! Forks and restores of a sandbox that has other roots, or shares its repository.

use sandkeep_protocol::snapshot::{
    AttachGitDirectory, DetachRoots, DetachedTree, MakeRoots, RestoreCheckout, RestoredCheckout,
    SpareCheckouts,
};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Linked, with_other_checkouts};
use sandkeep_tree::{Dir, roots, without_roots};
use sandkeep_types::{HostPath, Result};
use sandkeep_worktree::make_root;

use crate::rewrite::save;
use crate::{Snapshots, draft};

impl Snapshots {
    pub fn detach(
        &self,
        _: &Link,
        DetachRoots { tree, workspace }: DetachRoots,
    ) -> Result<DetachedTree> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let linked =
            workspace.as_ref().map(|at| Linked::find(objects, &tree, at)).transpose()?.flatten();
        let tree = linked
            .as_ref()
            .map_or_else(|| without_roots(objects, &tree), |it| it.detach(objects, &tree))?;
        let git_directory =
            linked.map(|it| HostPath::new(it.common.under("/".as_ref()))).transpose()?;
        save(store, objects).map(|()| DetachedTree { tree, git_directory })
    }

    pub fn attach(
        &self,
        _: &Link,
        AttachGitDirectory { trees, present, workspace }: AttachGitDirectory,
    ) -> Result<[Dir; 2]> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let Some(linked) = Linked::find(objects, &present, &workspace)? else { return Ok(trees) };
        let [base, theirs] = trees.map(|tree| linked.attach(objects, &tree, &present));
        let trees = [base?, theirs?];
        save(store, objects).map(|()| trees)
    }

    pub fn spare_checkouts(&self, _: &Link, call: SpareCheckouts) -> Result<Dir> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let tree = with_other_checkouts(objects, call.trees, &call.workspace)?;
        save(store, objects).map(|()| tree)
    }

    pub fn make_roots(&self, _: &Link, MakeRoots { tree }: MakeRoots) -> Result<()> {
        let all = roots(&*self.store.read(), &tree)?;
        all.iter()
            .filter(|(_, node)| !node.is_uncaptured())
            .try_for_each(|(path, node)| make_root(path, node.as_dir().is_some()))
    }

    pub fn restore_checkout(
        &self,
        _: &Link,
        call: RestoreCheckout,
    ) -> Result<Option<RestoredCheckout>> {
        let store = &*self.store.read();
        let objects = &draft(store)?;
        let linked = Linked::find(objects, &call.snapshot, &call.workspace)?;
        let Some(linked) = linked.filter(Linked::is_shared) else { return Ok(None) };
        let tree = linked.with_checkout_of(objects, &call.snapshot, &call.present)?;
        save(store, objects).map(|()| Some(RestoredCheckout { tree, git_directory: linked.common }))
    }
}
