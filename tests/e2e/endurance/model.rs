//! Random work, against a model of the timeline that is held in memory.

use std::collections::BTreeMap;

use fastrand::Rng;
use sandkeep_tests::{Process, Signal, Tree, Value, World, cases, effort, report, seeded};

use super::scenarios::Context;

cases![random_work_agrees_with_the_model_and_every_state_comes_back];

const KEPT_RUNS: usize = 4;
/// The names of each file that has several.
const LINKS: &str = "find . -type f -links +1 -printf '%i %p\n' | sort -k2 |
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
}

fn look(w: &World) -> Seen {
    Seen { tree: w.tree("."), links: w.host(LINKS) }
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

impl Model {
    pub fn new(w: &World) -> Self {
        w.configure(&format!("retention: {{checkpoints: 0s, runs: {KEPT_RUNS}}}"));
        w.run("true");
        let (snapshots, steps, undone, mapper, predicted, runs) = Default::default();
        Self { random: seeded(w), snapshots, steps, undone, mapper, predicted, runs }
    }

    /// Anything but a restart.
    pub fn act(&mut self, w: &World) {
        match self.random.u8(..20) {
            0..4 => drop(w.host(&edits(&mut self.random, ""))),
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
        let report = w.try_run("--json", &edits(&mut self.random, "")).exits(0).json();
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
        let (ran, after) = (w.sandkeep(&format!("--json {command}")), w.tree("."));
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
        let before = look(w);
        let safety = number(&w.json(&format!("snapshot restore v{version}"))["safety"]);
        let (expected, _) = &self.snapshots[&version];
        w.assert_tree(".", &expected.tree);
        assert_eq!(w.host(LINKS), expected.links);
        self.snapshots.insert(safety, (before, false));
        (self.steps, self.undone) = Default::default();
    }

    fn prune(&mut self, w: &World) {
        w.host("sandkeep snapshot prune");
        let checkpoints = self.snapshots.iter().filter(|(_, (_, may_expire))| *may_expire);
        let expired: Vec<_> = checkpoints.rev().skip(2 * KEPT_RUNS).map(|(one, _)| *one).collect();
        self.snapshots.retain(|version, _| !expired.contains(version));
        self.steps.retain(|step| !expired.contains(&step.version));
    }

    /// Starts a mapping, or ends it after a last write.
    fn map(&mut self, w: &World) {
        if let Some(mapper) = self.mapper.take() {
            mapper.finish().exits(0);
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
    if !w.has("python3") {
        return;
    }
    let (mut model, actions) = (Model::new(w), effort(80, 3000));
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
