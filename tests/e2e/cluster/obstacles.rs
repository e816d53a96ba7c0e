//! What keeps a sandbox from moving, a node from being forgotten, or a name from being used.

use sandkeep_tests::{World, cases, column, json, text, wait_until};

use super::{directories, listed, start_node};
use crate::mishaps::{NEST, can_fail};

cases![
    a_sandbox_within_another_or_in_a_plan_does_not_move: NATS_ONLY,
    files_that_are_being_written_or_cannot_be_stored_hold_up_a_move: NATS_ONLY,
    at_a_terminal_a_node_is_forgotten_only_after_a_yes: NATS_ONLY,
    a_node_is_forgotten_only_by_another_and_only_with_its_clusters_backup: NATS_ONLY,
    a_lost_fork_comes_back_and_can_still_be_applied: NATS_ONLY,
    a_name_that_a_dead_node_had_claimed_is_free_once_it_is_back_or_forgotten: NATS_ONLY,
    a_restore_that_a_lost_node_left_halfway_is_given_up: NATS_ONLY,
    without_a_node_that_is_up_nothing_is_placed: NATS_ONLY,
];

fn a_sandbox_within_another_or_in_a_plan_does_not_move(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.host("mkdir part; sandkeep create whole; sandkeep create part --workspace part");
    w.sandkeep("move part --node other").refuses(1, "it lies within whole");
    w.host("sandkeep destroy part");

    w.write(
        "../plan.yaml",
        "name: tidy\nresources: {all: {type: fs-directory, path: project}}\nsteps: [{name: a, on: all, run: touch a}]",
    );
    w.host("sandkeep plan run ../plan.yaml --no-apply");
    w.sandkeep("move whole --node other").refuses(1, "the plan tidy is at work in it");
    w.host("sandkeep plan apply tidy");
    assert_eq!(w.json("move whole --node other")["node"], "other");
}

fn files_that_are_being_written_or_cannot_be_stored_hold_up_a_move(w: &mut World) {
    let _other = start_node(w, "other", "");
    let workspace = w.json("create api --from .")["workspace"].clone();
    let assert_stays = |cause: &str| {
        w.sandkeep("move api --node other").refuses(1, cause);
        assert_eq!(listed(w, "api")["node"], "test");
    };
    // An upload holds this lock.
    let mut upload = w.spawn(&format!("exec flock -s {workspace} sh -c 'echo locked; cat'"));
    upload.wait_for("locked");
    assert_stays("while files are being copied into it");
    upload.finish().exits(0);

    let count = "echo writing; n=0; while :; do n=$((n+1)); echo $n 1<> count; done";
    let mut writer = w.spawn(&format!("cd {workspace}; {count}"));
    writer.wait_for("writing");
    assert_stays("changed meanwhile");
    drop(writer);

    w.try_run("-n api", &format!("cd; {NEST}")).ok();
    assert_stays("cannot store d/d/");
    w.try_run("-n api", "rm -r ~/d").ok();
    wait_until("the other node has dropped its copy", || directories(w, "other").is_empty());
    assert_eq!(w.json("move api --node other")["node"], "other");
}

fn at_a_terminal_a_node_is_forgotten_only_after_a_yes(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    let other = start_node(w, "other", "");
    w.host("sandkeep create api --node other; sandkeep -n api run -- touch file; sandkeep -n api snapshot push");
    w.host("sandkeep -n api snapshot create --label unpushed");
    drop(other);
    terminal.enter("sandkeep nodes forget other; echo ended=$?");
    terminal.wait_for("That cannot be undone. Go on?");
    terminal.wait_for("among them unpushed");
    terminal.wait_for("`--backup DIR` brings back more");
    terminal.enter("n");
    terminal.wait_for("ended=1");
    assert_eq!(listed(w, "api")["node"], "other");

    terminal.enter("sandkeep nodes forget other; echo second=$?");
    wait_until("it asks again", || terminal.screen().matches("Go on?").count() == 2);
    terminal.enter("y");
    terminal.wait_for("second=0");
    assert_eq!(listed(w, "api")["node"], "test");
}

fn a_node_is_forgotten_only_by_another_and_only_with_its_clusters_backup(w: &mut World) {
    let alone = "env -u SANDKEEP_NATS_URL SANDKEEP_HOME=$TOP/laptop sandkeep";
    w.host(&format!(
        "trap '{alone} daemon stop' EXIT; {alone} run -- true; {alone} backup $TOP/foreign"
    ));
    w.host("sandkeep run -- touch file; sandkeep backup $TOP/backup");
    w.kill_service("runtime");
    w.sandkeep("nodes forget test").refuses(1, "no other node than test is up");
    let _other = start_node(w, "other", "");
    w.sandkeep("nodes forget test --backup $TOP/foreign")
        .refuses(1, "not a backup of this cluster");
    let forgotten = w.json("nodes forget test --backup $TOP/backup");
    assert_eq!(column(&forgotten["recovered"], "name"), json!(["project"]));
}

fn a_lost_fork_comes_back_and_can_still_be_applied(w: &mut World) {
    let other = start_node(w, "other", "");
    w.run("seq 9 > file");
    w.host("sandkeep snapshot restore --to far --node other; sed -i s/9/nine/ file");
    w.host("sandkeep -n far run -- sed -i s/1/one/ file; sandkeep -n far snapshot push");
    drop(other);
    assert_eq!(column(&w.json("nodes forget other")["recovered"], "name"), json!(["far"]));
    w.host("sandkeep snapshot prune; sandkeep apply far");
    assert_eq!(w.host("xargs < file"), "one 2 3 4 5 6 7 8 nine");
}

fn a_name_that_a_dead_node_had_claimed_is_free_once_it_is_back_or_forgotten(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    for (name, is_lost) in [("first", false), ("second", true)] {
        let other = start_node(w, "other", "");
        w.write("../../faults", "publish sandbox.created kill\n");
        w.sandkeep(&format!("create {name} --node other")).exits(1);
        w.host("rm $TOP/faults");
        drop(other);
        let create = format!("create {name} --from . --node test");
        w.sandkeep(&create).refuses(1, "there is already a sandbox");
        let _other = (!is_lost).then(|| start_node(w, "other", ""));
        if is_lost {
            w.host("sandkeep nodes forget other");
        }
        assert_eq!(w.json(&create)["node"], "test");
    }
}

fn a_restore_that_a_lost_node_left_halfway_is_given_up(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    let other = start_node(w, "other", "");
    w.host("sandkeep create api --node other; sandkeep -n api run -- touch file; sandkeep -n api snapshot push");
    w.write("../../faults", "publish snapshot.restored kill\n");
    w.sandkeep("-n api undo").exits(1);
    w.host("rm $TOP/faults");
    drop(other);
    w.host("sandkeep nodes forget other");
    let failed = w.events("-n api --type restore.failed");
    assert_eq!(text(&failed[0]["data"]["error"]["message"]), "the node other was lost");
    assert_eq!(w.try_run("-n api", "ls").ok(), "file");
}

fn without_a_node_that_is_up_nothing_is_placed(w: &mut World) {
    w.set("SANDKEEP_NODE", "laptop");
    assert_eq!(w.json("create first")["node"], "test");
    w.kill_service("runtime");
    w.sandkeep("create second").refuses(1, "no node");
}
