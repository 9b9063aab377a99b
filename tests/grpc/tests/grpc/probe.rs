//! A service that shows what its handlers see, and a server to run it in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};
use ringcall::{
    Bytes, Channel, ChannelBuilder, Code, Compressed, Context, Health, MetadataMap, Server,
    ServerBuilder, Status, Streaming,
};
use tokio::io::DuplexStream;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;

#[ringcall::service]
pub(crate) trait Probe {
    async fn echo(&self, data: Bytes) -> Result<Bytes, Status>;
    async fn zeros(&self, cx: &Context, len: usize) -> Result<Bytes, Status>;
    /// The values of the metadata key `tag`, and then any `String` among the extensions.
    async fn tags(&self, cx: &Context) -> Result<Vec<String>, Status>;
    async fn time_left(&self, cx: &Context) -> Result<Option<Duration>, Status>;
    /// Whether the caller speaks gRPC, and how many certificates it has shown.
    async fn caller(&self, cx: &Context) -> Result<(bool, usize), Status>;
    async fn refuse(&self, number: u32) -> Result<(), u32>;
    /// Waits at the gate.
    async fn wait(&self) -> Result<(), Status>;
    #[rpc(run_to_completion)]
    async fn commit(&self) -> Result<(), Status>;
    /// One message, and then a status with this code and a trailer.
    async fn end_with(&self, code: i32) -> Result<Streaming<u32>, Status>;
    /// Sends blocks without end, and reads nothing.
    async fn flood(&self, unread: Streaming<Bytes>) -> Result<Streaming<Bytes>, Status>;
    async fn count(&self, items: Streaming<u32>) -> Result<usize, Status>;
    async fn panic(&self, in_stream: bool) -> Result<Streaming<u32>, Status>;
    /// Whether the request came compressed.
    async fn unpacked(&self, cx: &Context, data: Bytes) -> Result<bool, Status>;
    /// Fails with a message and details of these lengths.
    async fn complain(&self, message: usize, details: usize) -> Result<(), Status>;
    /// A stream that ends when the server shuts down.
    async fn until_shutdown(&self, cx: &Context) -> Result<Streaming<()>, Status>;
    /// Waits at the gate with `data`.
    async fn keep(&self, data: Bytes) -> Result<(), Status>;
    /// Waits at the gate, and then reads the stream.
    async fn read_later(&self, items: Streaming<Bytes>) -> Result<(), Status>;
    /// Finishes only if the stream ends well.
    #[rpc(run_to_completion)]
    async fn commit_all(&self, items: Streaming<u32>) -> Result<usize, Status>;
    /// A stream that calls `time_left` at `address` when it is polled.
    #[rpc(run_to_completion)]
    async fn ask_time_left(&self, address: String) -> Result<Streaming<Option<Duration>>, Status>;
}

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    Began,
    Finished,
    Dropped,
}

struct Handlers {
    events: mpsc::UnboundedSender<Event>,
    gate: Arc<Semaphore>,
}

/// Reports how a handler ends.
struct Witness(mpsc::UnboundedSender<Event>, Option<Event>);

impl Witness {
    fn finish(mut self) {
        self.1 = Some(Event::Finished);
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.send(self.1.take().unwrap_or(Event::Dropped));
    }
}

impl Handlers {
    fn witness(&self) -> Witness {
        let _ = self.events.send(Event::Began);
        Witness(self.events.clone(), None)
    }
}

impl Probe for Handlers {
    async fn echo(&self, data: Bytes) -> Result<Bytes, Status> {
        Ok(data)
    }

    async fn zeros(&self, cx: &Context, len: usize) -> Result<Bytes, Status> {
        let mut buffer = cx.alloc(len)?;
        buffer.fill(0);
        Ok(buffer.freeze())
    }

    async fn tags(&self, cx: &Context) -> Result<Vec<String>, Status> {
        let tags = cx.metadata().get_all("tag");
        let tags = tags.map(|tag| tag.to_str().unwrap().to_owned());
        Ok(tags.chain(cx.extensions().get().cloned()).collect())
    }

    async fn time_left(&self, cx: &Context) -> Result<Option<Duration>, Status> {
        Ok(cx.deadline().map(|end| end - Instant::now()))
    }

    async fn caller(&self, cx: &Context) -> Result<(bool, usize), Status> {
        let peer = cx.peer().unwrap();
        assert!(peer.remote_addr().unwrap().ip().is_loopback());
        Ok((peer.is_grpc(), peer.certificates().map_or(0, <[_]>::len)))
    }

    async fn refuse(&self, number: u32) -> Result<(), u32> {
        Err(number)
    }

    async fn wait(&self) -> Result<(), Status> {
        let witness = self.witness();
        self.gate.acquire().await.unwrap().forget();
        witness.finish();
        Ok(())
    }

    async fn commit(&self) -> Result<(), Status> {
        self.wait().await
    }

    async fn end_with(&self, code: i32) -> Result<Streaming<u32>, Status> {
        let mut trailers = MetadataMap::new();
        trailers.insert("tag", "last".parse().unwrap());
        let end = Status::with_metadata(code.into(), "", trailers);
        Ok(Streaming::new(stream::iter([Ok(1), Err(end)])))
    }

    async fn flood(&self, unread: Streaming<Bytes>) -> Result<Streaming<Bytes>, Status> {
        let held = (self.witness(), unread);
        Ok(Streaming::new(blocks().inspect(move |_| {
            let _ = &held;
        })))
    }

