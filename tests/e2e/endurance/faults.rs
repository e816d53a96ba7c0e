//! A kill, a full disk, an I/O error or a power cut, at each of `sandkeep_fault`'s points.

use std::collections::BTreeSet;
use std::fs;

use sandkeep_tests::{
    Process, Ran, Setup, Signal, World, cases, effort, is_running, missing, report, seeded,
    wait_until,
};

use super::scenarios::{SCENARIOS, Start, TOOLS};

cases![
    a_kill_at_any_point_leaves_the_old_state_or_the_new,
    so_does_a_full_disk: EMBEDDED_ONLY,
    so_does_an_io_error: EMBEDDED_ONLY,
    so_does_a_power_cut_that_drops_all_that_was_not_synced: ROOT_ONLY,
    so_does_a_power_cut_that_keeps_the_names_and_drops_their_content: ROOT_ONLY,
];

const FILE: &str = "../../faults";
const DISKS: [&str; 2] = ["state", "home"];
/// Nothing reaches the disk unasked, and a rename does not bring its file's content along.
const MOUNT: &str = "-o loop,data=writeback,noauto_da_alloc,commit=600";

/// The names of the points that have been passed.
fn passed(w: &World) -> Vec<String> {
    w.read(FILE).lines().skip(1).map(str::to_owned).collect()
}

fn disarm(w: &World) {
    fs::remove_file(w.path(FILE)).unwrap();
}

/// An operation that has met the fault, or has ended without.
struct Disturbed {
    operation: Process,
    daemon: Option<u32>,
}

fn at_each_point(w: &mut World, action: &str, react: impl Fn(&mut World, Disturbed) -> Ran) {
    if !w.has(TOOLS) {
        return;
    }
    w.set("SANDKEEP_FAULTS", "$TOP/faults");
    w.restart_services(Signal::TERM);
    let (mut random, mut names, mut trials) = (seeded(w), BTreeSet::new(), 0);
    random.seed(random.get_seed() ^ u64::from(action.as_bytes()[0]));
    let only = std::env::var("SANDKEEP_TEST_SCENARIO").ok();
    for scenario in SCENARIOS.iter().filter(|one| only.as_ref().is_none_or(|name| name == one.name))
    {
        let mut points = Vec::new();
        let trial = scenario.rehearse(w, |w, start| {
            w.write(FILE, "0 nothing\n");
            let ran = start.on(w).finish();
            points = passed(w);
            disarm(w);
            ran
        });
        if points.is_empty() {
            return missing("a debug build, for its fault points");
        }
        let (all, before) = (1..=points.len(), trials);
        for number in effort(vec![random.usize(all.clone())], all.collect()) {
            let what = format!("{action} at point {number}, about `{}`", points[number - 1]);
            trial.check(w, &what, |w, start: Start| {
                let daemon = w.daemon();
                if w.setup == Setup::Root {
                    w.host("sync -f . $SANDKEEP_HOME");
                }
                w.write(FILE, format!("{number} {action}\n"));
                let mut operation = start.on(w);
                wait_until("the point is reached", || {
                    operation.has_ended() || passed(w).len() >= number
                });
                if let Some(name) = passed(w).get(number - 1) {
                    names.insert(name.clone());
                    trials += 1;
                }
                react(w, Disturbed { operation, daemon })
            });
        }
        report(format!("{:?}, {action}, {}: {} trials", w.setup, scenario.name, trials - before));
    }
    report(format!("{:?}, {action}: {trials} trials at {} named points", w.setup, names.len()));
}

fn a_kill_at_any_point_leaves_the_old_state_or_the_new(w: &mut World) {
    at_each_point(w, "kill", |w, Disturbed { operation, .. }| {
        disarm(w);
        if w.setup == Setup::Nats {
            w.restart_services(Signal::KILL);
        }
        operation.finish()
    });
}

fn endure_the_error(w: &mut World, disturbed: Disturbed) -> Ran {
    let ran = disturbed.operation.finish();
    disarm(w);
    ran
}

fn so_does_a_full_disk(w: &mut World) {
    at_each_point(w, "full", endure_the_error);
}

fn so_does_an_io_error(w: &mut World) {
    at_each_point(w, "io", endure_the_error);
}

fn so_does_a_power_cut_that_drops_all_that_was_not_synced(w: &mut World) {
    cut_the_power(w, "");
}

/// To sync any file commits the whole journal, and no other file's data.
fn so_does_a_power_cut_that_keeps_the_names_and_drops_their_content(w: &mut World) {
    cut_the_power(w, "date +%N > $disk/other; sync $disk/other");
}

/// The state and the workspace are on a disk each, whose image holds only what the kernel has
/// written out. A copy of it is what a machine would find after the cut.
fn cut_the_power(w: &mut World, first: &str) {
    w.set("PATH", "$PATH:/usr/sbin");
    if !w.has("mkfs.ext4") {
        return;
    }
    if w.try_host("test -w /dev/loop-control").code != 0 {
        return missing("loop devices");
    }
    let each =
        |script: &str| format!("cd $TOP; for disk in {}; do {script}\ndone", DISKS.join(" "));
    w.host(&each("mkfs.ext4 -q -b 4096 -I 256 -E lazy_itable_init=0 -d $disk $disk.image 48M"));
    w.mount(&format!("{MOUNT} $TOP/state.image $TOP/state"));
    w.host(&format!("mount {MOUNT} $TOP/home.image $TOP/home"));
    at_each_point(w, "stop", |w, Disturbed { mut operation, daemon }| {
        operation.signal(Signal::KILL);
        let daemon = daemon.unwrap();
        w.host(&format!("kill -STOP {daemon}"));
        w.host(&each(&format!("{first}\ncp --sparse=always $disk.image $disk.cut")));
        disarm(w);
        w.host(&format!("kill -KILL {daemon}"));
        wait_until("the daemon has gone", || !is_running(daemon));
        w.host(&each(&format!(
            "umount --lazy $disk; mv $disk.cut $disk.image; mount {MOUNT} $disk.image $disk"
        )));
        // A journal is never synced, and after a real restart none is believed.
        w.host("rm -f $SANDKEEP_HOME/sandboxes/*/writes/*/journal");
        operation.finish()
    });
}
