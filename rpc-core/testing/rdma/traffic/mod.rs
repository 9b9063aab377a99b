//! Seeded frames for tests, which the receiving side can check byte for byte.

mod bulk;

use std::collections::VecDeque;

use bytes::Bytes;
use fastrand::Rng;
use zerocopy::{FromBytes, IntoBytes};

pub(super) use self::bulk::{ALL_RIGHTS, pattern, pooled, zeroed_region};
use self::bulk::{Bulk, Command};
use crate::transport::{Link, LinkEvent};
use crate::types::Status;

/// A frame is its body's length in two bytes, and then the body.
const HEADER: usize = 2;

/// This header is followed by a [`Command`] instead.
const NOTE: [u8; HEADER] = [0xff; HEADER];

/// Frames of mixed sizes, with the largest and those about the inline limits among them.
fn frames(seed: u64, count: usize, max_frame: usize) -> VecDeque<Vec<u8>> {
    let mut rng = Rng::with_seed(seed);
    let mut body = || {
        let largest = max_frame - HEADER;
        let len = match rng.u8(..10) {
            0 => largest - rng.usize(..2),
            1 => rng.usize(..largest),
            2..5 => rng.usize(..300),
            _ => rng.usize(..40),
        };
        let mut body = vec![rng.u8(..); len];
        rng.fill(&mut body[..len.min(16)]);
        body
    };
    (0..count).map(|_| body()).collect()
}

/// What one side has yet to send and to receive.
#[derive(Default)]
pub(super) struct Traffic {
    pub(super) unsent: VecDeque<Vec<u8>>,
    pub(super) expected: VecDeque<Vec<u8>>,
    pub(super) bulk: Bulk,
}

impl Traffic {
    /// The two sides of an exchange in which each sends so many frames.
    pub(super) fn pair(seed: u64, counts: [usize; 2], max_frame: usize) -> [Self; 2] {
        let sent = [0, 1].map(|side| frames(seed * 2 + side as u64, counts[side], max_frame));
        [0, 1].map(|side| Self {
            unsent: sent[side].clone(),
            expected: sent[1 - side].clone(),
            bulk: Bulk::default(),
        })
    }

    /// A side that sends and expects these many small frames.
    pub(super) fn small(unsent: usize, expected: usize) -> Self {
        Self {
            unsent: vec![vec![7; 48]; unsent].into(),
            expected: vec![vec![7; 48]; expected].into(),
            bulk: Bulk::default(),
        }
    }

    /// A side that lends these buffers, and one that fetches and keeps them.
    pub(super) fn lending(buffers: &[Bytes]) -> [Self; 2] {
        let [mut lender, mut fetcher] = <[Self; 2]>::default();
        for bytes in buffers {
            lender.bulk.lend(&mut fetcher.bulk, bytes.clone(), true);
        }
        [lender, fetcher]
    }

    pub(super) fn is_done(&self) -> bool {
        self.unsent.is_empty() && self.expected.is_empty() && self.bulk.is_done()
    }

    /// Appends the next frame, and says whether there was one and it had room.
    pub(super) fn append(&mut self, link: &mut dyn Link) -> bool {
        self.bulk.offer(link);
        if let Some(command) = self.bulk.commands.front() {
            let frame = [&NOTE, command.as_bytes()].concat();
            return link.append(&frame, &[]) && self.bulk.commands.pop_front().is_some();
        }
        let fits = |body: &Vec<u8>| link.append(&(body.len() as u16).to_le_bytes(), body);
        self.unsent.front().is_some_and(fits) && self.unsent.pop_front().is_some()
    }

    /// Receives once and checks what came. Returns false if the link was idle.
    pub(super) fn receive(&mut self, link: &mut dyn Link) -> Result<bool, Status> {
        let mut packet = match link.receive()? {
            LinkEvent::Packet(packet) => packet,
            LinkEvent::Idle => return Ok(false),
            other => {
                self.bulk.check(other);
                &[]
            }
        };
        let mut commands = Vec::new();
        while !packet.is_empty() {
            let (len, rest) = packet.split_first_chunk().expect("half a header");
            if *len == NOTE {
                let command;
                (command, packet) = Command::read_from_prefix(rest).expect("half a note");
                commands.push(command);
                continue;
            }
            let (body, rest) = rest.split_at(u16::from_le_bytes(*len).into());
            let expected = self.expected.pop_front().expect("a frame too many");
            assert!(body == expected, "a frame was changed, lost or reordered");
            packet = rest;
        }
        for command in commands {
            self.bulk.on_note(link, command)?;
        }
        Ok(true)
    }

    /// Does all that can be done now, as a connection does before it sleeps.
    pub(super) fn turn(&mut self, link: &mut dyn Link) -> Result<(), Status> {
        while self.receive(link)? {}
        while self.append(link) {}
        link.flush()
    }
}
