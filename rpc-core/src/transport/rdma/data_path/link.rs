//! One end of an RDMA connection, as the rest of ringcall sees it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::buffers::PACKET;
use super::group::Event;
use super::lane::{LaneKind, LinkHandle};
use super::loans::{LEND_THRESHOLD, PULL_THRESHOLD};
use super::nic::{Agreement, Nic};
use super::packet::MAX_FRAME;
use super::packets::Packets;
use super::remote::Path;
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Lend, OneSided, RemoteKey, Ticket, Wire, Work};
use crate::sys::fork::Generation;
use crate::transport::{Link, LinkEvent, Sign};
use crate::types::{Counters, Status};

/// A dropped link looks whether its last packets have gone after the first of these times, and then
/// after twice as long, up to the second.
const FIRST_LINGER: Duration = Duration::from_micros(500);
const LAST_LINGER: Duration = Duration::from_millis(128);

/// Dropping it is quick: another thread waits for its last packets, and then takes it apart.
pub(crate) struct RdmaLink<N: Nic>(ManuallyDrop<Packets<N>>, Generation);

impl<N: Nic> RdmaLink<N> {
    /// Makes the lane for packets, which the caller then connects.
    pub(crate) fn new(handle: Arc<LinkHandle<N>>, endpoint: &N::Endpoint) -> Result<Self, Status> {
        let lane = handle.create(LaneKind::Packets, endpoint)?;
        let packets = ManuallyDrop::new(Packets::new(handle, lane));
        let link = Self(packets, Generation::current());
        link.0.fault.clone().map_or(Ok(link), Err)
    }

    pub(crate) fn handle(&self) -> &Arc<LinkHandle<N>> {
        &self.0.remote.handle
    }

    pub(crate) fn shares_receives(&self) -> bool {
        self.0.inbox.seat.group.shares_receives()
    }

    /// The most credits that this side grants, and those that the peer starts with.
    pub(crate) fn credits(&self) -> [u32; 2] {
        let most = self.0.inbox.seat.group.depths.receive;
        match self.shares_receives() {
            true => [most, most],
            false => [most, self.0.receives.window],
        }
    }

    /// Opens the link for sending.
    pub(crate) fn start(&mut self, agreement: Agreement, path: Box<dyn Path>) {
        self.0.credits.start(agreement.peer_depth);
        self.0.credits.hold_only(agreement.credits);
        self.0.remote.start(agreement, path);
    }

    #[cfg(test)]
    pub(crate) fn queue_pair(&self) -> &N::QueuePair {
        self.0.lane.queue_pair()
    }

    /// Uses the device's atomics, even if they are atomic only against each other.
    #[cfg(test)]
    pub(crate) fn force_atomics(&mut self) {
        self.0.remote.agreement.atomics = true;
    }

    /// Sends the empty packet that proves the path. The client does this, first of all.
    pub(crate) fn probe(&mut self) {
        self.0.send_marker();
    }

    /// Ready once the probe has been acknowledged or, on the server, has arrived.
    pub(crate) fn poll_proven(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        loop {
            self.arm()?;
            self.0.poll();
            if (self.0.inbox.events.iter()).any(|event| !matches!(event, Event::Failed(_))) {
                return Poll::Ready(Ok(()));
            }
            while self.0.has_events() || self.0.fault.is_some() {
                self.0.take()?;
            }
            ready!(self.poll_wake(cx));
        }
    }
}

impl<N: Nic> Drop for RdmaLink<N> {
    fn drop(&mut self) {
        if self.1.is_inherited() {
            return;
        }
        // SAFETY: the field is not used again.
        let mut packets = Box::new(unsafe { ManuallyDrop::take(&mut self.0) });
        packets.inbox.seat.bell.forget_waker();
        if !packets.outbox.queue.ends_signalled() {
            packets.send_marker();
        }
        linger(packets, Duration::ZERO);
    }
}

fn linger<N: Nic>(mut packets: Box<Packets<N>>, delay: Duration) {
    let device = packets.inbox.seat.group.device.clone();
    let look = move || match packets.is_settled() || delay >= LAST_LINGER {
        true => packets.close(),
        false => linger(packets, FIRST_LINGER.max(2 * delay)),
    };
    device.nic.defer(delay, Box::new(look));
}

impl<N: Nic> Wire for RdmaLink<N> {
    fn max_frame(&self) -> usize {
        MAX_FRAME
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        self.0.append(header, body)
    }

