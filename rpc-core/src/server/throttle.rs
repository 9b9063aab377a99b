//! Keeps peers from filling the log.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sys::lock;

/// The lines that one throttle lets through in each period.
const BURST: u64 = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// Rations one kind of log line.
#[derive(Default)]
pub(super) struct Throttle(Mutex<State>);

#[derive(Default)]
struct State {
    period_end: Option<Instant>,
    lines: u64,
}

impl Throttle {
    /// If a line may be written, the number that were left out just before it.
    pub(super) fn admit(&self, now: Instant) -> Option<u64> {
        let mut state = lock(&self.0);
        let mut suppressed = 0;
        if state.period_end.is_none_or(|end| end <= now) {
            state.period_end = Some(now + PERIOD);
            suppressed = std::mem::take(&mut state.lines).saturating_sub(BURST);
        }
        state.lines += 1;
        (state.lines <= BURST).then_some(suppressed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_of_a_period_counts_those_that_were_left_out() {
        let (throttle, start) = (Throttle::default(), Instant::now());
        let written: Vec<_> = (0..25).filter_map(|_| throttle.admit(start)).collect();
        assert_eq!(written, [0; BURST as usize]);
        assert_eq!(throttle.admit(start + PERIOD), Some(25 - BURST));
        assert_eq!(throttle.admit(start + PERIOD), Some(0));
    }
}
