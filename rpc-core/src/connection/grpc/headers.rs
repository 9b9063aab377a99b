//! Metadata, statuses, timeouts and codecs as HTTP/2 headers.

use std::time::Duration;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use percent_encoding::percent_decode;

use crate::protocol::too_large;
use crate::types::metadata::is_binary;
use crate::types::{Code, MetadataMap, Status};

pub(super) const TIMEOUT: &str = "grpc-timeout";
pub(super) const ENCODING: &str = "grpc-encoding";
pub(super) const ACCEPT_ENCODING: &str = "grpc-accept-encoding";

/// The headers of gRPC and HTTP themselves. They are never metadata, in either direction.
const RESERVED: [&str; 16] = [
    TIMEOUT,
    ENCODING,
    ACCEPT_ENCODING,
    "grpc-message",
    "grpc-message-type",
    "grpc-status",
    "grpc-status-details-bin",
    "connection",
    "content-length",
    "content-type",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

/// What HTTP/2 adds to the size of each header.
const OVERHEAD: usize = 32;

/// Room for the reserved headers.
const OWN_HEADERS: usize = 512;

/// gRPC's senders should not pad, and its receivers must take both forms.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_encode_padding(false)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The headers that carry `metadata`, if they are within `limit`.
pub(super) fn from_metadata(metadata: &MetadataMap, limit: u32) -> Result<HeaderMap, Status> {
    let headers = encode(metadata)?;
    check_size(OWN_HEADERS + size(&headers), limit)?;
    Ok(headers)
}

fn encode(metadata: &MetadataMap) -> Result<HeaderMap, Status> {
    let mut headers = HeaderMap::new();
    for (key, value) in metadata.pairs().filter(|(key, _)| !RESERVED.contains(key)) {
        let value = match is_binary(key) {
            true => BASE64.encode(value).into(),
            false => value.slice_ref(value.trim_ascii()),
        };
        let mut append = || -> Result<bool, http::Error> {
            let value = HeaderValue::from_maybe_shared(value.clone())?;
            Ok(headers.try_append(HeaderName::try_from(key)?, value)?)
        };
        append().map_err(|error| {
            Status::resource_exhausted(format!("HTTP/2 cannot carry the metadata: {error}"))
        })?;
    }
    Ok(headers)
}

/// The size of `headers` as HTTP/2 counts it.
pub(super) fn size(headers: &HeaderMap) -> usize {
    let each = headers.iter();
    let sizes = each.map(|(name, value)| name.as_str().len() + value.len() + OVERHEAD);
    sizes.sum()
}

pub(super) fn check_size(size: usize, limit: u32) -> Result<(), Status> {
    if size > limit as usize {
        return Err(too_large("metadata", size, limit as usize));
    }
    Ok(())
}

/// The metadata among `headers`. As gRPC allows, entries that break its rules are left out.
pub(crate) fn to_metadata(headers: &HeaderMap) -> MetadataMap {
    let mut metadata = MetadataMap::new();
    for (name, value) in headers {
        let (key, value) = (name.as_str(), value.as_bytes());
        if RESERVED.contains(&key) {
            continue;
        }
        if !is_binary(key) {
            let _ = metadata.append_pair(key, Bytes::copy_from_slice(value));
            continue;
        }
        // A proxy may have joined a key's values.
        let values = value.split(|byte| *byte == b',');
        for value in values.flat_map(|value| BASE64.decode(value.trim_ascii())) {
            let _ = metadata.append_pair(key, value.into());
        }
    }
    metadata
}

/// The trailers that carry `status`, and the status that they carry instead if it is over `limit`.
pub(super) fn from_status(status: &Status, limit: u32) -> (HeaderMap, Option<Status>) {
    let trailers = |status: &Status| {
        let mut headers = encode(status.metadata())?;
        let code = tonic::Code::from_i32(status.code().into());
        let details = status.details().to_vec().into();
        let status = tonic::Status::with_details(code, status.message(), details);
        let added = status.add_header(&mut headers);
        added.expect("the message and the details are encoded as ASCII");
        check_size(OWN_HEADERS + size(&headers), limit).map(|()| headers)
    };
    match trailers(status) {
        Ok(headers) => (headers, None),
        Err(cause) => {
            let short = cut_short(status, &cause);
            let headers = trailers(&short).expect("it fits in the lowest limit");
            (headers, Some(short))
        }
    }
}

/// What is left of a status that is too large: its code and the start of its message. A success
/// becomes an error, since without its trailers it would pass for a whole one.
fn cut_short(status: &Status, cause: &Status) -> Status {
    let (start, cause) = (status.message(), cause.message());
    match status.code() {
        Code::Ok => Status::resource_exhausted(cause),
        code => Status::new(code, format!("{start:.250} [cut short: {cause}]")),
    }
}

/// The status in `trailers`, if they have one. A malformed part costs none of the others.
pub(super) fn to_status(trailers: &HeaderMap, limit: u32) -> Option<Status> {
    let number = trailers.get(tonic::Status::GRPC_STATUS)?.as_bytes();
    let field = |name| trailers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    let encoded = field(tonic::Status::GRPC_MESSAGE);
    let decoded = percent_decode(encoded).decode_utf8();
    let mut message = (decoded.unwrap_or_else(|_| String::from_utf8_lossy(encoded))).into_owned();
    let code = Code::from_i32(tonic::Code::from_bytes(number).into());
    if code == Code::Unknown && number != b"2" {
        message += &format!(" [grpc-status is {}]", number.escape_ascii());
    }
    let details = BASE64.decode(field(tonic::Status::GRPC_STATUS_DETAILS));
    if details.is_err() {
        message += " [the details are left out: they are not base64]";
    }
    let status = Status::with_details(code, message, details.unwrap_or_default().into());
    Some(with_metadata(status, trailers, limit))
}

/// `status` with the metadata among `headers`, or cut short if they are over `limit`.
fn with_metadata(mut status: Status, headers: &HeaderMap, limit: u32) -> Status {
    if let Err(cause) = check_size(size(headers), limit) {
        return cut_short(&status, &cause);
    }
    *status.metadata_mut() = to_metadata(headers);
    status
}

/// The status of a response that is not gRPC's, such as a proxy's error page.
pub(super) fn not_grpc(status: StatusCode, headers: &HeaderMap, limit: u32) -> Status {
    let code = match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    };
    let problem = format!("the answer is not gRPC, but HTTP {status}");
    with_metadata(Status::new(code, problem), headers, limit)
}

