//! The sandboxes of a gateway's users, on several nodes.

use sandkeep_tests::{Ran, Value, World, cases, column, json, quote, text, wait_until};

use super::placement::{at_once, spread};
use super::{directories, listed, start_node};
use crate::gateway::{serve, typed_by, user};
use crate::projects::noise;

cases![
    twenty_copies_of_a_template_are_spread_evenly: NATS_ONLY,
    a_hosted_sandbox_is_drained_and_recovered_with_its_owner_and_settings: NATS_ONLY,
    a_request_that_comes_during_a_move_follows_the_sandbox: NATS_ONLY,
    two_nodes_do_not_give_away_the_same_part_of_a_quota: NATS_ONLY,
    a_fork_of_another_user_is_not_compared: EMBEDDED_ONLY,
    a_paused_sandbox_takes_no_processors_of_its_node: NATS_ONLY,
    a_new_gateway_with_no_node_up_does_not_call_a_sandbox_gone: NATS_ONLY,
];

const CURL: &str = "curl -sS --fail-with-body --noproxy '*'";

/// Returns the variables of the user `ci`, whose token is also in `E2B_API_KEY`.
fn log_in(w: &mut World) -> String {
    w.set("E2B_API_KEY", &w.sandkeep("token create ci").ok());
    user(w, "ci")
}

fn post(path: &str, body: &Value) -> String {
    format!(
        "{CURL} -H \"X-API-KEY: $E2B_API_KEY\" -d {} $E2B_API_URL{path}",
        quote(&body.to_string())
    )
}

/// As an SDK does, with the key that it was given.
fn read_file(w: &World, sandbox: &Value, path: &str) -> Ran {
    let (id, key) = (text(&sandbox["sandboxID"]), text(&sandbox["envdAccessToken"]));
    w.try_host(&format!(
        "{CURL} -H 'E2b-Sandbox-Id: {id}' -H 'X-Access-Token: {key}' $E2B_API_URL/files?path={path}"
    ))
}

fn twenty_copies_of_a_template_are_spread_evenly(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let (_other, _gateway) = (start_node(w, "other", ""), serve(w));
    let ci = log_in(w);
    w.write("seed", "content");
    w.host(
        "sandkeep create web --from . --label template=true; sandkeep -n web policy allow a.test",
    );
    at_once(w, 20, &post("/sandboxes", &json!({ "templateID": "web" })));
    let (difference, all) = spread(w);
    assert!(difference <= 4 && all == 21, "{difference} of {all}");
    let all = typed_by(w, &ci, "list --json").json();
    let far = &all.as_array().unwrap().iter().find(|one| one["node"] == "other").unwrap()["name"];
    assert_eq!(typed_by(w, &ci, &format!("-n {far} run -- cat seed")).ok(), "content");
    typed_by(w, &ci, &format!("-n {far} policy check a.test")).exits(0);

    w.configure("node: {capacity: {sandboxes: 1}}");
    w.write("../../other/config.yaml", "node: {capacity: {sandboxes: 1}}");
    w.try_host(&post("/sandboxes", &json!({}))).says("503").says("other is full");
}

fn a_hosted_sandbox_is_drained_and_recovered_with_its_owner_and_settings(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let (other, gateway) = (start_node(w, "other", ""), serve(w));
    let ci = log_in(w);
    w.host("sandkeep nodes drain other");
    let wanted = json!({ "timeout": 900, "envVars": { "WORD": "only-in-memory" }, "metadata": { "job": "41" }, "network": { "allowOut": ["a.test"] } });
    let made = w.try_host(&post("/sandboxes", &wanted)).exits(0).json();
    let id = text(&made["sandboxID"]);
    let run =
        |script: &str| typed_by(w, &ci, &format!("-n {id} run -- sh -ec {}", quote(script))).ok();
    run("echo one > file; echo scratch > /tmp/file");
    assert_eq!(read_file(w, &made, "file").ok(), "one");
    let before = listed(w, id);
    let assert_is_the_same = |w: &World, node: &str| {
        let now = listed(w, id);
        assert_eq!(now["node"], node);
        for field in ["name", "owner", "labels", "expires_at", "cpus", "memory", "disk", "template"]
        {
            assert_eq!(now[field], before[field], "{field}");
        }
        typed_by(w, &ci, &format!("-n {id} policy check a.test")).exits(0);
    };
    for command in [
        &format!("move {id} --node other"),
        "nodes drain test",
        "nodes resume other",
        "nodes forget other",
    ] {
        typed_by(w, &ci, command).refuses(1, "operator");
    }

    w.host("sandkeep nodes resume other; sandkeep nodes drain test --force; sandkeep nodes resume test");
    assert_is_the_same(w, "other");
    assert_eq!(
        (run("echo $WORD; cat /tmp/file"), directories(w, "state")),
        ("only-in-memory\nscratch".into(), String::new())
    );
    run("echo two > file");
    typed_by(w, &ci, &format!("-n {id} undo")).ok();
    // The SDK's key stays good, also at a gateway that has never seen it.
    drop(gateway);
    let _gateway = serve(w);
    assert_eq!(read_file(w, &made, "file").ok(), "one");

    typed_by(w, &ci, &format!("-n {id} snapshot push")).ok();
    drop(other);
    assert_eq!(column(&w.json("nodes forget other")["recovered"], "owner"), json!(["ci"]));
    assert_is_the_same(w, "test");
    let again = w.try_host(&post(&format!("/sandboxes/{id}/connect"), &json!({}))).exits(0).json();
    assert_eq!(read_file(w, &again, "file").ok(), "one");
    typed_by(w, &ci, &format!("destroy --purge --force {id}")).ok();
    assert_eq!(directories(w, "state"), "");
    // It ends the run that the lost node had.
    let _other = start_node(w, "other", "");
}

