//! Packets over SEND and RECV, and the link that joins them with remote memory access.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use zerocopy::little_endian::U16;

use super::nic::{Agreement, Limits, Nic, PACKET, Receive, WorkCompletion};
use super::remote::RemoteMemory;
use super::ring::{self, Cursor, HEADER, Header, MAX_FRAME};
use super::send_queue::SendQueue;
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Lend, OneSided, RemoteKey, Ticket, Wire, Work};
use crate::transport::bulk::credits::Credits;
use crate::transport::{Link, LinkEvent};
use crate::types::{Counters, Status};

/// The id of every receive. No work on the send queue counts so high.
const RECEIVE: u64 = u64::MAX;

/// A packet with this many frames goes without waiting for a flush, so that the peer works on them
/// while this side writes the next.
const EARLY_FRAMES: u32 = 16;

/// One end of an RDMA connection.
pub(crate) struct RdmaLink<N> {
    /// It is dropped first, because it may touch what `remote` holds until then.
    nic: N,
    remote: RemoteMemory,
    limits: Limits,
    credits: Credits,
    send_queue: SendQueue,
    /// The buffer of the open packet, or of the next one. It is free whenever the send queue has
    /// room, because the ring is as long as the queue.
    writing: Cursor,
    /// The bytes of frames in the open packet. A packet is opened only if a credit and a place in
    /// the send queue are there for it, and nothing else takes them before it is sealed.
    written: usize,
    frames: u32,
    /// The receives that have completed, from `reading` on.
    arrived: VecDeque<WorkCompletion>,
    reading: Cursor,
    /// How many buffers, from `reposting` on, have been read and wait to be posted again.
    spent: u32,
    reposting: Cursor,
    armed: bool,
    /// The last poll found completions and took them all, so the next may be skipped.
    drained: bool,
    /// Something has happened since the last flush, which may thus have work to do.
    changed: bool,
    /// The first error. Once there is one, nothing more is posted.
    fault: Option<Status>,
    counters: Counters,
}

impl<N: Nic> RdmaLink<N> {
    /// Posts every receive, which must happen before the queue pair is connected.
    pub(crate) fn new(nic: N) -> Result<Self, Status> {
        let (limits, memory) = (nic.limits(), nic.memory());
        let mut link = Self {
            remote: RemoteMemory::new(&nic),
            nic,
            limits,
            credits: Credits::new(limits.receive_depth),
            send_queue: SendQueue::new(limits),
            writing: Cursor::new(memory, limits.receive_depth, limits.send_depth),
            written: 0,
            frames: 0,
            arrived: VecDeque::with_capacity(limits.receive_depth as usize),
            reading: Cursor::new(memory, 0, limits.receive_depth),
            spent: 0,
            reposting: Cursor::new(memory, 0, limits.receive_depth),
            armed: false,
            drained: false,
            changed: false,
            fault: None,
            counters: Counters {
                pinned_bytes: memory.len.into(),
                ..Counters::default()
            },
        };
        link.post_receives(limits.receive_depth)?;
        Ok(link)
    }

    pub(crate) fn nic(&self) -> &N {
        &self.nic
    }

    /// Opens the link for sending.
    pub(crate) fn start(&mut self, agreement: Agreement) {
        self.credits.start(agreement.peer_depth);
        self.remote.start(agreement);
    }

    /// Uses the device's atomics, even if they are atomic only against each other.
    #[cfg(test)]
    pub(crate) fn force_atomics(&mut self) {
        self.remote.agreement.atomics = true;
    }

    /// Sends the empty packet that proves the path. The client does this, first of all.
    pub(crate) fn probe(&mut self) {
        self.seal();
        self.send_queue.signal_last();
        self.post();
    }

    /// Ready once the probe has been acknowledged or, on the server, has arrived.
    pub(crate) fn poll_proven(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        loop {
            self.arm()?;
            while self.reap() {}
            let acknowledged = self.counters.packets > 0 && self.send_queue.is_empty();
            if acknowledged || !self.arrived.is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.check()?;
            ready!(self.poll_wake(cx));
        }
    }

    #[inline]
    fn can_open(&self) -> bool {
        self.credits.can_send()
            && self.send_queue.has_room()
            && !self.remote.memory_windows.has_unbound()
    }

    #[inline]
    fn has_events(&self) -> bool {
        !self.arrived.is_empty() || !self.remote.finished.is_empty()
    }

    /// Closes the open packet, or makes a bare one, and adds it to the backlog.
    #[inline(never)]
    fn seal(&mut self) {
        let releases = match self.remote.releases.is_empty() {
            true => 0,
            false => self.write_releases(),
        };
        let header = Header {
            credits: (self.credits.spend() as u16).into(),
            releases: releases.into(),
        };
        let len = HEADER + std::mem::take(&mut self.written);
        self.frames = 0;
        let data = self.writing.advance().part(0, len);
        // SAFETY: the send queue has room, so the NIC is done with this buffer.
        unsafe { data.start.cast::<Header>().write(header) };
        let inline = data.len <= self.limits.max_inline;
        (self.send_queue).push_packet(data, inline, &mut self.counters);
    }

