//! Restoring into another sandbox, and merging one back.

use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::Path;
use std::sync::Arc;

use sandkeep_policy_formats::base;
use sandkeep_protocol::capped;
use sandkeep_protocol::policy::{GetTrust, Trust};
use sandkeep_protocol::runtime::{Apply, Fork, NewWorkspace, Restored, Sandbox};
use sandkeep_protocol::snapshot::{
    AttachGitDirectory, Check, DetachRoots, Find, Manifest, Merge, PlanMerge, Scan,
};
use sandkeep_protocol::users::{VARIABLES_FILE, workspace_prefix};
use sandkeep_rpc::Link;
use sandkeep_service::make_private_dir;
use sandkeep_timeline::{Action, SnapshotKind, Style};
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{Error, HostPath, IoContext, Result, SandboxId, SandboxName, Version};

use crate::Runtime;
use crate::lifecycle::Start;
use crate::restore::{Beside, refuse_conflicts};
use crate::timeline::Timeline;

/// Whether nothing, or an empty directory, is at `path`.
pub fn is_vacant(path: &Path) -> bool {
    match path.symlink_metadata() {
        Ok(metadata) => metadata.is_dir() && path.read_dir().is_ok_and(|mut d| d.next().is_none()),
        Err(cause) => cause.kind() == NotFound,
    }
}

impl Runtime {
    pub async fn fork(self: Arc<Self>, link: Link, call: Fork) -> Result<Restored> {
        if call.name.as_str().parse::<Version>().is_ok() {
            return Err(Error::usage(format!(
                "a fork named {} would pass for a snapshot",
                call.name
            ))
            .hint(format!("pick another name, such as try-{}", call.name)));
        }
        let taken = self.by_name(&link, &call.name).await?.map(|entry| entry.sandbox);
        let source = self.entries(&link, |one| one.id == call.sandbox).await?.pop();
        let source = source
            .ok_or_else(|| Error::not_found(format!("there is no sandbox {}", call.sandbox)))?
            .sandbox;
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
        let (mut manifest, mut moved_bytes) = (self.fork_point(&link, &call).await?, 0);
        manifest.snapshot.tree = call.tree.unwrap_or(manifest.snapshot.tree);
        if !call.of_present {
            let _no_prune =
                self.locks.workspace(&HostPath::new(self.state_dir.join("transit"))?).await;
            moved_bytes = self.bring(&link, &source, &mut manifest).await?;
        }
        // A copy must not write the roots of its source.
        let mut git_directory = None;
        if !std::mem::take(&mut manifest.snapshot.roots).is_empty() {
            let detached = link
                .call(DetachRoots {
                    tree: manifest.snapshot.tree,
                    workspace: Some(source.workspace.clone()),
                })
                .await?;
            (manifest.snapshot.tree, git_directory) = (detached.tree, detached.git_directory);
        }
        let target = match taken {
            Some(target) => target,
            None => {
                let creating = self.creating.lock().await;
                let new = self.place_for(&link, &call)?;
                self.admit(&link, call.settings.clone()).await?;
                // Nothing is made for a snapshot that cannot be restored.
                let to = manifest.snapshot.tree;
                let empty = write_dir(&Discard, to.mode, &[])?;
                if call.dry_run {
                    let sandbox = Sandbox {
                        name: call.name,
                        workspace: new.path,
                        node: link.node().clone(),
                        ..source
                    };
                    return self.preview_fork(&link, sandbox, manifest, empty).await;
                }
                link.call(Check { from: empty, to }).await?;
                let mut container = manifest.container();
                if let Some(state) = &mut container {
                    self.check_container(&link, None, state).await?;
                    // They come with the restore.
                    state.contents.volumes.clear();
                }
                fs::create_dir_all(&new.path).cannot(|| format!("create {}", new.path))?;
                let start = container.map_or(Start::Native, Start::Restored);
                let made = self
                    .create_named(&link, &creating, call.name, &new, start, call.settings)
                    .await?;
                if made.owner.is_some() && made.owner == source.owner {
                    self.copy_variables(source.id, made.id)?;
                }
                made
            }
        };
        let (version, tree) = (manifest.snapshot.version, manifest.snapshot.tree);
        // A copy in a place of the user's choice is a project of its own.
        let of_source = self.timelines.read(&link, call.sandbox, Timeline::seen_at).await?;
        let seen_at = Some(of_source.unwrap_or(source.workspace))
            .filter(|_| target.workspace.starts_with(self.forks_dir()));
        let action = Action::Fork { source: call.sandbox, version, tree, git_directory, seen_at };
        let locked = self.hold(&link, target.id).await?;
        let forked = locked.make_equal(action, manifest, call.dry_run).await?;
        // A copy of the present stands in for the sandbox. A restore brings back no trust.
        if call.of_present && !call.dry_run {
            let digest = call.trusted.or(link.call(GetTrust { sandbox: call.sandbox }).await?);
            link.call(Trust { sandbox: locked.about(), digest }).await?;
        }
        Ok(Restored { moved_bytes, ..forked })
    }

