//! What is measured, beside what, and the targets. A new row is an entry here and a function in one
//! of the modules that it imports.

use serde::Serialize;

use super::lab::Lab;
use super::peers::{
    BWRAP, CURL, DOCKER, GIT, IP, KERNEL_BUILD, NONO, NPM, Peer, RESTIC, SANDLOCK, SRT, XFS,
};
use super::sample::Pair;
use super::{
    builds, containers, edits, gateway, growth, projects, reviews, starts, traffic, trees,
};
use crate::Result;

/// Takes that many samples, and returns one pair for each row.
type Measure = fn(&mut Lab, u32) -> Result<Vec<Pair>>;

/// Rows that are measured together, since each is a side of the same work.
pub struct Job {
    pub rows: &'static [Row],
    pub peers: &'static [Peer],
    pub needs_tree: bool,
    pub samples: u32,
    pub measure: Measure,
}

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub work: &'static str,
    pub beside: Option<&'static str>,
    pub unit: Unit,
    /// The most that the ratio to the peer may be, or with no peer the figure itself.
    pub target: Option<f64>,
    /// The same, for what it is hoped to reach.
    pub aim: Option<f64>,
    /// Its name in the chart, if it is in it.
    #[serde(skip)]
    pub label: Option<&'static str>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
}

const fn time(name: &'static str, work: &'static str) -> Row {
    Row { name, work, beside: None, unit: Unit::Seconds, target: None, aim: None, label: None }
}

const fn size(name: &'static str, work: &'static str) -> Row {
    Row { unit: Unit::Bytes, ..time(name, work) }
}

impl Row {
    const fn beside(self, peer: &'static str) -> Self {
        Self { beside: Some(peer), ..self }
    }

    const fn must(self, target: f64) -> Self {
        Self { target: Some(target), ..self }
    }

    const fn aim(self, aim: f64) -> Self {
        Self { aim: Some(aim), ..self }
    }

    const fn charted(self, label: &'static str) -> Self {
        Self { label: Some(label), ..self }
    }

    const fn doubled_at_most(self, usual: &'static str) -> Self {
        self.beside(usual).must(2.0)
    }
}

const fn job(measure: Measure, samples: u32, peers: &'static [Peer], rows: &'static [Row]) -> Job {
    Job { rows, peers, needs_tree: false, samples, measure }
}

impl Job {
    const fn in_the_large_tree(self) -> Self {
        Self { needs_tree: true, ..self }
    }
}

const SHADOW_COMMIT: &str = "a shadow git commit";
const COPY: &str = "`cp -a`";
const DIRECT: &str = "a direct connection";
const OUTSIDE: &str = "the same outside";

