//! What is measured, beside what, and the targets. A new row is an entry here and a function in
//! `work`, `traffic` or `containers`.

use serde::Serialize;

use super::lab::Lab;
use super::sample::Pair;
use super::{containers, traffic, work};
use crate::Result;

/// Rows that are measured together, since each is a side of the same work.
pub struct Job {
    pub rows: &'static [Row],
    pub peers: &'static [Peer],
    pub needs_tree: bool,
    pub samples: u32,
    /// Takes that many samples, and returns one pair for each row.
    pub measure: fn(&mut Lab, u32) -> Result<Vec<Pair>>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub work: &'static str,
    pub beside: Option<&'static str>,
    pub unit: Unit,
    /// The most that the ratio to the peer may be, or with no peer the figure itself.
    pub target: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
}

pub struct Peer {
    pub program: &'static str,
    pub install: &'static str,
    /// The argument that prints its version.
    pub version: &'static str,
}

const BWRAP: Peer =
    Peer { program: "bwrap", install: "apt-get install bubblewrap", version: "--version" };
const GIT: Peer = Peer { program: "git", install: "apt-get install git", version: "--version" };
const CURL: Peer = Peer { program: "curl", install: "apt-get install curl", version: "--version" };
const IP: Peer = Peer { program: "ip", install: "apt-get install iproute2", version: "-V" };
const RESTIC: Peer =
    Peer { program: "restic", install: "apt-get install restic", version: "version" };
/// A job that has this peer starts an engine.
pub const DOCKER: Peer =
    Peer { program: "docker", install: "apt-get install docker.io", version: "--version" };

pub const ALWAYS_NEEDED: &[Peer] =
    &[Peer { program: "unshare", install: "apt-get install util-linux", version: "--version" }];

pub const JOBS: &[Job] = &[
    Job {
        rows: &[Row {
            name: "run",
            work: "`run -- true` among 1,000 files, net of spawning",
            beside: Some("`bwrap --unshare-all`"),
            unit: Unit::Seconds,
            target: None,
        }],
        peers: &[BWRAP],
        needs_tree: false,
        samples: 200,
        measure: work::empty_run,
    },
    Job {
        rows: &[
            Row {
                name: "snapshot",
                work: "First snapshot of the large tree",
                beside: Some("restic"),
                unit: Unit::Seconds,
                target: Some(0.5),
            },
            Row {
                name: "size",
                work: "Its size on disk",
                beside: Some("restic"),
                unit: Unit::Bytes,
                target: None,
            },
        ],
        peers: &[RESTIC],
        needs_tree: true,
        samples: 3,
        measure: work::first_snapshot,
    },
    Job {
        rows: &[
            Row {
                name: "edit",
                work: "A whole run that edits one file there",
                beside: Some("a shadow git commit"),
                unit: Unit::Seconds,
                target: Some(0.2),
            },
            Row {
                name: "undo",
                work: "Its `undo`",
                beside: Some("a shadow git reset"),
                unit: Unit::Seconds,
                target: None,
            },
        ],
        peers: &[GIT],
        needs_tree: true,
        samples: 21,
        measure: work::edit_and_undo,
    },
    Job {
        rows: &[Row {
            name: "tool-call",
            work: "Verdict and checkpoints for a tool call that edits one file there",
            beside: Some("a shadow git commit"),
            unit: Unit::Seconds,
            target: None,
        }],
        peers: &[GIT],
        needs_tree: true,
        samples: 21,
        measure: work::tool_call,
    },
    Job {
        rows: &[
            Row {
                name: "idle-memory",
                work: "The daemon's memory on that tree, idle",
                beside: None,
                unit: Unit::Bytes,
                target: Some(80e6),
            },
            Row {
                name: "peak-memory",
                work: "The same at its peak",
                beside: None,
                unit: Unit::Bytes,
                target: Some(80e6),
            },
        ],
        peers: &[],
        needs_tree: true,
        samples: 3,
        measure: work::memory,
    },
    Job {
        rows: &[Row {
            name: "tunnel",
            work: "1 GiB through a tunnel",
            beside: Some("a direct connection"),
            unit: Unit::Seconds,
            target: Some(2.0),
        }],
        peers: &[CURL, IP],
        needs_tree: false,
        samples: 9,
        measure: traffic::tunnel,
    },
    Job {
        rows: &[
            Row {
                name: "tunnel-memory",
                work: "The supervisor's peak memory, with 1 GiB each way through a tunnel",
                beside: None,
                unit: Unit::Bytes,
                target: Some(30e6),
            },
            Row {
                name: "inspected-memory",
                work: "The same, inspected",
                beside: None,
                unit: Unit::Bytes,
                target: Some(30e6),
            },
        ],
        peers: &[CURL, IP],
        needs_tree: false,
        samples: 1,
        measure: traffic::body_memory,
    },
    Job {
        rows: &[Row {
            name: "policy-change",
            work: "A change of policy, until a live run goes by it",
            beside: None,
            unit: Unit::Seconds,
            target: None,
        }],
        peers: &[CURL, IP],
        needs_tree: false,
        samples: 40,
        measure: traffic::policy_change,
    },
    Job {
        rows: &[Row {
            name: "container-run",
            work: "`run -- true` in a live container, among 1,000 files",
            beside: Some("`docker exec`"),
            unit: Unit::Seconds,
            target: Some(1.5),
        }],
        peers: &[DOCKER],
        needs_tree: false,
        samples: 50,
        measure: containers::empty_run,
    },
    Job {
        rows: &[Row {
            name: "container-unchanged",
            work: "A snapshot of that container, unchanged, which makes no image",
            beside: None,
            unit: Unit::Seconds,
            target: None,
        }],
        peers: &[DOCKER],
        needs_tree: false,
        samples: 21,
        measure: containers::unchanged,
    },
    Job {
        rows: &[Row {
            name: "container-changed",
            work: "A run there that writes one file in `/etc`, net of `run -- true`",
            beside: Some("`docker commit`"),
            unit: Unit::Seconds,
            target: Some(1.5),
        }],
        peers: &[DOCKER],
        needs_tree: false,
        samples: 21,
        measure: containers::changed,
    },
];

pub fn names() -> impl Iterator<Item = &'static str> {
    JOBS.iter().flat_map(|job| job.rows).map(|row| row.name)
}
