//! The link, which joins packets with loans and regions on a worker that it shares.

use std::sync::Arc;
use std::task::{self, Poll, ready};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::context::Context;
use super::host;
use super::inbox::{Join, Kind, NOTICE};
use super::inboxes::LinkId;
use super::loans::{Borrower, Lender};
use super::regions::Regions;
use super::registry::Lease;
use super::sender::{Held, MAX_FRAME, Sender};
use super::worker::Port;
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Lend, OneSided, RemoteKey, Ticket, Wire, Work, violation};
use crate::transport::{Link, LinkEvent};
use crate::types::{Counters, Status};

/// Below this, copying a buffer through packets costs less than the round trip of a rendezvous.
const LEND_THRESHOLD: usize = 32 << 10;

/// One end of a UCX connection.
pub(super) struct UcxLink {
    worker: Lease,
    context: &'static Context,
    id: LinkId,
    token: u128,
    /// Both sides have shown the token.
    is_started: bool,
    sender: Sender,
    transfers: Transfers,
    lend_threshold: usize,
    /// What follows the header of the packet that was last taken.
    packet: Vec<u8>,
    /// The worker's progress, as of this link's last look.
    round: u64,
    next_look: Look,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Look {
    /// The last receive emptied the inbox, so the peer probably waits for an answer.
    Skipped,
    Quick,
    /// It lasts until a look has been to the end of what had arrived, and found no packet.
    Afresh,
}

/// The memory that UCX or the peer may touch. The worker keeps it after the link until they cannot.
#[derive(Default)]
pub(super) struct Transfers {
    lender: Lender,
    borrower: Borrower,
    pub(super) regions: Regions,
}

impl Transfers {
    #[inline]
    fn are_under_way(&self) -> bool {
        self.lender.has_requests() || !self.borrower.is_empty() || self.regions.has_work()
    }

    /// Looks after everything but the packets that arrive.
    #[inline(never)]
    fn advance(&mut self, port: &mut Port<'_>) -> Result<Option<LinkEvent<'static>>, Status> {
        let moved = self.lender.reap(port) | self.borrower.pull(port)?;
        let event = match self.borrower.take(port) {
            Some((token, buffer)) => Some(LinkEvent::Fetched(token, buffer)),
            None => self.regions.advance(port)?,
        };
        Ok(event.or(moved.then_some(LinkEvent::Busy)))
    }
}

impl UcxLink {
    /// A link that admits the peer who shows `token`.
    pub(super) fn new(
        worker: Lease,
        context: &'static Context,
        token: u128,
    ) -> Result<Self, Status> {
        let id = worker.lock().worker.inboxes().open(token);
        let full = || Status::unavailable("too many UCX connections to this peer are closing");
        let id = id.ok_or_else(full)?;
        Ok(Self {
            id,
            worker,
            context,
            token,
            is_started: false,
            sender: Sender::new(id),
            transfers: Transfers::default(),
            lend_threshold: LEND_THRESHOLD,
            packet: Vec::new(),
            round: 0,
            next_look: Look::Afresh,
        })
    }

    pub(super) fn id(&self) -> LinkId {
        self.id
    }

    /// Connects to the peer's worker, unless another link has, and shows the token to its link `peer`.
    ///
    /// # Safety
    ///
    /// `address` is empty or a worker's. UCX reads it with no check, not even of its length.
    pub(super) unsafe fn join(&mut self, peer: LinkId, address: &[u8]) -> Result<(), Status> {
        let shared = &mut *self.worker.lock();
        if address.is_empty() {
            return Err(violation("a UCX worker with no address"));
        }
        // SAFETY: the caller's promise.
        unsafe { shared.worker.connect(address) }?;
        self.sender.peer = peer;
        let join = Join::new(peer, self.token, self.id);
        shared.send(Kind::Join, [join.as_bytes(), &self.worker.address].concat());
        Ok(())
    }

    /// Gives the peer's number for the link and its address, once it has shown the token and
    /// whatever this side is sending has gone.
    pub(super) fn poll_admitted(
        &mut self,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(LinkId, Vec<u8>), Status>> {
        let shared = &mut *self.worker.lock();
        shared.look(self.id, &mut self.round, true);
        shared.worker.port(self.id).check()?;
        let is_sending = shared.is_sending() && shared.descriptors.is_some();
        if let Some(peer) = shared
            .worker
            .inboxes()
            .get(self.id)
            .peer
            .as_ref()
            .filter(|_| !is_sending)
        {
            return Poll::Ready(Ok(peer.clone()));
        }
        shared.arm(self.id, is_sending);
        _ = shared.worker.inboxes().poll_wake(self.id, cx.waker());
        Poll::Pending
    }

    /// Ends the set-up.
    pub(super) fn start(&mut self) {
        let shared = &mut *self.worker.lock();
        (self.is_started, shared.descriptors) = (true, None);
        // With xpmem the peer would copy a loan straight from this process's pages. Closing could
        // not stop that, so it might take a reused buffer for the one that was lent.
        if (shared.worker.lanes().iter()).any(|lane| lane.contains(" rkey_ptr")) {
            self.lend_threshold = usize::MAX;
        }
    }

    fn hand_over(&mut self) {
        let notices = &mut self.transfers.regions.notices;
        self.sender.hand_over(&mut self.worker.lock(), notices);
    }

    #[inline]
    fn stop_skipping(&mut self) {
        if self.next_look == Look::Skipped {
            self.next_look = Look::Quick;
        }
    }

    /// Whether any progress of the worker's may be this link's.
    #[inline]
    fn is_moving_data(&self) -> bool {
        let transfers = &self.transfers;
        transfers.are_under_way() || transfers.regions.any_is_exposed() || self.sender.is_sending
    }
}

impl Drop for UcxLink {
    fn drop(&mut self) {
        if !host::is_inherited() {
            self.transfers.lender.waiting = Default::default();
            let peer = self.is_started.then_some(self.sender.peer);
            let transfers = std::mem::take(&mut self.transfers);
            self.worker.lock().close(self.id, peer, transfers);
        }
    }
}

impl Wire for UcxLink {
    fn max_frame(&self) -> usize {
        MAX_FRAME
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        let fits = self.sender.fits(header.len() + body.len());
        if !fits || !self.transfers.regions.notices.is_empty() {
            self.hand_over();
        }
        // A notice that still waits has found no credit, and nor will this.
        let appended = self.sender.append(header, body);
        if self.sender.has_enough() {
            self.hand_over();
        }
        appended
    }

