//! Gathers packets and slices into writes.

use bytes::{Buf, Bytes};

use super::{Bytestream, MAX_PACKET, PREFIX, SLICE};
use crate::protocol::Lend;
use crate::transport::bulk::slices::Slicer;
use crate::types::{Counters, Status};

/// Appends are refused once this much waits for the next write.
const HIGH_WATER: usize = 64 << 10;

/// Frames that are written without waiting for a flush, so that the peer works on them while the
/// next are made. Fewer would not pay for their system call.
const BATCH: usize = 32;

/// The most of a lent buffer that one write takes, and so the most that a packet waits behind.
const MAX_SLICE: usize = 256 << 10;

pub(super) const MAX_LOANS: usize = 256;

#[derive(Default)]
pub(super) struct Writer {
    /// Records that no write has begun on.
    waiting: Vec<u8>,
    /// The frames in `waiting`.
    frames: usize,
    /// Where the last packet of `waiting` starts.
    open: usize,
    /// The write in progress: these records from `written` on, and then `slice`.
    records: Vec<u8>,
    written: usize,
    slice: Bytes,
    loans: Slicer<MAX_LOANS>,
    /// A flush has made headway with a backlog.
    progress: bool,
    pub(super) counters: Counters,
}

impl Writer {
    #[inline]
    pub(super) fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        if self.waiting.len() >= HIGH_WATER {
            return false;
        }
        let len = header.len() + body.len();
        if self.waiting.is_empty() || self.waiting.len() - self.open + len > PREFIX + MAX_PACKET {
            self.open = self.waiting.len();
            self.waiting.extend_from_slice(&[0; PREFIX]);
            self.counters.packets += 1;
        }
        self.waiting.extend_from_slice(header);
        self.waiting.extend_from_slice(body);
        let len = (self.waiting.len() - self.open - PREFIX) as u32;
        self.waiting[self.open..][..PREFIX].copy_from_slice(&len.to_le_bytes());
        self.counters.bytes_copied += body.len() as u64;
        self.frames += 1;
        true
    }

    #[inline]
    pub(super) fn has_a_batch(&self) -> bool {
        self.frames >= BATCH && !self.is_behind()
    }

    pub(super) fn lend(&mut self, buffer: &Bytes) -> Lend {
        // The frame with the ticket must be accepted now, so that it goes before the first slice.
        if self.waiting.len() >= HIGH_WATER {
            return Lend::Later;
        }
        self.loans.lend(buffer)
    }

    #[inline]
    fn is_writing(&self) -> bool {
        !self.records.is_empty() || !self.slice.is_empty()
    }

    #[inline]
    pub(super) fn is_behind(&self) -> bool {
        self.is_writing() || !self.loans.is_empty()
    }

    #[inline]
    pub(super) fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.progress)
    }

    #[inline]
    pub(super) fn flush(&mut self, socket: &mut impl Bytestream) -> Result<(), Status> {
        if !self.is_behind() && self.waiting.is_empty() {
            return Ok(());
        }
        // Whoever was refused an append or a loan must hear that there is room again.
        let backlog = self.is_behind() || self.waiting.len() >= HIGH_WATER;
        let mut written = 0;
        if self.is_writing() {
            written += self.write(socket)?;
        }
        if !self.is_writing() && (!self.waiting.is_empty() || !self.loans.is_empty()) {
            std::mem::swap(&mut self.records, &mut self.waiting);
            self.frames = 0;
            self.cut_slice();
            written += self.write(socket)?;
        }
        self.progress |= backlog && written > 0;
        Ok(())
    }

    fn cut_slice(&mut self) {
        if let Some((number, _, slice)) = self.loans.next_slice(MAX_SLICE) {
            (self.records).extend((slice.len() as u32 | SLICE).to_le_bytes());
            self.records.extend(number.to_le_bytes());
            self.slice = slice;
        }
    }

    fn write(&mut self, socket: &mut impl Bytestream) -> Result<usize, Status> {
        let records = &self.records[self.written..];
        let count = socket.write(records, &self.slice)?;
        self.counters.doorbells += u64::from(count > 0);
        match count.checked_sub(records.len()) {
            None => self.written += count,
            Some(of_slice) => {
                self.records.clear();
                self.written = 0;
                self.slice.advance(of_slice);
                if self.slice.is_empty() {
                    // An empty view would keep the whole buffer alive.
                    self.slice = Bytes::new();
                }
            }
        }
        Ok(count)
    }
}
