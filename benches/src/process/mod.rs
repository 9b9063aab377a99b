//! The two processes of a round, and the network between them.

pub(crate) mod callgrind;
pub(crate) mod launch;
pub(crate) mod network;
pub(crate) mod server;
