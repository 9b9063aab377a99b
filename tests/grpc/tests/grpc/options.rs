//! Middleware, limits and compression for one service or one stub.

use std::time::Duration;

use ringcall::middleware::Next;
use ringcall::{
    Body, Bytes, Channel, Code, Compressed, CompressionEncoding, Context, GrpcMethod, Request,
    Server, Service, Status, Streaming,
};
use tower::ServiceExt;

use crate::probe::{ProbeClient, Rig, SCHEMES, code, silent, soon};

#[ringcall::service]
trait Sizes {
    async fn swap(&self, cx: &Context, data: Bytes, reply: usize) -> Result<Bytes, Status>;
    async fn relay(&self, blocks: Streaming<Bytes>) -> Result<Streaming<Bytes>, Status>;
}

impl Sizes for () {
    async fn swap(&self, _: &Context, _: Bytes, reply: usize) -> Result<Bytes, Status> {
        Ok(zeros(reply))
    }

    async fn relay(&self, blocks: Streaming<Bytes>) -> Result<Streaming<Bytes>, Status> {
        Ok(blocks)
    }
}

fn zeros(len: usize) -> Bytes {
    vec![0; len].into()
}

async fn beside_probe(service: impl Service) -> Rig {
    Rig::new(Server::builder().add_service(service)).await
}

fn tag(value: &'static str) -> impl Fn(Request<()>) -> Result<Request<()>, Status> + Clone {
    move |mut request| {
        request.metadata_mut().append("tag", value.parse()?);
        Ok(request)
    }
}

#[tokio::test]
async fn a_services_interceptor_leaves_other_services_and_health_alone() {
    let check = |request: Request<()>| match request.metadata().contains_key("tag") {
        true => Ok(request),
        false => Err(Status::unauthenticated("no tag")),
    };
    let rig = beside_probe(SizesServer::with_interceptor((), check)).await;
    for scheme in SCHEMES {
        let channel = rig.channel(scheme).lazy();
        let tagged = SizesClient::with_interceptor(channel.clone(), tag("t"));
        tagged.swap(zeros(1), 1).await.unwrap();
        let plain = SizesClient::new(channel.clone()).swap(zeros(1), 1).await;
        assert_eq!(code(plain), Code::Unauthenticated);
        assert!(ProbeClient::new(channel).tags().await.unwrap().is_empty());
        rig.health.set_serving("", false);
        let balanced = Channel::balanced([format!("{scheme}://{}", rig.place)]).connect();
        assert!(
            balanced
                .await
                .unwrap_err()
                .message()
                .contains("not serving")
        );
    }
}

#[tokio::test]
async fn a_stubs_middleware_keeps_state_and_comes_before_its_channels() {
    let layer = |value: &'static str| {
        tower::layer::layer_fn(move |next: Next| {
            next.map_request(move |mut request: Request<Body>| {
                request.metadata_mut().append("tag", value.parse().unwrap());
                request
            })
        })
    };
    let (rig, mut calls) = (Rig::plain().await, 0);
    let numbering = move |mut request: Request<()>| {
        calls += 1;
        let method = request.extensions().get::<GrpcMethod>().unwrap();
        let text = format!("{} {calls}", method.method());
        request.metadata_mut().append("tag", text.parse()?);
        Ok(request)
    };
    let channel = rig
        .channel("tcp")
        .interceptor(tag("a"))
        .layer(layer("b"))
        .lazy();
    let client = ProbeClient::with_interceptor(channel, numbering);
    assert_eq!(client.tags().await.unwrap(), ["tags 1", "a", "b"]);
    let client = client.with_layer(layer("own"));
    assert_eq!(client.tags().await.unwrap(), ["tags 2", "own", "a", "b"]);
}

#[tokio::test]
async fn limits_hold_in_one_direction_for_one_service_or_one_stub() {
    let service = SizesServer::new(()).max_decoding_message_size(1000);
    let limited = beside_probe(service.max_encoding_message_size(5000)).await;
    let open = beside_probe(SizesServer::new(())).await;
    for scheme in SCHEMES {
        let stub = SizesClient::new(open.channel(scheme).lazy()).max_encoding_message_size(10);
        let stub = stub
            .max_encoding_message_size(1000)
            .max_decoding_message_size(5000);
        let plain = SizesClient::new(limited.channel(scheme).lazy());
        for (client, of_requests, of_replies) in [(plain, "de", "en"), (stub, "en", "de")] {
            client.swap(zeros(900), 4900).await.unwrap();
            for (request, reply, prefix) in [(1100, 0, of_requests), (0, 5100, of_replies)] {
                let error = client.swap(zeros(request), reply).await.unwrap_err();
                assert_eq!(error.code(), Code::ResourceExhausted);
                assert!(
                    error.message().contains(&format!("max_{prefix}coding")),
                    "{error}"
                );
            }
            let blocks = Streaming::iter([zeros(900), zeros(1100)]);
            let relayed = async { client.relay(blocks).await?.trailers().await };
            assert_eq!(code(soon(relayed).await), Code::ResourceExhausted);
        }
        limited.client(scheme).echo(zeros(9000)).await.unwrap();
    }
}

#[tokio::test]
async fn a_service_and_a_stub_compress_by_themselves() {
    let service = SizesServer::new(()).accept_compressed(CompressionEncoding::Gzip);
    let rig = beside_probe(service.send_compressed(CompressionEncoding::Zstd)).await;
    let client = rig
        .client("http")
        .send_compressed(CompressionEncoding::Gzip);
    assert!(client.unpacked(zeros(100)).await.unwrap());

    let expect = tower::layer::layer_fn(|next: Next| {
        next.map_response(|response: ringcall::Response<Body>| {
            let compressed = response.extensions().get::<Compressed>().unwrap();
            assert_eq!(compressed.encoding(), CompressionEncoding::Zstd);
            response
        })
    });
    let client = SizesClient::new(rig.channel("http").lazy()).with_layer(expect);
    assert_eq!(client.swap(zeros(0), 100).await.unwrap(), zeros(100));
}

#[tokio::test]
async fn a_channels_timeout_ends_a_wait_for_a_response_and_no_stream() {
    let timeout = Duration::from_millis(500);
    for scheme in SCHEMES {
        let rig = Rig::plain().await;
        let client = ProbeClient::from(
            rig.channel(scheme)
                .timeout(timeout)
                .connect()
                .await
                .unwrap(),
        );
        let mut stream = client.flood(silent()).await.unwrap();
        assert_eq!(code(soon(client.wait()).await), Code::DeadlineExceeded);
        for _ in 0..50 {
            soon(stream.message()).await.unwrap().unwrap();
        }
    }
    let mute = tower::layer::layer_fn(|_| {
        tower::service_fn(|_| std::future::pending::<Result<ringcall::Response<Body>, Status>>())
    });
    let rig = Rig::new(Server::builder().layer(mute)).await;
    let client = ProbeClient::from(rig.channel("tcp").timeout(timeout).lazy());
    assert_eq!(
        code(soon(client.flood(silent())).await),
        Code::DeadlineExceeded
    );
}
