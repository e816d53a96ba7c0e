//! `move`, `nodes drain`, and `apply` across nodes.

use sandkeep_tests::{
    Process, World, cases, column, effort, json, missing, report, text, wait_until,
};

use super::{directories, listed, start_node};
use crate::containers::create_with_a_volume;
use crate::projects::noise;

cases![
    a_move_keeps_the_name_history_home_and_every_file: NATS_ONLY,
    what_is_in_use_or_tied_to_its_node_does_not_move: NATS_ONLY,
    a_container_moves_with_its_history_and_volume: NATS_ONLY,
    a_fork_is_compared_and_applied_across_nodes: NATS_ONLY,
    a_drain_empties_a_node_until_it_is_resumed: NATS_ONLY,
    a_kill_during_a_move_or_a_drain_leaves_the_sandbox_whole_on_one_node: NATS_ONLY,
    without_a_cluster_nothing_moves: EMBEDDED_ONLY,
];

const CACHE: &str =
    "mkdir target; echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG";

fn workspace(w: &World, name: &str) -> String {
    text(&listed(w, name)["workspace"]).to_owned()
}

fn a_move_keeps_the_name_history_home_and_every_file(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.configure("snapshot: {exclude: [left-out]}");
    w.host(&format!(
        "{CACHE}; touch target/built left-out; ln -s file link; {}",
        noise("large", 1000)
    ));
    w.host("sandkeep create api --from . --label team=a; sandkeep -n api policy allow a.test");
    let seen_at =
        w.try_run("-n api", "echo one > file; ln file hard; echo mine > ~/note; pwd").ok();
    w.host("sandkeep -n api snapshot create --label first");
    w.try_run("-n api", "echo two > second; echo held > .envrc").ok();
    w.host("sandkeep wait $(sandkeep -n api run --detach -- echo printed)");
    let (before, tree) = (listed(w, "api"), w.tree(&workspace(w, "api")));
    let [log, policy] = ["log", "policy show"].map(|what| w.json(&format!("-n api {what}")));

    let moved = w.json("move api --node other");
    assert_eq!(
        (&moved["from"], &moved["node"], &moved["left"]),
        (&json!("test"), &json!("other"), &json!(null))
    );
    let after = listed(w, "api");
    assert_eq!([&after["id"], &after["labels"]], [&before["id"], &before["labels"]]);
    w.assert_tree(text(&after["workspace"]), &tree);
    assert_eq!(
        (w.json("-n api log"), &w.json("-n api policy show")["digest"]),
        (log, &policy["digest"])
    );
    assert_eq!(directories(w, "state"), "");
    assert!(w.json("--node test snapshot prune")["stored_bytes"].as_u64().unwrap() < 100_000);
    w.host("sandkeep --node other snapshot prune; sandkeep -n api snapshot verify");
    assert_eq!(w.host("sandkeep -n api output"), "printed");
    assert_eq!(w.json("-n api undo")["files"], json!(["second"]));
    w.host("sandkeep -n api accept .envrc");
    assert_eq!(
        w.try_run("-n api", "cat ~/note .envrc; pwd").ok(),
        format!("mine\nheld\n{seen_at}")
    );
    w.sandkeep("create api").refuses(1, "already");

    w.sandkeep("move api --node other").exits(0).says("already");
    w.host("sandkeep move api --node test; sandkeep -n api snapshot restore first");
    assert_eq!(w.try_run("-n api", "cat ~/note file; test ! -e .envrc").ok(), "mine\none");
    assert_eq!(directories(w, "other"), "");

    // A directory of the user's is copied, and stays.
    w.run("touch by-run");
    let own = w.tree(".");
    w.sandkeep("move project --node other").exits(0).says("project stays on test");
    assert_eq!(w.json("-n project undo")["files"], json!(["by-run"]));
    w.assert_tree(".", &own);
}

