//! The cases about requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::StreamExt;
use sandkeep_types::ErrorKind;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use super::{Fixture, ask, echo, filter, runtime, serve, subject};
use crate::{BoxStream, Bus, Bytes, MAX_PAYLOAD, ProgressSink, Request, no_responder};

/// A responder on a runtime of its own. Dropping it is like the end of its process.
struct Mortal(Option<Runtime>);

impl Mortal {
    async fn serve(
        fixture: &impl Fixture,
        on: &'static str,
    ) -> (Self, BoxStream<'static, Request>) {
        let (runtime, connect) = (runtime(), fixture.connect());
        let requests = runtime.spawn(async move { serve(&connect.await, on).await });
        (Self(Some(runtime)), requests.await.unwrap())
    }

    /// Takes a request and dies while working on it. Tells how that request failed.
    async fn die_at_work(fixture: &impl Fixture) -> ErrorKind {
        let (mortal, mut requests) = Self::serve(fixture, "rpc.doomed").await;
        let asked = ask(&fixture.connect().await, "rpc.doomed", "");
        let request = requests.next().await.unwrap();
        mortal.0.as_ref().unwrap().spawn(async move {
            let _held = (request, requests);
            std::future::pending::<()>().await;
        });
        drop(mortal);
        asked.await.unwrap().unwrap_err().kind
    }
}

impl Drop for Mortal {
    fn drop(&mut self) {
        tokio::task::block_in_place(|| drop(self.0.take()));
    }
}

pub async fn concurrent_requests_each_get_their_own_reply(fixture: impl Fixture) {
    let (responder, requester) = (fixture.connect().await, fixture.connect().await);
    let requests = serve(&responder, "rpc.*").await;
    let asked: Vec<_> =
        (0..50).map(|n| ask(&requester, &format!("rpc.{n}"), format!("body {n}"))).collect();
    for request in requests.take(50).collect::<Vec<_>>().await.into_iter().rev() {
        let reply = [request.subject.as_str().as_bytes(), b" ", &request.payload].concat();
        request.reply(reply.into()).await.unwrap();
    }
    for (n, asked) in asked.into_iter().enumerate() {
        assert_eq!(asked.await.unwrap().unwrap(), format!("rpc.{n} body {n}"));
    }
}

pub async fn a_request_that_nobody_serves_is_unavailable(fixture: impl Fixture) {
    let bus = fixture.connect().await;
    echo(serve(&bus, "rpc.a").await);
    assert_eq!(ask(&bus, "rpc.a", "").await.unwrap(), Ok(Bytes::new()));
    assert_eq!(ask(&bus, "rpc.b", "").await.unwrap(), Err(no_responder(&subject("rpc.b"))));
    drop(serve(&bus, "rpc.b").await);
    assert_eq!(ask(&bus, "rpc.b", "").await.unwrap().unwrap_err().kind, ErrorKind::Unavailable);
}

pub async fn a_request_that_is_dropped_is_unavailable(fixture: impl Fixture) {
    let mut requests = serve(&fixture.connect().await, "rpc.a").await;
    let asked = ask(&fixture.connect().await, "rpc.a", "");
    drop(requests.next().await);
    let error = asked.await.unwrap().unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    assert!(error.message.contains("gave no reply"), "{error}");
}

pub async fn a_request_whose_responder_dies_is_unavailable(fixture: impl Fixture) {
    assert_eq!(Mortal::die_at_work(&fixture).await, ErrorKind::Unavailable);
}

pub async fn a_responder_may_exit_as_soon_as_it_has_replied(fixture: impl Fixture) {
    let (mortal, mut requests) = Mortal::serve(&fixture, "rpc.a").await;
    let asked = ask(&fixture.connect().await, "rpc.a", "");
    requests.next().await.unwrap().reply(vec![7; MAX_PAYLOAD].into()).await.unwrap();
    drop(mortal);
    assert_eq!(asked.await.unwrap().unwrap().len(), MAX_PAYLOAD);
}

