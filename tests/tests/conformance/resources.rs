//! CPU time, descriptors and memory.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use ringcall::Spin;
use ringcall_tests::probe::descriptors_of_a_child;
use ringcall_tests::process::{Process, Usage};
use ringcall_tests::role::{Role, Settings};
use rustix::process::getpid;

use crate::harness::{Client, HOUR, KIB, MIB, RIG, Route, isolated, on_a_thread, until};

on_every_transport!(
    an_idle_connection_uses_under_a_hundredth_of_a_core,
    children_inherit_no_descriptor_and_harm_no_transfer,
    closed_connections_leave_nothing_at_either_end,
);

on_any_transport!(spinning_costs_little_when_both_ends_share_one_core);

on!(back_off [shm: Shm, tcp: Tcp] [spinning_all_but_stops_when_both_ends_share_one_core]);

async fn an_idle_connection_uses_under_a_hundredth_of_a_core(route: Route) {
    const WINDOW: Duration = Duration::from_secs(2);
    let defaults = Settings {
        // An emulated heartbeat takes milliseconds, so the other transports show what those cost.
        keepalive: route.is_emulated().then_some(HOUR),
        ..Settings::default()
    };
    let server = route.remote(defaults).await;
    let client = Process::start(&[RIG], Role::Client, &server.address, defaults);
    let client = client.await.unwrap();
    // The first window may hold the end of the set-up.
    until(async || {
        let ends = [&server.process, &client];
        let before = ends.map(|end| end.usage().cpu);
        tokio::time::sleep(WINDOW).await;
        let spent = [0, 1].map(|end| ends[end].usage().cpu - before[end]);
        println!("the server and the client used {spent:?}");
        spent.iter().all(|cpu| *cpu < WINDOW / 100)
    })
    .await;
    let watcher = Client::connect(&server.address).await;
    assert_eq!(watcher.count("unary started").await, 1);
    assert_eq!(watcher.count("unary dropped").await, 0);
}

async fn children_inherit_no_descriptor_and_harm_no_transfer(route: Route) {
    // While another test sets up UCX, its descriptors can be inherited.
    if !isolated(&[]).await {
        return;
    }
    // Whatever started the tests may have left descriptors open, which every child inherits.
    let inherited = on_a_thread(descriptors_of_a_child).await.unwrap();
    let ours = ["socket", "memfd", "anon_inode", "infiniband", "pipe", "shm"];
    let is_ours = |target: &String| ours.iter().any(|kind| target.contains(kind));
    let (_server, client) = route.pair().await;
    let children = async {
        for _ in 0..3 {
            let here = on_a_thread(descriptors_of_a_child).await.unwrap();
            let there = client.probe.descriptors_of_a_child().await.unwrap();
            let mut leaked = here.iter().chain(&there);
            let leaked = leaked.find(|target| is_ours(target) && !inherited.contains(target));
            assert_eq!(leaked, None);
        }
    };
    tokio::join!(children, client.call_every_way(16, 256 * KIB));
}

async fn closed_connections_leave_nothing_at_either_end(route: Route) {
    // glibc learns to keep blocks as large as those of a UCX worker, unless a threshold is set.
    let settings: &[&str] = match route {
        Route::Ucx => &[
            "MALLOC_MMAP_THRESHOLD_=65536",
            "MALLOC_TRIM_THRESHOLD_=65536",
        ],
        _ => &[],
    };
    if !isolated(settings).await {
        return;
    }
    // Under emulation an RDMA connection takes a thousand times as long to make.
    let connections = match route {
        _ if route.is_emulated() => 80,
        // A UCX worker takes milliseconds.
        Route::Ucx => 500,
        _ => 10_000,
    };
    // An unoptimised TLS handshake is slow too.
    #[cfg(feature = "tls")]
    let connections =
        ringcall_tests::tls::switched_on().map_or(connections, |_| connections.min(1000));
    let (server, client) = route.pair().await;
    client.ping().await;
    let usage = || [Usage::of(getpid()), server.process.usage()];
    let descriptors = || usage().map(|usage| usage.descriptors);
    let at_first = descriptors();
    let churn = async |count| {
        let visit = async |_| Client::connect(&server.address).await.ping().await;
        stream::iter(0..count).for_each_concurrent(8, visit).await;
        until(async || {
            descriptors()
                .iter()
                .zip(at_first)
                .all(|(now, then)| *now <= then)
        })
        .await;
    };
    churn(connections / 10).await;
    // The connection that is left is busy at the end, and RDMA may give a busy one more buffers.
    for _ in 0..300 {
        client.ping().await;
    }
    let warm = usage();
    churn(connections).await;
    // RDMA's shared buffers go back after some seconds, as the connection that is left uses them.
    until(async || {
        client.ping().await;
        (usage().iter().zip(&warm)).all(|(after, before)| after.pinned <= before.pinned)
    })
    .await;
    for (before, after) in warm.into_iter().zip(usage()) {
        // The allocator keeps some of what is freed.
        let allowed = before.memory + 2 * MIB as u64;
        assert!(after.memory <= allowed, "{before:?} {after:?}");
    }
}

/// Like `isolated`. No thread takes the core by waking, so one that spins keeps its peer waiting.
async fn on_one_core() -> bool {
    let core = rustix::thread::sched_getcpu().to_string();
    isolated(&["taskset", "--cpu-list", &core, "chrt", "--batch", "0"]).await
}

async fn spinning_costs_little_when_both_ends_share_one_core(route: Route) {
    if !on_one_core().await {
        return;
    }
    let cpu_time = async |spin| {
        let settings = Settings {
            spin,
            ..Settings::default()
        };
        let (server, client) = route.pair_with(settings, settings).await;
        let used = || Usage::of(getpid()).cpu + server.process.usage().cpu;
        let before = used();
        for _ in 0..150 {
            client.ping().await;
        }
        used() - before
    };
    // An end that spins while its peer waits for the core burns a whole time slice on each call.
    let (parking, adaptive) = (cpu_time(Spin::Never).await, cpu_time(Spin::Adaptive).await);
    let allowed = 4 * parking + Duration::from_millis(100);
    assert!(adaptive <= allowed, "{adaptive:?} against {parking:?}");
}

async fn spinning_all_but_stops_when_both_ends_share_one_core(route: Route) {
    const CALLS: u64 = 400;
    if !on_one_core().await {
        return;
    }
    let settings = Settings {
        workers: 0,
        ..Settings::default()
    };
    let test = async move {
        let (_server, client) = route.pair_with(settings, settings).await;
        for _ in 0..CALLS {
            client.ping().await;
            // The poller gets the turns that it needs to park.
            for _ in 0..4 {
                tokio::task::yield_now().await;
            }
        }
        client.channel.counters().parks
    };
    // The connection parks after each reply. A caller that spins in vain wakes it, so it parks twice.
    let parks = on_a_thread(move || settings.runtime().block_on(test)).await;
    assert!(parks <= CALLS * 5 / 4, "{parks} parks in {CALLS} calls");
}
