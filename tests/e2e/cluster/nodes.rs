//! Placing sandboxes, running on another node, and moving snapshots.

use sandkeep_testkit::{Engine, Image};
use sandkeep_tests::{Signal, World, cases, column, json, text, wait_until};

use super::start_node;
use crate::projects::{mark, noise, processes_with};

cases![
    nodes_are_listed_and_a_new_sandbox_goes_to_the_least_loaded: NATS_ONLY,
    a_run_on_another_node_has_its_input_output_and_status: NATS_ONLY,
    a_run_on_another_node_ends_with_its_starter_or_its_node: NATS_ONLY,
    a_plan_runs_on_another_node: NATS_ONLY,
    a_restore_to_another_node_moves_only_what_is_missing: NATS_ONLY,
    a_pushed_snapshot_outlives_its_node: NATS_ONLY,
    a_containers_snapshot_moves_with_its_image_and_volume: NATS_ONLY,
    a_node_keeps_to_its_roots: NATS_ONLY,
    without_a_cluster_there_is_one_node: EMBEDDED_ONLY,
    a_pushed_container_outlives_its_node_and_its_engine: NATS_ONLY,
    a_service_explains_itself_and_refuses_wrong_settings: NATS_ONLY,
    a_run_is_detached_on_another_node_and_attached_from_here: NATS_ONLY,
];

fn nodes_are_listed_and_a_new_sandbox_goes_to_the_least_loaded(w: &mut World) {
    let other = start_node(w, "other", "");
    w.run("true");
    w.set("SANDKEEP_NODE", "laptop");
    w.try_run("", "true").refuses(125, "(laptop) is no node").says("other, test");
    assert_eq!(w.json("create first")["node"], "other");
    assert_eq!(w.json("create second --node other")["node"], "other");
    assert_eq!(w.json("create third")["node"], "test");
    w.sandkeep("create fourth --node nowhere").refuses(1, "no node named nowhere");
    assert_eq!(column(&w.json("nodes"), "sandboxes"), json!([2, 2]));
    assert_eq!(w.json("list").as_array().unwrap().len(), 4);
    w.sandkeep("policy add npm --user").exits(0);

    drop(other);
    wait_until("it is seen to be down", || column(&w.json("nodes"), "up") == json!([false, true]));
    w.try_run("-n first", "true").refuses(125, "runtime service of the node other is not running");
}

fn a_run_on_another_node_has_its_input_output_and_status(w: &mut World) {
    let _other = start_node(w, "other", "WHERE=there");
    w.set("WHERE", "here");
    let workspace = text(&w.json("create far --node other")["workspace"]).to_owned();
    let ran = w.try_run(
        "-n far --env node:WHERE",
        "echo $WHERE > file; cat file; echo problem >&2; exit 7",
    );
    assert_eq!(ran.exits(7).says("problem\n").says("changed 1 file").stdout, "there\n");
    assert_eq!(w.read(&format!("{workspace}/file")), "there");
    w.host(&noise("../bytes", 3000));
    w.host("sandkeep -n far run -- cat < ../bytes | cmp - ../bytes");
    assert_eq!(w.host("sandkeep -n far run -- yes | head -n 1"), "y");
    wait_until("that run has ended", || w.json("-n far status")["live_runs"] == json!([]));

    assert_eq!(w.host("echo kept | { sandkeep -n far policy list >/dev/null; cat; }"), "kept");
    w.sandkeep("-n far snapshot restore --to copy --workspace .").refuses(2, "on the node other");

    w.write("../sentinel", "");
    w.try_run("-n far", "cat $HOME/sentinel").exits(1).says("No such file");
    assert_eq!(w.json("-n far undo")["files"], json!(["file"]));
    let started = w.events("-n far --type run.started").remove(0);
    let caused = w.events(&format!("--all --trace {}", text(&started["trace"])));
    assert_eq!(
        column(&json!(caused), "type"),
        json!(["snapshot.created", "run.started", "snapshot.created", "run.finished"])
    );
}

