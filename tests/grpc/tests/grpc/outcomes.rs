//! The client reports what became of a call, however the server says it.

use h2::Reason;
use ringcall::{Bytes, Channel, Code, Status, Streaming};
use tokio::net::TcpListener;

use crate::bare::{GRPC, Headers, answering, mock, response};
use crate::probe::{ProbeClient, Rig, SCHEMES, code, silent, soon};

/// A message that holds the number 7.
pub(crate) const SEVEN: &[u8] = b"\0\0\0\0\x01\x07";
const OK: (&str, &str) = ("grpc-status", "0");
const NOT_FOUND: (&str, &str) = ("grpc-status", "5");

/// The replies of a stream, and how it ended.
async fn replies(client: ProbeClient) -> (Vec<u32>, Result<(), Status>) {
    let mut found = Vec::new();
    let read = async {
        let mut replies = client.end_with(0).await?;
        while let Some(reply) = replies.message().await? {
            found.push(reply);
        }
        Ok(())
    };
    let end = soon(read).await;
    (found, end)
}

#[tokio::test]
async fn a_call_whose_requests_fail_may_have_run_whatever_their_error_says() {
    let unsent = ProbeClient::from(Channel::lazy("no address")).tags().await;
    let unsent = unsent.unwrap_err();
    assert!(!unsent.may_have_run());
    for scheme in SCHEMES {
        let mut rig = Rig::plain().await;
        let client = rig.client(scheme);
        let (sender, items) = Streaming::channel(1);
        let mut call = client.count(items);
        rig.begin(&mut call).await;
        sender.fail(unsent.clone()).await;
        assert!(soon(call).await.unwrap_err().may_have_run(), "{scheme}");

        let (sender, items) = Streaming::channel(1);
        let mut replies = client.flood(items).await.unwrap();
        sender.fail(unsent.clone()).await;
        let error = soon(replies.trailers()).await.unwrap_err();
        assert!(error.code() == unsent.code() && error.may_have_run());
    }
}

