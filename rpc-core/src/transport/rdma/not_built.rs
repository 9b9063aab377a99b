//! Stands in for the set-up when no RDMA feature is on.

use super::RdmaOptions;
use super::survey::RdmaSurvey;
use crate::transport::{Dial, Ends, Offer};
use crate::types::Status;

pub(crate) fn dial(_options: &RdmaOptions, _ends: Ends, _is_named: bool) -> Result<Dial, Status> {
    Err(not_built())
}

pub(crate) fn offer(_options: &RdmaOptions, _ends: Ends, _request: &[u8]) -> Result<Offer, Status> {
    Err(not_built())
}

pub(super) fn survey() -> Result<RdmaSurvey, Status> {
    Err(not_built())
}

fn not_built() -> Status {
    Status::unavailable("built without RDMA; turn on ringcall's `rdma` or `rdma-dlopen` feature")
}
