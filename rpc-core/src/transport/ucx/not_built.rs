//! Stands in for the UCX transport when its feature is off.

use super::{Dial, Ends, Offer};
use crate::types::Status;

pub(super) fn dial(_ends: Ends) -> Result<Dial, Status> {
    Err(not_built())
}

pub(super) fn offer(_ends: Ends, _request: &[u8]) -> Result<Offer, Status> {
    Err(not_built())
}

fn not_built() -> Status {
    Status::unavailable("built without UCX; turn on ringcall's `ucx` feature")
}
