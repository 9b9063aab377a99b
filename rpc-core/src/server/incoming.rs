//! Servers over streams that the user accepts.

use futures_core::Stream;
use futures_util::StreamExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::BoxError;

use super::ServerBuilder;
use super::serve::Shared;
use crate::sys::timer::Clock;
use crate::transport::Socket;
use crate::types::Status;

impl ServerBuilder {
    /// Serves each stream that `incoming` yields, until that has ended and they all have. TLS runs
    /// inside the streams, and errors of `incoming` are logged.
    ///
    /// A tokio `TcpStream` is served as one from [`bind`](Self::bind) is. Any other stream carries
    /// the calls itself, keeps time by tokio's clock, which a test may pause, and never spins. So
    /// the runtime needs timers.
    /// [`connect_with_connector`](crate::ChannelBuilder::connect_with_connector) has an example.
    pub async fn serve_with_incoming<S, E>(
        self,
        incoming: impl Stream<Item = Result<S, E>>,
    ) -> Result<(), Status>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        E: Into<BoxError>,
    {
        let never = std::future::pending::<()>();
        self.serve_with_incoming_shutdown(incoming, never).await
    }

    /// The same, [until `signal`](crate::Server::serve_with_shutdown).
    pub async fn serve_with_incoming_shutdown<S, E>(
        mut self,
        incoming: impl Stream<Item = Result<S, E>>,
        signal: impl Future,
    ) -> Result<(), Status>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        E: Into<BoxError>,
    {
        self.prepare()?;
        let sockets = incoming.map(|stream| stream.map(Socket::of).map_err(std::io::Error::other));
        (Shared::new(self, None).serve(sockets, Clock::Tokio, signal)).await
    }
}
