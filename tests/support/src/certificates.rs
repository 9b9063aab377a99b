//! Certificates made on the spot.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// A CA.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key.
pub struct Issued {
    /// The certificate.
    pub cert: rcgen::Certificate,
    /// Its key, in PEM.
    pub key: String,
}

impl Authority {
    /// A CA with this name and a new key.
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// Its own certificate, in PEM.
    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for a host name or an IP address.
    pub fn issue(&self, name: &str) -> Issued {
        self.issue_until(name, 4000)
    }

    /// The same, valid until this year begins.
    pub fn issue_until(&self, name: &str, year: i32) -> Issued {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let key = KeyPair::generate().unwrap();
        Issued {
            cert: params.signed_by(&key, &self.0).unwrap(),
            key: key.serialize_pem(),
        }
    }
}

impl Issued {
    /// A certificate for a host name or an IP address, which peers must trust as it is.
    pub fn self_signed(name: &str) -> Self {
        let own = rcgen::generate_simple_self_signed([name.into()]).unwrap();
        Self {
            cert: own.cert,
            key: own.signing_key.serialize_pem(),
        }
    }
}
