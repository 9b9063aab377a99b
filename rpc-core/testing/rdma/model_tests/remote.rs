//! Loans and regions on the strict model.

use std::sync::Arc;

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::*;
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Action, Lend, OneSided, RemoteKey, Ticket, Work};
use crate::transport::rdma::data_path::loans::MAX_LOANS;
use crate::transport::rdma::data_path::packet::{Kind, Note};
use crate::transport::rdma::traffic::{ALL_RIGHTS, pattern, pooled, zeroed_region};

const LARGE: usize = 64 << 10;

fn users_pool() -> Pool {
    Pool::new(256 * MIB)
}

/// Waits for the registration, if the bytes need one.
fn lent(fabric: &Fabric, link: &mut ModelLink, bytes: &Bytes) -> Ticket {
    let tickets = (0..2).map(|_| {
        let lend = link.lend(bytes);
        fabric.settle();
        lend
    });
    match tickets
        .into_iter()
        .find(|lend| !matches!(lend, Lend::Later))
    {
        Some(Lend::Lent(ticket)) => ticket,
        other => panic!("the link said {other:?}"),
    }
}

fn copied(links: &[ModelLink; 2]) -> [usize; 2] {
    links
        .each_ref()
        .map(|link| link.counters().bytes_copied as usize)
}

fn forge_note(fabric: &Fabric, to: &ModelLink, note: Note, slice: &[u8]) {
    let len = (size_of::<Note>() + slice.len()) as u16;
    fabric.forge(to, &[[0, len].as_bytes(), note.as_bytes(), slice].concat());
}

/// Lends each buffer from the first side to the second, which keeps them all.
fn hand_over(fabric: &Fabric, links: &mut [ModelLink; 2], buffers: &[Bytes]) -> [Traffic; 2] {
    let mut traffic = Traffic::lending(buffers);
    finish(fabric, links, &mut traffic);
    traffic
}

#[test]
fn loans_and_work_on_regions_end_well_on_any_device_and_leave_every_pool_whole() {
    let (mut kept, mut refused) = (0, 0);
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let counts = [(); 2].map(|()| rng.choice([0, 40]).unwrap());
        let fabric = Fabric::new(seed, random_cards(rng));
        let mut drivers = drivers(seed, &fabric, counts);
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
        let mut pools = Vec::new();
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
            pools.push((link.pool().unwrap(), link));
        }
        let pools = Vec::from_iter(pools.into_iter().map(|(pool, _link)| pool));
        fabric.settle();
        assert!(pools.iter().chain([&pool]).all(|pool| pool.in_use() == 0));
        drop((pools, pool));
        assert_eq!(
            [fabric.pinned(0), fabric.pinned(1), fabric.queue_pairs()],
            [0; 3]
        );
    }
    assert!(kept > 1000 && refused > 1000, "{kept} and {refused}");
}

#[test]
fn on_every_card_pooled_bytes_are_not_copied_and_heap_bytes_are_copied_once() {
    for card in CARDS {
        let (fabric, mut links) = connect(0, [card; 2]);
        let heap = pattern(&mut Rng::with_seed(0), 3 * MIB);
        let own = pooled(&links[0].pool().unwrap(), &heap);
        let users = pooled(&users_pool(), &heap);
        for (bytes, sum) in [(own, 0), (users, 0), (heap, 3 * MIB)] {
            let [_, fetcher] = hand_over(&fabric, &mut links, &[bytes]);
            assert_eq!(fetcher.bulk.kept.len(), 1);
            assert_eq!(copied(&links), [sum, 0], "{}", card.name);
        }
        assert!(fabric.open_keys(0).is_empty());
        assert!(fabric.open_keys(1).is_empty());
    }
}

#[test]
fn on_every_card_a_pooled_page_goes_in_the_packet_of_its_ticket_and_is_not_copied_by_the_sender() {
    for card in CARDS {
        let (fabric, mut links) = connect(0, [card; 2]);
        let page = pooled(&users_pool(), &[7; 4096]);
        let before = links[0].counters().packets;
        let [_, fetcher] = hand_over(&fabric, &mut links, &[page]);
        assert_eq!(fetcher.bulk.kept.len(), 1);
        assert_eq!(copied(&links), [0, 4096]);
        assert_eq!(links[0].counters().packets, before + 1, "{}", card.name);
        assert_eq!(fabric.queue_pairs(), 2);
    }
}

#[test]
fn an_application_that_keeps_every_buffer_holds_only_half_of_the_pool() {
    let mut cards = defaults();
    cards[1].memlock = Some(8 * MIB);
    let (fabric, mut links) = connect(0, cards);
    let buffers = vec![pattern(&mut Rng::with_seed(0), MIB / 4); 20];
    let [_, fetcher] = hand_over(&fabric, &mut links, &buffers);
    assert_eq!(fetcher.bulk.kept.len(), 20);
    assert_eq!(links[1].pool().unwrap().in_use(), 2 * MIB);
    assert_eq!(copied(&links)[1], 3 * MIB);
}

