//! Following the log, and watching the services.

use sandkeep_tests::{
    Signal, Value, World, cases, column, json, missing, repository, text, wait_until,
};

use super::url;
use crate::agents::installed;

cases![
    events_are_filtered_resumed_and_put_in_ocsf,
    both_example_subscribers_hear_of_a_denial: NATS_ONLY,
    a_service_has_health_metrics_and_json_logs_with_the_trace: NATS_ONLY,
];

const DENIED: &str = "curl -s http://denied.test/ >/dev/null || true";

fn events_are_filtered_resumed_and_put_in_ocsf(w: &mut World) {
    w.run(DENIED);
    let kinds = |arguments: &str| column(&json!(w.events(arguments)), "type");
    assert_eq!(
        kinds("--all --type RUN --type egress.denied"),
        json!(["run.started", "egress.denied", "run.finished"])
    );
    assert_eq!(kinds("--all -n another"), json!([]));
    w.sandkeep("events --type ru").exits(2).says("run.started");

    let mut seen = w.events("--all --cursor mine");
    assert_eq!(w.events("--all --cursor mine"), [Value::Null; 0]);
    w.run("true");
    let mut following = w.spawn("exec sandkeep events --all --follow --cursor mine");
    following.wait_for("run.finished");
    w.sandkeep("events --all --cursor mine").exits(1).says("in use");
    let newest = w.events("--all").pop().unwrap()["seq"].clone();
    let saved = || serde_json::from_str::<Value>(&w.read("../../state/cursors/mine.json")).unwrap();
    wait_until("it has saved its place", || saved()["seq"] == newest);
    following.signal(Signal::KILL);
    seen.extend(
        following.finish().stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    w.run("true");
    seen.extend(w.events("--all --cursor mine"));
    assert_eq!(seen, w.events("--all"));

    let all = json!(w.events("--format ocsf --type run --type egress"));
    assert_eq!(column(&all, "type_uid").as_array().unwrap()[..3], [100_701, 400_105, 100_702]);
    assert_eq!(
        json!([all[1]["dst_endpoint"], all[1]["action_id"]]),
        json!([{ "hostname": "denied.test", "port": 80 }, 2])
    );
}

fn both_example_subscribers_hear_of_a_denial(w: &mut World) {
    let python = installed().join("python/bin/python");
    if !python.exists() {
        return missing("the Python that .ci/install-python sets up");
    }
    if !w.has("audit") {
        return;
    }
    w.write("../audit.py", std::fs::read(repository().join("examples/audit.py")).unwrap());
    let auditor = url(w, "auditor");
    let scripts = [
        format!("exec {} ../audit.py {auditor}", python.display()),
        format!("SANDKEEP_NATS_URL={auditor} exec audit"),
    ];
    let subscribers = scripts.map(|script| w.spawn(&script));
    w.run(DENIED);
    let seq = w.events("--type egress.denied")[0]["seq"].clone();
    for mut subscriber in subscribers {
        subscriber.wait_for("denied.test");
        assert!(subscriber.output().contains(&format!("{seq} project was denied")));
    }
}

fn a_service_has_health_metrics_and_json_logs_with_the_trace(w: &mut World) {
    w.kill_service("policy");
    let mut policy = w.spawn_service("policy", "SANDKEEP_METRICS=127.0.0.1:0 SANDKEEP_LOG_FORMAT=json SANDKEEP_LOG=info,sandkeep_service=debug");
    policy.wait_for("is ready");
    w.host("sandkeep policy allow a.test");
    let trace = text(&w.events("--type policy.changed").pop().unwrap()["trace"]).to_owned();
    let lines: Vec<Value> =
        policy.output().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(lines.iter().any(|line| line["span"]["trace"] == trace), "{lines:?}");
    let address =
        lines.iter().find_map(|line| text(&line["message"]).split(" are at ").nth(1)).unwrap();
    assert_eq!(w.host(&format!("curl -f {address}/healthz")), "ok");
    let counted =
        "sandkeep_request_duration_seconds_count{service=\"policy\",operation=\"init\"} 1";
    w.try_host(&format!("curl -f {address}/metrics")).exits(0).says(counted);
    w.nats.as_mut().unwrap().kill();
    w.try_host(&format!("curl -fsS {address}/healthz")).says("503");
}
