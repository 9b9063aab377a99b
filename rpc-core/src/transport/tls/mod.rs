//! TLS through rustls, on the hello, on TCP and on HTTP.

mod config;
mod error;
mod pem;
mod reload;
mod session;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use config::{ClientTlsConfig, ServerTlsConfig};
pub(super) use error::explain;
pub use pem::{Certificate, Identity};
use reload::Reloading;
pub use rustls::pki_types::CertificateDer;
use rustls::pki_types::ServerName;
pub(super) use session::Session;
use tokio::io::AsyncWriteExt;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::Options;
use super::handshake::Duplex;
use crate::types::{Chain, Place, Status, Transport};

/// The names of protocols in the handshake (ALPN).
pub(super) const RINGCALL: &[u8] = b"ringcall";
const HTTP2: &[u8] = b"h2";
const HTTP1: &[u8] = b"http/1.1";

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
    Client(
        Arc<Reloading<rustls::ClientConfig>>,
        Option<ServerName<'static>>,
    ),
    Server(Arc<Reloading<rustls::ServerConfig>>),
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

    fn server_config(&self, options: &Options) -> rustls::ServerConfig {
        let Role::Server(configs) = &self.role else {
            unreachable!("a server's builder takes only a server's settings");
        };
        let mut config = configs.config(options.http2);
        let offered = [
            (RINGCALL, true),
            (HTTP2, options.http2),
            (HTTP1, options.http1),
        ];
        let offered = offered.into_iter().filter(|(_, is_taken)| *is_taken);
        config.alpn_protocols = offered.map(|(protocol, _)| protocol.into()).collect();
        config
    }

    /// Runs a server's side of the handshake.
    pub(super) async fn accept<S: Duplex>(
        &self,
        socket: S,
        options: &Options,
    ) -> Result<TlsStream<S>, Status> {
        let acceptor = TlsAcceptor::from(Arc::new(self.server_config(options)));
        let stream = acceptor.accept(socket).await;
        Ok(stream.map_err(error::in_handshake)?.into())
    }

    /// Sends a client's first message, and returns the rest of its handshake. In between, the
    /// caller can look whether the answer is TLS at all.
    pub(super) async fn greet<S: Duplex>(
        &self,
        socket: S,
        place: &Place,
        for_grpc: bool,
    ) -> Result<Greeted<S>, Status> {
        let Role::Client(configs, name) = &self.role else {
            unreachable!("a client's builder takes only a client's settings");
        };
        let name = name.clone().map_or_else(|| name_in(place), Ok)?;
        let mut config = configs.config(for_grpc);
        config.alpn_protocols = vec![if for_grpc { HTTP2 } else { RINGCALL }.into()];
        let connector = TlsConnector::from(Arc::new(config));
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

/// Fails unless `stream` may carry ringcall's own protocol.
pub(super) fn check_version<S>(stream: &TlsStream<S>) -> Result<(), Status> {
    match stream.get_ref().1.protocol_version() {
        Some(rustls::ProtocolVersion::TLSv1_3) => Ok(()),
        _ => Err(Status::unavailable("ringcall's own protocol needs TLS 1.3")),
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
