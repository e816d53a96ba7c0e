//! Services that are killed, stopped or replaced in the middle of their work.

use std::fs;

use sandkeep_tests::{Process, Signal, Tree, World, cases, column, is_running, json, wait_until};

use crate::projects::{self, noise, store_kibibytes};

cases![
    a_run_outlives_killed_and_stopped_services,
    a_run_outlives_a_restart_of_nats: NATS_ONLY,
    a_newer_binary_replaces_the_daemon_under_a_run: EMBEDDED_ONLY,
    a_kill_during_a_checkpoint_leaves_no_half_snapshot,
    a_kill_during_a_restore_is_finished_before_the_next_run,
    an_edit_after_that_kill_stays_but_a_file_that_lost_its_content_does_not: EMBEDDED_ONLY,
    a_stop_during_a_restore_lets_it_finish,
    a_newer_binary_lets_a_restore_finish: EMBEDDED_ONLY,
    a_restore_does_not_depend_on_its_caller,
    a_deleted_or_garbled_index_is_rebuilt,
    what_changed_while_nothing_watched_is_seen,
];

fn a_run_outlives_killed_and_stopped_services(w: &mut World) {
    let before = projects::plain(w);
    for signal in [Signal::KILL, Signal::TERM] {
        let run = w.start_run("", "rm script", "rm -r src");
        w.restart_services(signal);
        run.finish().exits(0).says("3 files");
        w.host("sandkeep undo");
        w.assert_tree(".", &before);
    }
}

fn a_run_outlives_a_restart_of_nats(w: &mut World) {
    let run = w.start_run("", "touch a", "touch b");
    w.nats.as_mut().unwrap().restart();
    run.finish().exits(0);
    assert_eq!(w.json("undo")["files"], json!(["a", "b"]));
}

/// A copy is newer by its time.
const UPGRADE: &str = "mkdir $TOP/new; cp $(command -v sandkeep) $TOP/new";

fn a_newer_binary_replaces_the_daemon_under_a_run(w: &mut World) {
    let run = w.start_run("", "touch a", "touch b");
    let old = w.daemon().unwrap();
    w.host(&format!("{UPGRADE}; $TOP/new/sandkeep list"));
    let new = w.daemon().unwrap();
    assert!(new != old && !is_running(old));
    run.finish().exits(0);
    assert_eq!(w.json("undo")["files"], json!(["a", "b"]));
    assert_eq!(w.daemon(), Some(new));
}

fn a_kill_during_a_checkpoint_leaves_no_half_snapshot(w: &mut World) {
    w.host(&format!("sandkeep snapshot create; {}", noise("large", 100_000)));
    let before = w.tree(".");
    let mut create = w.spawn("exec sandkeep snapshot create");
    wait_until("the store grows", || store_kibibytes(w) > 2000);
    create.signal(Signal::KILL);
    w.restart_services(Signal::KILL);
    w.assert_tree(".", &before);
    w.host("sandkeep snapshot verify");
    w.run("rm large");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

/// Returns once the restore has begun to write, with the tree that it is to make.
fn start_long_restore(w: &World) -> (Process, Tree) {
    w.host("for d in a b c d; do mkdir $d; seq 500 | split -l1 -a3 - $d/; done; echo 1 > file");
    let target = w.tree(".");
    w.host(
        "sandkeep snapshot create; rm -r a b c d; test ! -e torn || echo 2 > torn; echo 2 > file",
    );
    let entries = || fs::read_dir(w.path(".")).unwrap().count();
    let before = entries();
    let restore = w.spawn("exec sandkeep snapshot restore v1");
    wait_until("the restore writes", || entries() > before);
    (restore, target)
}

fn a_kill_during_a_restore_is_finished_before_the_next_run(w: &mut World) {
    let (mut restore, target) = start_long_restore(w);
    restore.signal(Signal::KILL);
    w.halt_services(Signal::KILL);
    w.start_services();
    assert_eq!(w.run("cat file"), "1");
    w.assert_tree(".", &target);
    assert_eq!(w.host("sandkeep snapshot restore v2 >&2; ls -A; cat file"), "file\n2");
}

fn an_edit_after_that_kill_stays_but_a_file_that_lost_its_content_does_not(w: &mut World) {
    w.host("echo 1 > torn");
    let (mut restore, _) = start_long_restore(w);
    restore.signal(Signal::KILL);
    w.halt_services(Signal::KILL);
    w.host("echo mine > file; : > torn; touch -d 2001-01-01 torn");
    w.start_services();
    assert_eq!(w.run("cat file torn; ls -A"), "mine\n1\na\nb\nc\nd\nfile\ntorn");
}

fn a_stop_during_a_restore_lets_it_finish(w: &mut World) {
    let (restore, target) = start_long_restore(w);
    w.halt_services(Signal::TERM);
    w.assert_tree(".", &target);
    w.start_services();
    restore.finish().exits(0);
}

fn a_newer_binary_lets_a_restore_finish(w: &mut World) {
    w.host(UPGRADE);
    let (restore, target) = start_long_restore(w);
    w.host("$TOP/new/sandkeep list");
    w.assert_tree(".", &target);
    restore.finish().exits(0);
}

fn a_restore_does_not_depend_on_its_caller(w: &mut World) {
    let (mut restore, target) = start_long_restore(w);
    restore.signal(Signal::KILL);
    w.run("true");
    w.assert_tree(".", &target);
}

fn a_deleted_or_garbled_index_is_rebuilt(w: &mut World) {
    let before = projects::plain(w);
    w.run("rm -r src");
    w.host("sandkeep snapshot create --label gone; sandkeep snapshot delete gone");
    let answers = |w: &World| ["list", "log", "snapshot list"].map(|command| w.json(command));
    let expected = answers(w);
    for harm in ["find index scans -type f -exec shred -n1 -x {} +", "rm -r index scans"] {
        w.halt_services(Signal::TERM);
        w.host(&format!("cd $SANDKEEP_HOME; {harm}"));
        w.start_services();
        assert_eq!(answers(w), expected, "{harm}");
    }
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn what_changed_while_nothing_watched_is_seen(w: &mut World) {
    w.host("echo one > file; touch -d 2001-01-01 file");
    w.run("true");
    w.halt_services(Signal::TERM);
    w.host("echo two > file; touch -d 2001-01-01 file");
    w.start_services();
    w.run("rm file");
    assert_eq!(column(&w.json("log"), "files"), json!([[], ["file"]]));
    assert_eq!(w.host("sandkeep undo >&2; cat file"), "two");
}
