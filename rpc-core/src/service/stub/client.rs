//! The two ends of a stub: encoding its request, and decoding its reply.

use futures_util::StreamExt;

use super::{Encoded, decode, decode_stream, encode, encode_stream};
use crate::memory::Body;
use crate::service::codec::{DecodeOwned, Encode};
use crate::types::{IntoStreamingRequest, Request, Response, Status, Streaming};

type CallResult = Result<Response<Body>, Status>;

/// What a `.proto` stub takes as its stream of `T`: any `Stream` of messages or a [`Streaming`],
/// bare or in a [`Request`]. The compiler infers `Kind`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a stream of `{T}`",
    note = "`ringcall::Streaming::iter` makes one from a list"
)]
pub trait RequestStream<T, Kind>: sealed::Sealed<Kind> {
    /// Wraps the stream if it is bare.
    #[doc(hidden)]
    fn into_request_stream(self) -> Request<Streaming<T>>;
}

mod sealed {
    use super::{IntoStreamingRequest, OfMessages, OfResults, Request, Streaming};

    pub trait Sealed<Kind> {}

    impl<S: IntoStreamingRequest> Sealed<OfMessages> for S {}
    impl<T> Sealed<OfResults> for Streaming<T> {}
    impl<T> Sealed<OfResults> for Request<Streaming<T>> {}
}

/// The `Kind` of a stream of bare messages.
pub enum OfMessages {}

/// The `Kind` of a [`Streaming`], whose items are results.
pub enum OfResults {}

impl<T: 'static, S: IntoStreamingRequest<Message = T, Stream: 'static>> RequestStream<T, OfMessages>
    for S
{
    fn into_request_stream(self) -> Request<Streaming<T>> {
        self.into_streaming_request()
            .map(|stream| Streaming::new(stream.map(Ok)))
    }
}

impl<T> RequestStream<T, OfResults> for Streaming<T> {
    fn into_request_stream(self) -> Request<Self> {
        Request::new(self)
    }
}

impl<T> RequestStream<T, OfResults> for Request<Streaming<T>> {
    fn into_request_stream(self) -> Self {
        self
    }
}

/// Encodes a request of one message.
#[inline(always)]
pub fn send_request<C: Encode<T>, T>(request: Request<T>) -> Encoded {
    let payload = encode::<C, T>(request.get_ref(), "the request").map_err(Status::never_ran)?;
    Ok(request.map(|_| Body::One(payload)))
}

/// Encodes a stream of requests, as it is polled.
pub fn send_stream<C: Encode<T>, T: 'static>(request: Request<Streaming<T>>) -> Encoded {
    Ok(request.map(|stream| Body::Many(encode_stream::<C, T>(stream))))
}

/// Encodes the arguments of a trait's method.
#[inline(always)]
pub fn send_arguments<C: Encode<A>, A: ?Sized>(arguments: &A) -> Encoded {
    let payload = encode::<C, A>(arguments, "the request").map_err(Status::never_ran)?;
    Ok(Request::new(Body::One(payload)))
}

/// Encodes a stream whose first message is the other arguments.
pub fn send_arguments_and_stream<C, A: ?Sized, T: 'static>(
    arguments: &A,
    stream: Streaming<T>,
) -> Encoded
where
    C: Encode<A> + Encode<T>,
{
    let first = encode::<C, A>(arguments, "the request").map_err(Status::never_ran)?;
    Ok(Request::new(Body::Many(
        encode_stream::<C, T>(stream).after(first),
    )))
}

/// Decodes a reply of one message.
#[inline]
pub fn reply<C: DecodeOwned<T>, T>(answer: CallResult) -> Result<Response<T>, Status> {
    let (metadata, body, extensions) = answer?.into_parts();
    let message = decode::<C, T>(body.into_one()?, "the reply")?;
    Ok(Response::from_parts(metadata, message, extensions))
}

/// The end of a one-way call, which has no reply to decode.
#[inline]
pub fn sent(answer: CallResult) -> Result<Response<()>, Status> {
    Ok(answer?.map(drop))
}

/// Decodes a stream of replies, as it is polled.
pub fn replies<C: DecodeOwned<T>, T>(answer: CallResult) -> Result<Response<Streaming<T>>, Status> {
    Ok(answer?.map(|body| decode_stream::<C, T>(body.into_many())))
}
