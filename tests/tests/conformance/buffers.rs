//! Large messages: pooled or not, they arrive intact, and every pool gets its buffers back.
//!
//! TCP and RDMA connections share pools within a process, so a test that counts what is in use in
//! its connection's pool runs in a process of its own.

use std::time::Duration;

use futures_util::future::try_join_all;
use ringcall::{Bytes, Channel, ChannelBuilder, Code, Pool, Status};
use ringcall_tests::depot::{DepotClient, Pools, SHARED_LIMIT, Shelf, Source, check, place};
use ringcall_tests::role::Settings;
use tokio::task::JoinHandle;

use crate::harness::{
    Client, KIB, MIB, NOBODY, Remote, Route, assert_mentions, failure, isolated, until,
};

on_every_transport!(
    every_kind_of_memory_arrives_on_both_sides_of_each_threshold,
    blocks_and_their_slices_arrive_from_any_depth_of_a_message,
    many_large_calls_at_once_are_not_mixed_up,
    received_bytes_can_be_sent_back_or_sent_on,
    a_call_dropped_in_mid_transfer_keeps_its_buffer_until_the_peer_is_done,
    a_call_timed_out_in_mid_transfer_keeps_its_buffer_until_the_peer_is_done,
    replies_dropped_in_mid_transfer_go_back_to_the_server,
    a_server_killed_in_mid_transfer_leaves_the_pools_whole,
    a_client_killed_in_mid_transfer_leaves_the_pool_whole,
    an_application_that_keeps_every_buffer_stalls_nothing,
    a_buffer_stays_intact_after_its_connection_has_ended,
    a_reused_buffer_shows_nothing_of_another_peer,
    an_exhausted_pool_fails_only_the_call_that_allocates,
);

on!(copies [
    shm: Shm,
    socket_file: SocketFile,
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    rdma: Rdma
] [pooled_bytes_are_never_copied_and_heap_bytes_once]);

#[cfg(feature = "ucx")]
on!(lanes [ucx: Ucx] [every_kind_of_memory_is_handed_to_ucx_with_no_copy]);

on!(pages [shm: Shm, socket_file: SocketFile] [
    both_sides_see_the_same_pages,
    keeping_more_than_the_connections_pool_stalls_nothing,
    a_pool_that_is_used_up_falls_back_to_frames,
]);

mod root {
    use super::*;

    on!([socket_file: SocketFile] [a_stranger_s_bytes_are_copied_unless_it_is_trusted]);
}

#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
on!(memlock [veth: Rdma] [large_messages_pass_an_ordinary_user_s_memlock_limit]);

/// More than a new socket buffers.
const HUGE: usize = 16 * MIB;

/// A client that shares a pool of its own.
#[derive(Clone)]
struct Trader {
    depot: DepotClient,
    client: Client,
    pools: Pools,
}

impl Trader {
    async fn connect(address: &str) -> Self {
        Self::with(Settings::default().channel(address)).await
    }

    async fn with(builder: ChannelBuilder) -> Self {
        let shared = Pool::new(SHARED_LIMIT);
        let channel: Channel = builder.share_pool(&shared).connect().await.unwrap();
        let connection = channel.pool();
        Self {
            depot: channel.clone().into(),
            client: channel.into(),
            pools: Pools { connection, shared },
        }
    }

    fn block(&self, from: Source, id: u64, size: usize) -> Bytes {
        from.block(&self.pools, id, size).unwrap()
    }

    async fn send(&self, from: Source, id: u64, size: usize) -> Result<(), Status> {
        self.depot.take(id, size, self.block(from, id, size)).await
    }

    async fn fetch(&self, from: Source, id: u64, size: usize) -> Result<Bytes, Status> {
        let data = self.depot.make(from, id, size).await?;
        check(&data, id, size).map(|()| data)
    }

    /// The bytes that both ends have copied.
    async fn copied(&self) -> usize {
        let theirs = self.depot.copied().await.unwrap();
        (theirs + self.client.channel.counters().bytes_copied) as usize
    }

    /// Waits until neither end has a buffer in use.
    async fn until_whole(&self) {
        until(async || self.depot.in_use().await.unwrap() == 0 && self.pools.in_use() == 0).await;
    }

