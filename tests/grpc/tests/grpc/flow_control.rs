//! A server whose budget is full makes gRPC clients wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::{join_all, select_all};
use ringcall::{Bytes, Code, Server, ServerBuilder, Streaming};

use crate::bare::{GRPC, connect, open, status};
use crate::probe::{Event, Rig, soon};

const MIB: usize = 1 << 20;

/// A server with room for a few of the largest messages.
fn small() -> ServerBuilder {
    Server::builder()
        .max_message_size(MIB + 100)
        .max_buffered_bytes(0)
}

#[tokio::test]
async fn large_requests_wait_for_memory_while_small_ones_pass() {
    let mut rig = Rig::new(small()).await;
    let (client, data) = (rig.client("http"), Bytes::from(vec![0; MIB]));
    let calls = (0..24).map(|_| {
        let (client, data) = (client.clone(), data.clone());
        tokio::spawn(async move { client.keep(data).await })
    });
    let calls: Vec<_> = calls.collect();
    let (mut running, mut finished) = (0, 0);
    while finished < calls.len() {
        if rig.next_event().await == Event::Began {
            running += 1;
            assert!(running <= 8, "{running} MiB are in handlers");
            for _ in 0..5 {
                soon(client.echo(vec![0; 2000].into())).await.unwrap();
            }
            if running == 1 {
                rig.open_gate();
            }
        } else {
            (running, finished) = (running - 1, finished + 1);
            if running > 0 {
                rig.open_gate();
            }
        }
    }
    for call in calls {
        soon(call).await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn uploads_that_no_handler_reads_yet_wait_and_then_finish() {
    let mut rig = Rig::new(small()).await;
    let (client, block) = (rig.client("http"), Bytes::from(vec![0; 100_000]));
    let upload = |_| client.read_later(Streaming::iter(vec![block.clone(); 3]));
    let mut uploads = Box::pin(join_all((0..200).map(upload)));
    for _ in 0..200 {
        rig.begin(&mut uploads).await;
    }
    soon(client.echo(vec![0; MIB].into())).await.unwrap();
    (0..200).for_each(|_| rig.open_gate());
    soon(uploads).await.into_iter().for_each(Result::unwrap);
}

#[tokio::test]
async fn a_message_that_stalls_gives_its_memory_to_another_client() {
    let rig = Rig::new(small()).await;
    let client = connect(&rig).await;
    let start = [&[0][..], &(MIB as u32).to_be_bytes(), &[0; 10]].concat();
    let calls = (0..2).map(|_| open(&client, "/Probe/echo", &[GRPC]));
    let (responses, mut streams): (Vec<_>, Vec<_>) = calls.unzip();
    for stream in &mut streams {
        stream.send_data(start.clone().into(), false).unwrap();
    }
    // The server answers this after it has seen the others.
    soon(open(&client, "/absent", &[GRPC]).0).await.unwrap();
    soon(rig.client("http").echo(vec![0; MIB].into()))
        .await
        .unwrap();
    let (first, ..) = soon(select_all(responses)).await;
    assert_eq!(status(first.unwrap()).await, Code::DeadlineExceeded);
}

#[tokio::test]
async fn handlers_wait_while_a_client_leaves_large_replies_unread() {
    let sent = Arc::new(AtomicUsize::new(0));
    let counter = sent.clone();
    let count = tower::util::MapResponseLayer::new(move |response| {
        counter.fetch_add(1, Ordering::Relaxed);
        response
    });
    let rig = Rig::new(small().layer(count)).await;
    let stuck = connect(&rig).await;
    let ask = |_| {
        let (response, mut stream) = open(&stuck, "/Probe/zeros", &[GRPC]);
        let arguments = b"\0\0\0\0\x0a\x81\xa3len\xce\0\x10\0\0";
        stream.send_data(arguments[..].into(), true).unwrap();
        response
    };
    let first = soon(ask(0)).await.unwrap();
    let others: Vec<_> = (1..30).map(ask).collect();
    soon(open(&stuck, "/absent", &[GRPC]).0).await.unwrap();
    soon(rig.client("http").tags()).await.unwrap();
    assert!(sent.load(Ordering::Relaxed) <= 8, "{sent:?}");

    let read = async |response: http::Response<h2::RecvStream>| {
        let mut body = response.into_body();
        while let Some(data) = body.data().await.transpose().unwrap() {
            body.flow_control().release_capacity(data.len()).unwrap();
        }
        assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
    };
    let others = others
        .into_iter()
        .map(async |it| read(it.await.unwrap()).await);
    soon(async { tokio::join!(read(first), join_all(others)) }).await;
}