#[rustfmt::skip]
pub const USUAL: &[Job] = &[
    job(starts::warm, 200, &[BWRAP], &[
        time("run", "`run -- true` among 1,000 files, net of spawning")
            .beside("`bwrap --unshare-all`").must(2.0).aim(1.25).charted("run -- true"),
    ]),
    job(starts::beside_sandlock, 100, &[SANDLOCK], &[
        time("run-sandlock", "The same").beside("Sandlock, with its copy-on-write workspace"),
    ]),
    job(starts::beside_nono, 21, &[NONO], &[
        time("run-nono", "The same").beside("nono, with `--rollback`"),
    ]),
    job(starts::cold, 21, SRT, &[
        time("cold-run", "The same with no daemon running")
            .beside("srt").must(1.0 / 3.0).aim(0.1).charted("The same, with no daemon"),
    ]),
    job(trees::first_snapshot, 3, &[RESTIC], &[
        time("snapshot", "First snapshot of the large tree")
            .beside("restic").must(0.25).aim(0.2).charted("First snapshot"),
        size("size", "Its size on disk").beside("restic").must(0.85).aim(0.8).charted("Its size"),
    ]).in_the_large_tree(),
    job(edits::edit_and_undo, 21, &[GIT], &[
        time("edit", "A whole run that edits one file there")
            .beside(SHADOW_COMMIT).must(0.03).aim(0.02).charted("A run that edits a file"),
        time("undo", "Its `undo`")
            .beside("a shadow git reset").must(1.0 / 20.0).aim(1.0 / 40.0).charted("Its undo"),
    ]).in_the_large_tree(),
    job(edits::tool_call, 21, &[GIT], &[
        time("tool-call", "What a tool call that edits one file there waits for its verdict and checkpoints")
            .beside(SHADOW_COMMIT).must(0.015).aim(0.005).charted("A tool call"),
        time("tool-read", "What a tool call that only reads waits").beside("a bare process for each hook").must(4.0).aim(2.0),
    ]).in_the_large_tree(),
    job(starts::after_exit, 11, &[], &[
        time("restart", "The first run there after the daemon has exited")
            .beside("a bare stat walk").must(2.0).aim(1.2).charted("First run after a restart"),
    ]).in_the_large_tree(),
    job(trees::fork, 3, &[], &[
        time("fork", "A fork of that tree, until its command starts").beside(COPY).must(0.7).aim(0.02).charted("A fork"),
    ]).in_the_large_tree(),
    job(trees::forks_with_reflinks, 1, XFS, &[
        size("fork-disk", "The disk that ten such forks take on XFS, which has reflinks").beside("one copy").must(2.0).aim(1.1),
    ]).in_the_large_tree(),
    job(gateway::template, 3, &[CURL, IP], &[
        time("template", "A sandbox made through a gateway from a template of that size").beside(COPY).must(0.25).aim(0.02),
    ]).in_the_large_tree(),
    job(trees::first_command, 3, &[], &[
        time("first-command", "The wait for the first command there, never seen before").beside("its first snapshot").must(0.25).aim(0.05),
    ]).in_the_large_tree(),
    job(trees::undo_removal, 3, &[], &[
        time("undo-all", "The `undo` of an `rm -rf` of that tree").beside(COPY).must(1.0).aim(0.6),
    ]).in_the_large_tree(),
    job(trees::memory, 3, &[], &[
        size("idle-memory", "The daemon's memory on that tree, idle").must(35e6).aim(20e6),
        size("peak-memory", "The same at its peak").must(80e6).aim(50e6),
    ]).in_the_large_tree(),
    job(builds::kernel, 7, KERNEL_BUILD, &[
        time("build", "Building the kernel's `mm/` there, with both checkpoints")
            .beside(OUTSIDE).must(1.04).aim(1.02).charted("A real build"),
    ]).in_the_large_tree(),
    job(builds::npm_install, 5, &[NPM, IP], &[
        time("npm", "`npm install` of 30,000 files, with both checkpoints")
            .beside(OUTSIDE).must(1.2).aim(1.05).charted("npm install"),
    ]),
    job(builds::unpack, 7, &[], &[
        time("tar", "Unpacking 27,000 of the large tree's files with `tar`, with both checkpoints")
            .beside(OUTSIDE).must(2.0).aim(1.25).charted("Unpacking with tar"),
    ]).in_the_large_tree(),
    job(projects::tasks, 3, &[NPM, IP], &[
        time("day-python", "A small Python project: uv, pytest and pre-commit").beside(OUTSIDE).must(1.15),
        time("day-node", "Node: npm, pnpm, husky, a dev server and Chromium").beside(OUTSIDE).must(1.15),
        time("day-rust", "Rust: `cargo test` and `cargo install`").beside(OUTSIDE).must(1.15),
        time("day-go", "Go: `go test` and `go build`").beside(OUTSIDE).must(1.15),
        time("day-java", "Java: `mvn install`").beside(OUTSIDE).must(1.15),
        time("day-c", "C: `make`, twice").beside(OUTSIDE).must(1.15),
        time("day-deb", "A Debian package: `dpkg-buildpackage`").beside(OUTSIDE).must(1.15),
    ]),
    job(gateway::sdk, 41, &[DOCKER, IP], &[
        time("sdk-cycle", "Through a gateway with the Python SDK: create, one command and kill")
            .beside("`docker run --rm`").must(0.333).aim(0.1),
        time("sdk-command", "A command in a live sandbox there").beside("`docker exec`").must(0.5),
        size("gateway-memory", "The gateway's peak memory, with 1,000 idle sandboxes and 200 streams").must(150e6),
    ]),
    job(traffic::tunnel, 9, &[CURL, IP], &[
        time("tunnel", "1 GiB through a tunnel")
            .beside(DIRECT).must(2.0).aim(1.25).charted("1 GiB through a tunnel"),
    ]),
    job(traffic::requests, 15, &[CURL, IP], &[
        time("requests", "1,000 small inspected HTTPS requests on one connection")
            .beside(DIRECT).must(2.0).aim(1.5).charted("1,000 inspected requests"),
    ]),
    job(traffic::body_memory, 1, &[CURL, IP], &[
        size("tunnel-memory", "The supervisor's peak memory, with 1 GiB each way through a tunnel")
            .must(30e6),
        size("inspected-memory", "The same, inspected").must(30e6),
    ]),
    job(traffic::policy_change, 40, &[CURL, IP], &[
        time("policy-change", "A change of policy, until a live run goes by it"),
    ]),
    job(starts::agent, 51, &[], &[
        time("agent-start", "What is added to an agent's start, with settings, MCP servers and 1,000 files of plugins").must(0.1),
    ]),
    job(reviews::rewind, 11, &[], &[
        time("rewind", "A `rewind` of Claude's conversation, with a transcript of 50 MB").must(0.3),
    ]),
    job(reviews::log, 21, &[], &[
        time("log-ignored", "The first screen of `log` after a step of 34,000 files that git ignores").must(0.03),
        time("log-listed", "The same if it does not ignore them").must(0.03),
    ]),
    job(starts::echo, 500, &[], &[
        time("echo", "A key's echo through `attach`").must(0.005),
    ]),
    job(containers::empty_run, 50, &[DOCKER], &[
        time("container-run", "`run -- true` in a live container, among 1,000 files")
            .beside("`docker exec`").must(1.5).charted("run -- true in a container"),
    ]),
    job(containers::unchanged, 21, &[DOCKER], &[
        time("container-unchanged", "A snapshot of that container, unchanged, which makes no image"),
    ]),
    job(containers::changed, 21, &[DOCKER], &[
        time("container-changed", "A run there that writes one file in `/etc`, net of `run -- true`")
            .beside("`docker commit`").must(1.5).charted("A container's checkpoint"),
    ]),
];

