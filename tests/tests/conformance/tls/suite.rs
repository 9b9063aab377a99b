//! Runs the other modules' tests over TCP inside mutual TLS, as their `tls` instantiation.

use ringcall_test_support::{assert_passed, rerun};
use ringcall_tests::tls::{NAME, SWITCH, shared_secret};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::mock::Socket;

/// Runs the calling test in a copy of this process that has TLS switched on.
pub(crate) fn run(test: impl Future<Output = ()>) {
    match rerun(&[]) {
        Some(mut copy) => assert_passed(&copy.env(SWITCH, shared_secret()).output().unwrap()),
        None => crate::harness::run(test),
    }
}

/// Takes a mock client through the handshake, if TLS is switched on and the server waits for it.
pub(crate) async fn secure(socket: Box<dyn Socket>) -> Box<dyn Socket> {
    let Ok(pem) = std::env::var(SWITCH) else {
        return socket;
    };
    let cert = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(cert.clone()).unwrap();
    #[allow(deprecated, reason = "it is the provider that ringcall uses")]
    let provider = tokio_rustls::rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots);
    let config = config.with_client_auth_cert(vec![cert], key).unwrap();
    let connector = TlsConnector::from(std::sync::Arc::new(config));
    let handshake = connector.connect(NAME.try_into().unwrap(), socket);
    match handshake.into_fallible().await {
        Ok(stream) => Box::new(stream),
        Err((_, closed)) => closed,
    }
}
