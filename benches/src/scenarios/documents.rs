//! Messages with structure, and the timing and checking of their echoes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::payload::message;
use crate::job::load::Scenario;
use crate::pb::{Customer, Document, Entry, Item, Order, Place, State};

fn order(id: u64) -> Order {
    let item = |count| Item {
        article: format!("article-{count:05}"),
        count,
        cents: 1999 * i64::from(count),
        in_stock: true,
    };
    let place = Place {
        street: "12 Example Street".into(),
        city: "Example Town".into(),
        country: "EX".into(),
        postcode: 40_213,
        latitude: 51.2277,
        longitude: 6.7735,
    };
    Order {
        id,
        reference: "order-2f6c1e0a-77b4".into(),
        state: State::Paid.into(),
        created: 1_700_000_000_000,
        shipped: Some(1_700_000_360_000),
        total: 119.94,
        discount: 0.1,
        gift: true,
        signature: message(32),
        tags: vec!["express".into(), "fragile".into()],
        warehouses: vec![3, 170, 40_000],
        labels: [("channel".into(), "web".into())].into(),
        customer: Some(Customer {
            id: 8_675_001,
            name: "Example Customer".into(),
            email: "customer@example.com".into(),
            verified: true,
            orders: 17,
            place: Some(place),
        }),
        items: (1..=3).map(item).collect(),
        priority: -2,
        trace: 0x9e37_79b9_7f4a_7c15,
    }
}

pub(crate) fn document(scenario: Scenario, id: u64) -> Document {
    let entry = |n: u16| Entry {
        id: id + u64::from(n),
        key: format!("key-{n:04}"),
        score: f32::from(n) + 0.5,
    };
    let mut document = Document::default();
    match scenario {
        Scenario::Repeated => document.entries = (0..1000).map(entry).collect(),
        _ => document.order = Some(order(id)),
    }
    document
}

/// One caller, which sends two documents in turn until its time is up.
///
/// Stubs take their requests by value. Each reply is therefore sent again as a request, so that no
/// copy of a document is timed.
pub(crate) struct Documents {
    originals: [Document; 2],
    replies: [Document; 2],
    began: Instant,
    start: Instant,
    stop: Instant,
    calls: usize,
    pub(crate) latencies: Vec<Duration>,
}

impl Documents {
    pub(crate) fn new(scenario: Scenario, warm_up: Duration, length: Duration) -> Self {
        let originals = [1, 2].map(|id| document(scenario, id));
        let now = Instant::now();
        Self {
            replies: originals.clone(),
            originals,
            began: now,
            start: now + warm_up,
            stop: now + warm_up + length,
            calls: 0,
            latencies: Vec::new(),
        }
    }

    /// Begins a call and gives its request, unless the time is up.
    pub(crate) fn begin(&mut self) -> Option<Document> {
        let request = std::mem::take(&mut self.replies[self.calls % 2]);
        self.began = Instant::now();
        (self.began < self.stop || self.latencies.is_empty()).then_some(request)
    }

    /// Ends the call. The reply is checked after the clock is read.
    pub(crate) fn end(&mut self, reply: Document) -> Result<()> {
        let time = self.began.elapsed();
        self.latencies
            .extend((self.began >= self.start).then_some(time));
        let turn = self.calls % 2;
        ensure!(
            reply == self.originals[turn],
            "a reply differs from its request"
        );
        self.replies[turn] = reply;
        self.calls += 1;
        Ok(())
    }
}
