//! Tells a decoder that the thread's stack is nearly used up. A limit on depth is not enough, since
//! each level takes stack in proportion to the size of its type.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;

/// What is kept for the level that is about to start, or a quarter of a smaller stack.
const RESERVE: usize = 512 << 10;

thread_local! {
    /// The addresses of the reserve. Until they are known, every address is below their end.
    static RESERVED: Cell<(usize, usize)> = const { Cell::new((0, usize::MAX)) };
}

#[inline(always)]
pub(crate) fn is_low() -> bool {
    let marker = MaybeUninit::<u8>::uninit();
    let here = marker.as_ptr().addr();
    here < RESERVED.get().1 && is_reserved(here)
}

/// A coroutine's own stack may lie below the thread's, and nothing is known of it.
#[cold]
fn is_reserved(address: usize) -> bool {
    if RESERVED.get().1 == usize::MAX {
        let stack = bounds().unwrap_or_default();
        RESERVED.set((stack.start, stack.start + RESERVE.min(stack.len() / 4)));
    }
    let (start, end) = RESERVED.get();
    (start..end).contains(&address)
}

fn bounds() -> Option<Range<usize>> {
    let mut attributes = MaybeUninit::uninit();
    let (mut start, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only once the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    Some(start.addr()..start.addr() + len)
}
