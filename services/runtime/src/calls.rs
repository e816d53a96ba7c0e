//! A step for each of an agent's tool calls.

use std::sync::Arc;

use futures_util::TryFutureExt;
use sandkeep_protocol::event::{StepFinished, StepStarted};
use sandkeep_protocol::runtime::{BeginCall, EndCall};
use sandkeep_protocol::snapshot::Record;
use sandkeep_rpc::Link;
use sandkeep_timeline::SnapshotKind;
use sandkeep_types::{Error, IoContext, Result};
use tokio::sync::oneshot;

use crate::Runtime;
use crate::timeline::Timeline;

impl Runtime {
    pub async fn begin_call(self: Arc<Self>, link: Link, call: BeginCall) -> Result<u32> {
        let BeginCall { sandbox, run, key, tool, argument, paths } = call;
        let desk = self.enter(&link, sandbox).await?;
        let next = |all: &Timeline| {
            all.run(run).filter(|run| run.finished.is_none()).map(|run| run.calls.len() as u32)
        };
        let call = desk.timeline(next).await?;
        let call = call.ok_or_else(|| Error::not_found(format!("the run {run} is over")))?;
        let record =
            desk.snapshot_of(&desk.scan(false).await?, SnapshotKind::Checkpoint, Some(run));
        let version = link.call(Record { or_newest: true, ..record }).await?.version;
        desk.append(&StepStarted { run, call, key, tool, argument, paths, version }).await?;
        Ok(call)
    }

    /// Answers once the files are stored. The events follow before anything else has the workspace.
    pub async fn end_call(self: Arc<Self>, link: Link, end: EndCall) -> Result<()> {
        let (stored, is_stored) = oneshot::channel();
        let closing = async move { self.close_call(&link, end, stored).await };
        let closing = tokio::spawn(closing.inspect_err(|error| tracing::warn!("{error}")));
        match is_stored.await {
            Ok(()) => Ok(()),
            Err(_) => closing.await.cannot(|| "close the step")?,
        }
    }

    async fn close_call(
        &self,
        link: &Link,
        end: EndCall,
        stored: oneshot::Sender<()>,
    ) -> Result<()> {
        let (desk, run) = (self.enter(link, end.sandbox).await?, end.run);
        // A call that was repeated, after one whose end nobody told, is the newer of the two.
        let open = |all: &Timeline| {
            let calls = &all.run(run).filter(|run| run.finished.is_none())?.calls;
            calls.iter().rposition(|call| call.closing.is_none() && call.started.key == end.key)
        };
        let Some(call) = desk.timeline(open).await? else { return Ok(()) };
        let present = desk.scan(false).await?;
        let _ = stored.send(());
        let closing = desk.record(&present, SnapshotKind::Checkpoint, Some(run)).await?;
        desk.append(&StepFinished { run, call: call as u32, version: closing.version }).await
    }
}
