//! Pausing a sandbox, resuming it, and ending it when its time is up.

use std::sync::Arc;

use futures_util::future::try_join_all;
use sandkeep_bus::Expect;
use sandkeep_protocol::runs::StopRun;
use sandkeep_protocol::runtime::{Destroy, Disposal, Sandbox};
use sandkeep_protocol::settings::{EndSandbox, Ending, Prolong, Settings};
use sandkeep_rpc::Link;
use sandkeep_timeline::SnapshotKind;
use sandkeep_types::{Error, Result, SandboxId, Timestamp};

use crate::Runtime;
use crate::timeline::Timeline;
use crate::transfer::snapshots_of;

/// An ending that has failed is tried again after this.
const TRY_AGAIN: std::time::Duration = std::time::Duration::from_secs(10);

impl Runtime {
    pub async fn prolong(self: Arc<Self>, link: Link, call: Prolong) -> Result<Sandbox> {
        let (creating, _alone) = (self.creating.lock().await, self.configuring.lock().await);
        let sandbox = self.entry(&link, call.sandbox).await?.sandbox;
        if sandbox.destroyed
            || sandbox.settings.has_expired() && sandbox.settings.on_expiry != Ending::Pause
        {
            return Err(Error::not_found(format!("the sandbox {} has ended", sandbox.name)));
        }
        let settings =
            Settings { expires_at: call.expires_at, paused: false, ..sandbox.settings.clone() };
        let _quota = match sandbox.owner.as_ref().filter(|_| sandbox.settings.paused) {
            Some(owner) => {
                Some(self.claim_quota(&link, &creating, owner, sandbox.id, &settings).await?)
            }
            None => None,
        };
        let reserved = self.reservations.lock().await;
        if sandbox.settings.paused {
            self.require_capacity(&link, &reserved, &settings, Some(&sandbox.workspace)).await?;
        }
        self.registry.append(&link, &sandbox.about(), &settings, Expect::Any).await?;
        Ok(Sandbox { settings, ..sandbox })
    }

    pub async fn end_sandbox(self: Arc<Self>, link: Link, call: EndSandbox) -> Result<()> {
        self.ending.lock().insert(call.sandbox);
        let ended = self.end(&link, call.sandbox, Some(call.ending)).await;
        self.ending.lock().remove(&call.sandbox);
        ended
    }

    /// Each goes on by itself, since to stop a run can take seconds.
    pub async fn end_expired(self: &Arc<Self>, link: &Link) -> Result<()> {
        let now = Timestamp::now();
        let is_due =
            |one: &Sandbox| !one.destroyed && one.settings.expires_at.is_some_and(|at| at <= now);
        for sandbox in self.local_entries(link, is_due).await?.into_iter().map(|it| it.sandbox.id) {
            if self.ending.lock().insert(sandbox) {
                let (runtime, link) = (Arc::clone(self), link.clone());
                tokio::spawn(async move {
                    if let Err(error) = runtime.end(&link, sandbox, None).await {
                        tracing::warn!(%sandbox, "cannot end a sandbox whose time is up: {error}");
                        tokio::time::sleep(TRY_AGAIN).await;
                    }
                    runtime.ending.lock().remove(&sandbox);
                });
            }
        }
        Ok(())
    }

    /// Without `ending`, it is that of a sandbox whose time is up, if that is still so.
    async fn end(
        self: &Arc<Self>,
        link: &Link,
        id: SandboxId,
        ending: Option<Ending>,
    ) -> Result<()> {
        let configuring = self.configuring.lock().await;
        let sandbox = self.entry(link, id).await?.sandbox;
        let (about, old) = (sandbox.about(), sandbox.settings);
        let Some(ending) = ending.or(old.has_expired().then_some(old.on_expiry)) else {
            return Ok(());
        };
        // From here on no run starts, and after a crash the ending is taken up again.
        let settings = match ending {
            Ending::Pause => Settings { paused: true, expires_at: None, ..old },
            _ => Settings {
                paused: true,
                expires_at: Some(Timestamp::now()),
                on_expiry: ending,
                ..old
            },
        };
        if !sandbox.destroyed {
            self.registry.append(link, &about, &settings, Expect::Any).await?;
        }
        drop(configuring);
        self.stop_runs(link, id).await?;
        let purge = match ending {
            Ending::Pause => return Ok(()),
            Ending::Destroy => false,
            Ending::Discard => {
                snapshots_of(link, id).await?.iter().all(|one| one.kind != SnapshotKind::Manual)
            }
        };
        let destroy = Destroy { sandbox: id, purge, workspace: Disposal::Usual };
        Arc::clone(self).destroy(link.clone(), destroy).await
    }

    pub async fn stop_runs(self: &Arc<Self>, link: &Link, id: SandboxId) -> Result<()> {
        // A run that is starting has the lock, and is on record once that is free.
        let runs = |all: &Timeline| Vec::from_iter(all.open.iter().map(|open| open.started.run));
        let runs = self.hold(link, id).await?.timeline(runs).await?;
        let stop = |run| Arc::clone(self).stop_run(link.clone(), StopRun { sandbox: id, run });
        try_join_all(runs.into_iter().map(stop)).await.map(drop)
    }
}
