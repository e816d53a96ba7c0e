//! Nodes, and commands that one runs for a client elsewhere.

use sandkeep_types::{ErrandId, HostPath, NodeName, SandboxId, SandboxName, Version};
use serde_bytes::ByteBuf;

use crate::transfer::SnapshotPushed;
use crate::{Dir, calls, messages};

messages! {
    /// A node's runtime is serving. Its header's `sandbox` means nothing.
    NodeStarted { version: String }

    Health {}
    NodeStatus { name: NodeName, version: String, sandboxes: u64, live_runs: u64, roots: Vec<HostPath> }

    /// Makes an empty directory among the node's state, to be a workspace.
    MakeWorkspaceDir { name: SandboxName }

    /// Starts `sandkeep` with these arguments. It is ended unless [`Listen`] keeps coming.
    Spawn {
        /// The caller's choice, so that this may be sent again.
        errand: ErrandId,
        arguments: Vec<ByteBuf>,
        /// It starts in the first of these that the node has.
        directories: Vec<HostPath>,
    }

    /// Writes to its stdin; nothing closes that. Parts count from 0, and a repeat is dropped.
    Feed { errand: ErrandId, part: u64, bytes: ByteBuf }

    /// Waits a second for output. Parts count from 0, and the last one can be asked for again.
    Listen { errand: ErrandId, part: u64 }
    Output {
        stdout: ByteBuf,
        stderr: ByteBuf,
        /// With the last part.
        exit_code: Option<u8>,
    }

    /// With 0 it only says that the client is still there.
    Signal { errand: ErrandId, signal: i32 }

    /// Puts a snapshot in the cluster's object store, where it outlives this node.
    PushSnapshot { sandbox: SandboxId, snapshot: Option<String> }

    /// Stores a snapshot's image as a tree with one tar file.
    ExportImage { sandbox: SandboxId, version: Version }
}

calls! { Runtime:
    Health = "health" -> NodeStatus;
    MakeWorkspaceDir = "vacancy" -> HostPath;
    Spawn = "spawn" -> ();
    Feed = "feed" -> ();
    Listen = "listen" -> Output;
    Signal = "signal" -> ();
    PushSnapshot = "push_snapshot" -> SnapshotPushed;
    ExportImage = "export_image" -> Dir;
}