fn a_run_on_another_node_ends_with_its_starter_or_its_node(w: &mut World) {
    let [_snapshot, mut runtime] = start_node(w, "other", "");
    w.json("create far --node other");
    let mark = mark(w);
    let start = || w.start_run("-n far", &format!("trap 'exit 9' TERM; : {mark}"), "true");
    let mut run = start();
    run.signal(Signal::TERM);
    wait_until("it has ended", || run.has_ended());
    run.finish().exits(9);

    start().signal(Signal::KILL);
    wait_until("its processes are gone", || processes_with(&mark) == 0);

    let mut run = start();
    runtime.signal(Signal::KILL);
    wait_until("it has ended", || run.has_ended());
    run.finish().refuses(125, "node other");
    wait_until("its processes are gone", || processes_with(&mark) == 0);
}

fn a_plan_runs_on_another_node(w: &mut World) {
    let _other = start_node(w, "other", "");
    let plan = "name: far\nresources: {a: {type: fs-directory, path: project}}\nsteps: [{name: s, on: a, run: touch made}]";
    w.write("../plan.yaml", plan);
    assert_eq!(w.json("--node other plan run ../plan.yaml")["state"], "applied");
    assert_eq!((w.exists("made"), column(&w.json("list"), "node")), (true, json!(["other"])));
    w.host("sandkeep --node other plan rollback far");
    assert!(!w.exists("made"));
}

fn fill(w: &World) {
    w.host(&format!("mkdir -p a/b/c empty many; ln -s a link; {}", noise("a/b/c/large", 3000)));
    w.host("cd many; seq 1500 | xargs touch");
    w.host("sandkeep policy allow a.test");
}

/// Returns how much was moved.
#[track_caller]
fn assert_restores(w: &World, command: &str, name: &str) -> u64 {
    let restored = w.json(&format!("-n project snapshot restore {command} --to {name}"));
    w.assert_tree(text(&restored["workspace"]), &w.tree("."));
    assert_eq!(restored["node"], "other");
    let digest = &w.json("-n project snapshot show")["policy_digest"];
    assert_eq!(w.json(&format!("-n {name} policy show"))["digest"], *digest);
    restored["moved_bytes"].as_u64().unwrap()
}

fn a_restore_to_another_node_moves_only_what_is_missing(w: &mut World) {
    let _other = start_node(w, "other", "");
    fill(w);
    w.host("sandkeep snapshot create");
    assert!(assert_restores(w, "--node other", "first") > 3_000_000);
    w.host("echo more > a/b/small; sandkeep snapshot create");
    assert!((1..2000).contains(&assert_restores(w, "--node other", "second")));
    w.host("sandkeep --node other snapshot prune; sandkeep --node other snapshot verify");
    w.sandkeep("snapshot restore --node other").refuses(2, "stays on its node");
}

fn a_pushed_snapshot_outlives_its_node(w: &mut World) {
    let _other = start_node(w, "other", "");
    fill(w);
    w.host("sandkeep snapshot create --label old; sandkeep snapshot create --label stays-here");
    assert!(w.json("snapshot push old")["sent_bytes"].as_u64().unwrap() > 3_000_000);
    w.configure("node: {push: runs}");
    w.run("echo more > a/b/small");
    wait_until("the run is pushed", || w.events("--type snapshot.pushed").len() == 2);
    let new = &w.events("--type snapshot.pushed")[1]["data"];
    assert!(new["sent_bytes"].as_u64().unwrap() < 2000, "{new}");
    // The newer one needs most of what was pushed with this.
    w.host("sandkeep snapshot delete old");

    w.halt_services(Signal::KILL);
    w.host("rm -rf $TOP/state");
    let mut policy = w.spawn_service("policy", "");
    policy.wait_for("is ready");
    w.sandkeep("-n project snapshot restore stays-here --to lost").refuses(1, "was not pushed");
    let restore = format!("v{}", new["version"]);
    assert_restores(w, &restore, "saved");

    // The node is back, with an empty disk.
    let before = w.tree(".");
    w.host("mkdir -p $TOP/state; rm -r a");
    w.start_services();
    w.sandkeep(&format!("snapshot push {restore}")).refuses(1, "no longer has");
    w.host(&format!("sandkeep snapshot restore {restore}"));
    w.assert_tree(".", &before);
}

