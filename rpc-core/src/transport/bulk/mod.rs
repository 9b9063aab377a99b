//! What transports share to move data in bulk.

pub(super) mod credits;
pub(super) mod landing;
pub(super) mod slices;

use crate::types::Status;

/// An empty vector with room for `len` bytes. The peer chose `len`, so this must not abort.
pub(super) fn reserve(len: usize) -> Result<Vec<u8>, Status> {
    let mut heap = Vec::new();
    let lacking = |_| Status::resource_exhausted(format!("no memory for a message of {len} bytes"));
    heap.try_reserve_exact(len).map_err(lacking)?;
    Ok(heap)
}
