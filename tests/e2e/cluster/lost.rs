//! `nodes forget`, and a node that comes back after it.

use sandkeep_testkit::Engine;
use sandkeep_tests::{Signal, World, cases, column, effort, json, missing, text, wait_until};

use super::{directories, listed, start_node};
use crate::containers::create_with_a_volume;
use crate::projects::{mark, processes_with};

cases![
    a_lost_nodes_pushed_sandboxes_come_back_and_the_rest_are_freed: NATS_ONLY,
    a_node_that_returns_changes_nothing_and_keeps_its_files: NATS_ONLY,
    a_lost_container_comes_back: NATS_ONLY,
    snapshots_with_roots_come_back_and_write_only_the_workspace: NATS_ONLY,
    a_backup_brings_back_what_was_not_pushed: NATS_ONLY,
    a_backup_brings_back_a_container: NATS_ONLY,
];

fn a_lost_nodes_pushed_sandboxes_come_back_and_the_rest_are_freed(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("for n in saved unsaved; do sandkeep create $n --node other --label team=a; done");
    w.host("sandkeep -n unsaved run -- touch file; sandkeep -n saved run -- touch first");
    w.host("sandkeep -n saved run -- touch second; sandkeep -n saved snapshot push");
    w.host("sandkeep -n saved run -- touch third; sandkeep -n saved policy allow a.test");
    let (before, policy) = (listed(w, "saved"), w.json("-n saved policy show"));
    w.sandkeep("nodes forget other").refuses(1, "still answers");
    w.sandkeep("nodes forget nowhere").refuses(1, "no node named nowhere");

    drop(other);
    w.host("rm -rf $TOP/other");
    w.sandkeep("list").exits(0).says("other (down)");
    w.sandkeep("nodes forget other --dry-run")
        .exits(0)
        .says("Would recover saved from v4")
        .says("Would lose unsaved");
    assert_eq!(column(&w.json("list"), "node"), json!(["other", "other"]));
    let forgotten = w.json("nodes forget other");
    assert_eq!(column(&forgotten["lost"], "name"), json!(["unsaved"]));
    let recovered = &forgotten["recovered"][0];
    assert_eq!(
        [&recovered["node"], &recovered["lost_runs"], &recovered["lost_snapshots"]],
        [&json!("test"), &json!(1), &json!(5)]
    );
    assert_eq!(column(&w.json("nodes"), "name"), json!(["test"]));

    let after = listed(w, "saved");
    assert_eq!([&after["id"], &after["labels"]], [&before["id"], &before["labels"]]);
    assert_eq!(w.json("-n saved policy show")["digest"], policy["digest"]);
    assert_eq!(w.json("-n saved log").as_array().unwrap().len(), 3);
    assert_eq!(w.try_run("-n saved", "ls | xargs").ok(), "first second");
    assert_eq!(w.json("-n saved undo")["files"], json!(["second"]));
    w.host("sandkeep create unsaved; sandkeep snapshot prune; sandkeep snapshot verify");

    // A blank machine takes its name.
    let _other = start_node(w, "other", "");
    w.sandkeep("create new --node other").refuses(1, "nodes resume other");
    w.host("sandkeep nodes resume other; sandkeep move saved --node other");
    w.host("sandkeep --node other snapshot prune; sandkeep --node other snapshot verify");
    w.host("sandkeep destroy --purge saved unsaved");
    assert_eq!(directories(w, "state other"), "");
}

fn a_node_that_returns_changes_nothing_and_keeps_its_files(w: &mut World) {
    let [_snapshot, mut runtime] = start_node(w, "other", "");
    let mark = mark(w);
    w.host("sandkeep create api --node other; sandkeep -n api run -- touch pushed; sandkeep -n api snapshot push");
    let old = text(&listed(w, "api")["workspace"]).to_owned();
    w.host(&format!("sandkeep -n api run --detach -- sh -c 'touch unpushed; sleep 600; : {mark}'"));
    wait_until("it has written", || w.exists(&format!("{old}/unpushed")));
    // Each question to a node that is only suspended takes five seconds.
    runtime.signal(effort(Signal::KILL, Signal::STOP));
    wait_until("it is silent", || w.json("nodes")[0]["up"] == false);
    assert_eq!(w.json("nodes forget other")["recovered"][0]["lost_runs"], 1);
    let run = w.start_run("-n api", "touch later", "ls | xargs");
    let events = w.events("-n api");

    if runtime.has_ended() {
        runtime = w.spawn_service("runtime", "SANDKEEP_NODE=other SANDKEEP_HOME=$TOP/other");
        runtime.wait_for("is ready");
    }
    runtime.signal(Signal::CONT);
    wait_until("its run has been ended", || processes_with(&mark) == 0);
    w.sandkeep("nodes").says("up, forgotten");
    w.host("sandkeep nodes resume other; sandkeep --node other snapshot prune");
    assert_eq!(w.events("-n api"), events);
    assert_eq!(w.json("nodes")[0]["sandboxes"], 0);
    run.finish().exits(0).says("later pushed");

    w.host("sandkeep move api --node other; sandkeep destroy --purge api");
    assert!(w.exists(&format!("{old}/unpushed")));
}

