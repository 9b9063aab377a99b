//! Reads, writes and atomics on the peer's memory, carried out in order and in pieces.
//!
//! A job uses a pool's buffer if it can: its own, or for a large write a copy. Otherwise its pieces
//! pass through the lane's scratch memory, so no job waits for another's buffer.

use std::collections::{HashMap, VecDeque};
use std::slice;

use super::device::{Found, Lease, Source};
use super::lane::{Lane, REGION_DEPTH};
use super::nic::{Nic, Opcode, RemoteAddr, Sge};
use super::packet::{Kind, Note, breach};
use super::seat::Seat;
use super::send_queue::{Flags, SendQueue};
use crate::protocol::{Action, Completion, Work};
use crate::transport::bulk::landing::Landing;
use crate::types::{Counters, Status};

/// The most that one request moves.
const PIECE: usize = 256 << 10;

/// No piece starts while this much is on its way, which is 160 µs at 400 Gb/s.
const IN_FLIGHT: usize = 8 << 20;

/// Up to this size, a copy costs less than a buffer of the pool.
const SMALL: usize = 512;

const WORD: usize = size_of::<u64>();

/// More than the regions that a peer may expose.
const MAX_KEYS: usize = 1 << 13;

/// Work that has ended.
pub(super) struct Ended {
    pub(super) token: u64,
    pub(super) outcome: Result<Completion, Status>,
    /// What the owner is to be told, now that the write has landed.
    pub(super) notice: Option<u32>,
}

struct Job {
    work: Work,
    remote: RemoteAddr,
    /// The bytes that pieces have covered, and whether those are all that it needs.
    covered: usize,
    is_pushed: bool,
    memory: Memory,
}

enum Memory {
    Scratch,
    Source(Source),
    Landing(Lease, Landing),
    /// A read that is copied here from scratch memory.
    Heap(Vec<u8>),
}

struct Piece {
    sge: Sge,
    is_scratch: bool,
    /// It is a READ or an atomic. A later write or atomic could overtake one that is not a fence.
    is_answered: bool,
    is_fence: bool,
    is_last: bool,
}

pub(super) struct RmaQueue {
    /// The peer's keys by the numbers of their regions, or that a region has none.
    keys: HashMap<u32, Option<u32>>,
    waiting: VecDeque<Work>,
    running: VecDeque<Job>,
    queue: SendQueue<Piece>,
    bytes_in_flight: usize,
    /// The READs and atomics in flight, the fences among them, and the most that there may be.
    answers: u8,
    fences: u8,
    pub(super) max_answers: u8,
    /// Scratch memory is handed out from the front, and comes back whole with its last piece.
    scratch_used: usize,
    scratch_pieces: usize,
    pub(super) ended: VecDeque<Ended>,
    pub(super) bytes_copied: u64,
}

impl RmaQueue {
    pub(super) fn new() -> Self {
        Self {
            keys: HashMap::new(),
            waiting: VecDeque::new(),
            running: VecDeque::new(),
            queue: SendQueue::new(REGION_DEPTH, REGION_DEPTH),
            bytes_in_flight: 0,
            answers: 0,
            fences: 0,
            max_answers: 0,
            scratch_used: 0,
            scratch_pieces: 0,
            ended: VecDeque::new(),
            bytes_copied: 0,
        }
    }

    pub(super) fn on_note(&mut self, note: Note) -> Result<(), Status> {
        let (number, key) = (note.number.get(), note.value.get());
        match note.kind {
            Kind::Forget => _ = self.keys.remove(&number),
            _ if self.keys.len() >= MAX_KEYS => return Err(breach("exposed too many regions")),
            kind => _ = self.keys.insert(number, (kind == Kind::Key).then_some(key)),
        }
        Ok(())
    }

    pub(super) fn add(&mut self, work: Work) {
        self.waiting.push_back(work);
    }

    pub(super) fn has_unpushed(&self) -> bool {
        !self.waiting.is_empty() || self.running.back().is_some_and(|job| !job.is_pushed)
    }

    /// Fails all work, since there is no lane for it.
    pub(super) fn refuse_all(&mut self, status: &Status) {
        while let Some(work) = self.waiting.pop_front() {
            self.end(&work, Err(status.clone()));
        }
    }

