//! Each kind of stored file, with a byte flipped, cut short, or gone.

use std::fs;

use fastrand::Rng;
use sandkeep_tests::{
    Signal, Tree, Value, World, cases, column, effort, json, report, seeded, text,
};

use super::scenarios::Context;
use crate::projects::{self, noise};

cases![
    an_index_or_a_saved_scan_is_rebuilt: EMBEDDED_ONLY,
    a_damaged_object_is_named_and_never_restored: EMBEDDED_ONLY,
    what_the_workspace_still_has_is_healed,
    a_damaged_log_is_rebuilt: EMBEDDED_ONLY,
    an_earlier_log_gets_its_newer_events_back: EMBEDDED_ONLY,
    without_its_copy_an_earlier_log_costs_no_object_and_misleads_no_index: EMBEDDED_ONLY,
    packs_that_are_deleted_between_runs_are_stored_again_before_the_next,
    a_run_that_loses_its_opening_checkpoint_still_ends_and_leaves_no_hook,
    damage_is_named_by_its_path_and_the_log_goes_on_past_it: EMBEDDED_ONLY,
    a_prune_frees_nothing_while_a_listing_is_damaged: EMBEDDED_ONLY,
];

#[derive(Clone, Copy, Debug)]
enum Harm {
    Flip,
    Truncate,
    Delete,
}

/// A state with two labelled snapshots and a run between them.
struct Subject {
    trees: [(&'static str, Tree); 2],
    answers: [Value; 3],
    random: Rng,
}

fn answers(w: &World) -> [Value; 3] {
    ["list", "log", "snapshot list"].map(|command| w.json(command))
}

impl Subject {
    fn new(w: &mut World) -> Self {
        w.host(&noise("large", 600));
        let first = projects::plain(w);
        w.host("sandkeep snapshot create --label first; sandkeep policy allow a.test");
        w.restart_services(Signal::TERM);
        w.run(&format!("rm -r src large; {}", noise("other", 100)));
        w.host("sandkeep snapshot create --label second");
        let trees = [("first", first), ("second", w.tree("."))];
        let subject = Self { trees, answers: answers(w), random: seeded(w) };
        w.halt_services(Signal::TERM);
        w.host("cp -a $SANDKEEP_HOME $TOP/whole; cp -a . $TOP/workspace");
        subject
    }

    /// Calls `check` for each harm to each file that `find` lists, always from the whole state.
    fn each(&mut self, w: &mut World, find: &str, flips: usize, check: impl Fn(&World, &Self)) {
        let files = w.host(&format!("cd $SANDKEEP_HOME; find {find} -type f | sort"));
        let harms =
            [vec![Harm::Flip; flips], vec![Harm::Truncate; flips.div_ceil(4)], vec![Harm::Delete]];
        let mut trials: Vec<_> = files
            .lines()
            .flat_map(|file| harms.concat().into_iter().map(move |harm| (file, harm)))
            .collect();
        assert!(!trials.is_empty());
        self.random.shuffle(&mut trials);
        trials.truncate(effort(6, usize::MAX));
        for &(file, harm) in &trials {
            let path = w.path(&format!("../../state/{file}"));
            let mut bytes = fs::read(&path).unwrap();
            // Most of a database is room that it has not used.
            let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
            let at = self.random.choice(used).unwrap_or(0);
            let _context = Context(format!("{harm:?} of {file} at {at}"));
            match harm {
                Harm::Flip => bytes
                    .iter_mut()
                    .skip(at)
                    .take(1)
                    .for_each(|byte| *byte ^= 1 << self.random.u8(..8)),
                Harm::Truncate => bytes.truncate(at),
                Harm::Delete => {}
            }
            match harm {
                Harm::Delete => fs::remove_file(&path).unwrap(),
                _ => fs::write(&path, bytes).unwrap(),
            }
            w.start_services();
            check(w, self);
            w.halt_services(Signal::KILL);
            w.host(
                "rm -rf $SANDKEEP_HOME; cp -a $TOP/whole $SANDKEEP_HOME
                find . -mindepth 1 -delete; cp -a $TOP/workspace/. .",
            );
        }
        report(format!("{find}: {} trials", trials.len()));
    }

    fn assert_whole(&self, w: &World) {
        assert_eq!(answers(w), self.answers);
        w.host("sandkeep undo");
        w.assert_tree(".", &self.trees[0].1);
        w.host("sandkeep snapshot verify; sandkeep snapshot restore second");
        w.assert_tree(".", &self.trees[1].1);
    }
}

fn an_index_or_a_saved_scan_is_rebuilt(w: &mut World) {
    Subject::new(w).each(w, "index scans store/logs", 24, |w, subject| subject.assert_whole(w));
}

fn a_damaged_object_is_named_and_never_restored(w: &mut World) {
    Subject::new(w).each(w, "store -name '*.pack'", 40, |w, subject| {
        // With nothing to heal from.
        w.host("find . -mindepth 1 -delete");
        let verified = w.sandkeep("snapshot verify --json");
        let damaged = verified.json()["damaged"].as_array().unwrap().clone();
        verified.exits(i32::from(!damaged.is_empty()));
        for (label, tree) in &subject.trees {
            let (version, before) =
                (&w.json(&format!("snapshot show {label}"))["version"], w.tree("."));
            let ran = w.sandkeep(&format!("snapshot restore {label}"));
            match damaged.iter().find(|damage| damage["version"] == *version) {
                // The first one, once restored, can heal the second.
                Some(damage) if ran.code != 0 => {
                    let paths = damage["paths"].as_array().unwrap();
                    let is_its = |path| text(path).is_empty() || tree.has(text(path));
                    assert!(!paths.is_empty() && paths.iter().all(is_its), "{damage}");
                    ran.refuses(1, "damaged");
                    w.assert_tree(".", &before);
                }
                _ => {
                    ran.exits(0);
                    w.assert_tree(".", tree);
                }
            }
        }
    });
}

fn what_the_workspace_still_has_is_healed(w: &mut World) {
    w.host(&noise("large", 600));
    let before = projects::plain(w);
    w.host("sandkeep snapshot create");
    let packs = "$(ls $SANDKEEP_HOME/store/*.pack | tail -1)";
    for harm in [
        "echo damage | dd of=$pack bs=1K seek=300 conv=notrunc",
        "truncate -s 9K $pack",
        "rm $pack",
    ] {
        w.host(&format!("pack={packs}; {harm}"));
        let verified = w.json("snapshot verify");
        assert!(verified["healed_objects"].as_u64() > Some(0), "{harm}: {verified}");
        w.restart_services(Signal::KILL);
        w.host("rm -r ./*; sandkeep snapshot restore v1; sandkeep snapshot verify");
        w.assert_tree(".", &before);
        // A restored file has a new time, and so its directory another listing.
        w.host("sandkeep destroy --purge project; sandkeep snapshot create");
    }
}

fn a_damaged_log_is_rebuilt(w: &mut World) {
    Subject::new(w)
        .each(w, "daemon/events.redb store/events", 160, |w, subject| subject.assert_whole(w));
}

fn an_earlier_log_gets_its_newer_events_back(w: &mut World) {
    let log = "$SANDKEEP_HOME/daemon/events.redb";
    w.host(&format!(
        "sandkeep snapshot create --label first; sandkeep daemon stop; cp {log} ../earlier"
    ));
    w.host(&format!(
        "sandkeep snapshot create --label second; sandkeep daemon stop; cp ../earlier {log}"
    ));
    w.sandkeep("snapshot list").says("lacked the newest events").says("second").exits(0);
}

fn without_its_copy_an_earlier_log_costs_no_object_and_misleads_no_index(w: &mut World) {
    let copy = |from: &str, to: &str| {
        w.host(&format!(
            "sandkeep daemon stop; log=$SANDKEEP_HOME/daemon/events.redb; cp {from} {to}; rm -rf $SANDKEEP_HOME/store/events"
        ));
    };
    let labels = || column(&w.json("snapshot list"), "label");
    w.host("sandkeep snapshot create --label first");
    copy("$log", "../earlier");
    w.host(&noise("precious", 600));
    let precious = w.tree(".");
    w.host("sandkeep snapshot create --label second; rm precious");
    copy("$log", "../later");

    copy("../earlier", "$log");
    w.host("rm -r $SANDKEEP_HOME/index; sandkeep snapshot create --label other");
    w.sandkeep("snapshot prune").refuses(1, "a later copy of this one");
    assert_eq!(labels(), json!(["first", "other"]));

    copy("../later", "$log");
    assert_eq!(labels(), json!(["first", "second"]));
    w.host("sandkeep snapshot restore second; sandkeep snapshot verify");
    w.assert_tree(".", &precious);
}

fn packs_that_are_deleted_between_runs_are_stored_again_before_the_next(w: &mut World) {
    let before = projects::plain(w);
    w.run("true");
    w.host("rm $SANDKEEP_HOME/store/*.pack");
    w.run("rm -r src");
    w.host("sandkeep undo; sandkeep snapshot verify");
    w.assert_tree(".", &before);
}

fn a_run_that_loses_its_opening_checkpoint_still_ends_and_leaves_no_hook(w: &mut World) {
    w.host("mkdir src; touch src/file; echo sentinel > .env");
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env]}");
    let run = w.start_run("", "rm src/file; touch .envrc", "");
    w.host("rm $SANDKEEP_HOME/store/*.pack");
    w.restart_services(Signal::KILL);
    run.finish().exits(0).says("cannot be undone").says("set aside .envrc,");
    assert_eq!(w.host("ls -A"), ".env\nsandkeep.yaml\nsrc");
    w.sandkeep("undo").refuses(1, "damaged");
    w.run("touch next");
    w.host("sandkeep undo; test ! -e next; sandkeep destroy --purge project");
}

