//! TLS 1.3 through rustls, on the hello and on TCP.

mod config;
mod error;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use config::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};
pub(super) use error::explain;
pub use rustls::pki_types::CertificateDer;
use rustls::pki_types::ServerName;
pub(super) use session::Session;
use tokio::io::AsyncWriteExt;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::handshake::Duplex;
use crate::types::{Chain, Place, Status, Transport};

/// Ringcall's name in the handshake (ALPN).
const PROTOCOL: &[u8] = b"ringcall";

/// One builder's checked TLS settings.
#[derive(Clone, Debug)]
pub(crate) struct Tls {
    role: Role,
    /// The transports that may carry calls though TLS does not cover them.
    plain_text: Vec<Transport>,
}

#[derive(Clone, Debug)]
enum Role {
    /// With the name to expect, if it is not the address's.
    Client(Arc<rustls::ClientConfig>, Option<ServerName<'static>>),
    Server(Arc<rustls::ServerConfig>),
}

impl Tls {
    /// Refuses a transport that would put calls on the network unencrypted, unless it is allowed.
    pub(super) fn permit(&self, transport: Transport) -> Result<(), Status> {
        let protected = matches!(transport, Transport::Tcp | Transport::SharedMemory);
        if protected || self.plain_text.contains(&transport) {
            return Ok(());
        }
        Err(Status::unavailable(format!(
            "TLS does not cover {transport}; to use it all the same, set \
             allow_plain_text(Transport::{transport:?}) on both sides"
        )))
    }

    /// Has a server offer `protocol` beside ringcall's, or a client ask for it instead.
    #[cfg(feature = "grpc")]
    pub(super) fn offer(&mut self, protocol: &[u8]) {
        match &mut self.role {
            Role::Client(config, _) => Arc::make_mut(config).alpn_protocols = vec![protocol.into()],
            Role::Server(config) => Arc::make_mut(config).alpn_protocols.push(protocol.into()),
        }
    }

    /// Runs a server's side of the handshake.
    pub(super) async fn accept<S: Duplex>(&self, socket: S) -> Result<TlsStream<S>, Status> {
        let Role::Server(config) = &self.role else {
            unreachable!("a server's builder takes only a server's settings");
        };
        let stream = TlsAcceptor::from(config.clone()).accept(socket).await;
        Ok(stream.map_err(error::in_handshake)?.into())
    }

    /// Sends a client's first message, and returns the rest of its handshake. In between, the
    /// caller can look whether the answer is TLS at all.
    pub(super) async fn greet<S: Duplex>(
        &self,
        socket: S,
        place: &Place,
    ) -> Result<Greeted<S>, Status> {
        let Role::Client(config, name) = &self.role else {
            unreachable!("a client's builder takes only a client's settings");
        };
        let name = name.clone().map_or_else(|| name_in(place), Ok)?;
        let connector = TlsConnector::from(config.clone());
        let mut greeting = Vec::new();
        let mut handshake = connector.connect_with(name, socket, |session| {
            while session.write_tls(&mut greeting).is_ok_and(|sent| sent > 0) {}
        });
        if let Some(socket) = handshake.get_mut() {
            // A server that is full answers and closes without reading, and its answer says more.
            let _ = socket.write_all(&greeting).await;
        }
        Ok(Greeted(handshake))
    }
}

/// A client's handshake that waits for the server's first answer.
pub(super) struct Greeted<S>(tokio_rustls::Connect<S>);

impl<S: Duplex> Greeted<S> {
    pub(super) fn socket(&mut self) -> Option<&mut S> {
        self.0.get_mut()
    }

    pub(super) async fn finish(self) -> Result<TlsStream<S>, Status> {
        Ok(self.0.await.map_err(error::in_handshake)?.into())
    }
}

/// Takes a stream apart.
pub(super) fn split<S>(stream: TlsStream<S>) -> (S, rustls::Connection) {
    match stream {
        TlsStream::Client(stream) => {
            let (socket, tls) = stream.into_inner();
            (socket, tls.into())
        }
        TlsStream::Server(stream) => {
            let (socket, tls) = stream.into_inner();
            (socket, tls.into())
        }
    }
}

/// The name that the certificate of a server at `place` must have.
fn name_in(place: &Place) -> Result<ServerName<'static>, Status> {
    let Place::Network(place) = place else {
        return Err(Status::invalid_argument(
            "a socket file has no name to check the server's certificate against; \
             set one with ClientTlsConfig::domain_name",
        ));
    };
    match place.parse::<std::net::SocketAddr>() {
        Ok(address) => Ok(address.ip().into()),
        Err(_) => config::server_name(place.rsplit_once(':').map_or(place, |(host, _)| host)),
    }
}

/// The certificates that the peer of `stream` has shown.
pub(super) fn peer_chain<S>(stream: &TlsStream<S>) -> Option<Chain> {
    let certificates = stream.get_ref().1.peer_certificates()?;
    Some(Chain(Arc::new(certificates.to_vec())))
}
