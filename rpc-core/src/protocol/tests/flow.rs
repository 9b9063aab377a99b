//! Named scenarios of flow control.

use super::*;
use crate::memory::budget::{Charge, MAX_DEPTH};

const MIB: usize = 1 << 20;

static OTHER: Method = Method::new("test", "other", Shape::Unary, "raw");
static DOWNLOAD: Method = Method::new("test", "download", Shape::ServerStreaming, "raw");

const MANY: Limits = Limits {
    message: MIB,
    calls: 4096,
    ..LIMITS
};

/// The smallest budget, of which each part is 1.5 MiB.
fn tight() -> Budget {
    Budget::new(0, MIB)
}

pub(super) fn take_spare(account: &Account) -> Vec<Charge> {
    let sizes = (8..30).rev().flat_map(|bits| [1 << bits; 4]);
    Vec::from_iter(sizes.filter_map(|size| account.try_charge_spare(size)))
}

fn zeros(len: usize) -> Payload {
    static ZEROS: [u8; MIB] = [0; MIB];
    Bytes::from_static(&ZEROS[..len]).into()
}

impl Pair {
    fn open_at(&mut self, depth: u8, len: usize) -> Key {
        let (client, wire) = self.side(0);
        let urgency = Urgency {
            depth,
            time_left: None,
        };
        (client.open(
            wire,
            &UNARY,
            &MetadataMap::new(),
            Some(&zeros(len)),
            urgency,
        ))
        .unwrap()
    }

    fn accept_all(&mut self) -> Vec<Accepted> {
        self.settle();
        Vec::from_iter(std::iter::from_fn(|| self.accept()))
    }

    fn reply(&mut self, call: &Accepted, len: usize) {
        let (server, wire) = self.side(1);
        server.reply(wire, call.key, &MetadataMap::new(), zeros(len));
    }

    /// Teaches the server that `UNARY` has replies of this size.
    fn warm_up(&mut self, len: usize) {
        let key = self.open_at(0, 0);
        let call = self.accept_all().pop().unwrap();
        self.reply(&call, len);
        self.settle();
        self.sides[0].take_reply(key).unwrap().unwrap();
    }

    /// Sends messages for as long as `side` may, and counts them.
    fn produce(&mut self, side: usize, key: Key, len: usize) -> usize {
        for sent in 0.. {
            // Once to send what waits, and once to ask for window.
            for _ in 0..2 {
                if !self.sides[side].takes_more(key) {
                    self.settle();
                }
            }
            let (sender, wire) = self.side(side);
            if !sender.takes_more(key) {
                return sent;
            }
            (sender.send(wire, key, StreamItem::Message(zeros(len)))).unwrap();
        }
        unreachable!("the loop has no end");
    }
}

#[test]
fn requests_past_the_budget_wait_in_the_client_and_all_arrive() {
    let mut pair = Pair::within(&tight(), MANY, 100, true);
    let keys = Vec::from_iter((0..100).map(|_| pair.open_at(0, MIB / 4)));
    let mut answered = 0;
    while answered < keys.len() {
        let running = pair.accept_all();
        assert!((1..10).contains(&running.len()) && pair.budget.used() <= 8 * MIB);
        running.iter().for_each(|call| pair.reply(call, 0));
        answered += running.len();
    }
    pair.settle();
    assert!((keys.iter()).all(|key| pair.sides[0].take_reply(*key).unwrap().is_ok()));
    pair.assert_nothing_is_left();
}

#[test]
fn a_large_request_need_not_ask_once_one_has_arrived() {
    let mut pair = Pair::within(&Budget::new(usize::MAX, MIB), MANY, 1000, false);
    let rng = &mut Rng::with_seed(0);
    for has_to_ask in [true, false] {
        pair.open_at(0, MIB / 4);
        while pair.step(1, rng) {}
        assert_eq!(pair.accept().is_none(), has_to_ask);
        pair.accept_all();
    }
}

#[test]
fn a_small_call_goes_while_other_connections_fill_the_budget() {
    let budget = tight();
    let greedy = (0..20).map(|_| {
        let mut pair = Pair::within(&budget, MANY, 100, true);
        (0..10).for_each(|_| _ = pair.open_at(0, MIB / 4));
        (0..1000).for_each(|_| _ = pair.open_at(0, 1000));
        pair.settle();
        pair
    });
    let _greedy = Vec::from_iter(greedy);
    let mut healthy = Pair::within(&budget, MANY, 100, true);
    healthy.warm_up(4096);
    healthy.warm_up(4096);
}

#[test]
fn a_nested_call_passes_those_that_fill_the_limits() {
    let limits = Limits { calls: 16, ..MANY };
    for len in [0, MIB / 2] {
        let mut pair = Pair::within(&tight(), limits, 100, true);
        for depth in 0..=MAX_DEPTH {
            (0..40).for_each(|_| _ = pair.open_at(depth, len));
            let started = pair.accept_all();
            assert!(!started.is_empty() && started.iter().all(|call| call.depth == depth));
        }
        let deepest = pair.open_at(MAX_DEPTH + 1, len);
        pair.settle();
        let refused = pair.sides[0].take_reply(deepest).unwrap().unwrap_err();
        assert!(refused.code() == Code::ResourceExhausted && !refused.may_have_run());
    }
}

