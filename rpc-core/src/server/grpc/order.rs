//! Runs the ordered calls of one HTTP/2 connection in the order of their streams.

use std::collections::HashMap;

use tokio::sync::oneshot;

/// For each service, what says that its last ordered call has ended.
#[derive(Default)]
pub(super) struct Order(HashMap<&'static str, oneshot::Receiver<()>>);

/// A call's place. The next call's turn comes when this is dropped.
pub(super) struct Place {
    previous: Option<oneshot::Receiver<()>>,
    _ended: oneshot::Sender<()>,
}

impl Order {
    pub(super) fn join(&mut self, service: &'static str) -> Place {
        let (_ended, next) = oneshot::channel();
        let previous = self.0.insert(service, next);
        Place { previous, _ended }
    }
}

impl Place {
    /// Runs `call` in its turn. Even one that has been cancelled waits, so that none is overtaken.
    pub(super) async fn run(mut self, call: impl Future<Output = ()>) {
        if let Some(previous) = self.previous.take() {
            // Nothing is ever sent.
            let _ = previous.await;
        }
        call.await;
        drop(self);
    }
}
