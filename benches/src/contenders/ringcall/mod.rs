//! ringcall with its default settings, in each variant on each transport.

mod appends;
mod client;
#[cfg(feature = "peers")]
mod methods;
mod model;
mod remote_memory;
mod restart;
mod server;
mod settings;
mod views;

#[cfg(feature = "peers")]
pub(super) use self::server::serve_grpc;
use super::contender::Contender;
use crate::figures::Round;
use crate::job::load::{BASE, Extra, Load, Stub};
use crate::job::{Job, Transport};
use crate::scenarios;

const TRANSPORTS: &[Transport] = &[
    Transport::Shm,
    Transport::Tcp,
    Transport::Rdma,
    #[cfg(feature = "ucx")]
    Transport::UcxShm,
    #[cfg(feature = "ucx")]
    Transport::UcxTcp,
];

/// The end of a name, and how that row departs from its cell.
type Variant = (&'static str, fn(&mut Load));

#[rustfmt::skip]
const VARIANTS: &[Variant] = &[
    ("", |_| {}),
    ("-trait", |load| load.stub = Stub::Trait),
    ("-rkyv", |load| load.stub = Stub::Rkyv),
    ("-deadline", |load| load.extra = Extra::Deadline),
    ("-interceptors", |load| load.extra = Extra::Interceptor),
    ("-metrics", |load| load.extra = Extra::Metrics),
    ("-subscriber", |load| load.extra = Extra::Subscriber),
    ("-token", |load| load.extra = Extra::Token),
    ("-logger", |load| load.extra = Extra::Logger),
    ("-balanced", |load| load.extra = Extra::Balanced),
    ("-reconnected", |load| load.extra = Extra::Reconnected),
    // The baselines of targets that hold ringcall against itself.
    ("-bare", |load| *load = BASE),
    ("-trait-pinned", |load| *load = Load { stub: Stub::Trait, ..BASE }),
    ("-one-connection", |load| load.connections = 1),
];

pub(crate) fn name(transport: Transport, variant: &str) -> String {
    format!("ringcall-{}{variant}", transport.name())
}

pub(super) fn contenders() -> Vec<Contender> {
    let row = |transport, variant, run| {
        Contender::new(name(transport, variant), transport, server::serve, run)
    };
    let mut all = vec![row(
        Transport::Shm,
        "-pooled",
        scenarios::pooled::<client::Pooled>,
    )];
    all.extend(appends::contenders());
    all.extend(model::contenders());
    all.extend(views::contenders());
    all.extend(remote_memory::contenders());
    #[cfg(feature = "peers")]
    all.extend(methods::contenders());
    for &transport in TRANSPORTS {
        let variants = VARIANTS.iter();
        all.extend(
            variants.map(|&(variant, vary)| row(transport, variant, run).varied(vary).countable()),
        );
    }
    all
}

pub(super) fn run(job: &Job) -> anyhow::Result<Round> {
    scenarios::run::<client::AnyStub>(job)
}
