//! Steps a client and a server against each other, over wires that fill up, lend and reorder
//! fetches as a seed says.

mod flow;
mod order;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fastrand::Rng;

use super::window::MAX_WINDOW as WINDOW;
use super::*;
use crate::memory::Payload;
use crate::memory::budget::Budget;
use crate::types::deadline::TimeLeft;
use crate::types::{Code, MetadataMap, Method, Shape};

static UNARY: Method = Method::new("test", "unary", Shape::Unary, "raw");
static BOTH_WAYS: Method = Method::new("test", "both", Shape::Bidirectional, "raw");

const LIMITS: Limits = Limits {
    message: 4 * WINDOW,
    metadata: 8192,
    calls: 4,
    buffered: 64 * WINDOW,
};

struct Accepted {
    call: super::Accepted,
    message: Option<Payload>,
}

impl std::ops::Deref for Accepted {
    type Target = super::Accepted;

    fn deref(&self) -> &Self::Target {
        &self.call
    }
}

#[derive(Default)]
struct TestWire {
    frames: VecDeque<Vec<u8>>,
    capacity: usize,
    lends: bool,
    lent: HashMap<u64, Bytes>,
    offers: u64,
}

impl Wire for TestWire {
    fn max_frame(&self) -> usize {
        4 * MIN_FRAME
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        assert!(header.len() + body.len() <= self.max_frame());
        let room = self.frames.len() < self.capacity;
        self.frames.extend(room.then(|| [header, body].concat()));
        room
    }

    fn lend_threshold(&self) -> usize {
        if self.lends { 2048 } else { usize::MAX }
    }

    fn lend(&mut self, buffer: &Bytes) -> Lend {
        self.offers += 1;
        match self.offers {
            _ if self.lent.len() >= 3 => Lend::Later,
            offer if offer % 4 == 0 => Lend::Refused,
            offer => {
                self.lent.insert(offer, buffer.clone());
                Lend::Lent([offer, 0, 0])
            }
        }
    }
}

/// Index 0 is the client, and 1 the server.
struct Pair {
    sides: [Protocol; 2],
    wires: [TestWire; 2],
    fetching: [Vec<(u64, u64)>; 2],
    budget: Budget,
}

impl Pair {
    fn new(capacity: usize, lends: bool) -> Self {
        let budget = Budget::new(LIMITS.buffered, LIMITS.message);
        Self::within(&budget, LIMITS, capacity, lends)
    }

    fn within(budget: &Budget, limits: Limits, capacity: usize, lends: bool) -> Self {
        Self {
            sides: [
                Protocol::new(Side::Client, limits, Account::of_client()),
                Protocol::new(Side::Server, limits, budget.account(limits.buffered)),
            ],
            wires: [(); 2].map(|()| TestWire {
                capacity,
                lends,
                ..TestWire::default()
            }),
            fetching: Default::default(),
            budget: budget.clone(),
        }
    }

    fn side(&mut self, side: usize) -> (&mut Protocol, &mut TestWire) {
        (&mut self.sides[side], &mut self.wires[side])
    }

    fn open(&mut self, method: &Method, message: Option<Payload>) -> Key {
        let (client, wire) = self.side(0);
        let metadata = MetadataMap::new();
        (client.open(
            wire,
            method,
            &metadata,
            message.as_ref(),
            Urgency::default(),
        ))
        .unwrap()
    }

    fn accept(&mut self) -> Option<Accepted> {
        self.sides[1].resolve(|_| served(Arc::default()));
        let (call, (_, message)) = self.sides[1].next_accepted(true, Instant::now)?;
        Some(Accepted { call, message })
    }

    /// Moves one frame and one fetch toward `to`, and says whether anything moved.
    fn step(&mut self, to: usize, rng: &mut Rng) -> bool {
        let (sender, wire) = self.side(1 - to);
        let mut moved = sender.transmit(wire, Instant::now) | sender.serve_waiting();
        sender.flushed();
        let (receiver, wire) = (&mut self.sides[to], &mut self.wires[1 - to]);
        let fetching = &mut self.fetching[to];
        if !fetching.is_empty() && (wire.frames.is_empty() || rng.u8(..4) == 0) {
            let (loan, token) = fetching.swap_remove(rng.usize(..fetching.len()));
            receiver.fetched(
                token,
                Bytes::copy_from_slice(&wire.lent.remove(&loan).unwrap()),
            );
            moved = true;
        }
        if let Some(frame) = wire.frames.pop_front() {
            receiver.receive(&frame, Instant::now).unwrap();
            moved = true;
        }
        while let Some(([loan, ..], _, token)) = receiver.next_loan() {
            match token {
                Some(token) => fetching.push((loan, token)),
                None => assert!(wire.lent.remove(&loan).is_some()),
            }
        }
        moved
    }

