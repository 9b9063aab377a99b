//! Memory that two processes map.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use rustix::fs::{self, SealFlags};

use crate::memory::Pages;
use crate::protocol::violation;
use crate::transport::failed;
use crate::types::Status;

/// A mapping that the peer can write at any time. It is reached only through atomics and copies.
pub(super) struct Segment(Pages);

/// The size of a file from the peer, if it has `seals` and has memory behind all of it. A fault
/// beyond the end of a file, or in a hole that cannot be filled, would kill this process.
pub(super) fn sealed_size(fd: impl AsFd, seals: SealFlags) -> Option<usize> {
    // Only a memfd has seals, so `fstat` does not wait for a file system that the peer runs.
    let sealed = fs::fcntl_get_seals(&fd).ok()?;
    let stat = fs::fstat(&fd).ok()?;
    let size = usize::try_from(stat.st_size).ok()?;
    let backed = usize::try_from(stat.st_blocks).ok()? >= size / 512;
    (sealed.contains(seals | SealFlags::SHRINK) && backed).then_some(size)
}

impl Segment {
    /// Makes `len` zeroed bytes, and the descriptor that shares them.
    pub(super) fn create(len: usize) -> Result<(Self, OwnedFd), Status> {
        let (pages, fd) = Pages::shared(len).map_err(failed("make a shared-memory segment"))?;
        Ok((Self(pages), fd))
    }

    /// Maps a segment that the peer made.
    pub(super) fn open(fd: impl AsFd, len: usize) -> Result<Self, Status> {
        if sealed_size(&fd, SealFlags::empty()) != Some(len) {
            return Err(violation("a segment that is not sealed at the agreed size"));
        }
        let pages = Pages::open(fd, len, true).map_err(failed("map a shared-memory segment"))?;
        pages.populate();
        Ok(Self(pages))
    }

    /// The address of `len` bytes at `offset`.
    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len() && len <= self.0.len() - offset);
        self.0.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn u8_at(&self, offset: usize) -> &AtomicU8 {
        // SAFETY: as in `u32_at`.
        unsafe { AtomicU8::from_ptr(self.at(offset, 1)) }
    }

    #[inline]
    pub(super) fn u32_at(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4));
        // SAFETY: the word is aligned, inside the mapping, and mapped for as long as `self` lives.
        unsafe { AtomicU32::from_ptr(self.at(offset, 4).cast()) }
    }

    #[inline]
    pub(super) fn u64_at(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: as in `u32_at`.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }
}

/// `SIZE` bytes of a segment, in which every position wraps round. Since the bounds are known
/// when compiling, small copies to and from it are a few instructions.
#[derive(Clone)]
pub(super) struct RingMemory<const SIZE: usize> {
    start: *mut u8,
    pub(super) segment: Arc<Segment>,
}

// SAFETY: `start` points into the segment, which any thread may use and which this keeps mapped.
unsafe impl<const SIZE: usize> Send for RingMemory<SIZE> {}

impl<const SIZE: usize> RingMemory<SIZE> {
    pub(super) fn new(segment: Arc<Segment>, offset: usize) -> Self {
        assert!(offset.is_multiple_of(8) && SIZE.is_multiple_of(8));
        Self {
            start: segment.at(offset, SIZE),
            segment,
        }
    }

    /// The word that `position` lies in.
    #[inline]
    pub(super) fn word(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the word is aligned, inside the mapping, and mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.start.add((position as usize % SIZE) & !7).cast()) }
    }

    /// The address of `position`, if `len` bytes fit there before the ring wraps.
    #[inline]
    fn place(&self, position: u64, len: usize) -> Result<*mut u8, usize> {
        let offset = position as usize % SIZE;
        match len <= SIZE - offset {
            true => Ok(self.start.wrapping_add(offset)),
            false => Err(SIZE - offset),
        }
    }

    #[inline]
    pub(super) fn write(&self, position: u64, bytes: &[u8]) {
        match self.place(position, bytes.len()) {
            // SAFETY: the range is inside the mapping, which no slice points into.
            Ok(place) => unsafe { place.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) },
            Err(fitting) => self.write_wrapped(position, bytes.split_at(fitting)),
        }
    }

    #[cold]
    fn write_wrapped(&self, position: u64, (first, second): (&[u8], &[u8])) {
        self.write(position, first);
        self.write(0, second);
    }

    #[inline]
    pub(super) fn read(&self, position: u64, bytes: &mut [u8]) {
        match self.place(position, bytes.len()) {
            // SAFETY: as in `write`. A peer that writes meanwhile changes only which bytes are
            // copied.
            Ok(place) => unsafe { place.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) },
            Err(fitting) => self.read_wrapped(position, bytes.split_at_mut(fitting)),
        }
    }

    #[cold]
    fn read_wrapped(&self, position: u64, (first, second): (&mut [u8], &mut [u8])) {
        self.read(position, first);
        self.read(0, second);
    }
}