    fn end(&mut self, work: &Work, outcome: Result<Completion, Status>) {
        let notice = match work.action {
            Action::Write { immediate, .. } if outcome.is_ok() => immediate,
            _ => None,
        };
        self.ended.push_back(Ended {
            token: work.token,
            outcome,
            notice,
        });
    }

    /// Posts every piece that may start now, under one doorbell.
    pub(super) fn push<N: Nic>(
        &mut self,
        lane: &mut Lane<N>,
        seat: &Seat<N>,
        counters: &mut Counters,
    ) -> Result<(), Status> {
        let scratch = lane.scratch();
        let fences = seat.group.device.nic.attributes().is_iwarp;
        while self.queue.has_room()
            && self.bytes_in_flight < IN_FLIGHT
            && self.scratch_used + SMALL <= scratch.len as usize
        {
            let moved = match self.running.back() {
                Some(job) if !job.is_pushed => self.push_piece(scratch, lane.inline, fences),
                _ => self.start_job(lane, seat),
            };
            if !moved {
                break;
            }
        }
        // Small pieces share the completion of the last.
        self.queue.signal_last();
        // SAFETY: a job keeps its memory until its last piece has completed, and outlives the lane.
        // Scratch memory is the lane's, and is used again only when no piece is in it.
        unsafe { self.queue.post(lane, counters) }
    }

    /// Chooses the next job's memory, which waits for its turn so that a queue of jobs holds none.
    fn start_job<N: Nic>(&mut self, lane: &Lane<N>, seat: &Seat<N>) -> bool {
        let Some(work) = self.waiting.front() else {
            return false;
        };
        let Some(&key) = self.keys.get(&(work.key[1] as u32)) else {
            return false;
        };
        let is_large = work.action.len() > SMALL && lane.reaches_pools;
        let heap = |len| crate::memory::reserve(len).map(Memory::Heap);
        let memory = match &work.action {
            _ if key.is_none() => Err(Status::resource_exhausted(
                "the region's owner could not register it with its RDMA device; see its log",
            )),
            &Action::Read { len } if is_large => match seat.registered_landing(len) {
                Found::Now((lease, landing)) => Ok(Memory::Landing(lease, landing)),
                Found::Never if self.running.is_empty() => heap(len),
                Found::Never | Found::Later => return false,
            },
            &Action::Read { len } => heap(len),
            Action::Write { data, .. } if is_large => {
                match seat.in_place_or_copied(data, &mut self.bytes_copied) {
                    Found::Now(source) => Ok(Memory::Source(source)),
                    Found::Later => return false,
                    Found::Never => Ok(Memory::Scratch),
                }
            }
            _ => Ok(Memory::Scratch),
        };
        // What posts nothing still ends in its turn.
        let posts = memory.is_ok() && work.action.len() > 0;
        if !posts && !self.running.is_empty() {
            return false;
        }
        let work = self.waiting.pop_front().expect("it is there");
        match (memory, key) {
            (Ok(memory), Some(key)) if posts => {
                // The address is the peer's word, so it may wrap. The peer's NIC then refuses it.
                let address = work.key[0].wrapping_add(work.offset as u64);
                self.running.push_back(Job {
                    work,
                    remote: RemoteAddr { address, key },
                    covered: 0,
                    is_pushed: false,
                    memory,
                });
            }
            (memory, _) => self.end(&work, memory.map(|memory| memory.finish(None))),
        }
        true
    }

