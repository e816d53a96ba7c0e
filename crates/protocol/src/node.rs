//! Requests about a node as a whole.

use sandkeep_types::{HostPath, NodeName, SandboxId, SandboxName, Version};

use crate::transfer::SnapshotPushed;
use crate::{Dir, calls, messages};

messages! {
    /// A node's runtime is serving. Its header's `sandbox` means nothing.
    NodeStarted { version: String }

    Health {}
    NodeStatus { name: NodeName, version: String, sandboxes: u64, live_runs: u64, roots: Vec<HostPath> }

    /// Makes an empty directory among the node's state, to be a workspace.
    MakeWorkspaceDir { name: SandboxName }

    /// Puts a snapshot in the cluster's object store, where it outlives this node.
    PushSnapshot { sandbox: SandboxId, snapshot: Option<String> }

    /// Stores a snapshot's image as a tree with one tar file.
    ExportImage { sandbox: SandboxId, version: Version }
}

calls! { Runtime:
    Health = "health" -> NodeStatus;
    MakeWorkspaceDir = "make_workspace_dir" -> HostPath;
    PushSnapshot = "push_snapshot" -> SnapshotPushed;
    ExportImage = "export_image" -> Dir;
}
