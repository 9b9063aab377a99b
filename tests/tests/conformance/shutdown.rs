//! Graceful shutdown.

use std::time::{Duration, Instant};

use ringcall::{Channel, Code};
use ringcall_tests::mirror::Order;

use crate::harness::{Client, HOUR, KIB, Local, Route, endless, failure};

on_every_transport!(
    shutdown_does_not_wait_for_idle_connections_and_frees_the_address,
    a_call_that_races_with_shutdown_either_runs_or_says_it_did_not,
);

on_any_transport!(
    shutdown_refuses_new_calls_and_lets_the_others_finish,
    the_grace_period_ends_a_stream_that_never_would,
    shutdown_waits_for_a_handler_that_runs_to_completion,
);

async fn patient(route: Route) -> (Local, Client) {
    let server = route.local(|server| server.shutdown_grace(HOUR)).await;
    let client = Client::connect(&server.address).await;
    (server, client)
}

/// Calls until one is refused, and returns how many were not.
async fn calls_until_refused(client: &Client) -> u64 {
    let mut served = 0;
    loop {
        match client.probe.record("served").await {
            Ok(()) => served += 1,
            refused => {
                let status = failure(refused, Code::Unavailable);
                assert!(!status.may_have_run(), "{status:?}");
                return served;
            }
        }
    }
}

async fn shutdown_does_not_wait_for_idle_connections_and_frees_the_address(route: Route) {
    let (server, client) = patient(route).await;
    client.ping().await;
    drop(server.shutdown);
    server.serving.await.unwrap().unwrap();
    failure(client.echo(0, 0).await, Code::Unavailable);

    let _successor = Local::bind(&server.address, |server| server).await;
    client.recover().await;
}

async fn shutdown_refuses_new_calls_and_lets_the_others_finish(route: Route) {
    let (server, client) = patient(route).await;
    let held = client.start_hold("unary").await;
    let order = Order::new(64, 64 * KIB);
    let mut replies = client.mirror.produce(order.clone()).await.unwrap();

    drop(server.shutdown);
    calls_until_refused(&client).await;
    failure(Channel::connect(&server.address).await, Code::Unavailable);
    order.check(replies.get_mut()).await.unwrap();
    assert!(!server.serving.is_finished());

    server.journal.record("unary released");
    held.await.unwrap().unwrap();
    server.serving.await.unwrap().unwrap();
}

async fn the_grace_period_ends_a_stream_that_never_would(route: Route) {
    let grace = Duration::from_millis(200);
    let server = route.local(|server| server.shutdown_grace(grace)).await;
    let client = Client::connect(&server.address).await;
    let call = client.mirror.produce(endless("stream", 64 * KIB));
    let mut replies = call.await.unwrap().into_inner();
    let held = client.start_hold("unary").await;

    let start = Instant::now();
    drop(server.shutdown);
    server.serving.await.unwrap().unwrap();
    assert!(start.elapsed() >= grace);
    assert!(failure(held.await.unwrap(), Code::Unavailable).may_have_run());
    failure(replies.trailers().await, Code::Unavailable);
    server.journal.wait_for("unary dropped", 1).await;
    server.journal.wait_for("stream dropped", 1).await;
}

async fn shutdown_waits_for_a_handler_that_runs_to_completion(route: Route) {
    let (server, client) = patient(route).await;
    tokio::select! {
        outcome = client.probe.hold_to_completion("sure") => panic!("{outcome:?}"),
        () = server.journal.wait_for("sure started", 1) => {}
    }
    drop(server.shutdown);
    calls_until_refused(&client).await;
    drop(client);
    // There is no event for not returning, so this gives it the chance.
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert!(!server.serving.is_finished());
    server.journal.record("sure released");
    server.serving.await.unwrap().unwrap();
    assert_eq!(server.journal.count("sure finished"), 1);
}

async fn a_call_that_races_with_shutdown_either_runs_or_says_it_did_not(route: Route) {
    for _ in 0..5 {
        let (server, client) = patient(route).await;
        let mut callers = tokio::task::JoinSet::new();
        for client in std::iter::repeat_n(client, 8) {
            callers.spawn(async move { calls_until_refused(&client).await });
        }
        server.journal.wait_for("served", 100).await;
        drop(server.shutdown);
        let answered: u64 = callers.join_all().await.into_iter().sum();
        server.serving.await.unwrap().unwrap();
        assert_eq!(answered, server.journal.count("served"));
    }
}