    /// With `fences`, an empty READ follows each write, and completes only once that has landed.
    fn push_piece(&mut self, scratch: Sge, inline: u32, fences: bool) -> bool {
        let job = self.running.back_mut().expect("a job is running");
        let (action, offset) = (&job.work.action, job.covered);
        let left = action.len() - offset;
        let (is_write, is_fence) = (matches!(action, Action::Write { .. }), left == 0);
        let is_answered = is_fence || !is_write;
        // The peer's NIC may answer a READ after it has carried out what came later, so that waits
        // here. Soft-RoCE never clears the fence flag on a retry.
        let overtakes = !is_fence && !matches!(action, Action::Read { .. });
        if (is_answered && self.answers >= self.max_answers)
            || (overtakes && self.answers > self.fences)
        {
            return false;
        }
        let remote = RemoteAddr {
            address: job.remote.address.wrapping_add(offset as u64),
            ..job.remote
        };
        let (start, most, is_scratch) = match &mut job.memory {
            _ if is_fence => (scratch, 0, false),
            Memory::Source(source) => (source.sge().part(offset, 0), PIECE, false),
            Memory::Landing(lease, landing) => {
                let start = landing.start().wrapping_add(offset);
                (Sge::new(start, 0, lease.key), PIECE, false)
            }
            Memory::Scratch | Memory::Heap(_) => {
                let free = scratch.len as usize - self.scratch_used;
                (scratch.part(self.scratch_used, 0), free, true)
            }
        };
        let len = match left <= most {
            true => left,
            false => action.piece_len(offset, remote.address as usize, most),
        };
        let sge = start.part(0, len);
        if is_scratch {
            self.scratch_used += len.next_multiple_of(WORD);
            self.scratch_pieces += 1;
        }
        let operation = match *action {
            _ if is_fence => Opcode::Read(job.remote),
            Action::Read { .. } => Opcode::Read(remote),
            Action::Write { ref data, .. } => {
                if is_scratch {
                    // SAFETY: that part of the scratch memory is this piece's alone.
                    unsafe { sge.start.copy_from(data[offset..][..len].as_ptr(), len) };
                    self.bytes_copied += len as u64;
                }
                Opcode::Write(remote)
            }
            Action::CompareSwap { expected, new } => Opcode::CompareSwap {
                remote,
                expected,
                new,
            },
            Action::FetchAdd { amount } => Opcode::FetchAdd { remote, amount },
        };
        job.covered += len;
        job.is_pushed = is_fence || (len == left && !(is_write && fences));
        let flags = Flags {
            inline: !is_answered && sge.len <= inline,
            signalled: len > SMALL,
        };
        self.queue.push(sge, operation, flags);
        self.queue.hold(Piece {
            sge,
            is_scratch,
            is_answered,
            is_fence,
            is_last: job.is_pushed,
        });
        self.answers += u8::from(is_answered);
        self.fences += u8::from(is_fence);
        self.bytes_in_flight += len;
        true
    }

    pub(super) fn on_sent(&mut self, id: u64) {
        self.queue.complete(id);
        while let Some(piece) = self.queue.take_completed() {
            self.on_completed(piece);
        }
    }

    fn on_completed(&mut self, piece: Piece) {
        let job = self.running.front_mut().expect("a piece has its job");
        let len = piece.sge.len as usize;
        self.bytes_in_flight -= len;
        self.answers -= u8::from(piece.is_answered);
        self.fences -= u8::from(piece.is_fence);
        self.scratch_pieces -= usize::from(piece.is_scratch);
        if self.scratch_pieces == 0 {
            self.scratch_used = 0;
        }
        if let Memory::Heap(heap) = &mut job.memory {
            // SAFETY: the NIC has filled that scratch memory, and nothing is posted during this call.
            heap.extend_from_slice(unsafe { slice::from_raw_parts(piece.sge.start, len) });
            self.bytes_copied += len as u64;
        }
        if piece.is_last {
            let job = self.running.pop_front().expect("it is there");
            let is_atomic = piece.is_answered && piece.is_scratch;
            // SAFETY: as above, and an atomic's piece is one aligned word of scratch memory.
            let word = (is_atomic && matches!(job.memory, Memory::Scratch))
                .then(|| unsafe { piece.sge.start.cast::<u64>().read_volatile() });
            self.end(&job.work, Ok(job.memory.finish(word)));
        }
    }
}

impl Memory {
    /// The result of a job whose pieces have all completed. `word` is what an atomic found.
    fn finish(self, word: Option<u64>) -> Completion {
        match self {
            Self::Landing(lease, landing) => {
                drop(lease);
                // SAFETY: its pieces cover it, and each has completed.
                Completion::Read(unsafe { landing.finish() })
            }
            Self::Heap(heap) => Completion::Read(heap.into()),
            Self::Scratch | Self::Source(_) => word.map_or(Completion::Written, Completion::Word),
        }
    }
}
