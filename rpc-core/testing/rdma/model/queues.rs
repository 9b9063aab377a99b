//! The model's queues, and the moves that they can make.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use super::driver;
use super::memory::{Regions, read, write};
use super::profile::{Atomics, Profile};
use crate::memory::Access;
use crate::transport::rdma::data_path::nic::{
    Opcode, Receive, Sge, Shape, WorkCompletion, WorkRequest,
};

/// Why a request fails, from 1.
pub(super) const CAUSES: [&str; 4] = [
    "the peer does not answer",
    "remote access error",
    "flushed",
    "the message is too long",
];
const GONE: u32 = 1;
const FORBIDDEN: u32 = 2;
const FLUSHED: u32 = 3;
const TOO_LONG: u32 = 4;

struct Posted {
    work: WorkRequest,
    /// What its memory held when it was posted.
    bytes: Vec<u8>,
    /// It has taken effect at the peer, but for a READ. An atomic found these bytes.
    arrived: Option<Vec<u8>>,
}

fn is_answered(work: &WorkRequest) -> bool {
    !matches!(work.operation, Opcode::Send(_) | Opcode::Write(_))
}

fn pieces(work: &WorkRequest) -> impl Iterator<Item = Sge> {
    let tail = match work.operation {
        Opcode::Send(tail) => tail,
        _ => Sge::NONE,
    };
    [work.local, tail].into_iter().filter(|sge| !sge.is_none())
}

pub(super) struct ReceiveQueue {
    domain: usize,
    depth: usize,
    posted: VecDeque<Receive>,
}

impl ReceiveQueue {
    pub(super) fn new(domain: usize, depth: u32) -> Self {
        let (depth, posted) = (depth as usize, VecDeque::new());
        Self {
            domain,
            depth,
            posted,
        }
    }
}

#[derive(Default)]
pub(super) struct CompletionQueue {
    pub(super) depth: usize,
    entries: VecDeque<WorkCompletion>,
    pub(super) is_armed: bool,
    pub(super) has_fired: bool,
    pub(super) polls: usize,
    pub(super) events: usize,
}

pub(super) struct QueuePair {
    pub(super) card: Profile,
    pub(super) cable: u32,
    pub(super) peer: Option<u32>,
    domain: usize,
    completions: u32,
    /// The number of its receive queue, which is its own unless that is shared.
    receives: u32,
    shape: Shape,
    /// Posted and not complete, and how many of those are on the wire.
    posted: VecDeque<Posted>,
    started: usize,
    /// What iWARP has completed and not delivered.
    early: VecDeque<Posted>,
    /// For each signalled request that is not polled, the places that polling it frees.
    unpolled: VecDeque<usize>,
    silent: usize,
    places_taken: usize,
    /// What an atomic has yet to write back to the peer's word.
    write_back: Option<(Sge, u64)>,
    /// Receives that are filled, and not yet in the completion queue.
    filled: VecDeque<WorkCompletion>,
    /// How many more requests the driver accepts before it fails.
    pub(super) allowance: usize,
    /// Nothing that it sends arrives, and it never gives up.
    pub(super) is_stalled: bool,
    /// The receive that a packet has begun to fill. If the queue pair fails, it never completes.
    begun: Option<Receive>,
    has_failed: bool,
}

impl QueuePair {
    pub(super) fn new(
        card: Profile,
        cable: u32,
        domain: usize,
        queues: [u32; 2],
        shape: Shape,
    ) -> Self {
        Self {
            card,
            cable,
            peer: None,
            domain,
            completions: queues[0],
            receives: queues[1],
            shape,
            posted: VecDeque::new(),
            started: 0,
            early: VecDeque::new(),
            unpolled: VecDeque::new(),
            silent: 0,
            places_taken: 0,
            write_back: None,
            filled: VecDeque::new(),
            allowance: usize::MAX,
            is_stalled: false,
            begun: None,
            has_failed: false,
        }
    }
}

/// All the queues and regions of both hosts, by their numbers.
#[derive(Default)]
pub(super) struct Queues {
    pub(super) pairs: BTreeMap<u32, QueuePair>,
    pub(super) receives: BTreeMap<u32, ReceiveQueue>,
    pub(super) completions: BTreeMap<u32, CompletionQueue>,
    pub(super) regions: Regions,
}