    /// Stops the server, and starts a call whose request cannot get through.
    async fn stall(
        &self,
        server: &Remote,
        from: Source,
        timeout: Duration,
    ) -> JoinHandle<Result<(), Status>> {
        // A stopped peer could neither map new shared memory nor widen the window, and RDMA lends
        // new memory only once another thread has registered it.
        self.send(from, 0, HUGE).await.unwrap();
        until(async || self.pools.in_use() < HUGE).await;
        let data = self.block(from, 1, HUGE);
        let packets = || self.client.channel.counters().packets;
        server.process.stop();
        let (before, depot) = (packets(), self.depot.clone());
        let call = tokio::spawn(async move { depot.take(1, HUGE, data).timeout(timeout).await });
        until(async || packets() > before).await;
        call
    }
}

async fn pair(route: Route) -> (Remote, Trader) {
    let server = route.remote(Settings::default()).await;
    let trader = Trader::connect(&server.address).await;
    (server, trader)
}

async fn every_kind_of_memory_arrives_on_both_sides_of_each_threshold(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (_server, trader) = pair(route).await;
    let powers = (10..=20).map(|shift| 1 << shift);
    let sizes = powers.flat_map(|power| power - 1..=power + 1).chain([0, 1]);
    for (id, size) in (0..).zip(sizes) {
        for from in Source::ALL {
            trader.send(from, id, size).await.unwrap();
            trader.fetch(from, id, size).await.unwrap();
        }
    }
    trader.until_whole().await;
}

async fn blocks_and_their_slices_arrive_from_any_depth_of_a_message(route: Route) {
    let (_server, trader) = pair(route).await;
    let mut shelf = Shelf::default();
    for (id, from) in (0..).zip(Source::ALL) {
        let block = trader.block(from, id, 300 * KIB);
        let slices = [block.slice(1..70_001), block.slice(9..99), block.clone()];
        shelf = Shelf {
            label: format!("{from:?}"),
            blocks: [&slices[..], &[block]].concat(),
            below: Some(Box::new(shelf)),
        };
    }
    assert!(trader.depot.echo(shelf.clone()).await.unwrap() == shelf);
}

async fn many_large_calls_at_once_are_not_mixed_up(route: Route) {
    let (_server, trader) = pair(route).await;
    let caller = async |number: u64| {
        let mut random = fastrand::Rng::with_seed(number);
        for id in number * 8..(number + 1) * 8 {
            let (from, size) = (Source::ALL[id as usize % 3], random.usize(..400 * KIB));
            trader.send(from, id, size).await?;
            trader.fetch(from, id, size).await?;
        }
        Ok::<_, Status>(())
    };
    try_join_all((0..12).map(caller)).await.unwrap();
}

async fn received_bytes_can_be_sent_back_or_sent_on(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let ((_a, first), (_b, second)) = (pair(route).await, pair(route).await);
    for from in Source::ALL {
        for data in [
            first.fetch(from, 7, MIB).await.unwrap(),
            first.block(from, 7, MIB),
        ] {
            for trader in [&first, &second] {
                trader.depot.take(7, MIB, data.clone()).await.unwrap();
                let start = data.slice(..100 * KIB);
                trader.depot.take(7, 100 * KIB, start).await.unwrap();
            }
        }
    }
    first.until_whole().await;
    second.until_whole().await;
}

/// Gives up on a stalled call in the way of `abandon`, and expects the connection to go on.
async fn abandon_in_mid_transfer(
    route: Route,
    timeout: Duration,
    abandon: impl AsyncFn(JoinHandle<Result<(), Status>>),
) {
    if !isolated(&[]).await {
        return;
    }
    for from in Source::ALL {
        let (server, trader) = pair(route).await;
        let held = trader.client.start_hold("bystander").await;
        abandon(trader.stall(&server, from, timeout).await).await;
        // Over TCP the peer never touches the buffer itself.
        if from != Source::Heap && route != Route::Tcp {
            assert!(trader.pools.in_use() >= HUGE, "{from:?}");
        }
        server.process.resume();
        trader.send(from, 2, MIB).await.unwrap();
        trader.until_whole().await;
        trader.client.finish_hold("bystander", held).await;
    }
}

async fn a_call_dropped_in_mid_transfer_keeps_its_buffer_until_the_peer_is_done(route: Route) {
    abandon_in_mid_transfer(route, Duration::MAX, async |call| {
        call.abort();
        assert!(call.await.unwrap_err().is_cancelled());
    })
    .await;
}

async fn a_call_timed_out_in_mid_transfer_keeps_its_buffer_until_the_peer_is_done(route: Route) {
    abandon_in_mid_transfer(route, Duration::from_secs(1), async |call| {
        failure(call.await.unwrap(), Code::DeadlineExceeded);
    })
    .await;
}