#[test]
fn large_replies_that_are_not_read_hold_up_only_their_own_method() {
    let mut pair = Pair::within(&Budget::new(usize::MAX, MIB), MANY, 100, true);
    pair.warm_up(MIB);
    let keys = Vec::from_iter((0..100).map(|_| pair.open_at(0, 0)));
    pair.open(&OTHER, Some(zeros(0)));
    let rng = &mut Rng::with_seed(0);
    while pair.step(1, rng) {}
    let mut started = Vec::new();
    while let Some(call) = pair.accept() {
        pair.reply(&call, if call.method == 0 { MIB } else { 0 });
        pair.sides[1].serve_waiting();
        started.push(call.method);
    }
    assert!(started.len() <= 10 && started.contains(&1), "{started:?}");
    pair.sides[1].tidy();
    assert!(pair.sides[1].tidy() > 0, "the client has stalled");

    for _ in &keys {
        (pair.accept_all().iter()).for_each(|call| pair.reply(call, MIB));
    }
    pair.settle();
    assert!((keys.iter()).all(|key| pair.sides[0].take_reply(*key).unwrap().is_ok()));
}

#[test]
fn replies_that_many_clients_do_not_read_stay_within_the_budget() {
    let budget = tight();
    let mut pairs = Vec::from_iter((0..20).map(|_| Pair::within(&budget, MANY, 100, true)));
    pairs.iter_mut().for_each(|pair| pair.warm_up(MIB));
    for pair in &mut pairs {
        pair.open_at(0, 0);
        (pair.accept_all().iter()).for_each(|call| pair.reply(call, MIB));
    }
    assert!((MIB..3 * MIB).contains(&budget.used()));
}

#[test]
fn handlers_that_wait_long_give_up_the_memory_for_their_replies() {
    let mut pair = Pair::within(&tight(), MANY, 100, true);
    pair.warm_up(MIB);
    (0..8).for_each(|_| _ = pair.open_at(0, 0));
    let mut start = |periods| {
        (0..periods).for_each(|_| _ = pair.sides[1].lapse_reservations());
        let rounds = (0..10).map(|_| pair.accept_all().len());
        rounds.sum::<usize>()
    };
    assert_eq!([start(0), start(1), start(1)], [2, 0, 2]);
}

#[test]
fn a_request_that_is_announced_and_never_sent_counts_as_a_stall() {
    let mut pair = Pair::within(&tight(), MANY, 100, false);
    (0..100).for_each(|_| _ = pair.open_at(0, MIB));
    assert_eq!(pair.sides[1].tidy(), 0);
    let rng = &mut Rng::with_seed(0);
    while pair.step(1, rng) {}
    assert_eq!([pair.sides[1].tidy(), pair.sides[1].tidy()], [1, 2]);
    assert!(pair.budget.used() < 3 * MIB);
    pair.settle();
    assert_eq!([pair.sides[1].tidy(), pair.sides[1].tidy()], [0; 2]);
}

#[test]
fn a_late_request_and_then_a_late_reader_are_not_one_stall() {
    let mut pair = Pair::within(&tight(), MANY, 100, false);
    pair.open_at(0, MIB);
    let rng = &mut Rng::with_seed(0);
    while pair.step(1, rng) {}
    assert_eq!([pair.sides[1].tidy(), pair.sides[1].tidy()], [1, 2]);
    let call = pair.accept_all().pop().unwrap();
    pair.reply(&call, MIB);
    assert_eq!([pair.sides[1].tidy(), pair.sides[1].tidy()], [1, 2]);
}

#[test]
fn a_client_that_trickles_is_found_out_only_while_others_wait() {
    let (budget, rng) = (tight(), &mut Rng::with_seed(0));
    let asking = |rng: &mut Rng| {
        let mut pair = Pair::within(&budget, MANY, 1, false);
        pair.open_at(0, MIB);
        while pair.step(1, rng) | pair.step(1, rng) {}
        pair
    };
    // Three frames of at most 4 KiB move in each beat.
    let beats_to_cut = |pair: &mut Pair, seconds, rng: &mut Rng| {
        (1..=35).find(|_| {
            (0..3).for_each(|_| _ = pair.step(1, rng));
            assert_eq!(pair.sides[1].tidy(), 0);
            pair.sides[1].trickles(Duration::from_secs(seconds))
        })
    };
    let mut slow = asking(rng);
    while slow.step(0, rng) {}
    assert_eq!(beats_to_cut(&mut slow, 1, rng), None);
    let _others = [(); 3].map(|()| asking(rng));
    assert_eq!(beats_to_cut(&mut slow, 1, rng), Some(31));
    slow.sides[1].progress = Default::default();
    assert_eq!(beats_to_cut(&mut slow, 60, rng), Some(5));
}

