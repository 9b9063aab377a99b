//! Packets over SEND and RECV, under credits.

use std::slice;
use std::sync::Arc;

use super::buffers::{PACKET, Slot};
use super::group::{Event, Failure};
use super::lane::{Lane, LaneKind, LinkHandle};
use super::nic::Nic;
use super::outbox::Outbox;
use super::packet::{self, MAX_FRAME, breach};
use super::receives::Receives;
use super::remote::Remote;
use super::seat::Inbox;
use crate::transport::LinkEvent;
use crate::transport::bulk::credits::Credits;
use crate::types::{Counters, Status};

/// A packet with this many frames goes without waiting for a flush, so that the peer works on them
/// while this side writes the next.
const EARLY_FRAMES: u32 = 16;

/// The state of one end of a connection. It must end in [`Packets::close`], or its group is left
/// short of buffers.
pub(super) struct Packets<N: Nic> {
    /// It is dropped first, because the NIC may touch what the other fields hold until then.
    pub(super) lane: Lane<N>,
    pub(super) remote: Box<Remote<N>>,
    pub(super) credits: Credits,
    pub(super) outbox: Outbox,
    /// Empty on a shared receive queue.
    pub(super) receives: Receives,
    pub(super) inbox: Inbox<N>,
    /// A packet whose trailer has been read, and the length of its frames, which wait for what the
    /// trailer had to report.
    pending: Option<(Slot, usize)>,
    /// The last poll found events, so the next may be skipped.
    pub(super) drained: bool,
    /// The next poll must not count on another link's.
    pub(super) afresh: bool,
    /// Something has happened since the last flush, which may thus have work to do.
    pub(super) changed: bool,
    /// `remote` may have something to send or report. Without it, small calls never look there.
    pub(super) has_remote: bool,
    /// The first error. Once there is one, nothing more is posted.
    pub(super) fault: Option<Status>,
    pub(super) counters: Counters,
}

impl<N: Nic> Packets<N> {
    /// Posts the first receives, which must happen before the lane is connected.
    pub(super) fn new(handle: Arc<LinkHandle<N>>, mut lane: Lane<N>) -> Self {
        let seat = handle.seat.clone();
        let mut first = seat.take_first_buffers();
        let own = first.pop().expect("a seat serves one link");
        let (receives, posted) = Receives::new(first, &mut lane);
        let mut credits = Credits::new(seat.group.depths.receive);
        if !seat.group.shares_receives() {
            credits.resize(receives.window);
        }
        Self {
            outbox: Outbox::new(own, seat.group.depths.send, lane.inline),
            lane,
            remote: Box::new(Remote::new(handle)),
            credits,
            receives,
            inbox: Inbox::new(seat),
            pending: None,
            drained: false,
            afresh: false,
            changed: false,
            has_remote: false,
            fault: posted.err(),
            counters: Counters::default(),
        }
    }

    /// For a change to loans or regions.
    pub(super) fn remote(&mut self) -> &mut Remote<N> {
        (self.changed, self.has_remote) = (true, true);
        &mut self.remote
    }

    #[inline]
    pub(super) fn has_events(&self) -> bool {
        !self.inbox.events.is_empty() || self.has_reports()
    }

    #[inline]
    pub(super) fn has_reports(&self) -> bool {
        self.has_remote && (!self.remote.ready.is_empty() || self.pending.is_some())
    }

    /// A packet is opened only if a credit and a place in the send queue are there for it, and
    /// nothing else takes them before it is sealed.
    #[inline]
    fn open(&mut self, len: usize) -> bool {
        self.credits.can_send() && self.open_with_any_credit(len)
    }

    #[inline]
    fn open_with_any_credit(&mut self, len: usize) -> bool {
        if !self.outbox.queue.has_room() {
            return false;
        }
        let is_open = self.outbox.open(len, &self.inbox.seat);
        if !is_open {
            self.ask_for_completion();
        }
        is_open
    }

    /// Sees to it that the link learns when its own buffer is free. If not even an empty packet can
    /// be opened, a completion is on its way.
    #[cold]
    fn ask_for_completion(&mut self) {
        if !self.outbox.queue.ends_signalled() && self.outbox.open(0, &self.inbox.seat) {
            self.seal();
            self.outbox.queue.signal_last();
            self.changed = true;
        }
    }