fn snapshots_with_roots_come_back_and_write_only_the_workspace(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("git init -q ../main; cd ../main; git commit -qm First --allow-empty; git worktree add -q ../fix; mkdir ../notes");
    w.host("sandkeep create fix --node other --workspace $HOME/fix");
    let run = |script: &str| {
        w.try_run(
            "-n fix --write $HOME/notes",
            &script.replace("NOTES", &w.host("echo $HOME/notes")),
        )
        .ok()
    };
    run("echo one | tee file NOTES/file");
    w.host("sandkeep -n fix snapshot create --label first");
    run("echo two | tee file NOTES/file");
    w.host("sandkeep backup $TOP/backup");
    drop(other);
    let forgotten = w.json("nodes forget other --backup $TOP/backup");
    assert_eq!(forgotten["recovered"][0]["lost_snapshots"], 0);
    assert!(w.host("sandkeep -n fix diff -- $HOME/notes").contains("+two"));

    // Both nodes are on this machine, so a write to the lost one's paths would show.
    let read = || run("cat file NOTES/file | xargs; git log --format=%s");
    let live = w.start_run("-n fix --write $HOME/notes", "true", "true");
    assert_eq!(w.json("-n fix undo")["files"], json!(["file"]));
    live.finish().exits(0);
    assert_eq!(read(), "one two\nFirst");
    w.host("sandkeep -n fix run -- rm file; sandkeep -n fix snapshot restore first");
    assert_eq!(read(), "one two\nFirst");
    w.host("sandkeep -n fix snapshot restore first --to copy; sandkeep -n copy run -- git log; sandkeep snapshot verify");
}

fn a_lost_container_comes_back(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    let _other = start_node(w, "other", "DOCKER_HOST=unix://$TOP/no-engine");
    w.host("sandkeep snapshot push; sandkeep snapshot restore --to spare; sandkeep -n spare snapshot push");
    w.run("echo new | tee file /etc/file /data/file");
    w.kill_service("runtime");
    w.sandkeep("nodes forget test")
        .exits(1)
        .says("box is still on test")
        .says("no container engine");
    w.host("sandkeep destroy --purge --force spare");

    let _third = start_node(w, "third", "");
    assert_eq!(column(&w.json("nodes forget test")["recovered"], "name"), json!(["box"]));
    assert_eq!(w.try_run("-n box", "cat file /etc/file /data/file | xargs").ok(), "old old old");
}

fn a_backup_brings_back_what_was_not_pushed(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("for n in old pushed; do sandkeep create $n --node other; sandkeep -n $n run -- sh -c 'touch one ~/own'; done");
    w.host("sandkeep -n old run -- touch two; sandkeep backup $TOP/backup; sandkeep create new --node other");
    w.host("for n in old pushed new; do sandkeep -n $n run -- touch three; done; sandkeep -n pushed snapshot push");
    w.sandkeep("events --node nowhere").refuses(1, "no node named nowhere");
    drop(other);
    w.host("rm -rf $TOP/other; cp -r $TOP/backup $TOP/damaged; rm $TOP/damaged/index");
    w.sandkeep("nodes forget other --backup $TOP/damaged").refuses(1, "never finished");
    w.sandkeep("nodes forget other --dry-run").says("Would lose old");

    let forgotten = w.json("nodes forget other --backup $TOP/backup");
    assert_eq!(column(&forgotten["lost"], "name"), json!(["new"]));
    assert_eq!(column(&forgotten["recovered"], "lost_runs"), json!([1, 0]));
    assert!(forgotten["recovered"][0]["home_as_of"].is_string());
    let read = |name| w.try_run(&format!("-n {name}"), "test -e ~/own; ls | xargs").ok();
    assert_eq!([read("old"), read("pushed")], ["one two", "one three"]);
    w.host("sandkeep snapshot prune; sandkeep snapshot verify");
    for (name, file) in [("old", "two"), ("old", "one"), ("pushed", "three"), ("pushed", "one")] {
        assert_eq!(w.json(&format!("-n {name} undo"))["files"], json!([file]));
    }
}

fn a_backup_brings_back_a_container(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    if let Some(lack) = Engine::lacks().first() {
        return missing(lack);
    }
    w.run("echo new | tee file /etc/file /data/file");
    w.host("sandkeep backup $TOP/backup; sandkeep run -- rm file /etc/file /data/file");
    let engine = Engine::start(&std::env::temp_dir()).unwrap();
    let _other = start_node(w, "other", &format!("DOCKER_HOST={}", engine.docker().host()));
    w.kill_service("runtime");
    w.sandkeep("nodes forget test --backup $TOP/backup").exits(0).says("Recovered box on other");
    let read_all = || w.try_run("-n box", "cat file /etc/file /data/file | xargs").ok();
    assert_eq!(read_all(), "new new new");
    w.host("sandkeep -n box undo --force");
    assert_eq!(read_all(), "old old old");
}
