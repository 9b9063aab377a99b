//! Pooled memory and one-sided access, as channels and handlers reach them.

mod entry;
mod local;
mod pending;
mod remote;
mod state;

pub(crate) use entry::{memory_methods, no_connection};
pub use local::{Exposable, Region, RegionHandle};
pub use pending::PendingOperation;
pub use remote::{Operation, RemoteRegion};
