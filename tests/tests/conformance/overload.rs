//! A server that is asked for more than it has stays up, and stays within its memory.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use ringcall::{Bytes, Code, Status};
use ringcall_tests::mirror::{Blob, Order};
use ringcall_tests::process::Process;
use ringcall_tests::role::{Role, Settings};

use crate::harness::{Client, KIB, MIB, RIG, Route, assert_mentions, connect, failure};

on_every_transport!(
    a_cycle_of_nested_calls_ends_at_ten_times_the_limits,
    replies_beyond_the_budget_are_not_thrown_away,
);

on_any_transport!(
    a_healthy_client_is_served_beside_stopped_slow_and_greedy_ones,
    many_clients_keep_a_server_within_its_budget,
    a_connection_keeps_its_share_of_max_calls,
);

on!(full [
    shm: Shm,
    tcp: Tcp,
    #[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
    rdma: Rdma
] [
    a_healthy_client_is_served_beside_a_hundred_others,
    a_thousand_clients_keep_a_server_within_its_budget,
]);

#[ringcall::service]
trait Replica {
    /// Passes the value on `hops` times, and returns it.
    async fn put(&self, hops: u8, value: Bytes) -> Result<Bytes, Status>;
}

#[derive(Clone, Default)]
struct Node(Arc<OnceLock<ReplicaClient>>);

impl Replica for Node {
    async fn put(&self, hops: u8, value: Bytes) -> Result<Bytes, Status> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        match hops {
            0 => Ok(value),
            _ => self.0.get().unwrap().put(hops - 1, value).await,
        }
    }
}

async fn a_cycle_of_nested_calls_ends_at_ten_times_the_limits(route: Route) {
    const CALLS: usize = 4;
    let nodes = [(); 3].map(|()| Node::default());
    let servers = join_all(nodes.iter().map(|node| {
        route.local(|server| {
            let server = server.max_calls_per_connection(CALLS);
            let server = server.max_message_size(MIB).max_buffered_bytes(0);
            server.add_service(ReplicaServer::new(node.clone()))
        })
    }));
    let servers = servers.await;
    for (node, next) in nodes.iter().zip(servers.iter().cycle().skip(1)) {
        let next = connect(&next.address).await.unwrap();
        node.0.get_or_init(|| next.into());
    }
    // The least budget has room for three of the large values. Each put comes round to its start.
    let large = if route.is_emulated() { KIB } else { 480 * KIB };
    for size in [32, large] {
        let value = Blob::new(1, size).data;
        let puts = nodes.iter().cycle().take(10 * CALLS * nodes.len());
        let puts = puts.map(|node| node.0.get().unwrap().put(3, value.clone()));
        let replies = try_join_all(puts).await.unwrap();
        assert!(replies.iter().all(|reply| *reply == value));
    }
}

async fn replies_beyond_the_budget_are_not_thrown_away(route: Route) {
    let server = route.local(|server| server.max_message_size(MIB).max_buffered_bytes(0));
    let server = server.await;
    let client = Client::connect(&server.address).await;
    let count = if route.is_emulated() { 20 } else { 200 };
    let reads = (0..count).map(async |_| {
        let reply = client.mirror.make(Order::new(1, MIB / 2)).await?;
        reply.get_ref().check(0, MIB / 2)
    });
    try_join_all(reads).await.unwrap();
}

fn within_64_mib() -> Settings {
    Settings {
        keepalive: None,
        max_message_size: Some(8 * MIB),
        max_buffered_bytes: Some(64 * MIB),
        ..Settings::default()
    }
}

async fn served_beside(route: Route, others: usize) {
    let (server, healthy) = route.pair_with(within_64_mib(), Settings::default()).await;
    let size = if route.is_emulated() { MIB / 8 } else { MIB };
    let crowd = async |count| {
        let role = Role::Greedy(count, size);
        let started = Process::start(&[RIG], role, &server.address, Settings::default());
        started.await.unwrap()
    };
    let (stopped, slow) = (crowd(others / 3).await, crowd(others / 3).await);
    stopped.stop();
    let _greedy = crowd(others - others / 3 * 2).await;
    let dawdle = async {
        loop {
            slow.stop();
            tokio::time::sleep(Duration::from_millis(100)).await;
            slow.resume();
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let calls = async {
        for size in [32, 4 * KIB, 100 * KIB, size] {
            healthy.call_every_way(2, size).await;
        }
    };
    tokio::select! {
        () = calls => {}
        () = dawdle => {}
    }
}

async fn a_healthy_client_is_served_beside_stopped_slow_and_greedy_ones(route: Route) {
    served_beside(route, 3).await;
}

async fn a_healthy_client_is_served_beside_a_hundred_others(route: Route) {
    served_beside(route, 100).await;
}

async fn stays_within_its_budget(route: Route, count: usize) {
    // The cap leaves room for the program itself, and for its threads' stacks.
    let most = 64 * MIB + 256 * KIB * count;
    let cap = format!("--data={}", most + 64 * MIB);
    let server = (route.remote_under(&["prlimit", &cap], within_64_mib())).await;
    Client::connect(&server.address).await.ping().await;
    let before = server.process.usage().peak_memory;
    let mut clients = Vec::new();
    for _ in 0..count {
        clients.push(Client::connect(&server.address).await);
    }
    let largest = if route.is_emulated() { 18 } else { 22 };
    let blob = Blob::new(0, 1 << largest);
    let calls = (0..).zip(clients).map(|(seed, client)| {
        let (mut random, data) = (fastrand::Rng::with_seed(seed), blob.data.clone());
        tokio::spawn(async move {
            for _ in 0..3 {
                let size = random.usize(..data.len()) >> random.u32(..largest).saturating_sub(4);
                let padding = data.slice(..size);
                let (made, ()) = tokio::try_join!(
                    client.mirror.make(Order::new(1, size)),
                    client.probe.record_padded("", padding),
                )?;
                assert_eq!(made.get_ref().data.len(), size);
            }
            Ok::<_, Status>(client)
        })
    });
    let clients = try_join_all(calls).await.unwrap();
    let failures: Vec<_> = clients.iter().filter_map(|it| it.as_ref().err()).collect();
    assert!(failures.is_empty(), "{failures:#?}");
    let grown = server.process.usage().peak_memory - before;
    println!("the server grew by {} MiB", grown >> 20);
    assert!(grown <= most as u64, "the server grew by {grown} bytes");
}

async fn many_clients_keep_a_server_within_its_budget(route: Route) {
    stays_within_its_budget(route, 100).await;
}

async fn a_thousand_clients_keep_a_server_within_its_budget(route: Route) {
    stays_within_its_budget(route, 1000).await;
}

async fn a_connection_keeps_its_share_of_max_calls(route: Route) {
    let server = route.local(|server| server.max_calls(32)).await;
    let healthy = Client::connect(&server.address).await;
    healthy.ping().await;
    let greedy = Client::connect(&server.address).await;
    let mut held = Vec::new();
    let refused = loop {
        let mut call = greedy.spawn_hold("greedy");
        let started = (server.journal).wait_for("greedy started", held.len() as u64 + 1);
        tokio::select! {
            () = started => held.push(call),
            outcome = &mut call => break failure(outcome.unwrap(), Code::ResourceExhausted),
        }
    };
    assert_mentions(refused.message(), &["max_calls", "32"]);
    assert!(held.len() == 30 && !refused.may_have_run());
    let own = healthy.start_hold("healthy").await;
    healthy.finish_hold("healthy", own).await;
}
