//! The buffers that this side lends. The peer is given no key to them: they are sent.
//!
//! A large one waits until the peer has posted its final place as a receive on the bulk lane, so
//! neither side copies. A small one is not worth that round trip, and rides at the end of packets,
//! from where the peer copies it. So does a large one for which the peer has no registered memory.

use std::collections::VecDeque;

use bytes::Bytes;

use super::device::{Found, Source};
use super::lane::{BULK_DEPTH, Lane};
use super::nic::{Nic, Opcode, Sge};
use super::packet::{Kind, Note, breach};
use super::seat::Seat;
use super::send_queue::{Flags, SendQueue};
use crate::protocol::Lend;
use crate::types::{Counters, Status};

/// From this size, pooled bytes are not copied by the sender.
pub(super) const LEND_THRESHOLD: usize = 4 << 10;

/// From this size, a loan waits to be pulled.
pub(super) const PULL_THRESHOLD: usize = 64 << 10;

/// The most buffers that one side has lent and not sent.
pub(super) const MAX_LOANS: usize = 64;

/// No more is lent while this much is unsent, which bounds what the peer makes this side hold.
const MAX_LENT_BYTES: usize = 8 << 20;

/// A packet with less room than this takes a slice only if that ends its loan.
const MIN_SLICE: usize = 512;

struct Loan {
    number: u32,
    rest: Source,
    /// Its whole length, if the peer has not asked for it and so may not know that.
    unasked: u32,
}

pub(super) struct Loans {
    last_number: u32,
    /// Those that wait for the peer's word.
    offered: VecDeque<Loan>,
    /// Those that go in slices. They take turns.
    slicing: VecDeque<Loan>,
    /// The pieces that the peer has receives for, in their order.
    pulled: VecDeque<Source>,
    queue: SendQueue<Source>,
    lent_bytes: usize,
    pub(super) bytes_copied: u64,
}

impl Loans {
    pub(super) fn new() -> Self {
        Self {
            last_number: 0,
            offered: VecDeque::new(),
            slicing: VecDeque::new(),
            pulled: VecDeque::new(),
            queue: SendQueue::new(BULK_DEPTH, 1),
            lent_bytes: 0,
            bytes_copied: 0,
        }
    }

    pub(super) fn lend<N: Nic>(&mut self, seat: &Seat<N>, bytes: &Bytes) -> Lend {
        let is_large = bytes.len() >= PULL_THRESHOLD;
        let is_full = self.offered.len() + self.slicing.len() >= MAX_LOANS
            || (is_large && self.lent_bytes >= MAX_LENT_BYTES);
        let found = match is_large {
            true if is_full => Found::Later,
            true => seat.in_place_or_copied(bytes, &mut self.bytes_copied),
            false => seat.in_place(bytes),
        };
        let rest = match found {
            Found::Now(_) if is_full => return Lend::Later,
            Found::Now(source) => source,
            Found::Later => return Lend::Later,
            Found::Never => return Lend::Refused,
        };
        self.last_number = self.last_number.wrapping_add(1);
        self.lent_bytes += bytes.len();
        let (list, unasked) = match is_large {
            true => (&mut self.offered, 0),
            false => (&mut self.slicing, bytes.len() as u32),
        };
        let number = self.last_number;
        list.push_back(Loan {
            number,
            rest,
            unasked,
        });
        Lend::Lent([number.into(), 0, 0])
    }

    /// Takes the peer's word on a large loan.
    pub(super) fn on_note(&mut self, note: Note) -> Result<(), Status> {
        let is_it = |loan: &Loan| loan.number == note.number.get();
        let place = self.offered.iter().position(is_it);
        let place = place.ok_or_else(|| breach("named a buffer that was not lent to it"))?;
        if note.kind == Kind::Pull {
            let (rest, len) = (&mut self.offered[place].rest, note.value.get() as usize);
            if !(1..=rest.len()).contains(&len) || self.pulled.len() >= BULK_DEPTH as usize {
                return Err(breach(
                    "asked for more than was lent to it, or may be on its way",
                ));
            }
            self.pulled.push_back(rest.split_to(len));
            if rest.len() > 0 {
                return Ok(());
            }
        }
        let loan = self.offered.remove(place).expect("it was found");
        match note.kind {
            Kind::PullSlices => self.slicing.push_back(loan),
            _ => self.lent_bytes -= loan.rest.len(),
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_slices(&self) -> bool {
        !self.slicing.is_empty()
    }

    /// Whether the link must still be looked at for the peer to get all that was lent.
    pub(super) fn has_unsent(&self) -> bool {
        self.offered.len() + self.slicing.len() + self.pulled.len() > 0
    }

    /// Up to `most` bytes of the loan whose turn it is, and the note that goes before them.
    pub(super) fn next_slice(&mut self, most: usize) -> Option<(Note, Source)> {
        if most < self.slicing.front()?.rest.len().min(MIN_SLICE) {
            return None;
        }
        let mut loan = self.slicing.pop_front()?;
        let slice = loan.rest.split_to(loan.rest.len().min(most));
        let note = Note::new(Kind::Slice, loan.number, loan.unasked);
        self.lent_bytes -= slice.len();
        if loan.rest.len() > 0 {
            self.slicing.push_back(loan);
        }
        Some((note, slice))
    }

    /// Sends the pieces that have been pulled.
    pub(super) fn push<N: Nic>(
        &mut self,
        lane: &mut Lane<N>,
        counters: &mut Counters,
    ) -> Result<(), Status> {
        let (inline, signalled) = (false, true);
        while self.queue.has_room()
            && let Some(piece) = self.pulled.pop_front()
        {
            let flags = Flags { inline, signalled };
            self.queue.push(piece.sge(), Opcode::Send(Sge::NONE), flags);
            self.queue.hold(piece);
        }
        // SAFETY: the queue holds each piece until it has completed, and outlives the lane.
        unsafe { self.queue.post(lane, counters) }
    }

    pub(super) fn on_sent(&mut self, id: u64) {
        self.queue.complete(id);
        while let Some(piece) = self.queue.take_completed() {
            self.lent_bytes -= piece.len();
        }
    }
}
