//! The data path on the strict model.

mod cards;
mod groups;
mod regions;
mod remote;

use std::task::{Context, Poll, Waker};

use fastrand::Rng;

use super::model::profile::*;
use super::model::{Fabric, ModelLink};
use crate::protocol::Wire;
use crate::transport::rdma::traffic::Traffic;
use crate::transport::{Link, LinkEvent};

const MIB: usize = 1 << 20;
fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

fn defaults() -> [Profile; 2] {
    [BNXT_RE; 2]
}

/// Two cards that can be connected, on hosts with any settings.
fn random_cards(rng: &mut Rng) -> [Profile; 2] {
    let is_iwarp = rng.choice(CARDS).unwrap().is_iwarp;
    let fitting = Vec::from_iter(CARDS.into_iter().filter(|it| it.is_iwarp == is_iwarp));
    [(); 2].map(|()| {
        let card = *rng.choice(&fitting).unwrap();
        Profile {
            depths: [(); 2].map(|()| rng.choice([4, 5, 8, 13, 32, 32, 100]).unwrap()),
            inline: rng.choice([0, card.inline, card.inline]).unwrap(),
            reads: rng.choice([1, 2, card.reads]).unwrap(),
            memlock: rng
                .choice([Some(2 * MIB), Some(8 * MIB), None, None])
                .unwrap(),
            ..card
        }
    })
}

fn connect(seed: u64, cards: [Profile; 2]) -> (Fabric, [ModelLink; 2]) {
    let fabric = Fabric::new(seed, cards);
    let links = connect_again(&fabric);
    (fabric, links)
}

fn connect_again(fabric: &Fabric) -> [ModelLink; 2] {
    let mut links = fabric.try_connect().unwrap();
    for link in &mut links {
        assert!(link.poll_proven(&mut context()).is_pending());
    }
    fabric.settle();
    for link in &mut links {
        let proven = link.poll_proven(&mut context());
        assert!(matches!(proven, Poll::Ready(Ok(()))));
        Traffic::default().turn(link).unwrap();
    }
    links
}

/// Moves both sides until nothing more happens.
fn finish(fabric: &Fabric, links: &mut [ModelLink; 2], traffic: &mut [Traffic; 2]) {
    loop {
        let mut woken = false;
        for (link, traffic) in links.iter_mut().zip(&mut *traffic) {
            link.refresh();
            traffic.turn(link).unwrap();
            woken |= link.poll_wake(&mut context()).is_ready();
        }
        if !fabric.step() && !woken {
            return assert!(traffic.iter().all(Traffic::is_done));
        }
        fabric.settle();
    }
}

/// Moves one side until it fails, and says why it did.
fn failure(fabric: &Fabric, link: &mut ModelLink) -> String {
    let failed = (0..10).find_map(|_| {
        fabric.settle();
        Traffic::default().turn(link).err()
    });
    failed.expect("it should have failed").message().into()
}

/// A side that spins at random and then parks, after which only a wake-up moves it.
struct Driver {
    link: ModelLink,
    traffic: Traffic,
    parked: bool,
}

impl Driver {
    /// Returns false if it stays asleep.
    fn step(&mut self, rng: &mut Rng) -> bool {
        let Self { link, traffic, .. } = self;
        let woken = link.poll_wake(&mut context()).is_ready();
        self.parked &= !woken;
        if self.parked {
            return false;
        }
        match rng.u8(..12) {
            0..4 => _ = traffic.append(link),
            4..8 => _ = traffic.receive(link).unwrap(),
            8..11 => link.flush().unwrap(),
            _ => {
                link.arm().unwrap();
                traffic.turn(link).unwrap();
                self.parked = true;
            }
        }
        true
    }
}

fn drivers(seed: u64, fabric: &Fabric, counts: [usize; 2]) -> [Driver; 2] {
    let links = connect_again(fabric);
    let mut traffic = Traffic::pair(seed, counts, links[0].max_frame()).into_iter();
    links.map(|link| Driver {
        link,
        traffic: traffic.next().unwrap(),
        parked: false,
    })
}

