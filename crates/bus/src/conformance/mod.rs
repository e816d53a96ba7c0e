//! One suite for every transport.
//!
//! A transport implements [`Fixture`] and calls [`conformance_tests!`](crate::conformance_tests).
//! One with a server of its own adds [`Remote`] and [`outage_tests!`](crate::outage_tests).

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a case fails by panicking")]

pub mod log;
pub mod outage;
pub mod requests;

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use sandkeep_types::Result;
use tokio::task::JoinHandle;

use crate::{BoxStream, Bus, Bytes, Expect, Filter, Record, Request, Seq, Subject};

/// Every event of the suite matches this, and no request does.
pub const EVENTS: &str = "evt.>";
/// Long enough that only a hang reaches it, even on a loaded machine.
const DEADLINE: Duration = Duration::from_secs(120);

pub trait Fixture: Sized {
    type Bus: Bus + Clone;

    /// A bus with an empty log, or `None` if the test must be skipped.
    fn start() -> Option<Self>;

    /// Another client, whose tasks run on the runtime that polls the future.
    fn connect(&self) -> impl Future<Output = Self::Bus> + Send + 'static;
}

pub trait Remote: Fixture {
    fn stop(&mut self) -> impl Future<Output = ()>;

    /// Starts the stopped server at the same address, with the same log.
    fn resume(&mut self);

    /// Starts the stopped server at the same address, without its log.
    fn resume_empty(&mut self);
}

/// Runs one case with a fixture and a runtime of its own.
pub fn run<F: Fixture>(case: impl AsyncFnOnce(F)) {
    runtime().block_on(async {
        if let Some(fixture) = F::start() {
            tokio::time::timeout(DEADLINE, case(fixture)).await.expect("the case hangs");
        }
    });
}

/// Defines a test for each thing that every transport must do.
#[macro_export]
macro_rules! conformance_tests {
    ($fixture:ty) => {
        $crate::cases!($fixture, log:
            sequences_start_at_one_and_span_all_subjects
            an_expectation_is_about_the_exact_subject
            of_racing_appends_with_one_expectation_one_wins
            last_is_the_newest_event_that_matches
            an_event_may_be_empty_or_of_the_largest_size_but_no_larger
            a_replay_gives_what_matches_from_its_start_on
            a_replay_ends_where_the_log_ended_when_it_began
            a_long_replay_is_whole_for_a_narrow_filter_and_a_wide_one
            a_follower_sees_old_and_new_events_once_and_in_order
            a_follower_may_start_beyond_the_end
            a_deleted_event_is_gone_and_its_sequence_is_not_reused
            clients_of_one_log_see_one_id
        );
        $crate::cases!($fixture, requests:
            concurrent_requests_each_get_their_own_reply
            a_request_that_nobody_serves_is_unavailable
            a_request_that_is_dropped_is_unavailable
            a_request_whose_responder_dies_is_unavailable
            a_responder_may_exit_as_soon_as_it_has_replied
            a_slow_request_outlasts_a_dead_one
            progress_arrives_in_order_before_the_reply
            a_request_goes_to_one_member_of_each_group
            a_requester_that_gives_up_does_not_disturb_the_responder
            a_request_or_reply_may_be_of_the_largest_size_but_no_larger
            a_group_name_is_checked
        );
    };
}

/// Defines a test for each thing that a transport must do when its server goes away.
#[macro_export]
macro_rules! outage_tests {
    ($fixture:ty) => {
        $crate::cases!($fixture, outage:
            the_log_outlasts_a_restart
            a_follower_goes_on_after_a_restart
            a_responder_serves_again_after_a_restart
            calls_fail_during_an_outage_and_are_not_made_later
            a_request_cut_off_by_an_outage_is_unavailable
            a_follower_ends_when_the_log_is_replaced
        );
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! cases {
    ($fixture:ty, $module:ident: $($case:ident)*) => {$(
        #[test]
        fn $case() {
            $crate::conformance::run::<$fixture>($crate::conformance::$module::$case);
        }
    )*};
}

pub fn subject(text: &str) -> Subject {
    Subject::new(text).unwrap()
}

pub fn filter(text: &str) -> Filter {
    Filter::new(text).unwrap()
}

/// Appends an event whose payload is its subject.
pub async fn append(bus: &impl Bus, on: &str) -> Seq {
    bus.append(&subject(on), on.to_owned().into(), Expect::Any).await.unwrap()
}

/// The sequences of a whole replay.
pub async fn replayed(bus: &impl Bus, matching: &str, from: u64) -> Vec<u64> {
    sequences(bus.replay(&filter(matching), Seq(from)).await.unwrap()).await
}

async fn sequences(records: BoxStream<'_, Result<Record>>) -> Vec<u64> {
    records.map_ok(|record| record.seq.0).try_collect().await.unwrap()
}

async fn serve(bus: &impl Bus, matching: &str) -> BoxStream<'static, Request> {
    bus.serve(&filter(matching), "group").await.unwrap()
}

/// Answers each request with its own payload.
fn echo(requests: BoxStream<'static, Request>) {
    tokio::spawn(requests.for_each(|request| async {
        let payload = request.payload.clone();
        request.reply(payload).await.unwrap();
    }));
}

/// Sends a request in the background, so that the case can play the responder.
fn ask(bus: &(impl Bus + Clone), on: &str, payload: impl Into<Bytes>) -> JoinHandle<Result<Bytes>> {
    let (bus, on, payload) = (bus.clone(), subject(on), payload.into());
    tokio::spawn(async move { bus.request(&on, payload, None).await })
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}
