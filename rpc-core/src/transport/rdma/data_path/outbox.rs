//! Writes packets.
//!
//! A packet begins in a cell of the link's own buffer. If it outgrows that, it moves to a buffer of
//! the group, which goes back when the send has completed. If the group has none, as when stalled
//! peers hold them all, it takes the whole of the link's own. So a quiet link holds one buffer, and
//! no link ever waits for another.

use std::collections::VecDeque;
use std::ptr;

use zerocopy::IntoBytes;

use super::buffers::{PACKET, Slot};
use super::device::Source;
use super::loans::Loans;
use super::nic::{Nic, Opcode, Sge};
use super::packet::{HEADER, Header, Kind, NOTE, Note, OVERHEAD};
use super::seat::Seat;
use super::send_queue::{Flags, SendQueue};
use crate::types::Counters;

const CELL: usize = 256;
const CELLS: u64 = (PACKET / CELL) as u64;

/// Small sends ask for a completion at least this often.
const MAX_UNSIGNALLED: u32 = 8;

/// What a packet keeps until it has been sent.
pub(super) struct Held {
    pub(super) buffer: Option<Slot>,
    _slice: Option<Source>,
}

/// Notes that wait for a packet.
#[derive(Default)]
pub(super) struct Notes {
    waiting: VecDeque<Note>,
    /// How many have been written into packets.
    pub(super) sealed: u64,
}

impl Notes {
    pub(super) fn push(&mut self, kind: Kind, number: u32, value: u32) {
        self.waiting.push_back(Note::new(kind, number, value));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.waiting.len()
    }
}

pub(super) struct Outbox {
    pub(super) queue: SendQueue<Held>,
    /// The cells. That of a packet is free again once the packet has completed.
    pub(super) own: Slot,
    /// They are in use until this many packets have completed, of which the last takes them all.
    own_taken_until: u64,
    pub(super) borrowed: Option<Slot>,
    /// The memory of the open packet.
    open: Sge,
    /// The bytes of frames in it, and the most that fit. With no packet open, both are zero.
    pub(super) written: usize,
    pub(super) room: usize,
    pub(super) frames: u32,
    inline: u32,
}

impl Outbox {
    pub(super) fn new(own: Slot, depth: u32, inline: u32) -> Self {
        Self {
            queue: SendQueue::new(depth, (depth / 4).min(MAX_UNSIGNALLED)),
            own,
            own_taken_until: 0,
            borrowed: None,
            open: Sge::NONE,
            written: 0,
            room: 0,
            frames: 0,
            inline,
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.room > 0
    }

    /// Opens a packet with room for `len` bytes of frames, unless that must wait for earlier ones to
    /// complete. The send queue has room, and no packet is open.
    #[inline]
    pub(super) fn open<N: Nic>(&mut self, len: usize, seat: &Seat<N>) -> bool {
        let has_cell = self.queue.len() < CELLS && self.queue.completed >= self.own_taken_until;
        if len > CELL - OVERHEAD || !has_cell {
            return self.enlarge(seat);
        }
        let cell = (self.queue.next % CELLS) as usize;
        (self.open, self.room) = (self.own.sge.part(cell * CELL, CELL), CELL - OVERHEAD);
        true
    }

    /// Moves the packet from its cell, if it has begun, to a whole buffer.
    #[inline(never)]
    pub(super) fn enlarge<N: Nic>(&mut self, seat: &Seat<N>) -> bool {
        let borrowed = seat.borrow();
        let slot = match borrowed {
            Some(slot) => slot,
            None if self.queue.len() == 0 => {
                self.own_taken_until = self.queue.next + 1;
                self.own
            }
            None => return false,
        };
        if self.written > 0 {
            // SAFETY: both are this packet's alone, and hold at least that much.
            unsafe { ptr::copy(self.open.start, slot.sge.start, HEADER + self.written) };
        }
        (self.borrowed, self.open, self.room) = (borrowed, slot.sge, PACKET - OVERHEAD);
        true
    }

    /// Adds a frame to the open packet, which has room for it.
    #[inline]
    pub(super) fn write(&mut self, header: &[u8], body: &[u8]) {
        let len = header.len() + body.len();
        assert!(self.written + len <= self.room);
        // SAFETY: the NIC is done with the open packet's memory, and the frame ends within it.
        unsafe {
            let frame = self.open.start.add(HEADER + self.written);
            ptr::copy_nonoverlapping(header.as_ptr(), frame, header.len());
            ptr::copy_nonoverlapping(body.as_ptr(), frame.add(header.len()), body.len());
        }
        self.written += len;
        self.frames += 1;
    }

    /// Closes the open packet, and adds it to the backlog.
    #[inline]
    pub(super) fn seal(&mut self, credits: u32, counters: &mut Counters) {
        self.finish(credits, 0, None, counters);
    }

    /// The same, with as many notes and as much of a loan as fit.
    #[inline(never)]
    pub(super) fn seal_with_trailer(
        &mut self,
        credits: u32,
        notes: &mut Notes,
        loans: &mut Loans,
        counters: &mut Counters,
    ) {
        let start = HEADER + self.written;
        let places = (self.open.len as usize - start) / NOTE;
        let count = places.min(notes.len());
        notes.sealed += count as u64;
        let left = (PACKET - start).saturating_sub((count + 1) * NOTE);
        let slice = (count < places).then(|| loans.next_slice(left)).flatten();
        let (last, slice) = slice.unzip();
        let mut end = start;
        for note in notes.waiting.drain(..count).chain(last) {
            // SAFETY: the NIC is done with the open packet's memory, which has a place for each.
            unsafe {
                ptr::copy_nonoverlapping(note.as_bytes().as_ptr(), self.open.start.add(end), NOTE);
            }
            end += NOTE;
        }
        self.finish(credits, end - start, slice, counters);
    }

    #[inline(always)]
    fn finish(
        &mut self,
        credits: u32,
        notes: usize,
        slice: Option<Source>,
        counters: &mut Counters,
    ) {
        let tail = slice.as_ref().map_or(Sge::NONE, Source::sge);
        let header = Header {
            credits: (credits as u16).into(),
            trailer: ((notes + tail.len as usize) as u16).into(),
        };
        // SAFETY: the NIC is done with the open packet's memory. A header needs no alignment.
        unsafe { self.open.start.cast::<Header>().write(header) };
        let head = self.open.part(0, HEADER + self.written + notes);
        (self.written, self.room, self.frames) = (0, 0, 0);
        let holds = self.borrowed.is_some() || slice.is_some();
        let flags = Flags {
            inline: head.len <= self.inline && slice.is_none(),
            signalled: holds || self.own_taken_until > self.queue.next,
        };
        let signalled = self.queue.push(head, Opcode::Send(tail), flags);
        if holds {
            self.queue.hold(Held {
                buffer: self.borrowed.take(),
                _slice: slice,
            });
        }
        counters.packets += 1;
        counters.inline_sends += u64::from(flags.inline);
        counters.signalled_sends += u64::from(signalled);
    }
}
