//! Requests to the supervisor of one live run.

use std::net::SocketAddr;

use sandkeep_types::{NodeName, Result, RunId};

use crate::{calls, messages};

/// What stands in a request's subject where a node's name would.
pub fn address(run: RunId) -> Result<NodeName> {
    run.to_string().parse()
}

messages! {
    /// Returns once the run goes by the sandbox's newest layers.
    Reload {}

    /// Makes a port inside reachable on a free loopback port of the node.
    Publish { port: u16 }
}

calls! { Supervisor:
    Reload = "reload" -> ();
    Publish = "publish" -> SocketAddr;
}
