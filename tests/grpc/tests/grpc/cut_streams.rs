//! A stream that is cut short never looks complete to its reader.

use std::task::Poll;

use futures_util::stream;
use h2::Reason;
use ringcall::{Bytes, Status, Streaming};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::bare::{GRPC, NO_ARGUMENTS, open, response};
use crate::outcomes::SEVEN;
use crate::probe::{Event, ProbeClient, Rig, silent, soon};

#[derive(Clone, Copy, Debug)]
enum Cut {
    Reset(Reason),
    Disconnect,
    /// The stream ends after this many bytes of a message.
    Inside(usize),
}

const CUTS: [Cut; 6] = [
    Cut::Reset(Reason::NO_ERROR),
    Cut::Reset(Reason::CANCEL),
    Cut::Reset(Reason::REFUSED_STREAM),
    Cut::Disconnect,
    Cut::Inside(3),
    Cut::Inside(5),
];

#[tokio::test]
async fn a_handler_gets_an_error_from_requests_that_http2_cuts() {
    let mut rig = Rig::plain().await;
    for cut in CUTS {
        let socket = TcpStream::connect(&rig.place).await.unwrap();
        let (client, connection) = h2::client::handshake(socket).await.unwrap();
        let connection = tokio::spawn(connection);
        let (_response, mut stream) = open(&client, "/Probe/commit_all", &[GRPC]);
        let start = [NO_ARGUMENTS, SEVEN].concat();
        stream.send_data(start.into(), false).unwrap();
        rig.expect(Event::Began).await;
        match cut {
            Cut::Reset(reason) => stream.send_reset(reason),
            Cut::Disconnect => connection.abort(),
            Cut::Inside(len) => stream.send_data(SEVEN[..len].into(), true).unwrap(),
        }
        rig.expect(Event::Dropped).await;
    }
}

#[tokio::test]
async fn a_handler_gets_an_error_from_requests_whose_source_fails_or_panics() {
    let mut rig = Rig::plain().await;
    let client = rig.client("http");
    for panics in [false, true] {
        let (fail, failing) = oneshot::channel::<()>();
        let mut call = client.commit_all(Streaming::new(stream::once(async move {
            let _ = failing.await;
            assert!(!panics, "the test asked for this panic");
            Err(Status::cancelled("the source has gone"))
        })));
        rig.begin(&mut call).await;
        drop(fail);
        assert!(soon(call).await.unwrap_err().may_have_run());
        rig.expect(Event::Dropped).await;
    }
}

#[tokio::test]
async fn a_handler_gets_an_error_from_requests_whose_task_is_dropped() {
    let mut rig = Rig::plain().await;
    let other = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build();
    let other = other.unwrap();
    // The task that sends the requests is spawned on the channel's runtime, which stops.
    let client = {
        let _entered = other.enter();
        rig.client("http")
    };
    let (stop, stopped) = oneshot::channel::<()>();
    let thread = std::thread::spawn(move || drop(other.block_on(stopped)));
    client.tags().await.unwrap();
    let mut call = client.commit_all(silent());
    let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
    let polled = std::pin::Pin::new(&mut call).poll(&mut cx);
    assert!(matches!(polled, Poll::Pending));
    rig.expect(Event::Began).await;
    drop(stop);
    thread.join().unwrap();
    rig.expect(Event::Dropped).await;
    assert!(soon(call).await.unwrap_err().may_have_run());
}

#[tokio::test]
async fn a_caller_gets_an_error_from_replies_that_http2_cuts() {
    for cut in CUTS {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let (opened, stream) = oneshot::channel();
        let connection = tokio::spawn(async move {
            let socket = listener.accept().await.unwrap().0;
            let mut connection = h2::server::handshake(socket).await.unwrap();
            let (_request, mut respond) = connection.accept().await.unwrap().unwrap();
            let stream = respond.send_response(response(200, &[GRPC]), false);
            opened.send(stream.unwrap()).unwrap();
            connection.accept().await;
        });
        let client = ProbeClient::connect(address).await.unwrap();
        let mut replies = soon(client.end_with(0)).await.unwrap();
        let mut stream = stream.await.unwrap();
        stream.send_data(Bytes::from(SEVEN), false).unwrap();
        assert_eq!(soon(replies.message()).await.unwrap(), Some(7));
        match cut {
            Cut::Reset(reason) => stream.send_reset(reason),
            Cut::Disconnect => connection.abort(),
            Cut::Inside(len) => {
                stream.send_data(SEVEN[..len].into(), false).unwrap();
                let ok = response(200, &[("grpc-status", "0")]).into_parts().0;
                stream.send_trailers(ok.headers).unwrap();
            }
        }
        let end = soon(replies.message()).await;
        assert!(end.is_err_and(|error| error.may_have_run()), "{cut:?}");
    }
}
