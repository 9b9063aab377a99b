//! Loans and regions on a device.

use std::task::Poll;

use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::memory::{Access, Pool};
use crate::protocol::{Action, Lend, OneSided, Wire, Work};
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

async fn links_with_memory_windows() -> [DeviceLink; 2] {
    let links = connect(&RdmaOptions::new(), &RdmaOptions::new()).await;
    assert!(
        links[0].nic().has_memory_windows(),
        "the device has no type 2B windows"
    );
    links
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
        assert!(side.bulk.refused == 0 && !side.bulk.kept.is_empty());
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
    assert_eq!(pool.in_use(), 0);
}

#[tokio::test]
async fn loans_go_both_ways_beside_frames_and_every_buffer_comes_back() {
    lend_both_ways(links_with_memory_windows().await, 100).await;
}

#[tokio::test]
async fn reads_writes_notifications_and_the_devices_atomics_keep_their_order() {
    // No CPU touches these words. Soft-RoCE spoils an atomic if it sends a packet again.
    let patient = RdmaOptions::new()
        .ack_timeout(Duration::from_secs(30))
        .unwrap();
    let mut links = connect(&patient, &patient).await;
    links.iter_mut().for_each(DeviceLink::force_atomics);
    use_regions_both_ways(links, 300).await;
}

#[tokio::test]
async fn a_window_is_bound_again_and_again_and_pooled_bytes_are_never_copied() {
    let mut links = links_with_memory_windows().await;
    let pool = links[0].pool().unwrap();
    let rng = &mut Rng::with_seed(3);
    // That is more often than a memory window has keys.
    for _ in 0..300 {
        let kept = hand_over(&mut links, &[pooled(&pool, &pattern(rng, 2000))]).await;
        assert_eq!(kept[1].bulk.kept.len(), 1);
        drop(kept);
        finish(&mut links, &mut Default::default(), || pool.in_use() == 0).await;
    }
    assert!(links.iter().all(|link| link.counters().bytes_copied == 0));
}

#[tokio::test]
async fn a_ticket_is_no_good_on_another_connection_or_after_its_release() {
    let mut links = links_with_memory_windows().await;
    let pool = Pool::new(1 << 20);
    let Lend::Lent(ticket) = links[0].lend(&pooled(&pool, &[1; 4000])) else {
        panic!("the loan was refused");
    };
    ping_pong(&mut links, 1).await;
    let [_lender, mut stranger] = connect(&RdmaOptions::new(), &RdmaOptions::new()).await;
    stranger.fetch(ticket, 4000, Some(1)).unwrap();
    assert_fails(
        drive(&mut stranger, Traffic::small(0, 1)).await,
        "not opened",
    );

    links[1].fetch(ticket, 4000, None).unwrap();
    finish(&mut links, &mut Default::default(), || pool.in_use() == 0).await;
    links[1].fetch(ticket, 4000, Some(1)).unwrap();
    assert_fails(
        drive(&mut links[1], Traffic::small(0, 1)).await,
        "not opened",
    );
}

#[tokio::test]
async fn the_device_refuses_a_write_to_a_region_that_is_only_for_reading() {
    let mut links = links_with_memory_windows().await;
    let memory = zeroed_region(&links[0].pool().unwrap(), 64);
    let key = links[0].expose(&memory, Access::READ).unwrap();
    ping_pong(&mut links, 1).await;
    let action = Action::Write {
        data: vec![1; 8].into(),
        immediate: None,
    };
    links[1].submit(Work {
        token: 1,
        key,
        offset: 0,
        action,
    });
    assert_fails(
        drive(&mut links[1], Traffic::small(0, 1)).await,
        "not opened",
    );
    let mut word = [9; 8];
    memory.read(0, &mut word).unwrap();
    assert_eq!(word, [0; 8]);
}

#[tokio::test]
async fn a_read_that_reaches_beyond_a_loan_is_refused() {
    for (before, len) in [(0, 4001), (1, 4000)] {
        let mut links = links_with_memory_windows().await;
        let bytes = pooled(&links[0].pool().unwrap(), &[1; 4000]);
        let Lend::Lent(mut ticket) = links[0].lend(&bytes) else {
            panic!("the loan was refused");
        };
        ping_pong(&mut links, 1).await;
        ticket[0] -= before;
        links[1].fetch(ticket, len, Some(1)).unwrap();
        // If the read succeeds, this panics over a buffer that it does not expect.
        let driven = drive(&mut links[1], Traffic::small(0, 1)).await;
        assert_fails(driven, "not opened");
    }
}
