//! The cases about events.

use futures_util::StreamExt;
use futures_util::future::join_all;
use sandkeep_types::ErrorKind;

use super::{EVENTS, Fixture, append, filter, replayed, sequences, subject};
use crate::{Bus, Bytes, Expect, MAX_PAYLOAD, Record, Seq};

async fn append_if(bus: &impl Bus, on: &str, expect: Expect) -> Result<u64, ErrorKind> {
    let outcome = bus.append(&subject(on), Bytes::new(), expect).await;
    outcome.map(|seq| seq.0).map_err(|error| error.kind)
}

async fn last(bus: &impl Bus, matching: &str) -> Option<u64> {
    bus.last(&filter(matching)).await.unwrap().map(|record| record.seq.0)
}

pub async fn sequences_start_at_one_and_span_all_subjects(fixture: impl Fixture) {
    let (one, other) = (fixture.connect().await, fixture.connect().await);
    assert_eq!(append(&one, "evt.a").await, Seq::FIRST);
    assert_eq!(append(&other, "evt.b").await, Seq(2));
    assert_eq!(append(&one, "evt.a").await, Seq(3));
}

pub async fn an_expectation_is_about_the_exact_subject(fixture: impl Fixture) {
    let bus = &fixture.connect().await;
    assert_eq!(append_if(bus, "evt.a", Expect::Last(Seq(1))).await, Err(ErrorKind::Conflict));
    assert_eq!(append_if(bus, "evt.a", Expect::Empty).await, Ok(1));
    assert_eq!(append_if(bus, "evt.a.b", Expect::Empty).await, Ok(2));
    assert_eq!(append_if(bus, "evt.a", Expect::Empty).await, Err(ErrorKind::Conflict));
    assert_eq!(append_if(bus, "evt.a", Expect::Last(Seq(2))).await, Err(ErrorKind::Conflict));
    assert_eq!(append_if(bus, "evt.a", Expect::Last(Seq(1))).await, Ok(3));
    assert_eq!(append_if(bus, "evt.a", Expect::Last(Seq(1))).await, Err(ErrorKind::Conflict));
}

pub async fn of_racing_appends_with_one_expectation_one_wins(fixture: impl Fixture) {
    let clients = join_all((0..8).map(|_| fixture.connect())).await;
    let mut expect = Expect::Empty;
    for round in 1..=5 {
        let mut outcomes =
            join_all(clients.iter().map(|bus| append_if(bus, "evt.a", expect))).await;
        outcomes.retain(|outcome| *outcome != Err(ErrorKind::Conflict));
        assert_eq!(outcomes, [Ok(round)]);
        expect = Expect::Last(Seq(round));
    }
}

pub async fn last_is_the_newest_event_that_matches(fixture: impl Fixture) {
    let (writer, reader) = (&fixture.connect().await, &fixture.connect().await);
    assert_eq!(last(reader, EVENTS).await, None);
    for on in ["evt.b.x", "evt.a.x", "evt.b.y", "evt.a.y", "evt.ab.z"] {
        let seq = append(writer, on).await;
        let record = Record { seq, subject: subject(on), payload: on.into() };
        assert_eq!(reader.last(&filter(on)).await.unwrap(), Some(record));
    }
    assert_eq!(last(reader, "evt.*.x").await, Some(2));
    assert_eq!(last(reader, "evt.a.>").await, Some(4));
    assert_eq!(last(reader, EVENTS).await, Some(5));
    assert_eq!(last(reader, "evt.a").await, None);
}

pub async fn an_event_may_be_empty_or_of_the_largest_size_but_no_larger(fixture: impl Fixture) {
    let (bus, on) = (fixture.connect().await, subject(&format!("evt.{}", "a".repeat(508))));
    let largest: Bytes = (0..MAX_PAYLOAD).map(|at| at as u8).collect();
    // Enough to overflow a batch that is limited only by its number of events.
    let payloads = [vec![Bytes::new()], vec![largest; 6]].concat();
    for (payload, seq) in payloads.iter().zip(0..) {
        let expect = if seq == 0 { Expect::Empty } else { Expect::Last(Seq(seq)) };
        bus.append(&on, payload.clone(), expect).await.unwrap();
        assert!(bus.last(&filter(EVENTS)).await.unwrap().unwrap().payload == payload);
    }
    let error = bus.append(&on, vec![0; MAX_PAYLOAD + 1].into(), Expect::Any).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused);
    let replay = bus.replay(&filter(EVENTS), Seq::FIRST).await.unwrap();
    let follow = bus.follow(&filter(EVENTS), Seq::FIRST).await.unwrap();
    for records in [replay, follow.take(payloads.len()).boxed()] {
        assert!(records.map(|it| it.unwrap().payload).collect::<Vec<_>>().await == payloads);
    }
}

