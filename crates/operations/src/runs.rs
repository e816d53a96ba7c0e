//! A run as a resource: finding it, waiting for it, stopping it, and reading what it has printed.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use sandkeep_client::Client;
use sandkeep_confine::End;
use sandkeep_protocol::Call;
use sandkeep_protocol::guard::{Approvals, ToolUse};
use sandkeep_protocol::runs::{
    AwaitRun, FindRuns, ListPorts, OutputPage, ReadOutput, Reader, RunStatus, StopRun, WhichRuns,
};
use sandkeep_protocol::runtime::{Denied, Finished, Kin, PublishPort, Sandbox};
use sandkeep_supervisor::Publish;
use sandkeep_types::{
    Error, HostPath, NodeName, RelPath, Result, RunId, SandboxName, Timestamp, Version, printable,
    some_of,
};
use serde::{Deserialize, Serialize};

use crate::Session;
use crate::ports::forward_in_background;

/// For services that are restarting, or a bus that is electing a leader.
const PATIENCE: Duration = Duration::from_secs(60);
const RESTART: Duration = Duration::from_secs(10);
/// What a shell reports for SIGKILL.
const KILLED: u8 = 137;

/// An item of `ps`.
#[derive(Serialize)]
pub struct LiveRun {
    pub run: RunId,
    pub sandbox: SandboxName,
    pub node: NodeName,
    pub command: Vec<String>,
    pub started_at: Timestamp,
    pub service: bool,
    pub detached: bool,
    pub ports: Vec<Port>,
}

#[derive(Serialize)]
pub struct Port {
    /// Inside the sandbox.
    pub port: u16,
    /// On the loopback of its node.
    pub host_port: u16,
    pub url: String,
}

/// The result of `run` and of `wait`.
#[derive(Serialize, Deserialize)]
pub struct EndedRun {
    pub sandbox: SandboxName,
    pub workspace: HostPath,
    pub run: RunId,
    pub exit_code: u8,
    pub reason: Reason,
    pub duration_ms: u64,
    pub from: Version,
    pub version: Version,
    pub files_changed: u64,
    pub git_files_changed: u64,
    pub container: Vec<HostPath>,
    pub set_aside: Vec<RelPath>,
    pub not_covered: Vec<RelPath>,
    pub denied: Vec<Denied>,
    pub denied_tools: Vec<ToolUse>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exit,
    Signal,
    Timeout,
    Memory,
    Pids,
    Disk,
    Stopped,
}

impl EndedRun {
    /// `opening` is the checkpoint from before it.
    pub fn new(sandbox: &Sandbox, opening: Version, finished: Finished) -> Self {
        let Finished { event, denied, denied_tools, not_covered, .. } = finished;
        let reason = match event.end {
            Some(End::DiskLimit(_)) => Reason::Disk,
            _ if event.stopped => Reason::Stopped,
            Some(End::Exited(_) | End::NotFound(_) | End::NotExecutable(_)) => Reason::Exit,
            Some(End::Signalled(_)) | None => Reason::Signal,
            Some(End::TimedOut(_)) => Reason::Timeout,
            Some(End::MemoryLimit(_)) => Reason::Memory,
            Some(End::ProcessLimit(_)) => Reason::Pids,
        };
        Self {
            sandbox: sandbox.name.clone(),
            workspace: sandbox.workspace.clone(),
            run: event.run,
            exit_code: event.exit_code.unwrap_or(KILLED),
            reason,
            duration_ms: event.duration.as_millis().try_into().unwrap_or(u64::MAX),
            from: opening,
            version: event.version,
            files_changed: event.files,
            git_files_changed: event.git_files,
            container: event.container,
            set_aside: event.set_aside,
            not_covered,
            denied,
            denied_tools,
        }
    }
}

