//! A link's side of its group.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::task::AtomicWaker;

use super::buffers::Slot;
use super::device::{Found, Lease, Source};
use super::group::{Event, Group, Place, State};
use super::memory::Use;
use super::nic::Nic;
use super::receives::FIRST_WINDOW;
use super::shared_receives::SharedReceives;
use crate::sys::lock;
use crate::transport::bulk::landing::Landing;
use crate::transport::link::Watch;
use crate::types::Status;

/// How other threads get a link's attention.
#[derive(Default)]
pub(super) struct Bell {
    /// Its place has events. It is written under the group's lock.
    pub(super) has_events: AtomicBool,
    /// Something that it waits for is there: a lane or a registration.
    has_mail: AtomicBool,
    has_fired: AtomicBool,
    waker: AtomicWaker,
}

impl Bell {
    /// Tells the link of mail, and wakes it whether or not it is armed.
    pub(super) fn ring(&self) {
        self.has_mail.store(true, Release);
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.has_fired.store(true, Release);
        self.waker.wake();
    }

    #[inline]
    pub(super) fn take_mail(&self) -> bool {
        self.has_mail.load(Relaxed) && self.has_mail.swap(false, Acquire)
    }

    pub(super) fn poll(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        match self.has_fired.swap(false, Acquire) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    /// The waker holds the link's connection.
    pub(super) fn forget_waker(&self) {
        self.waker.take();
    }
}

/// Keeps a place in a group. Each of the link's lanes holds it.
pub(super) struct Seat<N: Nic> {
    pub(super) group: Arc<Group<N>>,
    pub(super) index: usize,
    pub(super) bell: Arc<Bell>,
    /// It has found memory still being registered, since [`Seat::take_held_up`].
    was_held_up: AtomicBool,
    /// The link's own buffers, until it takes them: one to send small packets from, and its first
    /// receives if it has a queue of its own.
    first: std::sync::Mutex<Vec<Slot>>,
}

impl<N: Nic> Seat<N> {
    /// Registers more buffers if the group lacks them.
    pub(super) fn new(group: Arc<Group<N>>) -> Result<Arc<Self>, Status> {
        let bell = Arc::<Bell>::default();
        let (index, first) = loop {
            if let Some(taken) = group.with(|state| sit_down(&group, state, &bell)) {
                break taken;
            }
            let chunk = group.pin_chunk(Use::Needed)?;
            group.with(|state| state.buffers.add(chunk));
        };
        let first = first.into();
        Ok(Arc::new(Self {
            group,
            index,
            bell,
            was_held_up: false.into(),
            first,
        }))
    }

    pub(super) fn take_first_buffers(&self) -> Vec<Slot> {
        std::mem::take(&mut lock(&self.first))
    }

    /// A buffer to send from. If there is none, the group tries to get more.
    pub(super) fn borrow(&self) -> Option<Slot> {
        self.group.with(|state| {
            let slot = state.buffers.take();
            if slot.is_none() {
                state.want_more();
            }
            slot
        })
    }

    /// Up to `count` buffers to keep, of those that the group can spare.
    pub(super) fn reserve(&self, count: u32) -> Vec<Slot> {
        self.group.with(|state| {
            let spare = state.buffers.total.saturating_sub(state.needed());
            let slots = Vec::from_iter((0..count.min(spare)).map_while(|_| state.buffers.take()));
            if slots.len() < count as usize {
                state.want_more();
            }
            state.reserved += slots.len() as u32;
            state.place(self.index).reserved += slots.len() as u32;
            slots
        })
    }

    /// Exchanges reserved buffers for `fewer` less of the lowest, which lets higher chunks empty.
    pub(super) fn exchange(&self, slots: &mut Vec<Slot>, fewer: u32) {
        self.group.with(|state| {
            let kept = slots.len() - fewer as usize;
            (slots.drain(..)).for_each(|slot| state.buffers.put_back(slot.index));
            slots.extend((0..kept).map_while(|_| state.buffers.take()));
            state.reserved -= fewer;
            state.place(self.index).reserved -= fewer;
            self.group.refill(state);
        });
    }

