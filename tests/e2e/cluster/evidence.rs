//! A log that was put back from a copy, or tampered with.

use futures_util::TryStreamExt;
use sandkeep_bus::{Bus, Expect, Filter, Record, Seq};
use sandkeep_bus_nats::{Credentials, NatsBus, StreamSettings};
use sandkeep_protocol::subject;
use sandkeep_testkit::NatsServer;
use sandkeep_tests::{Signal, Value, World, cases, json, text, wait_until};

use super::url;

cases![
    a_reader_notices_a_restored_log_and_misses_nothing: NATS_ONLY,
    a_digest_tells_a_prune_from_tampering: NATS_ONLY,
    a_digest_that_was_changed_or_is_anothers_is_refused: EMBEDDED_ONLY,
];

/// Stops everything, runs `script` with the store's path in `$store`, and starts again.
fn with_store(w: &mut World, script: &str) {
    w.halt_services(Signal::TERM);
    let nats = w.nats.as_mut().unwrap();
    nats.kill();
    let mut shell = std::process::Command::new("sh");
    assert!(shell.args(["-ec", script]).env("store", nats.store()).status().unwrap().success());
    nats.restart();
    w.start_services();
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn a_reader_notices_a_restored_log_and_misses_nothing(w: &mut World) {
    w.run("true");
    with_store(w, "cp -a $store $store.copy");
    w.host("for n in 1 2 3; do sandkeep run -- touch lost$n; done");
    let before = w.events("--all --cursor early");
    let end = before.last().unwrap()["seq"].clone();
    w.events("--all --cursor late");
    let saved: Value = serde_json::from_str(&w.read("../../state/cursors/late.json")).unwrap();
    let first_format = json!({ "format": 1, "log": saved["log"], "seq": end }).to_string();
    w.write("../../state/cursors/old.json", &first_format);
    w.write("../../state/cursors/sound.json", &first_format);
    assert_eq!(w.sandkeep("events --all --cursor sound").exits(0).stdout, "");
    let mut following = w.spawn("exec sandkeep events --all --follow --json");
    following.wait_for("lost3");

    with_store(w, "rm -r $store; mv $store.copy $store");
    w.sandkeep(&format!("events --all --since {end}")).refuses(1, "put back from a copy");
    let read = |cursor: &str| {
        let ran = w.sandkeep(&format!("events --all --cursor {cursor}"));
        lines(&ran.exits(0).says("put back from a copy").stdout)
    };
    let assert_has_all = |read: &[Value]| {
        let missed =
            w.events("--all").into_iter().find(|it| !before.contains(it) && !read.contains(it));
        assert_eq!(missed, None);
    };
    w.run("echo again");
    assert_has_all(&read("early"));
    // Now the log has grown past the cursors.
    w.host("for n in 1 2 3 4; do sandkeep run -- touch new$n; done");
    assert!(w.events("--all").pop().unwrap()["seq"].as_u64() > end.as_u64());
    let late = read("late");
    assert_has_all(&late);
    assert!(late.iter().all(|event| event["type"] != "sandbox.created"), "it went back too far");
    assert_has_all(&read("old"));
    assert_eq!(w.sandkeep("events --all --cursor late").exits(0).stdout, "");

    let newest = w.events("--all").pop().unwrap();
    wait_until("it has caught up", || lines(&following.output()).contains(&newest));
    assert!(following.output().contains("put back from a copy"));
    assert_has_all(&lines(&following.output()));
}

/// Another server with this world's log, as `change` leaves it. It returns the sequences to delete.
fn copy_of_log(w: &World, change: impl FnOnce(&mut Vec<Record>) -> Vec<Seq>) -> NatsServer {
    let (server, all) = (NatsServer::start().unwrap(), Filter::new(subject::ALL_EVENTS).unwrap());
    let connect = async |url: String| {
        let stream = StreamSettings {
            name: subject::STREAM.into(),
            subjects: all.clone(),
            partition_prefix: subject::PARTITIONS.into(),
            bucket: subject::BUCKET.into(),
            replicas: Some(1),
        };
        NatsBus::connect(&url, &Credentials::default(), stream).await.unwrap()
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (from, to) = (connect(url(w, "auditor")).await, connect(server.url()).await);
        let mut records = from.replay(&all, Seq::FIRST).await.unwrap().try_collect().await.unwrap();
        let mut doomed = change(&mut records);
        for Record { seq, subject, payload } in records {
            loop {
                match to.append(&subject, payload.clone(), Expect::Any).await.unwrap() {
                    gap if gap < seq => doomed.push(gap),
                    _ => break,
                }
            }
        }
        to.delete(&doomed).await.unwrap();
    });
    server
}

