//! Keeps a task from waiting behind a worker that blocks.
//!
//! A task that a tokio worker spawns or wakes goes to a slot from which no other worker steals.

use std::sync::Arc;
use std::task::{Wake, Waker};

use tokio::runtime::Handle;

/// Moves the task in this worker's slot to the queue that others steal from, by putting a second
/// one there.
pub(crate) fn share_last_task() {
    if let Ok(runtime) = Handle::try_current()
        && runtime.metrics().num_workers() > 1
    {
        runtime.spawn(async {});
    }
}

/// A waker whose task runs even if the thread that woke it then blocks.
#[cfg_attr(not(feature = "ucx"), expect(dead_code))]
pub(crate) fn shared(waker: &Waker) -> Waker {
    struct Shared(Waker);

    impl Wake for Shared {
        fn wake(self: Arc<Self>) {
            self.0.wake_by_ref();
            share_last_task();
        }
    }
    Arc::new(Shared(waker.clone())).into()
}
