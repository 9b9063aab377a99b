//! Cuts the byte stream into packets, and steers slices into their buffers.

use std::collections::HashMap;

use super::writer::MAX_LOANS;
use super::{Bytestream, MAX_PACKET, PREFIX, SLICE};
use crate::memory;
use crate::protocol::violation;
use crate::transport::LinkEvent;
use crate::types::Status;

/// The buffer starts small, for the sake of idle connections, and grows when reads fill it.
const MIN_BUFFER: usize = 2 << 10;
const MAX_BUFFER: usize = 4 * MAX_PACKET;

/// What is read into the buffer where a slice probably follows, whose bytes would be copied again.
const LOOK_AHEAD: usize = 512;

/// A buffer that the peer has lent.
struct Loan {
    /// Its token and the bytes so far, unless it is not wanted.
    wanted: Option<(u64, Vec<u8>)>,
    /// Bytes that no slice has begun on.
    left: usize,
}

#[derive(Default)]
pub(super) struct Reader {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    loans: HashMap<u32, Loan>,
    /// The loan of the slice that is being read, and the slice's bytes still to come.
    slice: Option<(u32, usize)>,
    /// The last read emptied the socket, so the next can be skipped once.
    pub(super) drained: bool,
    pub(super) bytes_copied: u64,
}

impl Reader {
    pub(super) fn expect(
        &mut self,
        number: u32,
        len: usize,
        token: Option<u64>,
    ) -> Result<(), Status> {
        if self.loans.len() > MAX_LOANS || self.loans.contains_key(&number) {
            return Err(violation("too many loans, or one twice"));
        }
        let wanted = token.map(|token| memory::reserve(len).map(|data| (token, data)));
        let wanted = wanted.transpose()?;
        self.loans.insert(number, Loan { wanted, left: len });
        Ok(())
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        socket: &mut impl Bytestream,
    ) -> Result<LinkEvent<'_>, Status> {
        let mut event = LinkEvent::Idle;
        loop {
            if let Some((number, len)) = self.slice {
                return self.read_slice(socket, number, len);
            }
            let (words, _) = self.buffer[self.start..self.end].as_chunks::<PREFIX>();
            let mut words = words.iter().map(|word| u32::from_le_bytes(*word));
            match (words.next(), words.next()) {
                (Some(word), Some(number)) if word & SLICE != 0 => {
                    self.begin_slice(number, (word & !SLICE) as usize)?;
                    continue;
                }
                (Some(word), _) if word & SLICE == 0 => {
                    let (start, len) = (self.start + PREFIX, word as usize);
                    if len > MAX_PACKET {
                        return Err(violation(format_args!("a packet of {len} bytes")));
                    }
                    if start + len <= self.end {
                        self.start = start + len;
                        return Ok(LinkEvent::Packet(&self.buffer[start..self.start]));
                    }
                }
                _ => {}
            }
            if !self.fill(socket)? {
                return Ok(event);
            }
            event = LinkEvent::Busy;
        }
    }

    pub(super) fn has_unread(&self) -> bool {
        self.start < self.end
    }

    /// Reads more into the buffer, and says whether there was any.
    #[inline]
    fn fill(&mut self, socket: &mut impl Bytestream) -> Result<bool, Status> {
        if std::mem::take(&mut self.drained) {
            return Ok(false);
        }
        if self.end == self.buffer.len() {
            let len = (2 * self.buffer.len()).clamp(MIN_BUFFER, MAX_BUFFER);
            self.buffer.resize(len, 0);
        }
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let look_ahead = self.end == 0 && !self.loans.is_empty();
        let limit = if look_ahead {
            LOOK_AHEAD
        } else {
            self.buffer.len()
        };
        let count = socket.read(&mut self.buffer[self.end..limit])?;
        self.end += count;
        self.drained = count > 0 && self.end < limit;
        Ok(count > 0)
    }

    fn begin_slice(&mut self, number: u32, len: usize) -> Result<(), Status> {
        let loan = self.loans.get_mut(&number).filter(|loan| len <= loan.left);
        loan.ok_or_else(|| violation("a slice that fits no loan"))?
            .left -= len;
        self.start += 2 * PREFIX;
        self.slice = Some((number, len));
        Ok(())
    }

    fn read_slice(
        &mut self,
        socket: &mut impl Bytestream,
        number: u32,
        len: usize,
    ) -> Result<LinkEvent<'static>, Status> {
        let wanted = |loan: &Loan| loan.wanted.is_some();
        if self.start == self.end && len > 0 && !self.loans.get(&number).is_some_and(wanted) {
            self.fill(socket)?;
        }
        let loan = self.loans.get_mut(&number).expect("a slice has a loan");
        let buffered = &self.buffer[self.start..self.end];
        let mut count = buffered.len().min(len);
        self.start += count;
        if let Some((_, data)) = &mut loan.wanted {
            data.extend_from_slice(&buffered[..count]);
            self.bytes_copied += count as u64;
            if count < len {
                let (direct, beyond) =
                    socket.read_both(data, len - count, &mut self.buffer[..LOOK_AHEAD])?;
                (self.start, self.end, self.drained) = (0, beyond, false);
                count += direct;
            }
        }
        self.slice = (count < len).then_some((number, len - count));
        if self.slice.is_none() && loan.left == 0 {
            let wanted = self.loans.remove(&number).and_then(|loan| loan.wanted);
            if let Some((token, data)) = wanted {
                return Ok(LinkEvent::Fetched(token, data.into()));
            }
        }
        let stalled = count == 0 && len > 0;
        Ok(if stalled {
            LinkEvent::Idle
        } else {
            LinkEvent::Packet(&[])
        })
    }
}
