//! Test certificates as ringcall's types, and the switch that puts every test process under
//! mutual TLS.

use std::ops::Deref;

use ringcall::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig, Transport};
use ringcall_test_support as support;

/// While this variable holds the result of [`shared_secret`], [`Settings`](crate::role::Settings)
/// gives every server and channel mutual TLS. Child processes inherit it.
pub const SWITCH: &str = "RINGCALL_TEST_TLS";

/// The name in the certificates of test servers.
pub const NAME: &str = "server.test";

/// A self-signed certificate and its key, in PEM, which every side both shows and trusts.
pub fn shared_secret() -> String {
    let own = support::Issued::self_signed(NAME);
    own.cert.pem() + &own.key
}

/// The settings that [`SWITCH`] asks for.
pub fn switched_on() -> Option<(ServerTlsConfig, ClientTlsConfig)> {
    let pem = std::env::var(SWITCH).ok()?;
    let (identity, ca) = (Identity::from_pem(&pem, &pem), Certificate::from_pem(&pem));
    let server = ServerTlsConfig::new().identity(identity.clone());
    let client = ClientTlsConfig::new().identity(identity).domain_name(NAME);
    Some((
        server
            .client_ca_root(ca.clone())
            .allow_plain_text(Transport::Rdma),
        client.ca_certificate(ca).allow_plain_text(Transport::Rdma),
    ))
}

/// A CA.
pub struct Authority(support::Authority);

/// A certificate that an [`Authority`] has signed, and its key.
pub struct Issued(support::Issued);

impl Authority {
    /// A CA with this name and a new key.
    pub fn new(name: &str) -> Self {
        Self(support::Authority::new(name))
    }

    /// Its own certificate.
    pub fn certificate(&self) -> Certificate {
        Certificate::from_pem(self.0.pem())
    }

    /// A certificate for a host name or an IP address.
    pub fn issue(&self, name: &str) -> Issued {
        Issued(self.0.issue(name))
    }

    /// The same, valid until this year begins.
    pub fn issue_until(&self, name: &str, year: i32) -> Issued {
        Issued(self.0.issue_until(name, year))
    }
}

impl Issued {
    /// The certificate with its key.
    pub fn identity(&self) -> Identity {
        Identity::from_pem(self.cert.pem(), &self.key)
    }
}

impl Deref for Issued {
    type Target = support::Issued;

    fn deref(&self) -> &support::Issued {
        &self.0
    }
}
