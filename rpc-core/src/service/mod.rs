//! What generated code and middleware stand on: stubs, codecs, layers and telemetry.

pub mod codec;
#[cfg(feature = "grpc")]
pub(crate) mod health;
pub(crate) mod inspect;
pub mod middleware;
#[doc(hidden)]
pub mod stub;
pub mod telemetry;
