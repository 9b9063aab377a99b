//! How long to wait before connecting again.

use std::time::Duration;

/// Exponential back-off with jitter.
struct Backoff {
    initial: Duration,
    multiplier: f64,
    max: Duration,
    /// The least and the most that a delay is multiplied by.
    jitter: [f64; 2],
}

impl Backoff {
    const RINGCALL: Self = Self {
        initial: Duration::from_millis(5),
        multiplier: 2.0,
        max: Duration::from_millis(500),
        jitter: [0.5, 1.0],
    };

    /// The values of gRPC's Connection Backoff Protocol.
    const GRPC: Self = Self {
        initial: Duration::from_secs(1),
        multiplier: 1.6,
        max: Duration::from_secs(120),
        jitter: [0.8, 1.2],
    };
}

/// The delay after this many failures in a row, given a random number from 0 to 1. A success
/// has a short one too, for a server that finishes the handshake and hangs up.
pub(super) fn delay(is_grpc: bool, failures: u32, random: f64) -> Duration {
    let policy = match (is_grpc, failures) {
        (true, 1..) => Backoff::GRPC,
        _ => Backoff::RINGCALL,
    };
    let growth = policy.multiplier.powf(failures.saturating_sub(1).into());
    let seconds = (policy.initial.as_secs_f64() * growth).min(policy.max.as_secs_f64());
    let [least, most] = policy.jitter;
    Duration::from_secs_f64(seconds * (least + (most - least) * random))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn millis(address: &str, failures: u32, random: f64) -> f64 {
        let delay = delay(address.starts_with("http"), failures, random);
        (delay.as_secs_f64() * 1e3).round()
    }

    #[test]
    fn a_ringcall_server_is_tried_at_least_twice_a_second() {
        let delays = [0, 1, 2, 3, 8, u32::MAX].map(|failures| millis("a:1", failures, 1.0));
        assert_eq!(delays, [5.0, 5.0, 10.0, 20.0, 500.0, 500.0]);
        assert_eq!(millis("a:1", 8, 0.0), 250.0);
    }

    #[test]
    fn a_grpc_server_is_tried_as_its_protocol_says() {
        let delays = [1, 2, 3, u32::MAX].map(|failures| millis("http://a", failures, 0.5));
        assert_eq!(delays, [1000.0, 1600.0, 2560.0, 120_000.0]);
        assert_eq!(
            [0.0, 1.0].map(|r| millis("http://a", 1, r)),
            [800.0, 1200.0]
        );
        let sixth_attempt: f64 = (1..=5).map(|n| millis("http://a", n, 0.0)).sum();
        assert!(sixth_attempt > 10_000.0);
        assert_eq!(millis("http://a", 0, 1.0), 5.0);
    }
}
