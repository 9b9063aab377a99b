//! What users set, and its conversion into rustls's settings.

use std::fmt::{self, Display};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig, version};

use super::{PROTOCOL, Role, Tls};
use crate::types::{Status, Transport};

/// One certificate or several, in PEM.
#[derive(Clone, Debug)]
pub struct Certificate(Vec<u8>);

impl Certificate {
    /// Takes the text of a PEM file. It is checked by `tls_config`.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Self {
        Self(pem.as_ref().into())
    }

    fn parse(&self, setting: &str) -> Result<Vec<CertificateDer<'static>>, Status> {
        let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.0).collect();
        match parsed {
            Ok(found) if !found.is_empty() => Ok(found),
            Ok(_) => Err(bad(
                setting,
                "it has no BEGIN CERTIFICATE section; pass the text of a PEM file",
            )),
            Err(error) => Err(bad(setting, format_args!("its PEM is damaged: {error}"))),
        }
    }
}

/// A certificate and its private key, with which one side proves who it is.
#[derive(Clone)]
pub struct Identity {
    chain: Certificate,
    key: Vec<u8>,
}

impl Identity {
    /// Takes the text of two PEM files: the certificate, followed by any intermediate ones, and its
    /// unencrypted key (PKCS #8, PKCS #1 or SEC 1). They are checked by `tls_config`.
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self {
            chain: Certificate::from_pem(cert),
            key: key.as_ref().into(),
        }
    }

    /// Gives the chain and the key to one of rustls's builders.
    fn install<T>(
        &self,
        build: impl FnOnce(
            Vec<CertificateDer<'static>>,
            PrivateKeyDer<'static>,
        ) -> Result<T, rustls::Error>,
    ) -> Result<T, Status> {
        let chain = self.chain.parse("identity's certificate")?;
        // The parser's error is left out, because it may quote the key.
        let key = PrivateKeyDer::from_pem_slice(&self.key).map_err(|_| {
            let problem = "it has no sound, unencrypted BEGIN PRIVATE KEY section; \
                           pass the text of a PEM file";
            bad("identity's key", problem)
        })?;
        build(chain, key).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => bad(
                "identity",
                "the key does not belong to the first certificate",
            ),
            rustls::Error::InvalidCertificate(why) => bad("identity's certificate", why),
            error => bad("identity", error),
        })
    }
}

/// Leaves the key out.
impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

/// Defines the setters that both sides have.
macro_rules! common_setters {
    () => {
        /// Settings with nothing set.
        pub fn new() -> Self {
            Self::default()
        }

        /// Who this side is. A server needs one, and so does a client under mutual TLS.
        pub fn identity(mut self, identity: Identity) -> Self {
            self.identity = Some(identity);
            self
        }

        /// Lets calls move to `transport` though TLS does not cover it, so that whoever can tap
        /// that network can read and change them. Both sides must allow it. The hello stays inside
        /// TLS, and TCP is never plain, whatever is allowed.
        pub fn allow_plain_text(mut self, transport: Transport) -> Self {
            self.plain_text.push(transport);
            self
        }
    };
}

/// A server's TLS settings, for [`ServerBuilder::tls_config`](crate::ServerBuilder::tls_config).
///
/// ```no_run
/// use ringcall::{Certificate, Identity, Server, ServerTlsConfig};
/// use std::fs::read;
///
/// let tls = ServerTlsConfig::new()
///     .identity(Identity::from_pem(read("server.pem")?, read("server.key")?))
///     .client_ca_root(Certificate::from_pem(read("ca.pem")?));
/// let builder = Server::builder().tls_config(tls)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ServerTlsConfig {
    identity: Option<Identity>,
    client_roots: Vec<Certificate>,
    client_auth_optional: bool,
    plain_text: Vec<Transport>,
}

impl ServerTlsConfig {
    common_setters!();

    /// Turns on mutual TLS: clients must show a certificate from this CA, or from another that is
    /// added in the same way.
    pub fn client_ca_root(mut self, ca: Certificate) -> Self {
        self.client_roots.push(ca);
        self
    }

