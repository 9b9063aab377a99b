//! What happens to a handler whose caller stops waiting.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::{StreamExt, stream};
use ringcall::{Code, Streaming};
use ringcall_tests::mirror::{Blob, Order};
use ringcall_tests::process::Process;
use ringcall_tests::role::{Role, Settings};

use crate::harness::{Client, KIB, RIG, Route, endless, failure};

on_every_transport!(
    a_killed_clients_handlers_are_cancelled,
    calls_dropped_at_any_point_leak_nothing_and_misdirect_no_reply,
);

on_any_transport!(
    dropping_a_call_cancels_its_handler,
    dropping_a_stream_of_replies_cancels_its_source,
    dropping_a_call_drops_its_stream_of_requests,
    a_call_that_is_never_polled_is_never_sent,
    cancellation_cascades_through_nested_calls,
    run_to_completion_outlives_a_drop_and_the_connection,
    run_to_completion_outlives_a_deadline,
);

async fn dropping_a_call_cancels_its_handler(route: Route) {
    let (_server, client) = route.pair().await;
    client.start_hold("dropped").await.abort();
    client.wait_for("dropped dropped").await;
    assert_eq!(client.count("dropped finished").await, 0);
}

async fn dropping_a_stream_of_replies_cancels_its_source(route: Route) {
    let (_server, client) = route.pair().await;
    let call = client.mirror.produce(endless("source", 16 * KIB));
    let mut replies = call.await.unwrap().into_inner();
    replies.message().await.unwrap().unwrap();
    drop(replies);
    client.wait_for("source dropped").await;
}

async fn dropping_a_call_drops_its_stream_of_requests(route: Route) {
    let (_server, client) = route.pair().await;
    let (sender, requests) = Streaming::<Blob>::channel(1);
    let replies = client.mirror.reflect(requests.map(Result::unwrap)).await;
    drop(replies.unwrap());
    sender.closed().await;
    failure(sender.send(Blob::default()).await, Code::Cancelled);
}

async fn a_call_that_is_never_polled_is_never_sent(route: Route) {
    let (_server, client) = route.pair().await;
    drop(client.probe.record("ran"));
    assert_eq!(client.count("ran").await, 0);
}

async fn cancellation_cascades_through_nested_calls(route: Route) {
    let (_front, client) = route.pair().await;
    let (back, watcher) = route.pair().await;
    tokio::select! {
        outcome = client.probe.hold_at(&back.address, "nested") => panic!("{outcome:?}"),
        () = watcher.wait_for("nested started") => {}
    }
    watcher.wait_for("nested dropped").await;
    assert_eq!(watcher.count("nested finished").await, 0);
}

async fn a_killed_clients_handlers_are_cancelled(route: Route) {
    let (server, watcher) = route.pair().await;
    let client = Process::start(&[RIG], Role::Client, &server.address, Settings::default());
    let mut client = client.await.unwrap();
    watcher.wait_for("unary started").await;
    client.kill().await;
    watcher.wait_for("unary dropped").await;
    watcher.wait_for("stream dropped").await;
}

async fn run_to_completion_outlives_a_drop_and_the_connection(route: Route) {
    let (server, watcher) = route.pair().await;
    let client = Client::connect(&server.address).await;
    tokio::select! {
        outcome = client.probe.hold_to_completion("sure") => panic!("{outcome:?}"),
        () = watcher.wait_for("sure started") => {}
    }
    // Once a later cancellation has had its effect, this one has been seen too.
    client.start_hold("later").await.abort();
    client.wait_for("later dropped").await;
    assert_eq!(client.count("sure dropped").await, 0);

    let descriptors = server.process.usage().descriptors;
    drop(client);
    watcher.ping().await;
    watcher.probe.record("sure released").await.unwrap();
    watcher.wait_for("sure finished").await;
    crate::harness::until(async || server.process.usage().descriptors < descriptors).await;
}

async fn run_to_completion_outlives_a_deadline(route: Route) {
    let (_server, client) = route.pair().await;
    let mut timeout = std::time::Duration::from_millis(30);
    while client.count("sure started").await == 0 {
        let outcome = client.probe.hold_to_completion("sure").timeout(timeout);
        failure(outcome.await, Code::DeadlineExceeded);
        timeout *= 2;
    }
    client.probe.record("sure released").await.unwrap();
    client.wait_for("sure finished").await;
}

/// Polls `future` at most `polls` times, with a yield between them, and drops it.
async fn drop_after<T>(polls: u32, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    for _ in 0..polls {
        if let Poll::Ready(output) = poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
            return Some(output);
        }
        tokio::task::yield_now().await;
    }
    None
}

async fn calls_dropped_at_any_point_leak_nothing_and_misdirect_no_reply(route: Route) {
    // With so few places for calls, the test hangs if dropped ones keep theirs.
    let server = route.local(|server| server.max_calls_per_connection(16));
    let server = server.await;
    let client = &Client::connect(&server.address).await;
    let held = client.start_hold("bystander").await;

    let lane = |seed| async move {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..100 {
            let size = [0, 32, 5 * KIB, 200 * KIB][random.usize(..4)];
            let order = Order {
                first_id: random.u64(..1 << 60),
                tag: "stream".into(),
                ..Order::new(3, size)
            };
            let (id, kind, mirror) = (order.first_id, random.u8(..4), &client.mirror);
            let call = async {
                match kind {
                    0 => client.echo(id, size).await,
                    1 => mirror.absorb(order.blobs()).await.map(|tally| {
                        assert_eq!(tally.into_inner(), order.tally());
                    }),
                    2 => {
                        order
                            .check(mirror.produce(order.clone()).await?.get_mut())
                            .await
                    }
                    _ => {
                        order
                            .check(mirror.reflect(order.blobs()).await?.get_mut())
                            .await
                    }
                }
            };
            let polls = 1 << random.u32(..7);
            drop_after(polls, call).await.transpose().unwrap();
            client.echo(!id, 32).await.unwrap();
        }
    };
    stream::iter(0..4).for_each_concurrent(None, lane).await;

    client.finish_hold("bystander", held).await;
    let started = server.journal.count("stream started");
    server.journal.wait_for("stream dropped", started).await;
}