#[tokio::test]
async fn a_malformed_part_of_a_status_costs_none_of_the_rest() {
    #[rustfmt::skip]
    let cases: [(Headers<'_>, _, _); 4] = [
        (&[NOT_FOUND, ("grpc-message", "d%E9j%E0 vu")], Code::NotFound, "d%E9j%E0 vu"),
        (&[NOT_FOUND, ("grpc-message", "%C3%A9 100%")], Code::NotFound, "é 100%"),
        (&[NOT_FOUND, ("grpc-status-details-bin", "!")], Code::NotFound, "not base64"),
        (&[("grpc-status", "99")], Code::Unknown, "99"),
    ];
    for (end, wanted, text) in cases {
        let client = answering(200, &[GRPC], b"", &[end, &[("tag", "kept")]].concat()).await;
        let error = soon(client.wait()).await.unwrap_err();
        assert_eq!(error.code(), wanted, "{error}");
        assert!(error.message().contains(text), "{error}");
        assert_eq!(error.metadata().get("tag").unwrap(), "kept");
    }
}

#[tokio::test]
async fn the_trailers_status_counts_before_the_headers_and_that_before_the_http_status() {
    let lost = ("grpc-status", "15");
    #[rustfmt::skip]
    let cases: [(_, Headers<'_>, &[u8], Headers<'_>, &[u32], _); 10] = [
        (200, &[GRPC, OK], SEVEN, &[lost], &[7], Code::DataLoss),
        (200, &[GRPC, OK], SEVEN, &[OK], &[7], Code::Ok),
        (200, &[GRPC, OK], SEVEN, &[], &[7], Code::Unknown),
        (200, &[GRPC, NOT_FOUND], SEVEN, &[lost], &[7], Code::DataLoss),
        (200, &[GRPC, NOT_FOUND], SEVEN, &[], &[7], Code::NotFound),
        (503, &[GRPC], b"", &[lost], &[], Code::DataLoss),
        (503, &[GRPC], b"try again later", &[], &[], Code::Unavailable),
        (503, &[NOT_FOUND], b"<p>", &[], &[], Code::NotFound),
        (503, &[OK], b"<p>", &[], &[], Code::Unavailable),
        (401, &[], b"<p>", &[], &[], Code::Unauthenticated),
    ];
    for (status, head, body, end, messages, wanted) in cases {
        let (found, ended) = replies(answering(status, head, body, end).await).await;
        let found = (&found[..], code(ended));
        assert_eq!(found, (messages, wanted), "{status} {head:?} {end:?}");
    }
}

#[tokio::test]
async fn an_http_error_keeps_its_headers() {
    let client = answering(429, &[("retry-after", "3")], b"", &[]).await;
    let error = soon(client.wait()).await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    assert_eq!(error.metadata().get("retry-after").unwrap(), "3");
}

#[tokio::test]
async fn metadata_over_the_limit_never_passes_for_whole() {
    for len in [70_000, 500_000, 1_100_000, 5_000_000] {
        let value = "0".repeat(len);
        let client = answering(200, &[GRPC], SEVEN, &[OK, ("long", &value)]).await;
        let error = replies(client).await.1.unwrap_err();
        assert!(error.message().contains("max_metadata_size"), "{error}");
    }
    let value = "0".repeat(70_000);
    let long = ("long", &*value);
    #[rustfmt::skip]
    let cases: [(Headers<'_>, Headers<'_>, _); 3] = [
        (&[GRPC, long], &[OK], Code::ResourceExhausted),
        (&[GRPC], &[long, OK], Code::ResourceExhausted),
        (&[GRPC], &[long, NOT_FOUND], Code::NotFound),
    ];
    for (head, end, wanted) in cases {
        let error = replies(answering(200, head, SEVEN, end).await).await.1;
        let error = error.unwrap_err();
        assert_eq!(error.code(), wanted, "{error}");
        assert!(error.message().contains("max_metadata_size"), "{error}");
    }
}

#[tokio::test]
async fn a_status_in_headers_that_end_the_stream_is_the_calls() {
    for (status, wanted) in [(OK, Code::Ok), (NOT_FOUND, Code::NotFound)] {
        let head = response(200, &[GRPC, status]);
        let client = mock(move |mut respond| respond.send_response(head.clone(), true)).await;
        assert_eq!(code(replies(client).await.1), wanted);
    }
}

#[tokio::test]
async fn a_reset_has_grpcs_code_and_only_a_refusal_is_safe_to_repeat() {
    for (reason, wanted) in [
        (Reason::REFUSED_STREAM, Code::Unavailable),
        (Reason::NO_ERROR, Code::Internal),
        (Reason::PROTOCOL_ERROR, Code::Internal),
        (Reason::CANCEL, Code::Cancelled),
        (Reason::ENHANCE_YOUR_CALM, Code::ResourceExhausted),
        (Reason::INADEQUATE_SECURITY, Code::PermissionDenied),
    ] {
        let client = mock(move |mut respond| respond.send_reset(reason)).await;
        let unary = soon(client.wait()).await.unwrap_err();
        let streamed = soon(client.count(silent())).await.unwrap_err();
        for error in [unary, streamed] {
            let wanted = (wanted, reason != Reason::REFUSED_STREAM);
            assert_eq!((error.code(), error.may_have_run()), wanted, "{error}");
        }
    }
}

#[tokio::test]
async fn only_the_calls_above_a_goaways_last_stream_are_safe_to_repeat() {
    for reason in [Reason::NO_ERROR, Reason::ENHANCE_YOUR_CALM] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let socket = listener.accept().await.unwrap().0;
            drop(listener);
            let mut builder = h2::server::Builder::new();
            let handshake = builder
                .max_concurrent_streams(1)
                .handshake::<_, Bytes>(socket);
            let mut connection = handshake.await.unwrap();
            let _call = connection.accept().await;
            connection.abrupt_shutdown(reason);
            while connection.accept().await.is_some() {}
        });
        let client = ProbeClient::connect(address).await.unwrap();
        let both = async { tokio::join!(biased; client.wait(), client.wait()) };
        let (accepted, beyond) = soon(both).await;
        for (error, ran) in [(accepted.unwrap_err(), true), (beyond.unwrap_err(), false)] {
            let found = (error.code(), error.may_have_run());
            assert_eq!(found, (Code::Unavailable, ran), "{error}");
        }
    }
}