fn what_is_in_use_or_tied_to_its_node_does_not_move(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("sandkeep create api --from .; mkdir ../data");
    w.sandkeep("move api --node nowhere").refuses(1, "no node named nowhere");
    w.sandkeep("move absent --node other").refuses(1, "no sandbox named absent");
    let run = w.start_run("-n api", "touch early", "");
    w.sandkeep("move api --node other").refuses(1, "runs in it").says("--force");
    w.host("sandkeep move api --node other --force");
    assert_ne!(run.finish().code, 0);
    assert_eq!(w.json("-n api undo")["files"], json!(["early"]));

    w.try_run("--write ../data", "touch ../data/file").ok();
    w.sandkeep("move project --node other").refuses(1, "data of this node");
    let drained = w.sandkeep("nodes drain test --json");
    assert_eq!(column(&drained.exits(1).json()["staying"], "name"), json!(["project"]));
    w.sandkeep("move api --node test").refuses(1, "test is drained");
    w.host("sandkeep nodes resume test; sandkeep move api --node test");
    drop(other);
    w.sandkeep("move api --node other").refuses(1, "other is not running");
    w.try_run("-n api", "true").ok();
}

fn a_container_moves_with_its_history_and_volume(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    let _other = start_node(w, "other", "");
    let all = "cat file /etc/file /data/file | xargs";
    w.run("echo new | tee file /etc/file /data/file");
    w.host("sandkeep move box --node other; sandkeep --node test snapshot prune");
    assert_eq!(w.containers().len(), 0);
    assert_eq!(w.try_run("-n box", all).ok(), "new new new");
    w.host("sandkeep -n box undo --force");
    assert_eq!(w.try_run("-n box", all).ok(), "old old old");
    w.host("rm -r .devcontainer; sandkeep -n box rebuild");
    w.sandkeep("destroy --purge box").refuses(1, "only copy");
    w.host("sandkeep destroy --purge --force box");
    assert_eq!((w.containers().len(), directories(w, "state other")), (0, String::new()));
}

fn a_fork_is_compared_and_applied_across_nodes(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.run("seq 9 > file");
    w.host("sandkeep snapshot restore --to far --node other; sed -i s/9/nine/ file");
    w.try_run("-n far", "sed -i s/1/one/ file; touch new").ok();
    w.sandkeep("diff far").exits(0).says("+one");
    w.sandkeep("destroy --purge far").refuses(1, "never applied");
    assert_eq!(w.json("apply far --dry-run")["files"], json!(["file", "new"]));
    assert_eq!(w.json("apply far")["node"], "test");
    assert_eq!(w.host("xargs < file; ls new"), "one 2 3 4 5 6 7 8 nine\nnew");

    // The next merge starts from that one, wherever the two are by then.
    w.host("rm new; sandkeep move project --node other; sandkeep move far --node test");
    w.host("sandkeep --node other snapshot prune; sandkeep --node test snapshot prune");
    w.try_run("-n far", "touch newer").ok();
    assert_eq!(w.json("apply far")["files"], json!(["newer"]));
    w.host("sandkeep destroy --purge far");
    assert_eq!(w.json("-n project undo")["files"], json!(["newer"]));
}

fn a_drain_empties_a_node_until_it_is_resumed(w: &mut World) {
    let other = start_node(w, "other", "");
    let _third = start_node(w, "third", "");
    w.set("SANDKEEP_NODE", "laptop");
    w.write("file", "content");
    w.host("for n in idle ended brief lasting; do sandkeep create $n --node other --from .; done");
    w.host("sandkeep -n ended snapshot create --label kept; sandkeep destroy ended");
    let [brief, lasting] =
        ["brief", "lasting"].map(|name| w.start_run(&format!("-n {name}"), "true", "touch last"));
    w.sandkeep("nodes drain other --wait 1ms")
        .exits(1)
        .says("lasting is still on other")
        .says("Moved idle");
    w.sandkeep("nodes").says("up, drained");
    w.sandkeep("create new --node other").refuses(1, "other is drained");

    let mut drain = w.spawn("sandkeep nodes drain other --json");
    drain.wait_for("waiting");
    brief.finish().exits(0);
    wait_until("it has moved", || listed(w, "brief")["node"] != "other");
    assert!(w.exists(&format!("{}/last", workspace(w, "brief"))));
    drop(drain);
    assert_eq!(column(&w.json("nodes drain other --force")["moved"], "name"), json!(["lasting"]));
    assert_ne!(lasting.finish().code, 0);
    assert_eq!(directories(w, "other"), "");

    drop(other);
    w.host("sandkeep -n ended snapshot restore kept --to again; sandkeep create ended");
    assert_eq!(w.try_run("-n again", "cat file").ok(), "content");
    let _other = start_node(w, "other", "");
    assert_ne!(w.json("create new")["node"], "other");
    assert_eq!(w.json("nodes resume other")["state"], "in_service");
    assert_eq!(w.json("create newer")["node"], "other");
}

