//! Which node a sandbox's snapshots belong to, once it has moved.

use std::collections::{HashMap, HashSet};

use futures_util::TryStreamExt;
use sandkeep_protocol::event::{Data, EventData};
use sandkeep_protocol::moves::SandboxMoved;
use sandkeep_protocol::subject;
use sandkeep_rpc::Link;
use sandkeep_types::{NodeName, Result, SandboxId};

/// Where the sandbox last moved to, if it ever did.
pub async fn moved_to(link: &Link, sandbox: SandboxId) -> Result<Option<NodeName>> {
    let (newest, _) = link.last(subject::event(sandbox, SandboxMoved::TYPE)).await?;
    Ok(match newest.map(|event| event.data) {
        Some(Data::SandboxMoved(moved)) => Some(moved.to),
        _ => None,
    })
}

/// Every move so far, from the log itself.
#[derive(Default)]
pub struct Moves {
    pub homes: HashMap<SandboxId, NodeName>,
    /// Those that were on this node, and whose snapshots it need not keep.
    pub left: HashSet<SandboxId>,
}

impl Moves {
    /// None of `in_transit` counts as having left.
    pub async fn read(link: &Link, in_transit: &[SandboxId]) -> Result<Self> {
        let mut moves = Self::default();
        let mut events = link.events(&subject::everyones(SandboxMoved::TYPE), 0, false).await?;
        while let Some(event) = events.try_next().await? {
            let (sandbox, Data::SandboxMoved(moved)) = (event.header.sandbox_id, event.data) else {
                continue;
            };
            if moved.to == *link.node() {
                moves.left.remove(&sandbox);
            } else if moved.from == *link.node() && !in_transit.contains(&sandbox) {
                moves.left.insert(sandbox);
            }
            moves.homes.insert(sandbox, moved.to);
        }
        Ok(moves)
    }
}
