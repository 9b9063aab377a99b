//! One host's card, as the data path's NIC.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::memory::Region;
use super::profile::{Atomics, Profile, SharedQueues};
use super::queues::{CAUSES, CompletionQueue, QueuePair, ReceiveQueue};
use super::{Shared, State};
use crate::sys::lock;
use crate::transport::rdma::data_path::nic::{
    Attributes, Granted, Job, Keys, Nic, Reads, Receive, Rights, Shape, WorkCompletion, WorkRequest,
};
use crate::transport::rdma::data_path::{Memlock, group::UPKEEP};
use crate::types::Status;

pub(crate) struct ModelNic {
    state: Shared,
    side: usize,
    card: Profile,
    attributes: Attributes,
    memlock: Arc<Memlock>,
}

/// Something of the model's, which it forgets when this is dropped.
pub(crate) struct Resource {
    state: Shared,
    card: Profile,
    pub(crate) number: u32,
    free: fn(&mut State, u32),
}

impl Drop for Resource {
    fn drop(&mut self) {
        (self.free)(&mut lock(&self.state), self.number);
    }
}

impl ModelNic {
    pub(super) fn new(state: &Shared, side: usize, card: Profile) -> Self {
        let (outgoing, incoming) = (card.reads, card.reads);
        Self {
            state: state.clone(),
            side,
            card,
            attributes: Attributes {
                name: card.name.into(),
                numa_node: None,
                is_iwarp: card.is_iwarp,
                max_depth: 16384,
                max_completions: 32767,
                max_shared_receives: u32::from(card.shared_queues != SharedQueues::None) << 14,
                reads: Reads { outgoing, incoming },
                has_global_atomics: matches!(card.atomics, Atomics::Global | Atomics::Broken),
            },
            memlock: Memlock::new(move || card.memlock),
        }
    }

    fn create(&self, add: impl FnOnce(&mut State, u32), free: fn(&mut State, u32)) -> Resource {
        let state = &mut *lock(&self.state);
        let number = state.number();
        add(state, number);
        Resource {
            state: self.state.clone(),
            card: self.card,
            number,
            free,
        }
    }
}

// SAFETY: each access is checked against a live region, and a dropped queue's work is forgotten.
unsafe impl Nic for ModelNic {
    /// The number of a cable, which joins the two queue pairs that are made with it.
    type Endpoint = u32;
    type Domain = usize;
    type Region = Resource;
    type CompletionQueue = Resource;
    type SharedQueue = Resource;
    type QueuePair = Resource;

    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn memlock(&self) -> &Arc<Memlock> {
        &self.memlock
    }

    fn defer(&self, delay: Duration, job: Job) {
        let queue = usize::from(!delay.is_zero()) + usize::from(delay >= UPKEEP);
        lock(&self.state).jobs[queue].push(job);
    }

    fn create_domain(&self) -> io::Result<usize> {
        Ok(lock(&self.state).number() as usize)
    }

    unsafe fn register(
        &self,
        &domain: &usize,
        bytes: *mut [u8],
        rights: Rights,
    ) -> io::Result<(Resource, Keys)> {
        let state = lock(&self.state);
        if state.pinned(self.side) + bytes.len() > self.card.memlock.unwrap_or(usize::MAX)
            || state.refuses_regions
        {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        drop(state);
        let (start, mut keys) = (bytes.expose_provenance(), None);
        let region = Region {
            side: self.side,
            domain,
            addresses: start..start + bytes.len(),
            rights,
        };
        let made = self.create(
            |state, key| keys = Some(state.queues.regions.add(key, region)),
            |state, key| _ = state.queues.regions.0.remove(&key),
        );
        Ok((made, keys.unwrap()))
    }

    fn create_completion_queue(&self, depth: u32) -> io::Result<Resource> {
        assert!(depth <= self.attributes.max_completions);
        let mut queue = CompletionQueue::default();
        queue.depth = depth as usize;
        Ok(self.create(
            |state, number| _ = state.queues.completions.insert(number, queue),
            |state, number| _ = state.queues.completions.remove(&number),
        ))
    }

    fn create_shared_queue(&self, &domain: &usize, depth: u32) -> io::Result<Resource> {
        if self.card.shared_queues != SharedQueues::Working {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let queue = ReceiveQueue::new(domain, depth);
        Ok(self.create(
            |state, number| _ = state.queues.receives.insert(number, queue),
            |state, number| _ = state.queues.receives.remove(&number),
        ))
    }

    fn create_queue_pair(
        &self,
        &cable: &u32,
        &domain: &usize,
        completions: &Resource,
        shared: Option<&Resource>,
        mut shape: Shape,
    ) -> io::Result<(Resource, Granted)> {
        if shape.inline > self.card.inline {
            return Err(io::ErrorKind::InvalidInput.into());
        } else if self.card.rounds_inline_up && shape.inline > 0 {
            shape.inline = self.card.inline;
        }
        let add = |state: &mut State, number| {
            let queues = &mut state.queues;
            if shared.is_none() {
                (queues.receives).insert(number, ReceiveQueue::new(domain, shape.receives));
            }
            let own = [completions.number, shared.map_or(number, |it| it.number)];
            let mut pair = QueuePair::new(self.card, cable, domain, own, shape);
            if let Some((peer, other)) = queues.pairs.iter_mut().find(|(_, it)| it.cable == cable) {
                (pair.peer, other.peer) = (Some(*peer), Some(number));
            }
            queues.pairs.insert(number, pair);
        };
        let made = self.create(add, |state, number| state.queues.destroy(number));
        let (number, inline) = (made.number, shape.inline);
        Ok((made, Granted { number, inline }))
    }

    fn disconnect(pair: &mut Resource) {
        lock(&pair.state).queues.disconnect(pair.number);
    }

    unsafe fn post(pair: &mut Resource, work: &[WorkRequest]) -> io::Result<()> {
        lock(&pair.state).queues.post(pair.number, work)
    }

    unsafe fn post_receives(pair: &mut Resource, receives: &[Receive]) -> io::Result<()> {
        (lock(&pair.state).queues).post_receives(pair.number, &pair.card, receives);
        Ok(())
    }

    unsafe fn post_shared(queue: &Resource, receives: &[Receive]) -> usize {
        (lock(&queue.state).queues).post_receives(queue.number, &queue.card, receives)
    }

    fn poll(queue: &Resource, each: impl FnMut(WorkCompletion)) -> io::Result<bool> {
        let (batch, emptied) = lock(&queue.state).queues.poll(queue.number);
        batch.into_iter().for_each(each);
        Ok(emptied)
    }

    fn arm(queue: &Resource) -> io::Result<()> {
        lock(&queue.state).completion_queue(queue).is_armed = true;
        Ok(())
    }

    /// The fabric asks again at every step, so no waker is kept.
    fn poll_event(queue: &Resource, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        match std::mem::take(&mut lock(&queue.state).completion_queue(queue).has_fired) {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    fn explain(failed: WorkCompletion) -> Status {
        Status::unavailable(CAUSES[failed.status as usize - 1])
    }
}
