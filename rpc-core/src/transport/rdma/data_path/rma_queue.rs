//! Reads, writes and atomics on the peer's memory, carried out in order and in pieces.
//!
//! A piece uses the job's own buffer if that is registered. Otherwise it is staged: in a buffer of
//! the pool or, if it is small or the pool has nothing left, in the RMA queue's scratch memory. So
//! no job waits for anything but the pieces before it.

use std::collections::VecDeque;
use std::slice;

use super::nic::{Nic, Opcode, RemoteAddr, SCRATCH, Sge};
use super::pooled;
use super::send_queue::{Rma, SendQueue};
use crate::memory::Buffer;
use crate::protocol::{Action, Completion};
use crate::transport::bulk::credits::Credits;
use crate::transport::bulk::landing::Landing;
use crate::types::Status;

/// The most that one request moves.
const PIECE: usize = 256 << 10;

/// No piece starts while this much is on its way. A packet waits behind no more than that.
const IN_FLIGHT: usize = 1 << 20;

/// Up to this size, a copy costs less than a buffer of the pool.
const SMALL: usize = 512;

const WORD: usize = size_of::<u64>();

struct Job<T> {
    tag: T,
    remote: RemoteAddr,
    action: Action,
    /// The bytes that pieces have covered.
    covered: usize,
    /// The start of the job's own buffer, if the NIC can use that.
    direct: Option<Sge>,
    /// Where a read ends up.
    landing: Option<Landing>,
}

struct Piece {
    sge: Sge,
    stage: Stage,
    last: bool,
}

enum Stage {
    None,
    Scratch,
    Pool { _held: Buffer },
}

/// Jobs that end in the order in which they were added. `T` tells the caller which one has.
pub(super) struct RmaQueue<T> {
    rma: Rma,
    max_pieces: usize,
    jobs: VecDeque<Job<T>>,
    /// How many jobs, from the front, have had their last piece pushed.
    pushed: usize,
    pieces: VecDeque<Piece>,
    bytes_in_flight: usize,
    /// The pieces in flight that are READs or atomics, which later work could overtake.
    unanswered: usize,
    scratch: Sge,
    /// Scratch memory is handed out from the front, and comes back whole with its last piece.
    scratch_used: usize,
    scratch_pieces: usize,
    pub(super) bytes_copied: u64,
}

impl<T> RmaQueue<T> {
    /// `scratch` is [`SCRATCH`] bytes of the NIC's memory, aligned for atomics and for this queue
    /// alone.
    pub(super) fn new(rma: Rma, max_pieces: usize, scratch: Sge) -> Self {
        Self {
            rma,
            max_pieces,
            jobs: VecDeque::new(),
            pushed: 0,
            pieces: VecDeque::new(),
            bytes_in_flight: 0,
            unanswered: 0,
            scratch,
            scratch_used: 0,
            scratch_pieces: 0,
            bytes_copied: 0,
        }
    }

    pub(super) fn limit_pieces(&mut self, most: usize) {
        self.max_pieces = self.max_pieces.min(most);
    }

    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    #[inline]
    pub(super) fn has_unpushed(&self) -> bool {
        self.pushed < self.jobs.len()
    }

    pub(super) fn add(&mut self, tag: T, remote: RemoteAddr, action: Action) {
        self.jobs.push_back(Job {
            tag,
            remote,
            action,
            covered: 0,
            direct: None,
            landing: None,
        });
    }

    /// Adds every piece that may start now to the backlog. No packet may be open, since a write
    /// with an immediate value could take its credit.
    pub(super) fn push(
        &mut self,
        nic: &impl Nic,
        queue: &mut SendQueue,
        credits: &mut Credits,
    ) -> Result<(), Status> {
        let before = self.pieces.len();
        while self.can_push(queue, credits) {
            self.push_piece(nic, queue, credits)?;
        }
        // Small pieces share the completion of the last.
        if self.pieces.len() > before {
            queue.signal_last();
        }
        Ok(())
    }

    fn can_push(&self, queue: &SendQueue, credits: &Credits) -> bool {
        // The peer's NIC may answer a READ after it has carried out what came later, so that waits
        // here. The fence flag would hold up packets too, and Soft-RoCE never clears it on a retry.
        let may_start = |job: &Job<T>| match job.action {
            Action::Read { .. } => true,
            _ if self.unanswered > 0 => false,
            Action::Write { immediate, .. } => immediate.is_none() || credits.can_send(),
            _ => true,
        };
        self.jobs.get(self.pushed).is_some_and(may_start)
            && queue.has_room_for_rma()
            && self.pieces.len() < self.max_pieces
            && self.bytes_in_flight < IN_FLIGHT
            && self.scratch_used + SMALL <= SCRATCH
    }

