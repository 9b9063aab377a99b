//! The certificates that a peer has shown.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;

use super::Request;

/// The certificates that a peer has shown, its own first.
#[derive(Clone)]
pub(crate) struct Chain(pub(crate) Arc<Vec<CertificateDer<'static>>>);

/// Peers are logged, and their certificates would fill the log.
impl std::fmt::Debug for Chain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Chain(of {})", self.0.len())
    }
}

impl<T> Request<T> {
    /// In a handler, the caller's [certificates](crate::Peer::certificates).
    pub fn peer_certs(&self) -> Option<Arc<Vec<CertificateDer<'static>>>> {
        Some(self.context().peer()?.certificates.clone()?.0)
    }
}