async fn replies_dropped_in_mid_transfer_go_back_to_the_server(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (_server, trader) = pair(route).await;
    for size in [8 * KIB, 100 * KIB, 4 * MIB] {
        let mut flood = trader.depot.flood(size).await.unwrap();
        check(&flood.message().await.unwrap().unwrap(), 0, size).unwrap();
        drop(flood);
        trader.until_whole().await;
    }
}

async fn a_server_killed_in_mid_transfer_leaves_the_pools_whole(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    for from in Source::ALL {
        let (mut server, trader) = pair(route).await;
        trader.depot.keep(trader.block(from, 0, MIB)).await.unwrap();
        let received = trader.fetch(from, 3, MIB).await.unwrap();
        let call = trader.stall(&server, from, Duration::MAX).await;
        server.process.kill().await;
        failure(call.await.unwrap(), Code::Unavailable);
        check(&received, 3, MIB).unwrap();
        drop(received);
        until(async || trader.pools.in_use() == 0).await;
    }
}

async fn a_client_killed_in_mid_transfer_leaves_the_pool_whole(route: Route) {
    let (server, watcher) = pair(route).await;
    let (mut victim, orders) = pair(route).await;
    watcher.client.ping().await;
    let before = server.process.usage().descriptors;
    orders
        .depot
        .hoard(&server.address, 3, 4 * MIB)
        .await
        .unwrap();
    assert!(watcher.depot.in_use().await.unwrap() >= MIB);
    victim.process.kill().await;
    // This needs no prompting. The shared pool keeps a descriptor for each of the four blocks.
    until(async || server.process.usage().descriptors <= before + 4).await;
    until(async || watcher.depot.in_use().await.unwrap() == 0).await;
    watcher.fetch(Source::Shared, 0, MIB).await.unwrap();
}

/// Both ends keep `count` blocks from the other.
async fn keep_everything(trader: &Trader, from: Source, count: u64, size: usize) {
    let mut kept = Vec::new();
    for id in 0..count {
        trader
            .depot
            .keep(trader.block(from, id, size))
            .await
            .unwrap();
        kept.push(trader.depot.make(from, id, size).await.unwrap());
    }
    assert_eq!(trader.depot.let_go().await.unwrap(), count);
    for (id, data) in (0..).zip(kept) {
        check(&data, id, size).unwrap();
    }
    trader.until_whole().await;
}

async fn an_application_that_keeps_every_buffer_stalls_nothing(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (_server, trader) = pair(route).await;
    keep_everything(
        &trader,
        Source::Shared,
        (SHARED_LIMIT / MIB + 2) as u64,
        MIB,
    )
    .await;
    keep_everything(&trader, Source::Connection, 20, 128 * KIB).await;
    keep_everything(&trader, Source::Heap, 20, 128 * KIB).await;
}

async fn keeping_more_than_the_connections_pool_stalls_nothing(route: Route) {
    let (_server, trader) = pair(route).await;
    let count = (trader.pools.connection.limit() / HUGE + 1) as u64;
    keep_everything(&trader, Source::Connection, count, HUGE).await;
    keep_everything(&trader, Source::Heap, count, HUGE).await;
    // This is more loans than can be out at once.
    keep_everything(&trader, Source::Connection, 1100, 4 * KIB).await;
}

async fn a_pool_that_is_used_up_falls_back_to_frames(route: Route) {
    let (_server, trader) = pair(route).await;
    let pool = &trader.pools.connection;
    let _all = pool.alloc(pool.limit()).unwrap();
    failure(pool.alloc(MIB), Code::ResourceExhausted);
    trader.send(Source::Heap, 0, MIB).await.unwrap();
}

async fn a_buffer_stays_intact_after_its_connection_has_ended(route: Route) {
    let (server, watcher) = pair(route).await;
    let leaver = Trader::connect(&server.address).await;
    let held = leaver.client.start_hold("leaver").await;
    let kept = leaver.fetch(Source::Shared, 1, MIB).await.unwrap();
    let own = leaver.block(Source::Connection, 2, MIB);
    leaver
        .depot
        .keep(leaver.block(Source::Shared, 0, MIB))
        .await
        .unwrap();
    let pools = leaver.pools.clone();
    held.abort();
    drop((held.await, leaver));
    watcher.client.wait_for("leaver dropped").await;

    // Whichever buffers each side takes to be free are overwritten.
    for id in 10..20 {
        watcher.fetch(Source::Shared, id, MIB).await.unwrap();
        Source::Shared.block(&pools, id, MIB).unwrap();
    }
    check(&kept, 1, MIB).unwrap();
    check(&own, 2, MIB).unwrap();
    assert_eq!(watcher.depot.let_go().await.unwrap(), 1);
    drop(kept);
    until(async || watcher.depot.in_use().await.unwrap() + pools.shared.in_use() == 0).await;
}

