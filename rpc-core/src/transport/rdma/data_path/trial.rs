//! Finds out what a device can do, by having it do that to itself. Its flags are no proof.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{fmt, ptr};

use super::device::Device;
use super::memory::{Pinned, Use};
use super::nic::{Attributes, Keys, Nic, Opcode, RemoteAddr, Rights, Sge, Shape, WorkRequest};
use crate::memory::Access;
use crate::types::Status;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Capabilities {
    /// If not, the device could not be connected to itself, and the rest is what it claims.
    pub(crate) were_tried: bool,
    pub(crate) writes: bool,
    pub(crate) reads: bool,
    /// They work, and the device says that they are atomic against the CPU.
    pub(crate) atomics: bool,
    /// iWARP cards want the target of a READ to be open to the peer's writes.
    pub(crate) reads_into_closed_memory: bool,
}

impl Capabilities {
    pub(crate) fn assumed(attributes: &Attributes) -> Self {
        let reads = attributes.reads.outgoing > 0 && attributes.reads.incoming > 0;
        Self {
            were_tried: false,
            writes: true,
            reads,
            atomics: attributes.has_global_atomics,
            reads_into_closed_memory: reads && !attributes.is_iwarp,
        }
    }

    pub(crate) fn has_regions(&self) -> bool {
        self.writes && self.reads
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.were_tried {
            return f.write_str("nothing, as the device could not be connected to itself");
        }
        let word = |works| if works { "yes" } else { "no" };
        write!(
            f,
            "WRITE {}, READ {}, READ into closed memory {}, atomics against the CPU {}",
            word(self.writes),
            word(self.reads),
            word(self.reads_into_closed_memory),
            word(self.atomics),
        )
    }
}

/// One request, the word that it must leave, and the capability that it then shows.
struct Step {
    work: WorkRequest,
    leaves: Option<(Sge, u64)>,
    shows: fn(&mut Capabilities),
}

/// A failed request ends the queue pair, so the steps go from the most valuable to the least sure.
pub(crate) struct Trial<N: Nic> {
    /// They are dropped before the memory. The first posts the work.
    queue_pairs: Vec<N::QueuePair>,
    _other_regions: Vec<N::Region>,
    _memory: Pinned<N>,
    completions: N::CompletionQueue,
    domain: N::Domain,
    steps: VecDeque<Step>,
    is_posted: bool,
    found: Capabilities,
    device: Arc<Device<N>>,
}

const PATTERN: u64 = 0x7269_6e67_6361_6c6c;

impl<N: Nic> Trial<N> {
    pub(crate) fn new(device: &Arc<Device<N>>) -> Result<Self, Status> {
        let (nic, claimed) = (&device.nic, Capabilities::assumed(device.nic.attributes()));
        let domain = nic.create_domain();
        let domain = domain.map_err(|error| device.cannot("make a protection domain", error))?;
        let completions = nic.create_completion_queue(16);
        let completions = completions.map_err(|e| device.cannot("create a completion queue", e))?;
        let open = Access::READ | Access::WRITE;
        let memory = Pinned::new(nic, &domain, 64, Use::Needed, open)?;
        let (page, mut other_regions) = (memory.sge(), Vec::new());
        // SAFETY: the page is new, aligned, and no queue pair can reach it yet.
        unsafe { page.start.cast::<u64>().write(PATTERN) };
        let mut register = |access| {
            let bytes = ptr::slice_from_raw_parts_mut(page.start, page.len as usize);
            // SAFETY: the order of the fields drops the regions before the page.
            let (region, keys) =
                unsafe { nic.register(&domain, bytes, Rights::writable(access)) }.ok()?;
            other_regions.push(region);
            Some(keys)
        };
        let word =
            |index: usize, keys: Keys| Sge::new(page.part(8 * index, 0).start, 8, keys.local);
        let remote = |keys: Keys| RemoteAddr {
            address: word(1, keys).start as u64,
            key: keys.remote,
        };
        let mut steps = VecDeque::new();
        let mut step = |local, operation, leaves: Option<Sge>, shows| {
            steps.push_back(Step {
                work: WorkRequest::signalled(0, local, operation),
                leaves: leaves.map(|word| (word, PATTERN)),
                shows,
            });
        };
        let (keys, target) = (memory.keys, remote(memory.keys));
        let read = Opcode::Read(target);
        step(word(0, keys), Opcode::Write(target), None, |_| {});
        if nic.attributes().is_iwarp {
            step(word(2, keys).part(0, 0), read, None, |_| {});
        }
        if claimed.reads {
            let both = |found: &mut Capabilities| (found.writes, found.reads) = (true, true);
            step(word(2, keys), read, Some(word(2, keys)), both);
            if let Some(atomic) = claimed.atomics.then(|| register(Access::ATOMIC)).flatten() {
                let (remote, amount) = (remote(atomic), 0);
                let (into, add) = (word(3, keys), Opcode::FetchAdd { remote, amount });
                step(into, add, Some(into), |found| found.atomics = true);
            }
            if let Some(into) = register(Access::NONE).map(|closed| word(4, closed)) {
                step(into, read, Some(into), |found| {
                    found.reads_into_closed_memory = true;
                });
            }
        }
        Ok(Self {
            queue_pairs: Vec::new(),
            _other_regions: other_regions,
            _memory: memory,
            completions,
            domain,
            steps,
            is_posted: false,
            found: Capabilities {
                were_tried: true,
                ..Capabilities::default()
            },
            device: device.clone(),
        })
    }

    /// Makes one of its two queue pairs, for the caller to connect: first the one that connects.
    pub(crate) fn add(&mut self, endpoint: &N::Endpoint) -> Result<(), Status> {
        let shape = Shape {
            sends: 4,
            receives: 1,
            sges: 1,
            inline: 0,
        };
        let (domain, completions) = (&self.domain, &self.completions);
        let made = (self.device).create_queue_pair(endpoint, domain, completions, None, shape)?;
        self.queue_pairs.push(made.0);
        Ok(())
    }

    /// Goes on as far as it can, and gives the result once there is one.
    pub(crate) fn advance(&mut self) -> Option<Capabilities> {
        while let Some(step) = self.steps.front() {
            let mut status = None;
            // SAFETY: the work names only the trial's page, which outlives the queue pairs.
            let posted = std::mem::replace(&mut self.is_posted, true)
                || unsafe { N::post(&mut self.queue_pairs[0], &[step.work]) }.is_ok();
            if !posted || N::poll(&self.completions, |done| status = Some(done.status)).is_err() {
                break;
            }
            // SAFETY: the word lies in the page, and the request that wrote it has completed.
            let is_left = |(word, value): (Sge, u64)| unsafe {
                word.start.cast::<u64>().read_volatile() == value
            };
            if status? != 0 || !step.leaves.is_none_or(is_left) {
                break;
            }
            (step.shows)(&mut self.found);
            self.steps.pop_front();
            self.is_posted = false;
        }
        self.steps.clear();
        Some(self.found)
    }

    /// What has been shown so far, for a caller that waits no longer.
    pub(crate) fn found(&self) -> Capabilities {
        self.found
    }
}