    /// Ends the open packet with as many releases as fit, and returns their number.
    #[cold]
    fn write_releases(&mut self) -> u16 {
        let room = (PACKET - HEADER - self.written) / size_of::<U16>();
        let count = room.min(self.remote.releases.len());
        for number in self.remote.releases.drain(..count) {
            let place = self.writing.buffer().part(HEADER + self.written, 0);
            // SAFETY: the send queue has room, so the NIC is done with this buffer. The number
            // ends within it, and needs no alignment.
            unsafe { place.start.cast::<U16>().write(number.into()) };
            self.written += size_of::<U16>();
        }
        count as u16
    }

    /// Sees to it that a new memory window is bound before any later frame is sent. If the bind has
    /// to wait for a place, so do those frames.
    fn bind(&mut self) {
        self.changed = true;
        self.remote.memory_windows.push_binds(&mut self.send_queue);
        if self.remote.memory_windows.has_unbound() && self.written > 0 {
            self.seal();
        }
    }

    #[inline]
    fn post(&mut self) {
        // SAFETY: the work names buffers of the NIC's own memory, and `writing` comes back to one
        // only after a completion has made room in the send queue. Any other memory is held by
        // `remote` until the completion that ends its use.
        let posted = unsafe { self.send_queue.post(&mut self.nic, &mut self.counters) };
        self.keep(posted);
    }

    fn post_receives(&mut self, count: u32) -> Result<(), Status> {
        let receives = (0..count).map(|_| Receive {
            id: RECEIVE,
            buffer: self.reposting.advance(),
        });
        // SAFETY: these buffers of the NIC's own memory are new or have been read, and `&mut self`
        // shows that no packet is still borrowed. `reading` returns to one after its completion.
        unsafe { self.nic.post_receives(receives) }
    }

    #[inline(never)]
    fn repost(&mut self) {
        let count = std::mem::take(&mut self.spent);
        match self.post_receives(count) {
            Ok(()) => self.credits.owe(count),
            failed => self.keep(failed),
        }
    }

    /// Takes one batch of completions, and says whether there were any.
    #[inline]
    fn reap(&mut self) -> bool {
        let mut any = false;
        let emptied = self.nic.poll(|completion| match completion {
            Ok(completion) => {
                any = true;
                match completion.id {
                    RECEIVE => self.arrived.push_back(completion),
                    id => (self.send_queue).complete(id, |rma| self.remote.on_completed(rma)),
                }
            }
            Err(status) => {
                // The first failure may hide packets behind it in the completion queue.
                any |= self.fault.is_none();
                self.fault.get_or_insert(status);
            }
        });
        self.drained = any && emptied && self.fault.is_none();
        self.changed |= any;
        if any && self.remote.memory_windows.has_unbound() {
            self.remote.memory_windows.push_binds(&mut self.send_queue);
        }
        any
    }

    #[inline]
    fn keep(&mut self, result: Result<(), Status>) {
        if let Err(status) = result {
            self.fault.get_or_insert(status);
            (self.drained, self.changed) = (false, true);
        }
    }

    #[inline]
    fn check(&self) -> Result<(), Status> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// The work of a flush.
    #[inline(never)]
    fn send(&mut self) -> Result<(), Status> {
        if self.fault.is_some() {
            return self.wind_up();
        }
        self.changed = false;
        // Reposting waits until the doorbell has rung, unless the peer is short of credit.
        if self.spent > 0 && self.credits.is_overdue_with(self.spent) {
            self.repost();
        }
        if self.written > 0 || (self.credits.must_grant() && self.send_queue.has_room()) {
            self.seal();
        }
        if self.is_behind() {
            self.catch_up();
        }
        self.post();
        if self.spent >= self.limits.receive_depth / 4 {
            self.repost();
        }
        match self.fault {
            None => Ok(()),
            Some(_) => self.wind_up(),
        }
    }

    /// Adds releases, and work on remote memory, to the backlog. No packet may be open.
    #[inline(never)]
    fn catch_up(&mut self) {
        if !self.remote.releases.is_empty() && self.can_open() {
            self.seal();
        }
        let pushed = (self.remote).push(&self.nic, &mut self.send_queue, &mut self.credits);
        self.keep(pushed);
    }

    /// Reports the fault, unless what the peer sent before it is still to be received.
    #[cold]
    fn wind_up(&mut self) -> Result<(), Status> {
        while self.reap() {}
        match self.has_events() {
            true => Ok(()),
            false => self.check(),
        }
    }

    /// Sends the open packet without waiting for a flush.
    #[inline(never)]
    fn send_early(&mut self) {
        if self.fault.is_none() {
            self.seal();
            self.post();
        }
    }