    fn push_piece(
        &mut self,
        nic: &impl Nic,
        queue: &mut SendQueue,
        credits: &mut Credits,
    ) -> Result<(), Status> {
        let job = &mut self.jobs[self.pushed];
        if job.covered == 0 {
            job.prepare(nic)?;
        }
        let (offset, left) = (job.covered, job.action.len() - job.covered);
        let remote = job.remote.offset(offset);
        let most = match job.action {
            Action::Write { .. } => PIECE.min(nic.limits().max_write as usize),
            _ => PIECE,
        };
        let (mut sge, stage) = match job.direct {
            Some(start) => (start.part(offset, left.min(most)), Stage::None),
            None => self.stage(nic, left.min(most)),
        };
        let last = sge.len as usize == left;
        if !last {
            let (action, position) = (&self.jobs[self.pushed].action, remote.address as usize);
            sge.len = action.piece_len(offset, position, sge.len as usize) as u32;
        }
        let len = sge.len as usize;
        let job = &mut self.jobs[self.pushed];
        job.covered += len;
        let operation = match job.action {
            Action::Read { .. } => Opcode::Read { into: sge, remote },
            Action::Write {
                ref data,
                immediate,
            } => {
                if job.direct.is_none() {
                    // SAFETY: the stage is this piece's alone, and is `len` bytes long.
                    let stage = unsafe { slice::from_raw_parts_mut(sge.start, len) };
                    stage.copy_from_slice(&data[offset..][..len]);
                    self.bytes_copied += len as u64;
                }
                let immediate = immediate.filter(|_| last);
                if immediate.is_some() {
                    credits.spend_on_notification();
                }
                Opcode::Write {
                    data: sge,
                    inline: fits_inline(nic, len),
                    remote,
                    immediate,
                }
            }
            Action::CompareSwap { expected, new } => Opcode::CompareSwap {
                into: sge,
                remote,
                expected,
                new,
            },
            Action::FetchAdd { amount } => Opcode::FetchAdd {
                into: sge,
                remote,
                amount,
            },
        };
        queue.push_rma(operation, self.rma);
        if len > SMALL {
            queue.signal_last();
        }
        self.unanswered += usize::from(job.is_answered());
        self.bytes_in_flight += len;
        self.pushed += usize::from(last);
        self.pieces.push_back(Piece { sge, stage, last });
        Ok(())
    }

    /// Registered memory for `len` bytes, or for as many as there is room for.
    fn stage(&mut self, nic: &impl Nic, len: usize) -> (Sge, Stage) {
        if len > SMALL
            && let Some((buffer, registration)) = pooled::alloc(nic, len)
        {
            let sge = registration.at(buffer.start()).part(0, len);
            return (sge, Stage::Pool { _held: buffer });
        }
        let len = len.min(SCRATCH - self.scratch_used);
        let sge = self.scratch.part(self.scratch_used, len);
        self.scratch_used += len.next_multiple_of(WORD);
        self.scratch_pieces += 1;
        (sge, Stage::Scratch)
    }

    /// Takes the completion of the oldest piece, and returns its job if that has now ended.
    pub(super) fn on_completed(&mut self) -> Option<(T, Completion)> {
        let Piece { sge, stage, last } = self.pieces.pop_front()?;
        let job = self.jobs.front_mut()?;
        let len = sge.len as usize;
        self.bytes_in_flight -= len;
        self.unanswered -= usize::from(job.is_answered());
        if matches!(stage, Stage::Scratch) {
            self.scratch_pieces -= 1;
            if self.scratch_pieces == 0 {
                self.scratch_used = 0;
            }
        }
        if let Some(Landing::Heap(heap, _)) = &mut job.landing {
            // SAFETY: the NIC has filled the stage, and nothing is staged again during this call.
            let staged = unsafe { slice::from_raw_parts(sge.start, len) };
            heap.extend_from_slice(staged);
            self.bytes_copied += len as u64;
        }
        if !last {
            return None;
        }
        let job = self.jobs.pop_front()?;
        self.pushed -= 1;
        let completion = match (job.action, job.landing) {
            // SAFETY: its pieces cover it, and each has completed.
            (_, Some(landing)) => Completion::Read(unsafe { landing.finish() }),
            (Action::Write { .. }, _) => Completion::Written,
            // SAFETY: as above, and an atomic's stage is one aligned word of scratch memory.
            _ => Completion::Word(unsafe { sge.start.cast::<u64>().read() }),
        };
        Some((job.tag, completion))
    }
}

impl<T> Job<T> {
    fn is_answered(&self) -> bool {
        !matches!(self.action, Action::Write { .. })
    }

    /// Chooses its memory. This waits for the job's turn, so that a queue of jobs holds none.
    fn prepare(&mut self, nic: &impl Nic) -> Result<(), Status> {
        match self.action {
            Action::Read { len } => {
                let landing = self.landing.insert(match len {
                    ..=SMALL => Landing::heap(len)?,
                    _ => Landing::new(nic.pool(), nic.pool_capacity(), len)?,
                });
                if let Landing::Pooled(buffer) = landing {
                    self.direct = Some(nic.register(buffer.place().0)?.at(landing.start()));
                }
            }
            Action::Write { ref data, .. } => {
                let start = data.as_ptr().cast_mut();
                self.direct = match fits_inline(nic, data.len()) {
                    true => Some(Sge::unregistered(start)),
                    false => pooled::locate(nic, &**data).map(|found| found.at(start)),
                };
            }
            Action::CompareSwap { .. } | Action::FetchAdd { .. } => {}
        }
        Ok(())
    }
}

fn fits_inline(nic: &impl Nic, len: usize) -> bool {
    (1..=nic.limits().max_inline as usize).contains(&len)
}