impl Queues {
    pub(super) fn pair(&mut self, number: u32) -> &mut QueuePair {
        self.pairs.get_mut(&number).unwrap()
    }

    pub(super) fn post(&mut self, number: u32, work: &[WorkRequest]) -> io::Result<()> {
        assert!(!work.is_empty(), "a doorbell for nothing");
        let pair = self.pairs.get_mut(&number).unwrap();
        let free = pair.shape.sends as usize - pair.places_taken;
        assert!(work.len() <= free, "the send queue overflowed");
        let (accepted, posted) = driver::sends(work, pair.allowance);
        pair.places_taken += accepted.len();
        pair.allowance -= accepted.len();
        for work in accepted {
            assert!(pieces(&work).count() <= pair.shape.sges as usize);
            let is_fence = pair.card.is_iwarp && matches!(work.operation, Opcode::Read(_));
            assert!(
                is_fence || pieces(&work).all(|sge| sge.len > 0),
                "an empty SGE"
            );
            pieces(&work).for_each(|sge| _ = self.regions.check(pair.domain, sge));
            let mut bytes = Vec::new();
            match is_answered(&work) {
                true => self.regions.spoil(pair.domain, work.local),
                false => pieces(&work).for_each(|sge| bytes.append(&mut read(sge))),
            }
            let fits = !is_answered(&work) && bytes.len() <= pair.shape.inline as usize;
            assert!(fits || !work.inline, "it cannot be inline");
            let is_late = pair.card.reads_unsignalled_late && bytes.len() >= 4096;
            assert!(work.signalled || !is_late, "its pages may be read for ever");
            let arrived = None;
            pair.posted.push_back(Posted {
                work,
                bytes,
                arrived,
            });
        }
        if pair.has_failed {
            self.fail(number, FLUSHED);
        }
        posted
    }

    /// Returns how many the poster says were taken.
    pub(super) fn post_receives(&mut self, number: u32, card: &Profile, all: &[Receive]) -> usize {
        let is_shared = !self.pairs.contains_key(&number);
        let queue = self.receives.get_mut(&number).unwrap();
        let (chains, count) = driver::receives(all, is_shared, queue.depth - queue.posted.len());
        assert_eq!(count, all.len(), "the receive queue overflowed");
        for chain in chains {
            assert!(chain.len() <= card.longest_chain, "that rings no doorbell");
            for receive in chain {
                self.regions.spoil(queue.domain, receive.buffer);
                queue.posted.push_back(receive);
            }
        }
        count
    }

    pub(super) fn poll(&mut self, number: u32) -> (Vec<WorkCompletion>, bool) {
        let queue = self.completions.get_mut(&number).unwrap();
        queue.polls += 1;
        let (batch, emptied) = driver::poll(&mut queue.entries);
        for done in batch.iter().filter(|done| done.id >> 63 == 0) {
            if let Some(pair) = self.pairs.get_mut(&done.queue_pair) {
                pair.places_taken -= pair.unpolled.pop_front().unwrap_or(0);
            }
        }
        (batch, emptied)
    }

    fn complete(&mut self, number: u32, id: u64, status: u32, detail: u32) {
        let queue = self.pairs[&number].completions;
        let queue = self.completions.get_mut(&queue).unwrap();
        assert!(
            queue.entries.len() < queue.depth,
            "the completion queue overran"
        );
        queue.entries.push_back(WorkCompletion {
            id,
            queue_pair: number,
            status,
            detail,
        });
        queue.events += usize::from(queue.is_armed);
        queue.has_fired |= std::mem::take(&mut queue.is_armed);
    }

    /// All its work fails, ahead of the completions of packets that have already come.
    pub(super) fn fail(&mut self, number: u32, mut cause: u32) {
        let pair = self.pair(number);
        (pair.has_failed, pair.started, pair.write_back) = (true, 0, None);
        pair.early.clear();
        for failed in std::mem::take(&mut pair.posted) {
            self.complete(number, failed.work.id, cause, 0);
            cause = FLUSHED;
        }
        while self.report_receive(number) {}
        let own = self.receives.get_mut(&number);
        for unused in own
            .map(|it| std::mem::take(&mut it.posted))
            .unwrap_or_default()
        {
            self.complete(number, unused.id, FLUSHED, 0);
        }
    }

