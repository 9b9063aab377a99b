//! The values of options that several commands take.

use std::net::IpAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ringcall::metadata::{AsciiMetadataKey, AsciiMetadataValue, BinaryMetadataKey, KeyAndValueRef};
use ringcall::{Address, MetadataMap, RdmaOptions, Status, Transport};

use crate::nearest::{advice, nearest};

pub(crate) const TRANSPORTS: [Transport; 4] = [
    Transport::SharedMemory,
    Transport::Rdma,
    Transport::Tcp,
    Transport::Ucx,
];

pub(crate) fn transport(text: &str) -> Result<Transport, String> {
    let found = TRANSPORTS.into_iter().find(|t| t.scheme() == text);
    found.ok_or_else(|| advice(text, &TRANSPORTS.map(Transport::scheme)))
}

pub(crate) fn address(text: &str) -> Result<Address, String> {
    text.parse().map_err(|error: Status| {
        // clap quotes the address too.
        let quoted = format!("bad address {text:?}: ");
        let cause = error.message().trim_start_matches(&quoted);
        match corrected(text) {
            Some(meant) => format!("{cause}; did you mean `{meant}`?"),
            None => cause.into(),
        }
    })
}

/// The address that `text` becomes with the nearest scheme, written as a scheme must be.
fn corrected(text: &str) -> Option<Address> {
    let (scheme, rest) = match text.split_once(':') {
        None if text.starts_with('/') => ("shm", text),
        None => return format!("127.0.0.1:{text}").parse().ok(),
        Some((scheme, rest)) => (scheme, rest),
    };
    let schemes = [&TRANSPORTS.map(Transport::scheme)[..], &["http", "https"]].concat();
    let (scheme, rest) = (nearest(scheme, &schemes)?, rest.trim_start_matches('/'));
    let root = if scheme == "shm" && !rest.contains(':') {
        "/"
    } else {
        ""
    };
    format!("{scheme}://{root}{rest}").parse().ok()
}

/// A time such as `1.5s` or `200ms`.
pub(crate) fn time(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(24 * 3600);
    match humantime::parse_duration(text) {
        Ok(time) if time <= LONGEST => Ok(time),
        Ok(_) => Err("the most is 24h".into()),
        Err(_) => Err("expected a number and a unit, such as 200ms or 5s".into()),
    }
}

/// Settings that take RDMA through the interface with this IP address.
pub(crate) fn rdma_at(text: &str) -> Result<RdmaOptions, String> {
    let ip = text.parse::<IpAddr>().map_err(|error| error.to_string())?;
    let options = RdmaOptions::new().local_address(ip);
    options.map_err(|status| status.message().into())
}

/// An entry of metadata, from `KEY=VALUE` or `KEY: VALUE`. A key in `-bin` has its value in base64.
pub(crate) fn entry(
    text: &str,
) -> Result<(String, Vec<u8>), Box<dyn std::error::Error + Send + Sync>> {
    let (key, value) = text.split_once(['=', ':']).ok_or("expected KEY=VALUE")?;
    let (key, value) = (key.trim(), value.trim());
    if key.parse::<BinaryMetadataKey>().is_ok() {
        let bytes = BASE64_STANDARD.decode(value);
        return Ok((
            key.into(),
            bytes.map_err(|_| "the value of a key in -bin is base64")?,
        ));
    }
    key.parse::<AsciiMetadataKey>()?;
    value.parse::<AsciiMetadataValue>()?;
    Ok((key.into(), value.into()))
}

/// Each key with its value, in the form that [`entry`] reads.
pub(crate) fn entries(metadata: &MetadataMap) -> Vec<(&str, String)> {
    let entries = metadata.iter().map(|entry| match entry {
        KeyAndValueRef::Ascii(key, text) => (
            key.as_str(),
            String::from_utf8_lossy(text.as_bytes()).into(),
        ),
        KeyAndValueRef::Binary(key, bytes) => {
            (key.as_str(), BASE64_STANDARD.encode(bytes.as_bytes()))
        }
    });
    entries.collect()
}
