//! A gateway's users: their tokens, their limits, and what is not offered to them.

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{Ran, Value, World, cases, column, json, text, wait_until};

use crate::gateway::{serve, typed_by, user};
use crate::mishaps::shared_start;

cases![
    tokens_are_listed_and_revoked_by_a_unique_start: EMBEDDED_ONLY,
    a_url_that_is_no_gateways_is_named: EMBEDDED_ONLY,
    a_user_cannot_back_up_restore_build_or_change_a_template: EMBEDDED_ONLY,
    a_user_is_held_to_the_nodes_limits_and_the_quota: EMBEDDED_ONLY,
    a_users_sandbox_has_at_most_eight_live_runs: EMBEDDED_ONLY,
    a_paused_sandbox_starts_no_run_until_it_is_resumed: EMBEDDED_ONLY,
    bad_network_rules_and_too_many_variables_make_no_sandbox: EMBEDDED_ONLY,
    a_user_follows_events_across_a_restart_of_the_gateway: EMBEDDED_ONLY,
    only_the_newest_claim_on_a_quota_outlasts_the_retention: NATS_ONLY,
    a_copy_of_a_devcontainer_template_is_not_rebuilt: EMBEDDED_ONLY,
];

fn tokens_are_listed_and_revoked_by_a_unique_start(w: &mut World) {
    w.sandkeep("token list").exits(0).says("there is no token");
    let [full, _, _] = ["ann", "bob --read-only --expires 30d", "cy --expires 1ms"]
        .map(|arguments| w.json(&format!("token create {arguments}")));
    let row = |name: &str| {
        let table = w.sandkeep("token list").ok();
        let mut rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
        rows.find(|row| row[1] == name).map(|row| row[2..].join(" "))
    };
    assert_eq!(row("USER").unwrap(), "ACCESS EXPIRES");
    assert_eq!(row("ann").unwrap(), "all never");
    assert!(row("bob").unwrap().starts_with("read-only 2"));
    assert_eq!(row("cy").unwrap(), "all expired");

    w.sandkeep("token revoke nothing").refuses(1, "there is no token nothing");
    // Of seventeen ids, two start with the same digit.
    w.host("for n in $(seq 14); do sandkeep token create ci; done");
    let shared = shared_start(&column(&w.json("token list"), "id"));
    w.sandkeep(&format!("token revoke {shared:.1}")).refuses(1, "several tokens");
    w.sandkeep(&format!("token revoke {}", full["id"])).exits(0).says("of ann");
    assert_eq!(row("ann"), None);
}

fn a_url_that_is_no_gateways_is_named(w: &mut World) {
    let _gateway = serve(w);
    let ann = user(w, "ann");
    let list_at = |url: &str| typed_by(w, &format!("{ann} SANDKEEP_URL={url}"), "list");
    for url in ["'not a url'", "ftp://${E2B_API_URL#http://}"] {
        list_at(url).refuses(2, "SANDKEEP_URL is not a URL");
    }
    list_at("$E2B_API_URL/elsewhere").refuses(1, "cannot reach");
    list_at("$E2B_API_URL").exits(0);
}

