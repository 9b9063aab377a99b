//! Hands what has been counted to the recorder of the `metrics` crate.

use std::sync::Mutex;
use std::time::Duration;

use metrics::{Label, counter, describe_counter, describe_gauge, gauge};

use super::call_counts::{self, BOUNDS, Counts};
use super::{CODES, connections, method_name, side_name};
use crate::protocol::Side;
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::types::{Method, Status};

const INTERVAL: Duration = Duration::from_secs(1);

const CALLS: &str = "ringcall_calls_total";
const BUCKET: &str = "ringcall_call_duration_seconds_bucket";
const COUNT: &str = "ringcall_call_duration_seconds_count";
const SUM: &str = "ringcall_call_duration_seconds_sum";

/// Counts and times every call of this process from now on, and reports that and each connection's
/// [`Counters`](crate::Counters) to the global recorder of the `metrics` crate once a second.
///
/// Install the recorder first. The first call takes up to 200 ms to calibrate a clock, and later
/// ones do nothing, except in a forked child. It fails only if the reporting thread cannot be
/// started.
pub fn enable_metrics() -> Result<(), Status> {
    static STARTED: PerProcess<Mutex<bool>> = PerProcess::new(Mutex::default);
    let mut started = lock(&STARTED);
    if *started {
        return Ok(());
    }
    // Not the timer's thread, whose heartbeats a slow recorder would hold up.
    let thread = std::thread::Builder::new().name("ringcall-metrics".into());
    thread.spawn(|| {
        loop {
            std::thread::sleep(INTERVAL);
            flush_metrics();
        }
    })?;
    describe_counter!(CALLS, "Calls that have ended");
    describe_counter!(BUCKET, "Calls that took at most `le` seconds");
    describe_counter!(COUNT, "Calls that have been timed");
    describe_gauge!(SUM, "The seconds that those calls took in all");
    connections::describe();
    call_counts::switch_on();
    *started = true;
    Ok(())
}

/// Reports now what [`enable_metrics`] would within a second, as before a program exits.
pub fn flush_metrics() {
    // Whoever flushes must not return while another still holds counts back.
    static FLUSHING: PerProcess<Mutex<()>> = PerProcess::new(Mutex::default);
    let _alone = lock(&FLUSHING);
    for (side, method, counts) in call_counts::collect() {
        report(side, method, &counts);
    }
    connections::report_all();
}

/// Durations go out as the counters that a Prometheus histogram consists of. A histogram of the
/// `metrics` crate takes samples one by one, and each would cost more than the rest of this.
fn report(side: Side, method: &Method, counts: &Counts<u64>) {
    let labels = [
        Label::new("side", side_name(side)),
        Label::new("method", method_name(method)),
    ];
    let and = |label| [&labels[..], &[label]].concat();
    for (code, calls) in CODES.into_iter().zip(counts.codes) {
        if calls > 0 {
            counter!(CALLS, and(Label::new("code", code))).increment(calls);
        }
    }
    let seconds = |nanoseconds| nanoseconds as f64 / 1e9;
    let bounds = BOUNDS.into_iter().map(|end| seconds(end).to_string());
    let mut so_far = 0;
    for (bound, calls) in bounds.chain(["+Inf".into()]).zip(counts.buckets) {
        so_far += calls;
        counter!(BUCKET, and(Label::new("le", bound))).increment(so_far);
    }
    counter!(COUNT, labels.iter()).increment(so_far);
    gauge!(SUM, labels.iter()).increment(seconds(counts.nanoseconds));
}
