//! Choosing the node for a sandbox, and holding a place there while it is made.
//!
//! Many clients choose at once, and from what the nodes said a moment ago. So each tells its node how far
//! ahead of the next that may be by now, and chooses again if it is further.

use std::time::Duration;

use futures_util::future::join_all;
use sandkeep_bus::is_no_responder;
use sandkeep_protocol::node::{AskForRoom, Demand, MakeWorkspaceDir, RenewWorkspaceDir, Room};
use sandkeep_protocol::settings::Settings;
use sandkeep_types::{Digest, Error, ErrorKind, HostPath, NodeName, Result, SandboxName};
use tokio::task::JoinHandle;

use crate::Client;

/// It outlasts a NATS election.
const LEASE: Duration = Duration::from_secs(20);
const RENEW_EVERY: Duration = Duration::from_secs(4);
/// By how many sandboxes a node may be ahead of the next, and still take one.
const SLACK: u64 = 2;
/// After so many, any node with room will do.
const EVEN_ATTEMPTS: u32 = 30;

/// An empty directory on a node, for a new sandbox's workspace. Unless one is made with it, the node removes
/// it soon after this is dropped or the process dies.
pub struct Reserved {
    /// It calls that node.
    pub client: Client,
    pub path: HostPath,
    renewal: JoinHandle<()>,
}

/// A node with room, and the highest load at which it is still a good choice.
struct Candidate {
    node: NodeName,
    max_load: Option<u64>,
}

impl Reserved {
    fn renew(&self, lease: Duration) -> RenewWorkspaceDir {
        RenewWorkspaceDir { path: self.path.clone(), lease }
    }

    /// Fails if the node has given the directory up, and with it what was copied there.
    pub async fn confirm(&self) -> Result<()> {
        self.client.call(self.renew(LEASE)).await
    }

    /// Takes the outcome of making the sandbox. After a failure the directory goes at once.
    pub async fn settle<T>(self, made: Result<T>) -> Result<T> {
        self.renewal.abort();
        if made.is_err() {
            let _ = self
                .client
                .link
                .clone()
                .patient(Duration::ZERO)
                .call(self.renew(Duration::ZERO))
                .await;
        }
        made
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.renewal.abort();
    }
}

impl Client {
    /// On this client's node.
    pub async fn reserve(&self, name: &SandboxName, settings: &Settings) -> Result<Reserved> {
        self.reserve_within(name, settings, None).await
    }

    async fn reserve_within(
        &self,
        name: &SandboxName,
        settings: &Settings,
        max_load: Option<u64>,
    ) -> Result<Reserved> {
        let (name, settings) = (name.clone(), settings.clone());
        let path =
            self.call(MakeWorkspaceDir { name, settings, max_load, lease: Some(LEASE) }).await?;
        let (client, renew) =
            (self.clone(), RenewWorkspaceDir { path: path.clone(), lease: LEASE });
        let renewal = tokio::spawn(async move {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                let _ = client.link.call(renew.clone()).await;
            }
        });
        Ok(Reserved { client: self.clone(), path, renewal })
    }

    /// On `preferred` if that has room, and else on the least loaded node that can run the sandbox.
    pub async fn place(
        &self,
        name: &SandboxName,
        demand: &Demand,
        preferred: Option<&NodeName>,
    ) -> Result<Reserved> {
        let mut nodes = Vec::from_iter(self.announced().await?.into_keys());
        if let [] | [_] = &*nodes {
            return self
                .on_node(nodes.first().unwrap_or(self.node()))
                .reserve(name, &demand.settings)
                .await;
        }
        if let Some(node) = preferred {
            let link = self.link.on(node).patient(Duration::ZERO);
            let refusal = link.call(AskForRoom { demand: demand.clone() }).await.err();
            if !refusal
                .is_some_and(|it| matches!(it.kind, ErrorKind::Unavailable | ErrorKind::NotFound))
            {
                match self.on_node(node).reserve(name, &demand.settings).await {
                    Err(error) if error.kind == ErrorKind::Unavailable => {}
                    reserved => return reserved,
                }
            }
        }
        let mut attempt = 0;
        loop {
            attempt += 1;
            for Candidate { node, max_load } in self.candidates(name, demand, &mut nodes).await? {
                let max_load = max_load.filter(|_| attempt < EVEN_ATTEMPTS);
                match self.on_node(&node).reserve_within(name, &demand.settings, max_load).await {
                    Err(error)
                        if error.kind == ErrorKind::Unavailable && attempt <= EVEN_ATTEMPTS => {}
                    reserved => return reserved,
                }
            }
        }
    }

    /// The least loaded node that can run a sandbox which is now on `other_than`. It holds no place there.
    pub async fn node_for(
        &self,
        name: &SandboxName,
        demand: &Demand,
        other_than: &NodeName,
    ) -> Result<NodeName> {
        let mut nodes =
            Vec::from_iter(self.announced().await?.into_keys().filter(|it| it != other_than));
        let best = self.candidates(name, demand, &mut nodes).await?.into_iter().next();
        best.map(|it| it.node).ok_or_else(|| no_room(name, Vec::new()))
    }

    /// The best comes first, and there is one. `nodes` keeps only those that have room.
    async fn candidates(
        &self,
        name: &SandboxName,
        demand: &Demand,
        nodes: &mut Vec<NodeName>,
    ) -> Result<Vec<Candidate>> {
        let ask = async |node: NodeName| {
            let link = self.link.on(&node).patient(Duration::ZERO);
            (node, link.call(AskForRoom { demand: demand.clone() }).await)
        };
        let (mut rooms, mut refusals) = (Vec::new(), Vec::new());
        for (node, answer) in join_all(nodes.drain(..).map(ask)).await {
            match answer {
                Ok(room) => rooms.push((node, room)),
                Err(error) if is_no_responder(&error) => {}
                Err(error) => refusals.push(error),
            }
        }
        nodes.extend(rooms.iter().map(|(node, _)| node.clone()));
        if rooms.is_empty() { Err(no_room(name, refusals)) } else { Ok(rank(name, rooms)) }
    }
}

