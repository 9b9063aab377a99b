//! What users set, and its conversion into rustls's settings.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::pem::{Certificate, Identity, Pems, bad};
use super::reload::{Reloading, Versions};
use super::{Role, Tls};
use crate::types::{Status, Transport};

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
        let load = move || Pems::load(self.identity.as_ref(), &self.client_roots, "client_ca_root");
        let build = move |pems: &_, versions| server(pems, versions, self.client_auth_optional);
        Ok(Tls {
            role: Role::Server(Reloading::new(Box::new(load), Box::new(build))?.into()),
            plain_text: self.plain_text,
        })
    }
}

fn server(pems: &Pems, versions: Versions, auth_optional: bool) -> Result<ServerConfig, Status> {
    let roots = pems.add_roots(RootCertStore::empty())?;
    let verifier = if roots.is_empty() {
        WebPkiClientVerifier::no_client_auth()
    } else {
        let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
        if auth_optional {
            verifier = verifier.allow_unauthenticated();
        }
        verifier.build().map_err(|e| bad("client_ca_root", e))?
    };
    let builder = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .expect("ring has TLS 1.2 and 1.3")
        .with_client_cert_verifier(verifier);
    let config = pems.install(|chain, key| builder.with_single_cert(chain, key))?;
    let mut config =
        config.ok_or_else(|| bad("identity", "a server needs one, and none is set"))?;
    // With no resumption, every connection's certificates are checked afresh.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(config)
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
    #[cfg(feature = "tls-native-roots")]
    native_roots: bool,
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

    /// Also trusts the CAs of this host, or those that `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
    /// `tls_config` reads them, once.
    #[cfg(feature = "tls-native-roots")]
    pub fn with_native_roots(mut self) -> Self {
        self.native_roots = true;
        self
    }

    /// The name that the server's certificate must have: by default, the host in the address.
    pub fn domain_name(mut self, name: impl Into<String>) -> Self {
        self.domain_name = Some(name.into());
        self
    }

    pub(crate) fn check(self) -> Result<Tls, Status> {
        let trusted = RootCertStore::empty();
        #[cfg(feature = "tls-native-roots")]
        let trusted = if self.native_roots {
            native_roots()?
        } else {
            trusted
        };
        let load = move || Pems::load(self.identity.as_ref(), &self.roots, "ca_certificate");
        let build = move |pems: &_, versions| client(pems, versions, trusted.clone());
        let configs = Reloading::new(Box::new(load), Box::new(build))?;
        let name = self.domain_name.as_deref().map(server_name).transpose()?;
        Ok(Tls {
            role: Role::Client(configs.into(), name),
            plain_text: self.plain_text,
        })
    }
}

fn client(pems: &Pems, versions: Versions, trusted: RootCertStore) -> Result<ClientConfig, Status> {
    let roots = pems.add_roots(trusted)?;
    if roots.is_empty() {
        let problem = "none is set, so no server could be trusted";
        return Err(bad("ca_certificate", problem));
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .expect("ring has TLS 1.2 and 1.3")
        .with_root_certificates(roots);
    let config = pems.install(|chain, key| builder.clone().with_client_auth_cert(chain, key))?;
    let mut config = config.unwrap_or_else(|| builder.with_no_client_auth());
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}

#[cfg(feature = "tls-native-roots")]
fn native_roots() -> Result<RootCertStore, Status> {
    let (found, mut roots) = (
        rustls_native_certs::load_native_certs(),
        RootCertStore::empty(),
    );
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        let cause = found.errors.first().map(|error| format!(" ({error})"));
        let cause = cause.unwrap_or_default();
        let problem = format_args!("this host has none{cause}; install ca-certificates");
        return Err(bad("native roots", problem));
    }
    Ok(roots)
}

/// Always ring, so that nothing depends on which provider the program has made its default.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is easy to build"
)]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub(super) fn server_name(name: &str) -> Result<ServerName<'static>, Status> {
    ServerName::try_from(name.to_owned()).map_err(|_| {
        let problem = format_args!("{name:?} is neither a DNS name nor an IP address");
        bad("domain_name", problem)
    })
}
