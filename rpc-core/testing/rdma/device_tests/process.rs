//! Tests that need a process of their own. Each runs itself again, as the child.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use ringcall_test_support::{in_own_process, rerun};
use rustix::process::{Resource, Rlimit, geteuid, setrlimit};

use super::*;
use crate::transport::rdma::traffic::pooled;

#[tokio::test]
async fn a_killed_peer_wakes_an_idle_link_with_an_error() {
    let options = RdmaOptions::new();
    let Some(mut command) = rerun(&[]) else {
        let listener = Server::new(&options, ends()).unwrap();
        let bytes = listener
            .invitation()
            .encode()
            .into_iter()
            .map(|it| it.to_string());
        println!("invitation {}", bytes.collect::<Vec<_>>().join(" "));
        let mut link = listener.join().await.unwrap();
        // It waits for a frame that never comes, or for the parent's end.
        return drive(&mut link, Traffic::small(1, 1)).await.unwrap();
    };
    let mut server = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.as_mut().unwrap()).lines();
    let numbers = lines.find_map(|line| Some(line.ok()?.split_once("invitation ")?.1.to_owned()));
    let bytes: Vec<u8> = numbers.unwrap().split(' ').flat_map(str::parse).collect();
    let invitation = Invitation::decode(&bytes).unwrap();
    let client = Client::new(&options, ends(), true).unwrap();
    let mut link = client.join(&invitation).await.unwrap();
    drive(&mut link, Traffic::small(0, 1)).await.unwrap();

    server.kill().unwrap();
    server.wait().unwrap();
    assert_fails(drive(&mut link, Traffic::small(0, 1)).await, "closed");
}

fn limit_memlock(bytes: u64) {
    let (current, maximum) = (Some(bytes), Some(bytes));
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
    if geteuid().is_root() {
        // SAFETY: the call has no preconditions. Root ignores the limit, so become nobody.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
    }
}

#[tokio::test]
async fn a_used_up_pool_names_the_memlock_limit_and_stops_no_fetch_or_connection() {
    if !in_own_process(&[]) {
        return;
    }
    limit_memlock(8 << 20);
    let options = RdmaOptions::new();
    let mut links = connect(&options, &options).await;
    let pool = links[0].pool().unwrap();
    let held = [(); 4].map(|()| pooled(&pool, &vec![1; (1 << 20) - 100]));
    let status = assert_fails(pool.alloc(1 << 20), "limit is 8192 KiB");
    assert!(status.message().contains("ulimit -l"), "{status}");

    let buffers = [held[0].clone(), vec![2; 1 << 20].into()];
    let [lender, fetcher] = remote::hand_over(&mut links, &buffers).await;
    assert_eq!((fetcher.bulk.kept.len(), lender.bulk.refused), (1, 1));
    ping_pong(&mut connect(&options, &options).await, 1).await;
}

#[tokio::test]
async fn a_low_memlock_limit_is_named_with_the_need_and_the_cure() {
    if !in_own_process(&[]) {
        return;
    }
    limit_memlock(128 << 10);
    let server = Server::new(&RdmaOptions::new(), ends()).unwrap();
    let invitation = server.invitation();
    let client = Client::new(&RdmaOptions::new(), ends(), true).unwrap();
    let status = assert_fails(client.join(&invitation).await, "cannot register 132 KiB");
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.message().contains("limit is 128 KiB"), "{status}");
    assert!(status.message().contains("ulimit -l"), "{status}");
}

fn descriptors() -> BTreeSet<String> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect()
}

fn pinned() -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmPin:"));
    line.unwrap().to_owned()
}

fn inherited() -> String {
    let listing = Command::new("ls").arg("/proc/self/fd").output().unwrap();
    String::from_utf8(listing.stdout).unwrap()
}

#[tokio::test]
async fn children_inherit_no_descriptor_and_harm_no_transfer() {
    if !in_own_process(&[]) {
        return;
    }
    let before = inherited();
    let _listener = Server::new(&RdmaOptions::new(), ends()).unwrap();
    let [mut client, mut server] = connect(&RdmaOptions::new(), &RdmaOptions::new()).await;
    assert_eq!(inherited(), before);
    exchange(&mut client, &mut server, 100).await;
}

#[tokio::test]
async fn closed_links_and_abandoned_set_ups_leave_nothing_behind() {
    if !in_own_process(&[]) {
        return;
    }
    let options = RdmaOptions::new();
    let unpinned = pinned();
    let until = async |condition: &dyn Fn() -> bool| {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    // A device stays open once it has been used. A group's channel closes before it unpins.
    connect(&options, &options).await;
    until(&|| pinned() == unpinned).await;
    let before = descriptors();
    for polls in 0..12 {
        // It closes with two lanes.
        let buffers = [vec![1; 100_000].into()];
        remote::hand_over(&mut connect(&options, &options).await, &buffers).await;
        let listener = Server::new(&options, ends()).unwrap();
        let client = Client::new(&options, ends(), true).unwrap();
        let invitation = listener.invitation();
        let give_up = async {
            for _ in 0..polls {
                tokio::task::yield_now().await;
            }
        };
        tokio::select! {
            _ = async { tokio::join!(client.join(&invitation), listener.join()) } => {}
            () = give_up => {}
        }
    }
    until(&|| pinned() == unpinned && descriptors() == before).await;
}