    #[inline]
    pub(super) fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        let len = header.len() + body.len();
        let has_room = match self.outbox.is_open() {
            true => self.outbox.written + len <= self.outbox.room || self.make_room(len),
            false => self.open(len),
        };
        if !has_room {
            return false;
        }
        self.outbox.write(header, body);
        self.counters.bytes_copied += body.len() as u64;
        self.changed = true;
        if self.outbox.frames == EARLY_FRAMES && self.credits.are_plenty() {
            self.send_early();
        }
        true
    }

    #[inline(never)]
    fn make_room(&mut self, len: usize) -> bool {
        if self.outbox.written + len <= MAX_FRAME && self.outbox.enlarge(&self.inbox.seat) {
            return true;
        }
        self.seal();
        self.open(len)
    }

    #[inline]
    fn seal(&mut self) {
        let mut grant = self.credits.spend();
        if self.receives.unannounced > 0 {
            grant += self.receives.announce(&mut self.credits);
        }
        if self.has_remote && self.remote.has_trailer() {
            let Remote { notes, loans, .. } = &mut *self.remote;
            (self.outbox).seal_with_trailer(grant, notes, loans, &mut self.counters);
            self.remote.release_held();
        } else {
            self.outbox.seal(grant, &mut self.counters);
        }
    }

    #[inline]
    fn post(&mut self) {
        // SAFETY: a packet's cell is used again only after its completion. Its buffer and its slice
        // are held by the queue until then, or until the lane is gone.
        let posted = unsafe { self.outbox.queue.post(&mut self.lane, &mut self.counters) };
        self.keep(posted);
    }

    /// Sends the open packet without waiting for a flush.
    #[inline(never)]
    pub(super) fn send_early(&mut self) {
        if self.fault.is_none() {
            self.repost_if_urgent();
            self.seal();
            self.post();
        }
    }

    /// Sends a packet whose completion shows that all before it have gone, if one may be sent.
    pub(super) fn send_marker(&mut self) {
        if self.fault.is_none() && (self.outbox.is_open() || self.open(0)) {
            self.seal();
            self.outbox.queue.signal_last();
            self.post();
        }
    }

    /// The work of a flush.
    #[inline(never)]
    pub(super) fn send(&mut self) -> Result<(), Status> {
        if self.fault.is_some() {
            return self.wind_up();
        }
        self.changed = false;
        self.repost_if_urgent();
        if self.has_remote {
            self.catch_up();
        }
        if self.outbox.is_open() || (self.credits.must_grant() && self.open_with_any_credit(0)) {
            self.seal();
        }
        self.post();
        if self.receives.spent.len() as u32 > self.receives.window / 4 {
            self.repost();
        }
        match self.fault {
            None => Ok(()),
            Some(_) => self.wind_up(),
        }
    }

    /// Posts work on the other lanes, and adds the packets that notes and slices need.
    #[inline(never)]
    fn catch_up(&mut self) {
        let pushed = self.remote.push(&mut self.counters);
        self.keep(pushed);
        while self.remote.has_trailer() && (self.outbox.is_open() || self.open(0)) {
            self.seal();
        }
        self.has_remote = self.remote.is_behind() || self.pending.is_some();
    }

    /// Reposting waits until the doorbell has rung, unless one more packet from the peer would call
    /// for a bare grant. The credit then rides on the packet that is about to go.
    #[inline]
    fn repost_if_urgent(&mut self) {
        let spent = self.receives.spent.len() as u32;
        if spent > 0 && self.credits.is_overdue_with(spent + 1) {
            self.repost();
        }
    }

    fn repost(&mut self) {
        let (lane, seat) = (&mut self.lane, &self.inbox.seat);
        let posted = self.receives.repost(lane, seat, &mut self.credits);
        self.keep(posted);
    }

    #[inline]
    pub(super) fn keep(&mut self, result: Result<(), Status>) {
        if let Err(status) = result {
            self.fail(status);
        }
    }

    #[cold]
    fn fail(&mut self, status: Status) {
        self.fault.get_or_insert(status);
        (self.drained, self.afresh, self.changed) = (false, true, true);
    }

    /// Reports the fault, unless what the peer sent before it is still to be received.
    #[cold]
    fn wind_up(&mut self) -> Result<(), Status> {
        self.changed = true;
        self.inbox.collect(true);
        match self.has_events() {
            true => Ok(()),
            false => self.fault.clone().map_or(Ok(()), Err),
        }
    }

    /// Takes in events and mail, and says whether there was mail.
    #[inline]
    pub(super) fn poll(&mut self) -> bool {
        let has_mail = self.inbox.seat.bell.take_mail();
        if has_mail {
            let read = self.remote().read_mail();
            self.keep(read);
        }
        self.inbox.collect(std::mem::take(&mut self.afresh));
        self.drained = !self.inbox.events.is_empty() && self.fault.is_none();
        has_mail
    }

    /// The work of a receive.
    #[inline(never)]
    pub(super) fn take(&mut self) -> Result<LinkEvent<'_>, Status> {
        if !self.has_events() {
            let had_mail = self.poll();
            if !self.has_events() {
                return match (&self.fault, had_mail) {
                    (Some(fault), _) => Err(fault.clone()),
                    (None, true) => Ok(LinkEvent::Busy),
                    (None, false) => Ok(LinkEvent::Idle),
                };
            }
        }
        self.changed = true;
        // Packets with no frame, such as a run of slices, are reported once for all.
        let mut heard = false;
        loop {
            if self.has_remote {
                if let Some(event) = self.remote.ready.pop_front() {
                    return Ok(event);
                } else if let Some((slot, len)) = self.pending.take() {
                    if len > 0 {
                        return Ok(self.hand_over(slot, len));
                    }
                    self.spend(slot);
                    heard = true;
                }
            }
            let (slot, len) = match self.inbox.events.pop_front() {
                None if heard => return Ok(LinkEvent::Packet(&[])),
                None => return Ok(LinkEvent::Busy),
                Some(Event::Packet(slot, len)) => (slot, len),
                Some(Event::Received(LaneKind::Packets, len)) => (self.receives.take(), len),
                Some(Event::Sent(LaneKind::Packets, id)) => {
                    self.on_sent(id);
                    continue;
                }
                Some(other) => {
                    self.on_other(other);
                    continue;
                }
            };
            // SAFETY: the buffer's receive has completed, and it is this link's until it is spent.
            let packet = unsafe { slice::from_raw_parts(slot.sge.start, PACKET.min(len as usize)) };
            let Some((grant, frames, trailer)) = packet::parse(packet) else {
                self.spend(slot);
                return Err(breach("sent a packet too short for its header"));
            };
            if let Err(status) = self.credits.gain(grant) {
                self.spend(slot);
                return Err(status);
            }
            if !trailer.is_empty() {
                self.pending = Some((slot, frames.len()));
                self.remote().read_trailer(trailer)?;
            } else if frames.is_empty() {
                self.spend(slot);
            } else {
                return Ok(self.hand_over(slot, frames.len()));
            }
        }
    }

    #[inline]
    fn hand_over(&mut self, slot: Slot, len: usize) -> LinkEvent<'_> {
        self.spend(slot);
        // SAFETY: the frames lie in the buffer, which is used again only by a later call, and that
        // ends this borrow.
        LinkEvent::Packet(unsafe { slice::from_raw_parts(slot.sge.start.add(packet::HEADER), len) })
    }

    #[inline]
    fn spend(&mut self, slot: Slot) {
        if self.receives.window > 0 {
            self.receives.spent.push(slot);
        } else {
            // The group has put another in its place already.
            self.inbox.spent.push(slot.index);
            self.credits.owe(1);
        }
    }

    #[inline]
    fn on_sent(&mut self, id: u64) {
        self.outbox.queue.complete(id);
        while let Some(held) = self.outbox.queue.take_completed() {
            (self.inbox.spent).extend(held.buffer.map(|slot| slot.index));
            // Others may be short of buffers, so the poll that returns it is not skipped.
            self.drained = false;
        }
    }

    #[inline(never)]
    fn on_other(&mut self, event: Event) {
        match event {
            Event::Sent(kind, id) => self.remote().on_sent(kind, id),
            Event::Received(kind, len) => {
                let received = self.remote().on_received(kind, len);
                self.keep(received);
            }
            Event::Failed(failure) => {
                // rdma_cm may know a better reason.
                let read = self.remote().read_mail();
                self.keep(read);
                self.fail(match failure {
                    Failure::Work(failed) => {
                        self.remote.path.on_failure(failed);
                        N::explain(failed)
                    }
                    Failure::Overrun => breach("sent packets that it had no credit for"),
                    Failure::Queue => Status::unavailable("the RDMA completion queue failed"),
                });
            }
            Event::Packet(..) => unreachable!("the caller takes packets"),
        }
    }

    /// Whether all packets have been acknowledged, or never will be.
    pub(super) fn is_settled(&mut self) -> bool {
        self.afresh = true;
        self.poll();
        let ends = |event: &Event| match *event {
            Event::Sent(LaneKind::Packets, id) => id + 1 == self.outbox.queue.next,
            Event::Failed(_) => true,
            _ => false,
        };
        self.fault.is_some() || self.outbox.queue.len() == 0 || self.inbox.events.iter().any(ends)
    }

    /// Destroys the queue pairs, which is slow, and gives the group its buffers back.
    pub(super) fn close(mut self) {
        drop(self.lane);
        let sent = self.outbox.queue.abandon().filter_map(|held| held.buffer);
        let others = [self.outbox.borrowed, self.pending.map(|(slot, _)| slot)];
        let all = sent.chain(self.receives.abandon()).chain([self.outbox.own]);
        let all = all.chain(others.into_iter().flatten());
        self.inbox.spent.extend(all.map(|slot| slot.index));
    }
}
