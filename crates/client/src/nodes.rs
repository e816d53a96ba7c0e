//! The nodes of a cluster.

use std::collections::BTreeMap;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use sandkeep_bus::is_no_responder;
use sandkeep_protocol::node::NodeStatus;
use sandkeep_protocol::{Call, Service, subject};
use sandkeep_types::{Error, ErrorKind, NodeName, Result, Timestamp, did_you_mean, some_of};

use crate::Client;

pub struct ClusterNode {
    pub name: NodeName,
    /// When its runtime last started. The embedded daemon does not say.
    pub started_at: Option<Timestamp>,
    /// Absent while it is down.
    pub status: Option<NodeStatus>,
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
    async fn announced(&self) -> Result<BTreeMap<NodeName, Option<Timestamp>>> {
        if !self.is_clustered() {
            return Ok([(self.environment.node.clone(), None)].into());
        }
        let events = self.link.events(subject::ALL_NODES, 0, false).await?;
        events.map_ok(|event| (event.header.node, Some(event.header.time))).try_collect().await
    }

    pub async fn nodes(&self) -> Result<Vec<ClusterNode>> {
        let ask = async |(name, started_at)| match self.link.health(&name).await {
            Err(error) if error.kind == ErrorKind::Refused => Err(error),
            status => Ok(ClusterNode { status: status.ok(), name, started_at }),
        };
        try_join_all(self.announced().await?.into_iter().map(ask)).await
    }

    /// This client if its node is up, and else one for the least loaded node that is. Any node
    /// can look a sandbox up.
    pub async fn on_any_node(&self) -> Self {
        if !self.is_clustered() || self.link.health(self.node()).await.is_ok() {
            return self.clone();
        }
        self.on_least_loaded().await
    }

    /// This client if it is on a node that is up, and else one for the least loaded node.
    pub async fn for_new_sandbox(&self) -> Self {
        if self.is_remote() { self.on_least_loaded().await } else { self.on_any_node().await }
    }

    async fn on_least_loaded(&self) -> Self {
        let up = self.nodes().await.into_iter().flatten().filter_map(|node| node.status);
        let least = up.min_by_key(|status| (status.live_runs, status.sandboxes));
        least.map_or_else(|| self.clone(), |status| self.on_node(&status.name))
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
                .hint(format!("on that node, {start}"))
        } else if *node == self.environment.node {
            let known = some_of(&known.keys().collect::<Vec<_>>());
            Error::not_found(format!("this machine ({node}) is no node of the cluster, so name a sandbox")).hint(format!(
                "`-n NAME` picks one of `sandkeep list`, and `sandkeep create NAME --from .` makes one; \
                 if this is one of the nodes {known}, set SANDKEEP_NODE"
            ))
        } else {
            let guess = did_you_mean(node.as_str(), known.keys());
            let known = some_of(&known.keys().collect::<Vec<_>>());
            Error::not_found(format!("there is no node named {node}{guess}"))
                .hint(format!("the cluster has {known}"))
        }
    }
}
