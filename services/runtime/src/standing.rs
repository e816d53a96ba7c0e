//! Whether this node is in service, drained or forgotten.
//!
//! A node changes no sandbox unless it has read its state from the log within the last [`LEASE`]. So one
//! that was cut off or suspended, and forgotten meanwhile, learns of that before it acts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandkeep_bus::Expect;
use sandkeep_confine::Process;
use sandkeep_protocol::moves::AskAbout;
use sandkeep_protocol::node::{ForgetNode, NodeChanged, NodeState, SetNodeState};
use sandkeep_protocol::policy::user_wide;
use sandkeep_rpc::Link;
use sandkeep_service::blocking;
use sandkeep_types::{Error, ErrorKind, NodeName, Result, SandboxId, Timestamp};

use crate::Runtime;
use crate::lifecycle::PRIVATE_DIRECTORY;
use crate::timeline::{RunRecord, Timeline};

const LEASE: Duration = Duration::from_secs(1);
/// A node that is only restarting answers within this.
const RESTART: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Standing {
    known: Mutex<Known>,
    reading: tokio::sync::Mutex<()>,
}

#[derive(Clone, Copy, Default)]
struct Known {
    state: NodeState,
    /// Of the event that set it.
    seq: Option<u64>,
    /// By both clocks: the first stands still while the machine sleeps, and the second can be set back.
    read_at: Option<(Instant, Timestamp)>,
}

impl Standing {
    /// However old that is.
    pub fn last_read(&self) -> NodeState {
        self.known.lock().state
    }

    fn fresh(&self) -> Option<NodeState> {
        let Known { state, read_at, .. } = *self.known.lock();
        let (instant, time) = read_at?;
        (instant.elapsed().max(Timestamp::now().since(time)) < LEASE).then_some(state)
    }
}

pub fn forgotten(node: &NodeName) -> Error {
    Error::unavailable(format!("the node {node} was forgotten")).hint(format!(
        "`sandkeep nodes forget {node}` brings back what it still has; if it runs again, `sandkeep \
         nodes resume {node}` puts it in service"
    ))
}

pub fn no_cluster() -> Error {
    Error::refused("only a cluster has other nodes").hint("SANDKEEP_NATS_URL selects one")
}

pub async fn state_of(link: &Link, node: &NodeName) -> Result<(NodeState, Expect)> {
    let (newest, expect) = link.last(NodeChanged::subject(node)).await?;
    Ok((NodeState::after(newest), expect))
}

async fn record(link: &Link, node: &NodeName, state: NodeState, expect: Expect) -> Result<()> {
    let changed = NodeChanged { node: node.clone(), state };
    link.append(&NodeChanged::about(node), &changed, expect).await.map(drop)
}

impl Runtime {
    pub async fn state(&self, link: &Link) -> Result<NodeState> {
        if self.is_only_node {
            return Ok(NodeState::InService);
        } else if let Some(state) = self.standing.fresh() {
            return Ok(state);
        }
        let _alone = self.standing.reading.lock().await;
        match self.standing.fresh() {
            Some(state) => Ok(state),
            None => self.read_state(link).await,
        }
    }

    /// The caller holds `reading`.
    async fn read_state(&self, link: &Link) -> Result<NodeState> {
        let read_at = Some((Instant::now(), Timestamp::now()));
        let (newest, _) = link.last(NodeChanged::subject(link.node())).await?;
        let (seq, state) = (newest.as_ref().map(|event| event.seq), NodeState::after(newest));
        let was = *self.standing.known.lock();
        if seq != was.seq {
            self.registry.catch_up(link).await?;
            if state == NodeState::Forgotten {
                self.stand_down(link).await?;
            }
        }
        *self.standing.known.lock() = Known { state, seq, read_at };
        Ok(state)
    }

    /// Ends the runs that were live when this node was lost. Its files stay, since they may be the only
    /// copy of what was never pushed.
    async fn stand_down(&self, link: &Link) -> Result<()> {
        tracing::warn!(
            "this node was forgotten, and has no sandbox until `sandkeep nodes resume {}`; the files of \
             its former ones stay in {}",
            link.node(),
            self.state_dir
        );
        self.watched.lock().clear();
        self.idle_since.lock().clear();
        let names =
            self.state_dir.join(PRIVATE_DIRECTORY).read_dir().into_iter().flatten().flatten();
        let ids = names.filter_map(|name| name.file_name().to_str()?.parse::<SandboxId>().ok());
        for id in Vec::from_iter(ids) {
            self.timelines.catch_up_on(link, id).await?;
            let entry = self.known(link, id).await?;
            let goes_on_elsewhere = entry.is_some_and(|it| !self.is_home_of(link, &it.sandbox));
            let was_here =
                |run: &&RunRecord| run.finished.as_ref().map_or(!goes_on_elsewhere, |end| end.late);
            let supervisors = |all: &Timeline| {
                Vec::from_iter(all.runs.iter().filter(was_here).map(|run| run.supervisor.clone()))
            };
            let supervisors = self.timelines.read(link, id, supervisors).await?;
            blocking(move || supervisors.iter().try_for_each(Process::kill)).await?;
        }
        Ok(())
    }

    pub async fn set_node_state(self: Arc<Self>, link: Link, call: SetNodeState) -> Result<()> {
        if self.is_only_node {
            return Err(no_cluster());
        }
        let (_alone, node) = (self.standing.reading.lock().await, link.node());
        let (state, expect) = state_of(&link, node).await?;
        // If it was forgotten, it must have stood down before it serves again.
        self.read_state(&link).await?;
        match (state, call.state) {
            (_, NodeState::Forgotten) => Err(Error::usage("a node cannot forget itself")),
            (NodeState::Forgotten, NodeState::Drained) => Err(forgotten(node)),
            (state, wanted) if state == wanted => Ok(()),
            (_, wanted) => {
                record(&link, node, wanted, expect).await?;
                self.read_state(&link).await.map(drop)
            }
        }
    }

    pub async fn forget_node(self: Arc<Self>, link: Link, call: ForgetNode) -> Result<()> {
        if self.is_only_node {
            return Err(no_cluster());
        }
        let node = &call.node;
        let (state, expect) = state_of(&link, node).await?;
        if state != NodeState::Forgotten {
            let asked =
                link.on(node).patient(RESTART).call(AskAbout { sandbox: user_wide().id }).await;
            if !asked.is_err_and(|error| error.kind == ErrorKind::Unavailable) {
                return Err(Error::refused(format!("the node {node} still answers")).hint(format!(
                    "`sandkeep nodes drain {node}` moves its sandboxes whole; if its disk is lost, stop \
                     its services first"
                )));
            }
            record(&link, node, NodeState::Forgotten, expect).await?;
        }
        tokio::time::sleep(LEASE).await;
        Ok(())
    }
}
