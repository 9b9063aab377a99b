//! The buffers that the peer may be reading.
//!
//! A peer that outlives the connection may still hold them, so the timer keeps the ledger after its
//! link has gone, until the peer has released them all or has died.

use std::io::PipeReader;
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::control_block::{ControlBlock, SLOTS};
use crate::memory::LoanHolder;
use crate::sys::lock;
use crate::sys::timer::Alarm;

/// Once the link has gone, the timer collects at intervals that double from the first to the last.
const FIRST_WAIT: Duration = Duration::from_millis(5);
const LAST_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Loan {
    pub(super) slot: u16,
    pub(super) bytes: Bytes,
    /// Which of the lender's pools it is from, and how much of that pool it holds.
    pub(super) pool: usize,
    pub(super) weight: usize,
    /// The returns that have arrived. The release may overtake them, and then waits for them.
    pub(super) returns: u8,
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

impl Peer {
    fn has_let_go(&self) -> bool {
        let mut pipe = [PollFd::new(&self.pipe, PollFlags::empty())];
        poll(&mut pipe, Some(&Timespec::default())).is_ok()
            && pipe[0].revents().contains(PollFlags::HUP)
    }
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
        let of_pool = book.loans.iter().filter(|loan| loan.pool == pool);
        let bytes = of_pool.map(|loan| loan.weight).sum();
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

    pub(super) fn enter(&self, loan: Loan) {
        lock(&self.book).loans.push(loan);
    }

    /// Counts a return, and finds its bytes and their pool.
    pub(super) fn take_back(&self, slot: u16, offset: usize, len: usize) -> Option<(Bytes, usize)> {
        let mut book = lock(&self.book);
        let loan = book.loans.iter_mut().find(|loan| loan.slot == slot)?;
        let end = offset
            .checked_add(len)
            .filter(|end| *end <= loan.bytes.len())?;
        loan.returns = loan.returns.saturating_add(1);
        Some((loan.bytes.slice(offset..end), loan.pool))
    }

    pub(super) fn close(self: &Arc<Self>) {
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
        let all = book.closed && peer.has_let_go();
        let is_over = |loan: &mut Loan| {
            let returns = peer.control_block.released(loan.slot);
            all || returns.is_some_and(|sent| book.closed || sent <= loan.returns)
        };
        let over: Vec<_> = book.loans.extract_if(.., is_over).collect();
        book.free.extend(over.iter().map(|loan| loan.slot));
        if book.closed && book.loans.is_empty() {
            *book = Book::default();
        }
        // The buffers are dropped without the lock, since that may run a user's code.
        drop(guard);
    }

    fn is_finished(&self) -> bool {
        lock(&self.book).peer.is_none()
    }
}
