//! Loans and regions on the strict model.

use std::sync::Arc;

use bytes::Bytes;

use super::*;
use crate::memory::{Access, Pool};
use crate::protocol::{Action, Lend, OneSided, Ticket, Work};
use crate::transport::rdma::data_path::memory_windows::MAX_LOANS;
use crate::transport::rdma::traffic::{ALL_RIGHTS, pattern, pooled, zeroed_region};

const MIB: usize = 1 << 20;

fn users_pool() -> Pool {
    Pool::new(256 * MIB)
}

fn with(change: impl Fn(&mut Device)) -> (Fabric, [ModelLink; 2]) {
    let mut devices = defaults();
    devices.iter_mut().for_each(change);
    connect(0, devices)
}

fn lent(link: &mut ModelLink, bytes: &Bytes) -> Ticket {
    match link.lend(bytes) {
        Lend::Lent(ticket) => ticket,
        other => panic!("the link said {other:?}"),
    }
}

/// Moves both sides until nothing more happens.
fn finish(fabric: &Fabric, links: &mut [ModelLink; 2], traffic: &mut [Traffic; 2]) {
    loop {
        for (link, traffic) in links.iter_mut().zip(&mut *traffic) {
            traffic.turn(link).unwrap();
        }
        if !fabric.step() {
            return assert!(traffic.iter().all(Traffic::is_done));
        }
        fabric.settle();
    }
}

/// Lends each buffer from the first side to the second, which keeps them all.
fn hand_over(fabric: &Fabric, links: &mut [ModelLink; 2], buffers: &[Bytes]) -> [Traffic; 2] {
    let mut traffic = Traffic::lending(buffers);
    finish(fabric, links, &mut traffic);
    traffic
}

/// Moves one side until it fails, and says why it did.
fn failure(fabric: &Fabric, link: &mut ModelLink) -> String {
    let failed = (0..10).find_map(|_| {
        fabric.settle();
        Traffic::default().turn(link).err()
    });
    failed.expect("it should have failed").message().into()
}

#[test]
fn loans_and_work_on_regions_end_well_on_any_device_and_leave_every_pool_whole() {
    let (mut kept, mut refused) = (0, 0);
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let counts = [(); 2].map(|()| rng.choice([0, 40]).unwrap());
        let (fabric, mut drivers) = drivers(seed, rng, counts);
        let pool = users_pool();
        for side in [[0, 1], [1, 0]] {
            let [this, peer] = drivers.get_disjoint_mut(side).unwrap();
            let atomics = this.link.has_atomics();
            let (this, peer) = (&mut this.traffic.bulk, &mut peer.traffic.bulk);
            let [loans, actions] = [(); 2].map(|()| rng.choice([0, 10, 80]).unwrap());
            this.lend_some(peer, rng, &pool, loans);
            if actions > 0 {
                this.expose(peer, rng, &pool, actions, atomics);
            }
        }
        run(seed, rng, &fabric, &mut drivers);
        for Driver {
            mut link, traffic, ..
        } in drivers
        {
            assert!(
                traffic.is_done() && !link.is_behind(),
                "seed {seed}: stalled"
            );
            kept += traffic.bulk.kept.len();
            refused += traffic.bulk.refused;
            drop(traffic);
            assert_eq!(link.pool().unwrap().in_use(), 0, "seed {seed}");
        }
        assert_eq!(pool.in_use(), 0, "seed {seed}");
    }
    assert!(kept > 1000 && refused > 1000, "{kept} and {refused}");
}

#[test]
fn pooled_bytes_are_not_copied_and_heap_bytes_are_copied_once() {
    let (fabric, mut links) = with(|_| {});
    let heap = pattern(&mut Rng::with_seed(0), 3 * MIB);
    let own = pooled(&links[0].pool().unwrap(), &heap);
    for (bytes, copied) in [(own, 0), (pooled(&users_pool(), &heap), 0), (heap, 3 * MIB)] {
        let [_, fetcher] = hand_over(&fabric, &mut links, &[bytes]);
        assert_eq!(fetcher.bulk.kept.len(), 1);
        let counted = links.each_ref().map(|link| link.counters().bytes_copied);
        assert_eq!(counted, [copied as u64, 0]);
    }
}

#[test]
fn an_application_that_keeps_every_buffer_holds_only_half_of_the_pool() {
    let mut devices = defaults();
    devices[1].lockable = 4 * MIB;
    let (fabric, mut links) = connect(0, devices);
    let buffers = vec![pattern(&mut Rng::with_seed(0), MIB / 4); 100];
    let [_, fetcher] = hand_over(&fabric, &mut links, &buffers);
    assert_eq!(fetcher.bulk.kept.len(), 100);
    assert_eq!(links[1].pool().unwrap().in_use(), 2 * MIB);
    assert_eq!(links[1].counters().bytes_copied, 23 << 20);
}

#[test]
fn a_side_that_can_register_nothing_refuses_to_lend_and_still_fetches() {
    let mut devices = defaults();
    devices[1].lockable = 0;
    let (fabric, mut links) = connect(0, devices);
    let heap = pattern(&mut Rng::with_seed(0), MIB);
    for bytes in [&heap, &pooled(&users_pool(), &heap)] {
        assert!(matches!(links[1].lend(bytes), Lend::Refused));
    }
    let [_, fetcher] = hand_over(&fabric, &mut links, &[heap]);
    assert_eq!(fetcher.bulk.kept.len(), 1);
}

