//! Certificates and keys in PEM, which may change while a program runs.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::types::Status;

/// Gives the current text, for each new connection.
type Source<T> = Arc<dyn Fn() -> io::Result<T> + Send + Sync>;

/// One certificate or several, in PEM.
#[derive(Clone)]
pub struct Certificate(Source<Vec<u8>>);

impl Certificate {
    /// Takes the text of a PEM file. It is checked by `tls_config`.
    pub fn from_pem(pem: impl AsRef<[u8]>) -> Self {
        let pem = pem.as_ref().to_vec();
        Self::from_fn(move || Ok(pem.clone()))
    }

    /// Follows a PEM file, as [`Identity::from_pem_files`] does.
    pub fn from_pem_file(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self::from_fn(move || read(&path))
    }

    /// Follows what `pem` returns, as [`Identity::from_fn`] does.
    pub fn from_fn(pem: impl Fn() -> io::Result<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self(Arc::new(pem))
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Certificate").finish_non_exhaustive()
    }
}

/// A certificate and its private key, with which one side proves who it is.
#[derive(Clone)]
pub struct Identity(Source<(Vec<u8>, Vec<u8>)>);

impl Identity {
    /// Takes the text of two PEM files: the certificate, followed by any intermediate ones, and its
    /// unencrypted key (PKCS #8, PKCS #1 or SEC 1). They are checked by `tls_config`.
    pub fn from_pem(cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        let pair = (cert.as_ref().to_vec(), key.as_ref().to_vec());
        Self::from_fn(move || Ok(pair.clone()))
    }

    /// Follows those two files: each new connection uses what they hold then, and open ones go on.
    /// They must be sound for `tls_config`. If later they are not, as when only one has been
    /// replaced, a warning is logged and the last sound settings stay in use.
    ///
    /// ```no_run
    /// use ringcall::{Identity, ServerTlsConfig};
    ///
    /// let tls = ServerTlsConfig::new().identity(Identity::from_pem_files("tls.crt", "tls.key"));
    /// ```
    pub fn from_pem_files(cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        let (cert, key) = (cert.into(), key.into());
        Self::from_fn(move || Ok((read(&cert)?, read(&key)?)))
    }

    /// Follows the certificate and the key that `pem` returns, in the same way. It is called for
    /// each new connection, and must not block.
    pub fn from_fn(
        pem: impl Fn() -> io::Result<(Vec<u8>, Vec<u8>)> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(pem))
    }
}

/// Leaves the key out.
impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let named = |error: io::Error| format!("cannot read {}: {error}", path.display());
    fs::read(path).map_err(|error| io::Error::new(error.kind(), named(error)))
}

/// What one side's sources held at one time.
#[derive(PartialEq)]
pub(super) struct Pems {
    identity: Option<(Vec<u8>, Vec<u8>)>,
    roots: Vec<Vec<u8>>,
    /// The setting that gave the roots.
    setting: &'static str,
}

impl Pems {
    pub(super) fn load(
        identity: Option<&Identity>,
        roots: &[Certificate],
        setting: &'static str,
    ) -> Result<Self, Status> {
        let unread = |setting| move |error: io::Error| bad(setting, &error).with_source(error);
        let identity = identity.map(|identity| identity.0()).transpose();
        let roots: io::Result<_> = roots.iter().map(|root| root.0()).collect();
        Ok(Self {
            identity: identity.map_err(unread("identity"))?,
            roots: roots.map_err(unread(setting))?,
            setting,
        })
    }

    /// Gives the chain and the key, if there are any, to one of rustls's builders.
    pub(super) fn install<T>(
        &self,
        build: impl FnOnce(
            Vec<CertificateDer<'static>>,
            PrivateKeyDer<'static>,
        ) -> Result<T, rustls::Error>,
    ) -> Result<Option<T>, Status> {
        let Some((chain, key)) = &self.identity else {
            return Ok(None);
        };
        let chain = parse(chain, "identity's certificate")?;
        // The parser's error is left out, because it may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| {
            let problem = "it has no sound, unencrypted BEGIN PRIVATE KEY section; \
                           pass the text of a PEM file";
            bad("identity's key", problem)
        })?;
        build(chain, key).map(Some).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => bad(
                "identity",
                "the key does not belong to the first certificate",
            ),
            rustls::Error::InvalidCertificate(why) => bad("identity's certificate", why),
            error => bad("identity", error),
        })
    }

    /// `roots` with these added.
    pub(super) fn add_roots(&self, mut roots: RootCertStore) -> Result<RootCertStore, Status> {
        let not_x509 = |_| bad(self.setting, "a section of its PEM is no X.509 certificate");
        for pem in &self.roots {
            for ca in parse(pem, self.setting)? {
                roots.add(ca).map_err(not_x509)?;
            }
        }
        Ok(roots)
    }
}

fn parse(pem: &[u8], setting: &str) -> Result<Vec<CertificateDer<'static>>, Status> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    match parsed {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err(bad(
            setting,
            "it has no BEGIN CERTIFICATE section; pass the text of a PEM file",
        )),
        Err(error) => Err(bad(setting, format_args!("its PEM is damaged: {error}"))),
    }
}

pub(super) fn bad(setting: &str, problem: impl Display) -> Status {
    Status::invalid_argument(format!("bad TLS {setting}: {problem}"))
}