fn a_digest_tells_a_prune_from_tampering(w: &mut World) {
    w.host("sandkeep snapshot create --label first; sandkeep snapshot create --label second");
    w.run("curl -s http://denied.test/ >/dev/null || true");
    w.host("sandkeep snapshot create --label early; sandkeep snapshot create; sandkeep snapshot delete early");
    let auditor = format!("SANDKEEP_NATS_URL={} sandkeep events --json", url(w, "auditor"));
    let made = w.try_host(&format!("{auditor} --digest ../digest")).json();
    w.run("touch more");
    let (more, all) =
        (w.try_host(&format!("{auditor} --digest ../digest")).json(), w.events("--all"));
    assert_eq!(
        json!([more["events"], more["added"]]),
        json!([all.len(), all.len() as u64 - made["events"].as_u64().unwrap()])
    );
    w.host("sandkeep snapshot delete first");
    let found = w.try_host(&format!("{auditor} --verify ../digest")).exits(0).json();
    assert_eq!(
        json!([found["intact"], found["pruned"], found["later"], found["tampered"]]),
        json!([all.len() - 1, 1, 1, 0])
    );

    let seq_of = |wanted: &dyn Fn(&Value) -> bool| {
        all.iter().find(|it| wanted(it)).unwrap()["seq"].as_u64().unwrap()
    };
    let [denied, started, finished] = ["egress.denied", "run.started", "run.finished"]
        .map(|kind| seq_of(&|it| it["type"] == kind));
    let manifest = seq_of(&|it| it["data"]["label"] == "second");
    let gap = all
        .windows(2)
        .map(|pair| pair[0]["seq"].as_u64().unwrap() + 1)
        .find(|seq| all.iter().all(|it| it["seq"] != *seq))
        .unwrap();
    let verify = |server: &NatsServer, flags: &str| {
        w.try_host(&format!("SANDKEEP_NATS_URL={} sandkeep events {flags} ../digest", server.url()))
    };
    verify(&copy_of_log(w, |_| Vec::new()), "--verify").exits(0).says("No tampering");

    let tampered = copy_of_log(w, |records| {
        let at = |seq: u64| records.iter().position(|it| it.seq.0 >= seq).unwrap();
        let [denied, started, finished, after_gap] = [denied, started, finished, gap].map(at);
        let mut payload = records[denied].payload.to_vec();
        let host = payload.windows(11).position(|it| it == b"denied.test").unwrap();
        payload[host] = b'D';
        let planted = Record {
            seq: Seq(gap),
            payload: [&payload[..], b" "].concat().into(),
            ..records[denied].clone()
        };
        records[denied].payload = payload.into();
        records.swap(started, finished);
        (records[started].seq, records[finished].seq) =
            (records[finished].seq, records[started].seq);
        records.insert(after_gap, planted);
        vec![Seq(manifest)]
    });
    let faults = [
        (manifest, "dropped"),
        (started, "reordered"),
        (denied, "changed"),
        (finished, "reordered"),
        (gap, "inserted"),
    ];
    let found = verify(&tampered, "--json --verify").exits(1).json();
    assert_eq!(
        found["tampering"],
        json!(faults.map(|(seq, fault)| json!({ "seq": seq, "fault": fault })))
    );
    assert_eq!(found["pruned"], 1);
    verify(&tampered, "--verify").exits(1).says(&format!("{denied} was changed"));

    let cut_short = copy_of_log(w, |records| {
        records.retain(|it| it.seq.0 <= finished);
        Vec::new()
    });
    verify(&cut_short, "--verify")
        .exits(1)
        .says(&format!("{} was dropped", all.last().unwrap()["seq"]));
    verify(&cut_short, "--digest").refuses(1, "no longer has event");

    // A retention accounts for a verdict, but not for the start of a run.
    w.configure("retention: {events: 1ms}");
    w.host("sandkeep snapshot prune");
    let found = verify(&copy_of_log(w, |_| vec![Seq(started)]), "--json --verify").exits(1).json();
    assert_eq!(
        json!([found["expired"], found["tampering"]]),
        json!([1, [{ "seq": started, "fault": "dropped" }]])
    );
}

fn a_digest_that_was_changed_or_is_anothers_is_refused(w: &mut World) {
    w.run("true");
    let key = text(&w.json("events --digest ../digest")["key"]).to_owned();
    w.sandkeep("events --verify ../digest").exits(0).says("No tampering");
    w.host("cd ..; cp digest changed; printf x | dd of=changed bs=1 seek=200 conv=notrunc; head -c -1 digest >short; echo notes >notes");
    for (file, cause) in
        [("changed", "was changed"), ("short", "cut short"), ("notes", "is not a digest")]
    {
        let before = w.host(&format!("cksum ../{file}"));
        w.sandkeep(&format!("events --verify ../{file}")).refuses(1, cause);
        w.sandkeep(&format!("events --digest ../{file}")).refuses(1, cause);
        assert_eq!(w.host(&format!("cksum ../{file}")), before);
    }
    w.host("rm $SANDKEEP_HOME/audit-key");
    w.sandkeep("events --verify ../digest").refuses(2, "--key");
    w.host("sandkeep events --digest ../forged");
    w.sandkeep(&format!("events --verify ../forged --key {key}")).refuses(1, "another key");
    w.sandkeep(&format!("events --verify ../digest --key {key}")).exits(0);
}