#[test]
fn a_stream_that_nobody_reads_stops_at_its_window_and_goes_on_when_it_is_read() {
    let mut pair = Pair::new(100, true);
    let key = pair.open(&BOTH_WAYS, None);
    let sent = pair.produce(0, key, MIB / 16);
    assert!((WINDOW..WINDOW + MIB / 4).contains(&(sent * MIB / 16)));
    let call = pair.accept().unwrap();
    while pair.sides[1].take_message(call.key).is_some() {}
    assert!(pair.produce(0, key, MIB / 16) >= sent / 2);
}

#[test]
fn unread_streams_take_bounded_memory_and_any_of_them_can_be_read() {
    for size in [1000, MIB] {
        let mut pair = Pair::within(&Budget::new(usize::MAX, MIB), MANY, 100, true);
        let keys = Vec::from_iter((0..100).map(|_| pair.open(&DOWNLOAD, Some(zeros(0)))));
        let calls = pair.accept_all();
        let sent = calls.iter().map(|call| {
            let (server, wire) = pair.side(1);
            (server.send_headers(wire, call.key, &MetadataMap::new())).unwrap();
            pair.produce(1, call.key, size) * size
        });
        assert!(sent.sum::<usize>() < 40 * MIB);
        for _ in 0..3 {
            while pair.sides[0].take_message(keys[99]).is_some() {}
            assert!(pair.produce(1, calls[99].key, size) > 0);
        }
    }
}

#[test]
fn uploads_that_are_not_read_wait_and_any_of_them_can_be_read() {
    let mut pair = Pair::within(&tight(), MANY, 100, true);
    let keys = Vec::from_iter((0..100).map(|_| pair.open(&BOTH_WAYS, None)));
    let calls = pair.accept_all();
    assert_eq!(calls.len(), keys.len());
    keys.iter().for_each(|key| _ = pair.produce(0, *key, MIB));
    assert!(pair.budget.used() < 4 * MIB);
    for call in calls.iter().rev() {
        assert!(pair.sides[1].take_message(call.key).is_none());
        pair.settle();
        let message = pair.sides[1].take_message(call.key).unwrap().unwrap();
        assert_eq!(message.unwrap().len(), MIB);
    }
}

#[test]
fn uploads_that_fill_the_budget_by_being_open_still_move() {
    let mut pair = Pair::within(&tight(), MANY, 100, true);
    let keys = Vec::from_iter((0..1000).map(|_| pair.open(&BOTH_WAYS, None)));
    let calls = pair.accept_all();
    assert!(calls.len() < keys.len());
    let _spare = take_spare(&pair.sides[1].account);
    pair.produce(0, keys[0], MIB / 32);
    assert!(pair.sides[1].take_message(calls[0].key).is_none());
    pair.settle();
    assert!(pair.sides[1].take_message(calls[0].key).is_some());
    assert_eq!(pair.sides[1].waiting.promised, 0);
}

#[test]
fn a_stream_asks_for_no_more_window_than_its_connection_allows_a_message() {
    let mut pair = Pair::within(&tight(), MANY, 100, true);
    pair.open(&DOWNLOAD, Some(zeros(0)));
    pair.settle();
    let elsewhere = Arc::<ReplySize>::default();
    elsewhere.note(64 * MIB);
    pair.sides[1].resolve(|_| served(elsewhere.clone()));
    let call = pair.accept().unwrap();
    assert!(pair.produce(1, call.key, MIB) > 0);
}

#[test]
fn calls_start_in_order_until_one_is_given_up_and_a_patient_one_is_not_starved() {
    let mut pair = Pair::within(&tight(), MANY, 100, false);
    let keys = Vec::from_iter((0..40).map(|len| pair.open_at(0, len)));
    pair.settle();
    let next = |pair: &mut Pair| pair.accept().unwrap().message.unwrap().len();
    assert_eq!([next(&mut pair), next(&mut pair)], [0, 1]);
    pair.sides[0].release(keys[2]);
    pair.settle();
    assert_eq!([next(&mut pair), next(&mut pair)], [39, 38]);
    pair.sides[0].release(keys[4]);
    pair.settle();
    assert!((0..8).any(|_| next(&mut pair) == 3));
}

#[test]
fn a_client_gives_a_free_id_to_its_newest_call_once_one_is_given_up() {
    let mut pair = Pair::within(&tight(), Limits { calls: 1, ..MANY }, 100, false);
    let keys = Vec::from_iter((0..10).map(|len| pair.open_at(0, len)));
    let mut order = Vec::new();
    for round in 0..4 {
        let call = pair.accept_all().pop().unwrap();
        if round == 1 {
            pair.sides[0].release(keys[2]);
        }
        pair.reply(&call, 0);
        order.push(call.message.unwrap().len());
    }
    assert_eq!(order, [0, 1, 9, 8]);
}