    pub(super) fn disconnect(&mut self, number: u32) {
        self.fail(number, FLUSHED);
    }

    pub(super) fn destroy(&mut self, number: u32) {
        let pair = self.pairs.remove(&number).unwrap();
        self.receives.remove(&number);
        if let Some(queue) = self.completions.get_mut(&pair.completions) {
            let is_kept = |done: &WorkCompletion| done.queue_pair != number;
            (queue.entries).retain(|done| is_kept(done) || !pair.card.discards_completions);
        }
    }

    /// Makes the move with this number, from 0 to 3, if the queue pair can.
    pub(super) fn step(&mut self, number: u32, choice: usize) -> bool {
        if let Some((word, new)) = self.pair(number).write_back.take() {
            if self.regions.0.contains_key(&word.key) {
                write(word, &new.to_ne_bytes());
            }
            return true;
        }
        match choice {
            0 => self.transmit(number),
            1 => self.deliver(number),
            2 => self.acknowledge(number),
            _ => self.report_receive(number),
        }
    }

    fn transmit(&mut self, number: u32) -> bool {
        let pair = self.pair(number);
        if pair.started == pair.posted.len() || pair.is_stalled {
            return false;
        }
        pair.started += 1;
        let on_the_wire = pair.posted.iter().take(pair.started);
        let answers = on_the_wire.filter(|it| is_answered(&it.work)).count();
        assert!(answers <= pair.card.reads.into(), "too many READs at once");
        true
    }

    /// The live queue pair at the other end.
    fn peer(&self, number: u32) -> Option<(u32, &QueuePair)> {
        let peer = self.pairs[&number].peer?;
        (self.pairs.get(&peer).filter(|it| !it.has_failed)).map(|pair| (peer, pair))
    }

    /// The oldest request on the wire takes effect, but for a READ.
    fn deliver(&mut self, number: u32) -> bool {
        let pair = &self.pairs[&number];
        let place = (0..pair.started).find(|at| pair.posted[*at].arrived.is_none());
        let Some(next) = pair.early.front().or(place.map(|at| &pair.posted[at])) else {
            return false;
        };
        let (work, bytes) = (next.work, next.bytes.clone());
        match self.take_effect(number, work, &bytes) {
            Ok(None) => return false,
            Ok(found) => {
                let pair = self.pair(number);
                if pair.early.pop_front().is_none() {
                    pair.posted[place.unwrap()].arrived = found;
                }
            }
            Err(cause) => self.fail(number, cause),
        }
        true
    }

    /// Gives nothing if the peer has the sender wait for a receive.
    fn take_effect(
        &mut self,
        number: u32,
        work: WorkRequest,
        bytes: &[u8],
    ) -> Result<Option<Vec<u8>>, u32> {
        let own = self.pairs[&number].card.atomics;
        let (peer, &QueuePair { domain, card, .. }) = self.peer(number).ok_or(GONE)?;
        let reach = |remote, len, needed| {
            (self.regions.reach(domain, remote, len, needed)).ok_or(FORBIDDEN)
        };
        let (remote, change): (_, &dyn Fn(u64) -> u64) = match work.operation {
            Opcode::Send(_) => return self.accept(peer, bytes).map(|taken| taken.then(Vec::new)),
            Opcode::Read(_) => return Ok(Some(Vec::new())),
            Opcode::Write(remote) => {
                write(reach(remote, bytes.len(), Access::WRITE)?, bytes);
                return Ok(Some(Vec::new()));
            }
            Opcode::CompareSwap {
                remote,
                expected,
                new,
            } => (remote, &move |old| if old == expected { new } else { old }),
            Opcode::FetchAdd { remote, amount } => (remote, &move |old| old.wrapping_add(amount)),
        };
        assert!(![own, card.atomics].contains(&Atomics::None), "no atomics");
        let word = reach(remote, 8, Access::ATOMIC)?;
        assert!(word.start.cast::<u64>().is_aligned());
        let old = read(word);
        let new = change(u64::from_ne_bytes(old[..].try_into().unwrap()));
        match card.atomics {
            Atomics::Global => write(word, &new.to_ne_bytes()),
            Atomics::Device => self.pair(number).write_back = Some((word, new)),
            _ => return Err(FORBIDDEN),
        }
        Ok(Some(old))
    }

