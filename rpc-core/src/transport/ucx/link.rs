//! Packets as active messages, and the link that joins them with loans and regions.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::inbox::{DEPTH, Header, Kind, PACKET};
use super::loans::{Borrower, Lender};
use super::regions::Regions;
use super::wait::Wait;
use super::worker::{Request, Worker};
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Lend, OneSided, RemoteKey, Ticket, Wire, Work};
use crate::transport::bulk::credits::Credits;
use crate::transport::{Link, LinkEvent};
use crate::types::{Counters, Status};

const HEADER: usize = size_of::<Header>();

/// Below this, copying a buffer through packets costs less than the round trip of a rendezvous.
const LEND_THRESHOLD: usize = 32 << 10;

/// A packet with this many frames goes without waiting for a flush, so that the peer works on them
/// while this side writes the next.
const EARLY_FRAMES: u32 = 32;

/// One end of a UCX connection.
pub(super) struct UcxLink {
    wait: Wait,
    /// It is dropped before the fields below, whose memory it may touch until then.
    worker: Worker,
    lender: Lender,
    lend_threshold: usize,
    borrower: Borrower,
    regions: Regions,
    /// Messages that UCX could not send at once.
    sending: Vec<(Option<Request>, Vec<u8>)>,
    /// Room for a header, and the frames of the open packet. One is opened only if it has a credit.
    open: Vec<u8>,
    frames: u32,
    number: u16,
    credits: Credits,
    /// The last progress brought a packet, so the next look can be skipped once.
    drained: bool,
    counters: Counters,
}

impl UcxLink {
    pub(super) fn new(worker: Worker) -> Result<Self, Status> {
        let mut credits = Credits::new(DEPTH as u32);
        credits.start(DEPTH as u32);
        Ok(Self {
            wait: Wait::new(&worker)?,
            worker,
            lender: Lender::default(),
            lend_threshold: LEND_THRESHOLD,
            borrower: Borrower::default(),
            regions: Regions::default(),
            sending: Vec::new(),
            open: vec![0; HEADER],
            frames: 0,
            number: 0,
            credits,
            drained: false,
            counters: Counters::default(),
        })
    }

    /// Connects to the peer's worker, and shows it `token`.
    ///
    /// # Safety
    ///
    /// As for [`Worker::connect`].
    pub(super) unsafe fn connect(&mut self, address: &[u8], token: u128) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { self.worker.connect(address) }?;
        let token = token.as_bytes().to_vec();
        // SAFETY: the bytes are kept until the request has ended or the worker is gone.
        let request = unsafe { self.worker.send(Kind::Token, &token) };
        self.sending.push((request, token));
        Ok(())
    }

    /// Ready once the peer has shown its token, and any that this side is showing has gone.
    pub(super) fn poll_admitted(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.arm()?;
        self.reap();
        self.worker.check()?;
        if self.worker.inbox().admitted && self.sending.is_empty() {
            return Poll::Ready(Ok(()));
        }
        ready!(self.poll_wake(cx));
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Lends nothing if the peer would copy it straight from this process's pages, as with xpmem.
    /// Closing could not stop that, so the peer might take a reused buffer for the one that was
    /// lent.
    pub(super) fn fit_to_lanes(&mut self) {
        if (self.worker.lanes().iter()).any(|lane| lane.contains(" rkey_ptr")) {
            self.lend_threshold = usize::MAX;
        }
    }

    /// Sends the open packet, or a bare one.
    #[inline]
    fn seal(&mut self) {
        self.send(false);
    }

    /// Sends the notices that there is credit for. No packet may be open.
    #[cold]
    fn send_notices(&mut self) {
        while self.credits.can_send()
            && let Some(notice) = self.regions.notices.pop_front()
        {
            self.open.extend_from_slice(&notice);
            self.send(true);
            // A write may have been waiting for this.
            self.wait.next_epoch();
        }
    }

    /// Sends what is to go before any frame that is appended later, as far as credit allows.
    #[inline]
    fn hand_over(&mut self) {
        if self.frames > 0 {
            self.seal();
        }
        if !self.regions.notices.is_empty() {
            self.send_notices();
        }
    }

    #[inline]
    fn send(&mut self, is_notice: bool) {
        let header = Header {
            number: self.number.into(),
            credits: self.credits.spend() as u8,
            is_notice: is_notice.into(),
        };
        self.open[..HEADER].copy_from_slice(header.as_bytes());
        // SAFETY: the bytes are kept until the request has ended or the worker is gone.
        match unsafe { self.worker.send(Kind::Packet, &self.open) } {
            None => self.open.truncate(HEADER),
            request => {
                let packet = std::mem::replace(&mut self.open, vec![0; HEADER]);
                self.sending.push((request, packet));
                self.wait.next_epoch();
            }
        }
        self.number = self.number.wrapping_add(1);
        self.frames = 0;
        self.counters.packets += 1;
    }

    /// Lets go of what has been sent, and says whether that has made room for loans.
    fn reap(&mut self) -> bool {
        (self.sending).retain_mut(|(request, _)| !self.worker.has_ended(request));
        self.lender.reap(&mut self.worker)
    }

    /// Looks after everything but the packets that arrive.
    #[inline(never)]
    fn progress_transfers(&mut self) -> Result<Option<LinkEvent<'static>>, Status> {
        if !self.regions.notices.is_empty() {
            self.hand_over();
        }
        let moved = self.reap() | self.borrower.pull(&mut self.worker)?;
        let event = match self.borrower.take(&mut self.worker) {
            Some((token, buffer)) => Some(LinkEvent::Fetched(token, buffer)),
            None => self.regions.advance(&mut self.worker)?,
        };
        let event = event.or(moved.then_some(LinkEvent::Busy));
        if event.is_some() {
            self.wait.next_epoch();
        }
        Ok(event)
    }
}

