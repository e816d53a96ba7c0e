//! Each operation that changes what is stored, and what must hold however it was disturbed.

use sandkeep_tests::{Process, Ran, Tree, Value, World};

use crate::projects::ODDITIES;

pub struct Scenario {
    pub name: &'static str,
    /// After [`COMMON`].
    prepare: &'static str,
    /// Sandkeep's arguments.
    act: &'static str,
    /// Leads from the new workspace back to the old one.
    back: &'static str,
}

/// Leaves v1 labelled, a run's two checkpoints, and a change of every kind since v1.
const COMMON: &str = "
    echo page > ../docs/page; sandkeep trust; sandkeep snapshot create --label first
    sandkeep run -- sh -c 'rm -r src/deep link two; sed -i 1d src/lines; chmod 700 empty
        mkdir -p new/dir; echo new > new/dir/file; seq 5 > big; rm binary; mkdir binary
        cd ../granted; rm gone; echo new | tee new >> kept; setfacl -b kept; setfattr -x user.note .'
    echo mine > mine";
pub const TOOLS: &str = "setfacl setfattr";
const GRANTED: &str = "cd ../granted; echo old | tee gone kept; chmod 600 gone kept
    setfacl -m u:4242:rw,g::--- gone kept; setfattr -n user.note -v mine . gone";
const ROOTS: [&str; 3] = [".", "../docs", "../granted"];
const PLAN: &str = "name: upgrade
resources:
  docs: {type: fs-directory, path: docs}
  code: {type: fs-directory, path: project}
steps:
  - {on: code, run: echo planned > mine; rm script}
  - {on: docs, run: echo planned > page}";

pub const SCENARIOS: [Scenario; 8] = [
    Scenario {
        name: "capture",
        prepare: "",
        act: "snapshot create --label second",
        back: "rm -r ./*; sandkeep snapshot restore second",
    },
    Scenario {
        name: "run",
        prepare: "",
        act: "run -- sh -c 'echo theirs > mine; rm -r new ../granted/new; echo planted > .envrc; sync -f .'",
        back: "sandkeep undo --force",
    },
    Scenario {
        name: "restore",
        prepare: "sandkeep policy allow later.test",
        act: "snapshot restore first",
        back: "sandkeep snapshot restore v4",
    },
    Scenario {
        name: "undo",
        prepare: "echo mine >> src/lines",
        act: "undo",
        back: "sandkeep redo",
    },
    Scenario {
        name: "prune",
        prepare: "seq 9000 > junk; sandkeep run -- rm junk; sandkeep snapshot create --label second",
        act: "snapshot prune",
        back: "rm -r ./*; sandkeep snapshot restore second",
    },
    Scenario {
        name: "budget",
        prepare: "for n in 1 2; do sandkeep run -- sh -c \"seq 900$n > ../granted/new\"; done
            sandkeep snapshot create --label second",
        act: "snapshot prune",
        back: "rm -r ./* ../granted/*; sandkeep snapshot restore second",
    },
    Scenario { name: "policy", prepare: "", act: "policy add npm pypi", back: "" },
    Scenario {
        name: "apply",
        prepare: "sandkeep plan run ../plan.yaml --no-apply",
        act: "plan apply upgrade",
        back: "sandkeep plan rollback upgrade",
    },
];

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    trees: [Tree; 3],
    policy: Value,
    /// Those that were there before, or have a label.
    snapshots: Vec<Value>,
}

impl State {
    fn differences(&self, other: &Self) -> Vec<String> {
        self.trees
            .iter()
            .zip(&other.trees)
            .flat_map(|(one, other)| one.differences(other))
            .collect()
    }
}

/// One scenario, with the states that it leads from and to when nothing disturbs it.
pub struct Trial {
    scenario: &'static Scenario,
    first: [Tree; 2],
    old: State,
    new: State,
}

fn state(w: &World) -> State {
    let Value::Array(mut snapshots) = w.json("snapshot list") else { unreachable!() };
    snapshots.retain(|one| one["label"].is_string() || one["version"].as_u64() <= Some(3));
    let name = |one: Value| {
        if one["label"].is_null() { one["version"].clone() } else { one["label"].clone() }
    };
    State {
        trees: ROOTS.map(|root| w.tree(root)),
        policy: w.json("policy show")["digest"].clone(),
        snapshots: snapshots.into_iter().map(name).collect(),
    }
}

impl Scenario {
    /// Each sandbox is new, but the store and the log have all that earlier trials left.
    fn set_up(&self, w: &World) -> [Tree; 2] {
        for sandbox in w.json("list --all").as_array().unwrap() {
            w.sandkeep(&format!("destroy --purge --force {}", sandbox["name"])).ok();
        }
        w.configure(match self.name {
            "budget" => "",
            _ => "retention: {checkpoints: 0s, runs: 0, safety: 0s}",
        });
        w.write("../plan.yaml", PLAN);
        w.host(&format!(
            "mkdir -p ../docs ../granted; find . ../docs ../granted -mindepth 1 -delete; {ODDITIES}
            seq 30000 > big; echo 'filesystem: {{write: [~/granted]}}' > sandkeep.yaml; {GRANTED}"
        ));
        let first = [w.tree("."), w.tree("../granted")];
        w.host(&format!("{COMMON}\n{}", self.prepare));
        first
    }

    /// `undisturbed` gets the operation to start, and returns how it ended.
    pub fn rehearse(
        &'static self,
        w: &mut World,
        undisturbed: impl FnOnce(&mut World, Start) -> Ran,
    ) -> Trial {
        let (first, old) = (self.set_up(w), state(w));
        undisturbed(w, Start(self)).exits(0);
        let new = state(w);
        assert!(new != old, "{} changes nothing", self.name);
        Trial { scenario: self, first, old, new }
    }
}

pub struct Start(&'static Scenario);

impl Start {
    pub fn on(&self, w: &World) -> Process {
        // Only now, since the node trims by itself soon after any work.
        if self.0.name == "budget" {
            w.configure("snapshot: {max_size: 1KB}");
        }
        w.spawn(&format!("exec sandkeep {}", self.0.act))
    }
}

impl Trial {
    /// `disturbed` must leave the services running.
    pub fn check(
        &self,
        w: &mut World,
        what: &str,
        disturbed: impl FnOnce(&mut World, Start) -> Ran,
    ) {
        let Self { scenario, first, old, new } = self;
        let _context = Context(format!("{}, {what}", scenario.name));
        scenario.set_up(w);
        let ran = disturbed(w, Start(scenario));
        w.host(
            "sandkeep plan status upgrade || true; sandkeep run -- true; sandkeep snapshot verify",
        );
        let now = state(w);
        // A command that was killed has done what it has done.
        let is_cut_short = scenario.name == "run" && ran.code != 0 && !w.exists(".envrc");
        assert!(
            now == *new || ran.code != 0 && now == *old || is_cut_short,
            "after {ran}\nthe state is not the new one: {:?} {:?}\nnor the old: {:?}",
            now.snapshots,
            now.differences(new),
            now.differences(old),
        );
        if now != *old {
            w.host(scenario.back);
            ROOTS.iter().zip(&old.trees).for_each(|(root, tree)| w.assert_tree(root, tree));
        }
        w.host("sandkeep snapshot restore first");
        w.assert_tree(".", &first[0]);
        w.assert_tree("../granted", &first[1]);
    }
}

/// Names the trial in which a test fails.
pub struct Context(pub String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in: {}", self.0);
        }
    }
}
