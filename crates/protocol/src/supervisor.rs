//! Requests to the supervisor of one live run.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use sandkeep_execution::Size;
use sandkeep_types::{NodeName, Result, RunId};
use serde_bytes::ByteBuf;

use crate::runs::{Attached, PublishedPort};
use crate::{calls, messages};

/// What stands in a request's subject where a node's name would.
pub fn address(run: RunId) -> Result<NodeName> {
    run.to_string().parse()
}

/// Where a detached run's output is recorded, within its sandbox's private directory.
pub fn output_dir(private: &Path, run: RunId) -> PathBuf {
    private.join(format!("output/{run}"))
}

messages! {
    /// Returns once the run goes by the sandbox's newest layers.
    Reload {}

    /// Makes a port inside reachable on a free loopback port of the node.
    OpenPort { port: u16 }

    GetPorts {}

    /// This and the next three are for a detached run.
    DescribeConsole {}

    /// Returns once there is output past `position`, or after a second.
    AwaitOutput { position: u64, is_attached: bool }

    Keys { keys: ByteBuf }

    SetSize { size: Size, redraw: bool }
}

calls! { Supervisor:
    Reload = "reload" -> ();
    OpenPort = "publish" -> SocketAddr;
    GetPorts = "ports" -> Vec<PublishedPort>;
    DescribeConsole = "describe_console" -> Attached;
    AwaitOutput = "await_output" -> ();
    Keys = "keys" -> u64;
    SetSize = "set_size" -> ();
}
