//! Restoring into another sandbox.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::Path;
use std::sync::Arc;

use sandkeep_policy_formats::base;
use sandkeep_protocol::moves::TakeForkPoint;
use sandkeep_protocol::node::MakeWorkspaceDir;
use sandkeep_protocol::policy::{GetTrust, Trust};
use sandkeep_protocol::runtime::{Destroy, Disposal, Fork, NewWorkspace, Restored, Sandbox};
use sandkeep_protocol::snapshot::{
    Check, DetachRoots, Find, Manifest, Merge, PlanMerge, Scan, Snapshot,
};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, SnapshotKind, Style};
use sandkeep_tree::{Discard, write_dir};
use sandkeep_types::{Error, HostPath, IoContext, Result, Version};

use crate::Runtime;
use crate::lifecycle::Start;
use crate::locked_sandbox::LockedSandbox;
use crate::timeline::Timeline;

/// Whether nothing, or an empty directory, is at `path`.
pub fn is_vacant(path: &Path) -> bool {
    match path.symlink_metadata() {
        Ok(metadata) => metadata.is_dir() && path.read_dir().is_ok_and(|mut d| d.next().is_none()),
        Err(cause) => cause.kind() == NotFound,
    }
}

impl Runtime {
    /// Leaves the workspace alone, with a copy of its git directory if that was a root, which it returns.
    pub async fn detach_roots(
        &self,
        link: &Link,
        sandbox: &Sandbox,
        snapshot: &mut Snapshot,
    ) -> Result<Option<HostPath>> {
        if std::mem::take(&mut snapshot.roots).is_empty() {
            return Ok(None);
        }
        let former =
            |all: &Timeline| all.seen_at().filter(|_| all.has_lost_roots(snapshot.version));
        let former = self.timelines.read(link, sandbox.id, former).await?;
        let workspace = Some(former.unwrap_or(sandbox.workspace.clone()));
        let detached = link.call(DetachRoots { tree: snapshot.tree, workspace }).await?;
        snapshot.tree = detached.tree;
        Ok(detached.git_directory)
    }

    pub async fn fork(self: Arc<Self>, link: Link, call: Fork) -> Result<Restored> {
        if call.name.as_str().parse::<Version>().is_ok() {
            return Err(Error::usage(format!(
                "a fork named {} would pass for a snapshot",
                call.name
            ))
            .hint(format!("pick another name, such as try-{}", call.name)));
        }
        let taken = self.by_name(&link, &call.name).await?.map(|entry| entry.sandbox);
        let source = self.entry_anywhere(&link, call.sandbox).await?.sandbox;
        if let Some(owner) = source.owner.as_ref().filter(|owner| link.caller() != Some(owner)) {
            // In a copy with no owner, the user's layers and protected files would have the node's rights.
            return Err(Error::refused(format!(
                "only {owner} can copy their sandbox {}",
                source.name
            ))
            .hint("`sandkeep cp` copies its files"));
        }
        let taken = taken.filter(|sandbox| !sandbox.destroyed);
        taken.iter().try_for_each(|taken| check_overwrite(taken, &source, &call))?;
        let (mut manifest, mut moved_bytes) = (self.fork_point(&link, &source, &call).await?, 0);
        manifest.snapshot.tree = call.tree.unwrap_or(manifest.snapshot.tree);
        if !call.of_present || !self.is_home_of(&link, &source) {
            let _no_prune =
                self.locks.workspace(&HostPath::new(self.state_dir.join("transit"))?).await;
            moved_bytes = self.bring(&link, &source, &mut manifest).await?;
        }
        // A copy must not write the roots of its source.
        let git_directory = self.detach_roots(&link, &source, &mut manifest.snapshot).await?;
        // A copy in a place of the user's choice is a project of its own.
        let of_source = self.timelines.read(&link, call.sandbox, Timeline::seen_at).await?;
        let (version, tree) = (manifest.snapshot.version, manifest.snapshot.tree);
        let action = |target: &Sandbox| {
            let seen_at = Some(of_source.unwrap_or(source.workspace.clone()))
                .filter(|_| target.workspace.starts_with(self.forks_dir()));
            Action::Fork { source: call.sandbox, version, tree, git_directory, seen_at }
        };
        let is_new = taken.is_none();
        let target = match taken {
            Some(target) => target,
            None if call.dry_run => return self.preview_new(&link, &call, source, manifest).await,
            None => self.make_target(&link, &call, &manifest).await?,
        };
        let fill = async {
            if is_new && target.owner.is_some() && target.owner == source.owner {
                self.copy_variables(&link, &source, target.id).await?;
            }
            let locked = self.hold(&link, target.id).await?;
            let forked = locked.make_equal(action(&target), manifest, call.dry_run).await?;
            // A copy of the present stands in for the sandbox. A restore brings back no trust.
            if call.of_present && !call.dry_run {
                let digest = call.trusted.or(link.call(GetTrust { sandbox: call.sandbox }).await?);
                link.call(Trust { sandbox: locked.about(), digest }).await?;
            }
            Ok(Restored { moved_bytes, ..forked })
        };
        let filled = fill.await;
        // In a directory of the user's, the safety snapshot may have what was there.
        if filled.is_err() && is_new && call.workspace.is_none() {
            let destroy = Destroy { sandbox: target.id, purge: true, workspace: Disposal::Delete };
            if let Err(error) = Arc::clone(&self).destroy(link, destroy).await {
                tracing::warn!("cannot remove the unfinished copy {}: {error}", target.name);
            }
        }
        filled
    }

