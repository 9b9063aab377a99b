//! A server that is offered more than it allows.

use futures_util::future::try_join_all;
use ringcall::metadata::MetadataValue;
use ringcall::{Code, Request, Streaming};
use ringcall_tests::mirror::Blob;

use crate::harness::{Client, KIB, MIB, Route, assert_mentions, failure, until};

on_every_transport!(
    a_connection_over_the_limit_is_refused_until_another_closes,
    large_requests_wait_rather_than_pass_the_buffer_limit,
    uploads_that_are_not_read_wait_and_fail_no_call,
);

on_any_transport!(
    calls_over_the_limit_wait_their_turn,
    a_call_that_times_out_waiting_for_its_turn_never_ran,
    metadata_over_the_limit_fails_that_call_alone,
    a_call_over_the_servers_limit_is_refused_and_never_ran,
);

async fn calls_over_the_limit_wait_their_turn(route: Route) {
    let server = route.local(|server| server.max_calls_per_connection(4));
    let server = server.await;
    let client = Client::connect(&server.address).await;
    let calls = try_join_all((0..100).map(|_| client.probe.hold("crowd")));
    let watch = async {
        server.journal.wait_for("crowd started", 4).await;
        // The limit is the connection's own, and these calls give any extra handler time to start.
        let other = Client::connect(&server.address).await;
        other.call_every_way(20, 32).await;
        assert_eq!(server.journal.count("crowd started"), 4);
        other.probe.record("crowd released").await
    };
    tokio::try_join!(calls, watch).unwrap();
    assert_eq!(server.journal.count("crowd finished"), 100);
}

async fn a_call_that_times_out_waiting_for_its_turn_never_ran(route: Route) {
    let server = route.local(|server| server.max_calls_per_connection(1));
    let server = server.await;
    let client = Client::connect(&server.address).await;
    let held = client.spawn_hold("first");
    server.journal.wait_for("first started", 1).await;

    let moment = std::time::Duration::from_millis(30);
    let outcome = client.probe.record("second").timeout(moment).await;
    assert!(!failure(outcome, Code::DeadlineExceeded).may_have_run());
    server.journal.record("first released");
    held.await.unwrap().unwrap();
    assert_eq!(client.count("second").await, 0);
}

async fn a_connection_over_the_limit_is_refused_until_another_closes(route: Route) {
    let server = route.local(|server| server.max_connections(2)).await;
    let first = Client::connect(&server.address).await;
    let second = Client::connect(&server.address).await;
    let outcome = crate::harness::connect(&server.address).await;
    let refused = failure(outcome, Code::ResourceExhausted);
    assert_mentions(refused.message(), &["connections", "2"]);
    assert!(!refused.may_have_run());

    first.ping().await;
    drop(second);
    until(async || crate::harness::connect(&server.address).await.is_ok()).await;
}

async fn metadata_over_the_limit_fails_that_call_alone(route: Route) {
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    let mut request = Request::new(Blob::default());
    let huge = MetadataValue::from_bytes(&vec![0; 16 * MIB]);
    request.metadata_mut().insert_bin("huge-bin", huge);
    let status = failure(client.mirror.echo(request).await, Code::ResourceExhausted);
    assert_mentions(status.message(), &["metadata"]);
    assert!(!status.may_have_run());
    client.finish_hold("bystander", held).await;
}

async fn a_call_over_the_servers_limit_is_refused_and_never_ran(route: Route) {
    let server = route.local(|server| server.max_calls(2)).await;
    let first = Client::connect(&server.address).await;
    let held = [first.spawn_hold("full"), first.spawn_hold("full")];
    server.journal.wait_for("full started", 2).await;

    let second = Client::connect(&server.address).await;
    let refused = failure(second.probe.hold("extra").await, Code::ResourceExhausted);
    assert_mentions(refused.message(), &["max_calls"]);
    assert!(!refused.may_have_run());

    server.journal.record("full released");
    for outcome in try_join_all(held).await.unwrap() {
        outcome.unwrap();
    }
    until(async || second.echo(0, 0).await.is_ok()).await;
    assert_eq!(server.journal.count("extra started"), 0);
}

async fn large_requests_wait_rather_than_pass_the_buffer_limit(route: Route) {
    let server = route.local(|server| {
        let server = server.max_message_size(256 * KIB);
        server.max_buffered_bytes_per_connection(2 * MIB)
    });
    let server = server.await;
    let client = Client::connect(&server.address).await;
    let five_times_the_limit = (0..50).map(|id| client.echo(id, 200 * KIB));
    try_join_all(five_times_the_limit).await.unwrap();
}

async fn uploads_that_are_not_read_wait_and_fail_no_call(route: Route) {
    let server = route.local(|server| {
        server
            .max_message_size(256 * KIB)
            .max_buffered_bytes(2 * MIB)
    });
    let server = server.await;
    let client = Client::connect(&server.address).await;
    let uploads = (0..100).map(|_| {
        let items = Streaming::iter(vec![Blob::new(0, 200 * KIB).data; 2]);
        client.probe.hold_then_read("unread".into(), items)
    });
    let others = async {
        server.journal.wait_for("unread started", 100).await;
        client.call_every_way(4, 200 * KIB).await;
        client.probe.record("unread released").await
    };
    let (counts, ()) = tokio::try_join!(try_join_all(uploads), others).unwrap();
    assert_eq!(counts, [2; 100]);
}
