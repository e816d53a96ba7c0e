//! A sandbox on its way to another node, and a fork that is on another node than its source.

use sandkeep_tree::Dir;
use sandkeep_types::{HostPath, NodeName, RelPath, SandboxId, Timestamp, Version};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::backup::ExportedSandbox;
use crate::container::ContainerState;
use crate::runtime::{Identity, Restored, Sandbox};
use crate::snapshot::Manifest;
use crate::{calls, messages};

/// What a node says of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// It is this node's, with its workspace unless it was destroyed.
    Whole,
    Absent,
    /// This node is making it, moving it away or destroying it.
    #[serde(other)]
    Changing,
}

messages! {
    /// From here on the sandbox is another node's.
    SandboxMoved {
        from: NodeName,
        to: NodeName,
        workspace: HostPath,
        identity: Identity,
        /// With that node's engine.
        container: Option<ContainerState>,
        /// Where its runs go on seeing the workspace.
        seen_at: Option<HostPath>,
        /// The first node was lost, and the sandbox came back from this pushed snapshot.
        recovered: Option<Version>,
        /// Its workspace was a directory of the user's, which the new one stands in for.
        #[serde(default)]
        left_own_directory: bool,
    }

    /// To the node that has the sandbox.
    MoveSandbox { sandbox: SandboxId, to: NodeName, stops_runs: bool }
    Moved {
        sandbox: Sandbox,
        moved_bytes: u64,
        /// The old workspace, if it stays on the old node.
        left: Option<HostPath>,
    }

    /// Makes a whole copy of a sandbox whose node keeps it locked. That node then records the move.
    TakeIn {
        sandbox: SandboxId,
        /// The workspace with nothing left out. A destroyed sandbox may have none.
        files: Option<Dir>,
        /// Directories of its private directory.
        private: Vec<(RelPath, Dir)>,
    }
    TakenIn { moved: SandboxMoved, moved_bytes: u64 }

    /// A hosted sandbox's variables and key, sealed for the public key `recipient`.
    ExportSecrets { sandbox: SandboxId, recipient: ByteBuf }

    AskAbout { sandbox: SandboxId }

    /// Brings a forgotten node's sandbox to the node that is asked, or purges it if nothing was saved.
    Recover {
        sandbox: SandboxId,
        /// Purge it in any case.
        gives_up: bool,
        dry_run: bool,
        #[serde(default)]
        backup: Option<BackedUp>,
    }
    /// What a backup has of a sandbox. Unless it is a dry run, the node has been sent the objects.
    BackedUp {
        exported: ExportedSandbox,
        /// It has this snapshot, and all that are older.
        newest: Version,
        /// By id, each as a tree with one tar file.
        images: Vec<(String, Dir)>,
    }
    Recovered {
        /// The snapshot that it has now, and when that was taken. Absent: it is lost.
        snapshot: Option<(Version, Timestamp)>,
        lost_snapshots: u64,
        /// The first of those that have one.
        #[serde(default)]
        lost_labels: Vec<String>,
        /// Those whose changes the workspace lacks.
        lost_runs: u64,
        /// When the backup took the private home that it gets.
        #[serde(default)]
        home_as_of: Option<Timestamp>,
        container: Option<ContainerState>,
    }

    /// A checkpoint of the sandbox as it is now, for a fork on another node.
    TakeForkPoint { sandbox: SandboxId }

    /// The trees that a fork began with and has now. Nothing, if the sandbox is no fork.
    CompareFork { fork: SandboxId }

    /// To the node of a fork's source.
    MergeFork { offer: Offer, force: bool, dry_run: bool }
    /// What a fork has for its source.
    Offer {
        fork: Sandbox,
        source: SandboxId,
        /// What the two began with, and what the fork has now.
        trees: [Dir; 2],
        git_directory: Option<HostPath>,
        accepted: Vec<RelPath>,
    }
}

calls! { Runtime:
    MoveSandbox = "move" -> Moved;
    TakeIn = "take_in" -> TakenIn;
    ExportSecrets = "export_secrets" -> ByteBuf;
    AskAbout = "ask_about" -> Presence;
    Recover = "recover" -> Recovered;
    TakeForkPoint = "take_fork_point" -> Manifest;
    CompareFork = "compare_fork" -> Option<[Dir; 2]>;
    MergeFork = "merge_fork" -> Restored;
}
