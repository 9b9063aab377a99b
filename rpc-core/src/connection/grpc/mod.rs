//! Carries calls as gRPC: length-prefixed messages and a status, on h2's connections.
//!
//! h2 is used with no HTTP layer in between, because a call must be able to reset its stream at
//! any time, also while flow control holds its messages back.

mod client;
mod compression;
mod config;
mod convert;
mod exchange;
mod frame_watch;
mod headers;
mod memory;
mod ping;
#[cfg(feature = "http")]
mod plain;
mod receive;
mod send;
mod server;

use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use client::Client;
pub(crate) use config::{Config, grpc_setters};
pub(crate) use exchange::{Exchange, Unread};
use h2::Reason;
pub(crate) use headers::{requested_codec, to_metadata};
use http::Extensions;
use memory::Memory;
pub(crate) use memory::Windows;
pub(crate) use server::{Arrival, Server};
use tokio::sync::Semaphore;

use crate::connection::Settings;
use crate::types::{Code, Compression, CompressionEncoding, Counters, Origin, Peer, Status};

/// A message starts with whether it is compressed, and its length as a big-endian `u32`.
const PREFIX: usize = 5;

/// The most that a peer may send on one call before they are read.
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_WINDOW: u32 = i32::MAX as u32;

/// What the calls of one connection share.
struct Shared {
    peer: Peer,
    max_message: usize,
    max_metadata: u32,
    /// The limit on headers that the peer has announced.
    peer_metadata: u32,
    compression: Option<CompressionEncoding>,
    /// A client has none: it holds only what its own program asked for.
    memory: Option<Memory>,
    /// On a server, a permit for each handler that the connection may have running.
    handlers: Semaphore,
    calls: AtomicU64,
}

impl Shared {
    fn new(peer: Peer, settings: &Settings, config: Config) -> Self {
        Self {
            peer,
            max_message: narrow(settings.parameters.message) as usize,
            max_metadata: narrow(settings.parameters.metadata).max(4096),
            peer_metadata: u32::MAX,
            compression: config.compression,
            memory: None,
            handlers: Semaphore::new(0),
            calls: AtomicU64::new(0),
        }
    }

    fn count_call(&self) {
        self.calls.fetch_add(1, Ordering::Relaxed);
    }

    /// How to compress the messages of a request or response that has these extensions.
    fn compression(&self, extensions: &Extensions) -> Option<Compression> {
        let own = extensions.get().cloned();
        own.or_else(|| self.compression.map(Compression::new))
    }

    /// The status of a call that HTTP/2 has ended, with the codes that gRPC gives to resets.
    fn broken(&self, error: h2::Error) -> Status {
        let cause = format!("HTTP/2: {error}");
        let code = match error.reason().filter(|_| error.is_reset()) {
            None => return (self.peer).lost(Status::unavailable(cause).with_source(error)),
            Some(Reason::REFUSED_STREAM) => Code::Unavailable,
            Some(Reason::CANCEL) => Code::Cancelled,
            Some(Reason::ENHANCE_YOUR_CALM) => Code::ResourceExhausted,
            Some(Reason::INADEQUATE_SECURITY) => Code::PermissionDenied,
            Some(_) => Code::Internal,
        };
        Status::new(code, cause).with_source(error)
    }

    /// The status of a call whose stream has been reset, or has lost its connection.
    fn reset(&self, reason: Result<Reason, h2::Error>) -> Status {
        match reason {
            Ok(reason) => Status::cancelled(format!("the call's stream was reset: {reason}")),
            Err(error) => self.broken(error),
        }
    }
}

impl Origin for Shared {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn counters(&self) -> Counters {
        Counters {
            calls: self.calls.load(Ordering::Relaxed),
            ..Counters::default()
        }
    }
}

/// A limit, as far as HTTP/2 and gRPC can state it.
fn narrow(limit: u64) -> u32 {
    limit.try_into().unwrap_or(u32::MAX)
}