#[test]
fn a_side_that_can_register_nothing_refuses_to_lend_and_still_fetches() {
    let mut cards = defaults();
    cards[1].memlock = Some(MIB);
    let (fabric, mut links) = connect(0, cards);
    let heap = pattern(&mut Rng::with_seed(0), MIB);
    for bytes in [&heap, &pooled(&users_pool(), &heap)] {
        assert!(matches!(links[1].lend(bytes), Lend::Refused));
    }
    assert_eq!(
        links[1].expose(&zeroed_region(&users_pool(), MIB), Access::READ),
        None
    );
    let [_, fetcher] = hand_over(&fabric, &mut links, &[heap]);
    assert_eq!(fetcher.bulk.kept.len(), 1);
}

#[test]
fn memory_that_the_device_refuses_leaves_a_message_to_frames() {
    let (fabric, mut links) = connect(0, defaults());
    fabric.refuse_regions();
    let bytes = pooled(&users_pool(), &[1; LARGE]);
    let [lender, _] = hand_over(&fabric, &mut links, &[bytes]);
    assert_eq!(lender.bulk.refused, 1);
}

#[test]
fn without_further_lanes_loans_go_in_slices_and_work_on_regions_fails_alone() {
    for turned in [false, true] {
        let (fabric, mut links) = connect(0, defaults());
        fabric.refuse_lanes();
        if turned {
            links.reverse();
        }
        let bytes = pooled(&users_pool(), &[1; LARGE]);
        let [_, fetcher] = hand_over(&fabric, &mut links, &[bytes]);
        assert_eq!((fetcher.bulk.kept.len(), copied(&links)), (1, [0, LARGE]));

        let (memory, key) = exposed(&fabric, &mut links, ALL_RIGHTS);
        links[1].submit(write_one(key, 0));
        links[1].flush().unwrap();
        assert!(matches!(
            links[1].receive(),
            Ok(LinkEvent::Completed(0, Err(_)))
        ));
        assert_eq!(links[0].expose(&memory, ALL_RIGHTS), None);
    }
}

#[test]
fn a_link_is_connecting_from_its_first_large_loan_until_the_lane_is_open_or_refused() {
    for is_refused in [false, true] {
        let (fabric, mut links) = connect(0, defaults());
        if is_refused {
            fabric.refuse_lanes();
        }
        let connecting = |links: &[ModelLink; 2]| links.each_ref().map(Link::is_connecting);
        assert_eq!(connecting(&links), [false; 2]);
        let ticket = lent(&fabric, &mut links[0], &pooled(&users_pool(), &[1; LARGE]));
        assert_eq!(connecting(&links), [true, false]);
        links[1].fetch(ticket, LARGE, None).unwrap();
        hand_over(&fabric, &mut links, &[vec![1; LARGE].into()]);
        assert_eq!(connecting(&links), [false; 2]);
    }
}

/// Whether a refreshed link reports work, after which it is flushed as at a heartbeat.
fn is_busy(link: &mut ModelLink) -> bool {
    link.refresh();
    let is_busy = matches!(link.receive(), Ok(LinkEvent::Busy));
    link.flush().unwrap();
    is_busy
}

#[test]
fn a_link_is_busy_for_as_long_as_it_registers_memory_for_a_loan() {
    let (fabric, mut links) = connect(0, defaults());
    hand_over(&fabric, &mut links, &[vec![1; LARGE].into()]);
    let ticket = lent(&fabric, &mut links[0], &vec![1; 8 * MIB].into());
    let taker = &mut links[1];
    assert!(!is_busy(taker));
    taker.fetch(ticket, 8 * MIB, Some(1)).unwrap();
    taker.flush().unwrap();
    assert_eq!([(); 5].map(|()| is_busy(taker)), [true; 5]);
    fabric.settle();
    let later = [(); 4].map(|()| is_busy(taker));
    assert_eq!(later[2..], [false; 2], "it is the lender's turn");
}

#[test]
fn a_lent_buffer_is_held_until_it_is_declined_or_the_link_is_gone() {
    let (fabric, mut links) = connect(0, defaults());
    let pool = users_pool();
    let block = || pool.alloc(LARGE).unwrap().freeze();
    let [first, _second] = [(); 2].map(|()| lent(&fabric, &mut links[0], &block()));
    assert_eq!(pool.in_use(), 2 * LARGE);
    links[1].fetch(first, LARGE, None).unwrap();
    finish(&fabric, &mut links, &mut Default::default());
    assert_eq!(pool.in_use(), LARGE);
    drop(links);
    fabric.settle();
    assert_eq!(pool.in_use(), 0);
}

#[test]
fn a_loan_of_another_length_than_its_ticket_says_ends_the_link_and_gives_no_bytes() {
    let (fabric, mut links) = connect(0, defaults());
    let ticket = lent(&fabric, &mut links[0], &vec![1; LARGE].into());
    links[1].fetch(ticket, LARGE + 1, Some(1)).unwrap();
    let failed = (0..20).find_map(|turn| {
        fabric.settle();
        Traffic::default().turn(&mut links[turn % 2]).err()
    });
    assert!(failed.unwrap().message().contains("more than was lent"));
}

