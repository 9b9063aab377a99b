//! Channels whose server is not there yet, or dies and comes back.

use futures_util::future::try_join_all;
use futures_util::stream;
use ringcall::{Channel, Code, Transport};
use ringcall_tests::process::Process;
use ringcall_tests::role::{Role, Settings};

use crate::harness::{Client, KIB, RIG, Route, assert_mentions, endless, failure};

on_every_transport!(
    a_lazy_channel_works_once_its_server_appears,
    a_killed_server_fails_pending_calls_of_every_kind,
    the_same_client_works_after_a_restart_and_repeats_no_call,
    a_live_servers_address_is_not_taken_over,
);

on_any_transport!(
    a_lazy_channel_makes_one_connection_at_its_first_calls,
    replies_received_before_a_death_are_still_read,
);

on!(port [shm: Shm] [a_reconnection_chooses_the_transport_again]);

async fn a_lazy_channel_makes_one_connection_at_its_first_calls(route: Route) {
    let server = route.remote(Settings::default()).await;
    let client = Client::from(Settings::default().channel(&server.address).lazy());
    assert!(client.channel.peer().is_none());
    let first_calls = (0..20).map(|id| client.echo(id, 32));
    try_join_all(first_calls).await.unwrap();
    assert_eq!(client.transport(), route.transport());
    assert_eq!(client.probe.work().await.unwrap().calls, 21);
}

async fn a_lazy_channel_works_once_its_server_appears(route: Route) {
    let mut server = route.remote(Settings::default()).await;
    server.process.kill().await;
    let refused = failure(Channel::connect(&server.address).await, Code::Unavailable);
    let (_, place) = server.address.split_once("://").unwrap();
    assert_mentions(refused.message(), &[place]);

    let client = Client::from(Settings::default().channel(&server.address).lazy());
    let early = failure(client.probe.record("early").await, Code::Unavailable);
    assert!(!early.may_have_run());
    server.restart().await;
    client.recover().await;
    assert_eq!(client.count("early").await, 0);
}

async fn a_killed_server_fails_pending_calls_of_every_kind(route: Route) {
    let (mut server, client) = route.pair().await;
    let mirror = &client.mirror;
    let mut upload = mirror.absorb(stream::pending());
    assert!(futures_util::poll!(&mut upload).is_pending());
    let download = mirror.produce(endless("", 64 * KIB)).await.unwrap();
    let two_way = mirror.reflect(stream::pending()).await.unwrap();
    let unary = client.start_hold("unary").await;

    server.process.kill().await;
    for outcome in [
        unary.await.unwrap(),
        upload.await.map(drop),
        download.into_inner().trailers().await.map(drop),
        two_way.into_inner().trailers().await.map(drop),
    ] {
        assert!(failure(outcome, Code::Unavailable).may_have_run());
    }
}

async fn the_same_client_works_after_a_restart_and_repeats_no_call(route: Route) {
    let (mut server, client) = route.pair().await;
    for _ in 0..3 {
        let pending = client.start_hold("pending").await;
        server.process.kill().await;
        failure(pending.await.unwrap(), Code::Unavailable);
        let meanwhile = failure(client.probe.record("meanwhile").await, Code::Unavailable);
        assert!(!meanwhile.may_have_run());

        server.restart().await;
        client.recover().await;
        client.call_every_way(2, KIB).await;
        assert_eq!(client.count("pending started").await, 0);
        assert_eq!(client.count("meanwhile").await, 0);
    }
}

async fn replies_received_before_a_death_are_still_read(route: Route) {
    let (mut server, client) = route.pair().await;
    let call = client.mirror.produce(endless("made", KIB));
    let mut replies = call.await.unwrap().into_inner();
    // This reply follows at least the first ten blobs.
    client.probe.wait_for("made", 11).await.unwrap();
    let pending = client.start_hold("pending").await;
    server.process.kill().await;
    failure(pending.await.unwrap(), Code::Unavailable);
    for id in 0..10 {
        let blob = replies.message().await.unwrap().unwrap();
        blob.check(id, KIB).unwrap();
    }
    failure(replies.trailers().await, Code::Unavailable);
}

async fn a_live_servers_address_is_not_taken_over(route: Route) {
    let (server, client) = route.pair().await;
    client.probe.record("first").await.unwrap();
    let second = Process::start(&[RIG], Role::Server, &server.address, Settings::default());
    let (_, place) = server.address.split_once("://").unwrap();
    assert_mentions(second.await.unwrap_err(), &[place]);
    let newcomer = Client::connect(&server.address).await;
    assert_eq!(newcomer.count("first").await, 1);
}

async fn a_reconnection_chooses_the_transport_again(route: Route) {
    let mut server = route.remote(Settings::default()).await;
    let plain = server.address.replace("shm://", "");
    let client = Client::connect(&plain).await;
    for transport in [Transport::Tcp, Transport::SharedMemory] {
        server.process.kill().await;
        server.address = format!("{}://{plain}", transport.scheme());
        server.restart().await;
        client.recover().await;
        assert_eq!(client.transport(), transport);
    }
}
