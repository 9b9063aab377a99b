//! A group's packet buffers, for sending and receiving alike.
//!
//! They are registered in chunks. The lowest free buffer is always given first, so that after a
//! burst the higher chunks fall empty and can be given back.

use super::memory::Pinned;
use super::nic::{Nic, Sge};

/// The size of a packet buffer. The odd cache line leaves room for headers beside 8 KiB of data,
/// and spreads the buffers' first lines over the sets of the CPU's cache.
pub(super) const PACKET: usize = 8192 + 64;

/// The buffers in a chunk.
pub(super) const CHUNK: u32 = u16::BITS;

/// One buffer, which its holder must give back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub(super) sge: Sge,
    pub(super) index: u32,
}

pub(super) struct Buffers<N: Nic> {
    chunks: Vec<Option<Pinned<N>>>,
    /// For each chunk, a bit for each free buffer.
    masks: Vec<u16>,
    /// No chunk before this one has a free buffer.
    lowest: usize,
    pub(super) total: u32,
    pub(super) free: u32,
    /// The fewest that have been free since the last trim.
    low_water: u32,
}

impl<N: Nic> Buffers<N> {
    pub(super) fn new() -> Self {
        Self {
            chunks: Vec::new(),
            masks: Vec::new(),
            lowest: 0,
            total: 0,
            free: 0,
            low_water: 0,
        }
    }

    /// `memory` has room for a chunk.
    pub(super) fn add(&mut self, memory: Pinned<N>) {
        let place = self.chunks.iter().position(Option::is_none);
        let place = place.unwrap_or_else(|| {
            self.chunks.push(None);
            self.masks.push(0);
            self.chunks.len() - 1
        });
        (self.chunks[place], self.masks[place]) = (Some(memory), u16::MAX);
        self.lowest = self.lowest.min(place);
        self.total += CHUNK;
        self.free += CHUNK;
    }

    /// A buffer that has been taken.
    #[inline]
    pub(super) fn slot(&self, index: u32) -> Slot {
        let chunk = self.chunks[(index / CHUNK) as usize].as_ref();
        let memory = chunk.expect("a chunk stays while it is in use").sge();
        let sge = memory.part((index % CHUNK) as usize * PACKET, PACKET);
        Slot { sge, index }
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<Slot> {
        self.free = self.free.checked_sub(1)?;
        self.low_water = self.low_water.min(self.free);
        while self.masks[self.lowest] == 0 {
            self.lowest += 1;
        }
        let mask = &mut self.masks[self.lowest];
        let index = self.lowest as u32 * CHUNK + mask.trailing_zeros();
        *mask &= *mask - 1;
        Some(self.slot(index))
    }

    #[inline]
    pub(super) fn put_back(&mut self, index: u32) {
        let (chunk, bit) = ((index / CHUNK) as usize, 1 << (index % CHUNK));
        debug_assert_eq!(self.masks[chunk] & bit, 0, "a buffer came back twice");
        self.masks[chunk] |= bit;
        self.lowest = self.lowest.min(chunk);
        self.free += 1;
    }

    /// Gives up the empty chunks that nobody has needed since the last time, beyond `keep` buffers.
    pub(super) fn trim(&mut self, keep: u32) -> Vec<Pinned<N>> {
        let spare = self.total.saturating_sub(keep).min(self.low_water) / CHUNK;
        let chunks = self.masks.iter_mut().zip(&mut self.chunks).rev();
        let empty = chunks.filter(|(mask, _)| **mask == u16::MAX);
        let gone = Vec::from_iter(empty.take(spare as usize).filter_map(|(mask, chunk)| {
            *mask = 0;
            chunk.take()
        }));
        self.total -= gone.len() as u32 * CHUNK;
        self.free -= gone.len() as u32 * CHUNK;
        self.low_water = self.free;
        gone
    }
}
