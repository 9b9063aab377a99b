//! Ordered and one-way calls.

use super::*;
use crate::protocol::credit::SHARE;

static FIRST: Method = Method::new("log", "append", Shape::Unary, "raw").ordered();
static SECOND: Method = Method::new("log", "trim", Shape::Unary, "raw")
    .ordered()
    .one_way();
static NOTE: Method = Method::new("test", "note", Shape::Unary, "raw").one_way();

fn numbered(number: u64) -> Payload {
    let mut parts = message(number).into_parts();
    parts.push_front(Bytes::copy_from_slice(&number.to_le_bytes()));
    parts.into_iter().collect()
}

fn number_in(call: &mut Accepted) -> u64 {
    let bytes = call.message.take().unwrap().into_bytes();
    u64::from_le_bytes(bytes[..8].try_into().unwrap())
}

impl Pair {
    fn answer(&mut self, key: Key) {
        let (server, wire) = self.side(1);
        server.reply(wire, key, &MetadataMap::new(), Payload::default());
    }
}

#[test]
fn ordered_calls_start_in_turn_whatever_their_sizes_and_whichever_are_dropped() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let mut pair = Pair::new(rng.usize(1..20), rng.bool());
        let (mut waiting, mut dropped, mut started) = (Vec::new(), Vec::new(), Vec::new());
        let (mut next, mut running) = (0, None);
        while next < 30 || !waiting.is_empty() || pair.sides[1].calls() > 0 {
            match rng.u8(..12) {
                0 if next < 30 => {
                    let method = rng.choice([&FIRST, &SECOND]).unwrap();
                    waiting.push((next, pair.open(method, Some(numbered(next)))));
                    next += 1;
                }
                1 if rng.u8(..20) == 0 && !waiting.is_empty() => {
                    let (number, key) = waiting.remove(rng.usize(..waiting.len()));
                    pair.sides[0].release(key);
                    dropped.push(number);
                }
                2 => running.take().into_iter().for_each(|key| pair.answer(key)),
                step => _ = pair.step(usize::from(step % 2), rng),
            }
            if let Some(mut call) = pair.accept() {
                assert!(running.replace(call.key).is_none(), "seed {seed}");
                started.push(number_in(&mut call));
            }
            waiting.retain(|(_, key)| pair.sides[0].take_reply(*key).map(Result::unwrap).is_none());
            if next == 30 && waiting.is_empty() {
                pair.settle();
            }
        }
        assert!(started.is_sorted(), "seed {seed}: {started:?}");
        let is_known = |number| started.contains(&number) || dropped.contains(&number);
        assert!((0..30).all(is_known), "seed {seed}");
        pair.sides[1].tidy();
        pair.settle();
        pair.assert_nothing_is_left();
    }
}

#[test]
fn a_server_orders_the_calls_of_a_client_that_does_not_know_to() {
    let mut pair = Pair::new(100, false);
    (0..2).for_each(|_| _ = pair.open(&UNARY, Some(Payload::default())));
    pair.settle();
    let ordered = |_: &Binding| {
        let (replies, is_ordered) = (Arc::default(), true);
        Some(Served {
            replies,
            is_ordered,
        })
    };
    pair.sides[1].resolve(ordered);
    let first = pair.accept().unwrap();
    assert!(pair.accept().is_none());
    pair.answer(first.key);
    assert!(pair.accept().is_some());
}

#[test]
fn one_way_calls_end_unanswered_and_wait_while_their_handlers_hold_every_id() {
    let mut pair = Pair::new(100, false);
    let keys = [(); LIMITS.calls + 1].map(|()| pair.open(&NOTE, Some(Payload::default())));
    pair.settle();
    let ended = keys.map(|key| pair.sides[0].take_reply(key).is_some());
    assert_eq!(ended, [true, true, true, true, false]);
    let first = pair.accept().unwrap();
    pair.answer(first.key);
    pair.settle();
    assert!(
        pair.sides[0]
            .take_reply(keys[LIMITS.calls])
            .unwrap()
            .is_ok()
    );
}

#[test]
fn many_one_way_calls_share_the_frame_that_gives_their_ids_back() {
    let budget = Budget::new(LIMITS.buffered, LIMITS.message);
    let calls = 4096;
    let mut pair = Pair::within(&budget, Limits { calls, ..LIMITS }, 100, false);
    let mut frames = 0;
    for _ in 0..1000 {
        let key = pair.open(&NOTE, Some(Payload::default()));
        pair.settle();
        pair.sides[0].take_reply(key).unwrap().unwrap();
        let call = pair.accept().unwrap();
        pair.answer(call.key);
        frames += pair.sides[1].control.len() + pair.wires[1].frames.len();
    }
    assert!((1..=25).contains(&frames), "{frames}");
}

#[test]
fn a_client_that_is_done_closes_once_the_server_has_its_one_way_calls_which_outlive_that() {
    let mut pair = Pair::new(100, false);
    let keys = [1, 2].map(|number| pair.open(&SECOND, Some(numbered(number))));
    pair.settle();
    for key in keys {
        pair.sides[0].take_reply(key).unwrap().unwrap();
    }
    pair.sides[0].retire();
    assert!(!pair.sides[0].is_spent());
    pair.settle();
    assert!(pair.sides[0].is_spent());

    pair.sides[1].close(&Status::unavailable("closed"));
    for number in [1, 2] {
        let mut call = pair.accept().unwrap();
        assert_eq!(number_in(&mut call), number);
        pair.answer(call.key);
    }
    assert_eq!(pair.sides[1].calls(), 0);
}

#[test]
fn a_lane_that_is_stuck_leaves_ids_for_other_methods() {
    let mut pair = Pair::new(100, false);
    (0..2 * LIMITS.calls).for_each(|_| _ = pair.open(&FIRST, Some(Payload::default())));
    pair.settle();
    assert_eq!(pair.sides[1].calls(), LIMITS.calls / 2);
    let _stuck = pair.accept().unwrap();
    let other = pair.open(&UNARY, Some(Payload::default()));
    pair.settle();
    let call = pair.accept().unwrap();
    pair.answer(call.key);
    pair.settle();
    assert!(pair.sides[0].take_reply(other).unwrap().is_ok());
}

#[test]
fn one_way_requests_stay_in_the_budget_after_their_connection_has_closed() {
    let mut pair = Pair::new(100, false);
    let request = || Some(Payload::copy_from_slice(&[0; 100_000]));
    // The first asks for its memory, and earns the credit on which the second goes.
    pair.open(&NOTE, request());
    pair.settle();
    let first = pair.accept().unwrap();
    pair.answer(first.key);
    pair.open(&NOTE, request());
    pair.settle();

    pair.sides[1].close(&Status::unavailable("closed"));
    assert!((100_000 - SHARE..100_000).contains(&pair.budget.used()));
    let second = pair.accept().unwrap();
    pair.answer(second.key);
    assert_eq!(pair.budget.used(), 0);
}
