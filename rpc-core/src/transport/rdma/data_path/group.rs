//! The links of one runtime and device that share a completion queue, a receive queue and buffers.
//!
//! Any thread that looks for its own link's completions sorts those of the others into their
//! seats, and wakes the links that are armed. While a link is armed, so is the completion queue,
//! and a task does the same on each event.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::{Handle, Id};
use tokio::task::AbortHandle;

use super::buffers::{Buffers, CHUNK, PACKET, Slot};
use super::device::{Depths, Device, DevicePool};
use super::lane::{self, LaneKind};
use super::memory::{Pinned, Use};
use super::nic::{Nic, RECEIVE, WorkCompletion};
use super::seat::Bell;
use super::shared_receives::SharedReceives;
use crate::memory::Access;
use crate::sys::mutex::Mutex;
use crate::sys::timer;
use crate::types::Status;

/// The buffers that a group keeps for sending.
const SEND_RESERVE: u32 = 16;

/// How often idle buffers are given back.
pub(super) const UPKEEP: Duration = Duration::from_secs(2);

/// A link that spins beside armed ones would have each of its completions raise an interrupt. So
/// after this many events in a row that woke nobody, the queue is left to whoever spins, and the
/// task only checks after each nap that somebody still does.
const VAIN_EVENTS: u32 = 8;
const NAP: Duration = Duration::from_millis(1);

/// The polls since the task's last look that show that somebody spins.
const SPINNING: u32 = 16;

