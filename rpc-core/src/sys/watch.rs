//! A value that tasks can wait on.
//!
//! tokio's `watch` wakes them in a random order, so a simulation would not repeat itself.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

/// Clones share the value.
#[derive(Debug, Default)]
pub(crate) struct Watch<T>(Arc<(Mutex<T>, Notify)>);

impl<T> Clone for Watch<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Watch<T> {
    /// The value. Nobody hears of a change that is made through this.
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        super::lock(&self.0.0)
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut T)) {
        change(&mut self.lock());
        self.0.1.notify_waiters();
    }

    /// Waits until `find` finds something, now or after an update. Cancel safe.
    pub(crate) async fn wait_for<R>(&self, find: impl Fn(&T) -> Option<R>) -> R {
        loop {
            let updated = pin!(self.0.1.notified());
            if let Some(found) = { find(&self.lock()) } {
                return found;
            }
            updated.await;
        }
    }
}