fn a_containers_snapshot_moves_with_its_image_and_volume(w: &mut World) {
    if !crate::containers::create_with_a_volume(w) {
        return;
    }
    if let Some(lack) = Engine::lacks().first() {
        return sandkeep_tests::missing(lack);
    }
    let engine = Engine::start(&std::env::temp_dir()).unwrap();
    let _other = start_node(w, "other", &format!("DOCKER_HOST={}", engine.docker().host()));
    w.host("sandkeep snapshot create; sandkeep snapshot restore --to far --node other");
    assert_eq!(w.try_run("-n far", "cat file /etc/file /data/file | xargs").ok(), "old old old");
    assert_eq!(engine.docker().ask(&["ps", "-q"]).unwrap().lines().count(), 1);

    let image = engine.docker().import(Image::Busybox).unwrap();
    w.json(&format!("create made-there --node other --image {image}"));
    assert_eq!(w.try_run("-n made-there", "echo $FROM_IMAGE").ok(), "yes");
}

fn a_node_keeps_to_its_roots(w: &mut World) {
    w.host("mkdir -p ../roots/app ../roots/data; ln -s ../project ../roots/link; sandkeep snapshot create");
    w.configure(&format!("node: {{roots: [{}/home/roots]}}", w.top().display()));
    for path in [".", "../roots/link", "../roots/../project"] {
        w.sandkeep(&format!("create app --workspace {path}")).refuses(1, "outside the roots");
    }
    w.sandkeep("snapshot restore --to app --workspace ../roots/link/new")
        .refuses(1, "outside the roots");
    w.try_run("", "true").refuses(125, "outside the roots");
    w.sandkeep("snapshot restore").refuses(1, "outside the roots");
    w.json("create app --workspace ../roots/app");
    w.try_run("-n app --write .", "true").refuses(125, "outside the roots");
    w.try_run("-n app --write ../roots/data --fork try", "touch ../../../home/roots/data/x")
        .exits(0);
}

fn without_a_cluster_there_is_one_node(w: &mut World) {
    assert_eq!(column(&w.json("nodes"), "name"), json!(["test"]));
    w.sandkeep("create far --node other").refuses(1, "no node named other");
    w.host("sandkeep snapshot create");
    w.sandkeep("snapshot push").refuses(1, "only a cluster");
}

fn a_pushed_container_outlives_its_node_and_its_engine(w: &mut World) {
    if !crate::containers::create_with_a_volume(w) {
        return;
    }
    if let Some(lack) = Engine::lacks().first() {
        return sandkeep_tests::missing(lack);
    }
    let engine = Engine::start(&std::env::temp_dir()).unwrap();
    let _other = start_node(w, "other", &format!("DOCKER_HOST={}", engine.docker().host()));
    w.configure("node: {push: manual}");
    w.host("sandkeep snapshot create --label safe");
    w.kill_service("runtime");
    w.kill_service("snapshot");
    w.sandkeep("nodes").exits(0).says("test   down");
    w.host("sandkeep -n box snapshot restore safe --to far --node other");
    assert_eq!(w.try_run("-n far", "cat file /etc/file /data/file | xargs").ok(), "old old old");
}

fn a_service_explains_itself_and_refuses_wrong_settings(w: &mut World) {
    w.try_host("sandkeep-policy --help").exits(0).says("It takes no arguments");
    w.try_host("sandkeep-policy start").exits(2);
    for (variables, cause) in [
        ("SANDKEEP_NATS_URL=", "SANDKEEP_NATS_URL is not set"),
        ("SANDKEEP_LOG_FORMAT=xml", "must be `text` or `json`"),
        ("SANDKEEP_METRICS=nonsense", "SANDKEEP_METRICS=nonsense"),
    ] {
        w.spawn_service("policy", variables).finish().says(cause).exits(1);
    }
}

fn a_run_is_detached_on_another_node_and_attached_from_here(w: &mut World) {
    let _far = start_node(w, "far", "");
    let Some(terminal) = w.terminal() else { return };
    w.host("sandkeep --node far create there");
    terminal.enter(
        "sandkeep -n there run --detach sh -c 'test -t 0 && echo ready-$((1+1)); read a; touch $a'",
    );
    sandkeep_tests::wait_until("it is live", || w.json("ps --all")[0]["node"] == "far");
    terminal.enter("sandkeep -n there attach; echo ended=$?");
    terminal.wait_for("ready-2");
    terminal.enter("typed");
    terminal.wait_for("ended=0");
    assert_eq!(w.json("-n there undo")["files"], json!(["typed"]));
}
