//! The data path over shared memory, which makes no system call while both sides are awake.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::net::UnixStream;

use super::doorbell::Doorbell;
use super::loan::{self, ControlBlock, Loans};
use super::ring::{self, Reader, Ring, Writer};
use super::segment::Segment;
use super::wake::{DATA, Flag, ROOM};
use crate::memory::{Pool, budget::Account};
use crate::protocol::{Lend, OneSided, Side, Ticket, Wire};
use crate::transport::{Link, LinkEvent, Options, Sign};
use crate::types::{Counters, Process, Status};

/// One page of control words, and then the ring that each side writes.
pub(super) const SEGMENT_SIZE: usize = CONTROL + 2 * ring::SIZE;
const CONTROL: usize = 4096;

/// Control words lie this far apart, because cores fetch cache lines in pairs.
const APART: usize = 128;

/// The two control blocks follow the two flags and the two rings' words.
const CONTROL_BLOCKS: usize = 4 * APART;
const _: () = assert!(CONTROL_BLOCKS + 2 * ControlBlock::SIZE <= CONTROL);

pub(super) struct ShmLink {
    writer: Writer,
    reader: Reader,
    segment: Arc<Segment>,
    /// 0 on the client and 1 on the server.
    side: usize,
    doorbell: Doorbell,
    loans: Loans,
    /// What has happened since the peer's flag was last looked at.
    news: u32,
    /// The events that it was last armed for, until it is disarmed.
    armed: u32,
    /// The last append was refused.
    blocked: bool,
    /// The last record was so short that the peer had nothing more to send. Looking for the next
    /// would only put a cache miss before its answer.
    drained: bool,
    /// A loan has been put off since the link was last armed.
    put_off: bool,
    counters: Counters,
}

impl ShmLink {
    pub(super) fn new(segment: Segment, socket: UnixStream, side: Side, options: Options) -> Self {
        let segment = Arc::new(segment);
        let side = usize::from(side == Side::Server);
        let ring = |writer: usize| {
            let (data, consumed) = (CONTROL + writer * ring::SIZE, (2 + writer) * APART);
            Ring::new(segment.clone(), data, consumed)
        };
        let control_block = |lender| {
            ControlBlock::new(
                segment.clone(),
                CONTROL_BLOCKS + lender * ControlBlock::SIZE,
            )
        };
        let mut doorbell = Doorbell::new(socket);
        let trusted = options.trust_shared_memory || doorbell.peer_is_kin();
        if trusted {
            doorbell.trust();
        }
        Self {
            loans: Loans::new(
                control_block(side),
                control_block(1 - side),
                options.shared_pools,
                trusted,
            ),
            writer: Writer::new(ring(side)),
            reader: Reader::new(ring(1 - side)),
            segment,
            side,
            doorbell,
            news: 0,
            armed: 0,
            blocked: false,
            drained: false,
            put_off: false,
            counters: Counters::default(),
        }
    }

    #[inline]
    fn flag(&self, side: usize) -> &AtomicU32 {
        self.segment.u32_at(side * APART)
    }

    /// Publishes the open record, with one more frame in it.
    #[inline]
    fn publish(&mut self, header: &[u8], body: &[u8]) {
        self.writer.publish(header, body);
        self.counters.packets += 1;
        self.news |= DATA;
    }

    #[inline(never)]
    fn publish_staged(&mut self) {
        self.publish(&[], &[]);
    }

    /// Says whether a frame can join the open record, which may be a new one.
    #[inline]
    fn make_room(&mut self, header: &[u8], body: &[u8]) -> bool {
        let len = header.len() + body.len();
        if self.writer.open_len() + len > ring::MAX_RECORD {
            self.publish_staged();
        }
        self.blocked = !self.writer.has_room(len);
        if !self.blocked {
            self.counters.bytes_copied += body.len() as u64;
        }
        !self.blocked
    }

    #[cold]
    fn ring_doorbell(&mut self) {
        self.counters.doorbells += 1;
        self.doorbell.ring();
    }

    #[cold]
    fn answer_offer(&mut self) -> Result<LinkEvent<'static>, Status> {
        self.loans.answer_offer(&mut self.doorbell)?;
        self.news |= ROOM;
        Ok(LinkEvent::Busy)
    }

    /// Wakes the peer if it sleeps and wants to hear the news.
    #[inline]
    fn tell(&mut self) {
        let news = std::mem::take(&mut self.news);
        if news != 0 && self.flag(1 - self.side).claim(news) {
            self.ring_doorbell();
        }
    }
}

impl Wire for ShmLink {
    fn max_frame(&self) -> usize {
        ring::MAX_RECORD
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        let room = self.make_room(header, body);
        if room && !self.writer.stage(header, body) {
            self.publish(header, body);
        }
        room
    }