fn rank(name: &SandboxName, mut rooms: Vec<(NodeName, Room)>) -> Vec<Candidate> {
    if rooms.iter().any(|(_, room)| !room.lacks_image) {
        rooms.retain(|(_, room)| !room.lacks_image);
    }
    // Loads are compared as parts of the capacities, if each node has one.
    let is_weighted = rooms.iter().all(|(_, room)| room.capacity.is_some());
    let size = |room: &Room| u128::from(room.capacity.filter(|_| is_weighted).unwrap_or(1).max(1));
    rooms.sort_by_cached_key(|(node, room)| {
        let lot = Digest::of(format!("{name} {node}").as_bytes());
        ((u128::from(room.load) << 32) / size(room), room.live_runs, lot)
    });
    let candidates = rooms.iter().enumerate().filter_map(|(at, (node, room))| {
        let rival = rooms.get(usize::from(at == 0));
        let level = rival.map(|(_, other)| u128::from(other.load) * size(room) / size(other));
        let max_load =
            level.map(|level| u64::try_from(level).unwrap_or(u64::MAX).saturating_add(SLACK));
        max_load
            .is_none_or(|most| room.load <= most)
            .then(|| Candidate { node: node.clone(), max_load })
    });
    candidates.collect()
}

fn no_room(name: &SandboxName, mut refusals: Vec<Error>) -> Error {
    refusals.dedup();
    // What may pass comes first.
    refusals.sort_by_key(|error| error.kind != ErrorKind::Unavailable);
    let reasons = Vec::from_iter(refusals.iter().take(5).map(|error| &*error.message)).join("; ");
    match refusals.first() {
        Some(first) => {
            Error { message: format!("no node can take {name}: {reasons}"), ..first.clone() }
        }
        None => Error::unavailable(format!("no node that could take {name} is up"))
            .hint("`sandkeep nodes` lists them"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each has its load, its capacity and whether it lacks the image. They are named `n0`, `n1` and so on.
    fn ranked(rooms: &[(u64, Option<u64>, bool)]) -> Vec<(String, Option<u64>)> {
        let room = |(at, &(load, capacity, lacks_image))| {
            (format!("n{at}").parse().unwrap(), Room { load, capacity, live_runs: 0, lacks_image })
        };
        let ranked = rank(&"box".parse().unwrap(), rooms.iter().enumerate().map(room).collect());
        ranked.into_iter().map(|it| (it.node.to_string(), it.max_load)).collect()
    }

    #[test]
    fn a_node_is_chosen_until_it_is_ahead_of_the_next() {
        let found = ranked(&[(9, None, false), (4, None, false), (5, None, false)]);
        assert_eq!(found, [("n1".into(), Some(7)), ("n2".into(), Some(6))]);
    }

    #[test]
    fn a_larger_node_gets_more_and_one_with_the_image_gets_all() {
        let found = ranked(&[(5, Some(10), false), (20, Some(100), false)]);
        assert_eq!(found, [("n1".into(), Some(52))]);
        assert_eq!(ranked(&[(0, None, true), (30, None, false)]), [("n1".into(), None)]);
    }
}