/// The dead one is the clock: by its end, whatever deadline the transport has for silence has passed.
pub async fn a_slow_request_outlasts_a_dead_one(fixture: impl Fixture) {
    let mut requests = serve(&fixture.connect().await, "rpc.slow").await;
    let bus = fixture.connect().await;
    let taken = (ask(&bus, "rpc.slow", "taken"), requests.next().await.unwrap());
    let queued = ask(&bus, "rpc.slow", "queued");
    Mortal::die_at_work(&fixture).await;
    for (asked, request) in [taken, (queued, requests.next().await.unwrap())] {
        request.reply("at last".into()).await.unwrap();
        assert_eq!(asked.await.unwrap().unwrap(), "at last");
    }
}

pub async fn progress_arrives_in_order_before_the_reply(fixture: impl Fixture) {
    let mut requests = serve(&fixture.connect().await, "rpc.a").await;
    let (bus, on) = (fixture.connect().await, subject("rpc.a"));
    let (reports, mut received) = mpsc::unbounded_channel();
    let progress: ProgressSink = Arc::new(move |report| reports.send(report).unwrap());
    let respond = async {
        let request = requests.next().await.unwrap();
        request.progress()("early".into());
        assert_eq!(received.recv().await.unwrap(), "early");
        (0..100).for_each(|n| request.progress()(vec![n].into()));
        request.reply("done".into()).await.unwrap();
    };
    let (reply, ()) = tokio::join!(bus.request(&on, Bytes::new(), Some(progress)), respond);
    assert_eq!(reply.unwrap(), "done");
    let rest: Vec<_> = std::iter::from_fn(|| received.try_recv().ok()).flatten().collect();
    assert_eq!(rest, Vec::from_iter(0..100));
}

pub async fn a_request_goes_to_one_member_of_each_group(fixture: impl Fixture) {
    let counts = Arc::new([const { AtomicUsize::new(0) }; 2]);
    for member in 0..2 {
        let (requests, counts) = (serve(&fixture.connect().await, "rpc.a").await, counts.clone());
        let count = move |_: &Request| _ = counts[member].fetch_add(1, Ordering::SeqCst);
        echo(requests.inspect(count).boxed());
    }
    let bus = fixture.connect().await;
    let silent_group = bus.serve(&filter("rpc.>"), "silent").await.unwrap();
    for _ in 0..64 {
        assert_eq!(ask(&bus, "rpc.a", "hello").await.unwrap().unwrap(), "hello");
    }
    assert_eq!(silent_group.take(64).count().await, 64);
    let [one, other] = counts.each_ref().map(|count| count.load(Ordering::SeqCst));
    assert!(one + other == 64 && one > 0 && other > 0, "{one} and {other}");
}

pub async fn a_requester_that_gives_up_does_not_disturb_the_responder(fixture: impl Fixture) {
    let mut requests = serve(&fixture.connect().await, "rpc.a").await;
    let bus = fixture.connect().await;
    let asked = ask(&bus, "rpc.a", "first");
    let request = requests.next().await.unwrap();
    asked.abort();
    assert!(asked.await.unwrap_err().is_cancelled());
    assert_eq!(request.reply("too late".into()).await, Ok(()));
    echo(requests);
    assert_eq!(ask(&bus, "rpc.a", "second").await.unwrap().unwrap(), "second");
}

pub async fn a_request_or_reply_may_be_of_the_largest_size_but_no_larger(fixture: impl Fixture) {
    let mut requests = serve(&fixture.connect().await, "rpc.a").await;
    let bus = fixture.connect().await;
    let too_large = Bytes::from(vec![7; MAX_PAYLOAD + 1]);
    let error = ask(&bus, "rpc.a", too_large.clone()).await.unwrap().unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused);

    let asked = ask(&bus, "rpc.a", "");
    let error = requests.next().await.unwrap().reply(too_large.clone()).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused);
    assert_eq!(asked.await.unwrap(), Err(error));

    echo(requests);
    let largest = too_large.slice(1..);
    assert!(ask(&bus, "rpc.a", largest.clone()).await.unwrap().unwrap() == largest);
}

pub async fn a_group_name_is_checked(fixture: impl Fixture) {
    let bus = fixture.connect().await;
    let error = bus.serve(&filter("rpc.a"), "two words").await.err();
    assert_eq!(error.map(|error| error.kind), Some(ErrorKind::Usage));
    assert!(bus.serve(&filter("rpc.a"), "one-word").await.is_ok());
}
