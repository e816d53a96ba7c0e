//! Requests to the policy service.

use sandkeep_policy::{Layer, LayerName};
use sandkeep_types::{Digest, SandboxId, SandboxName};

use crate::event::About;
use crate::{calls, messages};

/// Stands for every sandbox that is yet to be made: its layers are the ones that they start with.
pub fn user_wide() -> About {
    About { id: SandboxId([0; 12]), name: SandboxName::derive("user-wide", 1) }
}

messages! {
    /// All the layers of a sandbox at one time, by content.
    Revision { digest: Digest, layers: Vec<Layer> }

    Get { sandbox: SandboxId }

    /// Gives a new sandbox the user-wide layers.
    Init { sandbox: About }

    /// All of it applies or none, on top of whatever others change at the same time. A layer
    /// replaces one of its name. [`crate::runtime::Enforce`] then brings it to the live runs.
    ChangeLayers { sandbox: About, add: Vec<Layer>, remove: Vec<LayerName>, dry_run: bool }

    /// Makes these the sandbox's only layers.
    Replace { sandbox: About, layers: Vec<Layer> }

    /// Lets the workspace's `sandkeep.yaml` widen the policy while it has this digest, and no other.
    Trust { sandbox: About, digest: Option<Digest> }

    GetTrust { sandbox: SandboxId }
}

calls! { Policy:
    Get = "get" -> Revision;
    Init = "init" -> ();
    ChangeLayers = "change" -> Revision;
    Replace = "replace" -> Revision;
    Trust = "trust" -> ();
    GetTrust = "trusted" -> Option<Digest>;
}

impl Revision {
    pub fn of(mut layers: Vec<Layer>) -> Self {
        layers.sort_by(|a, b| a.name.cmp(&b.name));
        Self { digest: sandkeep_policy::digest(&layers), layers }
    }
}
