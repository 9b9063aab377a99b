//! MessagePack for serde types.
//!
//! rmp-serde cannot serve here. It reads `Some(None)` as `None` and a tuple as a struct, does not
//! limit the nesting of enums, and reads only from one piece of memory.
//!
//! The format is "human readable" to serde, so that an address or a UUID is text. serde's buffer
//! for tagged enums and flattened structs always is, and could not read their compact forms.

mod de;
mod input;
mod numbers;
mod reading;
#[cfg(test)]
mod round_trips;
mod ser;
#[cfg(test)]
mod tests;
mod usual;
mod visitors;

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Codec, Decode, Encode, Error, MAX_DEPTH};
use crate::memory::{Payload, PayloadWriter};

/// The extension type of a nil inside `Some`. Its one byte counts the `Some`s.
const EXT_SOME: i8 = 0;
/// The extension types of integers beyond 64 bits: 16 big-endian bytes.
const EXT_U128: i8 = 1;
const EXT_I128: i8 = 2;
/// The extension type of a `Vec<u8>` or a `&[u8]`. It cannot be bin: to serde it is a sequence, and
/// in a flattened struct or a tagged enum serde asks what a value is before it knows what it wants.
const EXT_OCTETS: i8 = 3;
/// The extension types of JSON's number and string, from a sender that does not know the type.
const EXT_NUMERAL: i8 = 4;
const EXT_QUOTED: i8 = 5;

/// How many `Some`s and newtypes may be around a value. As in JSON, they add nothing to its depth.
const MAX_WRAPPERS: usize = u8::MAX as usize;

/// MessagePack with named fields and variants, for any serde type.
///
/// Large `Bytes` travel by reference wherever they are in the message, and `&str` and `&[u8]`
/// borrow from it.
#[derive(Clone, Copy, Debug)]
pub struct MessagePack;

impl Codec for MessagePack {
    const NAME: &'static str = "msgpack";
}

impl<T: Serialize + ?Sized> Encode<T> for MessagePack {
    #[inline]
    fn encode(message: &T, writer: &mut PayloadWriter) -> Result<(), Error> {
        Ok(ser::message(message, writer)?)
    }
}

impl<'a, T: Deserialize<'a>> Decode<'a, T> for MessagePack {
    #[inline]
    fn decode(payload: &'a mut Payload) -> Result<T, Error> {
        Ok(de::Deserializer::new(input::Input::new(payload)).message()?)
    }
}

/// What is wrong with a message, and where. It is boxed to keep results small.
#[derive(Debug)]
struct Fault(Box<Details>);

#[derive(Debug)]
struct Details {
    cause: String,
    /// The names of the fields that lead to it, innermost first.
    fields: Vec<String>,
}

impl Fault {
    #[cold]
    fn new(cause: impl fmt::Display) -> Self {
        reading::count_fault();
        Self(Box::new(Details {
            cause: cause.to_string(),
            fields: Vec::new(),
        }))
    }

    #[cold]
    fn too_deep() -> Self {
        Self::new(format_args!("values nest more than {MAX_DEPTH} deep"))
    }

    #[cold]
    fn too_wrapped() -> Self {
        Self::new(format_args!(
            "options and newtypes nest more than {MAX_WRAPPERS} deep"
        ))
    }

    #[cold]
    fn within(mut self, field: &str) -> Self {
        const SHOWN: usize = 4;
        if !field.is_empty() && self.0.fields.len() < SHOWN {
            self.0.fields.push(field.to_owned());
        }
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.cause)?;
        self.0
            .fields
            .iter()
            .try_for_each(|field| write!(f, ", in `{field}`"))
    }
}

impl std::error::Error for Fault {}

impl serde::ser::Error for Fault {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::new(cause)
    }
}

impl serde::de::Error for Fault {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Self::new(cause)
    }
}
