//! Accepts connections, and dispatches their calls to handlers.

mod builder;
mod completion;
mod dispatch;
#[cfg(feature = "grpc")]
mod grpc;
mod in_flight;
mod inspect;
mod layered;
mod routes;
mod running;
mod serve;
mod throttle;

pub use builder::ServerBuilder;
#[cfg(feature = "grpc")]
pub use grpc::Health;
pub use routes::{Routes, Service};
pub use serve::Server;
