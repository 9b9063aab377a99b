//! The hello on a stream that the user has made, which then carries the calls itself.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncWrite, BufReader};

use super::server::Serves;
use super::stream::Peek;
use super::{Accepted, Companion, Duplex, Established, Parameters, Stream, client, server};
use crate::sys::timer::Clock;
use crate::transport::{Options, tcp};
use crate::types::{Address, Peer, Status, Transport};

/// Makes a client's streams.
#[derive(Clone)]
pub(crate) struct Connector(pub(crate) Arc<dyn Fn(&Address) -> Connecting + Send + Sync>);

type Connecting = BoxFuture<'static, Result<Box<dyn Duplex>, Status>>;

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Connector")
    }
}

pub(super) type Custom = BufReader<Box<dyn Duplex>>;

/// Its buffer has room only for the byte that is looked at.
pub(super) fn peekable(stream: Box<dyn Duplex>) -> Custom {
    BufReader::with_capacity(1, stream)
}

impl<S: Duplex> Peek for BufReader<S> {
    const CLOCK: Clock = Clock::Tokio;

    async fn next_byte(&mut self) -> io::Result<Option<u8>> {
        Ok(self.fill_buf().await?.first().copied())
    }

    fn write_last(&mut self, bytes: &[u8]) {
        let cx = &mut Context::from_waker(Waker::noop());
        let _ = Pin::new(&mut *self).poll_write(cx, bytes);
        let _ = Pin::new(self).poll_flush(cx);
    }
}

impl Connector {
    /// A client's end of a new stream, after any TLS handshake.
    pub(super) async fn open(
        &self,
        address: &Address,
        options: &Options,
    ) -> Result<Stream<Custom>, Status> {
        Stream::connect(peekable(self.0(address).await?), &address.place, options).await
    }

    pub(super) async fn connect(
        &self,
        address: &Address,
        parameters: &Parameters,
        options: &Options,
    ) -> Result<Established, Status> {
        if let Some(other) = address.transport.filter(|it| *it != Transport::Tcp) {
            return Err(Status::invalid_argument(format!(
                "a connector's stream carries the calls itself, so they cannot go over {other}"
            )));
        }
        let mut stream = self.open(address, options).await?;
        let (only, health) = (Some(Transport::Tcp), options.health_service.as_deref());
        let agreed = client::negotiate(stream.io(), None, only, parameters, health, |_| Ok(None));
        let agreed = agreed.await.map_err(|error| stream.explain(error))?;
        Ok(Established::over_stream(
            stream,
            [parameters, &agreed.theirs],
        ))
    }
}

pub(super) async fn accept(
    stream: Box<dyn Duplex>,
    parameters: &Parameters,
    options: &Options,
    serves: Serves<'_>,
) -> Result<Accepted, Status> {
    let mut stream = Stream::accept(peekable(stream), options).await?;
    #[cfg(feature = "grpc")]
    if stream.is_http(options).await {
        return super::Http::new(stream).accept(options).await;
    }
    stream.check_for_hello()?;
    let only = Some(Transport::Tcp);
    let agreed = server::negotiate(stream.io(), None, only, parameters, serves, |_, _| Ok(None));
    let agreed = agreed.await?;
    let established = Established::over_stream(stream, [parameters, &agreed.theirs]);
    Ok(Accepted::Ringcall(established, agreed.health_service))
}

impl Established {
    /// A connection whose calls travel in `stream`, in TCP's records.
    pub(super) fn over_stream(
        stream: Stream<impl Peek + 'static>,
        parameters: [&Parameters; 2],
    ) -> Self {
        let peer: Peer = stream.peer(Transport::Tcp);
        let (link, pump) = tcp::pipe(stream.into_duplex());
        Self {
            companion: Some(Companion::Pump(pump.into())),
            ..Self::new(link, peer, parameters)
        }
    }
}
