//! Finds a peer that has stopped while its host still answers.

use std::time::Duration;

use h2::{Ping, PingPong};

use crate::connection::Settings;
use crate::sys::timer::Clock;
use crate::types::Status;

/// Completes if a ping goes unanswered. With no `interval` none is sent.
pub(super) fn silence(
    mut pings: PingPong,
    interval: Option<Duration>,
    settings: &Settings,
    clock: Clock,
) -> impl Future<Output = Status> + use<> {
    let limit = Duration::from_millis(settings.parameters.keepalive_ms);
    async move {
        if let Some(interval) = interval {
            loop {
                clock.sleep(interval).await;
                match clock.timeout(limit, pings.ping(Ping::opaque())).await {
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