impl Wire for UcxLink {
    fn max_frame(&self) -> usize {
        PACKET - HEADER
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        let is_full = self.open.len() + header.len() + body.len() > PACKET;
        if is_full || !self.regions.notices.is_empty() {
            self.hand_over();
        }
        // A notice that still waits has found no credit either.
        if self.frames == 0 && !self.credits.can_send() {
            return false;
        }
        self.open.extend_from_slice(header);
        self.open.extend_from_slice(body);
        self.counters.bytes_copied += body.len() as u64;
        self.frames += 1;
        if self.frames == EARLY_FRAMES && self.credits.are_plenty() {
            self.seal();
        }
        true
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
        self.lender.waiting.lend(buffer)
    }
}

impl OneSided for UcxLink {
    fn expose(&mut self, memory: &Arc<Exposed>, access: Access) -> Option<RemoteKey> {
        self.regions.expose(&self.worker, memory, access)
    }

    fn unexpose(&mut self, key: RemoteKey) {
        self.regions.unexpose(key);
    }

    fn submit(&mut self, work: Work) {
        self.regions.submit(work);
    }
}

impl Link for UcxLink {
    /// A fault waits for a receive, which first takes what the peer sent before it.
    fn flush(&mut self) -> Result<(), Status> {
        self.hand_over();
        if self.credits.must_grant() {
            self.seal();
        }
        if !self.lender.waiting.is_empty() && self.lender.push(&mut self.worker) {
            self.wait.next_epoch();
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        let mut moved = false;
        if !self.worker.inbox().has_packet() && !std::mem::take(&mut self.drained) {
            moved = self.worker.progress();
            if moved {
                self.wait.next_epoch();
                self.drained = self.worker.inbox().has_packet();
            }
        }
        if (self.worker.has_requests() || !self.borrower.is_empty() || self.regions.has_work())
            && let Some(event) = self.progress_transfers()?
        {
            return Ok(event);
        }
        if !self.worker.inbox().has_packet() {
            return match moved {
                true => Ok(LinkEvent::Busy),
                false => self.worker.check().map(|()| LinkEvent::Idle),
            };
        }
        let header = self.worker.inbox().take_packet();
        self.credits.gain(header.credits.into())?;
        self.credits.owe(1);
        if header.is_notice != 0 {
            let notice = self.worker.inbox().taken().to_vec();
            return self.regions.on_notice(&mut self.worker, &notice);
        }
        Ok(LinkEvent::Packet(self.worker.inbox().taken()))
    }

    /// A receive is pause enough.
    fn linger(&mut self) {}

    fn arm(&mut self) -> Result<(), Status> {
        self.refresh();
        self.wait.arm(&mut self.worker)
    }

    fn disarm(&mut self) {
        self.wait.disarm();
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.wait.poll(cx));
        self.refresh();
        Poll::Ready(())
    }

    fn refresh(&mut self) {
        self.drained = false;
    }

    fn is_behind(&self) -> bool {
        self.worker.has_requests()
            || !self.lender.waiting.is_empty()
            || self.regions.has_work()
            || !self.regions.notices.is_empty()
    }

    fn fetch(&mut self, ticket: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        let pool = &self.worker.context.pool;
        self.borrower.expect(pool, ticket[0] as u32, len, token)
    }

    fn pool(&mut self) -> Option<Pool> {
        Some(self.worker.context.pool.clone())
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let lanes = self.worker.lanes().into_iter();
        lanes.map(|lane| ("lane", lane)).collect()
    }

    fn counters(&self) -> Counters {
        Counters {
            doorbells: self.counters.packets,
            ..self.counters
        }
    }
}
