//! The tokio runtime on which a channel runs its tasks.

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::task::coop;

use crate::sys::fork::Generation;

/// A runtime of this process, or of one that this was forked from.
#[derive(Clone)]
pub(super) struct Runtime {
    handle: Handle,
    generation: Generation,
}

impl Runtime {
    /// The caller's, if it has one.
    pub(super) fn current() -> Option<Self> {
        Some(Self {
            handle: Handle::try_current().ok()?,
            generation: Generation::current(),
        })
    }

    /// A forked child has none of the runtime's threads, and so gets no handle.
    #[inline]
    pub(super) fn handle(&self) -> Option<&Handle> {
        (!self.generation.is_inherited()).then_some(&self.handle)
    }

    /// The handle, unless the runtime has stopped or is stopping.
    pub(super) fn if_alive(&self) -> Option<Handle> {
        // Such a runtime cancels a new task at once, and has no other way to tell.
        let probe = coop::unconstrained(self.handle()?.spawn(async {}));
        let stopped = matches!(probe.now_or_never(), Some(Err(_)));
        (!stopped).then(|| self.handle.clone())
    }
}
