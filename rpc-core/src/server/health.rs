//! Whether a server's services are fit for calls.

use std::collections::HashMap;

use crate::sys::watch::Watch;

/// What a server tells [balanced](crate::Channel::balanced) channels and gRPC's health checks.
/// Clones are the same record.
///
/// Every service of the server starts out as serving, and so does the server as a whole, whose
/// name is `""`. From the signal to shut down, none is.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// let server = ringcall::Server::builder().bind("127.0.0.1:0").await?;
/// let health = server.health();
/// tokio::spawn(server.serve());
/// health.set_serving("", false); // Load balancers now send their calls elsewhere.
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Health(pub(super) Watch<Record>);

#[derive(Debug, Default)]
pub(super) struct Record {
    serving: HashMap<String, bool>,
    pub(super) stopping: bool,
}

impl Record {
    /// Whether `service` is serving, if it is known.
    pub(super) fn get(&self, service: &str) -> Option<bool> {
        Some(*self.serving.get(service)? && !self.stopping)
    }
}

impl Health {
    /// Says whether `service`, which may be any name, is fit for calls. It stops no call.
    pub fn set_serving(&self, service: impl Into<String>, serving: bool) {
        self.0.update(|record| {
            record.serving.insert(service.into(), serving);
        });
    }

    /// Whether `service` is known and serving. A readiness probe can answer with this.
    pub fn is_serving(&self, service: &str) -> bool {
        self.0.lock().get(service) == Some(true)
    }

    /// Has the server and its `services` serve, unless they have been set otherwise.
    pub(super) fn start<'a>(&self, services: impl Iterator<Item = &'a str>) {
        self.0.update(|record| {
            for service in services.chain([""]) {
                record.serving.entry(service.into()).or_insert(true);
            }
        });
    }

    /// Tells the watchers that nothing serves, and ends their streams, which would hold up a
    /// shutdown.
    pub(super) fn stop(&self) {
        self.0.update(|record| record.stopping = true);
    }

    /// Whether a client that follows `service` may stay. It may for a name that is unknown, so that
    /// the hello tells nobody which services there are.
    pub(super) fn admits(&self, service: &str) -> bool {
        self.0.lock().get(service) != Some(false)
    }

    /// Completes once that is no longer so.
    pub(super) async fn withdrawn(&self, service: &str) {
        let is_withdrawn = |record: &Record| (record.get(service) == Some(false)).then_some(());
        self.0.wait_for(is_withdrawn).await;
    }
}
