//! What a load changes in ringcall's settings, on both sides.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub(super) fn subscribe() -> anyhow::Result<()> {
    let own = Targets::new().with_target("bench", LevelFilter::INFO);
    Ok(tracing_subscriber::registry().with(own).try_init()?)
}

/// Applies the settings that both builders have.
macro_rules! configure {
    ($builder:expr, $load:expr) => {{
        let builder = match $load.keepalive() {
            Some(keepalive) => $builder.keepalive(keepalive),
            None => $builder,
        };
        match $load.extra {
            Extra::NoSpin => builder.spin(ringcall::Spin::Never),
            Extra::Interceptor => builder.interceptor(Ok),
            Extra::Metrics => ringcall::telemetry::enable_metrics().map(|()| builder)?,
            Extra::Subscriber => super::settings::subscribe().map(|()| builder)?,
            _ => builder,
        }
    }};
}

pub(super) use configure;
