//! The client of the interoperability cases.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use ringcall::{
    Bytes, Code, Compressed, Compression, CompressionEncoding, Request, Status, Streaming,
};

use super::pb::test_service_client::TestServiceClient as Client;
use super::pb::unimplemented_service_client::UnimplementedServiceClient;
use super::pb::{self, Empty, StreamingOutputCallRequest as Ask};
use super::{INITIAL, TIME_LEFT, TRAILING, zeros};
use crate::probe::{code, silent};

macro_rules! cases {
    ($($case:ident)*) => {
        /// Python's client has functions of the same names.
        pub(super) const CASES: &[&str] = &[$(stringify!($case)),*];

        pub(super) async fn run_all(client: &Client) {
            $($case(client).await;)*
        }
    };
}

// The last two are not among the published cases. They also show that the connection has lived.
cases! {
    empty_unary large_unary client_streaming server_streaming ping_pong empty_stream custom_metadata
    status_code_and_message special_status_message unimplemented_method unimplemented_service
    cancel_after_begin cancel_after_first_response timeout_on_sleeping_server
    client_compressed_unary server_compressed_unary client_compressed_streaming
    server_compressed_streaming
    deadline status_details
}

const REQUEST_SIZES: [i32; 4] = [27182, 8, 1828, 45904];
const REPLY_SIZES: [i32; 4] = [31415, 9, 2653, 58979];

fn ask(sizes: &[i32], len: i32) -> Ask {
    let wanted = |&size| pb::ResponseParameters {
        size,
        ..Default::default()
    };
    Ask {
        response_parameters: sizes.iter().map(wanted).collect(),
        payload: zeros(len),
        ..Default::default()
    }
}

fn large_request() -> pb::SimpleRequest {
    pb::SimpleRequest {
        response_size: 314159,
        payload: zeros(271828),
        ..Default::default()
    }
}

fn unknown(message: &str) -> Option<pb::EchoStatus> {
    let (code, message) = (Code::Unknown.into(), message.into());
    Some(pb::EchoStatus { code, message })
}

async fn empty_unary(client: &Client) {
    client.empty_call(Empty {}).await.unwrap();
}

async fn large_unary(client: &Client) {
    let reply = client.unary_call(large_request()).await.unwrap();
    assert!(reply.into_inner().payload == zeros(314159));
}

async fn client_streaming(client: &Client) {
    let requests = REQUEST_SIZES.map(|len| pb::StreamingInputCallRequest {
        payload: zeros(len),
        ..Default::default()
    });
    let reply = client.streaming_input_call(Streaming::iter(requests)).await;
    assert_eq!(reply.unwrap().get_ref().aggregated_payload_size, 74922);
}

async fn server_streaming(client: &Client) {
    let replies = client.streaming_output_call(ask(&REPLY_SIZES, 0)).await;
    let payloads = replies.unwrap().into_inner().map_ok(|reply| reply.payload);
    assert!(payloads.try_collect::<Vec<_>>().await.unwrap() == REPLY_SIZES.map(zeros));
}

async fn ping_pong(client: &Client) {
    let (sender, requests) = Streaming::channel(1);
    let mut replies = client.full_duplex_call(requests).await.unwrap();
    for (sent, wanted) in REQUEST_SIZES.into_iter().zip(REPLY_SIZES) {
        sender.send(ask(&[wanted], sent)).await.unwrap();
        let reply = replies.get_mut().message().await.unwrap().unwrap();
        assert!(reply.payload == zeros(wanted));
    }
    drop(sender);
    assert_eq!(replies.get_mut().message().await.unwrap(), None);
}

async fn empty_stream(client: &Client) {
    let mut replies = client.full_duplex_call(Streaming::iter([])).await.unwrap();
    assert_eq!(replies.get_mut().message().await.unwrap(), None);
}

async fn custom_metadata(client: &Client) {
    let (text, bytes) = ("test_initial_metadata_value", [0xab; 3]);
    let unary = client.unary_call(large_request()).metadata(INITIAL, text);
    let unary = unary.metadata(TRAILING, bytes).await.unwrap();
    let duplex = client.full_duplex_call(Streaming::iter([ask(&[314159], 271828)]));
    let duplex = duplex.metadata(INITIAL, text).metadata(TRAILING, bytes);
    let mut duplex = duplex.await.unwrap();
    let trailers = duplex.get_mut().trailers().await.unwrap().unwrap();
    for (head, trailers) in [
        (unary.metadata(), unary.metadata()),
        (duplex.metadata(), &trailers),
    ] {
        assert_eq!(head.get(INITIAL).unwrap(), text);
        assert_eq!(trailers.get_bin(TRAILING).unwrap().as_bytes(), bytes);
    }
}

async fn echoed_status(client: &Client, text: &str, body: Bytes) -> Status {
    let request = pb::SimpleRequest {
        response_status: unknown(text),
        payload: Some(pb::Payload { r#type: 0, body }),
        ..Default::default()
    };
    let status = client.unary_call(request).await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unknown, text));
    status
}

async fn status_code_and_message(client: &Client) {
    let text = "test status message";
    echoed_status(client, text, Bytes::new()).await;
    let requests = Streaming::iter([Ask {
        response_status: unknown(text),
        ..Default::default()
    }]);
    let mut replies = client.full_duplex_call(requests).await.unwrap();
    let status = replies.get_mut().message().await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unknown, text));
}

