//! Carries calls as gRPC: tonic frames the messages and writes the status, on h2's connections.
//!
//! h2 is used with no HTTP layer in between, because a call must be able to reset its stream at
//! any time, also while flow control holds its messages back.

mod client;
mod header_limit;
mod headers;
mod ping;
mod receive;
mod send;
mod server;

use std::sync::{Arc, Mutex};

use bytes::Buf;
pub(crate) use client::Client;
use h2::Reason;
pub(crate) use headers::{codec, to_metadata};
pub(crate) use ping::ping_setter;
pub(crate) use server::{Exchange, serve};
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

use crate::connection::Settings;
use crate::memory::Payload;
use crate::protocol::Budget;
use crate::sys::lock;
use crate::types::{Code, Counters, Origin, Peer, Status};

/// The bytes that a peer may send on one call before they are read.
const STREAM_WINDOW: u32 = 1 << 20;
const MAX_WINDOW: u32 = i32::MAX as u32;

/// What the calls of one connection share.
struct Shared {
    peer: Peer,
    max_message: usize,
    max_metadata: u32,
    budget: Mutex<Budget>,
    counters: Mutex<Counters>,
}

impl Shared {
    fn new(peer: Peer, settings: &Settings, budget: Budget) -> Arc<Self> {
        Arc::new(Self {
            peer,
            max_message: narrow(settings.parameters.message) as usize,
            max_metadata: narrow(settings.parameters.metadata).max(4096),
            budget: Mutex::new(budget),
            counters: Mutex::default(),
        })
    }

    fn count_call(&self) {
        lock(&self.counters).calls += 1;
    }
}

impl Origin for Shared {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn counters(&self) -> Counters {
        *lock(&self.counters)
    }
}

/// A limit, as far as HTTP/2 and gRPC can state it.
fn narrow(limit: u64) -> u32 {
    limit.try_into().unwrap_or(u32::MAX)
}

/// Bytes that count against a connection's budget until this is dropped.
struct Held {
    shared: Arc<Shared>,
    bytes: usize,
}

impl Held {
    fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: shared.clone(),
            bytes: 0,
        }
    }

    fn add(&mut self, bytes: usize) -> Result<(), Status> {
        lock(&self.shared.budget).charge(bytes)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Hands `bytes` of the charge to `other`, which is of the same connection.
    fn pass(&mut self, bytes: usize, other: &mut Self) {
        self.bytes -= bytes;
        other.bytes += bytes;
    }

    fn release(&mut self, bytes: usize) {
        lock(&self.shared.budget).release(bytes);
        self.bytes -= bytes;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.release(self.bytes);
    }
}

/// tonic's codec for messages that are encoded already.
struct Encoded;

impl Encoder for Encoded {
    type Item = Payload;
    type Error = tonic::Status;

    fn encode(&mut self, message: Payload, out: &mut EncodeBuf<'_>) -> tonic::Result<()> {
        use bytes::BufMut;
        out.reserve(message.len());
        match message.as_slice() {
            Some(bytes) => out.put_slice(bytes),
            None => out.put(message.into_reader()),
        }
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Payload;
    type Error = tonic::Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> tonic::Result<Option<Payload>> {
        Ok(Some(bytes.copy_to_bytes(bytes.remaining()).into()))
    }
}

/// The status of a call that HTTP/2 has ended, with the codes that gRPC gives to resets.
fn broken(error: h2::Error) -> Status {
    let code = match error.reason().filter(|_| error.is_reset()) {
        None | Some(Reason::REFUSED_STREAM) => Code::Unavailable,
        Some(Reason::CANCEL) => Code::Cancelled,
        Some(Reason::ENHANCE_YOUR_CALM) => Code::ResourceExhausted,
        Some(Reason::INADEQUATE_SECURITY) => Code::PermissionDenied,
        Some(_) => Code::Internal,
    };
    Status::new(code, format!("HTTP/2: {error}")).with_source(error)
}

/// The status of a call whose stream has been reset, or has lost its connection.
fn reset(reason: Result<Reason, h2::Error>) -> Status {
    reason.map_or_else(broken, |reason| {
        Status::cancelled(format!("the call's stream was reset: {reason}"))
    })
}
