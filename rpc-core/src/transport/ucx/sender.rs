//! Gathers one link's frames into packets, and pays for them with its credits.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::inbox::{BATCH, DEPTH, FRAMES, Header, NOTICE};
use super::inboxes::LinkId;
use super::shared::{EARLY_FRAMES, Shared};
use crate::transport::bulk::credits::Credits;
use crate::types::Counters;

const HEADER: usize = size_of::<Header>();

pub(super) const MAX_FRAME: usize = BATCH - HEADER;

/// A packet of this link's that waits in the worker's open batch.
#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) batch: u64,
    /// It began the batch, so its link comes back to see that the batch has gone.
    pub(super) is_first: bool,
}

pub(super) struct Sender {
    /// This side's number for the link, and the peer's.
    link: LinkId,
    pub(super) peer: LinkId,
    /// Room for a header, and the frames of the open packet. One is opened only if it has a credit.
    open: Vec<u8>,
    frames: u32,
    number: u16,
    pub(super) credits: Credits,
    pub(super) held: Option<Held>,
    /// UCX may not have sent the last packet yet.
    pub(super) is_sending: bool,
    pub(super) counters: Counters,
}

impl Sender {
    pub(super) fn new(link: LinkId) -> Self {
        let mut credits = Credits::new(DEPTH as u32);
        credits.start(DEPTH as u32);
        Self {
            link,
            peer: 0,
            open: vec![0; HEADER],
            frames: 0,
            number: 0,
            credits,
            held: None,
            is_sending: false,
            counters: Counters::default(),
        }
    }

    #[inline]
    pub(super) fn fits(&self, len: usize) -> bool {
        self.open.len() + len <= BATCH
    }

    /// Adds a frame that fits, if there is credit for its packet.
    #[inline]
    pub(super) fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        if self.frames == 0 && !self.credits.can_send() {
            return false;
        }
        self.open.extend_from_slice(header);
        self.open.extend_from_slice(body);
        self.counters.bytes_copied += body.len() as u64;
        self.frames += 1;
        true
    }

    #[inline]
    pub(super) fn has_enough(&self) -> bool {
        self.frames == EARLY_FRAMES && self.credits.are_plenty()
    }

    /// Whether [`Sender::flush`] has anything to do, notices aside.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.frames > 0 || self.credits.must_grant()
    }

    /// Sends what is to go before any frame that is appended later, as far as credit allows.
    #[inline]
    pub(super) fn hand_over(&mut self, shared: &mut Shared, notices: &mut VecDeque<Vec<u8>>) {
        if self.frames > 0 {
            self.send(shared, FRAMES);
        }
        while self.credits.can_send()
            && let Some(notice) = notices.pop_front()
        {
            self.open.extend_from_slice(&notice);
            self.send(shared, NOTICE);
            // A write may flush the endpoint next, and take that to cover its notice.
            shared.send_held();
            self.is_sending = shared.is_sending();
        }
    }

    #[inline]
    pub(super) fn flush(&mut self, shared: &mut Shared, notices: &mut VecDeque<Vec<u8>>) {
        self.hand_over(shared, notices);
        if self.credits.must_grant() {
            self.send(shared, FRAMES);
        }
    }

    /// Sends the batch that holds a packet of this link's, which is looking for the answer.
    pub(super) fn stop_waiting(&mut self, shared: &mut Shared) {
        if self
            .held
            .take()
            .is_some_and(|held| shared.open_batch() == Some(held.batch))
        {
            shared.send_held();
            self.is_sending = shared.is_sending();
        }
    }

    /// Sends the open packet, which may be bare.
    #[inline]
    fn send(&mut self, shared: &mut Shared, kind: u8) {
        let header = Header {
            link: self.peer.into(),
            len: ((self.open.len() - HEADER) as u16).into(),
            number: self.number.into(),
            credits: self.credits.spend() as u8,
            kind,
        };
        self.open[..HEADER].copy_from_slice(header.as_bytes());
        self.counters.doorbells += u64::from(shared.open_batch().is_none());
        let is_first = shared.submit(self.link, &mut self.open, self.frames);
        self.held = shared.open_batch().map(|batch| {
            let earlier = self.held.filter(|held| held.batch == batch);
            earlier.unwrap_or(Held { batch, is_first })
        });
        self.is_sending = shared.is_sending();
        self.open.resize(HEADER, 0);
        self.number = self.number.wrapping_add(1);
        self.frames = 0;
        self.counters.packets += 1;
    }
}