    fn append_alone(&mut self, header: &[u8], body: &[u8]) -> bool {
        let appended = self.append(header, body);
        self.hand_over();
        appended
    }

    fn lend_threshold(&self) -> usize {
        self.lend_threshold
    }

    fn lend(&mut self, buffer: &Bytes) -> Lend {
        self.transfers.lender.waiting.lend(buffer)
    }
}

impl OneSided for UcxLink {
    /// Most NICs' are not atomic against the owner's CPU, and UCX does not say which are.
    fn has_atomics(&self) -> bool {
        false
    }

    fn expose(&mut self, memory: &Arc<Exposed>, access: Access) -> Option<RemoteKey> {
        let is_direct = self.worker.lock().worker.has_direct_rma();
        is_direct.then(|| self.transfers.regions.expose(self.context, memory, access))?
    }

    fn unexpose(&mut self, key: RemoteKey) {
        self.transfers.regions.unexpose(key);
    }

    fn submit(&mut self, work: Work) {
        self.transfers.regions.submit(work);
    }
}

impl Link for UcxLink {
    /// A fault waits for a receive, which first takes what the peer sent before it.
    fn flush(&mut self) -> Result<(), Status> {
        let Transfers {
            lender, regions, ..
        } = &mut self.transfers;
        if self.sender.is_due() || !regions.notices.is_empty() || !lender.waiting.is_empty() {
            let shared = &mut *self.worker.lock();
            self.sender.flush(shared, &mut regions.notices);
            if lender.push(&mut shared.worker.port(self.id), self.sender.peer) {
                shared.note_request(self.id);
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        if (self.sender.held).is_some_and(|held| held.batch == self.worker.batches()) {
            self.sender.stop_waiting(&mut self.worker.lock());
        }
        let (look, is_moving_data) = (self.next_look, self.is_moving_data());
        self.stop_skipping();
        if look == Look::Skipped && !is_moving_data {
            return Ok(LinkEvent::Idle);
        }
        let shared = &mut *self.worker.lock();
        let looks = look != Look::Skipped && !shared.worker.inboxes().get(self.id).has_packet();
        let moved = looks && shared.look(self.id, &mut self.round, look == Look::Afresh);
        if is_moving_data {
            let notices = &mut self.transfers.regions.notices;
            if !notices.is_empty() {
                self.sender.hand_over(shared, notices);
            }
            self.sender.is_sending &= shared.is_sending();
            if let Some(event) = self.transfers.advance(&mut shared.worker.port(self.id))? {
                shared.note_request(self.id);
                return Ok(event);
            }
        }
        let port = &mut shared.worker.port(self.id);
        let Some(header) = port.inbox().take_packet(&mut self.packet) else {
            self.next_look = Look::Quick;
            return match moved && is_moving_data {
                true => Ok(LinkEvent::Busy),
                false => port.check().map(|()| LinkEvent::Idle),
            };
        };
        if look != Look::Afresh && !port.inbox().has_packet() {
            self.next_look = Look::Skipped;
        }
        self.sender.credits.gain(header.credits.into())?;
        self.sender.credits.owe(1);
        match header.kind {
            NOTICE => self.transfers.regions.on_notice(port, &self.packet),
            _ => Ok(LinkEvent::Packet(&self.packet)),
        }
    }

    /// A receive is pause enough.
    fn linger(&mut self) {}

    fn arm(&mut self) -> Result<(), Status> {
        // The worker's task finds what has not reached the inbox yet.
        self.stop_skipping();
        self.worker.lock().arm(self.id, self.is_moving_data());
        Ok(())
    }

    fn disarm(&mut self) {
        self.worker.lock().disarm(self.id);
    }

    fn poll_wake(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        ready!(
            self.worker
                .lock()
                .worker
                .inboxes()
                .poll_wake(self.id, cx.waker())
        );
        self.stop_skipping();
        Poll::Ready(())
    }

    fn refresh(&mut self) {
        self.next_look = Look::Afresh;
    }

    fn is_behind(&self) -> bool {
        let Transfers {
            lender,
            borrower,
            regions,
        } = &self.transfers;
        let leads = |held: Held| held.is_first && held.batch == self.worker.batches();
        self.sender.held.is_some_and(leads)
            || self.sender.is_sending
            || lender.has_requests()
            || !lender.waiting.is_empty()
            || borrower.has_requests()
            || regions.has_work()
            || !regions.notices.is_empty()
    }

    fn fetch(&mut self, ticket: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        let pool = &self.context.pool;
        (self.transfers.borrower).expect(pool, ticket[0] as u32, len, token)
    }

    fn pool(&mut self) -> Option<Pool> {
        Some(self.context.pool.clone())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let lanes = self.worker.lock().worker.lanes().to_vec();
        lanes.into_iter().map(|lane| ("lane", lane)).collect()
    }

    fn counters(&self) -> Counters {
        self.sender.counters
    }
}