fn a_request_that_comes_during_a_move_follows_the_sandbox(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let (_other, _gateway) = (start_node(w, "other", ""), serve(w));
    log_in(w);
    let made = w.try_host(&post("/sandboxes", &json!({}))).exits(0).json();
    let id = text(&made["sandboxID"]);
    let workspace = listed(w, id)["workspace"].clone();
    w.host(&format!("cd {workspace}; echo content > file; {}", noise("large", 4000)));
    let during_a_move = |w: &World| {
        let other = if listed(w, id)["node"] == "test" { "other" } else { "state" };
        let mut moving = w.spawn(&format!("sandkeep move {id} --force"));
        wait_until("it is on its way", || {
            w.exists(&format!("../../{other}/leftovers/{id}")) || moving.has_ended()
        });
        moving
    };
    let moving = during_a_move(w);
    assert_eq!(read_file(w, &made, "file").ok(), "content");
    moving.finish().exits(0);
    let moving = during_a_move(w);
    w.host(&format!("{CURL} -X DELETE -H \"X-API-KEY: $E2B_API_KEY\" $E2B_API_URL/sandboxes/{id}"));
    moving.finish().exits(0);
    assert_eq!(w.json("list --all"), json!([]));
    wait_until("both nodes have removed it", || directories(w, "state other").is_empty());
}

fn a_fork_of_another_user_is_not_compared(w: &mut World) {
    let _gateway = serve(w);
    let [first, second] = ["first", "second"].map(|name| user(w, name));
    for user in [&first, &second] {
        typed_by(w, user, "create job").ok();
    }
    typed_by(w, &first, "-n job run --fork try -- sh -c 'echo private > file'").ok();
    typed_by(w, &first, "-n job diff try").exits(0).says("+private");
    typed_by(w, &second, "-n job diff try").refuses(1, "no snapshot has the label");
}

fn two_nodes_do_not_give_away_the_same_part_of_a_quota(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    w.spawn_service("policy", "SANDKEEP_NATS_STREAMS=3").wait_for("is ready");
    let (_other, _gateway) = (start_node(w, "other", ""), serve(w));
    log_in(w);
    for most in 1..=5 {
        w.host(&format!("sandkeep quota ci --sandboxes {most}"));
        at_once(w, 4, &format!("{} | grep -e sandboxID -e quota", post("/sandboxes", &json!({}))));
        assert_eq!(w.json("list").as_array().unwrap().len(), most);
    }
    let ids = w
        .json("list")
        .as_array()
        .unwrap()
        .iter()
        .map(|it| text(&it["id"]).to_owned())
        .collect::<Vec<_>>();
    for id in &ids {
        w.host(&post(&format!("/sandboxes/{id}/pause"), &json!({})));
    }
    w.host("sandkeep quota ci --cpus 2");
    let resume = post("/sandboxes/$1/connect", &json!({}));
    at_once(
        w,
        5,
        &format!("set - x {}; shift $n; {resume} | grep -e sandboxID -e quota", ids.join(" ")),
    );
    let paused = column(&w.json("list"), "paused");
    assert_eq!(paused.as_array().unwrap().iter().filter(|it| **it == false).count(), 1, "{paused}");
}

fn a_paused_sandbox_takes_no_processors_of_its_node(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let _gateway = serve(w);
    log_in(w);
    w.configure("node: {capacity: {cpus: 2}}");
    let ask = |path: &str| w.try_host(&post(&format!("/sandboxes{path}"), &json!({})));
    let first = text(&ask("").exits(0).json()["sandboxID"]).to_owned();
    ask("").says("503");
    ask(&format!("/{first}/pause")).exits(0);
    let second = text(&ask("").exits(0).json()["sandboxID"]).to_owned();
    ask(&format!("/{first}/connect")).says("503").says("is full");
    ask(&format!("/{second}/pause")).exits(0);
    ask(&format!("/{first}/connect")).exits(0);
}

fn a_new_gateway_with_no_node_up_does_not_call_a_sandbox_gone(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let gateway = serve(w);
    log_in(w);
    let made = w.try_host(&post("/sandboxes", &json!({}))).exits(0).json();
    drop(gateway);
    w.kill_service("runtime");
    let _gateway = serve(w);
    let path = format!("/sandboxes/{}/connect", text(&made["sandboxID"]));
    w.try_host(&post(&path, &json!({}))).says("503").says("is not running");
}
