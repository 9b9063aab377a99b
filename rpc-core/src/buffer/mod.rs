//! The memory that messages live in.

mod block;
pub(crate) mod cast;
mod exposed;
mod pages;
mod payload;
mod pool;
pub(crate) mod postpone;
mod scrap;
mod slab;
mod writer;

pub use block::Buffer;
pub use exposed::Access;
pub(crate) use exposed::{Exposed, check_range, check_word};
pub(crate) use pages::Pages;
pub use payload::{Payload, PayloadReader};
pub(crate) use payload::{SliceReader, copy_bytes};
pub(crate) use pool::Lender;
pub use pool::Pool;
pub(crate) use slab::Slab;
pub use writer::PayloadWriter;