pub async fn a_replay_gives_what_matches_from_its_start_on(fixture: impl Fixture) {
    let bus = &fixture.connect().await;
    assert_eq!(replayed(bus, EVENTS, 1).await, []);
    for on in ["evt.a.x", "evt.b.x", "evt.a.y", "evt.b.y"] {
        append(bus, on).await;
    }
    assert_eq!(replayed(bus, EVENTS, 0).await, [1, 2, 3, 4]);
    assert_eq!(replayed(bus, EVENTS, 3).await, [3, 4]);
    assert_eq!(replayed(bus, "evt.a.>", 1).await, [1, 3]);
    assert_eq!(replayed(bus, "evt.*.x", 2).await, [2]);
    assert_eq!(replayed(bus, "evt.c.>", 1).await, []);
    assert_eq!(replayed(bus, EVENTS, u64::MAX).await, []);
}

pub async fn a_replay_ends_where_the_log_ended_when_it_began(fixture: impl Fixture) {
    let bus = fixture.connect().await;
    append(&bus, "evt.a").await;
    append(&bus, "evt.b").await;
    let replay = bus.replay(&filter("evt.a"), Seq::FIRST).await.unwrap();
    append(&bus, "evt.a").await;
    assert_eq!(sequences(replay).await, [1]);
}

pub async fn a_long_replay_is_whole_for_a_narrow_filter_and_a_wide_one(fixture: impl Fixture) {
    let bus = &fixture.connect().await;
    for seq in 1..=1200 {
        let (group, name) = if seq % 2 == 0 { ("few", seq % 3) } else { ("many", seq) };
        append(bus, &format!("evt.{group}.{name}")).await;
    }
    assert_eq!(replayed(bus, EVENTS, 1).await, Vec::from_iter(1..=1200));
    assert_eq!(replayed(bus, "evt.few.*", 1).await, Vec::from_iter((2..=1200).step_by(2)));
    assert_eq!(replayed(bus, "evt.many.*", 1).await, Vec::from_iter((1..=1200).step_by(2)));
    assert_eq!(replayed(bus, "evt.*.1199", 1).await, [1199]);
}

pub async fn a_follower_sees_old_and_new_events_once_and_in_order(fixture: impl Fixture) {
    let (writer, reader) = (&fixture.connect().await, fixture.connect().await);
    let write = async |rounds| {
        for _ in 0..rounds {
            append(writer, "evt.wanted").await;
            append(writer, "evt.other").await;
        }
    };
    write(20).await;
    let follow =
        async || reader.follow(&filter("evt.wanted"), Seq(3)).await.unwrap().take(299).boxed();
    let (prompt, slow) = (follow().await, follow().await);
    let (seen, ()) = tokio::join!(sequences(prompt), write(280));
    assert_eq!(seen, Vec::from_iter((3..600).step_by(2)));
    assert_eq!(sequences(slow).await, seen);
}

pub async fn a_follower_may_start_beyond_the_end(fixture: impl Fixture) {
    let bus = &fixture.connect().await;
    let follow = bus.follow(&filter(EVENTS), Seq(4)).await.unwrap();
    let write = async {
        for _ in 0..5 {
            append(bus, "evt.a").await;
        }
    };
    assert_eq!(tokio::join!(sequences(follow.take(2).boxed()), write).0, [4, 5]);
}

pub async fn a_deleted_event_is_gone_and_its_sequence_is_not_reused(fixture: impl Fixture) {
    let bus = &fixture.connect().await;
    for on in ["evt.a", "evt.b", "evt.a", "evt.a"] {
        append(bus, on).await;
    }
    bus.delete(&[0, 2, 2, 4, 99].map(Seq)).await.unwrap();
    bus.delete(&[]).await.unwrap();
    assert_eq!(replayed(bus, EVENTS, 1).await, [1, 3]);
    assert_eq!((last(bus, EVENTS).await, last(bus, "evt.b").await), (Some(3), None));
    assert_eq!(append_if(bus, "evt.a", Expect::Last(Seq(4))).await, Err(ErrorKind::Conflict));
    assert_eq!(append_if(bus, "evt.a", Expect::Last(Seq(3))).await, Ok(5));
    assert_eq!(append_if(bus, "evt.b", Expect::Empty).await, Ok(6));
}

pub async fn clients_of_one_log_see_one_id(fixture: impl Fixture) {
    let (one, other) = tokio::join!(fixture.connect(), fixture.connect());
    let id = one.log_id().await.unwrap();
    append(&one, "evt.a").await;
    assert!(!id.is_empty());
    assert_eq!(other.log_id().await.unwrap(), id);
}
