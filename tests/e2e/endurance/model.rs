//! Random work, against a model of the timeline that is held in memory.

use std::collections::BTreeMap;

use fastrand::Rng;
use sandkeep_tests::{Process, Signal, Tree, Value, World, cases, effort, report, seeded};

use super::scenarios::Context;

cases![
random_work_agrees_with_the_model_and_every_state_comes_back,
so_it_does_in_a_store_that_is_past_its_cap: EMBEDDED_ONLY,
];

pub const TOOLS: &str = "python3 setfacl setfattr";
const KEPT_RUNS: usize = 4;
/// How many runs no cap can take away.
const NEWEST_RUNS: usize = 2;
/// Holds the workspace and a granted directory.
const HOME: &str = "..";
/// The names of each file that has several.
const LINKS: &str = "find .. -type f -links +1 -printf '%i %p\n' | sort -k2 |
    awk '{ if (!($1 in first)) first[$1] = $2; print first[$1], $2 }'";
/// Its second write finds the page dirty, and so moves no time and raises no event.
const MAPPER: &str = r#"exec python3 -uc 'import mmap, sys
with open("mapped", "r+b") as file: view = mmap.mmap(file.fileno(), 0)
view[0] = 65; print("mapped"); sys.stdin.read(); view[0] = int(sys.argv[1])'"#;

#[derive(Clone, PartialEq)]
struct Seen {
    tree: Tree,
    links: String,
}

/// From one state of the workspace to another.
struct Change {
    version: u64,
    before: Tree,
    after: Tree,
}

pub struct Model {
    random: Rng,
    /// Each that must be restorable, and whether it is a checkpoint, which may expire.
    snapshots: BTreeMap<u64, (Seen, bool)>,
    /// Those that have not been undone.
    steps: Vec<Change>,
    /// The last undo, with its step.
    undone: Option<(Change, Change)>,
    mapper: Option<Process>,
    /// How many undos and redos had one right result, and how many had not.
    predicted: [u32; 2],
    pub runs: u32,
    is_past_cap: bool,
}

