//! Many links that share queues and buffers.

use super::*;
use crate::transport::Sign;
use crate::transport::rdma::traffic::pooled;
use crate::types::Code;

fn call(fabric: &Fabric, links: &mut [ModelLink; 2]) {
    finish(fabric, links, &mut [(); 2].map(|()| Traffic::small(1, 1)));
}

fn connect_many(fabric: &Fabric, count: usize) -> Vec<[ModelLink; 2]> {
    (0..count).map(|_| connect_again(fabric)).collect()
}

#[test]
fn links_that_share_a_group_each_get_their_own_frames_and_loans_and_wake_ups() {
    for seed in 0..30 {
        let rng = &mut Rng::with_seed(seed);
        let fabric = Fabric::new(seed, random_cards(rng));
        let (pool, mut all) = (crate::memory::Pool::new(256 * MIB), Vec::new());
        for pair in 0..6 {
            let counts = [(); 2].map(|()| rng.choice([0, 3, 100]).unwrap());
            let [mut client, mut server] = drivers(seed + pair, &fabric, counts);
            (client.traffic.bulk).lend_some(&mut server.traffic.bulk, rng, &pool, 4);
            all.extend([client, server]);
        }
        // One goes in mid-stream, and harms no other.
        for _ in 0..200 {
            all.iter_mut().for_each(|driver| _ = driver.step(rng));
            fabric.step();
        }
        all.truncate(10);
        run(seed, rng, &fabric, &mut all);
        assert!(all.iter().all(|it| it.traffic.is_done()), "seed {seed}");
    }
}

#[test]
fn a_connection_that_the_memlock_limit_has_no_room_for_is_refused_with_the_remedy() {
    let memlock = Some(MIB);
    let fabric = Fabric::new(0, [Profile { memlock, ..MANA }; 2]);
    let mut all = Vec::new();
    let refused = loop {
        match fabric.try_connect() {
            Ok(links) => all.push(links),
            Err(status) => break status,
        }
    };
    assert_eq!(refused.code(), Code::ResourceExhausted);
    assert!(refused.message().contains("ulimit -l"), "{refused}");
    all.iter_mut().for_each(|links| call(&fabric, links));
}

#[test]
fn links_that_are_not_read_hold_up_no_other_and_their_buffers_are_given_back_afterwards() {
    for card in [MLX5, IRDMA_ROCE] {
        let fabric = Fabric::new(0, [card; 2]);
        let mut all = connect_many(&fabric, 9);
        let mut spared = all.pop().unwrap();
        let at_first = [0, 1].map(|side| fabric.pinned(side));
        let mut floods = Vec::from_iter((0..8).map(|seed| Traffic::pair(seed, [400, 0], 8000)));
        for _ in 0..20 {
            for (links, flood) in all.iter_mut().zip(&mut floods) {
                flood[0].turn(&mut links[0]).unwrap();
            }
            call(&fabric, &mut spared);
        }
        (all.iter_mut().zip(&mut floods)).for_each(|(links, flood)| finish(&fabric, links, flood));
        assert!(fabric.pinned(1) > at_first[1]);

        // These stand for heartbeats.
        all.push(spared);
        for _ in 0..60 {
            fabric.pass_time();
            all.iter_mut().for_each(|links| call(&fabric, links));
        }
        for side in [0, 1] {
            let (now, then) = (fabric.pinned(side), at_first[side]);
            assert!(now <= then + then / 4, "{}: {now}, {then}", card.name);
        }
    }
}

#[test]
fn stalled_peers_that_hold_every_send_buffer_hold_up_no_other_link() {
    for (seed, card) in (0..).zip(CARDS) {
        // With this limit the group gets no more buffers than it needs.
        let memlock = Some(3 * MIB / 2);
        let fabric = Fabric::new(seed, [Profile { memlock, ..card }; 2]);
        let mut all = connect_many(&fabric, 25);
        let mut spared = all.pop().unwrap();
        let large = |count| {
            let [mut sender, mut reader] = <[Traffic; 2]>::default();
            sender.unsent = vec![vec![9; 8000]; count].into();
            reader.expected = sender.unsent.clone();
            [sender, reader]
        };
        let mut floods = Vec::from_iter(all.iter().map(|_| large(40)));
        for (links, flood) in all.iter_mut().zip(&mut floods) {
            // This returns the probe's credit.
            let greeting = &mut [Traffic::small(0, 1), Traffic::small(1, 0)];
            finish(&fabric, links, greeting);
            fabric.stall(&links[0], true);
            flood[0].turn(&mut links[0]).unwrap();
            fabric.settle();
        }
        let group = &spared[0].handle().seat.group;
        assert_eq!(group.with(|state| state.buffers.free), 0, "{}", card.name);
        finish(
            &fabric,
            &mut spared,
            &mut Traffic::pair(seed, [200; 2], 8000),
        );
        for (links, flood) in all.iter_mut().zip(&mut floods) {
            fabric.stall(&links[0], false);
            finish(&fabric, links, flood);
            // The reader gives its last buffers back at its next look, as before it parks.
            call(&fabric, links);
        }
    }
}

