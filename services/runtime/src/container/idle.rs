//! Stopping a container that no run uses. The next run makes it again from what was captured.

use std::time::Duration;

use sandkeep_protocol::container::ContainerChanged;
use sandkeep_rpc::{Link, read_config};
use sandkeep_types::{Error, ErrorKind, Result, SandboxId, Timestamp};

use crate::Runtime;
use crate::backend::Depth;
use crate::locked_sandbox::LockedSandbox;
use crate::timeline::{RunRecord, Timeline};

/// When the last run ended, if there is a container and no run is open.
fn idle_since(all: &Timeline) -> Option<Timestamp> {
    all.container.as_ref()?.seen.as_ref().filter(|_| all.open.is_empty())?;
    let end = |run: &RunRecord| Some(run.time.after(run.finished.as_ref()?.duration));
    Some(all.runs.iter().filter_map(end).max().unwrap_or_else(Timestamp::now))
}

impl Runtime {
    /// Call it when a run has ended, and for each sandbox when this service starts.
    pub async fn note_container(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        let since = self.timelines.read(link, sandbox, idle_since).await?;
        self.idle_since.lock().extend(since.map(|since| (sandbox, since)));
        Ok(())
    }

    fn longest_idle(&self) -> Result<Duration> {
        let config = read_config(&self.environment)?;
        // A daemon that has left by itself would stop nothing.
        let while_it_stays = Some(config.daemon.idle / 2).filter(|_| self.is_only_node);
        Ok(config.container.idle.min(while_it_stays.unwrap_or(Duration::MAX)))
    }

    pub async fn stop_idle_containers(&self, link: &Link) -> Result<()> {
        if self.idle_since.lock().is_empty() {
            return Ok(());
        }
        let longest = self.longest_idle()?;
        let is_due = |since: Timestamp| Timestamp::now().since(since) >= longest;
        let due = self.idle_since.lock().iter().find(|(_, at)| is_due(**at)).map(|(id, _)| *id);
        let Some(sandbox) = due else { return Ok(()) };
        self.idle_since.lock().remove(&sandbox);
        let stop = async {
            let locked = self.hold(link, sandbox).await?;
            // If a run has come meanwhile, its end is noted.
            if !locked.sandbox().destroyed && locked.timeline(idle_since).await?.is_some_and(is_due)
            {
                locked.settle().await?;
                locked.stop_container().await?;
            }
            Ok::<_, Error>(())
        };
        match stop.await {
            // It was purged or moved.
            Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Conflict) => {}
            Err(error) => {
                tracing::warn!(%sandbox, "cannot stop an idle container: {error}");
                self.idle_since.lock().insert(sandbox, Timestamp::now());
            }
            Ok(()) => {}
        }
        Ok(())
    }
}

impl LockedSandbox<'_> {
    /// Captures the container and removes it. Its volumes stay. No run may be live.
    pub async fn stop_container(&self) -> Result<()> {
        self.backend().await?.capture(Depth::Full).await?;
        let locked = self.container().await?;
        locked.container.remove_all().await?;
        if locked.last.seen.is_none() {
            return Ok(());
        }
        self.append(&ContainerChanged { state: locked.last.state, seen: None, resting: false })
            .await
    }
}
