//! Finding, awaiting and stopping runs, and the way to a detached run's terminal and output.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandkeep_confine::Process;
use sandkeep_console::read_page;
use sandkeep_protocol::runs::{
    AttachRun, Attached, AwaitRun, FindRuns, ListPorts, OutputPage, PublishedPort, ReadOutput,
    Reader, Resize, RunStatus, SendKeys, StopRun, WhichRuns,
};
use sandkeep_protocol::runtime::{Finished, Sandbox};
use sandkeep_protocol::supervisor::{self, AwaitOutput, DescribeConsole, GetPorts, Keys, SetSize};
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_types::{Error, IoContext, Result, RunId, SandboxId};
use tokio::time::{sleep, timeout};

use crate::Runtime;
use crate::lifecycle::remove_tree;
use crate::timeline::{OpenRun, RunRecord, Timeline};

/// No request waits for longer, so that this service can stop.
const LONG_POLL: Duration = Duration::from_secs(1);
const LOOK_AGAIN: Duration = Duration::from_millis(10);
/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// A sandbox keeps the output of this many detached runs that have ended.
const KEPT_OUTPUTS: usize = 20;
const MAX_FOUND: usize = 500;

/// A supervisor serves nothing in its first moments, nor while it is reconnecting.
fn supervisor_of(link: &Link, run: RunId) -> Result<Link> {
    Ok(link.on(&supervisor::address(run)?).patient(LONG_POLL))
}

fn statuses(all: &Timeline, sandbox: &Sandbox, which: &WhichRuns) -> Vec<RunStatus> {
    let live: Vec<_> =
        all.open.iter().filter(|it| it.is_alive()).map(|it| it.started.run).collect();
    let records: Vec<_> = match which {
        WhichRuns::Live => live.iter().filter_map(|run| all.run(*run)).collect(),
        WhichRuns::Named(start) => {
            all.runs.iter().filter(|it| it.id.starts_with(start)).take(2).collect()
        }
        WhichRuns::NewestDetached => all.runs.iter().rfind(|it| it.detached).into_iter().collect(),
    };
    let status = |record: &RunRecord| RunStatus {
        run: record.id,
        sandbox: sandbox.clone(),
        command: record.command.clone(),
        started_at: record.time,
        opening: record.opening,
        service: record.service,
        detached: record.detached,
        is_live: live.contains(&record.id),
    };
    records.into_iter().map(status).collect()
}

impl Runtime {
    pub async fn find_runs(self: Arc<Self>, link: Link, call: FindRuns) -> Result<Vec<RunStatus>> {
        let is_meant = |one: &Sandbox| {
            !one.destroyed
                && call.sandbox.is_none_or(|id| id == one.id)
                && link.may_see(one.owner.as_ref())
        };
        let mut found = Vec::new();
        for entry in self.local_entries(&link, is_meant).await? {
            let read = |all: &Timeline| statuses(all, &entry.sandbox, &call.which);
            found.extend(self.timelines.read(&link, entry.sandbox.id, read).await?);
        }
        found.sort_by_key(|status| status.started_at);
        found.drain(..found.len().saturating_sub(MAX_FOUND));
        Ok(found)
    }

    async fn open_run(
        &self,
        link: &Link,
        sandbox: SandboxId,
        run: RunId,
    ) -> Result<Option<OpenRun>> {
        let find = |all: &Timeline| all.open.iter().find(|it| it.started.run == run).cloned();
        self.timelines.read(link, sandbox, find).await
    }

    pub async fn await_run(
        self: Arc<Self>,
        link: Link,
        call: AwaitRun,
    ) -> Result<Option<Finished>> {
        let since = Instant::now();
        while self.open_run(&link, call.sandbox, call.run).await?.is_some_and(|it| it.is_alive()) {
            if since.elapsed() > LONG_POLL {
                return Ok(None);
            }
            sleep(LOOK_AGAIN).await;
        }
        // This closes a run whose supervisor has died.
        let locked = self.enter(&link, call.sandbox).await?;
        let event = locked.timeline(|all| all.run(call.run)?.finished.clone()).await?;
        let event =
            event.ok_or_else(|| Error::not_found(format!("there is no run {}", call.run)))?;
        locked.finished(event, Vec::new()).await.map(Some)
    }