/// Runs the fabric and every link, each at its own pace, until all is still.
fn run(seed: u64, rng: &mut Rng, fabric: &Fabric, drivers: &mut [Driver]) {
    let paces = Vec::from_iter((0..=drivers.len()).map(|_| rng.choice([1, 2, 20]).unwrap()));
    for _ in 0..200_000 {
        let mut moved = false;
        for (actor, pace) in paces.iter().enumerate() {
            for _ in 0..rng.usize(1..=*pace) {
                moved |= match drivers.get_mut(actor) {
                    Some(driver) => driver.step(rng),
                    None => fabric.step(),
                };
            }
        }
        if rng.u8(..) == 0 {
            moved = true;
            fabric.pass_time();
        }
        if !moved {
            return;
        }
    }
    panic!("seed {seed}: the links never fall silent");
}

#[test]
fn every_frame_arrives_in_order_and_then_the_link_falls_silent() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let counts = [(); 2].map(|()| rng.choice([0, 3, 200, 200]).unwrap());
        let fabric = Fabric::new(seed, random_cards(rng));
        let mut drivers = drivers(seed, &fabric, counts);
        run(seed, rng, &fabric, &mut drivers);
        let done = drivers.iter().all(|driver| driver.traffic.is_done());
        assert!(done, "seed {seed}: both sides sleep with frames left");
    }
}

#[test]
fn the_last_packets_of_a_dropped_link_are_received_before_the_error() {
    for seed in 0..30 {
        let (fabric, [mut leaver, mut link]) = connect(seed, defaults());
        let [mut sent, mut read] = Traffic::pair(seed, [15, 100], link.max_frame());
        sent.turn(&mut leaver).unwrap();
        // Its packets are still in its send queue.
        drop(leaver);
        fabric.settle();

        // It goes on sending, and stops at the first error, whichever call gives it.
        let failed = (0..100).any(|_| {
            read.append(&mut link);
            let flushed = link.flush();
            fabric.settle();
            flushed.is_err() || read.receive(&mut link).is_err()
        });
        assert!(failed, "seed {seed}: the end went unnoticed");
        assert!(read.expected.is_empty(), "seed {seed}: frames were lost");
    }
}

/// Makes `rounds` exchanges of `batch` small frames each way, and returns what each side counted
/// as packets, inline sends, doorbells and signalled sends.
fn echo(card: Profile, rounds: usize, batch: usize) -> [[u64; 4]; 2] {
    let (fabric, mut links) = connect(0, [card; 2]);
    let before = links.each_ref().map(Link::counters);
    for _ in 0..rounds {
        for (from, to) in [(0, 1), (1, 0)] {
            Traffic::small(batch, 0).turn(&mut links[from]).unwrap();
            fabric.settle();
            // The receiver flushes before it has an answer, as when a handler is spawned.
            let mut traffic = Traffic::small(0, batch);
            traffic.turn(&mut links[to]).unwrap();
            assert!(traffic.is_done());
        }
    }
    [0, 1].map(|side| {
        let (now, before) = (links[side].counters(), before[side]);
        [
            now.packets - before.packets,
            now.inline_sends - before.inline_sends,
            now.doorbells - before.doorbells,
            now.signalled_sends - before.signalled_sends,
        ]
    })
}

#[test]
fn a_lone_small_call_is_one_inline_send_and_one_doorbell_each_way() {
    for card in [MLX5, BNXT_RE] {
        assert_eq!(echo(card, 400, 1), [[400, 400, 400, 50]; 2]);
    }
}

#[test]
fn with_no_shared_queue_the_credit_of_lone_calls_still_rides_on_them() {
    for seed in 0..20 {
        let (fabric, mut links) = connect(seed, [IRDMA_ROCE; 2]);
        let mut rng = Rng::with_seed(seed);
        let mut call = |links: &mut [ModelLink; 2]| {
            for link in links {
                link.refresh();
                while Traffic::small(0, 1).receive(link).unwrap() {}
                // A handler may run in place, or after a flush.
                if rng.bool() {
                    link.flush().unwrap();
                }
                assert!(link.append_alone(&[48, 0], &[7; 48]));
                link.flush().unwrap();
                fabric.settle();
            }
        };
        // These pay for the probe.
        (0..3).for_each(|_| call(&mut links));
        let before = links.each_ref().map(|link| link.counters().packets);
        (0..100).for_each(|_| call(&mut links));
        let after = links.each_ref().map(|link| link.counters().packets);
        assert_eq!(after, before.map(|it| it + 100), "seed {seed}");
    }
}

