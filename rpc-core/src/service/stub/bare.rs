//! The one argument of a Prost or rkyv method, which is the message itself and has no name.

use bytes::BufMut;

use super::{Encoded, first, lacking, refusal};
use crate::memory::{Payload, PayloadWriter};
use crate::service::codec::{Decode, Encode, Error, Prost};
#[cfg(feature = "rkyv")]
use crate::service::codec::{Rkyv, archive};
use crate::types::metadata::MetadataValue;
use crate::types::{Context, Method, Status, Streaming};

/// An argument, and whether a server that lacks it may drop it.
pub struct Marked<'a, T>(pub &'a T, pub bool);

/// What a method with no argument decodes. It refuses one that it must not drop.
pub struct NoArgument;

/// Field 19000 with the value 1. Protobuf reserves that number, so every message skips it.
const PROST_IGNORABLE: &[u8] = &[0xc0, 0xa3, 0x09, 0x01];

impl<T> Encode<Marked<'_, T>> for Prost
where
    Self: Encode<T>,
{
    fn encode(argument: &Marked<'_, T>, writer: &mut PayloadWriter) -> Result<(), Error> {
        if argument.1 {
            writer.put_slice(PROST_IGNORABLE);
        }
        <Self as Encode<T>>::encode(argument.0, writer)
    }
}

impl Decode<'_, NoArgument> for Prost {
    /// Protobuf writes nothing for a message that has its default value.
    #[inline]
    fn decode(payload: &mut Payload) -> Result<NoArgument, Error> {
        allow(
            payload.is_empty()
                || (std::mem::take(payload).into_bytes()).starts_with(PROST_IGNORABLE),
        )
    }
}

#[cfg(feature = "rkyv")]
impl<T> Encode<Marked<'_, T>> for Rkyv
where
    Self: Encode<T>,
{
    fn encode(argument: &Marked<'_, T>, writer: &mut PayloadWriter) -> Result<(), Error> {
        <Self as Encode<T>>::encode(argument.0, writer)?;
        if argument.1 {
            writer.put_slice(archive::IGNORABLE);
        }
        Ok(())
    }
}

#[cfg(feature = "rkyv")]
impl Decode<'_, NoArgument> for Rkyv {
    fn decode(payload: &mut Payload) -> Result<NoArgument, Error> {
        allow(archive::is_unit_or_ignorable(payload))
    }
}

#[inline]
fn allow(allowed: bool) -> Result<NoArgument, Error> {
    (allowed.then_some(NoArgument)).ok_or_else(|| lacking(None).into())
}

/// Puts the argument's name, which only the client knows, into a server's refusal of it.
#[cold]
pub fn name_argument(status: Status, method: &Method, name: &str) -> Status {
    let refusal = |name| refusal(Some(method), &lacking(name).into());
    match status.message() == refusal(None).message() {
        true => refusal(Some(name)).with_may_have_run(status.may_have_run()),
        false => status,
    }
}

/// The metadata that says whether a Prost stream starts with an argument. The messages cannot say:
/// a stream with no argument is what a `.proto` service sends, and its first may come at any time.
const LEADS: &str = "ringcall-argument";

/// Says whether the request's stream starts with an argument.
pub fn announce(request: Encoded, leads: bool) -> Encoded {
    let mut request = request?;
    let value = MetadataValue::from_static(if leads { "1" } else { "0" });
    request.metadata_mut().insert(LEADS, value);
    Ok(request)
}

/// Whether the request's stream starts with an argument. A client that does not say is taken to
/// send what is `expected`.
pub fn announced(context: &mut Context, expected: bool) -> bool {
    let said = context.metadata_mut().remove(LEADS);
    said.map_or(expected, |value| value == "1")
}

/// The argument that the stream starts with, or an empty message if none `leads`.
pub async fn first_if(leads: bool, stream: &mut Streaming<Payload>) -> Result<Payload, Status> {
    match leads {
        true => first(stream).await,
        false => Ok(Payload::default()),
    }
}
