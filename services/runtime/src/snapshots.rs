//! Snapshots that the user asks for, and going back to one.

use std::fs;
use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_config::Push;
use sandkeep_protocol::event::WorkspaceAdopted;
use sandkeep_protocol::runtime::{DeleteSnapshot, Restore, Restored, TakeCheckpoint, TakeSnapshot};
use sandkeep_protocol::snapshot::{Forget, Manifest, Merge, Record, Snapshot, Which};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, SnapshotKind, Style};
use sandkeep_types::{Error, IoContext, Result, Version};

use crate::Runtime;
use crate::desk::Desk;
use crate::forks::is_vacant;
use crate::registry::identity_of;
use crate::restore::Beside;

impl Runtime {
    pub async fn take_snapshot(
        self: Arc<Self>,
        link: Link,
        call: TakeSnapshot,
    ) -> Result<Snapshot> {
        let desk = self.enter(&link, call.sandbox).await?;
        let present = desk.scan_between_pieces(true).await?;
        let record = desk.snapshot_of(&present, SnapshotKind::Manual, None);
        let snapshot = link.call(Record { label: call.label, ..record }).await?;
        if self.pushes(Push::Manual)? {
            let (version, pushed) =
                (snapshot.version, desk.push(Some(snapshot.version.to_string())).await);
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
        let desk = self.enter(&link, call.sandbox).await?;
        let present = desk.scan_between_pieces(false).await?;
        let record = desk.snapshot_of(&present, SnapshotKind::Checkpoint, None);
        link.call(Record { label: call.label, ..record }).await
    }

    pub async fn delete_snapshot(
        self: Arc<Self>,
        link: Link,
        call: DeleteSnapshot,
    ) -> Result<Snapshot> {
        let desk = self.hold(&link, call.sandbox).await?;
        let snapshot = desk.find(Some(call.name)).await?.snapshot;
        let needed_from = desk.timeline(|timeline| timeline.needed_from()).await?;
        if snapshot.version >= needed_from && snapshot.kind != SnapshotKind::Manual {
            return Err(Error::refused(format!(
                "a run or restore still needs {}",
                snapshot.version
            ))
            .hint("wait until it has ended"));
        }
        let which = Which::One(snapshot.version);
        link.call(Forget {
            sandbox: desk.about(),
            which,
            keep_from: Version::NOW,
            keep: Vec::new(),
        })
        .await?;
        drop(desk);
        self.try_to_free_space(&link, None).await;
        Ok(snapshot)
    }

    pub async fn restore(self: Arc<Self>, link: Link, call: Restore) -> Result<Restored> {
        let mut desk = self.hold(&link, call.sandbox).await?;
        let mut manifest = desk.find(call.snapshot).await?;
        let moved_bytes = self.bring(&link, desk.sandbox(), &mut manifest).await?;
        if !call.dry_run {
            desk.adopt_if_vacant().await?;
        }
        let action = Action::Restore { version: manifest.snapshot.version };
        Ok(Restored { moved_bytes, ..desk.make_equal(action, manifest, call.dry_run).await? })
    }
}

impl Desk<'_> {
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

    /// Gives the sandbox the manifest's files, layers and container.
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
        let (present, _quiesced) = self.quiesce(true, dry_run).await?;
        let container = manifest.container();
        if container.is_some() != present.container.is_some() {
            return Err(Error::refused(format!(
                "{} has another backend than that snapshot",
                self.sandbox().name
            ))
            .hint("restore it to a new name"));
        }
        let Manifest { snapshot, exclusions, policy, .. } = manifest;
        let merge = Merge { exclusions, ..Merge::new(present.scanned.tree, snapshot.tree) };
        let planned = self.plan(&present, vec![merge], Style::Plain, false).await?;
        let beside = Beside { policy: Some(policy), container };
        let done = self.carry_out(action, present, planned, beside, dry_run).await?;
        Ok(Restored { snapshot: Some(snapshot.version), ..done })
    }
}
