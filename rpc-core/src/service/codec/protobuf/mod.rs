//! Protocol Buffers, through prost.

pub mod derive;

use prost::Message;

use super::{Codec, Decode, Encode, Error};
use crate::memory::{Payload, PayloadWriter};

/// Protocol Buffers, for any `prost::Message` and for a [`View`](crate::View) of one.
///
/// Large `Bytes` fields travel by reference.
#[derive(Clone, Copy, Debug)]
pub struct Prost;

impl Codec for Prost {
    const NAME: &'static str = "proto";
}

impl<T: Message> Encode<T> for Prost {
    #[inline]
    fn encode(message: &T, writer: &mut PayloadWriter) -> Result<(), Error> {
        // `encode` would first measure the message, to check for room that a writer always has.
        message.encode_raw(writer);
        Ok(())
    }
}

impl<T: Message + Default> Decode<'_, T> for Prost {
    #[inline(always)]
    fn decode(payload: &mut Payload) -> Result<T, Error> {
        Ok(payload.decode_protobuf()?)
    }
}
