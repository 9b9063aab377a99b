//! The RDMA transport.
//!
//! `setup` connects two queue pairs through rdma_cm. `data_path` moves packets over them, through
//! a small NIC trait that `verbs` implements with libibverbs, and `free_nic` for the benchmark.

#[path = "../../../testing/rdma/free_nic.rs"]
mod free_nic;
mod options;
mod survey;

#[cfg_attr(not(any(feature = "rdma", feature = "rdma-dlopen")), allow(dead_code))]
mod data_path;
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
mod setup;
#[cfg(not(any(feature = "rdma", feature = "rdma-dlopen")))]
#[path = "not_built.rs"]
mod setup;
#[cfg(any(feature = "rdma", feature = "rdma-dlopen"))]
mod verbs;

#[cfg(all(test, any(feature = "rdma", feature = "rdma-dlopen")))]
#[path = "../../../testing/rdma/device_tests/mod.rs"]
mod device_tests;
#[cfg(test)]
#[path = "../../../testing/rdma/traffic/mod.rs"]
mod traffic;

pub(crate) use options::RdmaOptions;

use super::{Dial, Ends, Offer};
use crate::types::Status;

pub(crate) fn dial(options: &RdmaOptions, ends: Ends) -> Result<Dial, Status> {
    let Some(stand_in) = options.stand_in.clone() else {
        return setup::dial(options, ends);
    };
    Ok(Dial {
        request: Vec::new(),
        join: Box::new(move |_| stand_in.join(0)),
    })
}

pub(crate) fn offer(options: &RdmaOptions, ends: Ends, request: &[u8]) -> Result<Offer, Status> {
    let Some(stand_in) = &options.stand_in else {
        return setup::offer(options, ends, request);
    };
    Ok(Offer {
        reply: Vec::new(),
        join: stand_in.join(1),
    })
}

/// What the crate's root exports.
pub(crate) mod exports {
    #[doc(hidden)]
    pub use super::free_nic::RdmaModel;
    pub use super::options::RdmaOptions;
    pub use super::survey::{RdmaAttributes, RdmaDevice, RdmaGid, RdmaPort, RdmaSurvey};
}
