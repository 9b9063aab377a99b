//! Finds a peer that has stopped while its host still answers.

use std::time::Duration;

use h2::{Ping, PingPong};

use crate::connection::Settings;
use crate::sys::timer;
use crate::types::Status;

/// Completes if a ping goes unanswered. With no `interval` none is sent.
pub(super) fn silence(
    mut pings: PingPong,
    interval: Option<Duration>,
    settings: &Settings,
) -> impl Future<Output = Status> + use<> {
    let limit = Duration::from_millis(settings.parameters.keepalive_ms);
    async move {
        if let Some(interval) = interval {
            loop {
                timer::sleep(interval).await;
                match timer::timeout(limit, pings.ping(Ping::opaque())).await {
                    Some(Ok(_)) => {}
                    // The connection has ended, and reports why.
                    Some(Err(_)) => break,
                    None => {
                        return Status::unavailable(format!("no answer to a ping in {limit:?}"));
                    }
                }
            }
        }
        std::future::pending().await
    }
}

/// Defines the setter of a builder that has a `ping_interval` field.
macro_rules! ping_setter {
    () => {
        /// Pings a gRPC peer this often, and closes the connection if an answer takes longer than
        /// [`keepalive`](Self::keepalive). It is off by default, because gRPC's servers hang up on
        /// a client that pings more often than they allow. The interval is at least 1 ms.
        pub fn grpc_ping_interval(mut self, interval: std::time::Duration) -> Self {
            self.ping_interval = Some(interval);
            self
        }

        fn check_ping_interval(&self) -> Result<(), crate::types::Status> {
            if let Some(interval) = self.ping_interval {
                let least = std::time::Duration::from_millis(1);
                crate::types::setting::at_least("grpc_ping_interval", interval, least)?;
            }
            Ok(())
        }
    };
}

pub(crate) use ping_setter;
