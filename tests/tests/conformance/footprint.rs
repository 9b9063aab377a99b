//! The memory and descriptors that clients cost a server, while they are there and afterwards.

use ringcall::Pool;
use ringcall_tests::depot::{DepotClient, Pools, Source, check, place};
use ringcall_tests::process::Usage;
use ringcall_tests::role::Settings;
use rustix::process::getpid;

use crate::harness::{KIB, MIB, Route, connect, isolated, until};

on!([
    shm: Shm,
    tcp: Tcp,
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    rdma: Rdma
] [clients_that_store_a_value_and_go_leave_only_the_value]);

on!(pages [shm: Shm] [a_block_of_a_dead_peers_shared_pool_keeps_only_its_own_pages]);

on!(full [shm: Shm, tcp: Tcp] [ten_thousand_clients_that_store_a_value_and_go_leave_only_the_values]);

async fn clients_that_store_a_value_and_go_leave_only_the_value(route: Route) {
    store_and_go(route, 200).await;
}

async fn ten_thousand_clients_that_store_a_value_and_go_leave_only_the_values(route: Route) {
    store_and_go(route, 10_000).await;
}

async fn store_and_go(route: Route, clients: u64) {
    const VALUE: usize = 16 * KIB;
    const WARM_UP: u64 = 10;
    if !isolated(&[]).await {
        return;
    }
    let (server, watcher) = route.pair().await;
    watcher.ping().await;
    let usage = || [server.process.usage(), Usage::of(getpid())];
    let at_first = usage();
    let visit = async |ids: std::ops::Range<u64>| {
        for id in ids {
            let channel = connect(&server.address).await.unwrap();
            let (connection, shared) = (channel.pool(), Pool::new(0));
            let from = [Source::Heap, Source::Connection][id as usize % 2];
            let value = from.block(&Pools { connection, shared }, id, VALUE);
            DepotClient::from(channel)
                .keep(value.unwrap())
                .await
                .unwrap();
        }
        let is_back = |(now, then): (&Usage, Usage)| now.descriptors <= then.descriptors;
        until(async || usage().iter().zip(at_first).all(is_back)).await;
        server.process.usage().memory
    };
    let before = visit(0..WARM_UP).await;
    let grown = visit(WARM_UP..WARM_UP + clients)
        .await
        .saturating_sub(before);
    let values = clients * VALUE as u64;
    println!("{values} bytes of values take {grown}");
    assert!(grown <= 2 * values);
    let kept = DepotClient::from(watcher.channel).let_go().await;
    assert_eq!(kept.unwrap(), WARM_UP + clients);
}

async fn a_block_of_a_dead_peers_shared_pool_keeps_only_its_own_pages(route: Route) {
    let mut server = route.remote(Settings::default()).await;
    let depot = DepotClient::from(connect(&server.address).await.unwrap());
    let block = depot.make(Source::Shared, 1, MIB).await.unwrap();
    drop(depot);
    assert_ne!(place(&block).0, 0);
    server.process.kill().await;
    until(async || place(&block).0 == 0).await;
    check(&block, 1, MIB).unwrap();
}
