//! tarpc with bincode, `Bytes` payloads, `TCP_NODELAY`, and limits that no call reaches.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use futures_util::StreamExt;
use tarpc::context::Context;
use tarpc::serde_transport;
use tarpc::server::Channel;
use tarpc::tokio_serde::formats::Bincode;
use tarpc::tokio_util::codec::LengthDelimitedCodec;

use crate::contenders::contender::Contender;
use crate::contenders::sockets::{self, Socket};
use crate::job::{Job, Transport, handler};
use crate::pb::Document;
use crate::scenarios;
use crate::scenarios::clients::Client;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    vec![
        Contender::new("tarpc-tcp", Transport::Tcp, serve, scenarios::run::<Stub>),
        Contender::new("tarpc-unix", Transport::Unix, serve, scenarios::run::<Stub>),
    ]
}

const QUEUE: usize = 4096;

#[tarpc::service]
trait Bench {
    async fn echo(data: Bytes) -> Bytes;
    async fn mirror(document: Document) -> Document;
}

#[derive(Clone)]
struct Handler(handler::Handler);

impl Bench for Handler {
    async fn echo(self, _: Context, data: Bytes) -> Bytes {
        self.0.work().await;
        data
    }

    async fn mirror(self, _: Context, document: Document) -> Document {
        document
    }
}

fn transport<In, Out>(
    socket: Socket,
) -> serde_transport::Transport<Socket, In, Out, Bincode<In, Out>>
where
    In: serde::de::DeserializeOwned,
    Out: serde::Serialize,
{
    let framed = LengthDelimitedCodec::builder()
        .max_frame_length(usize::MAX)
        .new_framed(socket);
    serde_transport::new(framed, Bincode::default())
}

fn serve(job: &Job) -> Result<()> {
    let handler = job.load.handler;
    sockets::serve(job, |socket| async move {
        let config = tarpc::server::Config {
            pending_response_buffer: QUEUE,
        };
        let channel = config.channel(transport(socket));
        let calls = channel.execute(Handler(handler).serve());
        // Running a handler in place is faster than spawning it, or than polling many together,
        // but one that waits would hold up the others.
        match handler {
            handler::Handler::Awaits => calls.for_each(async |call| drop(tokio::spawn(call))).await,
            _ => calls.for_each(|call| call).await,
        }
    })
}

#[derive(Clone)]
struct Stub {
    client: BenchClient,
    /// Made once, so that no call pays for reading the clock or the current span.
    context: Context,
}

impl Client for Stub {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        let mut config = tarpc::client::Config::default();
        config.max_in_flight_requests = usize::MAX;
        config.pending_request_buffer = QUEUE;
        let mut context = Context::current();
        context.deadline = Instant::now() + 2 * job.length + Duration::from_secs(60);
        let client = BenchClient::new(config, transport(sockets::connect(job, address).await?));
        Ok(Self {
            client: client.spawn(),
            context,
        })
    }

    async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
        Ok(self.client.echo(self.context, data).await?)
    }

    async fn mirror(&mut self, document: Document) -> Result<Document> {
        Ok(self.client.mirror(self.context, document).await?)
    }
}