/// What has happened to a link.
#[derive(Clone, Copy, Debug)]
pub(super) enum Event {
    /// So many bytes have come through the shared receive queue.
    Packet(Slot, u32),
    /// So many bytes have filled the oldest receive of a lane.
    Received(LaneKind, u32),
    /// A lane's work has completed, up to this id.
    Sent(LaneKind, u64),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Failure {
    Work(WorkCompletion),
    /// The peer sent more packets than it had credits for.
    Overrun,
    Queue,
}

/// A link's place in its group.
pub(super) struct Place {
    pub(super) bell: Arc<Bell>,
    pub(super) events: VecDeque<Event>,
    /// The packets among the events.
    pub(super) packets: u32,
    /// Its queue pair holds no shared receive with a lower number than this.
    pub(super) next_receive: u64,
    pub(super) is_armed: bool,
    pub(super) has_failed: bool,
    /// The buffers that the group keeps for this link alone.
    pub(super) reserved: u32,
}

/// Queue pairs' numbers are the device's choice, and need no defence.
#[derive(Default)]
pub(super) struct NumberHasher(u64);

impl Hasher for NumberHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a queue pair's number is a u32");
    }

    #[inline]
    fn write_u32(&mut self, number: u32) {
        self.0 = u64::from(number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

/// What the group's lock guards.
pub(super) struct State<N: Nic> {
    pub(super) places: Vec<Option<Place>>,
    /// The place and the lane of each queue pair, by its number.
    pub(super) routes: HashMap<u32, (usize, LaneKind), BuildHasherDefault<NumberHasher>>,
    pub(super) buffers: Buffers<N>,
    pub(super) receives: SharedReceives,
    /// The sum over the places.
    pub(super) reserved: u32,
    pub(super) armed_links: u32,
    is_armed: bool,
    vain_events: u32,
    polls_seen: u32,
    growth: Growth,
    /// They are woken once the lock is released.
    woken: Vec<Arc<Bell>>,
    /// Something is to be done then.
    has_errands: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Growth {
    None,
    Wanted,
    Running,
    /// Until the next upkeep.
    Refused,
}

pub(super) struct Group<N: Nic> {
    /// It is dropped before the buffers that it holds.
    pub(super) shared: Option<N::SharedQueue>,
    pub(super) completions: N::CompletionQueue,
    state: Mutex<State<N>>,
    /// Counts the polls of the completion queue, so that links can tell that another has looked.
    pub(super) polls: Arc<AtomicU32>,
    /// Counts the upkeeps.
    pub(super) age: AtomicU32,
    pub(super) links: AtomicU32,
    pub(super) depths: Depths,
    /// The entries of the completion queue.
    pub(super) capacity: u32,
    runtime: Option<Id>,
    task: OnceLock<AbortHandle>,
    pub(super) pool: Arc<DevicePool>,
    pub(super) device: Arc<Device<N>>,
}

impl<N: Nic> Group<N> {
    pub(super) fn new(
        device: &Arc<Device<N>>,
        depths: Depths,
        capacity: u32,
        runtime: Option<&Handle>,
    ) -> Result<Arc<Self>, Status> {
        let (nic, size) = (&device.nic, SharedReceives::capacity(depths.receive));
        let completions = nic.create_completion_queue(capacity);
        let completions = completions.map_err(|e| device.cannot("create a completion queue", e))?;
        let attributes = nic.attributes();
        let shares = !attributes.is_iwarp && size <= attributes.max_shared_receives;
        let shared = shares.then(|| nic.create_shared_queue(&device.domain, size).ok());
        let group = Arc::new(Self {
            shared: shared.flatten(),
            completions,
            state: Mutex::new(State {
                places: Vec::new(),
                routes: HashMap::default(),
                buffers: Buffers::new(),
                receives: SharedReceives::default(),
                reserved: 0,
                armed_links: 0,
                is_armed: false,
                vain_events: 0,
                polls_seen: 0,
                growth: Growth::None,
                woken: Vec::new(),
                has_errands: false,
            }),
            polls: Arc::default(),
            age: 0.into(),
            links: 0.into(),
            depths,
            capacity,
            runtime: runtime.map(Handle::id),
            task: OnceLock::new(),
            pool: device.pool(),
            device: device.clone(),
        });
        if let Some(runtime) = runtime {
            let task = runtime.spawn(Self::watch(Arc::downgrade(&group)));
            _ = group.task.set(task.abort_handle());
        }
        group.defer(UPKEEP, Self::keep_up);
        Ok(group)
    }

    pub(super) fn serves(&self, runtime: Option<&Handle>, depths: Depths) -> bool {
        self.runtime == runtime.map(Handle::id) && self.depths == depths
    }

    pub(super) fn shares_receives(&self) -> bool {
        self.shared.is_some()
    }

    pub(super) fn members(&self) -> u32 {
        self.links.load(Relaxed)
    }

    /// Whether the completion queue could hold all that one more link may put there.
    pub(super) fn has_room(&self) -> bool {
        let shared = self.shared.as_ref();
        let receives = shared.map_or(0, |_| SharedReceives::capacity(self.depths.receive));
        let each = lane::completions(self.depths, shared.is_some());
        (self.members() + 1) * each + receives <= self.capacity
    }

    /// Runs `step` under the lock, and then wakes the links that it has news for.
    #[inline(always)]
    pub(super) fn with<T>(self: &Arc<Self>, step: impl FnOnce(&mut State<N>) -> T) -> T {
        let mut state = self.state.lock();
        let output = step(&mut state);
        if state.has_errands {
            self.run_errands(state);
        } else {
            self.state.unlock(state);
        }
        output
    }

    #[inline(never)]
    fn run_errands(self: &Arc<Self>, mut state: crate::sys::mutex::Guard<'_, State<N>>) {
        state.has_errands = false;
        // The usual single link costs no allocation.
        let last = state.woken.pop();
        let others = Vec::from_iter(state.woken.drain(..));
        let grows = state.growth == Growth::Wanted;
        if grows {
            state.growth = Growth::Running;
        }
        self.state.unlock(state);
        others.iter().chain(&last).for_each(|bell| bell.wake());
        if grows {
            self.defer(Duration::ZERO, Self::grow);
        }
    }

    fn defer(self: &Arc<Self>, delay: Duration, job: fn(&Arc<Self>)) {
        let group = Arc::downgrade(self);
        let job = move || group.upgrade().iter().for_each(job);
        self.device.nic.defer(delay, Box::new(job));
    }

    /// Empties the completion queue into the places, and says whether that woke a link.
    #[inline]
    pub(super) fn sort(&self, state: &mut State<N>) -> bool {
        self.polls
            .store(self.polls.load(Relaxed).wrapping_add(1), Relaxed);
        let armed = state.armed_links;
        // Only a peer that ignores its credits could keep this going.
        for _ in 0..self.capacity {
            match N::poll(&self.completions, |done| state.deliver(done, self)) {
                Ok(false) => {}
                Ok(true) => break,
                Err(_) => {
                    state.fail_all();
                    break;
                }
            }
        }
        self.refill(state);
        state.armed_links < armed
    }

    /// Fills the shared receive queue from the free buffers.
    #[inline]
    pub(super) fn refill(&self, state: &mut State<N>) {
        if let Some(queue) = &self.shared
            && state.receives.is_low()
        {
            let spare = state.buffers.total.saturating_sub(state.needed());
            if state.receives.refill(queue, &mut state.buffers, spare) {
                state.want_more();
            }
        }
    }

    /// Sees to it that the next completion raises an event, and sorts those that came before.
    pub(super) fn arm(&self, state: &mut State<N>) {
        state.vain_events = 0;
        self.request_event(state);
    }

    fn request_event(&self, state: &mut State<N>) {
        if !std::mem::replace(&mut state.is_armed, true) && N::arm(&self.completions).is_err() {
            state.fail_all();
        }
        self.sort(state);
    }

    /// Acts on an event, or on the end of a nap. Says whether to take one.
    pub(super) fn on_event(self: &Arc<Self>, napped: bool) -> bool {
        self.with(|state| {
            state.is_armed &= napped;
            let others = self.polls.load(Relaxed).wrapping_sub(state.polls_seen);
            state.vain_events = match self.sort(state) {
                true => 0,
                false => state.vain_events.saturating_add(1),
            };
            let is_wanted = state.armed_links > 0 && !state.is_armed;
            let naps = is_wanted && state.vain_events >= VAIN_EVENTS && others >= SPINNING;
            if is_wanted && !naps {
                self.request_event(state);
            }
            state.polls_seen = self.polls.load(Relaxed);
            naps
        })
    }

    async fn watch(group: Weak<Self>) {
        let mut naps = false;
        loop {
            let event = poll_fn(|cx| match group.upgrade() {
                Some(group) => N::poll_event(&group.completions, cx),
                None => Poll::Pending,
            });
            let event = match naps {
                true => timer::timeout(NAP, event).await,
                false => Some(event.await),
            };
            let Some(group) = group.upgrade() else { return };
            if let Some(Err(_)) = event {
                return group.with(State::fail_all);
            }
            naps = group.on_event(event.is_none());
        }
    }

    pub(super) fn pin_chunk(&self, purpose: Use) -> Result<Pinned<N>, Status> {
        let (device, len) = (&self.device, CHUNK as usize * PACKET);
        Pinned::new(&device.nic, &device.domain, len, purpose, Access::NONE)
    }

    /// Adds a quarter to the buffers, if the memlock limit leaves room.
    fn grow(self: &Arc<Self>) {
        let count = self
            .with(|state| state.buffers.total / CHUNK / 4)
            .clamp(1, 16);
        let chunks = Vec::from_iter((0..count).map_while(|_| self.pin_chunk(Use::Spare).ok()));
        self.with(|state| {
            state.growth = match chunks.is_empty() {
                true => Growth::Refused,
                false => Growth::None,
            };
            chunks
                .into_iter()
                .for_each(|chunk| state.buffers.add(chunk));
            self.refill(state);
        });
    }

    fn keep_up(self: &Arc<Self>) {
        self.age.fetch_add(1, Relaxed);
        let idle = self.with(|state| {
            if state.growth == Growth::Refused {
                state.growth = Growth::None;
            }
            state.receives.extra /= 2;
            self.recover_receives(state);
            state.buffers.trim(state.needed() + state.receives.extra)
        });
        drop(idle);
        self.defer(UPKEEP, Self::keep_up);
    }

    /// Takes back the shared receives that queue pairs took with them when they were destroyed.
    fn recover_receives(&self, state: &mut State<N>) {
        let Some(queue) = &self.shared else { return };
        if state.receives.has_skipped() {
            // A queue pair that is gone may have left completions.
            self.sort(state);
            let places = state.places.iter().flatten();
            let oldest = places.map(|place| place.next_receive).min();
            (state.receives).reclaim(oldest.unwrap_or(u64::MAX), &mut state.buffers);
            self.refill(state);
        }
        state.receives.settle_doubt(queue, &mut state.buffers);
    }
}

impl<N: Nic> Drop for Group<N> {
    fn drop(&mut self) {
        self.task.get().into_iter().for_each(AbortHandle::abort);
    }
}

impl<N: Nic> State<N> {
    #[inline]
    pub(super) fn place(&mut self, index: usize) -> &mut Place {
        let place = self.places[index].as_mut();
        place.expect("a seat keeps its place")
    }

    /// The buffers that the group keeps even while they are idle.
    pub(super) fn needed(&self) -> u32 {
        self.reserved + self.receives.depth + SEND_RESERVE
    }

    pub(super) fn want_more(&mut self) {
        if self.growth == Growth::None {
            (self.growth, self.has_errands) = (Growth::Wanted, true);
        }
    }

    #[inline]
    fn deliver(&mut self, done: WorkCompletion, group: &Group<N>) {
        // The queue pair may be gone, so the id alone must tell whose the buffer is.
        let is_shared = done.id >= RECEIVE && done.id != lane::OWN_RECEIVE;
        let buffer = match is_shared.then(|| self.receives.complete(done.id - RECEIVE)) {
            Some(None) => return,
            buffer => buffer.flatten(),
        };
        let Some(&(index, lane)) = self.routes.get(&done.queue_pair) else {
            return buffer.into_iter().for_each(|it| self.buffers.put_back(it));
        };
        let is_within_credit = self.place(index).packets < group.depths.receive;
        let event = match (done.status, buffer) {
            (0, Some(buffer)) if is_within_credit => {
                let place = self.place(index);
                place.packets += 1;
                place.next_receive = done.id - RECEIVE + 1;
                Event::Packet(self.buffers.slot(buffer), done.detail)
            }
            (0, None) if done.id == lane::OWN_RECEIVE => Event::Received(lane, done.detail),
            (0, None) => Event::Sent(lane, done.id),
            (status, _) => {
                buffer.into_iter().for_each(|it| self.buffers.put_back(it));
                let work = (status != 0).then_some(Failure::Work(done));
                return self.fail(index, work.unwrap_or(Failure::Overrun));
            }
        };
        self.tell(index, event);
    }

    #[inline]
    fn tell(&mut self, index: usize, event: Event) {
        let place = self.places[index].as_mut().expect("a route has a place");
        place.events.push_back(event);
        place.bell.has_events.store(true, Relaxed);
        if std::mem::take(&mut place.is_armed) {
            self.armed_links -= 1;
            self.woken.push(place.bell.clone());
            self.has_errands = true;
        }
    }

    #[cold]
    fn fail(&mut self, index: usize, failure: Failure) {
        if !std::mem::replace(&mut self.place(index).has_failed, true) {
            self.tell(index, Event::Failed(failure));
        }
    }

    #[cold]
    fn fail_all(&mut self) {
        for index in 0..self.places.len() {
            if self.places[index].is_some() {
                self.fail(index, Failure::Queue);
            }
        }
    }
}
