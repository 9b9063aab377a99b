//! Chooses a connection for each call.

mod builder;
mod call;
mod channel;
mod detour;
mod line;
mod members;
mod routed;

pub use builder::ChannelBuilder;
pub use call::Call;
pub use channel::Channel;
