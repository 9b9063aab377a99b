//! A strict model of two hosts' cards, which do all that hardware may and Soft-RoCE does not.
//!
//! Nothing moves until [`Fabric::step`], which makes one move that its seed chooses: of a queue
//! pair, of a group's task, or of the thread for slow work. A breach of the rules of verbs panics.

mod card;
mod driver;
mod memory;
pub(super) mod profile;
mod queues;

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Waker};

use fastrand::Rng;

pub(super) use self::card::ModelNic;
use self::card::Resource;
use self::profile::Profile;
use self::queues::{CompletionQueue, Queues};
use super::group::Group;
use super::{
    Agreement, Capabilities, Device, Job, LaneKind, LinkHandle, Nic, Path, RdmaLink, Trial,
};
use crate::memory::Access;
use crate::sys::lock;
use crate::types::Status;

pub(super) type ModelLink = RdmaLink<ModelNic>;

type Shared = Arc<Mutex<State>>;

#[derive(Default)]
struct State {
    queues: Queues,
    /// Those for now, those for when all else is still, and those for [`Fabric::pass_time`].
    jobs: [Vec<Job>; 3],
    last_number: u32,
    refuses_regions: bool,
    refuses_lanes: bool,
}

impl State {
    fn number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn pinned(&self, side: usize) -> usize {
        let own = self.queues.regions.0.values().filter(|it| it.side == side);
        own.map(|region| region.addresses.len()).sum()
    }

    fn completion_queue(&mut self, queue: &Resource) -> &mut CompletionQueue {
        self.queues.completions.get_mut(&queue.number).unwrap()
    }
}

/// A client's host, a server's, and the wire between them.
pub(super) struct Fabric {
    state: Shared,
    rng: RefCell<Rng>,
    cards: [Profile; 2],
    devices: [Arc<Device<ModelNic>>; 2],
    pub(super) capabilities: [Capabilities; 2],
    /// Each group, and whether its task is taking a nap.
    groups: RefCell<Vec<(Weak<Group<ModelNic>>, bool)>>,
}

impl Fabric {
    /// Opens both devices, and tries what they can do.
    pub(super) fn new(seed: u64, cards: [Profile; 2]) -> Self {
        let state = Shared::default();
        let device = |side| Device::new(ModelNic::new(&state, side, cards[side])).unwrap();
        let mut fabric = Self {
            devices: [0, 1].map(device),
            state,
            rng: Rng::with_seed(seed).into(),
            cards,
            capabilities: Default::default(),
            groups: RefCell::default(),
        };
        fabric.capabilities = fabric.devices.each_ref().map(|device| {
            let (mut trial, cable) = (Trial::new(device).unwrap(), fabric.lock().number());
            (0..2).for_each(|_| trial.add(&cable).unwrap());
            while trial.advance().is_none() {
                assert!(fabric.step());
            }
            trial.found()
        });
        fabric
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// A client's link and a server's, whose probe has been sent.
    pub(super) fn try_connect(&self) -> Result<[ModelLink; 2], Status> {
        let cable = self.lock().number();
        let link = |side: usize| {
            let (options, capabilities) = (self.cards[side].options(), self.capabilities[side]);
            let handle = self.devices[side].admit(&options, capabilities, None)?;
            let (group, mut groups) =
                (Arc::downgrade(&handle.seat.group), self.groups.borrow_mut());
            if !groups.iter().any(|(known, _)| known.ptr_eq(&group)) {
                groups.push((group, false));
            }
            RdmaLink::new(handle, &cable)
        };
        let mut links = [link(0)?, link(1)?];
        let handles = links.each_ref().map(|link| Arc::downgrade(link.handle()));
        let mut path: Box<dyn Path> = Box::new(ClientPath(self.state.clone(), handles));
        for side in [0, 1] {
            let ([peer_depth, credits], both) = (links[1 - side].credits(), self.capabilities);
            let agreement = Agreement {
                peer_depth,
                credits,
                reads: self.cards[0].reads.min(self.cards[1].reads),
                regions: both.iter().all(Capabilities::has_regions),
                atomics: both.iter().all(|able| able.atomics),
            };
            links[side].start(agreement, std::mem::replace(&mut path, Box::new(())));
        }
        links[0].probe();
        Ok(links)
    }

    /// Makes one move, or returns false if there is none to make.
    pub(super) fn step(&self) -> bool {
        let mut kinds = [Self::step_queues, Self::step_queues, Self::step_others];
        self.rng.borrow_mut().shuffle(&mut kinds);
        kinds.iter().any(|step| step(self)) || self.step_groups(true) || self.run_job(1)
    }

    fn step_queues(&self) -> bool {
        let queues = &mut self.lock().queues;
        let numbers = Vec::from_iter(queues.pairs.keys().copied());
        let count = 4 * numbers.len();
        let first = self.rng.borrow_mut().usize(..=count);
        let mut moves = (first..first + count).map(|choice| choice % count);
        moves.any(|choice| queues.step(numbers[choice / 4], choice % 4))
    }

    fn step_others(&self) -> bool {
        let jobs_first = self.rng.borrow_mut().bool();
        (jobs_first && self.run_job(0)) || self.step_groups(false) || self.run_job(0)
    }

    /// Gives a group its event, or with `naps_end` the end of its nap.
    fn step_groups(&self, naps_end: bool) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        self.groups.borrow_mut().iter_mut().any(|(group, naps)| {
            let Some(group) = group.upgrade() else {
                return false;
            };
            let has_fired = ModelNic::poll_event(&group.completions, &mut cx).is_ready();
            let runs = has_fired || (*naps && naps_end);
            *naps = if runs {
                group.on_event(!has_fired)
            } else {
                *naps
            };
            runs
        })
    }

