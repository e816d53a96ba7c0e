//! This node among others: being found, and keeping to its roots.

use std::sync::Arc;
use std::time::Duration;

use sandkeep_bus::Expect;
use sandkeep_protocol::node::{Health, NodeStarted, NodeStatus};
use sandkeep_protocol::policy::user_wide;
use sandkeep_protocol::snapshot::Trees;
use sandkeep_rpc::{Link, read_config};
use sandkeep_types::{Error, HostPath, Result, some_of};

use crate::Runtime;

const VERSION: &str = env!("CARGO_PKG_VERSION");

impl Runtime {
    pub async fn announce(&self, link: &Link) -> Result<()> {
        if !self.is_only_node {
            link.append(&user_wide(), &NodeStarted { version: VERSION.into() }, Expect::Any)
                .await?;
        }
        Ok(())
    }

    pub async fn health(self: Arc<Self>, link: Link, _: Health) -> Result<NodeStatus> {
        // A node is of no use without its snapshot service.
        let nothing = Trees { sandbox: user_wide().id, versions: Vec::new() };
        link.clone().patient(Duration::ZERO).call(nothing).await?;
        let (state, sandboxes) = (self.standing.last_read(), self.count_local(&link).await?);
        let coming = self.coming(&link, &*self.reservations.lock().await, None).await?.len() as u64;
        let live_runs = self.live_runs();
        let roots = read_config(&self.environment)?.node.roots;
        Ok(NodeStatus {
            name: link.node().clone(),
            version: VERSION.into(),
            sandboxes,
            live_runs,
            roots,
            state: Some(state),
            coming,
        })
    }

    pub fn live_runs(&self) -> u64 {
        self.watched.lock().values().flatten().count() as u64
    }

    /// The part of `path` that exists may have links in it.
    pub fn require_within_roots(&self, path: &HostPath) -> Result<()> {
        let roots = read_config(&self.environment)?.node.roots;
        if roots.is_empty() {
            return Ok(());
        }
        let real = path
            .ancestors()
            .find_map(|above| Some((above.canonicalize().ok()?, path.strip_prefix(above).ok()?)));
        let real = real.filter(|(_, rest)| rest.iter().all(|name| name != ".."));
        let real = real.map(|(above, rest)| above.join(rest)).unwrap_or_default();
        let mut allowed = roots.iter().filter_map(|root| root.canonicalize().ok());
        if real.parent() == Some(&self.forks_dir()) || allowed.any(|root| real.starts_with(root)) {
            return Ok(());
        }
        let node = &self.environment.node;
        Err(Error::refused(format!(
            "{path} is outside the roots of the node {node}: {}",
            some_of(&roots)
        ))
        .hint("work beneath one of those; `node.roots` in the node's config.yaml lists them"))
    }
}
