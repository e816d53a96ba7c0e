//! The nodes of a cluster.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use sandkeep_bus::is_no_responder;
use sandkeep_protocol::node::{NodeChanged, NodeState, NodeStatus};
use sandkeep_protocol::runtime::{Named, Sandbox};
use sandkeep_protocol::{Call, Service, subject};
use sandkeep_types::{Error, ErrorKind, NodeName, Result, Timestamp, did_you_mean, some_of};

use crate::Client;

pub struct ClusterNode {
    pub name: NodeName,
    /// When its runtime last started. The embedded daemon does not say.
    pub started_at: Option<Timestamp>,
    /// Absent while it is down.
    pub status: Option<NodeStatus>,
    pub state: NodeState,
}

/// The nodes' starts, as they were last read.
#[derive(Default)]
pub(crate) struct Announcements {
    nodes: BTreeMap<NodeName, Option<Timestamp>>,
    /// The sequence and the time of the last event among them.
    newest: Option<(u64, Timestamp)>,
}

impl Client {
    pub fn is_clustered(&self) -> bool {
        self.environment.nats_url.is_some() || self.is_through_gateway()
    }

    pub fn is_through_gateway(&self) -> bool {
        self.environment.gateway.is_some()
    }

    /// Whether requests go to another node than the one that this process is on.
    pub fn is_remote(&self) -> bool {
        self.is_through_gateway() || self.is_clustered() && *self.node() != self.environment.node
    }

    /// Every node that has ever started, with when it last did.
    pub(crate) async fn announced(&self) -> Result<BTreeMap<NodeName, Option<Timestamp>>> {
        if !self.is_clustered() {
            return Ok([(self.environment.node.clone(), None)].into());
        }
        // To read the newest event is much cheaper than to read all. A gateway offers only the second.
        let newest = match self.is_through_gateway() {
            true => None,
            false => self
                .link
                .last(subject::ALL_NODES.into())
                .await?
                .0
                .map(|it| (it.seq, it.header.time)),
        };
        let mut known = self.announcements.lock().await;
        if newest.is_none() || known.newest != newest {
            let events = self.link.events(subject::ALL_NODES, 0, false).await?;
            let starts = events.map_ok(|event| (event.header.node, Some(event.header.time)));
            *known = Announcements { nodes: starts.try_collect().await?, newest };
        }
        Ok(known.nodes.clone())
    }

    /// One that was forgotten is listed only while it answers.
    pub async fn nodes(&self) -> Result<Vec<ClusterNode>> {
        let ask = async |(name, started_at)| {
            let status = match self.link.health(&name).await {
                Err(error) if error.kind == ErrorKind::Refused => return Err(error),
                status => status.ok(),
            };
            let state = match &status {
                Some(status) => status.state.unwrap_or_default(),
                None => self.state_of(&name).await?,
            };
            Ok(ClusterNode { status, name, started_at, state })
        };
        let mut all = try_join_all(self.announced().await?.into_iter().map(ask)).await?;
        all.retain(|node| node.status.is_some() || node.state != NodeState::Forgotten);
        Ok(all)
    }

    /// From the log, so the node may be down.
    pub async fn state_of(&self, node: &NodeName) -> Result<NodeState> {
        Ok(NodeState::after(self.link.last(NodeChanged::subject(node)).await?.0))
    }

    /// Fails unless a node of that name has ever started.
    pub async fn require_node(&self, node: &NodeName) -> Result<()> {
        let known = self.announced().await?;
        if known.contains_key(node) { Ok(()) } else { Err(no_such_node(node, &known)) }
    }

    /// This client if its node is up, and else one for the least busy node that is. Any node can look a
    /// sandbox up.
    pub async fn on_any_node(&self) -> Self {
        if !self.is_clustered() || self.link.health(self.node()).await.is_ok() {
            return self.clone();
        }
        let up = self.nodes().await.into_iter().flatten().filter_map(|node| node.status);
        let least = up.min_by_key(|status| (status.live_runs, status.sandboxes));
        least.map_or_else(|| self.clone(), |status| self.on_node(&status.name))
    }

    /// As [`Self::call`], on the sandbox's node. If the sandbox moves meanwhile, the request follows it.
    pub async fn call_at<C: Call + Clone>(
        &self,
        sandbox: &Sandbox,
        request: C,
    ) -> Result<C::Reply> {
        let mut client = self.on_node(&sandbox.node);
        loop {
            let error = match client.call(request.clone()).await {
                Err(error) if error.kind == ErrorKind::Conflict && self.is_clustered() => error,
                reply => return reply,
            };
            let now = client.call(Named { name: sandbox.id.to_string().parse()? }).await?.node;
            if now == *client.node() {
                return Err(error);
            }
            client = self.on_node(&now);
        }
    }

    /// Not so where the service was reached, and found another missing.
    pub(crate) fn is_unserved<C: Call>(&self, error: &Error) -> bool {
        self.is_clustered()
            && C::SERVICE != Service::Supervisor
            && is_no_responder(error)
            && error.message.ends_with(&subject::rpc(C::SERVICE, self.node(), C::NAME))
    }

    pub(crate) async fn explain(&self, service: Service, error: Error) -> Error {
        let (node, Ok(known)) = (self.node(), self.announced().await) else { return error };
        let start = format!("start `sandkeep-{service}` with the same SANDKEEP_NATS_URL");
        if !service.is_per_node() {
            Error::unavailable(format!("the {service} service is not running")).hint(start)
        } else if known.is_empty() || known.contains_key(node) {
            Error::unavailable(format!("the {service} service of the node {node} is not running"))
                .hint(match self.is_through_gateway() || self.link.caller().is_some() {
                    true => "try again later, or tell the operator".into(),
                    false => format!("on that node, {start}; if the node is lost for good, `sandkeep nodes forget {node}`"),
                })
        } else if *node == self.environment.node {
            let known = some_of(&known.keys().collect::<Vec<_>>());
            Error::not_found(format!("this machine ({node}) is no node of the cluster, so name a sandbox")).hint(format!(
                "`-n NAME` picks one of `sandkeep list`, and `sandkeep create NAME --from .` makes one; \
                 if this is one of the nodes {known}, set SANDKEEP_NODE"
            ))
        } else if self.is_through_gateway() {
            // A gateway does not list a node that was forgotten.
            Error::not_found(format!("there is no node named {node}, or it has been lost"))
                .hint("`sandkeep nodes` lists the nodes, and `sandkeep list` your sandboxes")
        } else {
            no_such_node(node, &known)
        }
    }
}

fn no_such_node(node: &NodeName, known: &BTreeMap<NodeName, Option<Timestamp>>) -> Error {
    let guess = did_you_mean(node.as_str(), known.keys());
    Error::not_found(format!("there is no node named {node}{guess}"))
        .hint(format!("the cluster has {}", some_of(&Vec::from_iter(known.keys()))))
}
