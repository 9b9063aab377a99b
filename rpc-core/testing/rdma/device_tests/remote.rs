//! Loans and regions on a device.

use std::task::Poll;

use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::memory::{Access, Pool};
use crate::protocol::{Action, OneSided, Wire, Work};
use crate::transport::rdma::traffic::{pattern, pooled, zeroed_region};

/// Runs both sides until their traffic is done and `settled` holds.
pub(super) async fn finish(
    links: &mut [DeviceLink; 2],
    traffic: &mut [Traffic; 2],
    settled: impl Fn() -> bool,
) {
    poll_fn(|cx| {
        loop {
            let mut woken = false;
            for (link, traffic) in links.iter_mut().zip(&mut *traffic) {
                link.arm().unwrap();
                traffic.turn(link).unwrap();
                woken |= link.poll_wake(cx).is_ready();
            }
            if traffic.iter().all(Traffic::is_done) && settled() {
                return Poll::Ready(());
            } else if !woken {
                return Poll::Pending;
            }
        }
    })
    .await;
}

/// Lends each buffer from the first side to the second, which keeps them all.
pub(super) async fn hand_over(links: &mut [DeviceLink; 2], buffers: &[Bytes]) -> [Traffic; 2] {
    let mut traffic = Traffic::lending(buffers);
    finish(links, &mut traffic, || true).await;
    traffic
}

async fn links() -> [DeviceLink; 2] {
    connect(&RdmaOptions::new(), &RdmaOptions::new()).await
}

/// Lends this many buffers each way, among frames, and waits until the pools have them back.
pub(super) async fn lend_both_ways(mut links: [DeviceLink; 2], loans: usize) {
    let (rng, pool) = (&mut Rng::with_seed(1), Pool::new(256 << 20));
    let mut traffic = Traffic::pair(1, [100; 2], links[0].max_frame());
    let [a, b] = &mut traffic;
    a.bulk.lend_some(&mut b.bulk, rng, &pool, loans);
    b.bulk.lend_some(&mut a.bulk, rng, &pool, loans);
    finish(&mut links, &mut traffic, || pool.in_use() == 0).await;
    for side in &mut traffic {
        assert!(!side.bulk.kept.is_empty());
        side.bulk.kept.clear();
    }
    let devices = links.each_mut().map(|link| link.pool().unwrap());
    let whole = || devices.iter().all(|pool| pool.in_use() == 0);
    finish(&mut links, &mut traffic, whole).await;
}

/// Has each side do this many reads, writes and, if the links have them, atomics on a region of the
/// other's.
pub(super) async fn use_regions_both_ways(mut links: [DeviceLink; 2], actions: usize) {
    let (rng, pool) = (&mut Rng::with_seed(2), Pool::new(256 << 20));
    let mut traffic = Traffic::pair(2, [100; 2], links[0].max_frame());
    let [a, b] = &mut traffic;
    let atomics = links[0].has_atomics();
    a.bulk.expose(&mut b.bulk, rng, &pool, actions, atomics);
    b.bulk.expose(&mut a.bulk, rng, &pool, actions, atomics);
    finish(&mut links, &mut traffic, || true).await;
    assert!(traffic.iter().all(|side| side.bulk.refused == 0));
    drop(links);
    while pool.in_use() > 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

#[tokio::test]
async fn loans_go_both_ways_beside_frames_and_every_buffer_comes_back() {
    lend_both_ways(links().await, 100).await;
}

#[tokio::test]
async fn reads_writes_notifications_and_the_devices_atomics_keep_their_order() {
    // No CPU touches these words. Soft-RoCE spoils an atomic if it sends a packet again.
    let patient = RdmaOptions::new()
        .ack_timeout(Duration::from_secs(30))
        .unwrap();
    let mut links = connect(&patient, &patient).await;
    if !is_iwarp(&links[0]) {
        links.iter_mut().for_each(DeviceLink::force_atomics);
    }
    use_regions_both_ways(links, 300).await;
}

#[tokio::test]
async fn pooled_bytes_are_never_copied_by_the_sender_and_large_ones_not_at_all() {
    let mut links = links().await;
    let (pool, rng) = (links[0].pool().unwrap(), &mut Rng::with_seed(3));
    for len in [4 << 10, 64 << 10, 3 << 20] {
        let kept = hand_over(&mut links, &[pooled(&pool, &pattern(rng, len))]).await;
        assert_eq!(kept[1].bulk.kept.len(), 1);
    }
    let copied = links.map(|link| link.counters().bytes_copied);
    assert_eq!(copied, [0, 4 << 10]);
}

#[tokio::test]
async fn the_device_refuses_a_write_beyond_a_region_or_to_one_that_is_only_for_reading() {
    for (access, offset) in [(Access::READ, 0), (Access::WRITE, 60)] {
        let [mut owner, mut user] = links().await;
        let memory = zeroed_region(&owner.pool().unwrap(), 64);
        user.submit(Work {
            token: 1,
            key: owner.expose(&memory, access).unwrap(),
            offset,
            action: Action::Write {
                data: vec![1; 8].into(),
                immediate: None,
            },
        });
        // If the write succeeds, this panics over a completion that it does not expect.
        let waits = || Traffic::small(0, 1);
        tokio::try_join!(drive(&mut owner, waits()), drive(&mut user, waits())).unwrap_err();
        let mut bytes = [9; 64];
        memory.read(0, &mut bytes).unwrap();
        assert_eq!(bytes, [0; 64]);
    }
}
