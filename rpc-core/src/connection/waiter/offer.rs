//! Offers a spinning thread's core to the threads that wait for it.
//!
//! Where there are more busy threads than cores, the one that a spin waits for may need that very
//! core. Handing it over costs a fraction of a sleep and a wake-up. But a thread that computes keeps
//! it for a whole time slice, which a sleeper would have cut short, so offers then become rare.

use std::cell::Cell;

use tokio::runtime::Handle;

use crate::sys::clock::Moment;

/// A thread that keeps the core for longer was probably stopped by the scheduler's tick.
const GREEDY: u64 = 1_000_000;

/// The longest pause in offers, as a multiple of the time that the last one lost.
const MAX_PAUSE: u64 = 4096;

/// What one thread has learned from its offers.
#[derive(Clone, Copy, Default)]
pub(super) struct Offers {
    next: Moment,
    pause: u64,
}

impl Offers {
    pub(super) fn is_due(&self, now: Moment) -> bool {
        now >= self.next
    }

    /// Notes that other threads had the core from `began` until `now`.
    pub(super) fn taken(&mut self, began: Moment, now: Moment) {
        match now.0.saturating_sub(began.0) {
            ..GREEDY => self.pause -= self.pause.div_ceil(64),
            lost => {
                self.pause = (4 * self.pause + 1).min(MAX_PAUSE);
                self.next = now + self.pause * lost.min(4 * GREEDY);
            }
        }
    }
}

/// Makes an offer if one is due, and says whether another thread has had the core since the last.
#[inline(never)]
pub(in crate::connection) fn offer_core(now: Moment) -> bool {
    thread_local! {
        static OFFERS: Cell<(Offers, libc::c_long)> = Cell::default();
    }
    let (mut offers, before) = OFFERS.get();
    // Among runtimes with several workers the core mostly goes to a spare one, which then contends
    // with the busy one for their connection.
    let has_workers = Handle::try_current().is_ok_and(|it| it.metrics().num_workers() > 1);
    if has_workers || !offers.is_due(now) {
        return false;
    }
    std::thread::yield_now();
    let (after, back) = (switches(), Moment::now());
    if after != before {
        offers.taken(now, back);
        OFFERS.set((offers, after));
    }
    after != before
}

/// How often this thread has lost its core while it could have run. The time that an offer takes
/// would not tell that where system calls are slow.
fn switches() -> libc::c_long {
    // SAFETY: the struct is plain integers, and the kernel writes only to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw
    }
}
