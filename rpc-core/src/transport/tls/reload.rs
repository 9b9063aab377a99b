//! Keeps rustls's settings in step with certificates that change.

use std::sync::Mutex;

use rustls::{SupportedProtocolVersion, version};

use super::pem::Pems;
use crate::sys::lock;
use crate::types::Status;

pub(super) type Versions = &'static [&'static SupportedProtocolVersion];

/// Ringcall's own protocol needs TLS 1.3. Some gRPC and HTTP peers have only 1.2.
const FOR_RINGCALL: Versions = &[&version::TLS13];
const FOR_HTTP: Versions = &[&version::TLS13, &version::TLS12];

type Load = Box<dyn Fn() -> Result<Pems, Status> + Send + Sync>;
type Build<C> = Box<dyn Fn(&Pems, Versions) -> Result<C, Status> + Send + Sync>;

/// `C` is rustls's configuration of a client or of a server.
pub(super) struct Reloading<C> {
    load: Load,
    build: Build<C>,
    current: Mutex<Current<C>>,
}

struct Current<C> {
    pems: Pems,
    /// For ringcall's protocol alone, and for HTTP as well.
    configs: [C; 2],
    /// Why newer certificates are not in use, which has been logged.
    problem: Option<String>,
}

impl<C> Current<C> {
    fn new(pems: Pems, build: &Build<C>) -> Result<Self, Status> {
        Ok(Self {
            configs: [build(&pems, FOR_RINGCALL)?, build(&pems, FOR_HTTP)?],
            pems,
            problem: None,
        })
    }
}

impl<C: Clone> Reloading<C> {
    pub(super) fn new(load: Load, build: Build<C>) -> Result<Self, Status> {
        let current = Mutex::new(Current::new(load()?, &build)?);
        Ok(Self {
            load,
            build,
            current,
        })
    }

    /// The settings for a new connection.
    pub(super) fn config(&self, for_http: bool) -> C {
        // Loading is under the lock, so that an older reading never replaces a newer one.
        let mut current = lock(&self.current);
        let changed = (self.load)().map(|pems| (pems != current.pems).then_some(pems));
        let newer = |pems: Option<Pems>| pems.map(|it| Current::new(it, &self.build)).transpose();
        match changed.and_then(newer) {
            Ok(None) => current.problem = None,
            Ok(Some(newer)) => {
                tracing::info!("reloaded the TLS certificates");
                *current = newer;
            }
            Err(error) if current.problem.as_deref() == Some(error.message()) => {}
            Err(error) => {
                tracing::warn!(%error, "keeping the last sound TLS certificates");
                current.problem = Some(error.message().into());
            }
        }
        current.configs[usize::from(for_http)].clone()
    }
}

impl<C> std::fmt::Debug for Reloading<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reloading").finish_non_exhaustive()
    }
}
