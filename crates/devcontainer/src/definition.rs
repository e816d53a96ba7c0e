//! The creation spec. Every snapshot of a container holds it, so it names secrets and holds none.

use std::collections::BTreeMap;

use sandkeep_types::{HostPath, RelPath};
use serde::{Deserialize, Serialize};

/// What the engine says of an image.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub id: String,
    pub user: Option<String>,
    pub env: Vec<(String, String)>,
    /// Its entry point and command, joined.
    pub command: Vec<String>,
    pub volumes: Vec<String>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub origin: Origin,
    /// Where the workspace is inside. A fork has its own workspace at the same place.
    pub workspace_at: HostPath,
    /// Where a run starts that was started at the top of the workspace.
    pub folder: HostPath,
    /// `NAME`, `UID` or either with `:GROUP`. Absent: root.
    pub user: Option<String>,
    /// Give that user the ids of the workspace's owner.
    pub adopt_ids: bool,
    /// Set in this order for each command.
    pub env: Vec<(String, Text)>,
    pub mounts: Vec<ContainerMount>,
    /// Each run publishes these, on the same port of the host if that is free.
    pub ports: Vec<u16>,
    /// Run in turn by `create` and `rebuild`.
    pub on_create: Vec<Stage>,
    /// Started with each new container, before `on_start`, and not waited for.
    pub daemons: Vec<Command>,
    /// Run in turn before the first command in each new container.
    pub on_start: Vec<Stage>,
    pub privileges: Privileges,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// As the user named it.
    Image(String),
    Devcontainer(HostPath),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerMount {
    pub target: HostPath,
    pub source: MountSource,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountSource {
    /// Sandkeep makes and captures it. The name is the sandbox's own: letters, digits and `_.-`.
    Volume(String),
    /// A volume that the engine had already.
    ForeignVolume(String),
    Host(HostPath),
    Workspace(RelPath),
    Tmpfs,
}

/// Commands that run side by side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    /// Such as `postCreateCommand`.
    pub name: String,
    pub commands: Vec<Command>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Command {
    pub argv: Vec<Text>,
    /// Only for a daemon, which is root without it.
    pub user: Option<String>,
}

/// Text with variables that are filled in at each run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text(pub Vec<TextPiece>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextPiece {
    Plain(String),
    /// A variable of whoever starts the run, and its default.
    Local(String, String),
    /// A variable of the container, and its default.
    Container(String, String),
}

/// What a container has beyond the usual. All but the sizes reach the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Privileges {
    pub privileged: bool,
    /// Without `CAP_`.
    pub capabilities: Vec<String>,
    pub security_options: Vec<String>,
    /// `host`, or a network of the engine.
    pub network: Option<String>,
    pub ipc: Option<String>,
    /// As for `--device`.
    pub devices: Vec<String>,
    pub groups: Vec<String>,
    pub shm_size: Option<u64>,
    pub memory: Option<u64>,
    pub nano_cpus: Option<u64>,
}

impl Text {
    pub fn plain(text: impl Into<String>) -> Self {
        Self(vec![TextPiece::Plain(text.into())])
    }

    pub fn fill(
        &self,
        local: &dyn Fn(&str) -> Option<String>,
        container: &dyn Fn(&str) -> Option<String>,
    ) -> String {
        let piece = |piece: &TextPiece| match piece {
            TextPiece::Plain(text) => text.clone(),
            TextPiece::Local(name, default) => local(name).unwrap_or_else(|| default.clone()),
            TextPiece::Container(name, default) => {
                container(name).unwrap_or_else(|| default.clone())
            }
        };
        self.0.iter().map(piece).collect()
    }
}

impl Definition {
    pub fn has_ordinary_user(&self) -> bool {
        let name = self.user.as_deref().and_then(|user| user.split(':').next());
        !matches!(name, None | Some("root" | "0"))
    }

    /// The image as it is. The volumes that it declares become the sandbox's.
    pub fn of_image(name: &str, image: &Image, workspace: &HostPath) -> Self {
        let targets = image.volumes.iter().filter_map(|target| HostPath::new(target).ok());
        let mounts = targets.enumerate().map(|(index, target)| ContainerMount {
            target,
            source: MountSource::Volume(format!("image-{index}")),
            read_only: false,
        });
        let env = image.env.iter().map(|(name, value)| (name.clone(), Text::plain(value)));
        Self {
            origin: Origin::Image(name.to_owned()),
            workspace_at: workspace.clone(),
            folder: workspace.clone(),
            user: image.user.clone(),
            adopt_ids: true,
            env: env.collect(),
            mounts: mounts.collect(),
            ports: Vec::new(),
            on_create: Vec::new(),
            daemons: Vec::new(),
            on_start: Vec::new(),
            privileges: Privileges::default(),
        }
    }

    /// The names and places of the volumes that snapshots hold.
    pub fn volumes(&self) -> impl Iterator<Item = (&String, &HostPath)> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Volume(name) => Some((name, &mount.target)),
            _ => None,
        })
    }
}
