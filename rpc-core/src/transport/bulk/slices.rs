//! Cuts loans into slices, so that packets and other loans pass between those.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::protocol::Lend;

/// No more is lent while this much waits beside the largest loan. The server's limits count what
/// waits to be lent, but not what the link holds.
const MAX_WAITING_BYTES: usize = 4 << 20;

/// Up to `MAX` loans that have bytes left to send. They take turns. A ticket is a loan's number.
#[derive(Default)]
pub(crate) struct Slicer<const MAX: usize> {
    /// Each loan's number, the index of its next slice, and its bytes from there on.
    waiting: VecDeque<(u32, u32, Bytes)>,
    last_number: u32,
}

impl<const MAX: usize> Slicer<MAX> {
    pub(crate) fn lend(&mut self, buffer: &Bytes) -> Lend {
        let lens = || self.waiting.iter().map(|(.., rest)| rest.len());
        let beside_largest = lens().sum::<usize>() - lens().max().unwrap_or(0);
        if self.waiting.len() >= MAX || beside_largest >= MAX_WAITING_BYTES {
            return Lend::Later;
        }
        self.last_number = self.last_number.wrapping_add(1);
        (self.waiting).push_back((self.last_number, 0, buffer.clone()));
        Lend::Lent([self.last_number.into(), 0, 0])
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The number of the loan whose turn it is, the index of its slice, and up to `most` bytes.
    pub(crate) fn next_slice(&mut self, most: usize) -> Option<(u32, u32, Bytes)> {
        let (number, index, mut rest) = self.waiting.pop_front()?;
        let slice = rest.split_to(rest.len().min(most));
        if !rest.is_empty() {
            self.waiting.push_back((number, index + 1, rest));
        }
        Some((number, index, slice))
    }
}