async fn a_reused_buffer_shows_nothing_of_another_peer(route: Route) {
    let (server, first) = pair(route).await;
    let second = Trader::connect(&server.address).await;
    for size in [100, MIB] {
        first.fetch(Source::Shared, 1, size).await.unwrap();
        until(async || first.depot.in_use().await.unwrap() == 0).await;
        assert!(second.depot.unwritten(size).await.unwrap() == vec![0; size]);
    }
}

async fn an_exhausted_pool_fails_only_the_call_that_allocates(route: Route) {
    let (_server, trader) = pair(route).await;
    let outcome = trader.depot.unwritten(SHARED_LIMIT + 1).await;
    let status = failure(outcome, Code::ResourceExhausted);
    assert_mentions(status, &[&SHARED_LIMIT.to_string(), "Pool::new"]);
    trader.fetch(Source::Shared, 0, MIB).await.unwrap();
}

async fn pooled_bytes_are_never_copied_and_heap_bytes_once(route: Route) {
    only_heap_bytes_are_copied(route, 1).await;
}

/// The counters do not see what UCX's own lanes copy.
#[cfg(feature = "ucx")]
async fn every_kind_of_memory_is_handed_to_ucx_with_no_copy(route: Route) {
    only_heap_bytes_are_copied(route, 0).await;
}

async fn only_heap_bytes_are_copied(route: Route, times: usize) {
    let (_server, trader) = pair(route).await;
    for size in [64 * KIB, MIB] {
        for from in Source::ALL {
            let start = trader.copied().await;
            let slice = trader.block(from, 0, size + 1).slice(..size);
            trader.depot.take(0, size, slice).await.unwrap();
            let middle = trader.copied().await;
            trader.fetch(from, 0, size).await.unwrap();
            for copied in [middle - start, trader.copied().await - middle] {
                // The small fields around the block are copied too.
                let payload = if from == Source::Heap {
                    times * size
                } else {
                    0
                };
                assert!(
                    (payload..payload + KIB).contains(&copied),
                    "{from:?}: {copied}"
                );
            }
        }
    }
}

async fn both_sides_see_the_same_pages(route: Route) {
    let (_server, trader) = pair(route).await;
    for from in [Source::Connection, Source::Shared] {
        let sent = trader.block(from, 0, MIB).slice(5..);
        let received = trader.fetch(from, 0, MIB).await.unwrap();
        for data in [sent, received] {
            let here = place(&data);
            assert_ne!(here.0, 0, "it is not in a file");
            assert_eq!(trader.depot.place(data).await.unwrap(), here);
        }
    }
}

fn nobody() -> Settings {
    Settings {
        user: Some(NOBODY),
        ..Settings::default()
    }
}

async fn a_stranger_s_bytes_are_copied_unless_it_is_trusted(route: Route) {
    let container = ["unshare", "--pid", "--kill-child"];
    for (wrapper, settings) in [(&[][..], nobody()), (&container, Settings::default())] {
        let server = route.remote_under(wrapper, settings).await;
        for trust in [false, true] {
            let builder = Settings::default().channel(&server.address);
            let trader = Trader::with(builder.trust_shared_memory(trust)).await;
            let data = trader.fetch(Source::Shared, 0, MIB).await.unwrap();
            assert_eq!(place(&data).0 != 0, trust);
            // What `alloc` gives is no file that the stranger could be given.
            let own = trader.block(Source::Connection, 0, MIB);
            assert_eq!(place(&own).0 != 0, trust);
            let sent = trader.block(Source::Shared, 0, MIB);
            assert_eq!(trader.depot.place(sent).await.unwrap().0, 0);
        }
    }
}

#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
async fn large_messages_pass_an_ordinary_user_s_memlock_limit(route: Route) {
    // The first server calls the second, so that both ends of one connection are under the limit.
    let limited = ["prlimit", "--memlock=8388608"];
    let server = route.remote_under(&limited, nobody()).await;
    let other = route.remote_under(&limited, nobody()).await;
    let trader = Trader::connect(&server.address).await;
    trader.client.echo(1, 48 * MIB).await.unwrap();
    trader.depot.relay(&other.address, 48 * MIB).await.unwrap();
    keep_everything(&trader, Source::Heap, 12, MIB).await;
    assert!(server.process.usage().pinned <= 8 * MIB as u64);
}
