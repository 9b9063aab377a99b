//! Deadlines, and how they pass on.

use std::time::{Duration, Instant};

use futures_util::stream;
use ringcall::{Code, Request};
use ringcall_tests::mirror::Blob;
use ringcall_tests::role::Settings;

use crate::harness::{Client, HOUR, MIB, Route, endless, failure};

on_every_transport!(
    a_deadline_fires_while_the_server_is_stopped,
    a_call_that_times_out_mid_transfer_harms_no_other,
);

on_any_transport!(
    a_deadline_fails_the_call_and_cancels_its_handler,
    a_short_deadline_fires_beside_a_longer_one,
    a_deadline_ends_streams_in_both_directions,
    a_call_with_no_time_left_is_never_sent,
    the_longest_timeout_is_no_error,
    a_deadline_passes_to_nested_calls_but_not_into_spawned_tasks,
);

const MOMENT: Duration = Duration::from_millis(30);

async fn a_deadline_fails_the_call_and_cancels_its_handler(route: Route) {
    let (_server, client) = route.pair().await;
    // On a slow machine a deadline can pass before the handler starts.
    let mut timeout = MOMENT;
    while client.count("late started").await == 0 {
        let start = Instant::now();
        let outcome = client.probe.hold("late").timeout(timeout).await;
        failure(outcome, Code::DeadlineExceeded);
        assert!(start.elapsed() >= timeout);
        timeout *= 2;
    }
    client.wait_for("late dropped").await;
    assert_eq!(client.count("late finished").await, 0);
}

async fn a_short_deadline_fires_beside_a_longer_one(route: Route) {
    let (_server, client) = route.pair().await;
    let long = client.probe.hold("long").timeout(HOUR);
    let short = async {
        client.wait_for("long started").await;
        let outcome = client.probe.hold("short").timeout(MOMENT).await;
        failure(outcome, Code::DeadlineExceeded);
        client.probe.record("long released").await
    };
    tokio::try_join!(long, short).unwrap();
}

async fn a_deadline_ends_streams_in_both_directions(route: Route) {
    let (_server, client) = route.pair().await;
    let silent = client.mirror.absorb(stream::pending()).timeout(MOMENT);
    failure(silent.await, Code::DeadlineExceeded);

    let mut request = Request::new(endless("", 100));
    request.set_timeout(MOMENT);
    let to_the_end = async {
        let mut replies = client.mirror.produce(request).await?;
        replies.get_mut().trailers().await
    };
    failure(to_the_end.await, Code::DeadlineExceeded);
}

async fn a_deadline_fires_while_the_server_is_stopped(route: Route) {
    let (server, client) = route.pair().await;
    server.process.stop();
    let outcome = client.probe.record("ran").timeout(MOMENT).await;
    let connected = failure(outcome, Code::DeadlineExceeded);

    let connecting = Client::from(Settings::default().channel(&server.address).lazy());
    let outcome = connecting.probe.record("never").timeout(MOMENT).await;
    assert!(!failure(outcome, Code::DeadlineExceeded).may_have_run());

    server.process.resume();
    assert!(client.count("ran").await <= u64::from(connected.may_have_run()));
    assert_eq!(connecting.count("never").await, 0);
}

async fn a_call_with_no_time_left_is_never_sent(route: Route) {
    let (_server, client) = route.pair().await;
    let outcome = client.probe.record("ran").timeout(Duration::ZERO).await;
    assert!(!failure(outcome, Code::DeadlineExceeded).may_have_run());
    assert_eq!(client.count("ran").await, 0);
}

async fn the_longest_timeout_is_no_error(route: Route) {
    let (_server, client) = route.pair().await;
    for timeout in [Duration::MAX, Duration::from_secs(u32::MAX.into())] {
        let caller = client.probe.caller().timeout(timeout).await.unwrap();
        assert!(caller.time_left.is_none_or(|left| left > 24 * HOUR));
    }
}

async fn a_deadline_passes_to_nested_calls_but_not_into_spawned_tasks(route: Route) {
    let (_front, client) = route.pair().await;
    let back = route.remote(Settings::default()).await;
    let nested = |spawn| client.probe.caller_at(&back.address, spawn);

    let direct = client.probe.caller().timeout(HOUR).await.unwrap();
    let inherited = nested(false).timeout(HOUR).await.unwrap();
    for left in [direct.time_left.unwrap(), inherited.time_left.unwrap()] {
        assert!(HOUR / 2 < left && left <= HOUR, "{left:?}");
    }
    assert_eq!(nested(true).timeout(HOUR).await.unwrap().time_left, None);
    assert_eq!(nested(false).await.unwrap().time_left, None);
}

async fn a_call_that_times_out_mid_transfer_harms_no_other(route: Route) {
    let (server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    for id in 0..3 {
        // The server cannot finish reading, so the deadline finds the message half sent.
        server.process.stop();
        let call = client.mirror.echo(Blob::new(id, 8 * MIB)).timeout(MOMENT);
        failure(call.await, Code::DeadlineExceeded);
        let next = client.echo(id + 100, MIB);
        tokio::pin!(next);
        assert!(futures_util::poll!(&mut next).is_pending());
        server.process.resume();
        next.await.unwrap();
    }
    client.finish_hold("bystander", held).await;
}
