//! What differs between a native sandbox and a container, for runtime.
//!
//! A supervisor has the other half, which starts a command: `sandkeep_supervisor`'s `backend`.

use async_trait::async_trait;
use sandkeep_confine::{ProcessId, resume};
use sandkeep_protocol::Dir;
use sandkeep_protocol::container::{ContainerState, Contents, ReadyContainer};
use sandkeep_protocol::runtime::{BackendKind, StartRun};
use sandkeep_timeline::Span;
use sandkeep_types::{Error, Result};

use crate::locked_sandbox::{LockedSandbox, Paused};

/// How hard a capture looks for changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// Only at what was seen to change.
    Watched,
    /// Also at what may have been missed.
    Full,
    /// As `Watched`, after the last run. Processes that stay are then paused until the next run,
    /// since nothing would check what they write.
    ThenRest,
}

/// Its *state* is all that snapshots hold beside the roots and the policy.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Gets ready for a run, whose opening checkpoint has `tree`.
    async fn prepare(&self, run: &StartRun, tree: Dir) -> Result<Option<ReadyContainer>>;

    /// Adds these runs' processes to `paused`.
    async fn pause(&self, runs: Vec<ProcessId>, paused: &mut Paused) -> Result<()>;

    /// Lets a run go on that a crash of this service may have left paused.
    fn resume_after_crash(&self, run: &ProcessId) -> Result<()>;

    /// Stores its state. This may change who owns files of the workspace, so it precedes a scan.
    async fn capture(&self, depth: Depth) -> Result<Option<ContainerState>>;

    /// What its state held at both ends of each span, unless one was pruned. `now` ends an open span.
    async fn history(
        &self,
        spans: &[Span],
        now: Option<&Contents>,
    ) -> Result<Vec<Option<[Contents; 2]>>>;

    /// Replaces its state. It can be done again, however far it came.
    async fn swap(&self, from: &ContainerState, to: &ContainerState) -> Result<()>;

    /// Removes what it has outside Sandkeep's state directory. Unless `purge`, a snapshot keeps that.
    async fn destroy(&self, purge: bool) -> Result<()>;

    /// The address of the Docker engine that holds its images.
    fn engine(&self) -> Option<&str>;
}

/// It is made afresh for every run, by that run's supervisor, and so has no state.
struct Native;

impl LockedSandbox<'_> {
    pub async fn backend(&self) -> Result<Box<dyn Backend + '_>> {
        Ok(match self.sandbox().backend {
            BackendKind::Native => Box::new(Native),
            _ => Box::new(self.container().await?),
        })
    }
}

pub fn other_backend() -> Error {
    Error::usage("the run was put together for another backend")
}

#[async_trait]
impl Backend for Native {
    async fn prepare(&self, run: &StartRun, _: Dir) -> Result<Option<ReadyContainer>> {
        run.container.as_ref().map_or(Ok(None), |_| Err(other_backend()))
    }

    async fn pause(&self, runs: Vec<ProcessId>, paused: &mut Paused) -> Result<()> {
        paused.inits.extend(runs);
        Ok(())
    }

    fn resume_after_crash(&self, run: &ProcessId) -> Result<()> {
        resume(run)
    }

    async fn capture(&self, _: Depth) -> Result<Option<ContainerState>> {
        Ok(None)
    }

    async fn history(
        &self,
        spans: &[Span],
        _: Option<&Contents>,
    ) -> Result<Vec<Option<[Contents; 2]>>> {
        Ok(vec![None; spans.len()])
    }

    async fn swap(&self, _: &ContainerState, _: &ContainerState) -> Result<()> {
        Err(Error::damaged("a restore names a container for a sandbox that has none"))
    }

    async fn destroy(&self, _: bool) -> Result<()> {
        Ok(())
    }

    fn engine(&self) -> Option<&str> {
        None
    }
}
