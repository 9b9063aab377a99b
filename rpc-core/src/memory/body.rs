//! The encoded messages of one side of a call.

use crate::memory::Payload;
use crate::types::{Status, Streaming};

/// One encoded message, or a stream of them. Below the generated code, every call is a
/// `Request<Body>` answered by a `Response<Body>`.
#[derive(Debug)]
pub enum Body {
    /// The only message.
    One(Payload),
    /// A stream of messages.
    Many(Streaming<Payload>),
}

impl Body {
    /// The only message, or an error if this is a stream.
    #[inline]
    pub fn into_one(self) -> Result<Payload, Status> {
        match self {
            Self::One(payload) => Ok(payload),
            Self::Many(_) => Err(Status::internal("expected one message, found a stream")),
        }
    }

    /// The messages as a stream.
    pub fn into_many(self) -> Streaming<Payload> {
        match self {
            Self::One(payload) => Streaming::iter([payload]),
            Self::Many(stream) => stream,
        }
    }
}
