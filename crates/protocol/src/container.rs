//! Sandboxes whose backend is a container.

use std::collections::BTreeMap;

use sandkeep_devcontainer::Definition;
use sandkeep_execution::Marks;
use sandkeep_tree::Dir;
use sandkeep_types::{HostPath, SandboxId};

use crate::{calls, messages};

messages! {
    NewContainer {
        /// As `DOCKER_HOST` has it.
        engine: String,
        /// Its id.
        image: String,
        /// It was built for this sandbox, and goes when nothing needs it.
        built: bool,
        definition: Definition,
    }

    /// What a container holds beside the workspace.
    #[derive(PartialEq, Eq)]
    Contents {
        /// The id of the image with its root filesystem.
        image: String,
        /// By name. One that is absent has never been mounted.
        volumes: BTreeMap<String, Volume>,
    }
    #[derive(PartialEq, Eq)]
    Volume {
        at: HostPath,
        /// It holds one tar file.
        tree: Dir,
    }

    /// How the container is made.
    #[derive(PartialEq, Eq)]
    Creation { engine: String, definition: Definition }

    /// All that it takes to make the container again.
    #[derive(PartialEq, Eq)]
    ContainerState { creation: Creation, contents: Contents }

    /// The container's state was captured or replaced.
    ContainerChanged {
        state: ContainerState,
        /// What the init process had seen by then. Absent while there is no container.
        seen: Option<Marks>,
        /// It was paused, since processes stayed after its last run.
        resting: bool,
    }

    /// As of the last checkpoint. Nothing, for a native sandbox.
    Describe { sandbox: SandboxId }

    /// What a run needs of the container beyond its definition.
    Needs {
        /// The command that starts Sandkeep's own program inside.
        program: Vec<String>,
        /// The targets of the binds that it needs.
        program_at: Vec<HostPath>,
        binds: Vec<Bind>,
        tmpfs: Vec<HostPath>,
        /// Paths of the host, within those binds, that must be read-only or hidden.
        guards: Vec<sandkeep_execution::MountGuard>,
        memory: Option<u64>,
        pids: Option<u64>,
        #[serde(default)]
        cpus: Option<u32>,
    }
    Bind { source: HostPath, target: HostPath, writable: bool }

    /// Makes each guard's mount again that has gone with its file. The caller has paused the runs.
    RenewGuards { sandbox: SandboxId, needs: Needs, protected: Vec<crate::Guard> }

    /// The container is ready for a run.
    ReadyContainer {
        /// The init process's pid.
        #[serde(rename = "keeper")]
        container_init: u32,
        /// It is new, so its start commands are due.
        fresh: bool,
    }
}

calls! { Runtime:
    Describe = "describe" -> Option<ContainerState>;
    RenewGuards = "renew_guards" -> ();
}

impl Contents {
    /// `/` if the root filesystems differ, and the place of each volume that does.
    pub fn differences(&self, other: &Self) -> Vec<HostPath> {
        let root = HostPath::new("/").ok().filter(|_| self.image != other.image);
        let all: BTreeMap<_, _> = self.volumes.iter().chain(&other.volumes).collect();
        let differs = |name: &String| self.volumes.get(name) != other.volumes.get(name);
        let volumes = all.into_iter().filter(|(name, _)| differs(name));
        root.into_iter().chain(volumes.map(|(_, volume)| volume.at.clone())).collect()
    }
}
