//! The buffers that the peer has [lent](super::loans), on their way here.

use std::collections::VecDeque;

use bytes::Bytes;

use super::device::{Found, Lease};
use super::lane::{BULK_DEPTH, Lane, OWN_RECEIVE};
use super::loans::{MAX_LOANS, PULL_THRESHOLD};
use super::nic::{Nic, Receive, Sge};
use super::outbox::Notes;
use super::packet::{Kind, Note, breach};
use super::seat::Seat;
use crate::transport::bulk::landing::Landing;
use crate::types::Status;

/// The most that one receive takes. With the lane's depth, that is 160 µs at 400 Gb/s.
const PIECE: usize = 1 << 20;

/// The lender counts a loan as gone before this side does.
const MAX_FETCHES: usize = 2 * MAX_LOANS;

/// More notes than a peer that grants credit could make this side keep.
const MAX_NOTES: usize = 1 << 15;

/// A buffer that has arrived, and its token.
pub(super) type Fetched = Option<(u64, Bytes)>;

/// A large loan that is wanted.
struct Wanted {
    number: u32,
    token: u64,
    len: usize,
}

/// One that the NIC writes into its landing.
struct Pulled {
    wanted: Wanted,
    /// The bytes that receives have been posted for, and those that have come.
    covered: usize,
    filled: usize,
    lease: Lease,
    landing: Landing,
}

/// One that comes in slices.
struct Sliced {
    number: u32,
    /// What the protocol has said: nothing yet, that it is not wanted, or its token.
    claim: Option<Option<u64>>,
    len: usize,
    filled: usize,
    landing: Landing,
}

#[derive(Default)]
pub(super) struct Fetches {
    /// They get memory only in their turn, so that a queue of them holds none.
    waiting: VecDeque<Wanted>,
    pulled: VecDeque<Pulled>,
    /// The length of each posted receive.
    pieces: VecDeque<u32>,
    sliced: Vec<Sliced>,
    pub(super) bytes_copied: u64,
}

impl Fetches {
    pub(super) fn fetch<N: Nic>(
        &mut self,
        seat: &Seat<N>,
        notes: &mut Notes,
        number: u32,
        len: usize,
        token: Option<u64>,
    ) -> Result<Fetched, Status> {
        if len < PULL_THRESHOLD {
            let place = self.find_or_add(seat, number, len)?;
            if self.sliced[place].claim.replace(token).is_some() {
                return Err(breach("lent one buffer twice"));
            }
            return Ok(self.finish(place));
        }
        self.check_room(notes.len())?;
        match token {
            Some(token) => self.waiting.push_back(Wanted { number, token, len }),
            None => notes.push(Kind::Decline, number, 0),
        }
        Ok(None)
    }

    fn check_room(&self, notes: usize) -> Result<(), Status> {
        let count = self.waiting.len() + self.pulled.len() + self.sliced.len();
        match count < MAX_FETCHES && notes < MAX_NOTES {
            true => Ok(()),
            false => Err(breach("lent more buffers than it may")),
        }
    }

    /// A small loan's ticket and its first slice may come in either order.
    fn find_or_add<N: Nic>(
        &mut self,
        seat: &Seat<N>,
        number: u32,
        len: usize,
    ) -> Result<usize, Status> {
        let place = self.sliced.iter().position(|it| it.number == number);
        match place {
            Some(place) if self.sliced[place].len == len => return Ok(place),
            None if (1..PULL_THRESHOLD).contains(&len) => self.check_room(0)?,
            _ => return Err(breach("gave a false length for a lent buffer")),
        }
        self.sliced.push(Sliced {
            number,
            claim: None,
            len,
            filled: 0,
            landing: seat.landing(len)?,
        });
        Ok(self.sliced.len() - 1)
    }

