//! Pools over memory that the application already has.

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::{Kind, LINE, PAGE, Pool};
use crate::memory::{Buffer, Pages, Slab};
use crate::sys::lock;
use crate::types::Status;

impl Pool {
    /// A pool whose buffers are blocks of `memory`, such as the arena of a page cache. RDMA sends
    /// them with no copy, if the memlock limit has room for all of `memory`.
    ///
    /// `block` is the largest buffer: a multiple of 64, and from 4 KiB up of 4 KiB. What lies before
    /// the first aligned block goes unused. `memory` is dropped after the pool and its last buffer.
    ///
    /// ```
    /// let pool = ringcall::Pool::from_memory(vec![0; 1 << 20], 16 << 10)?;
    /// let mut page = pool.alloc(16 << 10)?;
    /// page[..5].copy_from_slice(b"hello");
    /// # Ok::<(), ringcall::Status>(())
    /// ```
    pub fn from_memory(
        memory: impl AsMut<[u8]> + Send + 'static,
        block: usize,
    ) -> Result<Self, Status> {
        let alignment = if block < PAGE { LINE } else { PAGE };
        let owner = Leaked(NonNull::from(Box::leak(Box::new(memory))));
        // SAFETY: nothing else touches the value until `owner` drops it, so its bytes are ours.
        let bytes = unsafe { &mut *owner.0.as_ptr() }.as_mut();
        let (len, skipped) = (bytes.len(), bytes.as_ptr().align_offset(alignment));
        let aligned = bytes.get_mut(skipped..).unwrap_or_default();
        if !(1..=aligned.len()).contains(&block) || !block.is_multiple_of(alignment) {
            return Err(Status::invalid_argument(format!(
                "cannot cut {len} bytes into aligned blocks of {block}: a block is a multiple of 64, \
                 or from 4096 up of 4096, and there must be room for one"
            )));
        }
        let limit = aligned.len() / block * block;
        let pages = Pages::foreign(
            NonNull::from(&mut aligned[..limit]),
            Bytes::from_owner(owner),
        );
        let pool = Self::of_kind(Kind::Foreign, limit);
        let slab = Slab::new(pages, None, None, block, pool.0.usage.clone());
        lock(&pool.0.classes).insert(block, vec![slab]);
        Ok(pool)
    }

    /// Makes memory that is filled already, such as a mapped file, a pool of one frozen buffer.
    /// RDMA sends any slice of the result with no copy, if the memlock limit has room for all of it.
    /// Before Linux 6.2, a read-only mapping must be private for that.
    ///
    /// ```
    /// let file = ringcall::Pool::adopt(vec![7; 1 << 20]);
    /// let block = file.slice(64 << 10..128 << 10);
    /// ```
    pub fn adopt(memory: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        let bytes = Bytes::from_owner(memory);
        if bytes.is_empty() || Slab::of(&*bytes).is_some() {
            return bytes;
        }
        let pages = Pages::foreign(NonNull::from(&*bytes), bytes.clone());
        let slab = Slab::new(pages, None, None, bytes.len(), Arc::default());
        Bytes::from_owner(Adopted(slab))
    }

    pub(super) fn take_foreign(&self, len: usize) -> Result<Buffer, Status> {
        let block = lock(&self.0.classes).keys().copied().next().unwrap_or(0);
        if len > block {
            let problem = format!("cannot allocate {len} bytes: the pool's blocks have {block}");
            return Err(Status::resource_exhausted(problem));
        }
        (self.take(block..=block, len)).ok_or_else(|| self.exhausted(len))
    }
}

/// Owns a boxed value while pointers into it are in use, which a `Box` would not allow.
struct Leaked<T>(NonNull<T>);

// SAFETY: it owns the value.
unsafe impl<T: Send> Send for Leaked<T> {}

impl<T> AsRef<[u8]> for Leaked<T> {
    fn as_ref(&self) -> &[u8] {
        &[]
    }
}

impl<T> Drop for Leaked<T> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and whatever pointed into it kept this alive.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

struct Adopted(Arc<Slab>);

impl AsRef<[u8]> for Adopted {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the slab holds the `Bytes` that these are, and gives no buffer of them.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}
