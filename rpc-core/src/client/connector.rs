//! Channels over streams that the user makes.

use std::sync::Arc;

use futures_util::FutureExt;
use http::Uri;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Mutex;
use tower::{BoxError, Service, ServiceExt};

use super::{Channel, ChannelBuilder};
use crate::transport::{Connector, Duplex};
use crate::types::{Address, Place, Status};

impl ChannelBuilder {
    /// Connects now, over a stream that `connector` makes for the address, and so again whenever
    /// that is lost. The address chooses the protocol as usual, and is not looked up. TLS runs
    /// inside the stream.
    ///
    /// Such a channel keeps time by tokio's clock, which a test may pause, so its runtime needs
    /// timers. It never spins.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), ringcall::Status> {
    /// let (near, far) = tokio::io::duplex(4096);
    /// let incoming = futures_util::stream::iter([std::io::Result::Ok(far)]);
    /// tokio::spawn(ringcall::Server::builder().serve_with_incoming(incoming));
    ///
    /// let mut near = Some(near);
    /// let connector = tower::service_fn(move |_| std::future::ready(near.take().ok_or("used")));
    /// let builder = ringcall::Channel::builder("in-memory:0");
    /// let channel = builder.connect_with_connector(connector).await?;
    /// ringcall::inspect::ping(&channel).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn connect_with_connector<C>(self, connector: C) -> Result<Channel, Status>
    where
        C: Service<Uri, Error: Into<BoxError>, Future: Send> + Send + 'static,
        C::Response: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let channel = self.connect_with_connector_lazy(connector);
        channel.balancer.connect().await?;
        Ok(channel)
    }

    /// The same, at the first call.
    pub fn connect_with_connector_lazy<C>(mut self, connector: C) -> Channel
    where
        C: Service<Uri, Error: Into<BoxError>, Future: Send> + Send + 'static,
        C::Response: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let connector = Arc::new(Mutex::new(connector));
        let connect = move |address: &Address| {
            let (connector, uri) = (connector.clone(), uri(address));
            async move {
                let uri = uri?;
                let stream = connector
                    .lock()
                    .await
                    .ready()
                    .await
                    .map_err(failed)?
                    .call(uri);
                Ok(Box::new(stream.await.map_err(failed)?) as Box<dyn Duplex>)
            }
            .boxed()
        };
        self.settings.transports.connector = Some(Connector(Arc::new(connect)));
        self.lazy()
    }
}

/// The address as a connector takes it. A socket file is the path of `unix://localhost`.
fn uri(address: &Address) -> Result<Uri, Status> {
    let text = match &address.place {
        Place::File(path) => format!("unix://localhost{}", std::path::absolute(path)?.display()),
        Place::Network(place) if address.transport.is_none() && address.grpc.is_none() => {
            format!("tcp://{place}")
        }
        Place::Network(_) => address.to_string(),
    };
    let wrong = |error| Status::invalid_argument(format!("a connector takes a URI: {error}"));
    text.parse().map_err(wrong)
}

fn failed(error: impl Into<BoxError>) -> Status {
    let error = error.into();
    Status::unavailable(error.to_string()).with_source(error)
}
