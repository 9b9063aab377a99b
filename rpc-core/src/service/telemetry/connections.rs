//! Reports the counters of every connection, summed by side and transport.

use std::sync::{Arc, Mutex, Weak};

use metrics::{counter, describe_counter, describe_gauge, gauge};

use super::{call_counts, side_name};
use crate::protocol::Side;
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::types::{Counters, Origin};

const OPEN: &str = "ringcall_connections";
const PINNED: &str = "ringcall_pinned_bytes";

/// A counter's name, its description, and where it comes from.
type Total = (&'static str, &'static str, fn(&Counters) -> u64);

#[rustfmt::skip]
const TOTALS: [Total; 7] = [
    ("ringcall_calls_begun_total", "Calls begun on a connection", |c| c.calls),
    ("ringcall_packets_total", "Packets sent", |c| c.packets),
    ("ringcall_doorbells_total", "Times that a transport was told of work", |c| c.doorbells),
    ("ringcall_inline_sends_total", "RDMA sends with their data inline", |c| c.inline_sends),
    ("ringcall_signalled_sends_total", "RDMA sends with a completion", |c| c.signalled_sends),
    ("ringcall_parks_total", "Times that a connection was left to sleep", |c| c.parks),
    ("ringcall_copied_bytes_total", "Bytes of messages that the CPU copied", |c| c.bytes_copied),
];

/// It is kept while metrics are off too, since they may be switched on later.
static ALL: PerProcess<Mutex<Vec<Weak<Counted>>>> = PerProcess::new(Mutex::default);

/// A connection that is reported until this is dropped, and then once more.
pub(crate) struct Counted {
    side: Side,
    origin: Arc<dyn Origin>,
    reported: Mutex<Option<Counters>>,
}

pub(crate) fn count_connection(side: Side, origin: Arc<dyn Origin>) -> Arc<Counted> {
    let counted = Arc::new(Counted {
        side,
        origin,
        reported: Mutex::default(),
    });
    let mut all = lock(&ALL);
    if all.len() == all.capacity() {
        all.retain(|counted| counted.strong_count() > 0);
        // Room for as many again, so that sweeping takes constant time for each connection.
        let open = all.len();
        all.reserve(open);
    }
    all.push(Arc::downgrade(&counted));
    counted
}

pub(super) fn describe() {
    describe_gauge!(OPEN, "Open connections");
    describe_gauge!(PINNED, "Bytes registered with a NIC for single connections");
    for (name, description, _) in TOTALS {
        describe_counter!(name, description);
    }
}

pub(super) fn report_all() {
    let all = lock(&ALL).clone();
    for counted in all.iter().filter_map(Weak::upgrade) {
        counted.report(true);
    }
}

impl Counted {
    fn report(&self, open: bool) {
        if !call_counts::is_on() {
            return;
        }
        let peer = self.origin.peer();
        let transport = match peer.is_grpc() {
            true => "grpc",
            false => peer.transport().scheme(),
        };
        let labels = [("side", side_name(self.side)), ("transport", transport)];
        let now = self.origin.counters();
        let before = lock(&self.reported).replace(now);
        let was_open = before.is_some();
        let before = before.unwrap_or_default();
        for (name, _, total) in TOTALS {
            let more = total(&now).saturating_sub(total(&before));
            if more > 0 || !was_open {
                counter!(name, &labels).increment(more);
            }
        }
        let pinned = if open { now.pinned_bytes } else { 0 };
        gauge!(PINNED, &labels).increment(pinned as f64 - before.pinned_bytes as f64);
        gauge!(OPEN, &labels).increment(f64::from(open) - f64::from(was_open));
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.report(false);
    }
}
