//! What generated code calls. It is not for direct use, and changes with the generator.

mod bare;
mod client;
mod error;
mod named;
mod server;

pub use bare::*;
pub use client::*;
pub use error::{Aliased, CallError, decode_error, encode_error};
pub use named::*;
pub use server::*;

pub use crate::service::codec::protobuf::derive as prost;
pub use crate::service::codec::view::generated as view;

#[cfg(feature = "rkyv")]
pub use crate::service::codec::archive::{InPlace, RKYV_KEEPS_64_BITS};

use std::fmt::Display;

use crate::memory::{Body, Payload, PayloadWriter};
use crate::service::codec::{self, Codec, DecodeOwned, Encode};
use crate::types::{Method, Request, Shape, Status, Streaming};

type Encoded = Result<Request<Body>, Status>;

/// Includes the code that `ringcall_codegen` generated for a package, as in
/// `include_proto!("greeter.v1")`. The name for files with no package is `"_"`.
#[macro_export]
macro_rules! include_proto {
    ($package:literal) => {
        ::core::include!(::core::concat!(
            ::core::env!("OUT_DIR"),
            "/",
            $package,
            ".rs"
        ));
    };
}

/// Describes a method whose codec is `C`.
pub const fn method<C: Codec>(
    service: &'static str,
    name: &'static str,
    streams_requests: bool,
    streams_replies: bool,
) -> Method {
    Method::new(
        service,
        name,
        Shape::new(streams_requests, streams_replies),
        C::NAME,
    )
}

#[inline(always)]
fn encode<C: Encode<T>, T: ?Sized>(message: &T, what: &str) -> Result<Payload, Status> {
    let mut writer = PayloadWriter::new();
    match C::encode(message, &mut writer) {
        Ok(()) => Ok(writer.finish()),
        Err(error) => Err(failure("encode", &what, &error)),
    }
}

#[inline(always)]
fn decode<C: DecodeOwned<T>, T>(mut payload: Payload, what: &str) -> Result<T, Status> {
    C::decode(&mut payload).map_err(|error| failure("decode", &what, &error))
}

/// gRPC's code for a message that cannot be encoded or decoded is `Internal`.
#[cold]
fn failure(action: &str, what: &dyn Display, error: &codec::Error) -> Status {
    // The text may quote the message, which may be of any size. prost puts the cause at its end.
    const KEPT_AT_EACH_END: usize = 250;
    let mut text = error.to_string();
    let starts = || text.char_indices().map(|(at, _)| at);
    if let (Some(from), Some(to)) = (
        starts().nth(KEPT_AT_EACH_END),
        starts().nth_back(KEPT_AT_EACH_END),
    ) && from < to
    {
        text.replace_range(from..to, " … ");
    }
    Status::internal(format!("cannot {action} {what}: {text}"))
}

/// The failure of a request that cannot be decoded, whose handler therefore never starts.
#[cold]
fn refusal(method: Option<&Method>, error: &codec::Error) -> Status {
    let method = method.map(|method| format!(" of {method}"));
    let what = format!("the request{}", method.unwrap_or_default());
    failure("decode", &what, error).refused_by_stub()
}

/// Why a request is refused if it has an argument that the server would have to drop.
#[cold]
fn lacking(name: Option<&str>) -> String {
    let name = name.map(|name| format!(" `{}`", name.escape_debug()));
    format!(
        "the server lacks the argument{}: use the same version of the trait on both sides",
        name.unwrap_or_default()
    )
}

fn encode_stream<C: Encode<T>, T: 'static>(messages: Streaming<T>) -> Streaming<Payload> {
    messages.convert(|message| encode::<C, T>(&message, "a message of the stream"))
}

/// Decodes each message of a stream. The first that fails ends it.
pub fn decode_stream<C: DecodeOwned<T>, T>(payloads: Streaming<Payload>) -> Streaming<T> {
    payloads.convert(|payload| decode::<C, T>(payload, "a message of the stream"))
}
