//! What a plan can change, and how each kind's changes are taken back.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// It becomes part of a sandbox's name.
pub type ResourceName = sandkeep_types::SandboxName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resource {
    pub kind: ResourceType,
    /// For a container, its workspace.
    pub path: PathBuf,
    /// What a `container-instance` is made from, if its workspace has no container yet.
    pub image: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResourceType {
    FsDirectory,
    GitCheckout,
    ContainerInstance,
    DevcontainerInstance,
    FsFile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Strategy {
    /// The work is done in a fork, which is merged or dropped.
    CopyOnWrite,
    /// The work is done in place, and a checkpoint is restored if it fails.
    Snapshot,
}

impl ResourceType {
    pub const ALL: [Self; 5] = [
        Self::FsDirectory,
        Self::GitCheckout,
        Self::ContainerInstance,
        Self::DevcontainerInstance,
        Self::FsFile,
    ];

    fn supertype(self) -> Option<Self> {
        match self {
            Self::GitCheckout => Some(Self::FsDirectory),
            Self::DevcontainerInstance => Some(Self::ContainerInstance),
            Self::FsDirectory | Self::ContainerInstance | Self::FsFile => None,
        }
    }

    /// Whether it is `other` or a subtype of it.
    pub fn is_a(self, other: Self) -> bool {
        self == other || self.supertype().is_some_and(|supertype| supertype.is_a(other))
    }

    /// Its own, or the one that it inherits.
    pub fn strategy(self) -> Option<Strategy> {
        match self {
            Self::FsDirectory => Some(Strategy::CopyOnWrite),
            Self::ContainerInstance => Some(Strategy::Snapshot),
            _ => self.supertype()?.strategy(),
        }
    }
}

impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
