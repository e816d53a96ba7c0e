//! Telling whether a command failed at a limit that the engine has set for the container.

use std::fs;

use crate::End;
use crate::process::field;

/// Each file is named as cgroup v2 has it, and then as v1 does.
type Files = [&'static str; 2];

const MEMORY_EVENTS: Files = ["memory.events", "memory/memory.oom_control"];
const MEMORY_LIMIT: Files = ["memory.max", "memory/memory.limit_in_bytes"];
const PIDS_EVENTS: Files = ["pids.events", "pids/pids.events"];
const PIDS_LIMIT: Files = ["pids.max", "pids/pids.max"];
/// Version 1 shows no limit as a number above this.
const UNLIMITED: u64 = 1 << 62;

/// How often the container has met each limit.
pub struct Breaches {
    memory: Option<u64>,
    pids: Option<u64>,
}

fn read(files: Files) -> Option<String> {
    files.iter().find_map(|name| fs::read_to_string(format!("/sys/fs/cgroup/{name}")).ok())
}

impl Breaches {
    pub fn so_far() -> Self {
        let count = |files, event| field(&read(files)?, event)?.parse().ok();
        Self { memory: count(MEMORY_EVENTS, "oom_kill"), pids: count(PIDS_EVENTS, "max") }
    }

    /// `end`, unless it is a failure and a limit has been met since `self` was read.
    pub fn explain(&self, end: End) -> End {
        let now = Self::so_far();
        let limit = |files| read(files)?.trim().parse().ok().filter(|limit| *limit < UNLIMITED);
        let memory = limit(MEMORY_LIMIT).filter(|_| now.memory > self.memory).map(End::MemoryLimit);
        let pids = limit(PIDS_LIMIT).filter(|_| now.pids > self.pids).map(End::ProcessLimit);
        match end {
            End::Exited(1..) | End::Signalled(_) => memory.or(pids).unwrap_or(end),
            _ => end,
        }
    }
}
