//! Finds registered memory for large buffers.

use super::nic::{Nic, Registration};
use crate::memory::{Buffer, Pool, Slab};
use crate::types::Status;

/// The registration that covers `bytes`, if they lie in a pool that can be registered. It is good
/// for as long as the caller holds them.
pub(super) fn locate(nic: &impl Nic, bytes: *const [u8]) -> Option<Registration> {
    let (slab, _) = Slab::of(bytes)?;
    nic.register(&slab).ok()
}

/// A buffer of the device's pool, with old contents.
pub(super) fn alloc(nic: &impl Nic, len: usize) -> Option<(Buffer, Registration)> {
    take(nic, len, |pool| pool.alloc_uncleared(len))
}

/// A copy of `bytes` in the device's pool.
pub(super) fn copy(nic: &impl Nic, bytes: &[u8]) -> Option<(Buffer, Registration)> {
    take(nic, bytes.len(), |pool| pool.copy(bytes))
}

fn take(
    nic: &impl Nic,
    len: usize,
    take: impl FnOnce(&Pool) -> Result<Buffer, Status>,
) -> Option<(Buffer, Registration)> {
    // A hopeless request would only make the pool give up its idle slabs.
    if len > nic.pool_capacity() {
        return None;
    }
    let buffer = take(nic.pool()).ok()?;
    let registration = nic.register(buffer.place().0).ok()?;
    Some((buffer, registration))
}
