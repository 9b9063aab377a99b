//! The shared-memory transport: two rings in a sealed memfd, and a Unix socket for wake-ups.
//! Large buffers stay where they are, and are lent.

mod credentials;
mod doorbell;
mod link;
mod loan;
mod regions;
mod ring;
mod segment;
mod setup;
mod wake;

pub(super) use credentials::{SocketKind, Verifier};
pub(crate) use ring::Word;
pub(super) use setup::{attach, dial, offer, share};
