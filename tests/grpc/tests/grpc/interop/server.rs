//! The server of the interoperability cases.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use ringcall::{
    Code, Compressed, Compression, CompressionEncoding, Extensions, MetadataMap, Request, Response,
    Status, Streaming,
};

use super::pb::{self, Empty, StreamingOutputCallRequest as Ask};
use super::{INITIAL, TIME_LEFT, TRAILING, zeros};

pub(super) struct Handlers;

type Answer<T> = Result<Response<T>, Status>;
type Replies = Streaming<pb::StreamingOutputCallResponse>;

/// The headers and the trailers that `request` asks for.
fn echo_metadata<T>(request: &Request<T>) -> (MetadataMap, MetadataMap) {
    let (mut head, mut trailers) = (MetadataMap::new(), MetadataMap::new());
    if let Some(value) = request.metadata().get(INITIAL) {
        head.insert(INITIAL, value.clone());
    }
    if let Some(deadline) = request.context().deadline() {
        let left = (deadline - Instant::now()).as_secs().to_string();
        head.insert(TIME_LEFT, left.parse().unwrap());
    }
    if let Some(value) = request.metadata().get_bin(TRAILING) {
        trailers.insert_bin(TRAILING, value.clone());
    }
    (head, trailers)
}

fn echo_status(status: Option<pb::EchoStatus>, details: Option<pb::Payload>) -> Result<(), Status> {
    status.map_or(Ok(()), |pb::EchoStatus { code, message }| {
        let details = details.unwrap_or_default().body;
        Err(Status::with_details(code.into(), message, details))
    })
}

fn is_set(flag: Option<pb::BoolValue>) -> bool {
    flag.is_some_and(|flag| flag.value)
}

fn check_compressed(
    expected: Option<pb::BoolValue>,
    extensions: &Extensions,
) -> Result<(), Status> {
    match extensions.get().is_some_and(Compressed::last_message) == is_set(expected) {
        true => Ok(()),
        false => Err(Status::invalid_argument("not compressed as expected")),
    }
}

fn replies(ask: Ask, switch: Compression) -> Result<Replies, Status> {
    echo_status(ask.response_status, ask.payload)?;
    let sizes = ask.response_parameters.into_iter();
    Ok(Streaming::iter(sizes.map(move |wanted| {
        switch.set_enabled(is_set(wanted.compressed));
        let payload = zeros(wanted.size);
        pb::StreamingOutputCallResponse { payload }
    })))
}

fn gzip() -> Compression {
    Compression::new(CompressionEncoding::Gzip)
}

fn unimplemented<T>() -> Answer<T> {
    Err(Status::unimplemented("no case needs it"))
}

impl pb::test_service_server::TestService for Handlers {
    type StreamingOutputCallStream = Replies;
    type FullDuplexCallStream = Replies;
    type HalfDuplexCallStream = Replies;

    async fn empty_call(&self, _: Request<Empty>) -> Answer<Empty> {
        Ok(Response::new(Empty {}))
    }

    async fn unary_call(&self, request: Request<pb::SimpleRequest>) -> Answer<pb::SimpleResponse> {
        let (mut metadata, trailers) = echo_metadata(&request);
        if let Some(value) = trailers.get_bin(TRAILING) {
            metadata.insert_bin(TRAILING, value.clone());
            metadata.mark_trailing(TRAILING);
        }
        check_compressed(request.get_ref().expect_compressed, request.extensions())?;
        let request = request.into_inner();
        let mut extensions = Extensions::new();
        if is_set(request.response_compressed) {
            extensions.insert(gzip());
        }
        echo_status(request.response_status, request.payload)?;
        let reply = pb::SimpleResponse {
            payload: zeros(request.response_size),
            ..Default::default()
        };
        Ok(Response::from_parts(metadata, reply, extensions))
    }

    async fn streaming_output_call(&self, request: Request<Ask>) -> Answer<Replies> {
        let switch = gzip();
        let mut response = Response::new(replies(request.into_inner(), switch.clone())?);
        response.extensions_mut().insert(switch);
        Ok(response)
    }

    async fn streaming_input_call(
        &self,
        request: Request<Streaming<pb::StreamingInputCallRequest>>,
    ) -> Answer<pb::StreamingInputCallResponse> {
        let (_, extensions, mut requests) = request.into_parts();
        let mut reply = pb::StreamingInputCallResponse::default();
        while let Some(request) = requests.message().await? {
            check_compressed(request.expect_compressed, &extensions)?;
            reply.aggregated_payload_size += request.payload.unwrap_or_default().body.len() as i32;
        }
        Ok(Response::new(reply))
    }

    async fn full_duplex_call(&self, request: Request<Streaming<Ask>>) -> Answer<Replies> {
        let (head, trailers) = echo_metadata(&request);
        let end = stream::iter([Err(Status::with_metadata(Code::Ok, "", trailers))]);
        let all = request
            .into_inner()
            .convert(|ask| replies(ask, gzip()))
            .try_flatten();
        let all = Streaming::new(all.chain(end));
        Ok(Response::from_parts(head, all, Default::default()))
    }

    async fn cacheable_unary_call(
        &self,
        _: Request<pb::SimpleRequest>,
    ) -> Answer<pb::SimpleResponse> {
        unimplemented()
    }

    async fn half_duplex_call(&self, _: Request<Streaming<Ask>>) -> Answer<Replies> {
        unimplemented()
    }

    async fn unimplemented_call(&self, _: Request<Empty>) -> Answer<Empty> {
        unimplemented()
    }
}
