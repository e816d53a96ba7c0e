//! No single file is the only copy: not a pack, and not the event log.

use sandkeep_tests::{Signal, World, cases, wait_until};

use crate::projects::{self, noise};

cases![
    a_stored_copy_that_has_rotted_is_made_again_before_the_original_goes,
    with_the_services_down_the_broker_keeps_its_own_copy: EMBEDDED_ONLY,
    a_directory_that_the_user_moved_in_during_the_run_comes_back: EMBEDDED_ONLY,
    an_idle_daemon_finds_damage_and_heals_it: EMBEDDED_ONLY,
    a_deleted_log_is_noticed_and_rebuilt_with_the_daemon_up_or_down: EMBEDDED_ONLY,
    a_damaged_copy_of_the_log_is_written_again: EMBEDDED_ONLY,
    one_files_copy_does_not_stand_for_another_of_its_name_size_and_time: EMBEDDED_ONLY,
];

/// It leaves the pack's size and time as they were.
const ROT: &str = "for pack in $SANDKEEP_HOME/store/*.pack; do touch -r $pack ../time; for at in $(seq 20 100 $(($(stat -c %s $pack) / 1024 - 20))); do
    printf rot | dd of=$pack bs=1K seek=$at conv=notrunc status=none; done; touch -r ../time $pack; done";

fn a_stored_copy_that_has_rotted_is_made_again_before_the_original_goes(w: &mut World) {
    w.host(&format!(
        "mkdir dir; for n in deleted overwritten renamed $(seq -f dir/%g 40); do {}; done",
        noise("$n", 60)
    ));
    let before = w.tree(".");
    w.run("true");
    let run = w.start_run(
        "",
        "true",
        "rm deleted; echo run > overwritten; mv renamed new; mv dir moved; rm -r moved",
    );
    w.host(ROT);
    run.finish().exits(0);
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn with_the_services_down_the_broker_keeps_its_own_copy(w: &mut World) {
    let before = projects::plain(w);
    let mut run = w.start_run("", "true", "rm -r src; echo removed; read -r _ || true");
    w.halt_services(Signal::KILL);
    run.send("");
    run.wait_for("removed");
    run.finish().exits(0);
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_directory_that_the_user_moved_in_during_the_run_comes_back(w: &mut World) {
    w.host("mkdir ../photos; echo only > ../photos/one; seq 30 | xargs touch");
    let run = w.start_run("", "rm ?", "rm -r photos");
    w.host("mv ../photos .");
    run.finish().exits(0);
    assert_eq!(w.host("sandkeep undo >&2; cat photos/one"), "only");
}

fn an_idle_daemon_finds_damage_and_heals_it(w: &mut World) {
    w.host(&format!("{}; cp file ..; sandkeep snapshot create; {ROT}", noise("file", 300)));
    wait_until("the daemon has a notice", || w.exists("../../state/daemon/notice"));
    w.sandkeep("list").says("the store was damaged").exits(0);
    w.host("rm file; sandkeep snapshot restore; cmp file ../file");
}

fn a_deleted_log_is_noticed_and_rebuilt_with_the_daemon_up_or_down(w: &mut World) {
    let before = projects::plain(w);
    w.host("sandkeep policy allow a.test; sandkeep snapshot create --label first");
    w.run("rm -r src");
    let answers =
        |w: &World| ["log", "snapshot list", "policy show"].map(|command| w.json(command));
    let known = answers(w);
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        signal.inspect(|signal| w.halt_services(*signal));
        w.host("rm $SANDKEEP_HOME/daemon/events.redb");
        signal.inspect(|_| _ = w.host("rm -r $SANDKEEP_HOME/index"));
        w.sandkeep("list").says("was missing, and was rebuilt").exits(0);
        assert_eq!((answers(w), w.sandkeep("list").stderr), (known.clone(), String::new()));
    }
    w.host("sandkeep undo; sandkeep snapshot prune");
    w.assert_tree(".", &before);
}

fn a_damaged_copy_of_the_log_is_written_again(w: &mut World) {
    w.run("touch file");
    let log = w.json("log");
    for harm in [
        "rm $copy",
        "truncate -s -5 $copy",
        "printf rot | dd of=$copy bs=1 seek=700 conv=notrunc; sandkeep snapshot verify",
    ] {
        w.host(&format!("sandkeep daemon stop; copy=$(ls $SANDKEEP_HOME/store/events/*); {harm}; sandkeep list; sandkeep daemon stop"));
        w.host("rm -r $SANDKEEP_HOME/daemon/events.redb $SANDKEEP_HOME/index");
        assert_eq!(w.json("log"), log, "{harm}");
    }
}

fn one_files_copy_does_not_stand_for_another_of_its_name_size_and_time(w: &mut World) {
    w.host("mkdir one ../two; touch one/x one/y; echo one > one/same; echo two > ../two/same; touch -d 2001-01-01 one/same ../two/same");
    let run = w.start_run("", "true", "rm one/x one/y two/same");
    w.host("mv ../two .");
    run.finish().exits(0);
    assert_eq!(w.host("sandkeep undo >&2; cat two/same"), "two");
}
