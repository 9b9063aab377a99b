//! The words of the control page through which one side's loans are settled.
//!
//! The peer can write any of them. A lie there changes only which bytes the liar itself is shown
//! or is taken to have sent, or ends its connection.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::transport::shm::segment::Segment;

/// The loans that can be out at once.
pub(super) const SLOTS: usize = 1024;
/// The slabs that a peer can know at once.
pub(super) const SLABS: usize = 512;
/// How often parts of one loan can be sent back by reference.
pub(super) const MAX_RETURNS: u8 = u8::MAX - 1;

/// The lender writes these: a count of bytes, its latest offer, and a bit for each live slab.
const FILLED: usize = 0;
const OFFER: usize = 8;
const LIVE: usize = 16;
/// The borrower writes these: a count of bytes, its answer, a count of releases, and a byte for
/// each slot. That is zero while the loan is held, and then one more than its count of returns.
const SEEN: usize = 128;
const ANSWER: usize = SEEN + 8;
const RELEASES: usize = ANSWER + 8;
const STATES: usize = RELEASES + 8;

/// Says that a slab's descriptor is on the socket: a count of offers, above the slab's number.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Offer(u64);

impl Offer {
    pub(super) fn next(self, slab: u16) -> Self {
        Self(((self.0 >> 16) + 1) << 16 | u64::from(slab))
    }

    pub(super) fn slab(self) -> usize {
        usize::from(self.0 as u16)
    }
}

#[derive(Clone)]
pub(in crate::transport::shm) struct ControlBlock {
    segment: Arc<Segment>,
    start: usize,
}

impl ControlBlock {
    pub(in crate::transport::shm) const SIZE: usize = (STATES + SLOTS).next_multiple_of(128);

    pub(in crate::transport::shm) fn new(segment: Arc<Segment>, start: usize) -> Self {
        Self { segment, start }
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        self.segment.u64_at(self.start + offset)
    }

    fn state(&self, slot: u16) -> &AtomicU8 {
        assert!(usize::from(slot) < SLOTS);
        self.segment.u8_at(self.start + STATES + usize::from(slot))
    }

    /// All the bytes that the lender has copied into buffers after it lent them.
    pub(super) fn filled(&self) -> u64 {
        self.word(FILLED).load(Acquire)
    }

    pub(super) fn set_filled(&self, bytes: u64) {
        self.word(FILLED).store(bytes, Release);
    }

    /// All the bytes of staged loans whose tickets the borrower has seen.
    pub(super) fn seen(&self) -> u64 {
        self.word(SEEN).load(Relaxed)
    }

    pub(super) fn add_seen(&self, bytes: u64) {
        self.word(SEEN).fetch_add(bytes, Relaxed);
    }

    #[inline]
    pub(super) fn offer(&self) -> Offer {
        Offer(self.word(OFFER).load(Acquire))
    }

    pub(super) fn set_offer(&self, offer: Offer) {
        self.word(OFFER).store(offer.0, Release);
    }

    /// Whether the borrower has mapped the slab of `offer`, once it has tried.
    pub(super) fn answer(&self, offer: Offer) -> Option<bool> {
        let answer = self.word(ANSWER).load(Acquire);
        (answer >> 1 == offer.0).then_some(answer & 1 == 1)
    }

    pub(super) fn set_answer(&self, offer: Offer, mapped: bool) {
        self.word(ANSWER)
            .store(offer.0 << 1 | u64::from(mapped), Release);
    }

    pub(super) fn is_live(&self, slab: usize) -> bool {
        self.word(LIVE + slab / 64 * 8).load(Relaxed) & 1 << (slab % 64) != 0
    }

    pub(super) fn set_live(&self, slab: usize, live: bool) {
        let (word, bit) = (self.word(LIVE + slab / 64 * 8), slab % 64);
        let others = word.load(Relaxed) & !(1 << bit);
        word.store(others | u64::from(live) << bit, Relaxed);
    }

    /// Marks a slot as held. The ring orders this before the borrower's release.
    pub(super) fn hold(&self, slot: u16) {
        self.state(slot).store(0, Relaxed);
    }

    /// Says that the loan is read no more, and how many returns of it were sent.
    pub(super) fn release(&self, slot: u16, returns: u8) {
        self.state(slot).store(returns + 1, Release);
        self.word(RELEASES).fetch_add(1, Release);
    }

    /// Changes with every release.
    #[inline]
    pub(super) fn releases(&self) -> u64 {
        self.word(RELEASES).load(Acquire)
    }

    /// If the loan has been released, how many returns of it were sent.
    pub(super) fn released(&self, slot: u16) -> Option<u8> {
        self.state(slot).load(Acquire).checked_sub(1)
    }
}
