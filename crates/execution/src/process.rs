//! Naming a process, and what a container's first process has seen.

use std::collections::BTreeMap;

use sandkeep_types::{HostPath, RunId};
use serde::{Deserialize, Serialize};

/// One process, for all time: a pid alone is reused, and a start time repeats after a reboot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// When it started, in the kernel's own units.
    pub started: u64,
    pub boot: String,
}

/// What the init process has seen. While a count and `boot` stay the same, so do the files of that place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    pub boot: RunId,
    pub counts: BTreeMap<HostPath, u64>,
    /// A process is alive, and so may write unseen through a mapping.
    pub busy: bool,
    /// One of those was started by a run or left by one.
    pub stayed: bool,
}

impl Marks {
    pub fn is_unchanged(&self, earlier: &Self, place: &HostPath) -> bool {
        let count = self.counts.get(place);
        self.boot == earlier.boot && count.is_some() && count == earlier.counts.get(place)
    }
}
