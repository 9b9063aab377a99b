//! The methods that lead from a channel or a request to its connection's memory.

use std::any::Any;
use std::sync::Arc;

use super::{Region, RegionHandle, RemoteRegion};
use crate::connection::Connection;
use crate::memory::{Access, Buffer, Pool};
use crate::types::{Context, Status};

/// Defines the same methods for each type that has a `carrier`.
macro_rules! memory_methods {
    () => {
        /// The pool whose buffers the connection sends with no copy.
        pub fn pool(&self) -> Pool {
            let connection = self.carrier().ok();
            let own = connection.and_then(|connection| connection.lock().link.pool());
            own.unwrap_or_else(|| Pool::of_process().clone())
        }

        /// `len` zeros from [`pool`](Self::pool). It fails, rather than waits, if that is used up.
        ///
        /// A trusted shared-memory peer can read the buffer at any time, sent or not.
        pub fn alloc(&self, len: usize) -> Result<Buffer, Status> {
            self.pool().alloc(len)
        }

        /// Lets the other end of the connection, and nobody else, act on `buffer` until the region
        /// is revoked or the connection ends. Its length must be a multiple of 8.
        pub fn expose<B: crate::connection::region::Exposable>(
            &self,
            buffer: B,
            access: Access,
        ) -> Result<Region<B>, Status> {
            Region::new(self.carrier()?, buffer, access)
        }

        /// The region that the other end of the connection has exposed under `handle`.
        pub fn remote_region(&self, handle: RegionHandle) -> Result<RemoteRegion, Status> {
            RemoteRegion::new(self.carrier()?, handle)
        }
    };
}

pub(crate) use memory_methods;

pub(crate) fn no_connection() -> Status {
    Status::failed_precondition(
        "a region belongs to one ringcall connection, and there is none; on a balanced channel, \
         use one of its `members`",
    )
}

impl Context {
    memory_methods!();

    fn carrier(&self) -> Result<Arc<Connection>, Status> {
        let origin: Arc<dyn Any + Send + Sync> = self.origin.clone().ok_or_else(no_connection)?;
        origin.downcast().map_err(|_| no_connection())
    }
}