/// Each unit of a timeout, in nanoseconds.
const UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];

const MAX_COUNT: u32 = 99_999_999;

/// It rounds up, so that the server never gives up before the client.
pub(super) fn from_timeout(timeout: Duration) -> String {
    let counts = UNITS.map(|(unit, nanos)| (timeout.as_nanos().div_ceil(nanos.into()), unit));
    let fitting = counts.into_iter().find(|(n, _)| *n <= MAX_COUNT.into());
    let (count, unit) = fitting.unwrap_or((MAX_COUNT.into(), 'H'));
    format!("{count}{unit}")
}

pub(super) fn to_timeout(value: &HeaderValue) -> Result<Duration, Status> {
    let parse = |(unit, nanos)| {
        let count: u32 = value.to_str().ok()?.strip_suffix(unit)?.parse().ok()?;
        Some(Duration::from_nanos(nanos) * count)
    };
    UNITS.into_iter().find_map(parse).ok_or_else(|| {
        Status::internal(format!(
            "{TIMEOUT} must be a number and one of the units H, M, S, m, u and n"
        ))
    })
}

pub(super) fn content_type(codec: &str) -> Result<HeaderValue, Status> {
    if codec == "proto" {
        return Ok(HeaderValue::from_static("application/grpc"));
    }
    let value = format!("application/grpc+{codec}").try_into();
    value.map_err(|_| Status::internal(format!("gRPC cannot name the codec {codec:?}")))
}

/// The codec that `headers` name, unless they are not gRPC's.
pub(crate) fn codec(headers: &HeaderMap) -> Option<&str> {
    let media_type = headers
        .get(CONTENT_TYPE)?
        .to_str()
        .ok()?
        .split(';')
        .next()?;
    match media_type.trim().strip_prefix("application/grpc")? {
        "" => Some("proto"),
        rest => rest.strip_prefix('+'),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &'static [u8])]) -> HeaderMap {
        let pair = |&(name, value)| {
            let value = HeaderValue::from_bytes(value).unwrap();
            (HeaderName::from_static(name), value)
        };
        pairs.iter().map(pair).collect()
    }

    #[test]
    fn a_timeout_is_never_shortened_and_has_eight_digits_at_most() {
        for nanos in [1, 99_999_999, 100_000_001, 7 << 40, u64::MAX] {
            let timeout = Duration::from_nanos(nanos);
            let text = from_timeout(timeout);
            assert!(text.len() <= 9, "{text}");
            let read = to_timeout(&text.try_into().unwrap()).unwrap();
            assert!(timeout <= read && read <= timeout.mul_f64(1.001));
        }
        for text in ["", "S", "5", "-1S", "1.5S", "5s", "99999999999H"] {
            assert!(to_timeout(&HeaderValue::from_static(text)).is_err());
        }
    }

    #[test]
    fn binary_values_may_be_padded_or_joined_and_bad_entries_are_left_out() {
        let metadata = to_metadata(&headers(&[
            ("a-bin", b"AQ==, Ag"),
            ("b-bin", b"!"),
            ("text", b"\xff"),
            ("te", b"trailers"),
        ]));
        let values: Vec<_> = metadata.get_all_bin("a-bin").collect();
        assert_eq!(values, ["\x01", "\x02"]);
        assert_eq!(metadata.len(), 2);
    }

    #[test]
    fn a_status_survives_details_that_are_not_base64() {
        let trailers = headers(&[("grpc-status", b"5"), ("grpc-status-details-bin", b"!")]);
        assert_eq!(to_status(&trailers, 4096).unwrap().code(), Code::NotFound);
    }

    #[test]
    fn metadata_cannot_stand_in_for_the_status_and_a_huge_status_says_that_it_is_cut() {
        let mut status = Status::not_found("🦀".repeat(2500));
        (status.metadata_mut()).insert("grpc-status", "0".parse().unwrap());
        for (limit, length, end) in [(64 << 10, 2500, ""), (4096, 250, " [cut short")] {
            let read = to_status(&from_status(&status, limit).0, limit).unwrap();
            assert_eq!(read.code(), Code::NotFound);
            let start = read.message().split(':').next().unwrap();
            assert_eq!(start, "🦀".repeat(length) + end);
        }
    }
}
