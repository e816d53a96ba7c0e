//! A cluster's nodes: listing them, moving a sandbox between them, and draining or forgetting one.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use sandkeep_client::Client;
use sandkeep_protocol::container::Describe;
use sandkeep_protocol::moves::{MoveSandbox, Recover, Recovered};
use sandkeep_protocol::node::{Demand, ForgetNode, Health, NodeState, SetNodeState};
use sandkeep_protocol::runs::{FindRuns, WhichRuns};
use sandkeep_protocol::runtime::{Prune, Sandbox};
use sandkeep_types::{
    Error, ErrorKind, HostPath, NodeName, Result, SandboxId, SandboxName, Timestamp, UserName,
    Version,
};
use serde::Serialize;

use crate::backup::Recovery;
use crate::{Session, runs};

/// How many sandboxes are on their way at one time.
const AT_ONCE: usize = 4;
const LOOK_AGAIN: Duration = Duration::from_millis(200);

/// An item of `nodes`.
#[derive(Serialize)]
pub struct NodeItem {
    pub name: NodeName,
    pub up: bool,
    pub state: NodeState,
    pub started_at: Option<Timestamp>,
    #[serde(flatten)]
    pub load: Option<Load>,
}

#[derive(Serialize)]
pub struct Load {
    pub version: String,
    pub sandboxes: u64,
    pub live_runs: u64,
    pub roots: Vec<HostPath>,
}

#[derive(Clone, Serialize)]
pub struct Which {
    pub id: SandboxId,
    pub name: SandboxName,
    pub owner: Option<UserName>,
}

#[derive(Serialize)]
pub struct MovedItem {
    #[serde(flatten)]
    pub sandbox: Which,
    pub from: NodeName,
    pub node: NodeName,
    pub workspace: HostPath,
    pub moved_bytes: u64,
    /// The old workspace, if it stays on the old node.
    pub left: Option<HostPath>,
}

/// A sandbox that is still where it was.
#[derive(Serialize)]
pub struct Staying {
    #[serde(flatten)]
    pub sandbox: Which,
    pub error: Error,
}

#[derive(Serialize)]
pub struct Drained {
    pub node: NodeName,
    pub moved: Vec<MovedItem>,
    pub staying: Vec<Staying>,
}

#[derive(Serialize)]
pub struct Forgotten {
    pub node: NodeName,

    pub recovered: Vec<RecoveredItem>,
    /// Nothing of these was pushed or backed up. They are purged.
    pub lost: Vec<Which>,
    pub staying: Vec<Staying>,
}

#[derive(Serialize)]
pub struct RecoveredItem {
    #[serde(flatten)]
    pub sandbox: Which,
    /// Absent in a dry run.
    pub node: Option<NodeName>,
    pub snapshot: Version,
    pub taken_at: Timestamp,
    pub lost_snapshots: u64,
    pub lost_labels: Vec<String>,
    pub lost_runs: u64,
    /// When the backup took the private home that it has. Absent: that is lost.
    pub home_as_of: Option<Timestamp>,
}

#[derive(Serialize)]
pub struct Resumed {
    pub node: NodeName,
    state: NodeState,
}

impl From<&Sandbox> for Which {
    fn from(sandbox: &Sandbox) -> Self {
        Self { id: sandbox.id, name: sandbox.name.clone(), owner: sandbox.owner.clone() }
    }
}

pub async fn list(client: &Client) -> Result<Vec<NodeItem>> {
    let items = client.nodes().await?.into_iter().map(|node| {
        let load = node.status.map(|it| Load {
            version: it.version,
            sandboxes: it.sandboxes,
            live_runs: it.live_runs,
            roots: it.roots,
        });
        let (up, state) = (load.is_some(), node.state);
        NodeItem { name: node.name, up, state, started_at: node.started_at, load }
    });
    Ok(items.collect())
}

async fn require_operator_of(client: &Client, node: &NodeName) -> Result<()> {
    if client.is_through_gateway() {
        return Err(Error::refused("a gateway's user cannot do that")
            .hint("it is for the cluster's operator"));
    } else if !client.is_clustered() {
        return Err(
            Error::refused("only a cluster has other nodes").hint("SANDKEEP_NATS_URL selects one")
        );
    }
    client.require_node(node).await
}

/// A node of an earlier release would go on sending people to where the sandbox was.
async fn require_upgraded(client: &Client) -> Result<()> {
    let mut statuses = client.nodes().await?.into_iter().filter_map(|node| node.status);
    statuses.find(|status| status.state.is_none()).map_or(Ok(()), |old| {
        Err(Error::refused(format!("the node {} runs a release that knows of no moves", old.name))
            .hint("upgrade it first"))
    })
}

