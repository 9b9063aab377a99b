//! gRPC under TLS.

use ringcall::{Certificate, ClientTlsConfig, Code, Identity, Server, ServerTlsConfig};
use ringcall_test_support::Authority;

use crate::probe::{ProbeClient, Rig, code};

/// A CA, and one identity for loopback that serves both sides.
pub(crate) struct Keys {
    pub(crate) ca: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Keys {
    pub(crate) fn new() -> Self {
        let ca = Authority::new("test CA");
        let leaf = ca.issue("127.0.0.1");
        Self {
            ca: ca.pem(),
            certificate: leaf.cert.pem(),
            key: leaf.key,
        }
    }

    fn identity(&self) -> Identity {
        Identity::from_pem(&self.certificate, &self.key)
    }

    fn anonymous(&self) -> ClientTlsConfig {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&self.ca))
    }

    pub(crate) fn client(&self) -> ClientTlsConfig {
        self.anonymous().identity(self.identity())
    }

    pub(crate) fn server(&self) -> ServerTlsConfig {
        let config = ServerTlsConfig::new().identity(self.identity());
        config.client_ca_root(Certificate::from_pem(&self.ca))
    }
}

async fn rig(keys: &Keys) -> Rig {
    Rig::new(Server::builder().tls_config(keys.server()).unwrap()).await
}

fn client(rig: &Rig, scheme: &str, config: ClientTlsConfig) -> ProbeClient {
    let channel = rig.channel(scheme).tls_config(config).unwrap();
    channel.lazy().into()
}

#[tokio::test]
async fn one_tls_port_takes_both_protocols_and_shows_the_callers_certificate() {
    let keys = Keys::new();
    let rig = rig(&keys).await;
    for scheme in ["tcp", "https"] {
        let caller = client(&rig, scheme, keys.client()).caller().await;
        assert_eq!(caller.unwrap(), (scheme == "https", 1));
    }
}

#[tokio::test]
async fn no_call_is_made_in_plain_text_or_between_strangers() {
    let keys = Keys::new();
    let rig = rig(&keys).await;
    for (client, wanted) in [
        (rig.client("http"), Code::Unavailable),
        (rig.client("https"), Code::InvalidArgument),
        (client(&rig, "http", keys.client()), Code::InvalidArgument),
    ] {
        assert_eq!(code(client.caller().await), wanted);
    }
    for config in [keys.anonymous(), Keys::new().client()] {
        let error = client(&rig, "https", config).caller().await.unwrap_err();
        assert!(!error.may_have_run(), "{error}");
    }
}