    fn append_alone(&mut self, header: &[u8], body: &[u8]) -> bool {
        let appended = self.0.append(header, body);
        if appended && self.0.outbox.is_open() {
            self.0.send_early();
        }
        appended
    }

    fn lend_threshold(&self) -> usize {
        LEND_THRESHOLD
    }

    fn lend(&mut self, buffer: &Bytes) -> Lend {
        let remote = self.0.remote();
        let lend = remote.loans.lend(&remote.handle.seat, buffer);
        if buffer.len() >= PULL_THRESHOLD && !matches!(lend, Lend::Refused) {
            remote.open(LaneKind::Bulk);
        }
        lend
    }
}

impl<N: Nic> OneSided for RdmaLink<N> {
    fn has_atomics(&self) -> bool {
        self.0.remote.agreement.atomics
    }

    fn expose(&mut self, memory: &Arc<Exposed>, access: Access) -> Option<RemoteKey> {
        self.0.remote().expose(memory, access)
    }

    fn unexpose(&mut self, key: RemoteKey) {
        self.0.remote().unexpose(key);
    }

    fn submit(&mut self, work: Work) {
        self.0.remote().submit(work);
    }
}

impl<N: Nic> Link for RdmaLink<N> {
    fn flush(&mut self) -> Result<(), Status> {
        match self.0.changed {
            true => self.0.send(),
            false => Ok(()),
        }
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        if !self.0.has_events() && std::mem::take(&mut self.0.drained) {
            return Ok(LinkEvent::Idle);
        }
        self.0.take()
    }

    fn sign(&self, sign: &mut Sign) {
        // A link that has its group to itself polls that more quickly than a sign would.
        let is_one_of_many = self.0.inbox.seat.group.members() > 1;
        match (is_one_of_many && !self.0.has_events(), &*sign) {
            (true, Sign::Shared(_)) | (false, Sign::None) => {}
            (true, _) => *sign = Sign::Shared(Box::new(self.0.inbox.sign())),
            (false, _) => *sign = Sign::None,
        }
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.0.drained = false;
        self.0.inbox.arm();
        Ok(())
    }

    fn disarm(&mut self) {
        self.0.inbox.disarm();
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // A flush can leave something to report, of which no completion will tell.
        if self.0.inbox.seat.bell.poll(cx).is_pending() && !self.0.has_events() {
            return Poll::Pending;
        }
        self.0.drained = false;
        Poll::Ready(())
    }

    fn refresh(&mut self) {
        (self.0.drained, self.0.afresh) = (false, true);
        if self.0.inbox.seat.take_held_up() {
            // The peer is not the one that stalls. The next flush tries again, and may set it anew.
            self.0.remote().ready.push_back(LinkEvent::Busy);
        }
    }

    #[inline]
    fn is_behind(&self) -> bool {
        self.0.has_remote && self.0.remote.is_behind()
    }

    fn is_connecting(&self) -> bool {
        self.0.remote.awaits_bulk_lane()
    }

    fn fetch(&mut self, ticket: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        self.0.remote().fetch(ticket, len, token)
    }

    fn pool(&mut self) -> Option<Pool> {
        Some(self.0.inbox.seat.group.pool.pool.clone())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let (group, agreed) = (&self.0.inbox.seat.group, self.0.remote.agreement);
        let word = |used| if used { "yes" } else { "no" }.to_owned();
        let mut rows = vec![("device", group.device.nic.attributes().name.clone())];
        rows.extend(self.0.remote.path.details());
        rows.extend([
            ("inline size", self.0.lane.inline.to_string()),
            ("send queue depth", group.depths.send.to_string()),
            ("receive queue depth", group.depths.receive.to_string()),
            ("shared receive queue", word(group.shares_receives())),
            ("reads in flight", agreed.reads.to_string()),
            ("one-sided regions", word(agreed.regions)),
            ("atomics", word(agreed.atomics)),
            ("tried", self.handle().capabilities.to_string()),
        ]);
        rows
    }

    fn counters(&self) -> Counters {
        let (counters, receives) = (self.0.counters, &self.0.receives);
        let buffers = 1 + u64::from(receives.window + receives.unannounced);
        Counters {
            bytes_copied: counters.bytes_copied + self.0.remote.bytes_copied(),
            pinned_bytes: buffers * PACKET as u64 + self.0.remote.pinned_bytes(),
            ..counters
        }
    }
}
