//! Requests about a run that somebody else has started.

use std::net::SocketAddr;

use sandkeep_execution::{Page, Size};
use sandkeep_types::{RunId, SandboxId, Timestamp, Version};
use serde_bytes::ByteBuf;

use crate::runtime::{Finished, Sandbox};
use crate::{calls, messages};

messages! {
    /// Oldest first.
    FindRuns {
        /// Absent: every sandbox of the node.
        sandbox: Option<SandboxId>,
        which: WhichRuns,
    }

    RunStatus {
        run: RunId,
        sandbox: Sandbox,
        command: Vec<String>,
        started_at: Timestamp,
        /// The checkpoint from before it.
        opening: Version,
        service: bool,
        detached: bool,
        is_live: bool,
    }

    /// Those of a live run that are reachable on the node's loopback.
    ListPorts { run: RunId }
    PublishedPort { port: u16, address: SocketAddr }

    /// The reply is absent if the run has not ended within about a second.
    AwaitRun { sandbox: SandboxId, run: RunId }

    /// Asks the run to end, kills it if it does not, and returns once it is closed.
    StopRun { sandbox: SandboxId, run: RunId }

    /// What a detached run has printed from `position`, which starts at 0.
    ReadOutput { sandbox: SandboxId, run: RunId, position: u64, reader: Reader }
    OutputPage {
        page: Page,
        /// The run's supervisor has gone, and nothing follows this page.
        is_last: bool,
    }

    /// Prepares a live, detached run for a client.
    AttachRun { run: RunId }
    Attached {
        has_terminal: bool,
        /// The positions between which its recent output lies.
        scrollback: [u64; 2],
        /// What to print before that, to put a terminal in the run's modes.
        prelude: String,
    }

    /// The reply is how many of `keys` the run's terminal had room for.
    SendKeys { run: RunId, keys: ByteBuf }

    /// With `redraw`, the run is told of a change even if the size is the same.
    Resize { run: RunId, size: Size, redraw: bool }
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WhichRuns {
    Live,
    /// Those whose ids start with this.
    Named(String),
    /// Of each sandbox, live or not.
    NewestDetached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reader {
    /// It wants only what is there.
    Once,
    /// It waits for more, for about a second.
    Following,
    /// The same, and it is a terminal that answers the run's questions.
    Attached,
}

calls! { Runtime:
    FindRuns = "find_runs" -> Vec<RunStatus>;
    ListPorts = "list_ports" -> Vec<PublishedPort>;
    AwaitRun = "await_run" -> Option<Finished>;
    StopRun = "stop_run" -> ();
    ReadOutput = "read_output" -> OutputPage;
    AttachRun = "attach_run" -> Attached;
    SendKeys = "send_keys" -> u64;
    Resize = "resize" -> ();
}