#[test]
fn a_note_that_makes_no_sense_ends_the_link() {
    // Loan 1 is on offer.
    for (kind, number, value, slice, words) in [
        (Kind::Pull, 2, 1, &[][..], "not lent"),
        (Kind::Decline, 0, 0, &[], "not lent"),
        (Kind::Pull, 1, 0, &[], "more than was lent"),
        (Kind::Pull, 1, u32::MAX, &[], "more than was lent"),
        (Kind::Slice, 1, 0, &[1], "not asked for"),
        (Kind::Slice, 1, u32::MAX, &[1], "false length"),
        (Kind::Slice, 1, 1, &[1, 2], "more than it had lent"),
        (Kind::NoLane, 0, 0, &[], "named a lane"),
        (Kind::NoLane, 4, 0, &[], "named a lane"),
    ] {
        let (fabric, [mut link, _peer]) = connect(0, defaults());
        lent(&fabric, &mut link, &vec![1; LARGE].into());
        forge_note(&fabric, &link, Note::new(kind, number, value), slice);
        let message = failure(&fabric, &mut link);
        assert!(message.contains(words), "{kind:?}: {message}");
    }
}

#[test]
fn loans_are_limited_on_both_sides() {
    let (fabric, [mut lender, mut peer]) = connect(0, defaults());
    let bytes = pooled(&users_pool(), &[1; LARGE]);
    (0..MAX_LOANS).for_each(|_| _ = lent(&fabric, &mut lender, &bytes));
    assert!(matches!(lender.lend(&bytes), Lend::Later));
    let refused = (0..1000).find_map(|number| peer.fetch([number; 3], LARGE, Some(number)).err());
    assert!(refused.unwrap().message().contains("more buffers"));

    lent(&fabric, &mut peer, &vec![1; 8 * MIB].into());
    assert!(matches!(peer.lend(&bytes), Lend::Later));
}

/// A region of the first side's, which the second has the key to.
fn exposed(
    fabric: &Fabric,
    links: &mut [ModelLink; 2],
    access: Access,
) -> (Arc<Exposed>, RemoteKey) {
    let memory = zeroed_region(&users_pool(), 64);
    let key = links[0].expose(&memory, access).unwrap();
    finish(fabric, links, &mut Default::default());
    (memory, key)
}

fn write_one(key: RemoteKey, offset: usize) -> Work {
    Work {
        token: offset as u64,
        key,
        offset,
        action: Action::Write {
            data: vec![1].into(),
            immediate: None,
        },
    }
}

fn contents(memory: &Exposed) -> [u8; 64] {
    let mut bytes = [0; 64];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn on_every_card_a_write_has_landed_when_it_completes_and_needs_no_cpu_of_the_owners() {
    for (seed, card) in (0..).zip(CARDS.repeat(4)) {
        let (fabric, mut links) = connect(seed, [card; 2]);
        let (memory, key) = exposed(&fabric, &mut links, Access::WRITE);
        links[1].submit(write_one(key, 0));
        links[1].flush().unwrap();
        while !matches!(links[1].receive().unwrap(), LinkEvent::Completed(_, Ok(_))) {
            fabric.step();
        }
        assert_eq!(contents(&memory)[0], 1, "{}", card.name);
    }
}

#[test]
fn a_peer_reaches_neither_another_peers_region_nor_beyond_its_own_nor_with_other_rights() {
    for card in CARDS {
        let (fabric, mut theirs) = connect(0, [card; 2]);
        let (private, [address, _]) = exposed(&fabric, &mut theirs, Access::WRITE);
        let stolen = *fabric.open_keys(0).last().unwrap();
        for (access, offset, steals) in [
            (Access::WRITE, 0, true),
            (Access::WRITE, 64, false),
            (Access::READ, 0, false),
        ] {
            let mut links = connect_again(&fabric);
            let (memory, mut key) = exposed(&fabric, &mut links, access);
            if steals {
                forge_note(&fabric, &links[1], Note::new(Kind::Key, 9, stolen), &[]);
                key = [address, 9];
            }
            links[1].submit(write_one(key, offset));
            assert!(failure(&fabric, &mut links[1]).contains("access"));
            assert_eq!([contents(&memory), contents(&private)], [[0; 64]; 2]);
        }
    }
}

#[test]
fn a_batch_is_one_doorbell_and_an_unexposed_region_is_out_of_reach() {
    let (fabric, mut links) = connect(0, defaults());
    let (memory, key) = exposed(&fabric, &mut links, ALL_RIGHTS);
    let before = links[1].counters().doorbells;
    (0..64).for_each(|offset| links[1].submit(write_one(key, offset)));
    links[1].flush().unwrap();
    fabric.settle();
    while !matches!(links[1].receive().unwrap(), LinkEvent::Idle) {}
    assert_eq!(links[1].counters().doorbells, before + 1);
    assert_eq!(contents(&memory), [1; 64]);

    links[0].unexpose(key);
    assert_eq!(Arc::strong_count(&memory), 2);
    fabric.settle();
    assert_eq!(Arc::strong_count(&memory), 1);
    links[1].submit(write_one(key, 0));
    assert!(failure(&fabric, &mut links[1]).contains("access"));
}