    fn run_job(&self, queue: usize) -> bool {
        let mut state = self.lock();
        let jobs = &mut state.jobs[queue];
        if jobs.is_empty() {
            return false;
        }
        let job = jobs.swap_remove(self.rng.borrow_mut().usize(..jobs.len()));
        drop(state);
        job();
        true
    }

    pub(super) fn settle(&self) {
        while self.step() {}
    }

    /// The same, in less time than a nap takes.
    pub(super) fn settle_quickly(&self) {
        while self.step_queues() || self.step_others() {}
    }

    /// Lets each group do its upkeep once.
    pub(super) fn pass_time(&self) {
        let jobs = std::mem::take(&mut self.lock().jobs[2]);
        jobs.into_iter().for_each(|job| job());
        self.settle();
    }

    /// Delivers a packet that no link would send.
    pub(super) fn forge(&self, to: &ModelLink, packet: &[u8]) {
        let taken = self.lock().queues.accept(to.queue_pair().number, packet);
        assert_eq!(taken, Ok(true));
    }

    pub(super) fn refuse_sends_after(&self, link: &ModelLink, sends: usize) {
        self.lock().queues.pair(link.queue_pair().number).allowance = sends;
    }

    pub(super) fn stall(&self, link: &ModelLink, is_stalled: bool) {
        self.lock().queues.pair(link.queue_pair().number).is_stalled = is_stalled;
    }

    /// Delivers only the start of a link's next packet, and says whether there was a receive for it.
    pub(super) fn begin_packet(&self, to: &ModelLink) -> bool {
        self.lock().queues.begin_packet(to.queue_pair().number)
    }

    pub(super) fn refuse_regions(&self) {
        self.lock().refuses_regions = true;
    }

    pub(super) fn refuse_lanes(&self) {
        self.lock().refuses_lanes = true;
    }

    /// The bytes that a host has registered.
    pub(super) fn pinned(&self, side: usize) -> usize {
        self.lock().pinned(side)
    }

    /// Whether the NIC may write to these registered bytes.
    pub(super) fn may_write(&self, bytes: &[u8]) -> bool {
        let state = self.lock();
        let mut regions = state.queues.regions.0.values();
        let region = regions.find(|it| it.addresses.contains(&bytes.as_ptr().addr()));
        region.expect("they are registered").rights.local_write
    }

    pub(super) fn queue_pairs(&self) -> usize {
        self.lock().queues.pairs.len()
    }

    /// The keys of a host's regions that are open to some peer.
    pub(super) fn open_keys(&self, side: usize) -> Vec<u32> {
        let state = self.lock();
        let regions = state.queues.regions.0.iter();
        let open = regions.filter(|(_, it)| it.side == side && it.rights.remote != Access::NONE);
        open.map(|(key, _)| *key).collect()
    }

    /// How often a link's completion queue has been polled, and has raised an event.
    pub(super) fn polls_and_events(&self, link: &ModelLink) -> [usize; 2] {
        let mut state = self.lock();
        let queue = state.completion_queue(&link.handle().seat.group.completions);
        [queue.polls, queue.events]
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.settle();
            let jobs = std::mem::take(&mut self.lock().jobs);
            drop(jobs);
        }
    }
}

struct ClientPath(Shared, [Weak<LinkHandle<ModelNic>>; 2]);

impl Path for ClientPath {
    fn open(&self, kind: LaneKind) {
        let (handles, mut state) = (self.1.clone(), lock(&self.0));
        let (cable, refuses) = (state.number(), state.refuses_lanes);
        state.jobs[0].push(Box::new(move || {
            let [Some(client), server] = handles.map(|handle| handle.upgrade()) else {
                return;
            };
            let lane = client.create(kind, &cable).and_then(|lane| {
                let server = server.filter(|_| !refuses);
                let server = server.ok_or_else(|| Status::unavailable("the lane was rejected"))?;
                server.accept(kind.mirrored(), &cable).map(|()| lane)
            });
            client.connected(kind, lane);
        }));
    }
}
