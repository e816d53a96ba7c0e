//! Each gets one clear message with the cure. Nothing runs unconfined, and nothing is lost.

use sandkeep_tests::{Signal, World, cases, json};

use crate::projects::{self, noise};

cases![
    a_missing_program_exits_as_in_a_shell,
    the_root_and_the_home_are_no_workspace: AS_ROOT_TOO,
    without_landlock_nothing_runs: AS_ROOT_TOO,
    without_user_namespaces_nothing_runs,
    an_unknown_snapshot_changes_nothing,

    a_workspace_over_the_limit_is_refused,
    a_bad_config_is_named_with_its_fault,
    a_full_store_stops_the_run_before_it_starts,
    a_store_that_fills_during_a_run_loses_nothing,
    a_snapshot_that_does_not_fit_takes_no_space,
    a_full_workspace_rolls_the_restore_back,
    a_deleted_workspace_is_named_and_its_snapshots_restore,
    a_cluster_that_is_down_is_named: NATS_ONLY,
];

fn a_missing_program_exits_as_in_a_shell(w: &mut World) {
    w.sandkeep("run -- no-such-program").refuses(127, "no-such-program");
    w.host("echo 'exit 0' > script");
    w.sandkeep("run -- ./script").refuses(126, "script");
    w.host("chmod +x script; sandkeep run -- ./script");
    w.sandkeep("run").exits(2);
}

fn the_root_and_the_home_are_no_workspace(w: &mut World) {
    w.try_host("cd ~; sandkeep run -- touch ran").refuses(125, "home");
    w.host("ln -s home $TOP/link");
    for (workspace, cause) in [("/", "/"), ("~", "home"), ("$TOP/link", "home"), ("$TOP", "home")] {
        w.sandkeep(&format!("create bad --workspace {workspace}")).refuses(1, cause);
    }
    w.sandkeep("create bad --workspace $SANDKEEP_HOME").refuses(1, "state");
    assert!(!w.exists("../ran"));
    assert_eq!(w.json("list"), json!([]));
}

fn without_landlock_nothing_runs(w: &mut World) {
    w.try_host("SANDKEEP_LANDLOCK_ABI=0 sandkeep run -- touch ran").refuses(125, "Landlock");
    assert!(!w.exists("ran"));
    w.host("sandkeep run -- touch ran; test -e ran");
}

fn without_user_namespaces_nothing_runs(w: &mut World) {
    w.run("true");
    // The limit belongs to the new namespace, and ends with it.
    let limited = "unshare --user --map-current-user --keep-caps sh -ec '
        echo 0 > /proc/sys/user/max_user_namespaces; exec sandkeep run -- touch ran'";
    w.try_host(limited).refuses(125, "user namespace");
    assert!(!w.exists("ran"));
}

fn an_unknown_snapshot_changes_nothing(w: &mut World) {
    w.run("touch file");
    let commands = ["snapshot show", "snapshot restore", "snapshot delete", "diff", "diff --step"];
    for command in commands.into_iter().chain(["undo", "undo --since"]) {
        for name in ["v99", "nonsense"] {
            w.sandkeep(&format!("{command} {name}")).refuses(1, name);
        }
    }
    assert!(w.exists("file"));
}

fn a_workspace_over_the_limit_is_refused(w: &mut World) {
    w.configure("snapshot: {max_entries: 10}");
    w.host("seq 11 | xargs touch");
    w.try_run("", "touch ran").refuses(125, "10 entries").says("max_entries");
    assert!(!w.exists("ran"));
    w.configure("snapshot: {max_entries: 12}");
    w.run("touch ran");
}

fn a_bad_config_is_named_with_its_fault(w: &mut World) {
    w.configure("snapshot:\n  exlude: [a]\n");
    w.try_run("", "touch ran").exits(125).says("config.yaml").says("exlude");
    assert!(!w.exists("ran"));
    w.configure("");
    w.run("touch ran");
}

const FILL_STATE: &str = "cat /dev/zero > $SANDKEEP_HOME/filler || true";

fn a_full_store_stops_the_run_before_it_starts(w: &mut World) {
    w.small_disk("$SANDKEEP_HOME", "16M");
    let first = projects::plain(w);
    w.host(&format!("sandkeep snapshot create; {}; {FILL_STATE}", noise("large", 2000)));
    let before = w.tree(".");
    for _ in 0..2 {
        w.try_run("", "rm large").refuses(125, "No space");
        w.assert_tree(".", &before);
        w.halt_services(Signal::KILL);
        w.host("rm $SANDKEEP_HOME/filler");
        w.start_services();
        w.host(&format!("sandkeep list; {FILL_STATE}"));
    }
    w.host("rm $SANDKEEP_HOME/filler");
    w.run("rm large");
    w.host("sandkeep snapshot verify; sandkeep undo");
    w.assert_tree(".", &before);
    w.host("sandkeep snapshot restore v1");
    w.assert_tree(".", &first);
}

fn a_store_that_fills_during_a_run_loses_nothing(w: &mut World) {
    w.small_disk("$SANDKEEP_HOME", "16M");
    let before = projects::plain(w);
    let run = w.start_run("", "rm -r src", &noise("large", 2000));
    w.host(FILL_STATE);
    let ran = run.finish();
    // With the embedded log there is no room for the run's end either.
    assert!(
        ran.stderr.contains("No space") || ran.stderr.contains("no snapshot could hold large"),
        "{ran}"
    );
    w.host("test -s large; rm $SANDKEEP_HOME/filler; sandkeep undo; rm -f large");
    w.assert_tree(".", &before);
}

fn a_snapshot_that_does_not_fit_takes_no_space(w: &mut World) {
    w.small_disk("$SANDKEEP_HOME", "12M");
    let before = projects::plain(w);
    w.host(&format!("sandkeep snapshot create; {}", noise("large", 20_000)));
    w.sandkeep("snapshot create").refuses(1, "no room for large");
    w.host("rm -r large src; test $(du -sk $SANDKEEP_HOME/store | cut -f1) -lt 1000");
    w.host("sandkeep snapshot restore v1");
    w.assert_tree(".", &before);
}

fn a_full_workspace_rolls_the_restore_back(w: &mut World) {
    w.small_disk("$PWD", "2M");
    w.host(&format!("echo old | tee a z; {}", noise("large", 1500)));
    let before = w.tree(".");
    w.run("echo new | tee a z; rm large");
    w.host(&noise("mine", 1500));
    let after = w.tree(".");
    w.sandkeep("undo").refuses(1, "No space");
    w.assert_tree(".", &after);
    w.host("rm mine; sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_deleted_workspace_is_named_and_its_snapshots_restore(w: &mut World) {
    w.host("mkdir ../lost; cd ../lost; echo text > file; sandkeep snapshot create; rm -r ../lost");
    w.try_run("-n lost", "true").refuses(125, "lost");
    w.host("sandkeep -n lost snapshot restore --to found --workspace ../found");
    assert_eq!(w.read("../found/file"), "text");
}

fn a_cluster_that_is_down_is_named(w: &mut World) {
    w.halt_services(Signal::TERM);
    w.try_run("", "touch ran").refuses(125, "runtime");
    w.nats.as_mut().unwrap().kill();
    let ran = w.try_run("", "touch ran");
    assert!(!ran.refuses(125, "NATS").stderr.contains("only-for-tests"), "{ran}");
    assert!(!w.exists("ran"));
}