    pub(super) fn lease(&self, bytes: *const [u8]) -> Found<Lease> {
        let found = self.group.device.lease(bytes, &self.bell);
        if matches!(found, Found::Later) {
            self.was_held_up.store(true, Relaxed);
        }
        found
    }

    /// Whether it has had to wait for a registration since the last time.
    pub(super) fn take_held_up(&self) -> bool {
        self.was_held_up.swap(false, Relaxed)
    }

    /// The bytes where they are, if they lie in a pool that can be registered.
    pub(super) fn in_place(&self, bytes: &Bytes) -> Found<Source> {
        match self.lease(&**bytes) {
            Found::Now(lease) => Found::Now(Source::new(lease, bytes.clone())),
            Found::Later => Found::Later,
            Found::Never => Found::Never,
        }
    }

    /// The same, or else a copy of them in the device's pool, which is added to `copied`.
    pub(super) fn in_place_or_copied(&self, bytes: &Bytes, copied: &mut u64) -> Found<Source> {
        let pool = &self.group.pool;
        // A hopeless request would only make the pool give up its idle slabs.
        let mut buffer = match self.in_place(bytes) {
            Found::Never if bytes.len() <= pool.capacity => {
                match pool.pool.alloc_uncleared(bytes.len()) {
                    Ok(buffer) => buffer,
                    Err(_) => return Found::Never,
                }
            }
            found => return found,
        };
        match self.lease(&*buffer) {
            Found::Now(lease) => {
                buffer.copy_from_slice(bytes);
                *copied += bytes.len() as u64;
                Found::Now(Source::new(lease, buffer.freeze()))
            }
            Found::Later => Found::Later,
            Found::Never => Found::Never,
        }
    }

    pub(super) fn landing(&self, len: usize) -> Result<Landing, Status> {
        Landing::new(&self.group.pool.pool, self.group.pool.capacity, len)
    }

    /// A landing that the NIC can write to.
    pub(super) fn registered_landing(&self, len: usize) -> Found<(Lease, Landing)> {
        let Ok(Landing::Pooled(buffer)) = self.landing(len) else {
            return Found::Never;
        };
        match self.lease(&*buffer) {
            Found::Now(lease) if lease.is_writable => Found::Now((lease, Landing::Pooled(buffer))),
            Found::Later => Found::Later,
            Found::Now(_) | Found::Never => Found::Never,
        }
    }
}

/// Takes a place and the first buffers, unless the group would then be short.
fn sit_down<N: Nic>(
    group: &Group<N>,
    state: &mut State<N>,
    bell: &Arc<Bell>,
) -> Option<(usize, Vec<Slot>)> {
    let (links, window) = (group.members() + 1, group.depths.receive);
    let (own, deeper) = match group.shares_receives() {
        true => (
            1,
            SharedReceives::depth_for(links, window) - state.receives.depth,
        ),
        false => (1 + FIRST_WINDOW, 0),
    };
    if state.buffers.total < state.needed() + own + deeper || state.buffers.free < own {
        return None;
    }
    let first = Vec::from_iter((0..own).map_while(|_| state.buffers.take()));
    let index = state.places.iter().position(Option::is_none);
    let index = index.unwrap_or_else(|| {
        state.places.push(None);
        state.places.len() - 1
    });
    state.places[index] = Some(Place {
        bell: bell.clone(),
        events: VecDeque::new(),
        packets: 0,
        next_receive: state.receives.taken,
        is_armed: false,
        has_failed: false,
        reserved: own,
    });
    state.reserved += own;
    set_links(group, state, links);
    Some((index, first))
}

fn set_links<N: Nic>(group: &Group<N>, state: &mut State<N>, links: u32) {
    group.links.store(links, Relaxed);
    if group.shares_receives() {
        state.receives.resize(links, group.depths.receive);
    }
    group.refill(state);
}

impl<N: Nic> Drop for Seat<N> {
    fn drop(&mut self) {
        let first = self.take_first_buffers();
        self.group.with(|state| {
            let place = state.places[self.index].take().expect("it is this seat's");
            let unread = place.events.iter().filter_map(Event::buffer);
            (unread.chain(first)).for_each(|slot| state.buffers.put_back(slot.index));
            state.reserved -= place.reserved;
            state.receives.is_in_doubt = true;
            state.armed_links -= u32::from(place.is_armed);
            set_links(&self.group, state, self.group.members() - 1);
        });
    }
}

impl Event {
    fn buffer(&self) -> Option<Slot> {
        match self {
            Self::Packet(slot, _) => Some(*slot),
            _ => None,
        }
    }
}

/// Where a link collects its events.
pub(super) struct Inbox<N: Nic> {
    pub(super) seat: Arc<Seat<N>>,
    pub(super) events: VecDeque<Event>,
    /// Buffers that go back to the group at the next poll.
    pub(super) spent: Vec<u32>,
    /// The group's count of polls at the last look. If it has moved on, another link has polled for
    /// all, so a sweep over many links polls once.
    polls_seen: u32,
    may_be_armed: bool,
}

impl<N: Nic> Inbox<N> {
    pub(super) fn new(seat: Arc<Seat<N>>) -> Self {
        Self {
            seat,
            events: VecDeque::new(),
            spent: Vec::new(),
            polls_seen: 0,
            may_be_armed: false,
        }
    }

