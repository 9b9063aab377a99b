//! The signal that a server is shutting down.

use super::Context;
use crate::sys::watch::Watch;

/// Clones are the same signal.
#[derive(Clone, Default)]
pub(crate) struct Shutdown(Watch<bool>);

impl Shutdown {
    pub(crate) fn signal(&self) {
        self.0.update(|signalled| *signalled = true);
    }

    pub(crate) async fn signalled(&self) {
        self.0.wait_for(|signalled| signalled.then_some(())).await;
    }
}

impl std::fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Shutdown({})", *self.0.lock())
    }
}

impl Context {
    /// In a handler, completes when the server gets its signal to shut down, or is dropped. A stream
    /// that would never end can then end by itself, within the
    /// [grace period](crate::ServerBuilder::shutdown_grace). Elsewhere it never completes.
    ///
    /// ```
    /// use ringcall::{Context, Status, Streaming};
    ///
    /// fn watch(cx: &Context) -> Streaming<String> {
    ///     let shutdown = cx.shutdown();
    ///     Streaming::produce(1, |sender| async move {
    ///         sender.send("watching".into()).await?;
    ///         shutdown.await;
    ///         Err(Status::unavailable("the server is shutting down; watch another"))
    ///     })
    /// }
    /// ```
    pub fn shutdown(&self) -> impl Future<Output = ()> + Send + use<> {
        let shutdown = self.peer().and_then(|peer| peer.shutdown.clone());
        async move { shutdown.unwrap_or_default().signalled().await }
    }
}
