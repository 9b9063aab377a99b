//! Memory that a peer may read and write at any time.

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use tokio::sync::oneshot;

use super::words::check_len;
use super::{Buffer, SharedBuffer, Words};
use crate::sys::lock;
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

/// The memory of a region.
pub enum Backing {
    Own(Buffer),
    Shared(SharedBuffer),
    /// A mapping cannot be taken back, so a peer that maps regions gets a copy of the buffer.
    Copied(Buffer, SharedBuffer),
}

impl From<Buffer> for Backing {
    fn from(buffer: Buffer) -> Self {
        Self::Own(buffer)
    }
}

impl From<SharedBuffer> for Backing {
    fn from(shared: SharedBuffer) -> Self {
        Self::Shared(shared)
    }
}

impl Backing {
    /// The same contents, and the file that holds them if the host has one to give.
    fn in_file(self) -> (Self, Option<OwnedFd>) {
        match self {
            Self::Own(buffer) => match SharedBuffer::copy_in_file(&buffer) {
                Some((copy, file)) => (Self::Copied(buffer, copy), Some(file)),
                None => (Self::Own(buffer), None),
            },
            Self::Shared(ref shared) | Self::Copied(_, ref shared) => {
                let file = shared.file();
                (self, file)
            }
        }
    }
}

/// Memory that is reached only as atomic words for as long as this lives.
pub(crate) struct Exposed {
    words: Words,
    file: Mutex<Option<OwnedFd>>,
    /// The memory, and where it goes on drop.
    backing: Option<(Backing, oneshot::Sender<Backing>)>,
}

impl Exposed {
    /// Takes `memory` over. The receiver gets it back when the last user has gone.
    pub(crate) fn new(
        memory: impl Into<Backing>,
    ) -> Result<(Self, oneshot::Receiver<Backing>), Status> {
        let mut backing = memory.into();
        let (start, len) = match &mut backing {
            Backing::Own(buffer) => (buffer.as_mut_ptr(), buffer.len()),
            Backing::Shared(shared) | Backing::Copied(_, shared) => {
                (shared.words()?.as_ptr(), shared.size())
            }
        };
        check_len(len)?;
        let (sender, receiver) = oneshot::channel();
        let exposed = Self {
            // SAFETY: the bytes do not move with their owner, which nobody gets until the drop.
            words: unsafe { Words::new(start, len) },
            file: Mutex::default(),
            backing: Some((backing, sender)),
        };
        Ok((exposed, receiver))
    }

    /// The same, for a peer that can map it.
    pub(crate) fn in_file(memory: Backing) -> Result<(Self, oneshot::Receiver<Backing>), Status> {
        let (backing, file) = memory.in_file();
        let (exposed, receiver) = Self::new(backing)?;
        *lock(&exposed.file) = file;
        Ok((exposed, receiver))
    }

    pub(crate) fn take_file(&self) -> Option<OwnedFd> {
        lock(&self.file).take()
    }
}

impl Deref for Exposed {
    type Target = Words;

    fn deref(&self) -> &Words {
        &self.words
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if let Some((backing, owner)) = self.backing.take() {
            // If nobody waits for a buffer, it goes back to its pool.
            let _ = owner.send(backing);
        }
    }
}