    /// Takes in the link's events. With `afresh` it polls even if another link has just done so.
    #[inline]
    pub(super) fn collect(&mut self, afresh: bool) {
        let Seat {
            group, index, bell, ..
        } = &*self.seat;
        let polls = group.polls.load(Relaxed);
        let is_due = std::mem::replace(&mut self.polls_seen, polls) == polls
            || afresh
            || group.members() == 1;
        if !is_due && self.spent.is_empty() && !bell.has_events.load(Relaxed) {
            return;
        }
        group.with(|state| {
            (self.spent.drain(..)).for_each(|index| state.buffers.put_back(index));
            if is_due {
                group.sort(state);
                self.polls_seen = group.polls.load(Relaxed);
            } else {
                group.refill(state);
            }
            if bell.has_events.load(Relaxed) {
                bell.has_events.store(false, Relaxed);
                let place = state.place(*index);
                place.packets = 0;
                match self.events.is_empty() {
                    true => std::mem::swap(&mut self.events, &mut place.events),
                    false => self.events.append(&mut place.events),
                }
            }
        });
    }

    /// Has the bell fire at the next event. Those before it are there for the next collection.
    pub(super) fn arm(&mut self) {
        let Seat { group, index, .. } = &*self.seat;
        self.may_be_armed = true;
        group.with(|state| {
            group.arm(state);
            let was_armed = std::mem::replace(&mut state.place(*index).is_armed, true);
            state.armed_links += u32::from(!was_armed);
        });
    }

    pub(super) fn disarm(&mut self) {
        if std::mem::take(&mut self.may_be_armed) {
            self.seat.group.with(|state| {
                let was_armed = std::mem::take(&mut state.place(self.seat.index).is_armed);
                state.armed_links -= u32::from(was_armed);
            });
        }
    }

    pub(super) fn sign(&self) -> Sign<N> {
        Sign {
            bell: self.seat.bell.clone(),
            group: Arc::downgrade(&self.seat.group),
            polls: self.seat.group.polls.clone(),
            polls_seen: Cell::new(self.polls_seen),
        }
    }
}

impl<N: Nic> Drop for Inbox<N> {
    fn drop(&mut self) {
        let unread = self.events.iter().filter_map(Event::buffer);
        let all = unread.map(|slot| slot.index).chain(self.spent.drain(..));
        (self.seat.group).with(|state| all.for_each(|index| state.buffers.put_back(index)));
    }
}

/// Tells a poller whether a link has anything, without the connection's lock.
pub(super) struct Sign<N: Nic> {
    bell: Arc<Bell>,
    group: Weak<Group<N>>,
    polls: Arc<AtomicU32>,
    polls_seen: Cell<u32>,
}

impl<N: Nic> Watch for Sign<N> {
    /// In a sweep over a group's links, the first to be asked polls for all.
    fn is_set(&self) -> bool {
        if self.polls.load(Relaxed) == self.polls_seen.get()
            && let Some(group) = self.group.upgrade()
        {
            group.with(|state| group.sort(state));
        }
        self.polls_seen.set(self.polls.load(Relaxed));
        self.bell.has_events.load(Relaxed) || self.bell.has_mail.load(Relaxed)
    }
}
