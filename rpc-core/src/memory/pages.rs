//! Mapped memory, private or shared with other processes.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use bytes::Bytes;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::sys::deferred_drop;

pub(super) const HUGE_PAGE: usize = 2 << 20;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// One mapping. It hands out only its address, so whoever uses that answers for races.
pub(crate) struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// Set if the memory is the application's, and so is neither unmapped nor given advice.
    owner: Option<Bytes>,
}

// SAFETY: a mapping belongs to no thread, and this type never touches its bytes.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn new(start: *mut std::ffi::c_void, len: usize) -> Self {
        let start = NonNull::new(start.cast()).expect("mmap does not choose address zero");
        let owner = None;
        Self { start, len, owner }
    }

    /// Stands for memory that `owner` keeps valid.
    pub(super) fn foreign(memory: NonNull<[u8]>, owner: Bytes) -> Self {
        Self {
            start: memory.cast(),
            len: memory.len(),
            owner: Some(deferred_drop::guard(owner)),
        }
    }

    pub(super) fn is_foreign(&self) -> bool {
        self.owner.is_some()
    }

    /// Zeroed memory for this process alone, on NUMA node `node` while that has room.
    pub(crate) fn private(len: usize, node: Option<u32>) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, WRITABLE, MapFlags::PRIVATE) };
        let pages = Self::new(start?, len);
        pages.advise(Advice::LinuxHugepage);
        if let Some(node) = node {
            pages.prefer(node as usize);
        }
        Ok(pages)
    }

    /// Zeroed memory for this process alone, of which only the pages that are written cost any.
    pub(super) fn sparse(len: usize) -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, WRITABLE, flags) };
        let pages = Self::new(start?, len);
        pages.forbid_huge_pages();
        Ok(pages)
    }

    /// Zeroed memory, and its descriptor, which others may have after [`seal_against_writing`].
    /// Unless it is to be `populated`, its page faults come when it is first written. With
    /// `reserved` it takes the host's reserved huge pages, if enough are free.
    pub(super) fn lendable(len: usize, populated: bool, reserved: bool) -> Result<(Self, OwnedFd)> {
        let create = |flags| Self::create(len, flags, SealFlags::empty(), populated);
        if reserved
            && len.is_multiple_of(HUGE_PAGE)
            && let Ok(huge) = create(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
        {
            return Ok(huge);
        }
        create(MemfdFlags::empty())
    }

    /// Zeroed memory, and a descriptor through which others can read and write it.
    pub(crate) fn shared(len: usize) -> Result<(Self, OwnedFd)> {
        Self::create(len, MemfdFlags::empty(), SealFlags::SEAL, true)
    }

    fn create(
        len: usize,
        flags: MemfdFlags,
        seals: SealFlags,
        populated: bool,
    ) -> Result<(Self, OwnedFd)> {
        // Past this limit `ftruncate` does not just fail: its signal kills the process.
        let largest = getrlimit(Resource::Fsize).current;
        if largest.is_some_and(|largest| len as u64 > largest) {
            return Err(Errno::FBIG);
        }
        let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let fd = fs::memfd_create("ringcall", flags)?;
        fs::ftruncate(&fd, len as u64)?;
        let pages = Self::open(&fd, len, true)?;
        pages.advise(Advice::LinuxHugepage);
        // Pages that `fallocate` makes would not follow the advice, so faults come first.
        if populated {
            pages.populate();
        }
        // Taking the pages now turns a lack of memory into an error instead of a SIGBUS.
        while let Err(error) = fs::fallocate(&fd, FallocateFlags::empty(), 0, len as u64) {
            if error != Errno::INTR {
                return Err(error);
            }
        }
        let fixed = SealFlags::SHRINK | SealFlags::GROW;
        fs::fcntl_add_seals(&fd, seals | fixed)?;
        Ok((pages, fd))
    }

    /// Maps the first `len` bytes of a file.
    pub(crate) fn open(fd: impl AsFd, len: usize, writable: bool) -> Result<Self> {
        let access = if writable { WRITABLE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, 0) };
        Ok(Self::new(start?, len))
    }

    /// Takes the page faults of a writable mapping now, all in one system call.
    pub(crate) fn populate(&self) {
        self.advise(Advice::LinuxPopulateWrite);
    }

    /// Takes the pages around `range` out of this process's count. They stay in their file.
    ///
    /// # Safety
    ///
    /// The mapping is of a file, and `range` is in it.
    pub(crate) unsafe fn evict(&self, range: Range<usize>) {
        // A fault also maps the pages that are near its own.
        const AROUND: usize = 64 << 10;
        let base = self.as_ptr().addr();
        let start = ((base + range.start) / AROUND * AROUND).max(base) - base;
        let end = ((base + range.end).next_multiple_of(AROUND) - base).min(self.len);
        let place = self.as_ptr().wrapping_add(start).cast();
        // SAFETY: the range is in this mapping, and the next access finds the same bytes.
        let _ = unsafe { mm::madvise(place, end - start, Advice::LinuxDontNeed) };
    }

    /// Keeps the kernel from filling the gaps between scattered pages.
    pub(super) fn forbid_huge_pages(&self) {
        self.advise(Advice::LinuxNoHugepage);
    }

    /// Moves the pages of `new`, which is as long, to this address in one step.
    ///
    /// # Safety
    ///
    /// Whoever uses this mapping finds what it expects in `new`.
    pub(super) unsafe fn replace(&self, new: Self) -> Result<()> {
        assert_eq!(new.len, self.len);
        let (from, to) = (new.as_ptr().cast(), self.as_ptr().cast());
        // SAFETY: both are whole mappings, and the caller's promise.
        unsafe { mm::mremap_fixed(from, new.len, new.len, MremapFlags::MAYMOVE, to) }?;
        std::mem::forget(new);
        Ok(())
    }

    /// Gives a hint, which a host may lack the means to follow.
    fn advise(&self, advice: Advice) {
        // SAFETY: the range is this mapping, and no advice given here changes its contents.
        let _ = unsafe { mm::madvise(self.as_ptr().cast(), self.len, advice) };
    }

    /// Also a hint: containers often forbid it.
    fn prefer(&self, node: usize) {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut nodes: Vec<libc::c_ulong> = vec![0; node / BITS + 1];
        nodes[node / BITS] = 1 << (node % BITS);
        // The kernel reads one bit fewer than it is told to.
        let (mask, bits) = (nodes.as_ptr(), nodes.len() * BITS + 1);
        let (start, mode) = (self.as_ptr(), libc::MPOL_PREFERRED as libc::c_long);
        // SAFETY: the range is this mapping, whose contents stay, and the mask has that many bits.
        unsafe { libc::syscall(libc::SYS_mbind, start, self.len, mode, mask, bits, 0usize) };
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

/// Asks for huge pages wherever they fit in `memory`, which a host may lack the means to give.
pub(super) fn prefer_huge_pages(memory: &mut [MaybeUninit<u8>]) {
    let before = memory.as_ptr().align_offset(HUGE_PAGE).min(memory.len());
    let aligned = &mut memory[before..];
    let (start, len) = (aligned.as_mut_ptr(), aligned.len() / HUGE_PAGE * HUGE_PAGE);
    // SAFETY: the range is in `memory`, whose contents the advice does not change.
    let _ = unsafe { mm::madvise(start.cast(), len, Advice::LinuxHugepage) };
}

/// Leaves only the mappings that exist able to write a file. None of its pages can be freed then.
pub(super) fn seal_against_writing(fd: BorrowedFd<'_>) -> Result<()> {
    fs::fcntl_add_seals(fd, SealFlags::FUTURE_WRITE | SealFlags::SEAL)
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.is_foreign() {
            // SAFETY: this is the whole mapping, and whoever points into it keeps `self` alive.
            let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
        }
    }
}
