//! Making runtime's requests and replies.

use sandkeep_policy::Layer;
use sandkeep_policy_formats::{Difference, difference};
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{HostPath, SandboxId, SandboxName};

use super::{Fork, Restored, Sandbox, Steps, Undo};
use crate::encode;
use crate::event::About;
use crate::snapshot::Planned;

impl Sandbox {
    pub fn about(&self) -> About {
        About { id: self.id, name: self.name.clone() }
    }
}

impl Undo {
    /// Of every path, with nothing forced.
    pub fn new(sandbox: SandboxId, steps: Steps) -> Self {
        Self {
            sandbox,
            steps,
            paths: PathSet::ALL,
            all: false,
            force: false,
            dry_run: false,
            confirmed: false,
        }
    }
}

impl Fork {
    /// In a directory of the node's choosing.
    pub fn of_present(sandbox: SandboxId, name: SandboxName, roots: Vec<HostPath>) -> Self {
        Self {
            sandbox,
            snapshot: None,
            of_present: true,
            trusted: None,
            settings: Default::default(),
            tree: None,
            name,
            workspace: None,
            reserved: None,
            force: false,
            dry_run: false,
            roots,
        }
    }
}

impl Restored {
    /// Before anything has been done.
    pub fn planned(sandbox: Sandbox, present: Dir, planned: Planned) -> Self {
        let Planned { tree, changed, notes } = planned;
        Self {
            sandbox,
            snapshot: None,
            turn: None,
            prompts: 0,
            runs: Vec::new(),
            command: Vec::new(),
            trees: [present, tree],
            changed,
            notes,
            unclaimed: Vec::new(),
            writer_unknown: false,
            policy: Difference::default(),
            container: Vec::new(),
            moved_bytes: 0,
            enforced: Vec::new(),
            safety: None,
            version: None,
        }
    }

    /// Where the rules that differ would not fit a message, only their layers are named.
    #[must_use]
    pub fn with_policy(mut self, before: &[Layer], after: &[Layer]) -> Self {
        self.policy = difference(before, after);
        if encode(&self.policy).is_ok_and(|bytes| bytes.len() > 256 << 10) {
            let Difference { added, removed, changed } = &mut self.policy;
            for change in [added, removed, changed].into_iter().flatten() {
                (change.gained, change.lost) = Default::default();
            }
        }
        self
    }
}
