//! The settings that clients and servers share.

use std::time::Duration;

use crate::connection::Spin;
use crate::transport::{Options, Parameters};
use crate::types::Status;
use crate::types::setting::at_least;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// What this side asks for in the hello.
    pub(crate) parameters: Parameters,
    pub(crate) spin: Spin,
    pub(crate) hello_timeout: Duration,
    pub(crate) transports: Options,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            parameters: Parameters {
                message: 64 << 20,
                metadata: 64 << 10,
                calls: 4096,
                buffered: 1 << 30,
                keepalive_ms: 10_000,
            },
            spin: Spin::default(),
            hello_timeout: Duration::from_secs(10),
            transports: Options::default(),
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<(), Status> {
        let millis = Duration::from_millis;
        at_least("max_message_size", self.parameters.message, 1)?;
        at_least("max_metadata_size", self.parameters.metadata, 4096)?;
        at_least(
            "keepalive",
            millis(self.parameters.keepalive_ms),
            millis(100),
        )?;
        at_least("hello_timeout", self.hello_timeout, millis(1))?;
        Ok(())
    }
}

/// Defines the setters of a builder that has a `settings` field, given its type of TLS settings.
macro_rules! shared_setters {
    ($tls_config:ident) => {
        /// The largest encoded message, in either direction: 64 MiB by default, and at least 1.
        /// The lower of the client's and the server's settings holds. A larger message fails only
        /// its own call.
        pub fn max_message_size(mut self, bytes: usize) -> Self {
            self.settings.parameters.message = bytes as u64;
            self
        }

        /// The largest encoded metadata or status: 64 KiB by default, and at least 4 KiB. The
        /// lower of the client's and the server's settings holds.
        pub fn max_metadata_size(mut self, bytes: usize) -> Self {
            self.settings.parameters.metadata = bytes as u64;
            self
        }

        /// The time within which a peer that is stopped or cut off is found, and its calls fail:
        /// 10 s by default, and at least 100 ms. A slow handler does not count as silence.
        pub fn keepalive(mut self, time: std::time::Duration) -> Self {
            self.settings.parameters.keepalive_ms = time.as_millis().try_into().unwrap_or(u64::MAX);
            self
        }

        /// The time in which a new connection must be ready for calls: 10 s by default, and at
        /// least 1 ms.
        pub fn hello_timeout(mut self, time: std::time::Duration) -> Self {
            self.settings.hello_timeout = time;
            self
        }

        /// How connections wait for their peer: [`Spin::Adaptive`](crate::Spin) by default.
        pub fn spin(mut self, spin: crate::connection::Spin) -> Self {
            self.settings.spin = spin;
            self
        }

        /// Lets every shared-memory peer read all of `pool`, so that its buffers are lent with no
        /// copy. This is for a cache that is served to many local clients.
        pub fn share_pool(mut self, pool: &crate::memory::Pool) -> Self {
            self.settings.transports.shared_pools.push(pool.clone());
            self
        }

        /// Trusts a shared-memory peer even if it has another user or PID namespace: its buffers
        /// are used in place, and it can read all that the connection's `alloc` gives. By default
        /// bytes are copied to and from such a peer. A trusted peer also maps the regions that are
        /// exposed to it, and the kernel then enforces neither their rights nor their end.
        pub fn trust_shared_memory(mut self, trust: bool) -> Self {
            self.settings.transports.trust_shared_memory = trust;
            self
        }

        /// Puts the hello and TCP inside TLS, and keeps calls off every other network transport
        /// that `config` does not allow by name. A peer with no TLS is refused. Fails with
        /// `InvalidArgument` if a certificate, key or name is missing or unusable.
        #[cfg(feature = "tls")]
        pub fn tls_config(
            mut self,
            config: crate::transport::tls::$tls_config,
        ) -> Result<Self, crate::types::Status> {
            self.settings.transports.tls = Some(config.check()?);
            Ok(self)
        }

        /// Settings of the RDMA transport, which needs none.
        pub fn rdma(mut self, options: crate::transport::rdma::RdmaOptions) -> Self {
            self.settings.transports.rdma = options;
            self
        }
    };
}

pub(crate) use shared_setters;
