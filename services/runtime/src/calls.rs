//! A step for each of an agent's tool calls.

use std::sync::Arc;

use futures_util::TryFutureExt;
use sandkeep_journal::Fingerprint;
use sandkeep_protocol::CallOutcome;
use sandkeep_protocol::event::{StepEndedLate, StepFinished, StepStarted};
use sandkeep_protocol::runtime::{BeginCall, CheckCopies, EndCall};
use sandkeep_protocol::snapshot::{CheckFiles, RecordSnapshot};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, IoContext, Result};
use tokio::sync::oneshot;

use crate::Runtime;
use crate::journals::Frozen;
use crate::timeline::{CallRecord, Timeline};

impl Runtime {
    /// A call that only reads is answered once it has its number, and the rest follows as for [`Self::end_call`].
    pub async fn begin_call(self: Arc<Self>, link: Link, call: BeginCall) -> Result<u32> {
        answering_early(link, |link, early| async move { self.open_call(&link, call, early).await })
            .await
    }

    async fn open_call(
        &self,
        link: &Link,
        call: BeginCall,
        early: oneshot::Sender<u32>,
    ) -> Result<u32> {
        let BeginCall { sandbox, run, key, tool, argument, paths, only_reads } = call;
        let locked = self.enter(link, sandbox).await?;
        let next = |all: &Timeline| {
            all.run(run).filter(|run| run.finished.is_none()).map(|run| run.calls.len() as u32)
        };
        let call = locked.timeline(next).await?;
        let call = call.ok_or_else(|| Error::not_found(format!("the run {run} is over")))?;
        if only_reads {
            let _ = early.send(call);
        }
        let mut frozen = locked.freeze(run, true).await?;
        let present = locked.scan(false).await?;
        let writes = locked.fold(frozen.as_ref(), &present, false).await?;
        let or_newest = writes.as_ref().is_none_or(|writes| writes.pieces.is_empty());
        let record =
            RecordSnapshot { or_newest, ..locked.checkpoint_of(&present, run, writes.as_ref()) };
        let version = link.call(record).await?.version;
        locked
            .append(&StepStarted { run, call, key, tool, argument, paths, version, writes })
            .await?;
        frozen.iter_mut().for_each(Frozen::commit);
        Ok(call)
    }

    /// The run's broker may be holding back a checkpoint until it has the answer.
    pub async fn check_copies(
        self: Arc<Self>,
        link: Link,
        call: CheckCopies,
    ) -> Result<Vec<Fingerprint>> {
        let tree = |all: &Timeline| {
            all.open.iter().find(|open| open.started.run == call.run).map(|open| open.folded.1)
        };
        let tree = self.timelines.read(&link, call.sandbox, tree).await?;
        let tree = tree.ok_or_else(|| Error::not_found(format!("the run {} is over", call.run)))?;
        link.call(CheckFiles { tree, question: call.question }).await
    }

    /// Answers once the run cannot change what the call has left: its broker is frozen, or else its files are stored.
    /// The rest follows before anything else has the workspace.
    pub async fn end_call(self: Arc<Self>, link: Link, end: EndCall) -> Result<()> {
        answering_early(link, |link, early| async move { self.close_call(&link, end, early).await })
            .await
    }

    async fn close_call(
        &self,
        link: &Link,
        end: EndCall,
        early: oneshot::Sender<()>,
    ) -> Result<()> {
        let (locked, run) = (self.enter(link, end.sandbox).await?, end.run);
        // A call that was repeated, after one whose end nobody told, is the newer of the two.
        let find = |all: &Timeline| {
            let calls = &all.run(run).filter(|run| run.finished.is_none())?.calls;
            let is_it = |call: &CallRecord| call.started.key == end.key;
            let open = calls.iter().rposition(|call| is_it(call) && call.closing.is_none());
            let last = calls.iter().rposition(is_it)?;
            Some((
                open,
                (open.is_none() && calls[last].outcome == CallOutcome::Unfinished)
                    .then_some(last as u32),
            ))
        };
        let Some((open, unfinished)) = locked.timeline(find).await? else { return Ok(()) };
        let outcome = end.outcome;
        if let Some(call) = unfinished.filter(|_| outcome != CallOutcome::Unfinished) {
            locked.append(&StepEndedLate { run, call, outcome }).await?;
        }
        let mut frozen = locked.freeze(run, true).await?;
        if open.is_none() && !frozen.as_ref().is_some_and(Frozen::has_news) {
            return Ok(());
        }
        let mut early = Some(early);

        _ = early.take_if(|_| frozen.is_some()).map(|early| early.send(()));
        let present = locked.scan(false).await?;
        _ = early.map(|early| early.send(()));
        match (open, &mut frozen) {
            (Some(call), frozen) => {
                let writes = locked.fold(frozen.as_ref(), &present, false).await?;
                let record = locked.checkpoint_of(&present, run, writes.as_ref());
                let version = link.call(record).await?.version;
                locked
                    .append(&StepFinished { run, call: call as u32, version, writes, outcome })
                    .await?;
                frozen.iter_mut().for_each(Frozen::commit);
            }
            // It was taken to be over while it only waited, as for the user's yes.
            (None, Some(frozen)) => locked.record_writes(frozen, &present).await?,
            (None, None) => {}
        }
        Ok(())
    }
}

/// The answer is the first that `work` sends, or else its result. It goes on to its end either way.
async fn answering_early<T: Send + 'static, F>(
    link: Link,
    work: impl FnOnce(Link, oneshot::Sender<T>) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let (early, answer) = oneshot::channel();
    let working = tokio::spawn(
        work(link.unwanted_when(|| false), early).inspect_err(|error| tracing::warn!("{error}")),
    );
    match answer.await {
        Ok(answer) => Ok(answer),
        Err(_) => working.await.cannot(|| "record the step")?,
    }
}