    /// A new sandbox for `manifest` to be restored into. Nothing is made for one that cannot be.
    async fn make_target(&self, link: &Link, call: &Fork, manifest: &Manifest) -> Result<Sandbox> {
        let chosen = self.chosen_place(call)?;
        let to = manifest.snapshot.tree;
        link.call(Check { from: write_dir(&Discard, to.mode, &[])?, to }).await?;
        let mut container = manifest.container();
        if let Some(state) = &mut container {
            self.check_container(link, None, state).await?;
            // They come with the restore.
            state.contents.volumes.clear();
        }
        let (name, settings) = (call.name.clone(), call.settings.clone());
        let new = match (chosen, call.reserved.clone()) {
            (Some(new), _) => {
                self.admit(link, settings.clone()).await?;
                self.require_room(link, &*self.reservations.lock().await, &settings).await?;
                fs::create_dir_all(&new.path).cannot(|| format!("create {}", new.path))?;
                new
            }
            (None, Some(path)) => {
                self.require_reserved(link, &path).await?;
                NewWorkspace { path, home: None }
            }
            (None, None) => {
                let (name, settings) = (name.clone(), settings.clone());
                let reserve = MakeWorkspaceDir { name, settings, max_load: None, lease: None };
                NewWorkspace { path: self.reserve(link, reserve).await?, home: None }
            }
        };
        let start = container.map_or(Start::Native, Start::Restored);
        let made =
            self.create_named(link, &self.creating.lock().await, name, &new, start, settings).await;
        if made.is_err() {
            self.release(link, &new.path).await?;
        }
        made
    }

    async fn fork_point(&self, link: &Link, source: &Sandbox, call: &Fork) -> Result<Manifest> {
        if !call.of_present {
            link.call(Find { sandbox: source.id, name: call.snapshot.clone() }).await
        } else if self.is_home_of(link, source) {
            self.enter_with(link, source.id, &call.roots).await?.checkpoint().await
        } else {
            link.on(&source.node).call(TakeForkPoint { sandbox: source.id }).await
        }
    }

    pub async fn take_fork_point(
        self: Arc<Self>,
        link: Link,
        call: TakeForkPoint,
    ) -> Result<Manifest> {
        self.enter(&link, call.sandbox).await?.checkpoint().await
    }

    /// The directory that the user has named for a new copy, if any.
    fn chosen_place(&self, call: &Fork) -> Result<Option<NewWorkspace>> {
        let Some(new) = call.workspace.clone() else { return Ok(None) };
        let path = new.path.canonicalize().map_or(Ok(new.path), HostPath::new)?;
        self.check_workspace(&path, new.home.as_deref())?;
        if !call.force && !is_vacant(&path) {
            return Err(Error::refused(format!("{path} is not empty")).hint(
                "pick another directory; or `--force` replaces what is there, after a safety \
                 snapshot",
            ));
        }
        Ok(Some(NewWorkspace { path, home: new.home }))
    }

    async fn preview_new(
        &self,
        link: &Link,
        call: &Fork,
        source: Sandbox,
        manifest: Manifest,
    ) -> Result<Restored> {
        let workspace = match self.chosen_place(call)? {
            Some(new) => new.path,
            None => self.free_place(&*self.reservations.lock().await, link.caller(), &call.name)?,
        };
        self.admit(link, call.settings.clone()).await?;
        let (name, node) = (call.name.clone(), link.node().clone());
        let sandbox = Sandbox { name, workspace: workspace.clone(), node, moves: 0, ..source };
        let empty = write_dir(&Discard, manifest.snapshot.tree.mode, &[])?;
        let _lock = self.locks.workspace(&workspace).await;
        let mut present = empty;
        if !is_vacant(&workspace) {
            let (sandbox, protected) = (sandbox.id, Vec::new());
            let scan = Scan {
                sandbox,
                workspace,
                full: true,
                protected,
                previous: Some(empty),
                live: Vec::new(),
                roots: Vec::new(),
            };
            present = link.call(scan).await?.tree;
        }
        let Manifest { snapshot, exclusions, policy, .. } = manifest;
        let merges = vec![Merge { exclusions, ..Merge::new(present, snapshot.tree) }];
        let plan =
            PlanMerge { present, merges, style: Style::Plain, force: false, leftovers_of: None };
        let planned = link.call(plan).await?;
        let report =
            Restored::planned(sandbox, present, planned).with_policy(&[base()], &policy.layers);
        Ok(Restored { snapshot: Some(snapshot.version), ..report })
    }
}

impl LockedSandbox<'_> {
    /// One that has every file.
    async fn checkpoint(&self) -> Result<Manifest> {
        let present = self.scan(false).await?;
        present.require_stored()?;
        let snapshot = self.record(&present, SnapshotKind::Checkpoint, None).await?;
        let (exclusions, policy) = (present.scanned.exclusions, present.policy);
        let creation = present.container.map(|state| state.creation);
        Ok(Manifest { snapshot, exclusions, policy, creation, has_attributes: true })
    }
}

fn check_overwrite(target: &Sandbox, source: &Sandbox, call: &Fork) -> Result<()> {
    let Sandbox { name, workspace, .. } = target;
    let elsewhere = |new: &NewWorkspace| new.path.canonicalize().ok().as_deref() != Some(workspace);
    if !call.force {
        let cure = match call.of_present {
            true => format!("pick another name, or run there with `sandkeep -n {name} run`"),
            false => "pick another name; or `--force` replaces its files and policy".to_owned(),
        };
        Err(Error::conflict(format!("there is already a sandbox named {name}")).hint(cure))
    } else if target.id == source.id {
        Err(Error::usage(format!("{name} is the sandbox of this snapshot"))
            .hint("leave out `--to`"))
    } else if call.workspace.as_ref().is_some_and(elsewhere) {
        Err(Error::refused(format!("the workspace of {name} is {workspace}, and cannot move"))
            .hint("leave out `--workspace`, or pick another name"))
    } else {
        Ok(())
    }
}
