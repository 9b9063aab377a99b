//! Timing and checking calls, in the same way for every contender.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;

use super::payload::{check, message};
use crate::job::load::Load;

/// With many calls in flight, reading the clock around each would be a large part of a fast
/// contender's work, so one call in this many is timed.
const SAMPLE_EVERY: u64 = 7;

const CACHE_LINE: usize = 64;

/// One caller, which makes one call after another until its time is up.
pub(crate) struct Caller {
    /// Sent in turn, and by no other caller, so that a stale or misdelivered reply is noticed.
    requests: [Bytes; 2],
    sample_every: u64,
    until_sample: u64,
    /// When the call in flight began, if it is being timed.
    began: Option<Instant>,
    /// `None` once it has passed.
    stop_at: Option<Instant>,
    pub(crate) calls: u64,
    pub(crate) latencies: Vec<Duration>,
}

impl Caller {
    /// One caller for each call in flight, with `length` to run from now.
    pub(crate) fn all(load: Load, length: Duration) -> Vec<Self> {
        let bytes = message(load.size + 2 * load.in_flight * CACHE_LINE);
        let request = |index| bytes.slice(index * CACHE_LINE..).slice(..load.size);
        let sample_every = if load.in_flight == 1 { 1 } else { SAMPLE_EVERY };
        let stop_at = Some(Instant::now() + length);
        let caller = |index| Self {
            requests: [request(2 * index), request(2 * index + 1)],
            sample_every,
            until_sample: 1 + index as u64 % sample_every,
            began: None,
            stop_at,
            calls: 0,
            latencies: Vec::new(),
        };
        (0..load.in_flight).map(caller).collect()
    }

    /// Begins a call and gives its request, unless the time is up.
    #[inline]
    pub(crate) fn begin(&mut self) -> Option<&Bytes> {
        self.stop_at?;
        self.until_sample -= 1;
        if self.until_sample == 0 {
            self.until_sample = self.sample_every;
            self.began = Some(Instant::now());
        }
        Some(self.request())
    }

    /// Ends the call. The reply is checked after the clock is read.
    #[inline]
    pub(crate) fn end(&mut self, reply: &[u8]) -> Result<()> {
        if let Some(began) = self.began.take() {
            let now = Instant::now();
            self.latencies.push(now - began);
            self.stop_at.take_if(|stop_at| now >= *stop_at);
        }
        check(self.request(), reply)?;
        self.calls += 1;
        Ok(())
    }

    fn request(&self) -> &Bytes {
        &self.requests[(self.calls % 2) as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::load::BASE;

    fn callers(in_flight: usize, length: Duration) -> Vec<Caller> {
        Caller::all(Load { in_flight, ..BASE }, length)
    }

    #[test]
    fn a_reply_to_another_caller_or_to_the_previous_call_is_refused() {
        let mut callers = callers(2, Duration::from_secs(3600));
        let first = callers[0].begin().unwrap().clone();
        callers[1].begin().unwrap();
        assert!(callers[1].end(&first).is_err());
        callers[0].end(&first).unwrap();
        callers[0].begin().unwrap();
        assert!(callers[0].end(&first).is_err());
    }

    #[test]
    fn a_caller_with_no_time_still_times_one_call() {
        for mut caller in callers(64, Duration::ZERO) {
            while let Some(request) = caller.begin().cloned() {
                caller.end(&request).unwrap();
            }
            assert_eq!(caller.latencies.len(), 1);
        }
    }
}