async fn sandboxes_on(client: &Client, node: &NodeName) -> Result<Vec<Sandbox>> {
    let mut all = client.sandboxes().await?;
    all.retain(|sandbox| sandbox.node == *node);
    all.sort_by_key(|sandbox| (sandbox.name.clone(), sandbox.created_at));
    Ok(all)
}

/// Without `to`, it goes to the least loaded of the other nodes.
pub async fn move_to(
    client: &Client,
    sandbox: &Sandbox,
    to: Option<NodeName>,
    stops_runs: bool,
) -> Result<MovedItem> {
    require_operator_of(client, to.as_ref().unwrap_or(&sandbox.node)).await?;
    require_upgraded(client).await?;
    if let Some(to) = &to {
        client.on_node(to).call(Health {}).await?;
    }
    send(client, sandbox, to, stops_runs).await
}

async fn send(
    client: &Client,
    sandbox: &Sandbox,
    to: Option<NodeName>,
    stops_runs: bool,
) -> Result<MovedItem> {
    let client = &client.on_node(&sandbox.node);
    let to = match to {
        Some(to) => to,
        None => {
            let container = client.call(Describe { sandbox: sandbox.id }).await?;
            let demand = Demand::like(sandbox.settings.clone(), container.as_ref());
            client.node_for(&sandbox.name, &demand, &sandbox.node).await?
        }
    };
    let moved = client.call(MoveSandbox { sandbox: sandbox.id, to, stops_runs }).await?;
    Ok(MovedItem {
        sandbox: sandbox.into(),
        from: sandbox.node.clone(),
        node: moved.sandbox.node,
        workspace: moved.sandbox.workspace,
        moved_bytes: moved.moved_bytes,
        left: moved.left,
    })
}