#[test]
fn frames_share_a_packet_and_packets_share_a_doorbell() {
    for (batch, expected) in [(15, 1), (64, 4)] {
        for [packets, _, doorbells, _] in echo(MLX5, 40, batch) {
            assert_eq!([packets, doorbells], [40 * expected; 2]);
        }
    }
    // Once credit runs low, packets are filled.
    for [packets, _, doorbells, _] in echo(MLX5, 1, 1000) {
        assert!(
            packets < 24 && doorbells < packets,
            "{packets}, {doorbells}"
        );
    }
}

#[test]
fn a_peer_that_does_not_read_gets_no_more_than_it_has_room_for() {
    let (fabric, [mut sender, mut reader]) = connect(0, defaults());
    let [mut sent, mut read] = Traffic::pair(0, [1000, 0], sender.max_frame());
    for _ in 0..20 {
        sent.turn(&mut sender).unwrap();
        fabric.settle();
    }
    let depth = BNXT_RE.depths[1];
    assert_eq!(sender.counters().packets, u64::from(depth) - 1);
    assert!(!sent.append(&mut sender));

    sender.arm().unwrap();
    while sender.poll_wake(&mut context()).is_ready() {
        sender.arm().unwrap();
        sent.turn(&mut sender).unwrap();
    }
    read.turn(&mut reader).unwrap();
    fabric.settle();
    assert!(sender.poll_wake(&mut context()).is_ready());
    while sent.receive(&mut sender).unwrap() {}
    assert!(sent.append(&mut sender));
}

#[test]
fn a_refused_post_ends_the_link_and_nothing_is_sent_twice() {
    let (fabric, [mut sender, mut reader]) = connect(0, defaults());
    let frames = (0..5).map(|number| vec![number; 5000]);
    let (mut sent, mut read) = (Traffic::default(), Traffic::default());
    sent.unsent.extend(frames.clone());
    read.expected.extend(frames.take(2));

    fabric.refuse_sends_after(&sender, 2);
    assert!(sent.turn(&mut sender).is_err());
    fabric.refuse_sends_after(&sender, usize::MAX);
    assert!(sender.flush().is_err());
    fabric.settle();
    read.turn(&mut reader).unwrap();
    assert!(read.is_done());
}

#[test]
fn a_send_to_a_peer_that_is_gone_wakes_the_link_with_an_error() {
    let (fabric, [mut link, peer]) = connect(0, defaults());
    drop(peer);
    fabric.settle();
    while link.poll_wake(&mut context()).is_ready() {}
    link.arm().unwrap();
    Traffic::small(1, 0).turn(&mut link).unwrap();
    fabric.settle();
    assert!(link.poll_wake(&mut context()).is_ready());
    let status = Traffic::default().turn(&mut link).unwrap_err();
    assert!(status.message().contains("does not answer"));
}

#[test]
fn a_malformed_packet_is_an_error() {
    for (packet, words) in [
        (&[][..], "too short"),
        (&[0, 0, 0], "too short"),
        (&[2, 0, 0, 0], "granted 2 credits"),
        (&[255, 255, 0, 0, 1], "granted 65535 credits"),
        (&[0, 0, 4, 0, 0, 0, 0], "too short"),
        (&[0, 0, 2, 0, 1, 0], "malformed note"),
        (&[0, 0, 9, 0, 99, 0, 0, 0, 0, 0, 0, 0, 0], "malformed note"),
    ] {
        let (fabric, [mut link, _peer]) = connect(0, defaults());
        assert!(matches!(link.receive(), Ok(LinkEvent::Idle)));
        fabric.forge(&link, packet);
        fabric.settle();
        let status = link.receive().unwrap_err();
        assert!(status.message().contains(words), "{status}");
    }
}
