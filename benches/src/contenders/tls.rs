//! A self-signed certificate, which a server leaves in the scratch folder for its client.

use anyhow::Result;
use ringcall_test_support::Issued;

use crate::job::Job;

pub(super) const NAME: &str = "server.test";

const FILE: &str = "certificate.pem";

/// A new certificate and its key, in PEM.
pub(super) fn issue(job: &Job) -> Result<(String, String)> {
    let own = Issued::self_signed(NAME);
    std::fs::write(job.scratch.join(FILE), own.cert.pem())?;
    Ok((own.cert.pem(), own.key))
}

pub(super) fn certificate(job: &Job) -> Result<Vec<u8>> {
    Ok(std::fs::read(job.scratch.join(FILE))?)
}
