//! Destroying a sandbox, and what of its files goes with it.

use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkeep_bus::Expect;
use sandkeep_protocol::event::{Data, Event, EventData, SandboxDestroyed};
use sandkeep_protocol::moves::SandboxMoved;
use sandkeep_protocol::runtime::{Destroy, Disposal, Sandbox};
use sandkeep_protocol::snapshot::{Count, Forget, Which};
use sandkeep_protocol::subject;
use sandkeep_rpc::Link;
use sandkeep_timeline::SnapshotKind;
use sandkeep_types::{Error, ErrorKind, Result, Version};

use crate::Runtime;
use crate::leftovers::Leftover;
use crate::locked_sandbox::LockedSandbox;
use crate::timeline::Timeline;

impl Runtime {
    pub async fn destroy(self: Arc<Self>, link: Link, call: Destroy) -> Result<()> {
        let locked = self.hold(&link, call.sandbox).await?;
        locked.require_no_live_run("destroy").await?;
        let Sandbox { owner, destroyed: was_destroyed, workspace, .. } = locked.sandbox().clone();
        let is_alive = !was_destroyed && locked.entry.is_in_place();
        if is_alive {
            locked.settle().await?;
        }
        let workspace_deleted = (owner.is_some() || call.workspace != Disposal::Usual)
            && locked.has_own_workspace().await?;
        if workspace_deleted && call.workspace == Disposal::DeleteIfApplied {
            locked.require_applied().await?;
            locked.require_no_stand_in().await?;
        }
        if is_alive && owner.is_some() && !call.purge {
            let present = locked.scan(false).await?;
            present.require_stored()?;
            locked.record(&present, SnapshotKind::Checkpoint, None).await?;
        }
        let (about, backend) = (locked.about(), locked.backend().await?);
        let engine = backend.engine().map(str::to_owned);
        if !was_destroyed {
            backend.destroy(call.purge).await?;
        }
        drop(backend);
        if call.purge {
            let (which, keep_from) = (Which::All, Version::NOW);
            link.call(Forget { sandbox: about.clone(), which, keep_from, keep: Vec::new() })
                .await?;
        }
        let changing = self.leftovers.changing(call.sandbox);
        let leftover = Leftover::of(&locked.entry, workspace_deleted.then_some(workspace));
        self.leftovers.add(call.sandbox, leftover).await?;
        if call.purge || !was_destroyed {
            let destroyed = SandboxDestroyed { purged: call.purge, workspace_deleted, lost: false };
            self.entry(&link, call.sandbox).await?;
            self.registry.append(&link, &about, &destroyed, Expect::Any).await?;
        }
        drop(changing);
        self.clear_leftover(&link, call.sandbox).await?;
        drop(locked);
        self.former_engines.lock().extend(engine.clone().filter(|_| call.purge));
        // To collect objects holds up the whole node, and hosted sandboxes come and go all the time.
        if call.purge && owner.is_some() && engine.is_none() {
            self.collect_later();
        } else if call.purge {
            self.try_to_free_space(&link).await;
        }
        Ok(())
    }
}

impl LockedSandbox<'_> {
    /// Whether Sandkeep made its workspace, and no other sandbox uses that.
    pub async fn has_own_workspace(&self) -> Result<bool> {
        let Sandbox { id, workspace, .. } = self.sandbox();
        Ok(workspace.parent() == Some(&self.runtime.forks_dir())
            && self.entry.is_in_place()
            && !self.runtime.is_used_beside(self.link, *id, workspace).await?)
    }

    /// Fails if a move made its workspace in place of the user's own directory.
    async fn require_no_stand_in(&self) -> Result<()> {
        let Sandbox { id, name, workspace, moves, owner, .. } = self.sandbox();
        if *moves == 0 || owner.is_some() {
            return Ok(());
        }
        let events = self.link.events(&subject::event(*id, SandboxMoved::TYPE), 0, false).await?;
        let has_left = async |event: Event| matches!(event.data, Data::SandboxMoved(it) if it.left_own_directory);
        match events.try_any(has_left).await? {
            false => Ok(()),
            true => Err(Error::refused(format!("{name} was moved from a directory of yours, so {workspace} may have the only copy of its work"))
                .hint(format!("`sandkeep cp {name}:. DIR` copies it; `--force` deletes it"))),
        }
    }

    /// Fails if this is a fork with work that its source lacks.
    async fn require_applied(&self) -> Result<()> {
        let Some((source, common)) = self.timeline(Timeline::origin).await? else { return Ok(()) };
        let (runtime, link, Sandbox { id, name, .. }) = (self.runtime, self.link, self.sandbox());
        if !runtime
            .known(link, source)
            .await?
            .is_some_and(|it| runtime.is_home_of(link, &it.sandbox))
        {
            runtime.timelines.catch_up_on(link, source).await?;
        }
        let applied = runtime.timelines.read(link, source, |all| all.history().last_applied(*id));
        let trees =
            [applied.await?.unwrap_or(common), self.scan_files(None, true).await?.scanned.tree];
        let has_changed = match link.call(Count { trees }).await {
            // What it is compared with has expired.
            Err(error) if error.kind == ErrorKind::Damaged => true,
            counted => !counted?.is_zero(),
        };
        if !has_changed && self.timeline(|all| all.waiting.is_empty()).await? {
            return Ok(());
        }
        let cure = match has_changed {
            true => format!("`sandkeep apply {name}` merges them"),
            false => {
                format!("they are protected files, which wait for `sandkeep -n {name} accept`")
            }
        };
        Err(Error::refused(format!("the fork {name} has changes that were never applied"))
            .hint(format!("{cure}; or `--force` deletes them")))
    }
}
