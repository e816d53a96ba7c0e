//! A log in several streams, and one whose old events are deleted.

use std::collections::BTreeSet;

use sandkeep_tests::{Signal, Value, World, cases, column, json, text, wait_until};

use super::{start_node, url};
use crate::calls::{bash, prompt};

cases![
    a_split_log_keeps_each_sandboxs_order_and_every_reader_whole: NATS_ONLY,
    old_events_go_but_for_what_is_still_needed,
    the_steps_of_a_run_stay_as_long_as_its_snapshots: EMBEDDED_ONLY,
    a_node_that_was_away_for_longer_than_the_retention_lists_no_purged_sandbox: NATS_ONLY,
    approvals_that_have_run_out_go_with_the_old_events: EMBEDDED_ONLY,
];

const PER_STREAM: u64 = 10_000_000_000_000;

fn seq(event: &Value) -> u64 {
    event["seq"].as_u64().unwrap()
}

fn a_split_log_keeps_each_sandboxs_order_and_every_reader_whole(w: &mut World) {
    w.run("echo early >file");
    let auditor =
        format!("SANDKEEP_NATS_URL={} exec sandkeep events --all --json", url(w, "auditor"));
    let following = w.spawn(&format!("{auditor} --follow"));
    let mut seen = w.events("--all --cursor siem");
    w.spawn_service("policy", "SANDKEEP_NATS_STREAMS=33").finish().exits(1).says("1 to 32");
    w.spawn_service("policy", "SANDKEEP_NATS_STREAMS=3").wait_for("is ready");
    let (mut streams, mut names) = (BTreeSet::new(), vec![json!("project")]);
    while !(streams.contains(&1) && streams.contains(&2)) {
        let name = format!("box{}", names.len());
        w.host(&format!(
            "sandkeep create {name} --from .; sandkeep -n {name} run -- sh -c 'echo late >file'"
        ));
        let own = w.events(&format!("-n {name}"));
        assert!(
            own.is_sorted_by_key(seq)
                && seq(&own[0]) / PER_STREAM == seq(own.last().unwrap()) / PER_STREAM
        );
        assert_eq!(w.events(&format!("-n {name} --since {}", own[1]["seq"])), own[2..]);
        streams.insert(seq(&own[0]) / PER_STREAM);
        names.push(name.into());
    }
    let last = text(names.last().unwrap()).to_owned();

    // With no index, every service finds its sandboxes in all streams.
    w.halt_services(Signal::TERM);
    w.host("rm -r $SANDKEEP_HOME/index");
    w.start_services();
    names.sort_by_key(Value::to_string);
    assert_eq!(column(&w.json("list"), "name"), json!(names));
    w.host(&format!(
        "sandkeep -n {last} undo; sandkeep -n {last} run -- grep early file; sandkeep undo"
    ));
    w.host("sandkeep events --digest ../digest; sandkeep destroy --purge box1; sandkeep snapshot prune; sandkeep snapshot verify");
    assert!(w.json("events --verify ../digest")["pruned"].as_u64() > Some(0));

    let all = w.events("--all");
    seen.extend(w.events("--all --cursor siem"));
    assert_eq!(BTreeSet::from_iter(seen.iter().map(seq)), BTreeSet::from_iter(all.iter().map(seq)));
    assert_eq!(seen.len(), all.len());
    let heard = || {
        Vec::from_iter(
            following.output().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()),
        )
    };
    wait_until("the follower has every event", || all.iter().all(|event| heard().contains(event)));
    let ends = (0..3)
        .filter_map(|stream| all.iter().map(seq).filter(|seq| seq / PER_STREAM == stream).max());
    let since = ends.map(|seq| seq.to_string()).collect::<Vec<_>>().join(",");
    w.host(&format!("sandkeep -n {last} policy allow a.test"));
    assert_eq!(
        column(&json!(w.events(&format!("--all --since {since}"))), "type"),
        json!(["policy.changed"])
    );
}

