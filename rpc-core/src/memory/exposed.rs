//! Memory that a peer may read and write at any time.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::oneshot;

use super::Buffer;
use crate::types::Status;

/// What a peer may do with a region. Combine them with `|`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Access(pub(crate) u8);

impl Access {
    /// Read it.
    pub const READ: Self = Self(1);
    /// Write it, with or without a notification.
    pub const WRITE: Self = Self(2);
    /// Compare-and-swap and fetch-and-add its words.
    pub const ATOMIC: Self = Self(4);

    /// Whether everything that `other` allows is allowed.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(crate) const NONE: Self = Self(0);

    pub(crate) const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl std::ops::BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::fmt::Debug for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let all = [
            (Self::READ, "READ"),
            (Self::WRITE, "WRITE"),
            (Self::ATOMIC, "ATOMIC"),
        ];
        let names = all.iter().filter(|(right, _)| self.contains(*right));
        f.write_str(&names.map(|(_, name)| *name).collect::<Vec<_>>().join(" | "))
    }
}

const WORD: usize = 8;

/// Checks that `len` bytes at `offset` lie within `size` bytes.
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

/// A buffer that is reached only as atomic words for as long as this lives.
pub(crate) struct Exposed {
    words: NonNull<[AtomicU64]>,
    /// The memory, and where it goes on drop.
    buffer: Option<(Buffer, oneshot::Sender<Buffer>)>,
}

// SAFETY: it is a shared slice of atomics, whose memory it owns.
unsafe impl Send for Exposed {}
// SAFETY: as above.
unsafe impl Sync for Exposed {}

impl Exposed {
    /// Takes `buffer` over. The receiver gets it back when the last user has gone.
    pub(crate) fn new(mut buffer: Buffer) -> Result<(Self, oneshot::Receiver<Buffer>), Status> {
        let len = buffer.len();
        let start = NonNull::from(&mut *buffer).cast::<AtomicU64>();
        if len == 0 || !len.is_multiple_of(WORD) || !start.is_aligned() {
            let problem =
                format!("a region must be one or more whole 8-byte words, not {len} bytes");
            return Err(Status::invalid_argument(problem));
        }
        let (sender, receiver) = oneshot::channel();
        let exposed = Self {
            words: NonNull::slice_from_raw_parts(start, len / WORD),
            buffer: Some((buffer, sender)),
        };
        Ok((exposed, receiver))
    }

    /// The first byte, which is aligned to 8 and lies in a pool's slab.
    #[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.words.as_ptr().cast()
    }

    pub(crate) fn len(&self) -> usize {
        self.words.len() * WORD
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the words are the buffer's, which are aligned, initialised and do not move with
        // it. Nothing makes a reference to its bytes until this is dropped.
        unsafe { self.words.as_ref() }
    }

    pub(crate) fn word(&self, offset: usize) -> Result<&AtomicU64, Status> {
        check_word(self.len(), offset)?;
        Ok(&self.words()[offset / WORD])
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Status> {
        check_range(self.len(), offset, bytes.len())?;
        let mut words = self.words()[offset / WORD..].iter();
        let mut next = || {
            words
                .next()
                .map_or(0, |word| word.load(Ordering::Acquire))
                .to_ne_bytes()
        };
        let (head, rest) = bytes.split_at_mut(head_len(offset, bytes.len()));
        if !head.is_empty() {
            head.copy_from_slice(&next()[offset % WORD..][..head.len()]);
        }
        let (whole, tail) = rest.as_chunks_mut();
        whole.iter_mut().for_each(|word| *word = next());
        tail.copy_from_slice(&next()[..tail.len()]);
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

impl Drop for Exposed {
    fn drop(&mut self) {
        if let Some((buffer, owner)) = self.buffer.take() {
            // If nobody waits for the buffer, it goes back to its pool.
            let _ = owner.send(buffer);
        }
    }
}