    async fn fork_point(&self, link: &Link, call: &Fork) -> Result<Manifest> {
        if !call.of_present {
            return link.call(Find { sandbox: call.sandbox, name: call.snapshot.clone() }).await;
        }
        let locked = self.enter_with(link, call.sandbox, &call.roots).await?;
        let present = locked.scan(false).await?;
        present.require_stored()?;
        let snapshot = locked.record(&present, SnapshotKind::Checkpoint, None).await?;
        let (exclusions, policy) = (present.scanned.exclusions, present.policy);
        let creation = present.container.map(|state| state.creation);
        Ok(Manifest { snapshot, exclusions, policy, creation, has_attributes: true })
    }

    /// A path among the node's state where nothing is.
    pub fn free_place(&self, link: &Link, name: &SandboxName) -> Result<HostPath> {
        make_private_dir(&self.forks_dir())?;
        let prefix = link.caller().map(workspace_prefix).unwrap_or_default();
        let names = (1..u32::MAX).map(|n| SandboxName::derive(name.as_str(), n));
        let mut paths = names.map(|name| self.forks_dir().join(format!("{prefix}{name}")));
        HostPath::new(paths.find(|path| path.symlink_metadata().is_err()).unwrap_or_default())
    }

    /// They are in no snapshot, so a copy has them only while its source is on this node.
    fn copy_variables(&self, from: SandboxId, to: SandboxId) -> Result<()> {
        let [from, to] = [from, to].map(|id| self.private_dir_of(id));
        if from.join(VARIABLES_FILE).exists() {
            make_private_dir(&to)?;
            fs::copy(from.join(VARIABLES_FILE), to.join(VARIABLES_FILE))
                .cannot(|| "copy the sandbox's variables")?;
        }
        Ok(())
    }

    fn place_for(&self, link: &Link, call: &Fork) -> Result<NewWorkspace> {
        let Some(new) = call.workspace.clone() else {
            return Ok(NewWorkspace { path: self.free_place(link, &call.name)?, home: None });
        };
        let path = new.path.canonicalize().map_or(Ok(new.path), HostPath::new)?;
        self.check_workspace(&path, new.home.as_deref())?;
        if !call.force && !is_vacant(&path) {
            return Err(Error::refused(format!("{path} is not empty")).hint(
                "pick another directory; or `--force` replaces what is there, after a safety \
                 snapshot",
            ));
        }
        Ok(NewWorkspace { path, home: new.home })
    }

    async fn preview_fork(
        &self,
        link: &Link,
        sandbox: Sandbox,
        manifest: Manifest,
        empty: Dir,
    ) -> Result<Restored> {
        let workspace = sandbox.workspace.clone();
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

    pub async fn apply(self: Arc<Self>, link: Link, call: Apply) -> Result<Restored> {
        let fork = self.enter(&link, call.fork).await?;
        let name = fork.sandbox().name.clone();
        let (source, common) = fork.timeline(Timeline::origin).await?.ok_or_else(|| {
            Error::refused(format!("{name} is not a fork"))
                .hint("`sandkeep run --fork NAME -- CMD` makes one")
        })?;
        if !link.may_see(self.entry(&link, source).await?.sandbox.owner.as_ref()) {
            return Err(Error::refused(format!(
                "{name} was made from a template, which is not yours to change"
            )));
        }
        fork.require_no_live_run("apply").await?;
        let theirs = fork.scan(false).await?;
        theirs.require_stored()?;
        let git_directory = Vec::from_iter(fork.timeline(Timeline::copied_git_directory).await?);
        let tree = theirs.scanned.tree;
        if !call.dry_run {
            fork.record(&theirs, SnapshotKind::Checkpoint, None).await?;
        }
        let accepted = capped(fork.timeline(Timeline::accepted).await?);
        drop(fork);

        let locked = self.enter_with(&link, source, &git_directory).await?;
        let applied =
            locked.timeline(|timeline| timeline.history().last_applied(call.fork)).await?;
        let (present, _quiesced) = locked.quiesce(false, call.dry_run).await?;
        let mut trees = [applied.unwrap_or(common), tree];
        if !git_directory.is_empty() {
            trees = link
                .call(AttachGitDirectory {
                    trees,
                    present: present.scanned.tree,
                    workspace: locked.sandbox().workspace.clone(),
                })
                .await?;
        }
        let rescue = Some(format!("sandkeep/{}", name.as_str().replace('.', "-")));
        let merge = Merge { rescue, ..Merge::new(trees[0], trees[1]) };
        let planned = locked.plan(&present, vec![merge], Style::Revert, call.force).await?;
        let cure = "settle it in either directory; or `--force` takes the fork's content";
        refuse_conflicts(&planned, call.force, cure)?;
        let planned = match call.force {
            true => planned,
            false => locked.vet(&present, planned, vec![present.scanned.tree], accepted).await?,
        };
        if planned.changed.is_zero() {
            return Ok(locked.preview(&present, planned));
        }
        let action = Action::Apply { fork: call.fork, name, tree };
        locked.carry_out(action, present, planned, Beside::default(), call.dry_run).await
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