    fn settle(&mut self) {
        let rng = &mut Rng::with_seed(0);
        while self.step(0, rng) | self.step(1, rng) {}
    }

    fn assert_nothing_is_left(&mut self) {
        // The client gives its credit back after a heartbeat in which it has used none.
        (0..2).for_each(|_| _ = self.sides[0].tidy());
        self.settle();
        for (side, wire) in self.sides.iter().zip(&self.wires) {
            assert_eq!(
                (side.calls(), side.waiting.promised, side.waiting.reserved),
                (0, 0, 0)
            );
            assert!(side.credit.is_unused() && side.account.spare() == 0);
            assert!(
                side.call_ids
                    .iter()
                    .all(|id| id.call.is_none() && id.lease.is_none())
            );
            assert!(side.fetches.is_empty() && wire.lent.is_empty());
        }
        assert_eq!(self.budget.used(), 0);
    }
}

fn served(replies: Arc<ReplySize>) -> Option<Served> {
    let is_ordered = false;
    Some(Served {
        replies,
        is_ordered,
    })
}

/// A message of several parts whose bytes and cuts follow from `seed`.
fn message(seed: u64) -> Payload {
    let mut rng = Rng::with_seed(seed);
    let parts = (0..rng.usize(..4)).map(|_| {
        let most = rng.choice([10, 200, 3000, 12_000, 50_000]).unwrap();
        Bytes::from(vec![rng.u8(..); rng.usize(..most)])
    });
    parts.collect()
}

struct Caller {
    key: Key,
    seed: u64,
    /// For a stream, the messages sent and received so far.
    stream: Option<(u64, u64)>,
}

const STREAM_LEN: u64 = 3;

impl Caller {
    /// Does what it can, checks what it gets, and says whether the call is over.
    fn step(&mut self, client: &mut Protocol, wire: &mut TestWire) -> bool {
        let expect = |got: Payload, seed| assert_eq!(got.into_bytes(), message(seed).into_bytes());
        let Some((sent, received)) = &mut self.stream else {
            let reply = client.take_reply(self.key);
            return reply.map(|r| expect(r.unwrap().1, self.seed)).is_some();
        };
        if *sent < STREAM_LEN {
            client
                .send(
                    wire,
                    self.key,
                    StreamItem::Message(message(self.seed + *sent)),
                )
                .unwrap();
        } else if *sent == STREAM_LEN {
            client.end(wire, self.key, None);
        }
        *sent += 1;
        match client.take_message(self.key) {
            Some(Some(reply)) => expect(
                Unpacker::default().open(reply.unwrap()),
                self.seed + *received,
            ),
            Some(None) => {
                assert_eq!(*received, STREAM_LEN);
                return true;
            }
            None => return false,
        }
        *received += 1;
        false
    }
}

/// Echoes what it can of one call, and says whether the call is over.
fn echo(server: &mut Protocol, wire: &mut TestWire, call: &mut Accepted) -> bool {
    if let Some(request) = call.message.take() {
        server.reply(wire, call.key, &MetadataMap::new(), request);
        return true;
    }
    let end = match server.take_message(call.key) {
        None => return false,
        Some(None) => None,
        Some(Some(request)) => match request.and_then(|m| server.send(wire, call.key, m)) {
            Ok(()) => return false,
            Err(status) => Some(status),
        },
    };
    server.end(wire, call.key, end.as_ref());
    true
}

fn run(seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let mut pair = Pair::new(rng.choice([1, 3, 100]).unwrap(), rng.bool());
    // With no spare memory, every large message has to be asked for.
    let spare = seed.is_multiple_of(2).then(|| {
        pair.sides
            .each_ref()
            .map(|side| flow::take_spare(&side.account))
    });
    let (mut callers, mut handlers) = (Vec::<Caller>::new(), Vec::new());
    for round in 0.. {
        let busy = round < 1500;
        assert!(round < 100_000, "seed {seed}: calls are stuck");
        if !busy && callers.is_empty() && handlers.is_empty() {
            pair.settle();
            if !pair.sides[1].has_accepted() {
                break;
            }
        }
        match rng.u8(..32) {
            0 if busy => {
                let (seed, stream) = (rng.u64(..1 << 60), rng.bool().then_some((0, 0)));
                let key = match stream {
                    Some(_) => pair.open(&BOTH_WAYS, None),
                    None => pair.open(&UNARY, Some(message(seed))),
                };
                callers.push(Caller { key, seed, stream });
            }
            1 if busy && !callers.is_empty() && rng.bool() => {
                let dropped = callers.swap_remove(rng.usize(..callers.len()));
                pair.sides[0].release(dropped.key);
            }
            2..6 => {
                let (client, wire) = pair.side(0);
                callers.retain_mut(|caller| {
                    let over = caller.step(client, wire);
                    over.then(|| client.release(caller.key)).is_none()
                });
            }
            6..10 => {
                let (server, wire) = pair.side(1);
                handlers.retain_mut(|call| !echo(server, wire, call));
                handlers.extend(pair.accept());
                assert!(handlers.len() <= LIMITS.calls);
            }
            10 if rng.u8(..8) == 0 => _ = pair.sides[rng.usize(..2)].tidy(),
            turn => _ = pair.step(usize::from(turn % 2), rng),
        }
    }
    drop(spare);
    pair.assert_nothing_is_left();
}

