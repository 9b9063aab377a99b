//! One model NIC's queues, and the moves that it can make.

use std::collections::VecDeque;

use super::memory::{MemoryWindows, Regions, read, spoil, write};
use super::{Atomics, Device};
use crate::memory::Access;
use crate::transport::rdma::data_path::nic::{Opcode, Receive, Sge, WorkCompletion, WorkRequest};
use crate::types::Status;

struct Posted {
    work: WorkRequest,
    /// What its buffer held when it was posted, or what an atomic found.
    bytes: Vec<u8>,
}

impl Posted {
    fn is_answered(&self) -> bool {
        use Opcode::{CompareSwap, FetchAdd, Read};
        matches!(
            self.work.operation,
            Read { .. } | CompareSwap { .. } | FetchAdd { .. }
        )
    }
}

pub(super) enum Entry {
    /// Polling it frees this many places in the send queue.
    Sent(WorkCompletion, usize),
    Received(WorkCompletion),
    Failed(&'static str),
}

#[derive(Default)]
pub(super) struct Side {
    pub(super) device: Device,
    pub(super) memory_windows: MemoryWindows,
    /// Posted, and not yet on the wire.
    unsent: VecDeque<Posted>,
    /// Delivered, and not yet acknowledged. The NIC may read these buffers again.
    unacknowledged: VecDeque<Posted>,
    /// Acknowledged since the last signalled request.
    silent: usize,
    /// What an atomic has yet to write back to the peer's word.
    write_back: Option<(Sge, u64)>,
    send_places_taken: usize,
    /// How many more requests the driver accepts before it fails, if it will.
    pub(super) send_allowance: Option<usize>,
    receives: VecDeque<Receive>,
    /// Filled, and not yet in the completion queue.
    filled: VecDeque<WorkCompletion>,
    receive_places_taken: usize,
    pub(super) completions: VecDeque<Entry>,
    pub(super) armed: bool,
    pub(super) fired: bool,
    failed: bool,
    pub(super) dropped: bool,
}

const GONE: &str = "the peer does not answer";
const FORBIDDEN: &str = "remote access error";

impl Side {
    pub(super) fn new(device: Device) -> Self {
        Self {
            device,
            ..Self::default()
        }
    }

    pub(super) fn post(&mut self, work: &[WorkRequest], regions: &Regions) -> Result<(), Status> {
        assert!(!work.is_empty(), "a doorbell for nothing");
        let limits = self.device.limits;
        let free = (limits.send_depth + limits.rma_depth) as usize - self.send_places_taken;
        let room = free.min(self.send_allowance.unwrap_or(free));
        // `ibv_post_send` takes the front of a list that it cannot take whole.
        let accepted = work.len().min(room);
        self.send_places_taken += accepted;
        self.send_allowance = self.send_allowance.map(|left| left - accepted);
        for &work in &work[..accepted] {
            let mut posted = Posted {
                work,
                bytes: Vec::new(),
            };
            if let Opcode::Write { data, .. } = work.operation {
                assert!(data.len <= limits.max_write, "too long for one WRITE");
            }
            if let Some(sge) = work.operation.local() {
                match work.operation.is_inline() {
                    true => assert!(sge.len <= limits.max_inline, "too long to be inline"),
                    false => regions.check(sge),
                }
                match posted.is_answered() {
                    true => spoil(sge),
                    false => posted.bytes = read(sge),
                }
            }
            self.unsent.extend((!self.failed).then_some(posted));
        }
        match accepted == work.len() {
            true => Ok(()),
            false => Err(Status::unavailable("the send queue refused the work")),
        }
    }

    pub(super) fn post_receive(&mut self, receive: Receive) {
        self.receive_places_taken += 1;
        let depth = self.device.limits.receive_depth as usize;
        assert!(
            self.receive_places_taken <= depth,
            "the receive queue overflowed"
        );
        spoil(receive.buffer);
        self.receives.push_back(receive);
    }

    pub(super) fn poll(&mut self) -> Option<Result<WorkCompletion, Status>> {
        Some(match self.completions.pop_front()? {
            Entry::Sent(completion, places) => {
                self.send_places_taken -= places;
                Ok(completion)
            }
            Entry::Received(completion) => {
                self.receive_places_taken -= 1;
                Ok(completion)
            }
            Entry::Failed(cause) => Err(Status::unavailable(cause)),
        })
    }

    fn complete(&mut self, entry: Entry) {
        let limits = self.device.limits;
        let depth = limits.send_depth + limits.rma_depth + limits.receive_depth;
        assert!(
            self.completions.len() < depth as usize,
            "the completion queue overran"
        );
        self.completions.push_back(entry);
        self.fired |= std::mem::take(&mut self.armed);
    }

    /// The error overtakes the completions of packets that have already come.
    fn fail(&mut self, cause: &'static str) {
        self.unsent.clear();
        self.unacknowledged.clear();
        self.failed = true;
        self.complete(Entry::Failed(cause));
        while self.report_receive() {}
    }

