//! Loans and regions: the part of a link that opens its memory to the peer, and reaches the peer's.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::memory_windows::{BoundAddr, Content, MAX_BIND, MAX_LOANS, MemoryWindows};
use super::nic::{Agreement, Nic, SCRATCH};
use super::pooled;
use super::rma_queue::RmaQueue;
use super::send_queue::{Rma, SendQueue};
use crate::memory::{Access, Exposed};
use crate::protocol::{Action, Completion, Lend, RemoteKey, Ticket, Work};
use crate::transport::LinkEvent;
use crate::transport::bulk::credits::Credits;
use crate::types::Status;

/// Below this size, packets are quicker than a loan's round trips. docs/rdma.md has the method.
const LEND_THRESHOLD: usize = 64 << 10;

/// The places in the send queue that fetches, and work on regions, may each take.
const FETCH_PIECES: usize = 16;
const REGION_PIECES: usize = 64;

/// It holds all that the NIC may touch beyond the packet memory, so it must outlive the NIC.
pub(super) struct RemoteMemory {
    pub(super) agreement: Agreement,
    pub(super) memory_windows: MemoryWindows,
    /// Each has the protocol's token and the number of the peer's memory window.
    fetches: RmaQueue<(u64, u16)>,
    /// An RMA queue of its own, so that it does not wait for large messages.
    regions: RmaQueue<u64>,
    /// The peer's memory windows that this side is done with, for the next packet.
    pub(super) releases: VecDeque<u16>,
    pub(super) finished: VecDeque<LinkEvent<'static>>,
    bytes_copied: u64,
}

impl RemoteMemory {
    pub(super) fn new(nic: &impl Nic) -> Self {
        let first = nic.limits().packet_memory();
        let scratch = |queue| nic.memory().part(first + queue * SCRATCH, SCRATCH);
        Self {
            agreement: Agreement::default(),
            memory_windows: MemoryWindows::default(),
            fetches: RmaQueue::new(Rma::Fetch, FETCH_PIECES, scratch(0)),
            regions: RmaQueue::new(Rma::Region, REGION_PIECES, scratch(1)),
            releases: VecDeque::new(),
            finished: VecDeque::new(),
            bytes_copied: 0,
        }
    }

    pub(super) fn start(&mut self, agreement: Agreement) {
        self.agreement = agreement;
        // A READ beyond the agreed number would hold up the packets behind it.
        self.fetches.limit_pieces(agreement.reads.into());
    }

    pub(super) fn bytes_copied(&self) -> u64 {
        self.bytes_copied + self.fetches.bytes_copied + self.regions.bytes_copied
    }

    pub(super) fn lend_threshold(&self) -> usize {
        match self.agreement.memory_windows {
            true => LEND_THRESHOLD,
            false => usize::MAX,
        }
    }

    fn can_bind(&self, len: usize) -> bool {
        self.agreement.memory_windows && (1..=MAX_BIND).contains(&len)
    }

    pub(super) fn lend(&mut self, nic: &mut impl Nic, bytes: &Bytes) -> Lend {
        if !self.can_bind(bytes.len()) {
            return Lend::Refused;
        }
        if !self.memory_windows.takes_loans() {
            return Lend::Later;
        }
        self.try_lend(nic, bytes).map_or(Lend::Refused, |bound| {
            let [address, name] = bound.to_words();
            Lend::Lent([address, name, 0])
        })
    }

    fn try_lend(&mut self, nic: &mut impl Nic, bytes: &Bytes) -> Option<BoundAddr> {
        self.memory_windows.reserve(nic)?;
        let (bytes, registration) = match pooled::locate(nic, &**bytes) {
            Some(registration) => (bytes.clone(), registration),
            None => {
                let (copy, registration) = pooled::copy(nic, bytes)?;
                self.bytes_copied += bytes.len() as u64;
                (copy.freeze(), registration)
            }
        };
        self.memory_windows
            .open(nic, Content::Loan(bytes), registration)
    }

    /// The peer's NIC checks the ticket, and ends the connection over a false one.
    pub(super) fn fetch(
        &mut self,
        [address, name, _]: Ticket,
        len: usize,
        token: Option<u64>,
    ) -> Result<(), Status> {
        if self.agreement.reads == 0 || self.fetches.len() + self.releases.len() >= MAX_LOANS {
            return Err(Status::internal(
                "the RDMA peer lent more buffers than it may",
            ));
        }
        let BoundAddr { remote, number } = BoundAddr::from_words([address, name]);
        match token {
            Some(token) => (self.fetches).add((token, number), remote, Action::Read { len }),
            None => self.releases.push_back(number),
        }
        Ok(())
    }

    pub(super) fn expose(
        &mut self,
        nic: &mut impl Nic,
        memory: &Arc<Exposed>,
        access: Access,
    ) -> Option<RemoteKey> {
        let lacks_atomics = access.contains(Access::ATOMIC) && !self.agreement.atomics;
        if lacks_atomics || !self.can_bind(memory.len()) {
            return None;
        }
        let bytes = std::ptr::slice_from_raw_parts(memory.as_ptr(), memory.len());
        let registration = pooled::locate(nic, bytes)?;
        self.memory_windows.reserve(nic)?;
        let content = Content::Region(memory.clone(), access);
        Some(
            self.memory_windows
                .open(nic, content, registration)?
                .to_words(),
        )
    }

    pub(super) fn unexpose(&mut self, key: RemoteKey) {
        self.memory_windows
            .unexpose(BoundAddr::from_words(key).number);
    }

    pub(super) fn submit(&mut self, work: Work) {
        let possible = match work.action {
            Action::Write { .. } => true,
            Action::Read { .. } => self.agreement.reads > 0,
            _ => self.agreement.reads > 0 && self.agreement.atomics,
        };
        if possible {
            let remote = BoundAddr::from_words(work.key).remote.offset(work.offset);
            self.regions.add(work.token, remote, work.action);
        } else {
            let status = Status::internal("the RDMA peer offered what this connection cannot do");
            (self.finished).push_back(LinkEvent::Completed(work.token, Err(status)));
        }
    }

    /// Whether [`RemoteMemory::push`] has anything left to do.
    #[inline]
    pub(super) fn has_unpushed(&self) -> bool {
        self.fetches.has_unpushed()
            || self.regions.has_unpushed()
            || self.memory_windows.has_closing()
    }

    /// Adds to the backlog all that there is room for. No packet may be open.
    pub(super) fn push(
        &mut self,
        nic: &impl Nic,
        queue: &mut SendQueue,
        credits: &mut Credits,
    ) -> Result<(), Status> {
        self.regions.push(nic, queue, credits)?;
        self.fetches.push(nic, queue, credits)?;
        // These come last, because a device may finish all earlier work before it invalidates.
        self.memory_windows.push_invalidations(queue);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn on_completed(&mut self, rma: Rma) {
        match rma {
            Rma::Bind => {}
            Rma::Invalidate(number) => self.memory_windows.on_invalidated(number),
            Rma::Fetch => {
                if let Some(((token, number), Completion::Read(bytes))) =
                    self.fetches.on_completed()
                {
                    self.releases.push_back(number);
                    self.finished.push_back(LinkEvent::Fetched(token, bytes));
                }
            }
            Rma::Region => {
                if let Some((token, completion)) = self.regions.on_completed() {
                    (self.finished).push_back(LinkEvent::Completed(token, Ok(completion)));
                }
            }
        }
    }
}
