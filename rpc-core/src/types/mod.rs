//! The vocabulary of a call: its status, metadata, envelopes and streams, and who is called.

mod address;
#[cfg(feature = "tls")]
mod certificates;
mod compression;
mod connection;
mod counters;
pub(crate) mod deadline;
mod envelope;
pub mod metadata;
mod method;
pub(crate) mod nesting;
mod peer;
pub(crate) mod setting;
mod shutdown;
mod status;
mod streaming;

pub use address::Address;
#[cfg(feature = "grpc")]
pub(crate) use address::Grpc;
pub(crate) use address::Place;
#[cfg(feature = "tls")]
pub(crate) use certificates::Chain;
pub(crate) use compression::DecodingLimit;
pub use compression::{Compressed, Compression, CompressionEncoding};
pub use connection::Connection;
pub(crate) use connection::Open;
pub use counters::Counters;
pub(crate) use deadline::deadline_passed;
pub use envelope::{Context, IntoRequest, IntoStreamingRequest, Request, Response};
pub(crate) use envelope::{Expiry, Origin};
pub use metadata::MetadataMap;
pub use method::{Method, Shape};
pub use peer::{Peer, Process, Transport};
pub(crate) use shutdown::Shutdown;
pub(crate) use status::unavailable;
pub use status::{Code, Result, Status};
pub use streaming::{Sender, Streaming};