/// The node takes no new sandbox from now on, and each of its own moves once it has no live run. After
/// `wait`, those that still have one are stopped if `force`, and else stay.
pub async fn drain(
    session: Session<'_>,
    node: NodeName,
    wait: Duration,
    force: bool,
) -> Result<Drained> {
    let (client, began) = (&session.client.on_node(&node), Instant::now());
    require_operator_of(client, &node).await?;
    require_upgraded(client).await?;
    client.call(SetNodeState { state: NodeState::Drained }).await?;
    let (mut moved, mut staying, mut has_told) = (Vec::new(), Vec::<Staying>::new(), false);
    let mut failed_once = HashSet::new();
    loop {
        let is_late = began.elapsed() >= wait;
        let coming = client.call(Health {}).await?.coming;
        let mut left = sandboxes_on(client, &node).await?;
        staying.retain(|it| left.iter().any(|one| one.id == it.sandbox.id));
        left.retain(|one| staying.iter().all(|it| it.sandbox.id != one.id));
        if left.is_empty() && (coming == 0 || is_late) {
            break;
        }
        let mut busy = HashSet::new();
        if !is_late {
            let live = client.call(FindRuns { sandbox: None, which: WhichRuns::Live }).await?;
            busy.extend(live.into_iter().map(|run| run.sandbox.id));
        }
        left.retain(|one| !busy.contains(&one.id));
        if left.is_empty() {
            if !std::mem::replace(&mut has_told, true) {
                let wait = humantime::format_duration(wait);
                session
                    .observer
                    .note(&format!("waiting up to {wait} for the work on {node} to end"));
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
        let each = async |one: Sandbox| (send(client, &one, None, force && is_late).await, one);
        let mut outcomes = stream::iter(left).map(each).buffered(AT_ONCE);
        while let Some((outcome, sandbox)) = outcomes.next().await {
            let error = match outcome {
                Ok(one) => {
                    moved.push(one);
                    continue;
                }
                Err(error) => error,
            };
            // A run may have begun, or the chosen node have filled up, since they were asked.
            let live = runs::find(client, Some(&sandbox), WhichRuns::Live).await?;
            if (is_late || live.is_empty()) && !failed_once.insert(sandbox.id) {
                staying.push(Staying { sandbox: (&sandbox).into(), error });
            }
        }
    }
    if let Err(error) = client.call(Prune {}).await {
        session.observer.failed(&error.context(format!("cannot free the store of {node}")));
    }
    Ok(Drained { node, moved, staying })
}

pub async fn resume(client: &Client, node: NodeName) -> Result<Resumed> {
    require_operator_of(client, &node).await?;
    let state = NodeState::InService;
    client.on_node(&node).call(SetNodeState { state }).await.map(|()| Resumed { node, state })
}

/// A client for a node that is up and is not `lost`.
async fn survivor(client: &Client, lost: &NodeName) -> Result<Client> {
    let nodes = client.nodes().await?;
    if nodes
        .iter()
        .any(|it| it.name == *lost && it.status.is_some() && it.state != NodeState::Forgotten)
    {
        return Err(Error::refused(format!("the node {lost} still answers")).hint(format!(
            "`sandkeep nodes drain {lost}` moves its sandboxes whole; if its disk is lost, stop its services first"
        )));
    }
    let other = nodes.iter().find(|it| it.name != *lost && it.status.is_some());
    other.map(|it| client.on_node(&it.name)).ok_or_else(|| {
        Error::unavailable(format!("no other node than {lost} is up"))
            .hint("start one, with a name of its own")
    })
}

/// Gives up a node that does not answer. Each of its sandboxes comes back elsewhere from its newest snapshot
/// that was pushed or is in `backup`, or is purged if it has none. It can be repeated for those that stay.
pub async fn forget(
    client: &Client,
    node: NodeName,
    backup: Option<&Path>,
    dry_run: bool,
) -> Result<Forgotten> {
    require_operator_of(client, &node).await?;
    let client = &survivor(client, &node).await?;
    require_upgraded(client).await?;
    let backup = match backup {
        Some(path) => Some(&Recovery::open(client, path).await?),
        None => None,
    };
    if !dry_run {
        client.call(ForgetNode { node: node.clone() }).await?;
    }
    let each = async |one: Sandbox| (recover(client, &one, backup, dry_run).await, one);
    let outcomes: Vec<_> = stream::iter(sandboxes_on(client, &node).await?)
        .map(each)
        .buffered(AT_ONCE)
        .collect()
        .await;
    let (mut recovered, mut lost, mut staying) = (Vec::new(), Vec::new(), Vec::new());
    for (outcome, sandbox) in outcomes {
        let sandbox = Which::from(&sandbox);
        match outcome {
            Err(error) => staying.push(Staying { sandbox, error }),
            Ok((_, Recovered { snapshot: None, .. })) => lost.push(sandbox),
            Ok((
                node,
                Recovered {
                    snapshot: Some((snapshot, taken_at)),
                    lost_snapshots,
                    lost_labels,
                    lost_runs,
                    home_as_of,
                    ..
                },
            )) => {
                recovered.push(RecoveredItem {
                    home_as_of,
                    sandbox,
                    node,
                    snapshot,
                    taken_at,
                    lost_snapshots,
                    lost_labels,
                    lost_runs,
                });
            }
        }
    }
    Ok(Forgotten { node, recovered, lost, staying })
}

/// Also returns the node that has it now.
async fn recover(
    client: &Client,
    sandbox: &Sandbox,
    backup: Option<&Recovery>,
    dry_run: bool,
) -> Result<(Option<NodeName>, Recovered)> {
    let backed_up = match backup {
        Some(backup) => backup.of(client, sandbox.id).await?,
        None => None,
    };
    let request = |dry_run| Recover {
        sandbox: sandbox.id,
        gives_up: false,
        dry_run,
        backup: backed_up.clone(),
    };
    let foreseen = client.call(request(true)).await?;
    let gives_up = format!("`sandkeep destroy --purge --force {}` gives it up", sandbox.id);
    if foreseen.snapshot.is_none()
        && backed_up.as_ref().is_some_and(|it| it.exported.files.is_some())
    {
        return Err(Error::damaged("none of its present snapshots is whole in the backup").hint(
            format!("to get at its files, restore the backup as a second cluster; {gives_up}"),
        ));
    } else if dry_run {
        return Ok((None, foreseen));
    } else if foreseen.snapshot.is_none() {
        return Ok((None, client.call(request(false)).await?));
    }
    let demand = Demand::like(sandbox.settings.clone(), foreseen.container.as_ref());
    let node = client.node_for(&sandbox.name, &demand, &sandbox.node).await?;
    let there = client.on_node(&node);
    let recovered = match backup {
        Some(backup) => {
            backup.with_objects_on(&there, sandbox.id, there.call(request(false))).await
        }
        None => there.call(request(false)).await,
    };
    match recovered {
        Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Damaged) => {
            Err(error.hint(gives_up))
        }
        recovered => Ok((Some(node), recovered?)),
    }
}

/// Purges a forgotten node's sandbox, whatever was pushed of it.
pub(crate) async fn give_up(client: &Client, sandbox: &Sandbox) -> Result<()> {
    let request = Recover { sandbox: sandbox.id, gives_up: true, dry_run: false, backup: None };
    survivor(client, &sandbox.node).await?.call(request).await.map(drop)
}
