//! Protocol Buffers, through prost.

use prost::Message;

use super::{Codec, Decode, Encode, Error};
use crate::buffer::{Payload, PayloadWriter, SliceReader};

/// Protocol Buffers, for any `prost::Message`. Large `Bytes` fields travel by reference.
#[derive(Clone, Copy, Debug)]
pub struct Prost;

impl Codec for Prost {
    const NAME: &'static str = "proto";
}

impl<T: Message> Encode<T> for Prost {
    #[inline]
    fn encode(message: &T, writer: &mut PayloadWriter) -> Result<(), Error> {
        Ok(message.encode(writer)?)
    }
}

impl<T: Message + Default> Decode<'_, T> for Prost {
    #[inline]
    fn decode(payload: &mut Payload) -> Result<T, Error> {
        Ok(match payload.pieces() {
            (small, []) => T::decode(SliceReader(small)),
            _ => decode_large(std::mem::take(payload)),
        }?)
    }
}

#[inline(never)]
fn decode_large<T: Message + Default>(payload: Payload) -> Result<T, prost::DecodeError> {
    match payload.as_slice() {
        Some(_) => T::decode(payload.into_bytes()),
        None => T::decode(payload.into_reader()),
    }
}
