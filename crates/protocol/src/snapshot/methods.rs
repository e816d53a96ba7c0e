//! Making and reading the snapshot service's requests and replies.

use std::collections::BTreeSet;

use sandkeep_tree::{Dir, PathSet};

use super::{Counted, Manifest, Merge, Notes, Snapshot, Usage};
use crate::capped;
use crate::container::ContainerState;

impl Snapshot {
    /// The workspace's, each volume's, and those that it keeps.
    pub fn trees(&self) -> impl Iterator<Item = Dir> {
        let volumes = self.container.iter().flat_map(|contents| contents.volumes.values());
        let volumes = volumes.map(|volume| volume.tree);
        std::iter::once(self.tree).chain(volumes).chain(self.kept.iter().copied())
    }
}

impl Manifest {
    pub fn container(&self) -> Option<ContainerState> {
        let (creation, contents) = self.creation.clone().zip(self.snapshot.container.clone())?;
        Some(ContainerState { creation, contents: *contents })
    }
}

impl Merge {
    /// Of the whole workspace.
    pub fn new(base: Dir, theirs: Dir) -> Self {
        Self {
            base,
            theirs,
            paths: PathSet::ALL,
            except: Vec::new(),
            exclusions: Vec::new(),
            marks: None,
            keeps_attributes: false,
            rescue: None,
        }
    }
}

impl Usage {
    pub fn is_over_budget(self) -> bool {
        self.stored_bytes > self.cap_bytes.min(self.room_bytes)
    }
}

impl Counted {
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }
}

impl Notes {
    pub fn extend(&mut self, more: Self) {
        for (ours, theirs) in [
            (&mut self.conflicts, more.conflicts),
            (&mut self.kept_repositories, more.kept_repositories),
            (&mut self.not_covered, more.not_covered),
            (&mut self.displaced, more.displaced),
            (&mut self.kept_refs, more.kept_refs),
            (&mut self.left_out, more.left_out),
            (&mut self.rescued, more.rescued),
        ] {
            *ours = capped(ours.drain(..).chain(theirs).collect::<BTreeSet<_>>());
        }
    }
}