    /// Has the queue pair take its next receive for a packet whose end is yet to come, if there is one.
    pub(super) fn begin_packet(&mut self, number: u32) -> bool {
        let pair = self.pairs.get_mut(&number).unwrap();
        pair.begun = self
            .receives
            .get_mut(&pair.receives)
            .unwrap()
            .posted
            .pop_front();
        pair.begun.is_some()
    }

    /// Puts a message into the queue pair's next receive, and says whether there was one.
    pub(super) fn accept(&mut self, number: u32, message: &[u8]) -> Result<bool, u32> {
        let pair = self.pairs.get_mut(&number).unwrap();
        let queue = self.receives.get_mut(&pair.receives).unwrap();
        let Some(Receive { id, buffer }) = pair.begun.take().or_else(|| queue.posted.pop_front())
        else {
            assert!(
                pair.receives != number && !pair.card.is_iwarp,
                "no receive is posted"
            );
            return Ok(false);
        };
        self.regions.check(pair.domain, buffer);
        let fits = message.len() <= buffer.len as usize;
        write(buffer, if fits { message } else { &[] });
        pair.filled.push_back(WorkCompletion {
            id,
            queue_pair: number,
            status: if fits { 0 } else { TOO_LONG },
            detail: message.len() as u32,
        });
        fits.then_some(true).ok_or(TOO_LONG)
    }

    /// Ends the oldest request. Only now does a READ look at the peer's memory.
    fn acknowledge(&mut self, number: u32) -> bool {
        let pair = &self.pairs[&number];
        let is_early = |it: &Posted| pair.card.is_iwarp && !is_answered(&it.work);
        let oldest = pair.posted.front().filter(|_| pair.started > 0);
        let Some(oldest) = oldest.filter(|it| it.arrived.is_some() || is_early(it)) else {
            return false;
        };
        let work = oldest.work;
        if !work.inline || pair.card.ignores_inline {
            pieces(&work).for_each(|sge| _ = self.regions.check(pair.domain, sge));
            let now = || pieces(&work).map(read).collect::<Vec<_>>().concat();
            let is_same = is_answered(&work) || now() == oldest.bytes;
            assert!(is_same, "a buffer changed before its send completed");
        }
        match work.operation {
            Opcode::Read(remote) => {
                let sink = self.regions.check(pair.domain, work.local);
                let may_land = sink.contains(Access::WRITE) || !pair.card.needs_open_sink;
                let len = work.local.len as usize;
                let found = self.peer(number).ok_or(GONE).and_then(|(_, peer)| {
                    let from = self.regions.reach(peer.domain, remote, len, Access::READ);
                    let from = from.or((len == 0).then_some(Sge::NONE));
                    from.filter(|_| may_land).ok_or(FORBIDDEN)
                });
                match found {
                    Ok(from) => write(work.local, &read(from)),
                    Err(cause) => {
                        self.fail(number, cause);
                        return true;
                    }
                }
            }
            Opcode::Send(_) | Opcode::Write(_) => {}
            _ => write(work.local, oldest.arrived.as_ref().unwrap()),
        }
        let pair = self.pair(number);
        let ended = pair.posted.pop_front().unwrap();
        pair.early.extend(ended.arrived.is_none().then_some(ended));
        pair.started -= 1;
        pair.silent += 1;
        if work.signalled {
            pair.unpolled.push_back(std::mem::take(&mut pair.silent));
            self.complete(number, work.id, 0, 0);
        }
        true
    }

    fn report_receive(&mut self, number: u32) -> bool {
        let filled = self.pair(number).filled.pop_front();
        filled.is_some_and(|done| {
            self.complete(number, done.id, done.status, done.detail);
            true
        })
    }
}