async fn special_status_message(client: &Client) {
    let text = "\t\ntest with whitespace\r\nand Unicode BMP \u{263a} and non-BMP \u{1f608}\t\n";
    echoed_status(client, text, Bytes::new()).await;
}

async fn unimplemented_method(client: &Client) {
    let reply = client.unimplemented_call(Empty {}).await;
    assert_eq!(code(reply), Code::Unimplemented);
}

async fn unimplemented_service(client: &Client) {
    let absent = UnimplementedServiceClient::new(client.as_ref().clone());
    let reply = absent.unimplemented_call(Empty {}).await;
    assert_eq!(code(reply), Code::Unimplemented);
}

/// A ringcall call is cancelled by dropping it, so there is no status to look at.
async fn cancel_after_begin(client: &Client) {
    let (sender, requests) = Streaming::channel(1);
    let calls = client.as_ref().counters().calls;
    let polled_once = client.streaming_input_call(requests).now_or_never();
    assert!(polled_once.is_none());
    assert_eq!(client.as_ref().counters().calls, calls + 1);
    sender.closed().await;
}

async fn cancel_after_first_response(client: &Client) {
    let (sender, requests) = Streaming::channel(1);
    sender.send(ask(&[31415], 27182)).await.unwrap();
    let call = client.full_duplex_call(requests);
    let mut replies = call.metadata("x-report-end", "yes").await.unwrap();
    let reply = replies.get_mut().message().await.unwrap().unwrap();
    assert!(reply.payload == zeros(31415));
    drop(replies);
    sender.closed().await;
}

async fn timeout_on_sleeping_server(client: &Client) {
    let requests = Streaming::iter([ask(&[], 27182)]).chain(silent());
    let call = client.full_duplex_call(Streaming::new(requests));
    let call = call.timeout(Duration::from_millis(1));
    let first = async { call.await?.into_inner().message().await };
    assert_eq!(code(first.await), Code::DeadlineExceeded);
}

async fn deadline(client: &Client) {
    let call = client.unary_call(pb::SimpleRequest::default());
    let response = call.timeout(Duration::from_secs(1000)).await.unwrap();
    let left = response.metadata().get(TIME_LEFT).unwrap();
    let left: f64 = left.to_str().unwrap().parse().unwrap();
    assert!((900.0..1100.0).contains(&left), "{left}");
}

async fn status_details(client: &Client) {
    let status = echoed_status(client, "with details", b"\x08\x02"[..].into()).await;
    assert_eq!(status.details(), b"\x08\x02");
}

fn flag(value: bool) -> Option<pb::BoolValue> {
    Some(pb::BoolValue { value })
}

fn compressed<T>(message: T, compression: Compression) -> Request<T> {
    let mut request = Request::new(message);
    request.extensions_mut().insert(compression);
    request
}

async fn client_compressed_unary(client: &Client) {
    let expecting = |expected| pb::SimpleRequest {
        expect_compressed: flag(expected),
        ..large_request()
    };
    let probe = client.unary_call(expecting(true)).await;
    assert_eq!(code(probe), Code::InvalidArgument);
    let gzip = compressed(expecting(true), Compression::new(CompressionEncoding::Gzip));
    for request in [gzip, Request::new(expecting(false))] {
        let reply = client.unary_call(request).await.unwrap();
        assert!(reply.into_inner().payload == zeros(314159));
    }
}

async fn server_compressed_unary(client: &Client) {
    for wanted in [true, false] {
        let request = pb::SimpleRequest {
            response_compressed: flag(wanted),
            ..large_request()
        };
        let reply = client.unary_call(request).await.unwrap();
        assert_eq!(
            reply
                .extensions()
                .get()
                .is_some_and(Compressed::last_message),
            wanted
        );
        assert!(reply.into_inner().payload == zeros(314159));
    }
}

async fn client_compressed_streaming(client: &Client) {
    let request = |(expected, len)| pb::StreamingInputCallRequest {
        payload: zeros(len),
        expect_compressed: flag(expected),
    };
    let probe = client.streaming_input_call(Streaming::iter([request((true, 27182))]));
    assert_eq!(code(probe.await), Code::InvalidArgument);
    let compression = Compression::new(CompressionEncoding::Gzip);
    let switch = compression.clone();
    let requests = [(true, 27182), (false, 45904)].into_iter();
    let requests = requests.inspect(move |(on, _)| switch.set_enabled(*on));
    let requests = compressed(Streaming::iter(requests.map(request)), compression);
    let reply = client.streaming_input_call(requests).await.unwrap();
    assert_eq!(reply.into_inner().aggregated_payload_size, 73086);
}

async fn server_compressed_streaming(client: &Client) {
    let mut request = ask(&[31415, 92653], 0);
    request.response_parameters[0].compressed = flag(true);
    request.response_parameters[1].compressed = flag(false);
    let response = client.streaming_output_call(request).await.unwrap();
    let (_, mut replies, extensions) = response.into_parts();
    for (wanted, len) in [(true, 31415), (false, 92653)] {
        assert!(replies.message().await.unwrap().unwrap().payload == zeros(len));
        assert_eq!(
            extensions.get::<Compressed>().unwrap().last_message(),
            wanted
        );
    }
    assert!(replies.message().await.unwrap().is_none());
}
