//! The buffers that the peer may be reading.
//!
//! A peer that outlives the connection may still hold them, so the timer keeps the ledger after its
//! link has gone, until the peer has released them all or has died.

use std::io::PipeReader;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::control_block::{ControlBlock, SLOTS};
use super::is_other_end_closed;
use crate::memory::budget::Charge;
use crate::memory::{Lent, LoanHolder};
use crate::sys::lock;
use crate::sys::timer::Alarm;

/// Once the link has gone, the timer collects at intervals that double from the first to the last.
const FIRST_WAIT: Duration = Duration::from_millis(5);
const LAST_WAIT: Duration = Duration::from_secs(1);

/// The ledgers that outlive their link, each with a descriptor and the link's rings.
static ORPHANS: AtomicUsize = AtomicUsize::new(0);

/// While there are this many, no other is opened. From half as many, peers are asked to copy what
/// they could not detach.
pub(super) const MAX_ORPHANS: usize = 256;

pub(super) fn orphans() -> usize {
    ORPHANS.load(Relaxed)
}

/// What a loan takes from the moment that its ticket is made.
pub(super) struct Claim {
    pub(super) slot: u16,
    /// Which of the lender's pools it is from.
    pub(super) pool: usize,
    pub(super) block: Lent,
    /// For a block of a shared pool. One of the connection's own counts through its slab.
    pub(super) _charge: Option<Charge>,
}

struct Loan {
    claim: Claim,
    bytes: Bytes,
    /// The returns that have arrived. The release may overtake them, and then waits for them.
    returns: u8,
}

pub(super) struct Ledger {
    book: Mutex<Book>,
}

/// How the peer's releases are seen.
struct Peer {
    control_block: ControlBlock,
    /// The peer keeps the other end open while it has the link or any loan.
    pipe: PipeReader,
    alarm: Alarm,
}

#[derive(Default)]
struct Book {
    /// Dropped with the last loan of a closed ledger, which a pool may keep for longer.
    peer: Option<Peer>,
    loans: Vec<Loan>,
    /// Slots that have been used, and are free again.
    free: Vec<u16>,
    slots_used: usize,
    /// The link has gone.
    closed: bool,
}

impl Ledger {
    pub(super) fn new(control_block: ControlBlock, pipe: PipeReader) -> Self {
        let alarm = Alarm::default();
        let book = Mutex::new(Book {
            peer: Some(Peer {
                control_block,
                pipe,
                alarm,
            }),
            ..Book::default()
        });
        Self { book }
    }

    /// The slots that are taken, and the bytes of `pool` that their loans hold.
    pub(super) fn held(&self, pool: usize) -> (usize, usize) {
        let book = lock(&self.book);
        let of_pool = book.loans.iter().filter(|loan| loan.claim.pool == pool);
        let bytes = of_pool.map(|loan| loan.claim.block.weight()).sum();
        (book.slots_used - book.free.len(), bytes)
    }

    /// Takes a slot. There must be one left.
    pub(super) fn take_slot(&self) -> u16 {
        let mut book = lock(&self.book);
        book.free.pop().unwrap_or_else(|| {
            assert!(book.slots_used < SLOTS);
            book.slots_used += 1;
            book.slots_used as u16 - 1
        })
    }

    pub(super) fn enter(&self, claim: Claim, bytes: Bytes) {
        let returns = 0;
        lock(&self.book).loans.push(Loan {
            claim,
            bytes,
            returns,
        });
    }

    /// Counts a return, and finds its bytes and their pool.
    pub(super) fn take_back(&self, slot: u16, offset: usize, len: usize) -> Option<(Bytes, usize)> {
        let mut book = lock(&self.book);
        let loan = book.loans.iter_mut().find(|loan| loan.claim.slot == slot)?;
        let end = offset
            .checked_add(len)
            .filter(|end| *end <= loan.bytes.len())?;
        loan.returns = loan.returns.saturating_add(1);
        Some((loan.bytes.slice(offset..end), loan.claim.pool))
    }

    pub(super) fn close(self: &Arc<Self>) {
        ORPHANS.fetch_add(1, Relaxed);
        lock(&self.book).closed = true;
        self.watch(FIRST_WAIT);
    }

    /// Collects now, and again after `wait` if any loan is left.
    fn watch(self: &Arc<Self>, wait: Duration) {
        self.collect();
        if let Some(peer) = &mut lock(&self.book).peer {
            let next = Arc::new(Watch(self.clone(), LAST_WAIT.min(2 * wait)));
            peer.alarm.set(Instant::now() + wait, next.into());
        }
    }
}

struct Watch(Arc<Ledger>, Duration);

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        self.0.watch(self.1);
    }
}

impl LoanHolder for Ledger {
    fn collect(&self) {
        let mut guard = lock(&self.book);
        let book = &mut *guard;
        let Some(peer) = &book.peer else { return };
        let all = book.closed && is_other_end_closed(&peer.pipe);
        let is_over = |loan: &mut Loan| {
            let returns = peer.control_block.released(loan.claim.slot);
            all || returns.is_some_and(|sent| book.closed || sent <= loan.returns)
        };
        let over: Vec<_> = book.loans.extract_if(.., is_over).collect();
        book.free.extend(over.iter().map(|loan| loan.claim.slot));
        if book.closed && book.loans.is_empty() {
            *book = Book::default();
            ORPHANS.fetch_sub(1, Relaxed);
        }
        // The buffers are dropped without the lock, since that may run a user's code.
        drop(guard);
    }

    fn is_finished(&self) -> bool {
        lock(&self.book).peer.is_none()
    }
}