    /// Starts the oldest request. All but a READ and an invalidation take effect at once.
    pub(super) fn transmit(&mut self, peer: &mut Self, regions: &Regions) -> bool {
        if self.finish_atomic(peer) {
            return true;
        }
        let unanswered = self
            .unacknowledged
            .iter()
            .filter(|sent| sent.is_answered())
            .count();
        let waits = |next: &Posted| next.is_answered() && unanswered >= self.device.reads.into();
        if self.unsent.front().is_none_or(waits) {
            return false;
        }
        let mut next = self.unsent.pop_front().unwrap();
        if peer.dropped {
            self.fail(GONE);
        } else if self.start(&mut next, peer, regions).is_none() {
            self.fail(FORBIDDEN);
        } else {
            self.unacknowledged.push_back(next);
        }
        true
    }

    /// Says whether an atomic was half done.
    fn finish_atomic(&mut self, peer: &Self) -> bool {
        let left = self.write_back.take().filter(|_| !peer.dropped);
        left.map(|(word, new)| write(word, &new.to_ne_bytes()))
            .is_some()
    }

    fn start(&mut self, next: &mut Posted, peer: &mut Self, regions: &Regions) -> Option<()> {
        let mut atomic = |remote, change: &dyn Fn(u64) -> u64| {
            let both = [self.device.atomics, peer.device.atomics];
            assert!(!both.contains(&Atomics::None), "no atomics");
            let word = peer.memory_windows.reach(remote, 8, Access::ATOMIC)?;
            assert!(word.start.cast::<u64>().is_aligned());
            let old = read(word);
            let new = change(u64::from_ne_bytes(old[..].try_into().unwrap()));
            match peer.device.atomics {
                Atomics::Global => write(word, &new.to_ne_bytes()),
                _ => self.write_back = Some((word, new)),
            }
            Some(old)
        };
        match next.work.operation {
            Opcode::Send { .. } => peer.accept(&next.bytes, None),
            Opcode::Write {
                remote, immediate, ..
            } => {
                write(
                    peer.memory_windows
                        .reach(remote, next.bytes.len(), Access::WRITE)?,
                    &next.bytes,
                );
                if immediate.is_some() {
                    peer.accept(&[], immediate);
                }
            }
            Opcode::CompareSwap {
                remote,
                expected,
                new,
                ..
            } => {
                next.bytes = atomic(remote, &|old| if old == expected { new } else { old })?;
            }
            Opcode::FetchAdd { remote, amount, .. } => {
                next.bytes = atomic(remote, &|old| old.wrapping_add(amount))?;
            }
            Opcode::Bind(binding) => self.memory_windows.bind(binding, regions),
            Opcode::Read { .. } | Opcode::Invalidate { .. } => {}
        }
        Some(())
    }

    pub(super) fn accept(&mut self, packet: &[u8], immediate: Option<u32>) {
        let Receive { id, buffer } = self.receives.pop_front().expect("no receive is posted");
        write(buffer, packet);
        // A write's completion has the length of the write.
        let len = immediate.map_or(packet.len() as u32, |_| u32::MAX);
        self.filled.push_back(WorkCompletion { id, len, immediate });
    }

    /// Ends the oldest request. Only now does a READ look at the peer's memory.
    pub(super) fn acknowledge(&mut self, peer: &Self, regions: &Regions) -> bool {
        if self.finish_atomic(peer) {
            return true;
        }
        let Some(Posted { work, bytes }) = self.unacknowledged.pop_front() else {
            return false;
        };
        let local = work
            .operation
            .local()
            .filter(|_| !work.operation.is_inline());
        local.inspect(|sge| regions.check(*sge));
        match work.operation {
            Opcode::Send { .. } | Opcode::Write { .. } => assert!(
                local.is_none_or(|sge| read(sge) == bytes),
                "a buffer changed before its send completed"
            ),
            Opcode::Read { into, remote } => {
                let Some(from) = peer
                    .memory_windows
                    .reach(remote, into.len as usize, Access::READ)
                else {
                    self.fail(if peer.dropped { GONE } else { FORBIDDEN });
                    return true;
                };
                write(into, &read(from));
            }
            Opcode::CompareSwap { into, .. } | Opcode::FetchAdd { into, .. } => {
                write(into, &bytes);
            }
            Opcode::Invalidate { key } => self.memory_windows.invalidate(key, regions),
            Opcode::Bind(_) => {}
        }
        self.silent += 1;
        if work.signalled {
            let places = std::mem::take(&mut self.silent);
            // The length of a send's completion is undefined.
            let (id, len, immediate) = (work.id, u32::MAX, None);
            self.complete(Entry::Sent(WorkCompletion { id, len, immediate }, places));
        }
        true
    }

    pub(super) fn report_receive(&mut self) -> bool {
        let filled = self.filled.pop_front();
        filled
            .map(|completion| self.complete(Entry::Received(completion)))
            .is_some()
    }
}
