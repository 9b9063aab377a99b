//! Messages to and from bytes.
//!
//! A codec is a type that implements [`Codec`], and [`Encode`] and [`Decode`] for the messages
//! that it can carry. `#[ringcall::service(codec = …)]` chooses one.
//!
//! ```
//! use ringcall::bytes::BufMut;
//! use ringcall::codec::{Codec, Decode, Encode, Error};
//! use ringcall::{Payload, PayloadWriter, Status};
//!
//! struct Text;
//!
//! impl Codec for Text {
//!     const NAME: &'static str = "text";
//! }
//!
//! impl Encode<String> for Text {
//!     fn encode(message: &String, writer: &mut PayloadWriter) -> Result<(), Error> {
//!         writer.put_slice(message.as_bytes());
//!         Ok(())
//!     }
//! }
//!
//! impl Decode<'_, String> for Text {
//!     fn decode(payload: &mut Payload) -> Result<String, Error> {
//!         Ok(String::from_utf8(std::mem::take(payload).into_bytes().into())?)
//!     }
//! }
//!
//! #[ringcall::service(codec = Text)]
//! trait Shout {
//!     async fn shout(&self, text: String) -> Result<String, Status>;
//! }
//! ```

#[cfg(feature = "rkyv")]
pub(crate) mod archive;
mod cast;
#[cfg(feature = "rkyv")]
mod fingerprint;
mod msgpack;
pub(crate) mod protobuf;
mod text;
pub(crate) mod view;

#[cfg(feature = "rkyv")]
pub use archive::Rkyv;
#[cfg(feature = "rkyv")]
pub use fingerprint::{Fingerprint, Structure};
pub use msgpack::MessagePack;
pub use protobuf::Prost;
#[cfg(feature = "rkyv")]
pub use ringcall_macros::Fingerprint;

use crate::memory::{Payload, PayloadWriter};

/// How deeply values may nest under [`MessagePack`] and rkyv. It keeps a peer from overflowing the
/// stack. prost has a limit of its own, of 100.
pub const MAX_DEPTH: usize = 128;

/// Why a message could not be encoded or decoded. It fails that one call.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// A format for messages.
pub trait Codec: 'static {
    /// Names the format on the wire. A call between two different codecs is refused.
    const NAME: &'static str;
}

/// A codec that can write a `T`.
#[diagnostic::on_unimplemented(message = "the codec `{Self}` cannot send `{T}`")]
pub trait Encode<T: ?Sized>: Codec {
    /// Appends the message to `writer`.
    fn encode(message: &T, writer: &mut PayloadWriter) -> Result<(), Error>;
}

/// A codec that can read a `T`, which may borrow from its payload for `'a`.
#[diagnostic::on_unimplemented(message = "the codec `{Self}` cannot receive `{T}`")]
pub trait Decode<'a, T>: Codec {
    /// Reads the message. The bytes come from a peer and may be anything. The codec may take the
    /// payload, or rearrange it before borrowing from it.
    fn decode(payload: &'a mut Payload) -> Result<T, Error>;
}

/// A codec that can read a `T` which borrows nothing.
pub trait DecodeOwned<T>: for<'a> Decode<'a, T> {}

impl<T, C: for<'a> Decode<'a, T>> DecodeOwned<T> for C {}