#[test]
fn what_a_device_lacks_is_left_to_frames() {
    let memory = zeroed_region(&users_pool(), 64);
    let bytes = Bytes::from(vec![1; MIB]);
    let lacks: [fn(&mut Device); 2] = [
        |device| device.memory_windows = 0,
        |device| device.reads = 0,
    ];
    for lack in lacks {
        let (_fabric, [mut link, _]) = with(lack);
        assert_eq!(link.lend_threshold(), usize::MAX);
        assert!(matches!(link.lend(&bytes), Lend::Refused));
        assert_eq!(link.expose(&memory, Access::READ), None);
    }
    let (_fabric, [mut link, _]) =
        with(|device| (device.atomics, device.memory_windows) = (Atomics::None, 1));
    assert_eq!(link.expose(&memory, ALL_RIGHTS), None);
    assert!(link.expose(&memory, Access::READ | Access::WRITE).is_some());
    assert!(matches!(link.lend(&bytes), Lend::Refused));
}

#[test]
fn a_lent_buffer_is_held_until_its_invalidation_has_completed_or_the_link_is_gone() {
    let (fabric, [mut lender, mut peer]) = with(|_| {});
    let pool = users_pool();
    let [first, _second] = [(); 2].map(|()| lent(&mut lender, &pooled(&pool, &[1; 4000])));
    lender.flush().unwrap();
    peer.fetch(first, 4000, None).unwrap();
    peer.flush().unwrap();
    fabric.settle();

    Traffic::default().turn(&mut lender).unwrap();
    assert_eq!(pool.in_use(), 8192);
    fabric.settle();
    Traffic::default().turn(&mut lender).unwrap();
    assert_eq!(pool.in_use(), 4096);
    drop(lender);
    assert_eq!(pool.in_use(), 0);
}

#[test]
fn a_false_or_stale_ticket_ends_the_link() {
    let falsify: [fn(&mut Ticket, &mut usize); 5] = [
        |_, len| *len += 1,
        |ticket, _| ticket[0] -= 1,
        |ticket, _| ticket[0] = u64::MAX,
        |ticket, _| ticket[1] ^= 1,
        |ticket, _| *ticket = [u64::MAX; 3],
    ];
    let bytes = Bytes::from(vec![1; MIB]);
    for falsify in falsify {
        let (fabric, [mut lender, mut peer]) = with(|_| {});
        let (mut ticket, mut len) = (lent(&mut lender, &bytes), bytes.len());
        lender.flush().unwrap();
        fabric.settle();
        falsify(&mut ticket, &mut len);
        peer.fetch(ticket, len, Some(1)).unwrap();
        assert!(failure(&fabric, &mut peer).contains("access"));
    }

    let (fabric, mut links) = with(|_| {});
    let stale = lent(&mut links[0], &bytes);
    links[1].fetch(stale, MIB, None).unwrap();
    finish(&fabric, &mut links, &mut Default::default());
    // The same memory window now shows the same address.
    assert_eq!(lent(&mut links[0], &bytes)[0], stale[0]);
    finish(&fabric, &mut links, &mut Default::default());
    links[1].fetch(stale, MIB, Some(1)).unwrap();
    assert!(failure(&fabric, &mut links[1]).contains("access"));
}

#[test]
fn a_release_of_what_is_not_on_loan_ends_the_link_and_frees_nothing() {
    // Memory window 0 is a region, and 1 a loan.
    for numbers in [&[0][..], &[2], &[u16::MAX], &[1, 1]] {
        let (fabric, [mut link, _peer]) = with(|_| {});
        let pool = users_pool();
        link.expose(&zeroed_region(&pool, 4096), ALL_RIGHTS)
            .unwrap();
        lent(&mut link, &pooled(&pool, &[1; 4000]));
        let words = [&[0, numbers.len() as u16], numbers].concat();
        fabric.forge(
            0,
            &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())),
        );
        assert!(failure(&fabric, &mut link).contains("not lent"));
        assert_eq!(pool.in_use(), 8192);
    }
}

#[test]
fn loans_are_limited_on_both_sides() {
    let (_fabric, [mut lender, mut peer]) = with(|_| {});
    let bytes = Bytes::from(vec![1; 2000]);
    for token in 0..MAX_LOANS as u64 {
        let wanted = Some(token).filter(|token| token % 2 == 0);
        peer.fetch(lent(&mut lender, &bytes), 2000, wanted).unwrap();
    }
    assert!(matches!(lender.lend(&bytes), Lend::Later));
    let status = peer.fetch([0; 3], 2000, None).unwrap_err();
    assert!(status.message().contains("more buffers"), "{status}");

    lent(&mut peer, &vec![1; 8 * MIB].into());
    assert!(matches!(peer.lend(&bytes), Lend::Later));
}

#[test]
fn a_batch_is_one_doorbell_and_an_unexposed_region_is_out_of_reach() {
    let (fabric, mut links) = with(|_| {});
    let memory = zeroed_region(&users_pool(), 64);
    let key = links[0].expose(&memory, ALL_RIGHTS).unwrap();
    finish(&fabric, &mut links, &mut Default::default());
    let write = |token| Work {
        token,
        key,
        offset: token as usize % 64,
        action: Action::Write {
            data: vec![1].into(),
            immediate: None,
        },
    };
    let before = links[1].counters().doorbells;
    (0..64).for_each(|token| links[1].submit(write(token)));
    links[1].flush().unwrap();
    fabric.settle();
    while !matches!(links[1].receive().unwrap(), LinkEvent::Idle) {}
    assert_eq!(links[1].counters().doorbells, before + 1);
    let mut bytes = [0; 64];
    memory.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [1; 64]);

    links[0].unexpose(key);
    links[0].flush().unwrap();
    assert_eq!(Arc::strong_count(&memory), 2);
    finish(&fabric, &mut links, &mut Default::default());
    assert_eq!(Arc::strong_count(&memory), 1);
    links[1].submit(write(64));
    assert!(failure(&fabric, &mut links[1]).contains("access"));
}
