//! A stream whose producer did not finish never passes for a whole one.

use futures_util::FutureExt;
use ringcall::{Code, Sender, Status, Streaming};
use ringcall_tests::journal::Journal;
use ringcall_tests::role::Settings;

use crate::harness::{Route, connect, failure};

on_any_transport!(a_stream_is_whole_only_if_its_producer_finished);

/// What a producer does after its first three items.
#[ringcall::message]
#[derive(Clone, Copy, Debug)]
enum Fate {
    /// The sender of a channel is dropped.
    Hangup,
    /// The same, by a panic.
    Crash,
    /// The same while the channel is full, and another sender lives on.
    CrashBesideAnother,
    /// The future of `fail` is dropped while the channel is full.
    ImpatientFailure,
    /// The producer of `Streaming::produce` returns `Ok`.
    Success,
    /// It returns an error.
    EarlyReturn,
    /// It panics, after its sender has gone.
    Panic,
}

impl Fate {
    const ALL: &[(Self, Option<Code>)] = &[
        (Self::Hangup, None),
        (Self::Crash, Some(Code::Internal)),
        (Self::CrashBesideAnother, Some(Code::Internal)),
        (Self::ImpatientFailure, Some(Code::DataLoss)),
        (Self::Success, None),
        (Self::EarlyReturn, Some(Code::DataLoss)),
        (Self::Panic, Some(Code::Internal)),
    ];

    async fn stream(self) -> Streaming<u8> {
        if let Self::Success | Self::EarlyReturn | Self::Panic = self {
            return Streaming::produce(1, |sender| async move {
                send_three(&sender).await?;
                drop(sender);
                match self {
                    Self::Success => Ok(()),
                    Self::EarlyReturn => Err(Status::data_loss("")),
                    _ => crash(),
                }
            });
        }
        let (sender, stream) = Streaming::channel(3);
        if let Self::CrashBesideAnother = self {
            let other = sender.clone();
            tokio::spawn(async move { other.closed().await });
        }
        let producer = tokio::spawn(async move {
            send_three(&sender).await.unwrap();
            match self {
                Self::Hangup => {}
                Self::ImpatientFailure => _ = sender.fail(Status::data_loss("")).now_or_never(),
                _ => crash(),
            }
        });
        _ = producer.await;
        stream
    }
}

async fn send_three(sender: &Sender<u8>) -> Result<(), Status> {
    for item in 0..3 {
        sender.send(item).await?;
    }
    Ok(())
}

fn crash() -> ! {
    std::panic::resume_unwind(Box::new("the disk is on fire"))
}

#[ringcall::service]
trait Archive {
    async fn download(&self, fate: Fate) -> Result<Streaming<u8>, Status>;
    async fn upload(&self, items: Streaming<u8>) -> Result<usize, Status>;
}

struct Archivist;

impl Archive for Archivist {
    async fn download(&self, fate: Fate) -> Result<Streaming<u8>, Status> {
        Ok(fate.stream().await)
    }

    async fn upload(&self, mut items: Streaming<u8>) -> Result<usize, Status> {
        let mut count = 0;
        while items.message().await?.is_some() {
            count += 1;
        }
        Ok(count)
    }
}

async fn a_stream_is_whole_only_if_its_producer_finished(route: Route) {
    let service = ArchiveServer::new(Archivist);
    let server = route.local(|server| server.add_service(service)).await;
    let archive = ArchiveClient::from(connect(&server.address).await.unwrap());
    for &(fate, code) in Fate::ALL {
        let mut items = archive.download(fate).await.unwrap();
        for item in 0..3 {
            assert_eq!(items.message().await.unwrap(), Some(item), "{fate:?}");
        }
        let end = items.message().await;
        let uploaded = archive.upload(fate.stream().await).await;
        match code {
            None => assert_eq!((end.unwrap(), uploaded.unwrap()), (None, 3)),
            Some(code) => {
                failure(end, code);
                failure(uploaded, code);
            }
        }
    }
}

#[test]
fn a_producer_whose_runtime_stops_fails_its_stream() {
    let mut items = Streaming::produce(3, |sender| async move {
        send_three(&sender).await?;
        std::future::pending().await
    });
    let first = Settings::default().runtime().block_on(items.message());
    assert_eq!(first.unwrap(), Some(0));
    failure(futures_executor::block_on(items.trailers()), Code::Aborted);
}

#[tokio::test]
async fn dropping_a_stream_cancels_its_producer() {
    let journal = Journal::default();
    let tracked = journal.track("producer");
    let mut items = Streaming::produce(3, |sender| async move {
        let _tracked = tracked;
        send_three(&sender).await?;
        std::future::pending().await
    });
    items.message().await.unwrap();
    drop(items);
    journal.wait_for("producer dropped", 1).await;
}