fn a_user_cannot_back_up_restore_build_or_change_a_template(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let _gateway = serve(w);
    let ann = user(w, "ann");
    w.host("touch seed; sandkeep create web --from . --label template=true; sandkeep -n web snapshot create; sandkeep backup $TOP/backup");
    w.host(r#"mkdir .devcontainer; echo '{"image": "fixture.test/any"}' > .devcontainer/devcontainer.json"#);
    w.set("E2B_API_KEY", &w.sandkeep("token create ann").ok());
    let made = post(w, "/sandboxes", &json!({ "templateID": "web" })).exits(0).json();
    let mine = text(&made["sandboxID"]);
    for (command, cause) in [
        ("backup $TOP/other", "cannot be made through a gateway"),
        ("backup --restore $TOP/backup", "cannot be restored through a gateway"),
        ("create box --from . --devcontainer", "cannot build a devcontainer"),
        (&format!("apply {mine}"), "made from a template, which is not yours to change"),
        ("create far --node nowhere", "no node named nowhere"),
    ] {
        typed_by(w, &ann, command).exits(1).says(cause);
    }
    typed_by(w, &ann, &format!("-n {mine} rebuild")).exits(0);
    assert_eq!(w.json("list").as_array().unwrap().len(), 2);
    w.sandkeep("list").exits(0).says(&format!(" (ann's; -n {mine})"));
}

fn a_user_is_held_to_the_nodes_limits_and_the_quota(w: &mut World) {
    w.configure("hosted: {cpus: 1}");
    let _gateway = serve(w);
    let ann = user(w, "ann");
    typed_by(w, &ann, "create job --cpus 2").refuses(1, "can have at most 1 cpus");
    assert_eq!(w.json("quota ann --memory 1G"), w.json("quota ann"));
    typed_by(w, &ann, "create job --cpus 1 --memory 600M").exits(0);
    typed_by(w, &ann, "create more --memory 600M").refuses(1, "quota").says("GiB");
    assert_eq!(column(&w.json("list"), "name"), json!(["job"]));
}

fn a_users_sandbox_has_at_most_eight_live_runs(w: &mut World) {
    let _gateway = serve(w);
    let ann = user(w, "ann");
    typed_by(w, &ann, "create job").exits(0);
    let runs = [(); 8].map(|()| typed_by(w, &ann, "-n job run --detach -- sleep 600").ok());
    typed_by(w, &ann, "-n job run -- true").refuses(125, "job has 8 live runs");
    typed_by(w, &ann, &format!("stop {}", runs[0])).exits(0);
    typed_by(w, &ann, "-n job run -- true").exits(0);
    typed_by(w, &ann, "destroy --force job").exits(0);
}

/// With a gateway and a token in the variables of E2B's SDKs.
fn post(w: &World, path: &str, body: &Value) -> Ran {
    w.write("../body", body.to_string());
    let key = r#"-H "X-API-KEY: $E2B_API_KEY""#;
    w.try_host(&format!(
        "curl -sS --fail-with-body --noproxy '*' {key} -d @../body $E2B_API_URL{path}"
    ))
}

fn a_paused_sandbox_starts_no_run_until_it_is_resumed(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let _gateway = serve(w);
    w.set("E2B_API_KEY", &w.sandkeep("token create ann").ok());
    let (ann, made) = (user(w, "ann"), post(w, "/sandboxes", &json!({})).exits(0).json());
    let id = text(&made["sandboxID"]);
    let run = || typed_by(w, &ann, &format!("-n {id} run -- true"));
    post(w, &format!("/sandboxes/{id}/pause"), &json!({})).exits(0);
    run().refuses(125, "is paused");
    post(w, &format!("/sandboxes/{id}/connect"), &json!({})).exits(0);
    run().exits(0);
}

fn bad_network_rules_and_too_many_variables_make_no_sandbox(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    let _gateway = serve(w);
    w.set("E2B_API_KEY", &w.sandkeep("token create ann").ok());
    w.host("sandkeep create web --from . --label template=true; sandkeep -n web policy allow b.test; sandkeep -n web snapshot create");
    let only = json!({ "allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"] });
    for (body, cause) in [
        (json!({ "network": { "allowOut": ["not a host"] } }), "allowOut has `not a host`"),
        (json!({ "envVars": { "LARGE": "x".repeat(129 << 10) } }), "may take 128 KiB together"),
        (json!({ "templateID": "web", "network": only }), "its layer allow-b.test"),
    ] {
        post(w, "/sandboxes", &body).exits(22).says(cause);
        assert_eq!(column(&w.json("list"), "name"), json!(["web"]));
    }
    post(w, "/sandboxes", &json!({ "network": only, "envVars": { "SMALL": "x" } })).exits(0);
}

fn a_user_follows_events_across_a_restart_of_the_gateway(w: &mut World) {
    // No other test listens at this address, so none is given the port between the two starts.
    let mut gateway = w.spawn("exec sandkeep serve --listen 127.0.0.77:0");
    gateway.wait_for("\n");
    w.set("E2B_API_URL", gateway.output().trim().strip_prefix("Serving at ").expect("its URL"));
    let ann = user(w, "ann");
    typed_by(w, &ann, "create job").exits(0);
    let mut following = w.spawn(&format!("exec {ann} sandkeep -n job events --follow --json"));
    following.wait_for("sandbox.created");
    drop(gateway);
    let mut gateway = w.spawn("exec sandkeep serve --listen ${E2B_API_URL#http://}");
    gateway.wait_for("Serving at");
    typed_by(w, &ann, "-n job run -- true").exits(0);
    wait_until("it has followed", || following.output().contains("run.finished"));
    assert_eq!(following.output().matches("sandbox.created").count(), 1);
}

fn only_the_newest_claim_on_a_quota_outlasts_the_retention(w: &mut World) {
    let _gateway = serve(w);
    let ann = user(w, "ann");
    w.host("sandkeep quota ann --sandboxes 3");
    for name in ["a", "b", "c"] {
        typed_by(w, &ann, &format!("create {name}")).exits(0);
    }
    let claims = w.events("--all --type quota.claimed");
    assert_eq!(claims.len(), 3);
    w.host("sandkeep events --digest ../digest");
    w.configure("retention: {events: 1ms}");
    w.host("sandkeep snapshot prune");
    assert_eq!(w.events("--all --type quota.claimed"), claims[2..]);
    assert_eq!(w.json("events --verify ../digest")["tampered"], 0);
    typed_by(w, &ann, "create d").refuses(1, "quota");
}

fn a_copy_of_a_devcontainer_template_is_not_rebuilt(w: &mut World) {
    if !w.has("curl") || Docker::with(Image::Busybox).is_none() {
        return;
    }
    let _gateway = serve(w);
    w.set("E2B_API_KEY", &w.sandkeep("token create ann").ok());
    w.write(".devcontainer.json", json!({ "image": Image::Busybox.name() }).to_string());
    w.host("sandkeep create web --devcontainer --label template=true");
    let made = post(w, "/sandboxes", &json!({ "templateID": "web" })).exits(0).json();
    let rebuild = format!("-n {} rebuild", made["sandboxID"]);
    typed_by(w, &user(w, "ann"), &rebuild).refuses(1, "cannot rebuild a devcontainer");
    w.host("sandkeep -n web rebuild");
}
