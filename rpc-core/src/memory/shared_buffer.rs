//! Memory that any number of peers can be given at once.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::words::check_len;
use super::{Pages, Words};
use crate::sys::fork::Generation;
use crate::types::Status;

/// Memory that can be exposed on any number of connections, with rights for each. Clones are the
/// same memory.
///
/// Its owner reaches it as it does a [`Region`](crate::Region). Atomic operations on its words are
/// atomic among the owner and all peers, whatever their transports.
///
/// ```
/// use std::sync::atomic::Ordering;
///
/// use ringcall::{Access, Context, Region, SharedBuffer, Status};
///
/// /// Part of a handler. Its caller can read the table for as long as the region is kept.
/// fn open(cx: &Context, table: &SharedBuffer) -> Result<Region<SharedBuffer>, Status> {
///     cx.expose(table.clone(), Access::READ)
/// }
///
/// let table = SharedBuffer::new(1 << 20)?;
/// table.write(8, b"hello")?;
/// table.word(0)?.fetch_add(1, Ordering::SeqCst);
/// # Ok::<(), Status>(())
/// ```
#[derive(Clone)]
pub struct SharedBuffer(Arc<Inner>);

struct Inner {
    words: Words,
    _pages: Pages,
    file: Option<OwnedFd>,
    made: Generation,
}

impl SharedBuffer {
    /// `len` zeros, where `len` is a multiple of 8. It keeps one descriptor open.
    pub fn new(len: usize) -> Result<Self, Status> {
        check_len(len)?;
        // Without a file no peer can map it, and each is served in another way.
        let mapped = (Pages::shared(len).map(|(pages, file)| (pages, Some(file))))
            .or_else(|_| Pages::private(len, None).map(|pages| (pages, None)));
        let (pages, file) = mapped.map_err(|error| {
            let problem = format!("cannot map {len} bytes for a shared buffer: {error}");
            Status::resource_exhausted(problem).with_source(error)
        })?;
        Ok(Self::of(pages, file))
    }

    fn of(pages: Pages, file: Option<OwnedFd>) -> Self {
        Self(Arc::new(Inner {
            // SAFETY: the pages are new, and are kept with the words.
            words: unsafe { Words::new(pages.as_ptr(), pages.len()) },
            _pages: pages,
            file,
            made: Generation::current(),
        }))
    }

    /// One that holds `bytes`, and the only descriptor of its file.
    pub(super) fn copy_in_file(bytes: &[u8]) -> Option<(Self, OwnedFd)> {
        check_len(bytes.len()).ok()?;
        let (pages, file) = Pages::shared(bytes.len()).ok()?;
        let copy = Self::of(pages, None);
        copy.write(0, bytes).ok()?;
        Some((copy, file))
    }

    pub(super) fn file(&self) -> Option<OwnedFd> {
        self.0.file.as_ref()?.try_clone().ok()
    }

    /// A forked child shares the pages with its parent, and must leave them alone.
    pub(super) fn words(&self) -> Result<&Words, Status> {
        match self.0.made.is_inherited() {
            true => Err(Status::failed_precondition(
                "the shared buffer belongs to the parent of this forked process; make another",
            )),
            false => Ok(&self.0.words),
        }
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.0.words.len()
    }

    /// Copies the bytes at `offset` into `bytes`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Status> {
        self.words()?.read(offset, bytes)
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.words()?.write(offset, bytes)
    }

    /// The word at `offset`, a multiple of 8.
    pub fn word(&self, offset: usize) -> Result<&AtomicU64, Status> {
        self.words()?.word(offset)
    }
}

impl std::fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SharedBuffer({} bytes)", self.size())
    }
}