fn old_events_go_but_for_what_is_still_needed(w: &mut World) {
    w.host("sandkeep policy allow a.test; sandkeep policy allow b.test; sandkeep snapshot create --label kept");
    w.run("echo one >file; curl -s http://denied.test/ >/dev/null || true");
    w.host("sandkeep create job --from .; sandkeep -n job run -- touch x; sandkeep destroy --purge job");
    let (policy, log) = (w.json("policy show"), column(&w.json("log"), "run"));
    let count = |w: &World, arguments: &str| w.events(arguments).len();
    w.host("sandkeep events --digest ../digest; sandkeep snapshot prune; sandkeep events --cursor slow");
    w.run("curl -s http://unread.test/ >/dev/null || true");
    w.configure("retention: {events: 1h}");
    w.host("sandkeep snapshot prune");
    assert_eq!(w.json("events --verify ../digest")["expired"], 0);

    w.configure("retention: {events: 1ms}");
    w.host("sandkeep snapshot prune");
    assert_eq!(
        [count(w, "--all -n job"), count(w, "--type egress"), count(w, "--type policy.changed")],
        [0, 0, 1]
    );
    w.sandkeep("events --cursor slow").exits(0).says("deleted by their retention");
    assert_eq!(w.sandkeep("events --cursor slow").exits(0).stderr, "");
    let found = w.json("events --verify ../digest");
    assert!(found["expired"].as_u64() > Some(5) && found["tampered"] == 0, "{found}");
    w.configure("");
    w.halt_services(Signal::TERM);
    w.host("rm -r $SANDKEEP_HOME/index");
    w.start_services();
    assert_eq!(
        (w.json("policy show"), column(&w.json("log"), "run")[0].clone()),
        (policy, log[0].clone())
    );
    w.host("sandkeep undo; test ! -e file; sandkeep snapshot restore kept; sandkeep snapshot verify; sandkeep create job --from .");
}

fn the_steps_of_a_run_stay_as_long_as_its_snapshots(w: &mut World) {
    for name in ["old", "new"] {
        w.run(
            &[prompt(name), bash(1, &format!("touch {name}1")), bash(2, &format!("touch {name}2"))]
                .concat(),
        );
    }
    w.configure("retention: {events: 1ms, checkpoints: 1ms, runs: 1}");
    w.host("sandkeep snapshot prune");
    w.configure("");
    w.halt_services(Signal::TERM);
    w.host("rm -r $SANDKEEP_HOME/index");
    let steps = json!(w.events("--type step.started --type tool"));
    assert_eq!(column(&column(&steps, "data"), "argument"), json!(["touch new1", "touch new2"]));
    assert_eq!(w.json("log").as_array().unwrap().last().unwrap()["turn"], 2);
    assert_eq!(w.host("sandkeep undo --turn >&2; ls | xargs"), "old1 old2");
}

fn a_node_that_was_away_for_longer_than_the_retention_lists_no_purged_sandbox(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("sandkeep create job --from . --node test; sandkeep create stays --from . --node test");
    let listed =
        |w: &World| column(&w.try_host("SANDKEEP_NODE=other sandkeep list --json").json(), "name");
    assert_eq!(listed(w), json!(["job", "stays"]));
    for mut service in other.into_iter().rev() {
        service.signal(Signal::TERM);
        service.finish().exits(0);
    }
    w.configure("retention: {events: 1ms}");
    w.host("sandkeep destroy --purge job; sandkeep --node test snapshot prune");
    assert_eq!(w.events("--all -n job").len(), 0);
    let _other = start_node(w, "other", "");
    assert_eq!(listed(w), json!(["stays"]));
}

fn approvals_that_have_run_out_go_with_the_old_events(w: &mut World) {
    w.write("sandkeep.yaml", "tools: {ask: [{command: git push}]}");
    let ask = sandkeep_tests::quote(&crate::calls::before(1, "Bash", "command", "git push"));
    let ask = format!("exec sandkeep run -- sh -ec {ask}");
    w.configure("guard: {approval: 100ms}");
    w.host(&ask);
    w.configure("");
    let waiting = w.spawn(&ask);
    sandkeep_tests::wait_until("a call waits", || w.json("approvals list")[0].is_object());
    let id = w.json("approvals list")[0]["id"].clone();
    assert_eq!(w.events("--type approval").len(), 3);

    w.configure("retention: {events: 1ms}");
    w.host("sandkeep snapshot prune");
    assert_eq!(column(&column(&json!(w.events("--type approval")), "data"), "id"), json!([id]));
    w.host(&format!("sandkeep approvals allow {id}"));
    assert_eq!(waiting.finish().ok(), "");
}
