//! Loans that the application keeps after their link has gone.
//!
//! Each would keep its whole slab, the link's rings and a descriptor. So they are copied to private
//! memory, at the addresses that they have.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::view::Borrowed;
use crate::sys::background;

/// The longer the copy, the longer it is put off, in case the application is about to drop them.
const WAIT_PER_BYTE: Duration = Duration::from_nanos(10);

/// Loans that must stay until their lender dies are looked at again after waits that double to this.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Takes all the loans that a link, which is ending, has handed over in place.
pub(super) fn schedule(mut loans: Vec<Weak<Borrowed>>) {
    loans.retain(|loan| loan.strong_count() > 0);
    let bytes: usize = loans
        .iter()
        .filter_map(Weak::upgrade)
        .map(|loan| loan.len())
        .sum();
    let copying = WAIT_PER_BYTE * u32::try_from(bytes).unwrap_or(u32::MAX);
    detach_after(loans, background::SOON + copying);
}

fn detach_after(loans: Vec<Weak<Borrowed>>, wait: Duration) {
    if loans.is_empty() {
        return;
    }
    background::after(wait, move || {
        let mut held: Vec<_> = loans.iter().filter_map(Weak::upgrade).collect();
        held.sort_by_key(|loan| Arc::as_ptr(&loan.view));
        let by_view = held.chunk_by(|a, b| Arc::ptr_eq(&a.view, &b.view));
        // SAFETY: only loans that were handed over in place are read once the link has gone, and
        // these are all that are left of those.
        let stuck = by_view.filter(|loans| !unsafe { loans[0].view.detach(loans) });
        let stuck = stuck.flatten().map(Arc::downgrade).collect();
        detach_after(stuck, LAST_WAIT.min(2 * wait));
    });
}
