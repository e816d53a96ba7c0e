//! What a devcontainer wants that lies outside the policy, and so waits for trust.
//!
//! A forwarded port is not among it: it is published on loopback, and only leads in.

use std::collections::BTreeSet;
use std::fmt;

use sandkeep_types::{HostPath, RelPath, printable};
use serde::Serialize;

use crate::{Base, ContainerMount, Definition, Devcontainer, MountSource, Text, TextPiece};

/// It holds no value of an environment variable that a command or the environment refers to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize)]
#[serde(tag = "kind", content = "of", rename_all = "snake_case")]
pub enum Ask {
    /// `initializeCommand`.
    HostCommand(Vec<String>),
    Build {
        dockerfile: HostPath,
        context: HostPath,
        options: Vec<String>,
    },
    Feature(String),
    Privileged,
    Capability(String),
    SecurityOption(String),
    Network(String),
    Ipc(String),
    Device(String),
    Group(String),
    Bind {
        source: HostPath,
        target: HostPath,
        read_only: bool,
    },
    /// A second way to files of the workspace, beside the one that the policy's masks lie on.
    WorkspaceBind {
        source: RelPath,
        target: HostPath,
        read_only: bool,
    },
    Volume {
        name: String,
        target: HostPath,
        read_only: bool,
    },
    Variable(String),
}

pub fn of_file(file: &Devcontainer) -> BTreeSet<Ask> {
    let mut asks: BTreeSet<_> = file.taken.iter().cloned().map(Ask::Variable).collect();
    if let Base::Build(build) = file.base.clone() {
        let (dockerfile, context, options) = (build.dockerfile, build.context, build.options);
        asks.insert(Ask::Build { dockerfile, context, options });
    }
    asks.extend(file.features.wanted.keys().cloned().map(Ask::Feature));
    let commands = file.initialize.iter().flat_map(|stage| &stage.commands);
    asks.extend(commands.map(|one| Ask::HostCommand(one.argv.iter().map(written).collect())));
    asks
}

pub fn of_definition(definition: &Definition) -> BTreeSet<Ask> {
    let (mut asks, wanted) = (BTreeSet::new(), definition.privileges.clone());
    asks.extend(wanted.privileged.then_some(Ask::Privileged));
    asks.extend(wanted.capabilities.into_iter().map(Ask::Capability));
    let narrows = |option: &str| {
        matches!(option.strip_prefix("no-new-privileges"), Some("" | ":true" | "=true"))
    };
    let options = wanted.security_options.into_iter().filter(|option| !narrows(option));
    asks.extend(options.map(Ask::SecurityOption));
    asks.extend(wanted.network.map(Ask::Network));
    asks.extend(wanted.ipc.map(Ask::Ipc));
    asks.extend(wanted.devices.into_iter().map(Ask::Device));
    asks.extend(wanted.groups.into_iter().map(Ask::Group));
    for ContainerMount { source, target, read_only } in definition.mounts.clone() {
        asks.extend(match source {
            MountSource::Host(source) => Some(Ask::Bind { source, target, read_only }),
            MountSource::Workspace(source) => {
                Some(Ask::WorkspaceBind { source, target, read_only })
            }
            MountSource::ForeignVolume(name) => Some(Ask::Volume { name, target, read_only }),
            MountSource::Volume(_) | MountSource::Tmpfs => None,
        });
    }
    let stages = definition.on_create.iter().chain(&definition.on_start);
    let commands = stages.flat_map(|stage| &stage.commands).chain(&definition.daemons);
    let texts = commands.flat_map(|one| &one.argv).chain(definition.env.iter().map(|one| &one.1));
    asks.extend(texts.flat_map(|text| &text.0).filter_map(|piece| match piece {
        TextPiece::Local(name, _) => Some(Ask::Variable(name.clone())),
        TextPiece::Plain(_) | TextPiece::Container(..) => None,
    }));
    asks
}

fn written(text: &Text) -> String {
    let variable = |kind, name, default: &str| match default {
        "" => format!("${{{kind}:{name}}}"),
        _ => format!("${{{kind}:{name}:{default}}}"),
    };
    let pieces = text.0.iter().map(|piece| match piece {
        TextPiece::Plain(text) => text.clone(),
        TextPiece::Local(name, default) => variable("localEnv", name, default),
        TextPiece::Container(name, default) => variable("containerEnv", name, default),
    });
    pieces.collect()
}

/// It completes "it asks to …", and is safe on a terminal.
impl fmt::Display for Ask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let access = |read_only: &bool| if *read_only { "read" } else { "read and write" };
        f.write_str(&printable(match self {
            Self::HostCommand(argv) => {
                let line = match &argv[..] {
                    [shell, flag, line] if shell == "/bin/sh" && flag == "-c" => line.clone(),
                    _ => format!("{argv:?}"),
                };
                format!("run on this machine, unconfined (initializeCommand): {line}")
            }
            Self::Build { dockerfile, context, options } => {
                let with = options.iter().map(|one| format!(" {one:?}")).collect::<String>();
                let with = if with.is_empty() { with } else { format!(", with{with}") };
                format!("build {dockerfile} from the files in {context}, outside the policy{with}")
            }
            Self::Feature(id) => format!("build the feature {id}, outside the policy"),
            Self::Privileged => "be privileged, which is to be root on this machine".into(),
            Self::Capability(name) => format!("have the capability {name}"),
            Self::SecurityOption(option) => format!("set the security option {option}"),
            Self::Network(name) => format!("join the network {name}, past the policy's proxy"),
            Self::Ipc(mode) => format!("use the IPC namespace {mode}"),
            Self::Device(device) => format!("use the device {device}"),
            Self::Group(group) => format!("be in the group {group}"),
            Self::Bind { source, target, read_only } => {
                format!("{} {source} of this machine, at {target}", access(read_only))
            }
            Self::WorkspaceBind { source, target, read_only } => {
                format!("{} {source} of the workspace at {target} too", access(read_only))
            }
            Self::Volume { name, target, read_only } => {
                format!("{} the existing volume {name}, at {target}", access(read_only))
            }
            Self::Variable(name) => format!("read your environment variable {name}"),
        }))
    }
}
