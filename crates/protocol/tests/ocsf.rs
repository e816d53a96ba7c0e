//! OCSF records of every type of event, against the schema that the OCSF project publishes.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use sandkeep_protocol::event::{Data, Event, TYPES};
use sandkeep_protocol::ocsf;
use sandkeep_testkit::{installed, missing};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");

/// The events that releases have written.
fn fixtures() -> Vec<Event> {
    let mut events = Vec::new();
    for path in fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_string_lossy();
        if name.starts_with("events-") && name.ends_with(".msgpack") {
            let bytes = fs::read(&path).unwrap();
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                events.push(Event::decode(1, rest).unwrap());
                rmp_serde::from_read::<_, IgnoredAny>(&mut rest).unwrap();
            }
        }
    }
    events
}

/// The same event with each kind of value that changes the shape of its record.
fn variants(event: &Event) -> Vec<Event> {
    let mut with_caller = event.clone();
    with_caller.header.caller = Some("alice".parse().unwrap());
    with_caller.header.trace = Some("ab".repeat(16).parse().unwrap());
    let mut all = vec![event.clone(), with_caller];
    let mut add = |data| all.push(Event { data, ..event.clone() });
    match &event.data {
        Data::EgressDenied(denied) => {
            for host in ["192.0.2.1", "[0000:0000:0000:0000:0000:ffff:192.168.100.200]", ""] {
                let mut other = denied.clone();
                (other.0.host, other.0.port) = (host.into(), None);
                add(Data::EgressDenied(other));
            }
        }
        Data::RunFinished(finished) => {
            let mut other = finished.clone();
            other.exit_code = None;
            add(Data::RunFinished(other));
        }
        Data::NameClaimed(_) => {
            [json!(null), json!([1]), json!({ "a": 1 })]
                .map(Data::Unknown)
                .into_iter()
                .for_each(add);
        }
        _ => {}
    }
    all
}

/// What is wrong with each record.
fn validate(python: &Path, records: &[Value]) -> Vec<Vec<String>> {
    let mut validator = Command::new(python);
    validator.arg(Path::new(FIXTURES).join("validate_ocsf.py"));
    let validator = validator.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    for record in records {
        writeln!(validator.stdin.as_ref().unwrap(), "{record}").unwrap();
    }
    let output = validator.wait_with_output().unwrap();
    let lists = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let faults: Vec<_> = lists.map(Result::unwrap).collect();
    assert!(output.status.success() && faults.len() == records.len());
    faults
}

#[test]
fn a_record_of_every_type_of_event_passes_the_published_schema() {
    let python = installed().join("python/bin/python");
    if !python.exists() {
        return missing("the Python that .ci/install-python sets up");
    }
    let events: Vec<_> = fixtures().iter().flat_map(variants).collect();
    let mut records: Vec<_> = events.iter().map(ocsf::of).collect();
    let of_kind = |kind: &str| records.iter().find(|one| one["metadata"]["event_code"] == kind);
    for (kind, ..) in TYPES {
        assert!(of_kind(kind).is_some(), "add a fixture of {kind}");
    }
    assert!(records.iter().any(|one| one["actor"]["user"] == json!({ "name": "alice" })));

    // The validator does refuse: the schema before has no place for these fields.
    let mut older = of_kind("tool.denied").unwrap().clone();
    older["metadata"]["version"] = json!("1.3.0");
    records.push(older);
    let mut faults = validate(&python, &records);
    let refusal = faults.pop().unwrap().join("\n");
    assert!(refusal.contains("no profile host") && refusal.contains("action_id"), "{refusal}");
    for (record, faults) in records.iter().zip(faults) {
        assert!(faults.is_empty(), "{faults:#?}\nin {record}");
    }
}
