//! A container as a [`Backend`].

use async_trait::async_trait;
use sandkeep_confine::ProcessId;
use sandkeep_container::Engine;
use sandkeep_protocol::container::{ContainerState, Contents, ReadyContainer};
use sandkeep_protocol::runtime::StartRun;
use sandkeep_protocol::snapshot::Containers;
use sandkeep_protocol::{Dir, SnapshotKind};
use sandkeep_timeline::Span;
use sandkeep_types::{Result, Version};

use super::LockedContainer;
use crate::backend::{Backend, Depth, other_backend};
use crate::locked_sandbox::Paused;

/// A snapshot's contents take up to a few hundred bytes.
const PAGE: usize = 250;

#[async_trait]
impl Backend for LockedContainer<'_> {
    async fn prepare(&self, run: &StartRun, tree: Dir) -> Result<Option<ReadyContainer>> {
        let needs = run.container.as_ref().ok_or_else(other_backend)?;
        let guards = self.locked.guards_for(run, tree).await?.guards;
        self.prepare_run(needs, &guards).await.map(Some)
    }

    async fn pause(&self, _: Vec<ProcessId>, paused: &mut Paused) -> Result<()> {
        paused.containers.extend(self.hold().await?);
        Ok(())
    }

    /// Its init process sees to that itself, when the connection that paused it ends.
    fn resume_after_crash(&self, _: &ProcessId) -> Result<()> {
        Ok(())
    }

    async fn capture(&self, depth: Depth) -> Result<Option<ContainerState>> {
        let captured = match self.store_changes(depth).await {
            // Somebody was removing it at that moment.
            Err(_) if self.container.wait_until_gone().await => self.store_changes(depth).await,
            captured => captured,
        };
        captured.map(Some)
    }

    async fn history(
        &self,
        spans: &[Span],
        now: Option<&Contents>,
    ) -> Result<Vec<Option<[Contents; 2]>>> {
        let (sandbox, mut all) = (self.locked.sandbox().id, Vec::new());
        for spans in spans.chunks(PAGE) {
            let versions = spans.iter().flat_map(|span| [span.from, span.to]).collect();
            let found = self.locked.link.call(Containers { sandbox, versions }).await?;
            all.extend(spans.iter().zip(found.as_chunks().0).map(|(span, [from, to])| {
                let to = if span.to == Version::NOW { now } else { to.as_ref() };
                Some([from.clone()?, to?.clone()])
            }));
        }
        Ok(all)
    }

    async fn swap(&self, from: &ContainerState, to: &ContainerState) -> Result<()> {
        self.replace(from, to).await
    }

    async fn destroy(&self, purge: bool) -> Result<()> {
        let locked = self.locked;
        if !purge && locked.entry.is_in_place() {
            locked.record(&locked.scan(true).await?, SnapshotKind::Safety, None).await?;
        }
        // An engine that is gone for good must not keep a sandbox for good.
        match Engine::connect(&self.last.state.creation.engine).await {
            Err(error) if purge => tracing::warn!("the container stays: {error}"),
            _ => self.remove().await?,
        }
        Ok(())
    }

    fn engine(&self) -> Option<&str> {
        Some(&self.last.state.creation.engine)
    }
}
