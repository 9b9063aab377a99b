//! Says what a failure of TLS means, and which setting mends it.

use std::io;

use rustls::AlertDescription as Alert;
use rustls::{CertificateError, Error};

use crate::transport::{failed, maybe_grpc};
use crate::types::Status;

pub(super) fn in_handshake(error: io::Error) -> Status {
    explain(&error).unwrap_or_else(|| failed("finish the TLS handshake")(error))
}

/// The status for an error of a stream, if it is TLS that failed.
pub(in crate::transport) fn explain(error: &io::Error) -> Option<Status> {
    let error: &Error = error.get_ref()?.downcast_ref()?;
    let meaning = match error {
        Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => {
            "the peer's certificate is from an unknown CA; add that CA with ca_certificate on a \
             client, or client_ca_root on a server"
        }
        Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => {
            "the server's certificate is for another name; connect by one of its names, or set \
             domain_name"
        }
        Error::InvalidCertificate(_) => "the peer's certificate is not valid",
        Error::NoCertificatesPresented => "the client showed no certificate",
        Error::AlertReceived(Alert::CertificateRequired) => {
            "the server requires a client certificate; set one with ClientTlsConfig::identity"
        }
        Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "the peer does not trust the CA of this side's certificate"
        }
        Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate,
        ) => "the peer rejected this side's certificate",
        Error::NoApplicationProtocol | Error::AlertReceived(Alert::NoApplicationProtocol) => {
            "the peer speaks TLS, but not ringcall"
        }
        Error::InvalidMessage(_) => "the peer does not speak TLS",
        _ => "TLS failed",
    };
    // It may quote the names in a certificate.
    let detail = error.to_string().replace(char::is_control, " ");
    let status = Status::unavailable(format!("{meaning} ({detail})"));
    Some(match error {
        // All but the first are how servers answer that have only TLS 1.2.
        Error::AlertReceived(
            Alert::NoApplicationProtocol | Alert::ProtocolVersion | Alert::HandshakeFailure,
        )
        | Error::PeerIncompatible(_) => maybe_grpc(status),
        _ => status,
    })
}
