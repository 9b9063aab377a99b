//! Chooses a connection for each call.

mod backoff;
mod balancer;
mod builder;
mod call;
mod channel;
mod connector;
#[cfg(feature = "grpc")]
mod grpc;
mod happy_eyeballs;
mod health;
pub mod inspect;
mod middleware;
mod resolver;
mod runtime;
mod subchannel;

pub use builder::ChannelBuilder;
pub use call::Call;
pub use channel::Channel;