    async fn count(&self, mut items: Streaming<u32>) -> Result<usize, Status> {
        let (witness, mut count) = (self.witness(), 0);
        while items.message().await?.is_some() {
            count += 1;
        }
        witness.finish();
        Ok(count)
    }

    async fn panic(&self, in_stream: bool) -> Result<Streaming<u32>, Status> {
        assert!(in_stream, "the test asked for this panic");
        let panics = std::iter::from_fn(|| panic!("the test asked for this panic"));
        Ok(Streaming::iter(panics))
    }

    async fn unpacked(&self, cx: &Context, _data: Bytes) -> Result<bool, Status> {
        Ok(cx.extensions().get().is_some_and(Compressed::last_message))
    }

    async fn complain(&self, message: usize, details: usize) -> Result<(), Status> {
        let (message, details) = ("x".repeat(message), vec![7; details].into());
        Err(Status::with_details(Code::Aborted, message, details))
    }

    async fn until_shutdown(&self, cx: &Context) -> Result<Streaming<()>, Status> {
        Ok(Streaming::new(stream::once(cx.shutdown()).map(Ok)))
    }

    async fn keep(&self, _data: Bytes) -> Result<(), Status> {
        self.wait().await
    }

    async fn read_later(&self, mut items: Streaming<Bytes>) -> Result<(), Status> {
        self.wait().await?;
        items.trailers().await.map(drop)
    }

    async fn commit_all(&self, items: Streaming<u32>) -> Result<usize, Status> {
        self.count(items).await
    }

    async fn ask_time_left(&self, address: String) -> Result<Streaming<Option<Duration>>, Status> {
        let next = ProbeClient::connect(address).await?;
        let asked = async move { next.time_left().await };
        Ok(Streaming::new(stream::once(asked)))
    }
}

pub(crate) fn blocks() -> Streaming<Bytes> {
    Streaming::iter(std::iter::repeat(Bytes::from(vec![0; 100_000])))
}

pub(crate) fn silent<T: Send + 'static>() -> Streaming<T> {
    Streaming::new(stream::pending())
}

pub(crate) fn code<T>(result: Result<T, Status>) -> Code {
    result.map_or_else(|status| status.code(), |_| Code::Ok)
}

/// Fails a test that would otherwise hang.
pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    let limited = tokio::time::timeout(Duration::from_secs(60), future);
    limited.await.expect("it took a minute")
}

/// The schemes of ringcall's own protocol and of gRPC.
pub(crate) const SCHEMES: [&str; 2] = ["tcp", "http"];

fn with_probe(
    builder: ServerBuilder,
) -> (
    ServerBuilder,
    mpsc::UnboundedReceiver<Event>,
    Arc<Semaphore>,
) {
    let (sender, events) = mpsc::unbounded_channel();
    let gate = Arc::new(Semaphore::new(0));
    let service = ProbeServer::new(Handlers {
        events: sender,
        gate: gate.clone(),
    });
    (builder.add_service(service).accept_grpc(true), events, gate)
}

/// A running server. Dropping it shuts the server down.
pub(crate) struct Rig {
    pub(crate) place: String,
    pub(crate) health: Health,
    pub(crate) stop: Option<oneshot::Sender<()>>,
    pub(crate) served: JoinHandle<Result<(), Status>>,
    events: mpsc::UnboundedReceiver<Event>,
    gate: Arc<Semaphore>,
}

impl Rig {
    pub(crate) async fn new(builder: ServerBuilder) -> Self {
        Self::at(builder, "127.0.0.1:0").await
    }

    pub(crate) async fn at(builder: ServerBuilder, place: &str) -> Self {
        let (builder, events, gate) = with_probe(builder);
        let server = builder.bind(place).await.unwrap();
        let (stop, stopped) = oneshot::channel();
        Self {
            place: server.local_addr().to_string(),
            health: server.health(),
            stop: Some(stop),
            served: tokio::spawn(server.serve_with_shutdown(stopped)),
            events,
            gate,
        }
    }

    /// A server of streams in memory, which has no place.
    pub(crate) fn on(
        builder: ServerBuilder,
        incoming: impl Stream<Item = DuplexStream> + Send + 'static,
    ) -> Self {
        let (builder, events, gate) = with_probe(builder);
        let ((stop, stopped), incoming) = (oneshot::channel(), incoming.map(Ok::<_, Status>));
        Self {
            place: String::new(),
            health: builder.health(),
            stop: Some(stop),
            served: tokio::spawn(builder.serve_with_incoming_shutdown(incoming, stopped)),
            events,
            gate,
        }
    }

    pub(crate) async fn plain() -> Self {
        Self::new(Server::builder()).await
    }

    pub(crate) fn channel(&self, scheme: &str) -> ChannelBuilder {
        Channel::builder(format!("{scheme}://{}", self.place))
    }

    pub(crate) fn client(&self, scheme: &str) -> ProbeClient {
        self.channel(scheme).lazy().into()
    }

    pub(crate) async fn expect(&mut self, event: Event) {
        assert_eq!(self.next_event().await, event);
    }

    pub(crate) async fn next_event(&mut self) -> Event {
        soon(self.events.recv()).await.unwrap()
    }

    /// Polls `call` until its handler has begun.
    pub(crate) async fn begin(&mut self, call: &mut (impl Future + Unpin)) {
        tokio::select! {
            _ = call => panic!("the call ended"),
            () = self.expect(Event::Began) => {}
        }
    }

    /// Lets one handler through.
    pub(crate) fn open_gate(&self) {
        self.gate.add_permits(1);
    }
}