/// Each is beside Sandkeep itself at the usual size.
#[rustfmt::skip]
pub const GROWTH: &[Job] = &[
    job(growth::many_files, 41, &[], &[
        time("files-run", "`run -- true` among 800,000 files").doubled_at_most("80,000"),
        time("files-edit", "A run that edits one of them").doubled_at_most("80,000"),
        time("files-log", "The first page of `log` there").doubled_at_most("80,000"),
        time("files-scan", "A full scan of them").beside("80,000").must(12.0),
    ]),
    job(growth::wide_directory, 41, &[], &[
        time("wide-run", "`run -- true` with 50,000 files in one directory").doubled_at_most("5,000"),
        time("wide-edit", "A run that edits one of them").doubled_at_most("5,000"),
        time("wide-log", "The first page of `log` there").doubled_at_most("5,000"),
    ]),
    job(growth::many_rules, 41, &[], &[
        time("rules-run", "`run -- true` under 1,000 network rules").doubled_at_most("100"),
        time("rules-edit", "A run that edits one file under them").doubled_at_most("100"),
        time("rules-log", "The first page of `log` there").doubled_at_most("100"),
    ]),
    job(growth::long_history, 41, &[], &[
        time("history-run", "`run -- true` after 100,000 checkpoints").doubled_at_most("10,000"),
        time("history-edit", "A run that edits one file then").doubled_at_most("10,000"),
        time("history-log", "The first page of `log` then").doubled_at_most("10,000"),
        time("history-undo", "An `undo` then").doubled_at_most("10,000"),
    ]),
    job(growth::many_claims, 5, &[], &[
        time("claims-run", "A run that makes 30,000 files").beside("3,000").must(12.0),
        time("claims-undo", "Its `undo`").beside("3,000").must(12.0),
    ]),
    job(growth::many_roots, 41, &[], &[
        time("roots-run", "`run -- true` with 100 paths granted by `--write`").beside("10").must(12.0),
    ]),
    job(growth::many_turns, 41, &[], &[
        time("turns-call", "A prompt and a tool call that edits, after 2,000 of each in one run").doubled_at_most("200"),
        time("turns-log", "The first page of `log` then").doubled_at_most("200"),
    ]),
    job(growth::many_forks, 41, &[], &[
        time("forks-run", "`run -- true` in a project with 100 forks").doubled_at_most("10"),
        time("forks-edit", "A run that edits one file there").doubled_at_most("10"),
        time("forks-log", "The first page of `log` there").doubled_at_most("10"),
        time("forks-fork", "One more fork").doubled_at_most("10"),
    ]),
    job(growth::large_file, 3, &[], &[
        time("large-edit", "A run that changes one block of a 10 GB file").beside("`cat` of the file").must(4.0).aim(1.5),
        size("large-read", "What the daemon reads for it").beside("the file and its stored copy").must(1.01),
        size("large-stored", "What it stores").must(3e6),
    ]),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    USUAL.iter().chain(GROWTH).flat_map(|job| job.rows).map(|row| row.name)
}
