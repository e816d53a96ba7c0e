//! Moving a sandbox to another node, with its name, history and private home.
//!
//! Its node keeps it locked while the other makes a whole copy. One event then hands it over, and each
//! node removes its files only once the other has said that it has them. So a crash at any point leaves
//! the sandbox whole on one of the two.

mod arrive;
mod leave;
mod recover;

use sandkeep_protocol::event::{Data, EventData};
use sandkeep_protocol::moves::SandboxMoved;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::subject;
use sandkeep_rpc::Link;
use sandkeep_types::{Error, Result};

use crate::Runtime;

impl Runtime {
    /// Of two nodes that would hand over the same sandbox, the second fails.
    async fn hand_over(&self, link: &Link, sandbox: &Sandbox, moved: &SandboxMoved) -> Result<()> {
        let (newest, expect) = link.last(subject::event(sandbox.id, SandboxMoved::TYPE)).await?;
        if let Some(Data::SandboxMoved(newest)) = newest.map(|event| event.data)
            && newest.to != moved.from
        {
            let message = format!("{} has moved to the node {} meanwhile", sandbox.name, newest.to);
            return Err(Error::conflict(message).hint("try again"));
        }
        self.registry.append(link, &sandbox.about(), moved, expect).await
    }
}
