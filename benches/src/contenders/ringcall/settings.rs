//! What a load changes in ringcall's settings, on both sides.

use std::sync::Once;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub(super) fn subscribe() -> anyhow::Result<()> {
    let own = Targets::new().with_target("bench", LevelFilter::INFO);
    Ok(tracing_subscriber::registry().with(own).try_init()?)
}

/// Installs the logger that most programs have. It formats what it is given, and writes it nowhere.
pub(super) fn log() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| tracing_subscriber::fmt().with_writer(std::io::sink).init());
}

/// Applies the settings that both builders have.
macro_rules! configure {
    ($builder:expr, $load:expr) => {{
        let builder = match $load.keepalive() {
            Some(keepalive) => $builder.keepalive(keepalive),
            None => $builder,
        };
        let counted = matches!($load.scenario, Scenario::Counted(_));
        let builder = match counted || $load.extra == Extra::NoSpin {
            true => builder.spin(ringcall::Spin::Never),
            false => builder,
        };
        if $load.extra.has(Extra::Logger) {
            super::settings::log();
        }
        match $load.extra {
            Extra::Interceptor => builder.interceptor(Ok),
            Extra::Metrics => ringcall::telemetry::enable_metrics().map(|()| builder)?,
            Extra::Subscriber => super::settings::subscribe().map(|()| builder)?,
            _ => builder,
        }
    }};
}

pub(super) use configure;
