//! The settings that only gRPC has.

use std::time::Duration;

use crate::types::setting::at_least;
use crate::types::{CompressionEncoding, Status};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Config {
    pub(crate) ping_interval: Option<Duration>,
    pub(crate) compression: Option<CompressionEncoding>,
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), Status> {
        if let Some(interval) = self.ping_interval {
            at_least("grpc_ping_interval", interval, Duration::from_millis(1))?;
        }
        Ok(())
    }
}

/// Defines the setters of a builder that has a `grpc` field.
macro_rules! grpc_setters {
    () => {
        /// Pings a gRPC peer this often, and closes the connection if an answer takes longer than
        /// [`keepalive`](Self::keepalive). It is off by default, because gRPC's servers hang up on
        /// a client that pings more often than they allow. The interval is at least 1 ms.
        pub fn grpc_ping_interval(mut self, interval: std::time::Duration) -> Self {
            self.grpc.ping_interval = Some(interval);
            self
        }

        /// Compresses the messages that go to gRPC peers; a server, only for clients that accept
        /// `encoding`. A stub, a service or [one call](crate::Compression) can choose otherwise.
        pub fn send_compressed(mut self, encoding: crate::types::CompressionEncoding) -> Self {
            self.grpc.compression = Some(encoding);
            self
        }
    };
}

pub(crate) use grpc_setters;
