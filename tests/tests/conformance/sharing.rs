//! The UCX connections between two processes share a worker, and are still each its own.

use futures_util::future::join_all;
use ringcall::Code;
use ringcall_tests::depot::{DepotClient, Source};
use ringcall_tests::mirror::Blob;
use ringcall_tests::process::{Process, Usage};
use ringcall_tests::role::{Role, Settings};
use rustix::process::getpid;
use tokio::task::JoinSet;

use crate::harness::{Client, KIB, MIB, RIG, Route, failure, isolated, until};

on!([ucx: Ucx] [
    further_connections_to_a_peer_cost_only_the_hellos_socket,
    calls_on_many_connections_at_once_are_not_mixed_up,
    a_sleeping_connection_is_woken_beside_a_busy_one_and_after_it,
    a_peer_that_stops_or_dies_harms_no_link_to_another,
]);

on!(lanes [ucx: Ucx] [a_connection_that_closes_in_mid_transfer_frees_its_buffers_and_harms_no_other]);

async fn clients(address: &str, count: usize) -> Vec<Client> {
    join_all((0..count).map(|_| Client::connect(address))).await
}

async fn further_connections_to_a_peer_cost_only_the_hellos_socket(route: Route) {
    const MORE: usize = 16;
    if !isolated(&[]).await {
        return;
    }
    let (server, first) = route.pair().await;
    first.ping().await;
    let descriptors = || [Usage::of(getpid()), server.process.usage()].map(|it| it.descriptors);
    let before = descriptors();
    let more = clients(&server.address, MORE).await;
    join_all(more.iter().map(Client::ping)).await;
    for (before, after) in before.into_iter().zip(descriptors()) {
        assert!(after <= before + MORE + 1, "{before}, then {after}");
    }
    drop((first, more));
    until(async || (0..2).all(|end| descriptors()[end] + 2 < before[end])).await;
}

async fn calls_on_many_connections_at_once_are_not_mixed_up(route: Route) {
    let (connections, calls) = if route.is_emulated() {
        (8, 20)
    } else {
        (48, 100)
    };
    let server = route.remote(Settings::default()).await;
    let mut callers = JoinSet::new();
    for (number, client) in (0..).zip(clients(&server.address, connections).await) {
        callers.spawn(async move {
            let mut random = fastrand::Rng::with_seed(number);
            for call in 0..calls {
                let most = if call % 10 == 0 { 100 * KIB } else { 100 };
                let size = random.usize(..most);
                client.echo(number * calls + call, size).await.unwrap();
            }
        });
    }
    callers.join_all().await;
}

async fn a_sleeping_connection_is_woken_beside_a_busy_one_and_after_it(route: Route) {
    let (server, quiet) = route.pair().await;
    let busy = Client::connect(&server.address).await;
    let beside = quiet.start_hold("beside").await;
    let after = quiet.start_hold("after").await;
    busy.probe.record("beside released").await.unwrap();
    while !beside.is_finished() {
        busy.ping().await;
    }
    for _ in 0..50 {
        busy.ping().await;
    }
    busy.finish_hold("after", after).await;
}

async fn a_connection_that_closes_in_mid_transfer_frees_its_buffers_and_harms_no_other(
    route: Route,
) {
    if !isolated(&[]).await {
        return;
    }
    let (server, stayer) = route.pair().await;
    let held = stayer.start_hold("stayer").await;
    let pool = stayer.channel.pool();
    for round in 0..if route.is_emulated() { 2 } else { 12 } {
        let leaver = Client::connect(&server.address).await;
        let depot = DepotClient::from(leaver.channel.clone());
        let mut flood = depot.flood(4 * MIB).await.unwrap();
        let data = pool.alloc(8 * MIB).unwrap().freeze();
        tokio::select! {
            _ = leaver.mirror.echo(Blob { id: 0, data }) => {}
            _ = join_all((0..=round).map(|_| stayer.ping())) => {}
            _ = flood.message() => {}
        }
        drop((flood, depot, leaver));
        stayer.echo(round, 100 * KIB).await.unwrap();
    }
    let depot = DepotClient::from(stayer.channel.clone());
    until(async || depot.in_use().await.unwrap() + pool.in_use() == 0).await;
    depot.make(Source::Shared, 0, MIB).await.unwrap();
    stayer.finish_hold("stayer", held).await;
}

async fn a_peer_that_stops_or_dies_harms_no_link_to_another(route: Route) {
    let ((mut failing, doomed), (healthy, client)) = (route.pair().await, route.pair().await);
    let rival = Process::start(&[RIG], Role::Client, &healthy.address, Settings::default());
    let mut rival = rival.await.unwrap();
    let held = client.start_hold("bystander").await;
    failing.process.stop();
    rival.stop();
    // This is more than the peer's queue holds.
    let stuck = tokio::spawn(async move {
        let calls = (0..200).map(|id| doomed.echo(id, 16 * KIB));
        join_all(calls).await.pop().unwrap()
    });
    client.call_every_way(4, 100 * KIB).await;
    tokio::join!(failing.process.kill(), rival.kill());
    failure(stuck.await.unwrap(), Code::Unavailable);
    client.call_every_way(4, 100 * KIB).await;
    client.finish_hold("bystander", held).await;
}
