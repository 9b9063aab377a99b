//! Chooses a connection for each call.

mod backoff;
mod builder;
mod call;
mod channel;
mod detour;
mod happy_eyeballs;
mod health;
pub mod inspect;
mod line;
mod members;
mod routed;
mod runtime;

pub use builder::ChannelBuilder;
pub use call::Call;
pub use channel::Channel;
