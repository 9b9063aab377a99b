//! The RDMA transport.
//!
//! `setup` connects two queue pairs through rdma_cm. `data_path` moves packets over them, through
//! a small NIC trait that `verbs` implements with libibverbs.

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
mod device_tests;
#[cfg(test)]
mod traffic;

pub(crate) use options::RdmaOptions;
pub(crate) use setup::{dial, offer};

/// What the crate's root exports.
pub(crate) mod exports {
    pub use super::options::RdmaOptions;
    pub use super::survey::{RdmaAttributes, RdmaDevice, RdmaGid, RdmaPort, RdmaSurvey};
}