/// Of one sandbox, or of all on every node that is up. Oldest first.
pub async fn find(
    client: &Client,
    sandbox: Option<&Sandbox>,
    which: WhichRuns,
) -> Result<Vec<RunStatus>> {
    let nodes = match sandbox {
        Some(sandbox) => vec![sandbox.node.clone()],
        None => client.nodes().await?.into_iter().filter_map(|it| Some(it.status?.name)).collect(),
    };
    let call = FindRuns { sandbox: sandbox.map(|it| it.id), which };
    let ask = async |node: NodeName| client.on_node(&node).call(call.clone()).await;
    let mut found = try_join_all(nodes.into_iter().map(ask)).await?.concat();
    found.sort_by_key(|status| status.started_at);
    Ok(found)
}

/// The nodes whose runs cannot be found now.
pub async fn nodes_down(client: &Client) -> Result<Vec<NodeName>> {
    Ok(client
        .nodes()
        .await?
        .into_iter()
        .filter(|it| it.status.is_none())
        .map(|it| it.name)
        .collect())
}

/// The run whose id starts with `start`, in any sandbox. It waits for a node that may be restarting.
pub async fn named(client: &Client, start: &str) -> Result<RunStatus> {
    let (began, mut down) = (Instant::now(), Vec::new());
    let mut found = loop {
        let found = find(client, None, WhichRuns::Named(start.into())).await?;
        if !found.is_empty() {
            break found;
        }
        let was_down = std::mem::replace(&mut down, nodes_down(client).await?);
        if down.is_empty() && was_down.is_empty() {
            break found;
        } else if !down.is_empty() && began.elapsed() > RESTART {
            let (start, down) = (printable(start), some_of(&down));
            return Err(Error::unavailable(format!(
                "run {start} is on no node that is up; down: {down}"
            ))
            .hint(
                "a detached run goes on meanwhile; try again when `sandkeep nodes` shows its node",
            ));
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    let start = printable(start);
    match found.pop() {
        Some(only) if found.is_empty() => Ok(only),
        None => Err(Error::not_found(format!("there is no run {start}"))
            .hint("`sandkeep ps --all` lists the live runs")),
        _ => Err(Error::refused(format!("several runs have ids that start with `{start}`"))
            .hint("give more of the id")),
    }
}

pub async fn list(client: &Client, sandbox: Option<&Sandbox>) -> Result<Vec<LiveRun>> {
    let item = async |status: RunStatus| {
        let RunStatus { run, sandbox, command, started_at, service, detached, .. } = status;
        let ports = client.on_node(&sandbox.node).call(ListPorts { run }).await.unwrap_or_default();
        let ports = ports.into_iter().map(|it| Port::new(it.port, it.address)).collect();
        LiveRun {
            run,
            sandbox: sandbox.name,
            node: sandbox.node,
            command,
            started_at,
            service,
            detached,
            ports,
        }
    };
    Ok(join_all(find(client, sandbox, WhichRuns::Live).await?.into_iter().map(item)).await)
}

impl Port {
    pub fn new(port: u16, address: std::net::SocketAddr) -> Self {
        Self { port, host_port: address.port(), url: format!("http://{address}") }
    }
}

/// A request about `run` that is safe to repeat. It goes to the run's node, and outlasts a restart.
async fn insist<C: Call + Clone>(client: &Client, run: &RunStatus, call: C) -> Result<C::Reply> {
    client.on_node(&run.sandbox.node).insist(call, PATIENCE).await
}

pub async fn wait(client: &Client, run: &RunStatus) -> Result<EndedRun> {
    loop {
        let call = AwaitRun { sandbox: run.sandbox.id, run: run.run };
        if let Some(finished) = insist(client, run, call).await? {
            return Ok(EndedRun::new(&run.sandbox, run.opening, finished));
        }
    }
}

/// One that has ended already is left as it is.
pub async fn stop(client: &Client, run: &RunStatus) -> Result<EndedRun> {
    insist(client, run, StopRun { sandbox: run.sandbox.id, run: run.run }).await?;
    wait(client, run).await
}

/// The result of `publish`.
#[derive(Serialize)]
pub struct Published {
    pub run: RunId,
    #[serde(flatten)]
    pub port: Port,
}

/// Makes a port reachable on this machine's loopback. Without the start of a run's id, it takes the
/// newest service, or else the newest run. `None` if no such run is live.
pub async fn publish(
    session: Session<'_>,
    sandbox: &Sandbox,
    run: Option<&str>,
    port: u16,
) -> Result<Option<Published>> {
    let live = find(session.client, Some(sandbox), WhichRuns::Live).await?.into_iter();
    let live = live.filter(|one| run.is_none_or(|start| one.run.starts_with(start)));
    let Some(run) = live.max_by_key(|one| one.service).map(|one| one.run) else { return Ok(None) };
    let mut address = session.client.call(PublishPort { run, port }).await?;
    if session.client.is_remote() {
        let wanted = vec![Publish { host_port: None, port }];
        let forwarded = forward_in_background(session, run, wanted, vec![port]).await?;
        address = forwarded.first().map_or(address, |(_, here)| *here);
    }
    Ok(Some(Published { run, port: Port::new(port, address) }))
}

/// A live run, or a fork that has none.
#[derive(Clone)]
pub struct Activity {
    pub sandbox: Sandbox,
    pub run: Option<RunStatus>,
    pub is_fork: bool,
    /// How many tool calls in its sandbox wait for the user's approval.
    pub approvals: usize,
}

/// Every live run and every fork, on the nodes that are up. Oldest first.
pub async fn activities(client: &Client) -> Result<Vec<Activity>> {
    let (live, sandboxes, approvals) = tokio::try_join!(
        find(client, None, WhichRuns::Live),
        client.sandboxes(),
        client.call(Approvals {})
    )?;
    let up: Vec<_> =
        client.nodes().await?.into_iter().filter_map(|it| Some(it.status?.name)).collect();
    let mut sandboxes: Vec<_> =
        sandboxes.into_iter().filter(|it| !it.destroyed && up.contains(&it.node)).collect();
    sandboxes.sort_by_key(|sandbox| sandbox.created_at);
    let mut all = Vec::new();
    for sandbox in sandboxes {
        let kin = client.on_node(&sandbox.node).call(Kin { sandbox: sandbox.id }).await?;
        let approvals = approvals.iter().filter(|one| one.sandbox == sandbox.name).count();
        let idle = Activity { sandbox, run: None, is_fork: !kin.origins.is_empty(), approvals };
        let runs = live.iter().filter(|run| run.sandbox.id == idle.sandbox.id);
        let runs: Vec<_> =
            runs.map(|run| Activity { run: Some(run.clone()), ..idle.clone() }).collect();
        all.extend((runs.is_empty() && idle.is_fork).then_some(idle).into_iter().chain(runs));
    }
    Ok(all)
}

/// A reader's place in the output of a detached run.
pub struct Output<'a> {
    client: &'a Client,
    run: &'a RunStatus,
    pub position: u64,
    /// Where the record ended at the first reading.
    first_end: Option<u64>,
}

impl<'a> Output<'a> {
    pub fn of(client: &'a Client, run: &'a RunStatus) -> Result<Self> {
        if !run.detached {
            let why = format!(
                "run {} was not detached, so its output went to whoever started it",
                run.run
            );
            return Err(
                Error::refused(why).hint("`sandkeep run --detach -- CMD` starts one that is")
            );
        }
        Ok(Self { client, run, position: 0, first_end: None })
    }

    /// For [`Reader::Once`], the last page is the one that reaches what was there at the start.
    pub async fn next(&mut self, reader: Reader) -> Result<OutputPage> {
        let Self { client, run, position, .. } = *self;
        let call = ReadOutput { sandbox: run.sandbox.id, run: run.run, position, reader };
        let OutputPage { page, is_last } = insist(client, run, call).await?;
        self.position = page.next;
        let has_caught_up =
            page.chunks.is_empty() || page.next >= *self.first_end.get_or_insert(page.end);
        Ok(OutputPage { page, is_last: is_last || reader == Reader::Once && has_caught_up })
    }
}

/// For as long as the result is kept, the sandbox's runs on this machine ask about connections that no rule allows.
pub async fn attend(client: &Client, sandbox: &Sandbox) -> Option<std::fs::File> {
    let private =
        client.call(sandkeep_protocol::runtime::PrivateDir { sandbox: sandbox.id }).await.ok();
    sandkeep_supervisor::attend(&private.filter(|_| !client.is_remote())?.path)
}
