//! A channel over several servers.
