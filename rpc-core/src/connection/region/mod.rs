//! Pooled memory and one-sided access, as channels and handlers reach them.

mod entry;
mod local;
mod remote;
mod state;

pub(crate) use entry::{memory_methods, no_connection};
pub use local::{Region, RegionHandle};
pub use remote::{Operation, RemoteRegion};
