//! The store of `examples/replicated-store`: three nodes and a client, each in its own process.
//!
//! Every row has that crate's storage, handlers and openraft settings. Only the network differs.

mod protobuf;
mod ringcall;
mod settings;
mod tonic;

use super::contender::Contender;
use crate::job::Transport;
use crate::job::load::{Extra, Load};
use crate::scenarios::store::run;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    let streamed = |load: &mut Load| load.extra = Extra::StreamedAppends;
    vec![
        Contender::new("ringcall-shm-store", Transport::Shm, ringcall::serve, run::<replicated_store::Client>),
        Contender::new("ringcall-tcp-store", Transport::Tcp, ringcall::serve, run::<replicated_store::Client>),
        Contender::new("tonic-unix-store", Transport::Unix, tonic::serve, run::<tonic::Client>),
        Contender::new("tonic-tcp-store", Transport::Tcp, tonic::serve, run::<tonic::Client>),
        Contender::new("tonic-unix-store-streamed", Transport::Unix, tonic::serve, run::<tonic::Client>).varied(streamed),
        Contender::new("tonic-tcp-store-streamed", Transport::Tcp, tonic::serve, run::<tonic::Client>).varied(streamed),
    ]
}
