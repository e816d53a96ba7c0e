//! Requests to the policy service.

use sandkeep_policy::Layer;
use sandkeep_types::{Digest, SandboxId};

use crate::event::About;
use crate::{calls, messages};

messages! {
    /// All the layers of a sandbox at one time, by content.
    Revision { digest: Digest, layers: Vec<Layer> }

    Get { sandbox: SandboxId }

    /// Makes these the sandbox's only layers.
    Replace { sandbox: About, layers: Vec<Layer> }
}

calls! { Policy:
    Get = "get" -> Revision;
    Replace = "replace" -> Revision;
}

impl Revision {
    pub fn of(layers: Vec<Layer>) -> Self {
        Self { digest: sandkeep_policy::digest(&layers), layers }
    }
}
