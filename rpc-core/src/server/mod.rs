//! Accepts connections, and dispatches their calls to handlers.

mod admission;
mod builder;
mod carry;
mod completion;
mod dispatch;
#[cfg(feature = "grpc")]
mod grpc;
mod handler;
mod health;
#[cfg(feature = "http")]
mod http;
mod in_flight;
mod incoming;
mod inspect;
mod layered;
mod local;
mod routes;
mod running;
mod serve;
mod throttle;

#[cfg(feature = "http")]
pub use self::http::{GrpcService, HttpBody, HttpService};
pub use builder::ServerBuilder;
pub use health::Health;
pub use routes::{Routes, Service};
pub use serve::Server;
