//! What a round measured, and how rounds add up.
//!
//! A figure's name ends in its unit: `_ns`, `_bytes`, `_percent`, `_per_s` or `_per_call`. Over
//! several rounds, percentiles are those of all the timed calls together, a figure whose name
//! begins with `max_` is the greatest, and any other is the median.

use std::time::Duration;

use hdrhistogram::Histogram;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub(crate) type Figures = IndexMap<String, f64>;

const PERCENTILES: [(&str, f64); 3] = [("p50_ns", 0.5), ("p99_ns", 0.99), ("p99.9_ns", 0.999)];

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Round {
    pub(crate) figures: Figures,
    /// A histogram: nanoseconds, and how many calls took that long.
    latencies: Vec<(u64, u64)>,
}

impl Round {
    pub(crate) fn timed<'a>(latencies: impl IntoIterator<Item = &'a Duration>) -> Self {
        let histogram = histogram(
            latencies
                .into_iter()
                .map(|time| (time.as_nanos() as u64, 1)),
        );
        let buckets = histogram.iter_recorded();
        Self {
            figures: percentiles(&histogram).collect(),
            latencies: buckets
                .map(|bucket| (bucket.value_iterated_to(), bucket.count_at_value()))
                .collect(),
        }
    }

    pub(crate) fn with(mut self, name: impl Into<String>, value: f64) -> Self {
        self.figures.insert(name.into(), value);
        self
    }
}

pub(crate) fn overall(rounds: &[Round]) -> Figures {
    let mut values = IndexMap::<_, Vec<_>>::new();
    for (name, &value) in rounds.iter().flat_map(|round| &round.figures) {
        values.entry(name).or_default().push(value);
    }
    let mut figures: Figures = values
        .into_iter()
        .map(|(name, values)| (name.clone(), combine(name, values)))
        .collect();
    let all = merged(rounds);
    if !all.is_empty() {
        figures.extend(percentiles(&all));
    }
    figures
}

/// The latency at quantiles from 1% to 99.99%, as far as ten calls or more lie above.
pub(crate) fn quantiles(rounds: &[Round]) -> Vec<(f64, u64)> {
    let all = merged(rounds);
    let tails = (0..=32).map(|step| 0.99 * 10_f64.powf(-f64::from(step) / 8.0));
    tails
        .filter(|tail| tail * all.len() as f64 >= 10.0)
        .map(|tail| (1.0 - tail, all.value_at_quantile(1.0 - tail)))
        .collect()
}

fn merged(rounds: &[Round]) -> Histogram<u64> {
    histogram(rounds.iter().flat_map(|round| &round.latencies).copied())
}

/// One value for the figure `name`, out of one from each round.
pub(crate) fn combine(name: &str, mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    if name.starts_with("max_") {
        values[last]
    } else {
        values[last / 2].midpoint(values[last.div_ceil(2)])
    }
}

fn histogram(latencies: impl Iterator<Item = (u64, u64)>) -> Histogram<u64> {
    let mut histogram = Histogram::new(3).expect("three digits are allowed");
    for (nanos, calls) in latencies {
        histogram
            .record_n(nanos, calls)
            .expect("the histogram grows to fit");
    }
    histogram
}

fn percentiles(histogram: &Histogram<u64>) -> impl Iterator<Item = (String, f64)> {
    let figure = |(name, quantile): (&str, _)| {
        (
            name.to_owned(),
            histogram.value_at_quantile(quantile) as f64,
        )
    };
    PERCENTILES.into_iter().map(figure)
}

/// A figure's name as a person reads it.
pub(crate) fn heading(name: &str) -> String {
    let bare = ["_ns", "_bytes", "_percent"]
        .iter()
        .find_map(|unit| name.strip_suffix(unit));
    bare.unwrap_or(name).replace("_per_", "/").replace('_', " ")
}

/// A value of the figure `name`, with its unit.
pub(crate) fn show(name: &str, value: f64) -> String {
    let (step, units): (f64, &[&str]) = match name.rsplit('_').next() {
        Some("ns") => (1000.0, &[" ns", " us", " ms", " s"]),
        Some("bytes") => (1024.0, &[" B", " KiB", " MiB", " GiB"]),
        Some("percent") => return format!("{value:.2}%"),
        _ => (1000.0, &["", " k", " M", " G"]),
    };
    let power = (value.abs().log(step) as usize).min(units.len() - 1);
    let value = value / step.powi(power as i32);
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        ..1.0 => 3,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_add_up_to_merged_percentiles_medians_and_maxima() {
        let round = |nanos, calls, value| {
            Round::timed(&vec![Duration::from_nanos(nanos); calls])
                .with("calls_per_s", value)
                .with("max_memory_bytes", value)
        };
        let all = overall(&[round(100, 90, 1.0), round(500, 5, 9.0), round(900, 5, 2.0)]);
        assert_eq!((all["p50_ns"], all["p99_ns"]), (100.0, 900.0));
        assert_eq!((all["calls_per_s"], all["max_memory_bytes"]), (2.0, 9.0));
    }

    #[test]
    fn values_are_shown_in_the_unit_that_their_name_ends_in() {
        assert_eq!(show("p50_ns", 52_340.0), "52.3 us");
        assert_eq!(show("p50_ns", -12.0), "-12 ns");
        assert_eq!(show("pinned_bytes", 1_048_576.0), "1 MiB");
        assert_eq!(show("doorbells_per_call", 0.125), "0.125");
        assert_eq!(show("calls_per_s", 0.0), "0");
    }
}
