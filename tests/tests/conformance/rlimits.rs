//! What a pool needs of its host, and large messages in a process that cannot have it.

use std::fs::File;

use ringcall::Pool;
use ringcall_tests::depot::{DepotClient, Source, check};
use ringcall_tests::role::Settings;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Client, KIB, MIB, Route, isolated, until};

on!([shm: Shm, socket_file: SocketFile, tcp: Tcp] [
    large_messages_pass_while_no_descriptor_is_free,
    large_messages_pass_a_limit_on_the_size_of_files,
]);

fn limit(resource: Resource, most: usize) {
    let current = Some(most as u64);
    let limit = Rlimit {
        current,
        ..getrlimit(resource)
    };
    setrlimit(resource, limit).unwrap();
}

/// Sends a block from the heap and one from the connection's pool, and fetches one of each kind.
async fn trade(client: &Client, size: usize) {
    let depot = DepotClient::from(client.channel.clone());
    client.echo(1, size).await.unwrap();
    let zeros = client.channel.alloc(size).unwrap().freeze();
    client.probe.record_padded("", zeros).await.unwrap();
    for from in Source::ALL {
        check(&depot.make(from, 1, size).await.unwrap(), 1, size).unwrap();
    }
}

async fn large_messages_pass_while_no_descriptor_is_free(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    limit(Resource::Nofile, 256);
    // Each size needs new memory on both sides. Only the first loan needs a second descriptor.
    for (spare, size) in [(0, 20 * KIB), (1, 50 * KIB), (9, 200 * KIB), (0, MIB)] {
        let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        files.truncate(files.len() - spare);
        trade(&client, size).await;
    }
    client.finish_hold("bystander", held).await;

    let depot = DepotClient::from(client.channel.clone());
    until(async || {
        let before = client.channel.counters().bytes_copied;
        depot.make(Source::Shared, 1, MIB).await.unwrap();
        client.channel.counters().bytes_copied - before < 64 * KIB as u64
    })
    .await;
}

async fn large_messages_pass_a_limit_on_the_size_of_files(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    // The server inherits it.
    limit(Resource::Fsize, MIB);
    let (_server, client) = route.pair().await;
    for size in [64 * KIB, 2 * MIB] {
        trade(&client, size).await;
    }
}

#[test]
fn a_limit_too_low_for_the_rings_leads_to_tcp() {
    crate::harness::run(async {
        if !isolated(&[]).await {
            return;
        }
        limit(Resource::Fsize, KIB);
        let server = Settings::default().server(&Default::default());
        let server = server.bind("127.0.0.1:0").await.unwrap();
        let address = server.local_addr().to_string();
        tokio::spawn(server.serve());
        let client = Client::connect(&address).await;
        assert_eq!(client.transport(), ringcall::Transport::Tcp);
        trade(&client, MIB).await;
    });
}

#[test]
fn a_pool_takes_reserved_huge_pages_only_when_asked() {
    crate::harness::run(async {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let output = format!("--output={}", trace.path().display());
        if isolated(&["strace", "--follow-forks", "--trace=memfd_create", &output]).await {
            Pool::new(8 * MIB).alloc(2 * MIB).unwrap();
            Pool::with_huge_pages(8 * MIB).alloc(2 * MIB).unwrap();
            return;
        }
        let calls = std::fs::read_to_string(trace).unwrap();
        let calls = calls.lines().filter(|line| line.contains("memfd_create("));
        let huge: Vec<_> = calls.map(|call| call.contains("MFD_HUGETLB")).collect();
        assert!(huge.starts_with(&[false, true]), "{huge:?}");
    });
}

#[test]
fn a_pool_that_can_make_no_file_keeps_to_its_limit() {
    crate::harness::run(async {
        if !isolated(&[]).await {
            return;
        }
        let pool = Pool::new(MIB);
        // Each size takes a slab of 64 KiB, and then keeps one page of it.
        let _scattered = [64, 128, 256, 512].map(|size| pool.alloc(size).unwrap());
        limit(Resource::Fsize, KIB);
        for _ in 0..2 {
            let held: Vec<_> = std::iter::from_fn(|| pool.alloc(64 * KIB).ok()).collect();
            assert_eq!(held.len(), 15);
        }
    });
}