    pub(super) fn on_slice<N: Nic>(
        &mut self,
        seat: &Seat<N>,
        note: Note,
        bytes: &[u8],
    ) -> Result<Fetched, Status> {
        let place = match note.value.get() {
            0 => (self
                .sliced
                .iter()
                .position(|it| it.number == note.number.get()))
            .ok_or_else(|| breach("sent a slice that was not asked for"))?,
            len => self.find_or_add(seat, note.number.get(), len as usize)?,
        };
        let sliced = &mut self.sliced[place];
        if bytes.len() > sliced.len - sliced.filled {
            return Err(breach("sent more than it had lent"));
        }
        // SAFETY: the landing is this loan's alone, and has room for its length.
        unsafe {
            let next = sliced.landing.start().add(sliced.filled);
            next.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        sliced.filled += bytes.len();
        self.bytes_copied += bytes.len() as u64;
        Ok(self.finish(place))
    }

    fn finish(&mut self, place: usize) -> Fetched {
        let sliced = &self.sliced[place];
        let claim = sliced.claim.filter(|_| sliced.filled == sliced.len)?;
        let landing = self.sliced.swap_remove(place).landing;
        // SAFETY: its slices have covered it.
        claim.map(|token| (token, unsafe { landing.finish() }))
    }

    pub(super) fn has_unpulled(&self) -> bool {
        let is_partial = |last: &Pulled| last.covered < last.wanted.len;
        !self.waiting.is_empty() || self.pulled.back().is_some_and(is_partial)
    }

    /// Posts the receives that there is room for, and says so to the peer.
    pub(super) fn pull<N: Nic>(
        &mut self,
        lane: &mut Lane<N>,
        seat: &Seat<N>,
        notes: &mut Notes,
    ) -> Result<(), Status> {
        while self.pieces.len() < BULK_DEPTH as usize {
            if let Some(last) = self.pulled.back_mut()
                && last.covered < last.wanted.len
            {
                let len = PIECE.min(last.wanted.len - last.covered);
                let start = last.landing.start().wrapping_add(last.covered);
                let (id, buffer) = (OWN_RECEIVE, Sge::new(start, len, last.lease.key));
                last.covered += len;
                self.pieces.push_back(buffer.len);
                // SAFETY: the landing is kept, untouched, until its last piece has completed or
                // the lane is gone.
                unsafe { lane.post_receives(&[Receive { id, buffer }]) }?;
                notes.push(Kind::Pull, last.wanted.number, buffer.len);
                continue;
            }
            let Some(next) = self.waiting.front() else {
                break;
            };
            match seat.registered_landing(next.len) {
                Found::Now((lease, landing)) => self.pulled.push_back(Pulled {
                    wanted: self.waiting.pop_front().expect("it is there"),
                    covered: 0,
                    filled: 0,
                    lease,
                    landing,
                }),
                // The pool may have room again once the earlier ones have been delivered.
                Found::Never if self.pulled.is_empty() => self.pull_slices(notes)?,
                Found::Never | Found::Later => break,
            }
        }
        Ok(())
    }

    /// Asks for all that wait in slices, since there is no bulk lane.
    pub(super) fn pull_all_in_slices(&mut self, notes: &mut Notes) -> Result<(), Status> {
        (0..self.waiting.len()).try_for_each(|_| self.pull_slices(notes))
    }

    fn pull_slices(&mut self, notes: &mut Notes) -> Result<(), Status> {
        let Wanted { number, token, len } = self.waiting.pop_front().expect("one is waiting");
        self.sliced.push(Sliced {
            number,
            claim: Some(Some(token)),
            len,
            filled: 0,
            landing: Landing::heap(len)?,
        });
        notes.push(Kind::PullSlices, number, 0);
        Ok(())
    }

    /// Takes the completion of the oldest receive.
    pub(super) fn on_received(&mut self, len: u32) -> Result<Fetched, Status> {
        // The rest of a short piece would be whatever the pool's memory held before.
        if self.pieces.front() != Some(&len) {
            self.pieces.clear();
            return Err(breach("sent less than it had lent"));
        }
        self.pieces.pop_front();
        let first = self.pulled.front_mut().expect("a piece has its loan");
        first.filled += len as usize;
        if first.filled < first.wanted.len {
            return Ok(None);
        }
        let done = self.pulled.pop_front().expect("it is there");
        drop(done.lease);
        // SAFETY: its pieces cover it, and each has completed whole.
        Ok(Some((done.wanted.token, unsafe { done.landing.finish() })))
    }
}