    pub async fn stop_run(self: Arc<Self>, link: Link, call: StopRun) -> Result<()> {
        let Some(open) = self.open_run(&link, call.sandbox, call.run).await? else { return Ok(()) };
        let (started, since) = (open.started, Instant::now());
        self.stopping.lock().insert(call.run);
        // The supervisor passes the signal on, and closes the run when the command has ended.
        started.supervisor.terminate()?;
        started.supervisor.wake()?;
        // Most end at once.
        let pause = || sleep((since.elapsed() / 8).clamp(Duration::from_millis(1), LOOK_AGAIN));
        while started.init.is_alive() && since.elapsed() < GRACE {
            pause().await;
        }
        blocking(move || started.init.kill()).await?;
        while started.supervisor.is_alive()
            && self.open_run(&link, call.sandbox, call.run).await?.is_some()
        {
            link.require_wanted()?;
            pause().await;
        }
        self.enter(&link, call.sandbox).await.map(drop)
    }

    fn output_dir(&self, sandbox: SandboxId, run: RunId) -> PathBuf {
        supervisor::output_dir(&self.private_dir_of(sandbox), run)
    }

    /// Call it before each detached run is put on record.
    pub async fn drop_old_output(&self, link: &Link, sandbox: SandboxId) -> Result<()> {
        let old = |all: &Timeline| {
            let ended = all.runs.iter().rev().filter(|run| run.detached && run.finished.is_some());
            Vec::from_iter(
                ended
                    .skip(KEPT_OUTPUTS)
                    .map(|run| self.output_dir(sandbox, run.id))
                    .filter(|it| it.exists()),
            )
        };
        for directory in self.timelines.read(link, sandbox, old).await? {
            remove_tree(directory).await?;
        }
        Ok(())
    }

    pub async fn read_output(self: Arc<Self>, link: Link, call: ReadOutput) -> Result<OutputPage> {
        let ReadOutput { sandbox, run, position, reader } = call;
        let writer = self
            .timelines
            .read(&link, sandbox, |all: &Timeline| all.run(run).map(|it| it.supervisor.clone()));
        let writer =
            writer.await?.ok_or_else(|| Error::not_found(format!("there is no run {run}")))?;
        let (directory, since) = (self.output_dir(sandbox, run), Instant::now());
        if !directory.exists() {
            return Err(Error::not_found(format!("the output of run {run} is no longer kept"))
                .hint(format!("a sandbox keeps that of its last {KEPT_OUTPUTS} detached runs")));
        }
        loop {
            let has_gone = !writer.is_alive();
            let page =
                read_page(&directory, position).cannot(|| format!("read the output of {run}"))?;
            let (is_empty, left) =
                (page.chunks.is_empty(), LONG_POLL.saturating_sub(since.elapsed()));
            if !is_empty || has_gone || reader == Reader::Once || left.is_zero() {
                return Ok(OutputPage { page, is_last: has_gone && is_empty });
            }
            let more = AwaitOutput { position: page.next, is_attached: reader == Reader::Attached };
            if let Ok(Err(_)) = timeout(left, link.on(&supervisor::address(run)?).call(more)).await
            {
                sleep(LOOK_AGAIN).await;
            }
        }
    }

    /// A supervisor that is suspended does not say.
    pub async fn list_ports(
        self: Arc<Self>,
        link: Link,
        call: ListPorts,
    ) -> Result<Vec<PublishedPort>> {
        let ports = timeout(LONG_POLL, supervisor_of(&link, call.run)?.call(GetPorts {})).await;
        Ok(ports.ok().and_then(Result::ok).unwrap_or_default())
    }

    pub async fn attach_run(self: Arc<Self>, link: Link, call: AttachRun) -> Result<Attached> {
        supervisor_of(&link, call.run)?.call(DescribeConsole {}).await
    }

    pub async fn send_keys(self: Arc<Self>, link: Link, call: SendKeys) -> Result<u64> {
        supervisor_of(&link, call.run)?.call(Keys { keys: call.keys }).await
    }

    pub async fn resize(self: Arc<Self>, link: Link, call: Resize) -> Result<()> {
        supervisor_of(&link, call.run)?.call(SetSize { size: call.size, redraw: call.redraw }).await
    }
}