fn look(w: &World) -> Seen {
    Seen { tree: w.tree(HOME), links: w.host(LINKS) }
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// Few names, so that edits meet: most of the hard cases are one name in two roles. Each
/// path starts with `prefix`.
pub fn edits(random: &mut Rng, prefix: &str) -> String {
    let path = |random: &mut Rng| {
        let names = (0..random.usize(1..=3)).map(|_| ["a", "b", "c"][random.usize(..3)]);
        prefix.to_owned() + &names.collect::<Vec<_>>().join("/")
    };
    let mut script = "exec 2>/dev/null; set +e\n".to_owned();
    for _ in 0..random.usize(1..8) {
        let (one, other, number) = (path(random), path(random), random.u32(100..1000));
        script += &match random.u8(..16) {
            0..3 => format!("mkdir -p {one}"),
            3..6 => format!("test -p {one} || echo {number} > {one}"),
            6 => format!("rm -rf {one}"),
            7 | 8 => format!("mv -fT {one} {other}"),
            9 => format!(
                "mv {one} {prefix}swap && {{ mv {other} {one}; mv -T {prefix}swap {other}; }}"
            ),
            10 => format!("test -f {one} && ln -fT {one} {other}"),
            11 => format!("ln -sT {one} {other}"),
            12 => format!("chmod {} {one}", [700, 750, 755, 1777][random.usize(..4)]),
            13 => format!("mkfifo {one}"),
            _ => format!("echo {number} 1<> {prefix}same; touch -d 2001-01-01 {prefix}same"),
        };
        script.push('\n');
    }
    script + "true"
}

fn edits_in_both_roots(random: &mut Rng) -> String {
    let root = |random: &mut Rng| ["", "", "../granted/"][random.usize(..3)];
    let path =
        |random: &mut Rng| root(random).to_owned() + ["a", "b", "c", "a/b"][random.usize(..4)];
    let mut script = String::new();
    for _ in 0..random.usize(1..=2) {
        let (root, one, other, number) = (root(random), path(random), path(random), random.u8(..3));
        let last = match random.u8(..8) {
            0 | 1 => format!("setfattr -h -n user.note -v {number} {one}"),
            2 => format!("setfacl -P -m u:424{number}:rx {one}"),
            3 => format!("setfacl -P -d -m g:424{number}:r {one}"),
            4 => format!("setfacl -P -b {one}; setfattr -h -x user.note {other}"),
            5 => format!("mv -fT {one} {other}"),
            _ => "true".into(),
        };
        script += &format!("{}\n{last}\n", edits(random, root));
    }
    script + "true"
}

impl Model {
    pub fn new(w: &World) -> Self {
        w.configure(&format!("retention: {{checkpoints: 0s, runs: {KEPT_RUNS}}}"));
        w.host("mkdir ../granted; echo 'filesystem: {write: [~/granted]}' > sandkeep.yaml; sandkeep trust");
        w.run("true");
        let (snapshots, steps, undone, mapper, predicted, runs) = Default::default();
        Self {
            random: seeded(w),
            snapshots,
            steps,
            undone,
            mapper,
            predicted,
            runs,
            is_past_cap: false,
        }
    }

    /// Anything but a restart.
    pub fn act(&mut self, w: &World) {
        match self.random.u8(..20) {
            0..4 => drop(w.host(&edits_in_both_roots(&mut self.random))),
            4..10 => self.run(w),
            10..14 => self.undo(w),
            14 | 15 => self.redo(w),
            16 => drop(self.snapshot(w)),
            17 => self.restore_any(w),
            18 => self.prune(w),
            _ => self.map(w),
        }
    }

    fn run(&mut self, w: &World) {
        let before = look(w);
        let report = w.try_run("--json", &edits_in_both_roots(&mut self.random)).exits(0).json();
        let (after, version) = (look(w), number(&report["version"]));
        if self.random.u8(..3) == 0 {
            let scanned = self.snapshot(w);
            assert_eq!(w.host(&format!("sandkeep diff --stat v{version} v{scanned}")), "");
        }
        if before.tree != after.tree {
            let (before, after) = (before.tree.clone(), after.tree.clone());
            self.steps.push(Change { version, before, after });
        }
        self.snapshots
            .extend([(number(&report["from"]), (before, true)), (version, (after, true))]);
        self.runs += 1;
        if self.is_past_cap {
            self.keep_checkpoints_of(NEWEST_RUNS);
        }
    }

    fn snapshot(&mut self, w: &World) -> u64 {
        let version = number(&w.json("snapshot create")["version"]);
        self.snapshots.insert(version, (look(w), false));
        version
    }

    /// Has `command` take `change` back, and returns what it changed in turn.
    fn revert(&mut self, w: &World, command: &str, change: &Change) -> Option<Change> {
        let now = look(w);
        let expected = now.tree.merged(&change.after, &change.before);
        self.predicted[usize::from(expected.is_none())] += 1;
        let (ran, after) = (w.sandkeep(&format!("--json {command}")), w.tree(HOME));
        match expected {
            Some(expected) => assert_eq!(after.differences(&expected), [""; 0], "{ran}"),
            None if ran.code != 0 => assert!(after == now.tree, "it changed something: {ran}"),
            // A directory may come back for what belongs in it.
            None => {
                let allowed = change.before.changed(&change.after);
                for path in now.tree.changed(&after) {
                    assert!(allowed.iter().any(|one| one.starts_with(path)), "{path:?}: {ran}");
                }
            }
        }
        let version = ran.json()["safety"].as_u64()?;
        self.snapshots.insert(version, (now.clone(), false));
        Some(Change { version, before: now.tree, after })
    }

    fn undo(&mut self, w: &World) {
        let Some(back) = self.random.choice(0..self.steps.len().min(3)) else { return };
        let step = self.steps.remove(self.steps.len() - 1 - back);
        if let Some(undo) = self.revert(w, &format!("undo v{}", step.version), &step) {
            self.undone = Some((undo, step));
        }
    }

    fn redo(&mut self, w: &World) {
        let Some((undo, step)) = self.undone.take() else { return };
        if self.revert(w, "redo", &undo).is_some() && self.snapshots.contains_key(&step.version) {
            self.steps.push(step);
        }
    }

    fn restore_any(&mut self, w: &World) {
        if let Some(&version) = self.random.choice(self.snapshots.keys()) {
            self.restore(w, version);
        }
    }

    fn restore(&mut self, w: &World, version: u64) {
        // A restore replaces no file that is in use.
        self.end_mapping();
        let before = look(w);
        let safety = number(&w.json(&format!("snapshot restore v{version}"))["safety"]);
        let (expected, _) = &self.snapshots[&version];
        w.assert_tree(HOME, &expected.tree);
        assert_eq!(w.host(LINKS), expected.links);
        self.snapshots.insert(safety, (before, false));
        (self.steps, self.undone) = Default::default();
    }

    fn prune(&mut self, w: &World) {
        w.host("sandkeep snapshot prune");
        self.keep_checkpoints_of(KEPT_RUNS);
    }

    fn keep_checkpoints_of(&mut self, runs: usize) {
        let checkpoints = self.snapshots.iter().filter(|(_, (_, may_expire))| *may_expire);
        let expired: Vec<_> = checkpoints.rev().skip(2 * runs).map(|(one, _)| *one).collect();
        self.snapshots.retain(|version, _| !expired.contains(version));
        self.steps.retain(|step| !expired.contains(&step.version));
    }

    /// After a last write. Returns whether there was one.
    fn end_mapping(&mut self) -> bool {
        self.mapper.take().map(|mapper| mapper.finish().exits(0).code).is_some()
    }

    /// Starts a mapping, or ends it.
    fn map(&mut self, w: &World) {
        if self.end_mapping() {
            return;
        }
        w.host("rm -rf mapped; echo text > mapped");
        let mut mapper = w.spawn(&format!("{MAPPER} {}", self.random.u8(b'a'..=b'z')));
        mapper.wait_for("mapped\n");
        self.mapper = Some(mapper);
    }

    /// Restores up to `count` snapshots, in any order.
    pub fn restore_many(&mut self, w: &World, count: usize) {
        let mut versions: Vec<_> = self.snapshots.keys().copied().collect();
        self.random.shuffle(&mut versions);
        versions.into_iter().take(count).for_each(|version| self.restore(w, version));
        w.host("sandkeep snapshot verify");
    }
}

fn random_work_agrees_with_the_model_and_every_state_comes_back(w: &mut World) {
    if w.has(TOOLS) {
        work_at_random(w, Model::new(w));
    }
}

fn so_it_does_in_a_store_that_is_past_its_cap(w: &mut World) {
    if !w.has(TOOLS) {
        return;
    }
    let model = Model { is_past_cap: true, ..Model::new(w) };
    w.configure("snapshot: {max_size: 1KB}");
    work_at_random(w, model);
    assert_eq!(w.json("log")[0]["expired"], true);
}

fn work_at_random(w: &mut World, mut model: Model) {
    let actions = effort(80, 3000);
    for number in 0..actions {
        let _context = Context(format!("action {number}"));
        match model.random.u8(..30) {
            0 => w.restart_services(Signal::KILL),
            1 => w.restart_services(Signal::TERM),
            _ => model.act(w),
        }
    }
    let (snapshots, [exact, other]) = (model.snapshots.len(), model.predicted);
    model.restore_many(w, effort(25, usize::MAX));
    assert!(exact > 0);
    report(format!(
        "{:?}: {actions} actions; {exact} reverts as predicted and {other} in conflict; {snapshots} snapshots restored",
        w.setup
    ));
}
