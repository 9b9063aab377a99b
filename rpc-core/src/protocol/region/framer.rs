//! Sends actions as frames, piece by piece, and puts their answers together.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::{MAX_PIECES, Opcode, PIECE, Piece};
use crate::protocol::frame::{Frame, Header, Kind, MAX_PREFIX, violation};
use crate::protocol::{Action, Completion, Protocol, Wire, Work};
use crate::types::Status;

/// An action that travels in frames.
struct Framed {
    number: u16,
    work: Work,
    /// The bytes that frames have covered.
    done: usize,
}

/// What the answer to a frame holds.
struct Awaited {
    token: u64,
    opcode: Opcode,
    len: usize,
    /// It ends its action.
    last: bool,
}

#[derive(Default)]
pub(super) struct Framer {
    unsent: VecDeque<Framed>,
    awaited: VecDeque<Awaited>,
    /// The bytes so far of the oldest read.
    read: Vec<u8>,
}

impl Framer {
    /// Queues work on the region with this number.
    pub(super) fn push(&mut self, number: u16, work: Work) {
        self.unsent.push_back(Framed {
            number,
            work,
            done: 0,
        });
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.unsent.is_empty() && self.awaited.len() < MAX_PIECES
    }

    /// Writes the next frame of the oldest action, and says whether the link had room.
    pub(super) fn transmit(&mut self, wire: &mut dyn Wire) -> bool {
        let Some(next) = self.unsent.front_mut() else {
            return true;
        };
        let offset = next.work.offset + next.done;
        let len = next.work.action.piece_len(next.done, offset, PIECE);
        let last = next.done + len == next.work.action.len();
        let (opcode, notice, operands, data) = match &next.work.action {
            Action::Read { .. } => (Opcode::Read, 0, [len as u64, 0], &[][..]),
            Action::Write { data, immediate } => {
                let data = &data[next.done..][..len];
                match immediate.filter(|_| last) {
                    Some(value) => (Opcode::WriteAndNotify, value as u16, [0; 2], data),
                    None => (Opcode::Write, 0, [0; 2], data),
                }
            }
            Action::CompareSwap { expected, new } => {
                (Opcode::CompareSwap, 0, [*expected, *new], &[][..])
            }
            Action::FetchAdd { amount } => (Opcode::FetchAdd, 0, [*amount, 0], &[][..]),
        };
        let piece = Piece {
            opcode,
            notice: notice.into(),
            offset: (offset as u64).into(),
            operands: operands.map(Into::into),
        };
        let header = Header::new(Kind::Action, 0, next.number.into());
        let written = header.prefix(size_of::<Piece>() + data.len(), |prefix| {
            let mut start = [0; MAX_PREFIX + size_of::<Piece>()];
            let start = &mut start[..prefix.len() + size_of::<Piece>()];
            start[..prefix.len()].copy_from_slice(prefix);
            start[prefix.len()..].copy_from_slice(piece.as_bytes());
            wire.append(start, data)
        });
        if written {
            next.done += len;
            let (token, len) = (next.work.token, len - data.len());
            self.awaited.push_back(Awaited {
                token,
                opcode,
                len,
                last,
            });
            if last {
                self.unsent.pop_front();
            }
        }
        written
    }
}

impl Protocol {
    pub(super) fn on_completion(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let framer = &mut self.regions.user.framer;
        let awaited = framer
            .awaited
            .pop_front()
            .filter(|a| a.len == frame.body.len());
        let awaited = awaited.ok_or_else(|| violation("a completion that fits no action"))?;
        let completion = match awaited.opcode {
            Opcode::Read => {
                framer.read.extend_from_slice(frame.body);
                self.bytes_copied += frame.body.len() as u64;
                awaited
                    .last
                    .then(|| Completion::Read(std::mem::take(&mut framer.read).into()))
            }
            Opcode::Write | Opcode::WriteAndNotify => awaited.last.then_some(Completion::Written),
            Opcode::CompareSwap | Opcode::FetchAdd => {
                Some(Completion::Word(u64::from_le_bytes(frame.fixed()?)))
            }
        };
        if let Some(completion) = completion {
            self.completed(awaited.token, Ok(completion));
        }
        Ok(())
    }
}
