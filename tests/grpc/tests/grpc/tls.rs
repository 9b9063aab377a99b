//! gRPC under TLS.

use std::sync::Arc;

use ringcall::{Certificate, Channel, ClientTlsConfig, Code, Identity, Server, ServerTlsConfig};
use ringcall_test_support::Authority;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, rustls};

use crate::bare::{GRPC, NO_ARGUMENTS, open, status};
use crate::probe::{ProbeClient, Rig, code, soon};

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

#[tokio::test]
async fn new_connections_take_new_certificates_and_a_half_written_pair_is_passed_over() {
    let (folder, old, new) = (tempfile::tempdir().unwrap(), Keys::new(), Keys::new());
    let [ca, certificate, key] = ["ca", "crt", "key"].map(|name| folder.path().join(name));
    let write = |path, text: &str| std::fs::write(path, text).unwrap();
    let identity = Identity::from_pem_files(&certificate, &key);
    let config = ServerTlsConfig::new().identity(identity.clone());
    let config = config.client_ca_root(Certificate::from_pem_file(&ca));
    let absent = Server::builder().tls_config(config.clone()).unwrap_err();
    assert!(
        absent.message().contains(certificate.to_str().unwrap()),
        "{absent}"
    );

    for scheme in ["tcp", "https"] {
        write(&ca, &old.ca);
        write(&certificate, &old.certificate);
        write(&key, &old.key);
        let rig = Rig::new(Server::builder().tls_config(config.clone()).unwrap()).await;
        let following = ClientTlsConfig::new().ca_certificate(Certificate::from_pem_file(&ca));
        let following = client(&rig, scheme, following.identity(identity.clone()));
        let open = client(&rig, scheme, old.client());
        open.caller().await.unwrap();

        write(&certificate, &new.certificate);
        client(&rig, scheme, old.client()).caller().await.unwrap();
        write(&key, &new.key);
        write(&ca, &new.ca);
        following.caller().await.unwrap();
        open.caller().await.unwrap();
        assert!(client(&rig, scheme, old.client()).caller().await.is_err());
    }
}

#[test]
fn native_roots_are_those_of_the_host() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let variable = format!("SSL_CERT_FILE={}", file.path().display());
    if !ringcall_test_support::in_own_process(&["-u", "SSL_CERT_DIR", &variable]) {
        return;
    }
    let (keys, native) = (Keys::new(), ClientTlsConfig::new().with_native_roots());
    let none = Channel::builder("https://127.0.0.1").tls_config(native.clone());
    assert!(none.unwrap_err().message().contains("ca-certificates"));
    std::fs::write(std::env::var("SSL_CERT_FILE").unwrap(), &keys.ca).unwrap();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        let rig = rig(&keys).await;
        let client = client(&rig, "https", native.identity(keys.identity()));
        client.caller().await.unwrap();
    });
}

/// Settings of rustls that have only TLS 1.2, and trust the CA of `keys`.
#[allow(deprecated, reason = "ring has no post-quantum key exchange")]
fn old_tls(keys: &Keys) -> (rustls::ClientConfig, rustls::ServerConfig) {
    use rustls::pki_types::pem::PemObject;
    let parse = |pem: &str| ringcall::CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::from_pem_slice(keys.key.as_bytes()).unwrap();
    let (versions, mut roots) = ([&rustls::version::TLS12], rustls::RootCertStore::empty());
    roots.add(parse(&keys.ca)).unwrap();
    let client = rustls::ClientConfig::builder_with_protocol_versions(&versions);
    let server = rustls::ServerConfig::builder_with_protocol_versions(&versions);
    let server = server
        .with_no_client_auth()
        .with_single_cert(vec![parse(&keys.certificate)], key);
    (
        client.with_root_certificates(roots).with_no_client_auth(),
        server.unwrap(),
    )
}

#[tokio::test]
async fn a_client_of_tls_1_2_gets_http_and_not_ringcalls_own_protocol() {
    let keys = Keys::new();
    let builder = Server::builder().tls_config(ServerTlsConfig::new().identity(keys.identity()));
    let rig = Rig::new(crate::http_port::with_router(builder.unwrap())).await;
    let connect = async |protocol: Option<&str>| {
        let (mut config, _) = old_tls(&keys);
        config.alpn_protocols.extend(protocol.map(Into::into));
        let socket = TcpStream::connect(&rig.place).await.unwrap();
        let connector = TlsConnector::from(Arc::new(config));
        connector
            .connect("127.0.0.1".try_into().unwrap(), socket)
            .await
            .unwrap()
    };
    for protocol in [None, Some("http/1.1")] {
        let (mut stream, mut start) = (connect(protocol).await, [0; 12]);
        stream
            .write_all(b"GET /who HTTP/1.1\r\nhost: a\r\n\r\n")
            .await
            .unwrap();
        soon(stream.read_exact(&mut start)).await.unwrap();
        assert_eq!(&start, b"HTTP/1.1 200");
    }
    let (client, connection) = h2::client::handshake(connect(Some("h2")).await)
        .await
        .unwrap();
    tokio::spawn(connection);
    let (response, mut stream) = open(&client, "/Probe/tags", &[GRPC]);
    stream.send_data(NO_ARGUMENTS.into(), true).unwrap();
    assert_eq!(status(soon(response).await.unwrap()).await, Code::Ok);
    assert!(
        soon(connect(Some("ringcall")).await.read_u8())
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_grpc_server_of_tls_1_2_is_reached_by_its_scheme_and_by_a_bare_address() {
    let (keys, plain) = (Keys::new(), Rig::plain().await);
    let (_, mut config) = old_tls(&keys);
    config.alpn_protocols = vec!["h2".into()];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (front, back) = (listener.local_addr().unwrap(), plain.place.clone());
    let acceptor = TlsAcceptor::from(Arc::new(config));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            if let Ok(mut near) = acceptor.accept(socket).await {
                let mut far = TcpStream::connect(&back).await.unwrap();
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut near, &mut far).await },
                );
            }
        }
    });
    for address in [format!("https://{front}"), front.to_string()] {
        let channel = Channel::builder(address)
            .tls_config(keys.anonymous())
            .unwrap();
        let caller = soon(ProbeClient::from(channel.lazy()).caller()).await;
        assert_eq!(caller.unwrap(), (true, 0));
    }
}