/// Starts those of a node's services again that have died.
fn revive(w: &World, name: &str, services: &mut [Process; 2]) {
    for (service, process) in ["snapshot", "runtime"].into_iter().zip(services) {
        if process.has_ended() {
            *process = w.spawn_service(
                service,
                &format!("SANDKEEP_NODE={name} SANDKEEP_HOME=$TOP/{name} {FAULTS}"),
            );
            process.wait_for("is ready");
        }
    }
}

const FAULTS: &str = "SANDKEEP_FAULTS=$TOP/faults";

fn a_kill_during_a_move_or_a_drain_leaves_the_sandbox_whole_on_one_node(w: &mut World) {
    let mut nodes = ["a", "b"].map(|name| (name, start_node(w, name, FAULTS)));
    w.host("sandkeep nodes drain test; sandkeep create api --node a");
    w.try_run("-n api", "touch 0 ~/0").ok();
    w.write("../../faults", "0 nothing\n");
    w.host("sandkeep move api");
    let passed = w.read("../../faults").lines().count() - 1;
    w.host("rm $TOP/faults");
    if passed == 0 {
        return missing("a debug build, for its fault points");
    }
    let named =
        ["sync a sandbox that has come", "publish sandbox.moved", "acknowledge sandbox.moved"];
    let numbered = effort(Vec::new(), (1..=passed).map(|number| number.to_string()).collect());
    for (trial, point) in (1..).zip(named.into_iter().map(String::from).chain(numbered)) {
        w.try_run("-n api", &format!("echo {trial} | tee {trial} ~/{trial}")).ok();
        let (from, tree) = (listed(w, "api")["node"].clone(), w.tree(&workspace(w, "api")));
        w.write("../../faults", format!("{point} kill\n"));
        let ran = w.sandkeep(&if trial % 2 == 0 {
            format!("nodes drain {from}")
        } else {
            "move api".into()
        });
        w.host("rm $TOP/faults");
        assert!(ran.code == 1 || trial > named.len(), "{point} was not reached");
        wait_until("both nodes are up", || {
            nodes.iter_mut().for_each(|(name, services)| revive(w, name, services));
            column(&w.json("nodes"), "up") == json!([true, true, true])
        });

        let now = listed(w, "api");
        let (node, id) = (text(&now["node"]), text(&now["id"]));
        report(format_args!("a kill at {point}: from {from}, on {node}"));
        w.assert_tree(text(&now["workspace"]), &tree);
        wait_until("only its node has it", || {
            directories(w, "a b") == format!("{node}/forks/api\n{node}/sandboxes/{id}")
        });
        assert_eq!(w.json("-n api undo")["files"], json!([trial.to_string()]));
        assert_eq!(w.try_run("-n api", &format!("cat ~/{trial}")).ok(), trial.to_string());
        w.host(&format!("sandkeep -n api snapshot verify; sandkeep nodes resume {from}"));
    }
}

fn without_a_cluster_nothing_moves(w: &mut World) {
    w.run("true");
    for command in ["move project", "nodes drain test", "nodes resume test", "nodes forget test"] {
        w.sandkeep(command).refuses(1, "only a cluster");
    }
    assert_eq!(column(&w.json("nodes"), "state"), json!(["in_service"]));
}
