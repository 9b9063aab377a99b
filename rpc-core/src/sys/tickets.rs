//! A queue for each name, in which a task holds a place until it gives that up or drops it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use super::{deferred_drop, lock};

/// A service's name, and a number that rises.
type Place = (&'static str, u64);

#[derive(Default)]
pub(crate) struct Order {
    /// The number of tickets that are out, which can be read with no lock.
    out: AtomicUsize,
    tickets: Mutex<Tickets>,
}

#[derive(Default)]
struct Tickets {
    waiting: BTreeMap<Place, Option<Waker>>,
    serial: u64,
}

impl Tickets {
    fn first(&mut self, service: &'static str) -> Option<(&Place, &mut Option<Waker>)> {
        (self.waiting.range_mut((service, 0)..=(service, u64::MAX))).next()
    }
}

/// The last clone gives the place up.
#[derive(Clone)]
pub(crate) struct Ticket(Arc<Held>);

struct Held(Arc<Order>, Place);

impl Order {
    /// Whether a call with no ticket may go.
    #[inline]
    pub(crate) fn is_clear(&self, service: &'static str) -> bool {
        self.out.load(Ordering::Acquire) == 0 || lock(&self.tickets).first(service).is_none()
    }

    pub(crate) fn ticket(self: &Arc<Self>, service: &'static str) -> Ticket {
        let mut tickets = lock(&self.tickets);
        tickets.serial += 1;
        let place = (service, tickets.serial);
        tickets.waiting.insert(place, None);
        self.out.store(tickets.waiting.len(), Ordering::Release);
        Ticket(Arc::new(Held(self.clone(), place)))
    }
}

impl Ticket {
    /// Whether no earlier ticket is out. If one is, `waker` is woken when that may have changed.
    pub(crate) fn is_due(&self, waker: Option<&Waker>) -> bool {
        let Held(order, place) = &*self.0;
        let mut tickets = lock(&order.tickets);
        if tickets
            .first(place.0)
            .is_none_or(|(first, _)| first >= place)
        {
            return true;
        }
        // With no entry, this is a layer's second attempt at a call that has had its turn.
        let Some(known) = tickets.waiting.get_mut(place) else {
            return true;
        };
        let _last = waker.and_then(|waker| known.replace(waker.clone()));
        drop(tickets);
        false
    }

    pub(crate) async fn due(&self) {
        poll_fn(|cx| match self.is_due(Some(cx.waker())) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
    }

    /// Lets the next call go, though a layer may keep a copy of this one.
    pub(crate) fn give_up(&self) {
        self.0.give_up();
    }
}

impl Held {
    fn give_up(&self) {
        let Self(order, place) = self;
        let mut tickets = lock(&order.tickets);
        let own = tickets.waiting.remove(place);
        order.out.store(tickets.waiting.len(), Ordering::Release);
        let next = tickets.first(place.0).and_then(|(_, waker)| waker.take());
        drop(tickets);
        (own.flatten().into_iter().chain(next)).for_each(deferred_drop::wake);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.give_up();
    }
}
