//! What a channel does about gRPC servers that refuse its calls or its connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use h2::Reason;
use ringcall::{Bytes, Channel, Code, Streaming};
use tokio::net::TcpListener;

use crate::probe::{ProbeClient, Rig, code, soon};

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    (listener, address)
}

/// A server that resets this many streams for `reason`, and answers the others with `NotFound`.
/// Also returns its count of streams.
async fn resetting(resets: usize, reason: Reason) -> (ProbeClient, Arc<AtomicUsize>) {
    let ((listener, address), streams) = (listen().await, Arc::new(AtomicUsize::new(0)));
    let count = streams.clone();
    tokio::spawn(async move {
        let socket = listener.accept().await.unwrap().0;
        socket.set_nodelay(true).unwrap();
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            if count.fetch_add(1, Ordering::Relaxed) < resets {
                respond.send_reset(reason);
                continue;
            }
            let head = http::Response::builder().header("content-type", "application/grpc");
            let head = head.header("grpc-status", "5").body(()).unwrap();
            respond.send_response(head, true).unwrap();
        }
    });
    (Channel::lazy(address).into(), streams)
}

#[tokio::test]
async fn a_plain_channel_sends_only_a_refused_call_again_and_not_for_ever() {
    for (resets, reason, outcome, sent) in [
        (2, Reason::REFUSED_STREAM, Code::NotFound, 3),
        (usize::MAX, Reason::REFUSED_STREAM, Code::Unavailable, 4),
        (1, Reason::INTERNAL_ERROR, Code::Internal, 1),
    ] {
        let (client, streams) = resetting(resets, reason).await;
        assert_eq!(code(soon(client.echo(Bytes::new())).await), outcome);
        assert_eq!(streams.load(Ordering::Relaxed), sent);
    }
}

#[tokio::test]
async fn a_server_that_hangs_up_is_left_alone_for_a_while_and_calls_fail_meanwhile() {
    let (listener, address) = listen().await;
    let accepted = Arc::new(AtomicUsize::new(0));
    let count = accepted.clone();
    tokio::spawn(async move {
        while let Ok(_socket) = listener.accept().await {
            count.fetch_add(1, Ordering::Relaxed);
        }
    });
    let (client, began) = (ProbeClient::from(Channel::lazy(address)), Instant::now());
    for _ in 0..5 {
        let status = soon(client.wait()).await.unwrap_err();
        assert!(status.code() == Code::Unavailable && !status.may_have_run());
    }
    // No two attempts are closer than this.
    let allowed = 1.0 + began.elapsed().div_duration_f64(Duration::from_millis(800));
    let accepted = accepted.load(Ordering::Relaxed);
    assert!(accepted as f64 <= allowed && accepted < 5, "{accepted}");
}

#[tokio::test]
async fn a_caller_with_no_runtime_can_stream_to_a_grpc_server() {
    struct Unpark(std::thread::Thread);
    impl std::task::Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let rig = Rig::plain().await;
    let (client, (done, outcome)) = (rig.client("http"), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let waker = Arc::new(Unpark(std::thread::current())).into();
        let mut cx = std::task::Context::from_waker(&waker);
        let mut call = std::pin::pin!(client.count(Streaming::iter([1, 2, 3])));
        loop {
            match call.as_mut().poll(&mut cx) {
                std::task::Poll::Ready(count) => return done.send(count).unwrap(),
                std::task::Poll::Pending => std::thread::park(),
            }
        }
    });
    assert_eq!(soon(outcome).await.unwrap().unwrap(), 3);
}
