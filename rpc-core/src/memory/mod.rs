//! The memory that messages live in.

mod body;
mod buffer;
mod exposed;
mod pages;
mod payload;
mod pool;
mod scrap;
mod slab;
mod writer;

pub use body::Body;
pub use buffer::Buffer;
pub use exposed::Access;
pub(crate) use exposed::{Exposed, check_range, check_word};
pub(crate) use pages::Pages;
pub(crate) use payload::copy_bytes;
pub use payload::{Payload, PayloadReader};
pub(crate) use pool::Lender;
pub use pool::Pool;
pub(crate) use slab::Slab;
pub use writer::PayloadWriter;
