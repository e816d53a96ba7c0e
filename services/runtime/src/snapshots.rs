//! Snapshots that the user asks for, and going back to one.

use std::fs;
use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_config::Push;
use sandkeep_protocol::event::WorkspaceAdopted;
use sandkeep_protocol::runtime::{
    DeleteSnapshot, RestoreSnapshot, Restored, TakeCheckpoint, TakeSnapshot,
};
use sandkeep_protocol::snapshot::{
    Count, Find, Forget, MakeRoots, Manifest, Merge, Planned, RecordSnapshot, RestoreCheckout,
    Snapshot, SpareCheckouts, Which,
};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, SnapshotKind, Style};
use sandkeep_tree::PathSet;
use sandkeep_types::{Error, IoContext, Result, Version};

use crate::Runtime;
use crate::forks::is_vacant;
use crate::locked_sandbox::{LockedSandbox, Present};
use crate::pieces::{ends, reversal};
use crate::registry::identity_of;
use crate::restore::Beside;
use crate::timeline::Timeline;

impl Runtime {
    pub async fn take_snapshot(
        self: Arc<Self>,
        link: Link,
        call: TakeSnapshot,
    ) -> Result<Snapshot> {
        let locked = self.enter_with(&link, call.sandbox, &call.roots).await?;
        let present = locked.scan_between_pieces(true).await?;
        present.require_stored()?;
        let record = locked.snapshot_of(&present, SnapshotKind::Manual, None);
        let snapshot = link.call(RecordSnapshot { label: call.label, ..record }).await?;
        if self.pushes(Push::Manual)? {
            let (version, pushed) =
                (snapshot.version, locked.push(Some(snapshot.version.to_string())).await);
            pushed
                .map_err(|error| error.context(format!("{version} was taken, but not pushed")))?;
        }
        Ok(snapshot)
    }

    pub async fn take_checkpoint(
        self: Arc<Self>,
        link: Link,
        call: TakeCheckpoint,
    ) -> Result<Snapshot> {
        let locked = self.enter_with(&link, call.sandbox, &call.roots).await?;
        let present = locked.scan_between_pieces(false).await?;
        let record = locked.snapshot_of(&present, SnapshotKind::Checkpoint, None);
        link.call(RecordSnapshot { label: call.label, ..record }).await
    }

    pub async fn delete_snapshot(
        self: Arc<Self>,
        link: Link,
        call: DeleteSnapshot,
    ) -> Result<Snapshot> {
        let locked = self.hold(&link, call.sandbox).await?;
        let snapshot = locked.find(Some(call.name)).await?.snapshot;
        let needed_from = locked.timeline(|timeline| timeline.needed_from()).await?;
        if snapshot.version >= needed_from && snapshot.kind != SnapshotKind::Manual {
            return Err(Error::refused(format!(
                "a run or restore still needs {}",
                snapshot.version
            ))
            .hint("wait until it has ended"));
        }
        let which = Which::These(vec![snapshot.version]);
        link.call(Forget {
            sandbox: locked.about(),
            which,
            keep_from: Version::NOW,
            keep: Vec::new(),
        })
        .await?;
        drop(locked);
        self.try_to_free_space(&link).await;
        Ok(snapshot)
    }

    pub async fn restore(self: Arc<Self>, link: Link, call: RestoreSnapshot) -> Result<Restored> {
        let found =
            link.call(Find { sandbox: call.sandbox, name: call.snapshot.clone() }).await.ok();
        let roots = |all: &Timeline| {
            found
                .map(|it| it.snapshot)
                .filter(|it| !all.has_lost_roots(it.version))
                .map(|it| it.roots)
        };
        let roots = self.timelines.read(&link, call.sandbox, roots).await?;
        let mut locked = self.hold_with(&link, call.sandbox, &roots.unwrap_or_default()).await?;
        let mut manifest = locked.find(call.snapshot).await?;
        if call.keeps_container {
            (manifest.creation, manifest.snapshot.container) = (None, None);
        }
        let moved_bytes = self.bring(&link, locked.sandbox(), &mut manifest).await?;
        if locked.timeline(|all| all.has_lost_roots(manifest.snapshot.version)).await? {
            self.detach_roots(&link, locked.sandbox(), &mut manifest.snapshot).await?;
        }
        if !call.dry_run {
            locked.adopt_if_vacant().await?;
        }
        let action = Action::Restore { version: manifest.snapshot.version };
        Ok(Restored { moved_bytes, ..locked.make_equal(action, manifest, call.dry_run).await? })
    }
}