#[test]
fn random_calls_and_drops_get_their_own_answers_and_leave_nothing_behind() {
    (0..200).for_each(run);
}

#[test]
fn a_stream_pauses_while_one_batch_waits_for_the_link() {
    let mut pair = Pair::new(2, false);
    let key = pair.open(&BOTH_WAYS, None);
    let (client, wire) = pair.side(0);
    let batch = StreamItem::Batch(Payload::copy_from_slice(&[0; 2]));
    client.send(wire, key, batch).unwrap();
    assert!(!client.takes_more(key));
    pair.settle();
    assert!(pair.sides[0].takes_more(key));
}

#[test]
fn a_small_call_passes_a_large_one() {
    let mut pair = Pair::new(2, false);
    pair.open(&UNARY, Some(Bytes::from(vec![0; WINDOW]).into()));
    pair.open(&UNARY, Some(Payload::copy_from_slice(b"small")));
    let rng = &mut Rng::with_seed(0);
    (0..8).for_each(|_| _ = pair.step(1, rng));
    let first = pair.accept().unwrap();
    assert_eq!(first.message.unwrap().into_bytes(), "small");
}

#[test]
fn only_calls_that_were_sent_whole_may_have_run() {
    let mut pair = Pair::new(100, false);
    let keys: Vec<_> = (0..=LIMITS.calls)
        .map(|_| pair.open(&UNARY, Some(Payload::default())))
        .collect();
    pair.settle();
    let client = &mut pair.sides[0];
    client.close(&Status::unavailable("gone"));
    let ran = keys
        .iter()
        .map(|key| client.take_reply(*key).unwrap().unwrap_err().may_have_run());
    assert_eq!(ran.collect::<Vec<_>>(), [true, true, true, true, false]);
}

#[test]
fn a_deadline_travels_as_time_left_whatever_the_clocks_say() {
    let mut pair = Pair::new(100, false);
    let (now, left) = (Instant::now(), Duration::from_secs(5));
    let (client, wire) = pair.side(0);
    let (deadline, message) = (now + left, Payload::default());
    let time_left = Some(TimeLeft { deadline, left });
    let time = Urgency {
        time_left,
        depth: 0,
    };
    let key = client.open(wire, &UNARY, &MetadataMap::new(), Some(&message), time);
    let key = key.unwrap();
    client.transmit(wire, || now);
    let elsewhere = now + Duration::from_secs(3600);
    for frame in std::mem::take(&mut wire.frames) {
        pair.sides[1].receive(&frame, || elsewhere).unwrap();
    }
    assert_eq!(pair.accept().unwrap().deadline, Some(elsewhere + left));
    let client = &mut pair.sides[0];
    assert_eq!(client.expire(now), Some(now + left));
    assert_eq!(client.expire(now + left), None);
    let error = client.take_reply(key).unwrap().unwrap_err();
    assert_eq!(error.code(), Code::DeadlineExceeded);
}

#[test]
fn damaged_frames_give_errors_and_never_a_panic() {
    let mut refused = 0;
    for seed in 0..2000 {
        let rng = &mut Rng::with_seed(seed);
        let mut pair = Pair::new(100, rng.bool());
        let stream = pair.open(&BOTH_WAYS, None);
        pair.open(&UNARY, Some(message(seed)));
        let (client, wire) = pair.side(0);
        client
            .send(wire, stream, StreamItem::Message(message(seed + 1)))
            .unwrap();
        client.transmit(wire, Instant::now);
        let mut frames = std::mem::take(&mut wire.frames);
        let victim = rng.usize(..frames.len());
        let place = rng.usize(..frames[victim].len().min(24));
        frames[victim][place] ^= 1 << rng.u8(..8);
        let server = &mut pair.sides[1];
        let mut results = frames.iter().map(|f| server.receive(f, Instant::now));
        refused += usize::from(results.any(|result| result.is_err()));
        server.close(&Status::unavailable("gone"));
        assert_eq!((server.calls(), pair.budget.used()), (0, 0), "seed {seed}");
    }
    assert!(refused > 500, "only {refused} were refused");
}
