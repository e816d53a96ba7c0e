//! The cases about a server that goes away.

use std::time::Duration;

use futures_util::StreamExt;
use sandkeep_types::ErrorKind;

use super::{EVENTS, Remote, append, ask, echo, filter, replayed, sequences, serve, subject};
use crate::{Bus, Bytes, Expect, Seq};

pub async fn the_log_outlasts_a_restart(mut fixture: impl Remote) {
    let bus = &fixture.connect().await;
    let id = bus.log_id().await.unwrap();
    append(bus, "evt.a").await;
    bus.delete(&[append(bus, "evt.a").await]).await.unwrap();
    fixture.stop().await;
    fixture.resume();
    assert_eq!(bus.log_id().await.unwrap(), id);
    assert_eq!(append(bus, "evt.a").await, Seq(3));
    assert_eq!(replayed(bus, EVENTS, 1).await, [1, 3]);
}

pub async fn a_follower_goes_on_after_a_restart(mut fixture: impl Remote) {
    let reader = fixture.connect().await;
    let mut follow = reader.follow(&filter(EVENTS), Seq::FIRST).await.unwrap();
    append(&reader, "evt.a").await;
    assert_eq!(follow.next().await.unwrap().unwrap().seq, Seq(1));
    let rest = tokio::spawn(sequences(follow.take(3).boxed()));
    append(&reader, "evt.a").await;
    fixture.stop().await;
    fixture.resume();
    let writer = fixture.connect().await;
    append(&writer, "evt.a").await;
    append(&writer, "evt.a").await;
    assert_eq!(rest.await.unwrap(), [2, 3, 4]);
}

pub async fn a_responder_serves_again_after_a_restart(mut fixture: impl Remote) {
    echo(serve(&fixture.connect().await, "rpc.a").await);
    fixture.stop().await;
    fixture.resume();
    let bus = fixture.connect().await;
    let reply = loop {
        match ask(&bus, "rpc.a", "hello").await.unwrap() {
            Ok(reply) => break reply,
            Err(error) => assert_eq!(error.kind, ErrorKind::Unavailable),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    };
    assert_eq!(reply, "hello");
}

pub async fn calls_fail_during_an_outage_and_are_not_made_later(mut fixture: impl Remote) {
    let (bus, on, all) = (&fixture.connect().await, subject("evt.a"), filter(EVENTS));
    fixture.stop().await;
    assert_eq!(bus.last(&all).await.unwrap_err().kind, ErrorKind::Unavailable);
    let (appended, replay, asked) = tokio::join!(
        bus.append(&on, Bytes::new(), Expect::Any),
        bus.replay(&all, Seq::FIRST),
        ask(bus, "rpc.a", ""),
    );
    for error in [appended.err(), replay.err(), asked.unwrap().err()] {
        assert_eq!(error.map(|error| error.kind), Some(ErrorKind::Unavailable));
    }
    fixture.resume();
    assert_eq!(append(bus, "evt.a").await, Seq::FIRST);
}

pub async fn a_request_cut_off_by_an_outage_is_unavailable(mut fixture: impl Remote) {
    let mut requests = serve(&fixture.connect().await, "rpc.a").await;
    let asked = ask(&fixture.connect().await, "rpc.a", "");
    let _unanswered = requests.next().await;
    fixture.stop().await;
    assert_eq!(asked.await.unwrap().unwrap_err().kind, ErrorKind::Unavailable);
}

pub async fn a_follower_ends_when_the_log_is_replaced(mut fixture: impl Remote) {
    let reader = fixture.connect().await;
    let id = reader.log_id().await.unwrap();
    append(&reader, "evt.a").await;
    let mut follow = reader.follow(&filter(EVENTS), Seq::FIRST).await.unwrap();
    assert_eq!(follow.next().await.unwrap().unwrap().seq, Seq(1));
    fixture.stop().await;
    fixture.resume_empty();
    let writer = fixture.connect().await;
    append(&writer, "evt.a").await;
    append(&writer, "evt.a").await;
    assert_ne!(writer.log_id().await.unwrap(), id);
    assert_eq!(follow.next().await, Some(Err(crate::log_replaced())));
    assert_eq!(follow.next().await, None);
}
