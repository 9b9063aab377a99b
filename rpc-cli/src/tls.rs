//! The TLS options of clients and of `serve`.

use std::path::PathBuf;

use ringcall::Transport;

use crate::values;

#[derive(clap::Args)]
#[group(id = "tls")]
#[command(next_help_heading = "TLS")]
pub(crate) struct Options {
    /// Require of the peer a certificate from the CA in this PEM file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Show the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The private key of --cert
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Let calls move to this transport, which TLS does not cover
    #[arg(long, value_name = "TRANSPORT", value_parser = values::transport)]
    allow_plain_text: Vec<Transport>,
}

impl Options {
    fn is_off(&self) -> bool {
        self.ca.is_none() && self.cert.is_none() && self.allow_plain_text.is_empty()
    }
}

#[cfg(feature = "tls")]
mod built {
    use std::path::Path;

    use ringcall::{
        Certificate, ChannelBuilder, ClientTlsConfig, Identity, ServerBuilder, ServerTlsConfig,
    };

    use crate::failure::{Failure, Result};

    impl super::Options {
        pub(crate) fn client(
            &self,
            builder: ChannelBuilder,
            name: Option<&str>,
        ) -> Result<ChannelBuilder> {
            if self.is_off() {
                return Ok(builder);
            }
            let missing = || Failure::input("TLS needs --ca, to know which servers to trust");
            let mut config = ClientTlsConfig::new().ca_certificate(self.ca()?.ok_or_else(missing)?);
            config = self
                .identity()?
                .into_iter()
                .fold(config, ClientTlsConfig::identity);
            config = name.into_iter().fold(config, ClientTlsConfig::domain_name);
            let plain = self.allow_plain_text.iter().copied();
            let config = plain.fold(config, ClientTlsConfig::allow_plain_text);
            builder
                .tls_config(config)
                .map_err(|status| Failure::input(status.message()))
        }

        pub(crate) fn server(&self, builder: ServerBuilder) -> Result<ServerBuilder> {
            if self.is_off() {
                return Ok(builder);
            }
            let missing = || Failure::input("a TLS server needs --cert and --key");
            let mut config = ServerTlsConfig::new().identity(self.identity()?.ok_or_else(missing)?);
            config = self
                .ca()?
                .into_iter()
                .fold(config, ServerTlsConfig::client_ca_root);
            let plain = self.allow_plain_text.iter().copied();
            let config = plain.fold(config, ServerTlsConfig::allow_plain_text);
            builder
                .tls_config(config)
                .map_err(|status| Failure::input(status.message()))
        }

        fn ca(&self) -> Result<Option<Certificate>> {
            let pem = self.ca.as_deref().map(read).transpose()?;
            Ok(pem.map(Certificate::from_pem))
        }

        fn identity(&self) -> Result<Option<Identity>> {
            let files = self.cert.as_deref().zip(self.key.as_deref());
            files
                .map(|(cert, key)| Ok(Identity::from_pem(read(cert)?, read(key)?)))
                .transpose()
        }
    }

    fn read(path: &Path) -> Result<Vec<u8>> {
        std::fs::read(path)
            .map_err(|e| Failure::input(format!("cannot read {}: {e}", path.display())))
    }
}

#[cfg(not(feature = "tls"))]
impl Options {
    pub(crate) fn client<B>(&self, builder: B, _name: Option<&str>) -> crate::Result<B> {
        self.server(builder)
    }

    pub(crate) fn server<B>(&self, builder: B) -> crate::Result<B> {
        let refusal =
            || crate::Failure::input("built without TLS; install it with `--features tls`");
        self.is_off().then_some(builder).ok_or_else(refusal)
    }
}
