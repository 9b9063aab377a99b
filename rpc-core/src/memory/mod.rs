//! The memory that messages live in.

mod body;
pub(crate) mod budget;
mod buffer;
mod exposed;
mod pages;
mod payload;
mod pool;
mod remnant;
mod shared_buffer;
mod slab;
mod small_buf;
mod words;
mod writer;

pub use body::Body;
pub use buffer::Buffer;
pub use exposed::Access;
pub(crate) use exposed::{Backing, Exposed};
pub(crate) use pages::Pages;
pub(crate) use payload::copy_bytes;
pub use payload::{Payload, PayloadReader};
pub(crate) use pool::LoanHolder;
pub use pool::Pool;
pub(crate) use remnant::Remnant;
pub use shared_buffer::SharedBuffer;
pub(crate) use slab::{Lent, Slab};
pub(crate) use words::{Words, check_range, check_word};
pub use writer::PayloadWriter;
pub(crate) use writer::is_kept;

use crate::types::Status;

/// An empty vector with room for `len` bytes. The peer chose `len`, so this must not abort.
pub(crate) fn reserve(len: usize) -> Result<Vec<u8>, Status> {
    let mut heap = Vec::new();
    let lacking = |_| Status::resource_exhausted(format!("no memory for a message of {len} bytes"));
    heap.try_reserve_exact(len).map_err(lacking)?;
    // glibc maps so much afresh each time, and its page faults would cost more than the transfer.
    if len >= 32 << 20 {
        pages::prefer_huge_pages(heap.spare_capacity_mut());
    }
    Ok(heap)
}
