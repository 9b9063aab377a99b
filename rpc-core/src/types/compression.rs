//! Which messages are compressed over gRPC. Ringcall's own protocol never compresses.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Response;

/// A way to compress messages over gRPC. Clients and servers accept all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CompressionEncoding {
    /// gzip, which nearly every gRPC peer accepts.
    Gzip,
    /// Deflate in zlib's format.
    Deflate,
    /// Zstandard.
    Zstd,
}

/// In the extensions of a request or response that is to be sent, how its messages are compressed
/// over gRPC. It takes the place of any `send_compressed`. Clones are the same switch.
///
/// ```
/// use ringcall::{Compression, CompressionEncoding, Request};
///
/// let mut request = Request::new("a message");
/// request.extensions_mut().insert(Compression::new(CompressionEncoding::Zstd));
/// ```
#[derive(Clone, Debug)]
pub struct Compression {
    pub(crate) encoding: CompressionEncoding,
    enabled: Arc<AtomicBool>,
}

impl Compression {
    /// Compresses every message with `encoding`. A server does so only if its client accepts that.
    pub fn new(encoding: CompressionEncoding) -> Self {
        let enabled = Arc::new(true.into());
        Self { encoding, enabled }
    }

    /// Turns compression off or on for the messages that a stream yields from now on. Turn it off
    /// for a message that holds a secret beside text from an attacker.
    pub fn set_enabled(&self, enabled: bool) {
        self.enabled.store(enabled, Ordering::Relaxed);
    }

    /// Whether the next message is compressed.
    pub fn is_enabled(&self) -> bool {
        self.enabled.load(Ordering::Relaxed)
    }
}

/// In the extensions of a request or response that came over gRPC, if its sender named an encoding.
///
/// ```
/// fn was_compressed<T>(request: &ringcall::Request<T>) -> bool {
///     let compressed = request.extensions().get::<ringcall::Compressed>();
///     compressed.is_some_and(|compressed| compressed.last_message())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Compressed(pub(crate) Compression);

impl Compressed {
    /// The encoding that the sender named.
    pub fn encoding(&self) -> CompressionEncoding {
        self.0.encoding
    }

    /// Whether the message that was read last came compressed.
    pub fn last_message(&self) -> bool {
        self.0.is_enabled()
    }
}

/// In a request's extensions, the size up to which its replies are read and decompressed.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "grpc"), expect(dead_code))]
pub(crate) struct DecodingLimit(pub(crate) usize);

impl<T> Response<T> {
    /// Sends this response's messages as they are, despite any `send_compressed`.
    pub fn disable_compression(&mut self) {
        let off = Compression::new(CompressionEncoding::Gzip);
        off.set_enabled(false);
        self.extensions.insert(off);
    }
}
