//! The two ends of a handler: decoding its request, and encoding its reply.

use std::any::Any;

use futures_core::Stream;

use super::{decode_stream, encode, encode_stream, refusal};
use crate::memory::{Body, Payload};
use crate::service::codec::{Decode, DecodeOwned, Encode};
use crate::types::{Context, Request, Response, Status, Streaming};

/// Takes a request apart.
#[inline]
pub fn split(request: Request<Body>) -> (Context, Body) {
    (request.context, request.message)
}

/// The message of arguments that a stream starts with.
pub async fn first(stream: &mut Streaming<Payload>) -> Result<Payload, Status> {
    let missing = || Status::internal("the stream ended before its arguments").never_ran();
    stream.message().await?.ok_or_else(missing)
}

/// Decodes the message that a handler needs before it can start.
#[inline]
pub fn arguments<'a, C: Decode<'a, T>, T>(
    context: &Context,
    payload: &'a mut Payload,
) -> Result<T, Status> {
    C::decode(payload).map_err(|error| refusal(context.method(), &error))
}

/// Decodes a request of one message.
#[inline]
pub fn request<C: DecodeOwned<T>, T>(request: Request<Body>) -> Result<Request<T>, Status> {
    let (context, body) = split(request);
    let message = arguments::<C, T>(&context, &mut body.into_one()?)?;
    Ok(Request { context, message })
}

/// Decodes a stream of requests, as it is polled.
pub fn requests<C: DecodeOwned<T>, T>(
    request: Request<Body>,
) -> Result<Request<Streaming<T>>, Status> {
    Ok(request.map(|body| decode_stream::<C, T>(body.into_many())))
}

/// Encodes a reply of one message.
#[inline(always)]
pub fn respond<C: Encode<T>, T>(
    outcome: Result<Response<T>, Status>,
) -> Result<Response<Body>, Status> {
    let response = outcome.map_err(has_run)?;
    let payload = encode::<C, T>(response.get_ref(), "the reply")?;
    Ok(response.map(|_| Body::One(payload)))
}

/// Encodes a stream of replies, as it is polled.
pub fn respond_stream<C: Encode<T>, T: 'static>(
    outcome: Result<Response<impl Stream<Item = Result<T, Status>> + Send + 'static>, Status>,
) -> Result<Response<Body>, Status> {
    let response = outcome.map_err(has_run)?;
    Ok(response.map(|stream| Body::Many(encode_stream::<C, T>(streaming(stream)))))
}

/// Wraps the stream unless it is a `Streaming` already, whose trailers wrapping would hide.
fn streaming<T: 'static>(
    stream: impl Stream<Item = Result<T, Status>> + Send + 'static,
) -> Streaming<T> {
    let mut slot = Some(stream);
    let same = (&mut slot as &mut dyn Any)
        .downcast_mut()
        .and_then(Option::take);
    let wrapped = same.or_else(|| slot.map(Streaming::new));
    wrapped.expect("the stream is in one place or the other")
}

/// A handler may pass on the status of another call, which never ran. This one did.
#[cold]
fn has_run(status: Status) -> Status {
    status.with_may_have_run(true)
}