    fn append_alone(&mut self, header: &[u8], body: &[u8]) -> bool {
        let room = self.make_room(header, body);
        if room {
            self.publish(header, body);
        }
        room
    }

    fn lend_threshold(&self) -> usize {
        loan::THRESHOLD
    }

    fn lend(&mut self, buffer: &Bytes) -> Lend {
        let answer = self.loans.lend(buffer, &self.doorbell);
        self.put_off |= matches!(answer, Lend::Later);
        answer
    }

    fn charges_for_loans(&self) -> bool {
        true
    }
}

impl Link for ShmLink {
    fn linger(&mut self) {
        self.reader.linger();
    }

    #[inline]
    fn flush(&mut self) -> Result<(), Status> {
        if self.writer.open_len() > 0 {
            self.publish_staged();
        }
        if self.reader.report() {
            self.news |= ROOM;
        }
        self.tell();
        if self.loans.are_used() && self.loans.work() {
            self.news |= DATA;
            self.tell();
        }
        Ok(())
    }

    fn flushes_cheaply(&self) -> bool {
        true
    }

    #[inline]
    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        if std::mem::take(&mut self.drained) {
            return Ok(LinkEvent::Idle);
        }
        if self.reader.report() {
            self.news |= ROOM;
        }
        if self.loans.has_offer() {
            return self.answer_offer();
        }
        if self.loans.are_used()
            && let Some(event) = self.loans.receive()
        {
            return Ok(event);
        }
        match (self.reader.read()?, &self.doorbell.ended) {
            (Some(record), _) => {
                self.drained = record.len() < ring::ENOUGH / 2;
                Ok(LinkEvent::Packet(record))
            }
            (None, None) => Ok(LinkEvent::Idle),
            (None, Some(_)) if self.loans.finish_copy() => Ok(LinkEvent::Busy),
            (None, Some(reason)) => Err(reason.clone()),
        }
    }

    #[inline]
    fn sign(&self, sign: &mut Sign) {
        match sign {
            _ if self.loans.are_used() || self.doorbell.ended.is_some() => *sign = Sign::None,
            Sign::Word(word) => self.reader.advance(word),
            _ => *sign = Sign::Word(self.reader.next_word()),
        }
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.drained = false;
        let waits = std::mem::take(&mut self.put_off) || self.blocked;
        self.armed = if waits { DATA | ROOM } else { DATA };
        self.flag(self.side).arm(self.armed);
        Ok(())
    }

    fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) != 0 {
            self.flag(self.side).replace(0);
        }
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // The first refusal may come after the arming, and the peer would then not ring for room.
        let is_deaf = self.armed == DATA && (self.blocked || self.put_off);
        match self.doorbell.poll(cx) {
            Poll::Pending if !is_deaf && !self.loans.is_behind() => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    fn refresh(&mut self) {
        self.drained = false;
        self.doorbell.refresh();
        self.loans.tidy();
    }

    #[inline]
    fn is_behind(&self) -> bool {
        self.doorbell.missed || self.loans.is_behind()
    }

    fn fetch(&mut self, ticket: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        self.news |= ROOM;
        self.drained = false;
        self.loans.fetch(ticket, len, token)
    }

    fn set_account(&mut self, account: Account) {
        self.loans.account = Some(account);
    }

    fn pool(&mut self) -> Option<Pool> {
        self.loans.pool_for_user()
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(&mut self.doorbell)
    }

    fn process(&self) -> Option<Process> {
        self.doorbell.process()
    }

    fn counters(&self) -> Counters {
        Counters {
            bytes_copied: self.counters.bytes_copied + self.loans.bytes_copied(),
            ..self.counters
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[tokio::test]
    async fn a_link_that_fills_up_after_it_was_armed_is_armed_again_and_then_hears_of_room() {
        let ((segment, file), sockets) = (
            Segment::create(SEGMENT_SIZE).unwrap(),
            UnixStream::pair().unwrap(),
        );
        let mut reader = ShmLink::new(segment, sockets.0, Side::Server, Options::default());
        let segment = Segment::open(file, SEGMENT_SIZE).unwrap();
        let mut writer = ShmLink::new(segment, sockets.1, Side::Client, Options::default());
        let cx = &mut Context::from_waker(Waker::noop());

        writer.arm().unwrap();
        while writer.append(&[], &[0; 4000]) {}
        assert!(writer.poll_wake(cx).is_ready());
        writer.arm().unwrap();
        assert!(writer.poll_wake(cx).is_pending());

        while let LinkEvent::Packet(_) = reader.receive().unwrap() {}
        reader.flush().unwrap();
        assert_eq!(reader.counters().doorbells, 1);
    }
}
