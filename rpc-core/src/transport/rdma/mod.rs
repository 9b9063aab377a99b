//! The RDMA transport.
//!
//! `setup` connects two queue pairs through rdma_cm. `data_path` moves packets over them, through
//! a small NIC trait that `verbs` implements with libibverbs.

mod options;
mod survey;

#[cfg(any(feature = "rdma", feature = "rdma-dlopen", feature = "rdma-model"))]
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
#[cfg(feature = "rdma-model")]
#[path = "../../../testing/rdma/free_nic.rs"]
mod free_nic;
#[cfg(all(
    test,
    any(feature = "rdma", feature = "rdma-dlopen", feature = "rdma-model")
))]
#[path = "../../../testing/rdma/traffic/mod.rs"]
mod traffic;

#[cfg(feature = "rdma-model")]
pub use free_nic::RdmaModel;
pub use options::RdmaOptions;
pub(crate) use setup::{dial, offer};
pub use survey::{RdmaAttributes, RdmaDevice, RdmaGid, RdmaPort, RdmaSurvey};
