//! Memory that is reached only as atomic words, since others may change it at any time.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::types::Status;

const WORD: usize = 8;

/// Checks that `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn check_range(size: usize, offset: usize, len: usize) -> Result<(), Status> {
    if offset > size || len > size - offset {
        let problem = format!("{len} bytes at offset {offset} do not fit a region of {size} bytes");
        return Err(Status::out_of_range(problem));
    }
    Ok(())
}

/// Checks that there is an aligned word at `offset` within `size` bytes.
pub(crate) fn check_word(size: usize, offset: usize) -> Result<(), Status> {
    if !offset.is_multiple_of(WORD) {
        let problem = format!("the offset of a word must be a multiple of 8, not {offset}");
        return Err(Status::invalid_argument(problem));
    }
    check_range(size, offset, WORD)
}

/// Checks that a region may have this length.
pub(super) fn check_len(len: usize) -> Result<(), Status> {
    if len == 0 || !len.is_multiple_of(WORD) {
        let problem = format!("a region must be one or more whole 8-byte words, not {len} bytes");
        return Err(Status::invalid_argument(problem));
    }
    Ok(())
}

pub(crate) struct Words(NonNull<[AtomicU64]>);

// SAFETY: it is a shared slice of atomics.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// The whole words among `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// They are initialised, and outlive this. Nothing makes a reference to them as bytes
    /// meanwhile. If they are mapped read-only, only [`read`](Self::read) is used.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        let start = NonNull::new(start.cast::<AtomicU64>()).filter(|start| start.is_aligned());
        Self(NonNull::slice_from_raw_parts(
            start.expect("buffers are aligned"),
            len / WORD,
        ))
    }

    /// The first byte, which is aligned to 8.
    #[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr().cast()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len() * WORD
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the promise of whoever made this.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn word(&self, offset: usize) -> Result<&AtomicU64, Status> {
        check_word(self.len(), offset)?;
        Ok(&self.words()[offset / WORD])
    }

    /// Returns the word as it was.
    pub(crate) fn compare_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Result<u64, Status> {
        let order = Ordering::SeqCst;
        let (Ok(old) | Err(old)) =
            (self.word(offset)?).compare_exchange(expected, new, order, order);
        Ok(old)
    }

    pub(crate) fn fetch_add(&self, offset: usize, amount: u64) -> Result<u64, Status> {
        Ok(self.word(offset)?.fetch_add(amount, Ordering::SeqCst))
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Status> {
        check_range(self.len(), offset, bytes.len())?;
        let mut words = self.words()[offset / WORD..].iter();
        let mut next = || {
            // No stronger load is allowed on memory that is mapped read-only.
            let word = words.next().map_or(0, |word| word.load(Ordering::Relaxed));
            fence(Ordering::Acquire);
            word.to_ne_bytes()
        };
        let (head, rest) = bytes.split_at_mut(head_len(offset, bytes.len()));
        if !head.is_empty() {
            head.copy_from_slice(&next()[offset % WORD..][..head.len()]);
        }
        let (whole, tail) = rest.as_chunks_mut();
        whole.iter_mut().for_each(|word| *word = next());
        if !tail.is_empty() {
            tail.copy_from_slice(&next()[..tail.len()]);
        }
        Ok(())
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        check_range(self.len(), offset, bytes.len())?;
        let (head, rest) = bytes.split_at(head_len(offset, bytes.len()));
        let (whole, tail) = rest.as_chunks();
        self.write_within_word(offset, head);
        for (word, bytes) in self.words()[offset.div_ceil(WORD)..].iter().zip(whole) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Release);
        }
        self.write_within_word(offset + bytes.len() - tail.len(), tail);
        Ok(())
    }

    /// Changes part of one word, and keeps what others write to the rest of it.
    fn write_within_word(&self, offset: usize, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let merge = |old: u64| {
            let mut word = old.to_ne_bytes();
            word[offset % WORD..][..bytes.len()].copy_from_slice(bytes);
            Some(u64::from_ne_bytes(word))
        };
        // It cannot fail, because `merge` always gives a value.
        let _ =
            self.words()[offset / WORD].fetch_update(Ordering::AcqRel, Ordering::Acquire, merge);
    }
}

/// How many of `len` bytes at `offset` come before the next word begins.
fn head_len(offset: usize, len: usize) -> usize {
    (offset.next_multiple_of(WORD) - offset).min(len)
}
