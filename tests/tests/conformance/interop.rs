//! Stubs that `build.rs` makes from gRPC's own `grpc/testing/test.proto`, run through the cases
//! of gRPC's interoperability tests.

use futures_util::{StreamExt, TryStreamExt, stream};
use ringcall::{Code, Request, Response, Status, Streaming};

use crate::harness::{Route, failure};

#[allow(missing_docs, unreachable_pub, dead_code)]
mod pb {
    ringcall::include_proto!("grpc.testing");
}

use pb::test_service_client::TestServiceClient;
use pb::test_service_server::{TestService, TestServiceServer};
use pb::unimplemented_service_client::UnimplementedServiceClient;
use pb::{
    Empty, Payload, ResponseParameters, SimpleRequest, SimpleResponse, StreamingInputCallRequest,
    StreamingInputCallResponse, StreamingOutputCallRequest, StreamingOutputCallResponse,
};

on_any_transport!(grpc_test_service_serves_all_four_kinds_of_call);

type Reply<T> = Result<Response<T>, Status>;
type Outputs = Streaming<StreamingOutputCallResponse>;

fn zeros(size: i32) -> Option<Payload> {
    Some(Payload {
        body: vec![0; size as usize].into(),
        ..Payload::default()
    })
}

fn outputs(request: StreamingOutputCallRequest) -> Outputs {
    let sizes = request.response_parameters.into_iter();
    Streaming::iter(sizes.map(|wanted| StreamingOutputCallResponse {
        payload: zeros(wanted.size),
    }))
}

struct Interop;

impl TestService for Interop {
    type StreamingOutputCallStream = Outputs;
    type FullDuplexCallStream = Outputs;
    type HalfDuplexCallStream = Outputs;

    async fn empty_call(&self, _: Request<Empty>) -> Reply<Empty> {
        Ok(Empty {}.into())
    }

    async fn unary_call(&self, request: Request<SimpleRequest>) -> Reply<SimpleResponse> {
        Ok(Response::new(SimpleResponse {
            payload: zeros(request.get_ref().response_size),
            ..SimpleResponse::default()
        }))
    }

    async fn cacheable_unary_call(&self, request: Request<SimpleRequest>) -> Reply<SimpleResponse> {
        self.unary_call(request).await
    }

    async fn streaming_output_call(
        &self,
        request: Request<StreamingOutputCallRequest>,
    ) -> Reply<Outputs> {
        Ok(Response::new(outputs(request.into_inner())))
    }

    async fn streaming_input_call(
        &self,
        request: Request<Streaming<StreamingInputCallRequest>>,
    ) -> Reply<StreamingInputCallResponse> {
        let mut inputs = request.into_inner();
        let mut reply = StreamingInputCallResponse::default();
        while let Some(input) = inputs.message().await? {
            reply.aggregated_payload_size += input.payload.unwrap_or_default().body.len() as i32;
        }
        Ok(reply.into())
    }

    async fn full_duplex_call(
        &self,
        request: Request<Streaming<StreamingOutputCallRequest>>,
    ) -> Reply<Outputs> {
        let replies = request.into_inner().map_ok(outputs).try_flatten();
        Ok(Response::new(Streaming::new(replies)))
    }

    async fn half_duplex_call(
        &self,
        request: Request<Streaming<StreamingOutputCallRequest>>,
    ) -> Reply<Outputs> {
        let all: Vec<_> = request.into_inner().try_collect().await?;
        let replies = stream::iter(all).flat_map(outputs);
        Ok(Response::new(Streaming::new(replies)))
    }

    async fn unimplemented_call(&self, _: Request<Empty>) -> Reply<Empty> {
        Err(Status::unimplemented("as the service asks"))
    }
}

async fn grpc_test_service_serves_all_four_kinds_of_call(route: Route) {
    const SENT: [i32; 4] = [27182, 8, 1828, 45904];
    const WANTED: [i32; 4] = [31415, 9, 2653, 58979];
    let service = TestServiceServer::new(Interop);
    let server = route.local(|server| server.add_service(service)).await;
    let channel = crate::harness::connect(&server.address).await.unwrap();
    assert_eq!(channel.peer().unwrap().transport(), route.transport());
    let client = TestServiceClient::from(channel.clone());

    client.empty_call(Empty {}).await.unwrap();
    let large = SimpleRequest {
        response_size: 314159,
        payload: zeros(271828),
        ..SimpleRequest::default()
    };
    let reply = client.unary_call(large).await.unwrap().into_inner();
    assert!(reply.payload == zeros(314159));

    let inputs = stream::iter(SENT).map(|size| StreamingInputCallRequest {
        payload: zeros(size),
        ..StreamingInputCallRequest::default()
    });
    let reply = client.streaming_input_call(inputs).await.unwrap();
    assert_eq!(reply.get_ref().aggregated_payload_size, 74922);

    let asking_for = |sizes: &[i32]| {
        let wanted = sizes.iter().map(|&size| ResponseParameters {
            size,
            ..ResponseParameters::default()
        });
        StreamingOutputCallRequest {
            response_parameters: wanted.collect(),
            ..StreamingOutputCallRequest::default()
        }
    };
    let one_by_one = || stream::iter(WANTED.map(|size| asking_for(&[size])));
    for response in [
        client.streaming_output_call(asking_for(&WANTED)).await,
        client.full_duplex_call(one_by_one()).await,
        client.half_duplex_call(one_by_one()).await,
    ] {
        let payloads = response.unwrap().into_inner().map_ok(|reply| reply.payload);
        let payloads: Vec<_> = payloads.try_collect().await.unwrap();
        assert!(payloads == WANTED.map(zeros));
    }

    let absent = UnimplementedServiceClient::from(channel);
    let outcome = absent.unimplemented_call(Empty {}).await;
    failure(outcome, Code::Unimplemented);
}
