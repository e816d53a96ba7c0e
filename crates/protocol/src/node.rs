//! Requests about a node as a whole, and for room on it.

use std::time::Duration;

use sandkeep_devcontainer::MountSource;
use sandkeep_types::{Digest, HostPath, NodeName, SandboxId, SandboxName, Version};
use serde::{Deserialize, Serialize};

use crate::container::ContainerState;
use crate::event::{About, Data, Event, EventData};
use crate::settings::Settings;
use crate::transfer::SnapshotPushed;
use crate::{Dir, calls, messages, subject};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    #[default]
    InService,
    /// It was given up for lost. No sandbox is its own, whatever its disk has.
    Forgotten,
    /// It takes no new sandbox.
    #[serde(other)]
    Drained,
}

messages! {
    /// A node's runtime is serving. Its header's `sandbox` means nothing.
    NodeStarted { version: String }

    /// In its header, `sandbox` is that node's name.
    NodeChanged {
        node: NodeName,
        /// `in_service`, `drained` or `forgotten`.
        state: NodeState,
    }

    Health {}
    NodeStatus {
        name: NodeName,
        version: String,
        sandboxes: u64,
        live_runs: u64,
        roots: Vec<HostPath>,
        /// Absent from a release that does not know of moves.
        #[serde(default)]
        state: Option<NodeState>,
        /// Sandboxes that are being made or moved there.
        #[serde(default)]
        coming: u64,
    }

    /// Drains the node that is asked, or puts it back in service.
    SetNodeState { state: NodeState }

    /// Gives up another node, which must not answer. Once this returns, that one changes no sandbox.
    ForgetNode { node: NodeName }

    /// What a new sandbox needs of its node.
    #[derive(Default)]
    Demand { settings: Settings, container: Option<ContainerDemand> }
    #[derive(Default)]
    ContainerDemand {
        /// By name. Absent if it is built, or comes with a snapshot.
        image: Option<String>,
        mounts: Vec<MountSource>,
    }

    /// An error says why the node cannot take that sandbox. It is `unavailable` if that may pass.
    AskForRoom { demand: Demand }
    Room {
        /// Its sandboxes, with those that are coming.
        load: u64,
        /// The most sandboxes that it takes.
        capacity: Option<u64>,
        live_runs: u64,
        /// It would have to pull the image.
        lacks_image: bool,
    }

    /// Makes an empty directory among the node's state, to be a workspace. That holds a place for a
    /// sandbox, and is removed unless one is made with it in time.
    MakeWorkspaceDir {
        name: SandboxName,
        #[serde(default)]
        settings: Settings,
        /// It fails as `unavailable` if the node's load is higher.
        #[serde(default)]
        max_load: Option<u64>,
        /// How long the directory waits. At most an hour, which is the default.
        #[serde(default)]
        lease: Option<Duration>,
    }

    /// Has such a directory wait for this long from now. With zero it goes at once, unless a sandbox has it.
    RenewWorkspaceDir { path: HostPath, lease: Duration }

    /// Puts a snapshot in the cluster's object store, where it outlives this node.
    PushSnapshot { sandbox: SandboxId, snapshot: Option<String> }

    /// Stores a snapshot's image as a tree with one tar file.
    ExportImage { sandbox: SandboxId, version: Version }
}

calls! { Runtime:
    Health = "health" -> NodeStatus;
    SetNodeState = "set_node_state" -> ();
    ForgetNode = "forget_node" -> ();
    AskForRoom = "ask_for_room" -> Room;
    MakeWorkspaceDir = "make_workspace_dir" -> HostPath;
    RenewWorkspaceDir = "renew_workspace_dir" -> ();
    PushSnapshot = "push_snapshot" -> SnapshotPushed;
    ExportImage = "export_image" -> Dir;
}

impl NodeChanged {
    /// Stands for the node in the header of these events.
    pub fn about(node: &NodeName) -> About {
        let digest = Digest::of(format!("state of the node {node}").as_bytes());
        let id = SandboxId(std::array::from_fn(|at| digest.0[at]));
        About { id, name: SandboxName::derive(node.as_str(), 1) }
    }

    pub fn subject(node: &NodeName) -> String {
        subject::event(Self::about(node).id, Self::TYPE)
    }
}

impl NodeState {
    /// `newest` is the last event on [`NodeChanged::subject`].
    pub fn after(newest: Option<Event>) -> Self {
        match newest.map(|event| event.data) {
            Some(Data::NodeChanged(changed)) => changed.state,
            _ => Self::InService,
        }
    }
}

impl Demand {
    /// For a sandbox that starts from another's state.
    pub fn like(settings: Settings, container: Option<&ContainerState>) -> Self {
        let container = container.map(|state| ContainerDemand {
            image: None,
            mounts: state.creation.definition.mounts.iter().map(|it| it.source.clone()).collect(),
        });
        Self { settings, container }
    }
}
