//! The times of many calls, in bounded memory.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Nanoseconds, kept to three figures.
pub(crate) struct Latencies(Histogram<u64>);

#[derive(Serialize)]
pub(crate) struct Summary {
    pub(crate) min: u64,
    pub(crate) p50: u64,
    pub(crate) p90: u64,
    pub(crate) p99: u64,
    pub(crate) p99_9: u64,
    pub(crate) max: u64,
}

/// The calls that took longer than those of the bin before, and at most `up_to_ns`.
#[derive(Serialize)]
pub(crate) struct Bin {
    pub(crate) up_to_ns: u64,
    pub(crate) calls: u64,
}

impl Latencies {
    pub(crate) fn new() -> Self {
        const TWO_DAYS: u64 = 48 * 3600 * 1_000_000_000;
        Self(Histogram::new_with_max(TWO_DAYS, 3).expect("the bounds are valid"))
    }

    #[inline]
    pub(crate) fn record(&mut self, taken: Duration) {
        self.0.saturating_record(taken.as_nanos() as u64);
    }

    pub(crate) fn calls(&self) -> u64 {
        self.0.len()
    }

    /// The time within which this share of the calls ended.
    pub(crate) fn at(&self, share: f64) -> u64 {
        self.0.value_at_quantile(share)
    }

    pub(crate) fn summary(&self) -> Summary {
        let [min, p50, p90, p99, p99_9, max] =
            [0.0, 0.5, 0.9, 0.99, 0.999, 1.0].map(|q| self.at(q));
        Summary {
            min,
            p50,
            p90,
            p99,
            p99_9,
            max,
        }
    }

    /// Bins that grow by one factor from the fastest call to p99, and a last one for the rest.
    pub(crate) fn bins(&self) -> Vec<Bin> {
        const STEPS: u8 = 10;
        let (least, most) = (self.at(0.0).max(1) as f64, self.at(0.99) as f64);
        let edge = |step| least * (most / least).powf(f64::from(step) / f64::from(STEPS));
        let edges = (1..=STEPS).map(|step| self.0.highest_equivalent(edge(step).round() as u64));
        let mut edges: Vec<_> = edges.chain([self.at(1.0)]).collect();
        edges.dedup();
        let mut counted = 0;
        let bin = |up_to_ns| {
            let calls = self.0.count_between(0, up_to_ns) - counted;
            counted += calls;
            Bin { up_to_ns, calls }
        };
        edges.into_iter().map(bin).collect()
    }
}
