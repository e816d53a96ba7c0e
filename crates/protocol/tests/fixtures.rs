//! Events as releases have encoded them, one of each type, and the JSON that was printed for each.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use sandkeep_protocol::event::{Data, Event, TYPES};
use serde::de::IgnoredAny;
use serde_json::Value;

const RELEASES: [(&[u8], &str); 2] = [
    (
        include_bytes!("../../../tests/fixtures/events-0.1.msgpack"),
        include_str!("../../../tests/fixtures/events-0.1.jsonl"),
    ),
    (
        include_bytes!("../../../tests/fixtures/events-0.2.msgpack"),
        include_str!("../../../tests/fixtures/events-0.2.jsonl"),
    ),
];

/// Fields may have been added since.
fn holds(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(name, one)| now.get(name).is_some_and(|now| holds(now, one)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| holds(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn every_type_of_event_reads_as_it_did() {
    let mut kinds = Vec::new();
    for (mut rest, printed) in RELEASES {
        for line in printed.lines() {
            let event = Event::decode(1, rest).unwrap();
            let now = serde_json::to_value(&event).unwrap();
            assert!(holds(&now, &serde_json::from_str(line).unwrap()), "{now}\nwas {line}");
            assert!(!matches!(event.data, Data::Unknown(_)), "{line}");
            kinds.push(event.header.kind);
            rmp_serde::from_read::<_, IgnoredAny>(&mut rest).unwrap();
        }
    }
    for (kind, ..) in TYPES {
        assert!(kinds.iter().any(|one| one == kind), "add a fixture of {kind}");
    }
}

#[test]
fn an_event_of_a_newer_format_is_refused_with_the_cure() {
    let mut bytes = RELEASES[1].0.to_vec();
    let format = bytes.windows(7).position(|field| field == b"format\x01").unwrap() + 6;
    bytes[format] = 2;
    let error = Event::decode(9, &bytes).unwrap_err();
    assert_eq!(error.message, "a newer Sandkeep wrote event 9");
    assert_eq!(error.hint.unwrap(), "upgrade Sandkeep");
}