    /// Lets in clients that show no certificate too. One that is shown must still be valid.
    pub fn client_auth_optional(mut self, optional: bool) -> Self {
        self.client_auth_optional = optional;
        self
    }

    pub(crate) fn check(self) -> Result<Tls, Status> {
        let identity = self
            .identity
            .ok_or_else(|| bad("identity", "a server needs one, and none is set"))?;
        let verifier = if self.client_roots.is_empty() {
            WebPkiClientVerifier::no_client_auth()
        } else {
            let roots = roots(&self.client_roots, "client_ca_root")?;
            let mut verifier = WebPkiClientVerifier::builder_with_provider(roots, provider());
            if self.client_auth_optional {
                verifier = verifier.allow_unauthenticated();
            }
            verifier.build().map_err(|e| bad("client_ca_root", e))?
        };
        let builder = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&version::TLS13])
            .expect("ring has TLS 1.3")
            .with_client_cert_verifier(verifier);
        let mut config = identity.install(|chain, key| builder.with_single_cert(chain, key))?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        // With no resumption, every connection's certificates are checked afresh.
        config.send_tls13_tickets = 0;
        Ok(Tls {
            role: Role::Server(config.into()),
            plain_text: self.plain_text,
        })
    }
}

/// A client's TLS settings, for [`ChannelBuilder::tls_config`](crate::ChannelBuilder::tls_config).
///
/// ```no_run
/// use ringcall::{Certificate, Channel, ClientTlsConfig};
///
/// let ca = Certificate::from_pem(std::fs::read("ca.pem")?);
/// let tls = ClientTlsConfig::new().ca_certificate(ca);
/// let channel = Channel::builder("store.example:7000").tls_config(tls)?.lazy();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientTlsConfig {
    identity: Option<Identity>,
    roots: Vec<Certificate>,
    domain_name: Option<String>,
    plain_text: Vec<Transport>,
}

impl ClientTlsConfig {
    common_setters!();

    /// Trusts the servers that this CA has signed for. No CA is trusted unless it is added.
    pub fn ca_certificate(self, ca: Certificate) -> Self {
        self.ca_certificates([ca])
    }

    /// The same for several CAs.
    pub fn ca_certificates(mut self, cas: impl IntoIterator<Item = Certificate>) -> Self {
        self.roots.extend(cas);
        self
    }

    /// The name that the server's certificate must have: by default, the host in the address.
    pub fn domain_name(mut self, name: impl Into<String>) -> Self {
        self.domain_name = Some(name.into());
        self
    }

    pub(crate) fn check(self) -> Result<Tls, Status> {
        if self.roots.is_empty() {
            let problem = "none is set, so no server could be trusted";
            return Err(bad("ca_certificate", problem));
        }
        let builder = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&version::TLS13])
            .expect("ring has TLS 1.3")
            .with_root_certificates(roots(&self.roots, "ca_certificate")?);
        let mut config = match self.identity {
            Some(own) => own.install(|chain, key| builder.with_client_auth_cert(chain, key))?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.resumption = rustls::client::Resumption::disabled();
        let name = self.domain_name.as_deref().map(server_name).transpose()?;
        Ok(Tls {
            role: Role::Client(config.into(), name),
            plain_text: self.plain_text,
        })
    }
}

/// Always ring, so that nothing depends on which provider the program has made its default.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is easy to build"
)]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn roots(cas: &[Certificate], setting: &str) -> Result<Arc<RootCertStore>, Status> {
    let mut roots = RootCertStore::empty();
    for pem in cas {
        for ca in pem.parse(setting)? {
            let added = roots.add(ca);
            added.map_err(|_| bad(setting, "a section of its PEM is no X.509 certificate"))?;
        }
    }
    Ok(roots.into())
}

pub(super) fn server_name(name: &str) -> Result<ServerName<'static>, Status> {
    ServerName::try_from(name.to_owned()).map_err(|_| {
        let problem = format_args!("{name:?} is neither a DNS name nor an IP address");
        bad("domain_name", problem)
    })
}

fn bad(setting: &str, problem: impl Display) -> Status {
    Status::invalid_argument(format!("bad TLS {setting}: {problem}"))
}
