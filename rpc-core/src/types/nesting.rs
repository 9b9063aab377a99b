//! Counts the handlers that wait for a call, so that it never waits behind their own calls.

use std::cell::Cell;

thread_local! {
    static DEPTH: Cell<u8> = const { Cell::new(0) };
}

/// The depth of a call that this thread makes now.
#[inline]
pub(crate) fn depth() -> u8 {
    DEPTH.get()
}

/// Runs one poll of a call that a task makes on behalf of a caller at this depth.
pub(crate) fn at<T>(depth: u8, poll: impl FnOnce() -> T) -> T {
    let _restore = InHandler(DEPTH.replace(depth));
    poll()
}

/// Lasts for one poll of a handler. Tasks that it spawns are polled outside.
pub(crate) struct InHandler(u8);

impl InHandler {
    /// `depth` is that of the handler's own call.
    #[inline]
    pub(crate) fn enter(depth: u8) -> Self {
        Self(DEPTH.replace(depth + 1))
    }
}

impl Drop for InHandler {
    #[inline]
    fn drop(&mut self) {
        DEPTH.replace(self.0);
    }
}
