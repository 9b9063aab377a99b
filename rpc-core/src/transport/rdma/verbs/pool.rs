//! The pool of registered memory that a device's connections share.

use std::sync::Arc;

use super::device::Device;
use super::memory::{Registered, slab_allowance};
use super::{Registration, sysfs};
use crate::memory::{Pool, Slab};
use crate::types::Status;

/// The most that the pool of one device maps.
const LIMIT: usize = 1 << 30;

/// Its slabs hold the device, so the device holds it only weakly.
pub(super) struct DevicePool {
    pub(super) pool: Pool,
    /// The limit, or what the memlock limit leaves of it.
    pub(super) capacity: usize,
}

impl DevicePool {
    pub(super) fn new(device: &Arc<Device>) -> Self {
        let (node, device) = (sysfs::numa_node(&device.features.name), device.clone());
        Self {
            pool: Pool::private(LIMIT, node, move |slab| register(&device, slab).map(drop)),
            capacity: LIMIT.min(slab_allowance()),
        }
    }
}

/// Registers a slab of any pool with the device, once, for as long as the slab lives.
pub(super) fn register(device: &Arc<Device>, slab: &Slab) -> Result<Registration, Status> {
    // SAFETY: a slab drops what is kept with it before it unmaps its pages, and only the
    // registration's numbers leave this function.
    let make = || unsafe { Registered::slab(device, slab.as_ptr(), slab.len()) };
    let registered = slab.registration(Arc::as_ptr(device).addr(), make)?;
    Ok(registered.registration())
}
