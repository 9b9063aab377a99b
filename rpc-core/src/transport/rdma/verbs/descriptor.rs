//! Waiting on the libraries' descriptors without blocking the runtime.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, RawFd};
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::sys::fork::Generation;

/// An event channel's descriptor, as tokio watches it. Dropping this does not close it.
pub(super) struct Descriptor(ManuallyDrop<AsyncFd<RawFd>>, Generation);

impl Descriptor {
    /// # Safety
    ///
    /// The descriptor stays open until this is dropped.
    pub(super) unsafe fn watch(fd: RawFd) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(fd) }, true)?;
        // SAFETY: the caller's promise.
        let watched = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        Ok(Self(ManuallyDrop::new(watched?), Generation::current()))
    }

    /// Calls `read` if the descriptor has fired, and waits again if it would block.
    pub(super) fn poll_read<T>(
        &self,
        cx: &mut Context<'_>,
        mut read: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            if let Ok(result) = ready!(self.0.poll_read_ready(cx))?.try_io(|_| read()) {
                return Poll::Ready(result);
            }
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // A forked child would take the descriptor out of the `epoll` that its parent waits on.
        if !self.1.is_inherited() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
