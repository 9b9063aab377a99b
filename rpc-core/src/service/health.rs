//! The methods of gRPC's standard health service.

use super::codec::Prost;
use super::stub;
use crate::types::Method;

pub(crate) const SERVICE: &str = "grpc.health.v1.Health";
pub(crate) static CHECK: Method = stub::method::<Prost>(SERVICE, "Check", false, false);
pub(crate) static WATCH: Method = stub::method::<Prost>(SERVICE, "Watch", false, true);
