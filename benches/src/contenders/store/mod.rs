//! The store of `examples/replicated-store`: three nodes and a client, each in its own process.
//!
//! Every row has that crate's storage, handlers and openraft settings. Only the network differs.

mod protobuf;
mod ringcall;
mod settings;
mod tonic;

use super::contender::Contender;
use crate::job::Over;
use crate::job::load::{Extra, Load};
use crate::scenarios::store::run;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    let streamed = |load: &mut Load| load.extra = Extra::StreamedAppends;
    vec![
        Contender::new("ringcall-shm-store", Over::Shm, ringcall::serve, run::<replicated_store::Client>),
        Contender::new("ringcall-tcp-store", Over::Tcp, ringcall::serve, run::<replicated_store::Client>),
        Contender::new("tonic-unix-store", Over::Unix, tonic::serve, run::<tonic::Client>),
        Contender::new("tonic-tcp-store", Over::Tcp, tonic::serve, run::<tonic::Client>),
        Contender::new("tonic-unix-store-streamed", Over::Unix, tonic::serve, run::<tonic::Client>).varied(streamed),
        Contender::new("tonic-tcp-store-streamed", Over::Tcp, tonic::serve, run::<tonic::Client>).varied(streamed),
    ]
}