fn damage_is_named_by_its_path_and_the_log_goes_on_past_it(w: &mut World) {
    w.host(&format!("mkdir dir; touch other; {}", noise("dir/large", 600)));
    w.run("rm dir/large");
    w.restart_services(Signal::TERM);
    w.run("touch later");
    let pack = "$SANDKEEP_HOME/store/00000001.pack";
    w.host(&format!("echo damage | dd of={pack} bs=1K seek=300 conv=notrunc"));
    let verified = w.sandkeep("snapshot verify --json").exits(1).json();
    assert_eq!(column(&verified["damaged"], "paths"), json!([["dir/large"], ["dir/large"]]));
    w.sandkeep("diff --step v2").refuses(1, "dir/large");

    w.host(&format!("sandkeep daemon stop; rm {pack}; sandkeep run -- touch last"));
    w.sandkeep("log").exits(1).says("cannot list what v2 changed").says("A last");
}

fn a_prune_frees_nothing_while_a_listing_is_damaged(w: &mut World) {
    w.host("mkdir dir; touch dir/file; sandkeep snapshot create; sandkeep daemon stop; rm -r dir");
    w.host("rm $SANDKEEP_HOME/store/*.pack; touch new; sandkeep snapshot create");
    w.sandkeep("snapshot prune").refuses(1, "no space was freed");
    w.host("sandkeep snapshot delete v1; sandkeep snapshot prune; sandkeep snapshot verify");
}