impl LockedSandbox<'_> {
    /// Where the workspace was, there may be nothing to lose.
    async fn adopt_if_vacant(&mut self) -> Result<()> {
        let workspace = self.sandbox().workspace.clone();
        if self.entry.is_in_place() || self.sandbox().destroyed || !is_vacant(&workspace) {
            return Ok(());
        }
        self.require_no_live_run("move").await?;
        self.runtime.require_within_roots(&workspace)?;
        fs::create_dir_all(&workspace).cannot(|| format!("create {workspace}"))?;
        if let Some(identity) = identity_of(&workspace) {
            let (about, adopted) = (self.about(), WorkspaceAdopted { identity, moved_to: None });
            self.runtime.registry.append(self.link, &about, &adopted, Expect::Any).await?;
            self.entry.identity = identity;
        }
        Ok(())
    }

    /// A repository that other checkouts share is not made equal. What this sandbox did to it since
    /// the snapshot is reverted, and this checkout gets its `HEAD`, index and branch back.
    async fn plan_restore(&self, present: &Present, manifest: &Manifest) -> Result<Planned> {
        let (snapshot, now) = (&manifest.snapshot, present.scanned.tree);
        let checkout = |present| RestoreCheckout {
            snapshot: snapshot.tree,
            present,
            workspace: self.sandbox().workspace.clone(),
        };
        let shared =
            if snapshot.roots.is_empty() { None } else { self.link.call(checkout(now)).await? };
        let except = Vec::from_iter(shared.map(|shared| shared.git_directory));
        let (exclusions, keeps_attributes) =
            (manifest.exclusions.clone(), !manifest.has_attributes);
        let whole = Merge {
            exclusions,
            keeps_attributes,
            except: except.clone(),
            ..Merge::new(now, snapshot.tree)
        };
        let mut planned = self.plan(present, vec![whole], Style::Plain, keeps_attributes).await?;
        planned.notes.conflicts.clear();
        if !except.is_empty() {
            let mut merges = self.reversals_since(snapshot.version).await?;
            merges.iter_mut().for_each(|merge| merge.paths = PathSet(except.clone()));
            let reverted = self.plan_from(planned.tree, merges, Style::Revert, false).await?.tree;
            let wanted = self.link.call(checkout(reverted)).await?.map_or(reverted, |it| it.tree);
            planned.tree = self
                .plan_from(reverted, vec![Merge::new(reverted, wanted)], Style::Revert, true)
                .await?
                .tree;
        }
        let (trees, workspace) = ([now, planned.tree], self.sandbox().workspace.clone());
        planned.tree = self.link.call(SpareCheckouts { trees, workspace }).await?;
        planned.changed = self.link.call(Count { trees: [now, planned.tree] }).await?;
        Ok(planned)
    }

    /// What takes back each piece and each restore after `version` that is still stored, newest first.
    async fn reversals_since(&self, version: Version) -> Result<Vec<Merge>> {
        let since = |all: &Timeline| {
            let pieces = all.runs.iter().flat_map(|run| run.pieces.iter().flatten());
            let pieces: Vec<_> = pieces.filter(|piece| piece.span.to > version).copied().collect();
            (pieces, Vec::from_iter(all.restores_since(version).map(|one| one.restore.span)))
        };
        let (pieces, restores) = self.timeline(since).await?;
        let kept = self.kept(ends(&pieces)).await?;
        let mut all: Vec<_> = pieces
            .iter()
            .filter(|it| kept.has(it))
            .map(|it| (it.span.to, reversal(&it.piece)))
            .collect();
        let trees = self.trees(&restores, None).await?.into_iter().zip(&restores);
        all.extend(trees.filter_map(|(trees, span)| {
            trees.map(|[before, after]| (span.to, Merge::new(after, before)))
        }));
        all.sort_by_key(|(end, _)| *end);
        Ok(all.into_iter().rev().map(|(_, merge)| merge).collect())
    }

    /// Gives the sandbox the manifest's files and layers, and its container if it has one.
    pub async fn make_equal(
        &self,
        action: Action,
        manifest: Manifest,
        dry_run: bool,
    ) -> Result<Restored> {
        self.require_in_place()?;
        if let Err(error) = self.recover().await {
            // This is the way out of a restore that cannot be finished.
            match self.timeline(|timeline| timeline.pending.clone()).await? {
                Some(stuck) if !dry_run => drop(self.give_up(stuck.restore, error).await),
                _ => return Err(error),
            }
        }
        self.settle().await?;
        self.cover_whatever_their_size(manifest.snapshot.roots.clone());
        if !manifest.snapshot.roots.is_empty() && !dry_run {
            self.link.call(MakeRoots { tree: manifest.snapshot.tree }).await?;
        }
        let (present, _quiesced) = self.quiesce(true, dry_run).await?;
        let container = manifest.container();
        let is_own = matches!(action, Action::Restore { .. });
        if container.is_some() != present.container.is_some() && !(is_own && container.is_none()) {
            return Err(Error::refused(format!(
                "{} has another backend than that snapshot",
                self.sandbox().name
            ))
            .hint("restore it to a new name"));
        }
        let planned = self.plan_restore(&present, &manifest).await?;
        let Manifest { snapshot, policy, .. } = manifest;
        let beside = Beside { policy: Some(policy), container };
        let done = self.carry_out(action, present, planned, beside, dry_run).await?;
        Ok(Restored { snapshot: Some(snapshot.version), ..done })
    }
}