#[test]
fn the_receives_of_peers_that_die_in_mid_packet_come_back_and_that_of_a_slow_one_is_left() {
    let fabric = Fabric::new(0, [MLX5; 2]);
    let [mut busy, mut slow] = [(); 2].map(|()| connect_again(&fabric));
    let group = busy[1].handle().seat.group.clone();
    let has_skipped = || group.with(|state| state.receives.has_skipped());
    let at_first = fabric.pinned(1);
    let dying = connect_again(&fabric);
    assert!(fabric.begin_packet(&slow[1]));
    // It stands for so many that they take every receive, and no completion tells of it.
    while fabric.begin_packet(&dying[1]) {}
    drop(dying);
    fabric.settle();
    for _ in 0..3 {
        fabric.pass_time();
        finish(&fabric, &mut busy, &mut Traffic::pair(0, [50; 2], 8000));
    }
    assert!(has_skipped());
    // The first packet ends the one that was begun, and the second is newer than all the lost.
    (0..2).for_each(|_| call(&fabric, &mut slow));
    fabric.pass_time();
    assert!(!has_skipped());
    for _ in 0..100 {
        fabric.pass_time();
        call(&fabric, &mut busy);
    }
    assert!(fabric.pinned(1) <= at_first + at_first / 4);
}

#[test]
fn a_peer_that_ignores_its_credits_ends_only_its_own_link() {
    let (fabric, [_client, mut link]) = connect(0, defaults());
    let mut other = connect_again(&fabric);
    for _ in 0..100 {
        fabric.forge(&link, &[0; 4]);
        call(&fabric, &mut other);
    }
    assert!(failure(&fabric, &mut link).contains("no credit"));
}

#[test]
fn a_sweep_over_many_quiet_links_polls_once_and_finds_the_one_that_has_a_packet() {
    let fabric = Fabric::new(0, defaults());
    let mut all = connect_many(&fabric, 20);
    let signs = Vec::from_iter(all.iter().map(|[_, server]| {
        let mut sign = Sign::None;
        server.sign(&mut sign);
        sign
    }));
    let sweep = || {
        let is_set = |at: &usize| matches!(&signs[*at], Sign::Shared(it) if it.is_set());
        Vec::from_iter((0..signs.len()).filter(is_set))
    };
    assert!(sweep().is_empty());
    let [before, _] = fabric.polls_and_events(&all[0][1]);
    (0..10).for_each(|_| assert!(sweep().is_empty()));
    assert_eq!(fabric.polls_and_events(&all[0][1])[0], before + 10);

    all.iter_mut().for_each(|[_, server]| server.disarm());
    Traffic::small(1, 0).turn(&mut all[7][0]).unwrap();
    fabric.settle();
    assert_eq!([sweep(), sweep()][1], [7]);
}

#[test]
fn a_link_that_spins_beside_a_parked_one_raises_few_events_and_the_parked_one_is_still_woken() {
    let (fabric, [mut caller, mut parked]) = connect(0, defaults());
    let mut hot = connect_again(&fabric);
    hot.iter_mut().for_each(Link::disarm);
    parked.arm().unwrap();
    while parked.poll_wake(&mut context()).is_ready() {}
    let [_, before] = fabric.polls_and_events(&parked);
    for _ in 0..200 {
        for (from, to) in [(0, 1), (1, 0)] {
            (0..20).for_each(|_| _ = hot[to].receive());
            Traffic::small(1, 0).turn(&mut hot[from]).unwrap();
            fabric.settle_quickly();
            Traffic::small(0, 1).turn(&mut hot[to]).unwrap();
        }
    }
    let [_, after] = fabric.polls_and_events(&parked);
    assert!(after - before < 20, "{before}, {after}");

    // The spinner stops without a word.
    Traffic::small(1, 0).turn(&mut caller).unwrap();
    fabric.settle();
    assert!(parked.poll_wake(&mut context()).is_ready());
}

#[test]
fn registration_and_tear_down_are_left_to_another_thread() {
    let (fabric, mut links) = connect(0, defaults());
    let before = fabric.pinned(0);
    let pool = links[0].pool().unwrap();
    links[0].lend(&pooled(&pool, &vec![1; MIB]));
    drop(links);
    assert_eq!([fabric.pinned(0), fabric.queue_pairs()], [before, 2]);
    fabric.settle();
    assert_eq!(fabric.queue_pairs(), 0);
}

mod full {
    use super::*;

    #[test]
    fn with_or_without_a_shared_queue_the_usual_memlock_limit_holds_two_hundred_connections() {
        for card in [MLX5, SOFT_IWARP] {
            let memlock = Some(8 * MIB);
            let fabric = Fabric::new(0, [Profile { memlock, ..card }; 2]);
            for links in &mut connect_many(&fabric, 200) {
                call(&fabric, links);
            }
        }
    }
}