    /// The work of a receive.
    #[inline(never)]
    fn take(&mut self) -> Result<LinkEvent<'_>, Status> {
        if !self.has_events() && !self.reap() {
            return self.check().map(|()| LinkEvent::Idle);
        }
        self.changed = true;
        if let Some(event) = self.remote.finished.pop_front() {
            return Ok(event);
        }
        while let Some(WorkCompletion { len, immediate, .. }) = self.arrived.pop_front() {
            let buffer = self.reading.advance();
            self.spent += 1;
            if let Some(value) = immediate {
                return Ok(LinkEvent::Notified(value));
            }
            // SAFETY: the buffer's receive has completed, and it is posted again only by a later
            // call, which ends this borrow.
            let packet = unsafe { slice::from_raw_parts(buffer.start, PACKET.min(len as usize)) };
            let Some((grant, frames, releases)) = ring::parse(packet) else {
                return Err(Status::internal(
                    "the RDMA peer sent a packet too short for its header",
                ));
            };
            self.credits.gain(grant)?;
            for number in releases {
                self.remote.memory_windows.release(number.get())?;
            }
            if !frames.is_empty() {
                return Ok(LinkEvent::Packet(frames));
            }
        }
        Ok(LinkEvent::Busy)
    }
}

impl<N: Nic> Wire for RdmaLink<N> {
    fn max_frame(&self) -> usize {
        MAX_FRAME
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        let len = header.len() + body.len();
        assert!(len <= MAX_FRAME, "a frame must fit in a packet");
        if self.written + len > MAX_FRAME {
            self.seal();
        }
        if self.written == 0 && !self.can_open() {
            return false;
        }
        // SAFETY: the send queue has room, so the NIC is done with this buffer, and the frame ends
        // within it.
        let frame = unsafe {
            slice::from_raw_parts_mut(self.writing.buffer().start.add(HEADER + self.written), len)
        };
        let (front, back) = frame.split_at_mut(header.len());
        front.copy_from_slice(header);
        back.copy_from_slice(body);
        self.written += len;
        self.counters.bytes_copied += body.len() as u64;
        self.frames += 1;
        self.changed = true;
        if self.frames == EARLY_FRAMES && self.credits.are_plenty() {
            self.send_early();
        }
        true
    }

    fn append_alone(&mut self, header: &[u8], body: &[u8]) -> bool {
        let appended = self.append(header, body);
        if appended && self.written > 0 {
            self.send_early();
        }
        appended
    }

    fn lend_threshold(&self) -> usize {
        self.remote.lend_threshold()
    }

    fn lend(&mut self, buffer: &Bytes) -> Lend {
        let lend = self.remote.lend(&mut self.nic, buffer);
        self.bind();
        lend
    }
}

impl<N: Nic> OneSided for RdmaLink<N> {
    fn has_atomics(&self) -> bool {
        self.remote.agreement.atomics
    }

    fn expose(&mut self, memory: &Arc<Exposed>, access: Access) -> Option<RemoteKey> {
        let key = self.remote.expose(&mut self.nic, memory, access);
        self.bind();
        key
    }

    fn unexpose(&mut self, key: RemoteKey) {
        self.changed = true;
        self.remote.unexpose(key);
    }

    fn submit(&mut self, work: Work) {
        self.changed = true;
        self.remote.submit(work);
    }
}

impl<N: Nic> Link for RdmaLink<N> {
    fn flush(&mut self) -> Result<(), Status> {
        if self.changed { self.send() } else { Ok(()) }
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        if !self.has_events() && std::mem::take(&mut self.drained) {
            return Ok(LinkEvent::Idle);
        }
        self.take()
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.drained = false;
        // An earlier request either still stands, or has left a wake-up that is yet to be taken.
        if !self.armed {
            self.nic.arm()?;
            self.armed = true;
        }
        Ok(())
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let woken = ready!(self.nic.poll_wake(cx));
        self.armed = false;
        self.keep(woken);
        Poll::Ready(())
    }

    fn refresh(&mut self) {
        self.drained = false;
        let alive = self.nic.refresh();
        self.keep(alive);
    }

    #[inline]
    fn is_behind(&self) -> bool {
        !self.remote.releases.is_empty() || self.remote.has_unpushed()
    }

    fn fetch(&mut self, ticket: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        self.changed = true;
        self.remote.fetch(ticket, len, token)
    }

    fn pool(&mut self) -> Option<Pool> {
        Some(self.nic.pool().clone())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let (limits, agreed) = (self.limits, self.remote.agreement);
        let word = |used| if used { "yes" } else { "no" }.to_owned();
        let mut rows = self.nic.details();
        rows.extend([
            ("inline size", limits.max_inline.to_string()),
            ("send queue depth", limits.send_depth.to_string()),
            ("receive queue depth", limits.receive_depth.to_string()),
            ("reads in flight", agreed.reads.to_string()),
            ("memory windows", word(agreed.memory_windows)),
            ("atomics", word(agreed.atomics)),
        ]);
        rows
    }

    fn counters(&self) -> Counters {
        Counters {
            bytes_copied: self.counters.bytes_copied + self.remote.bytes_copied(),
            ..self.counters
        }
    }
}
