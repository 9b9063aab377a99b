//! Metadata, statuses, timeouts and codecs as HTTP/2 headers.

use std::time::Duration;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

use super::compression;
use crate::protocol::too_large;
use crate::types::metadata::is_binary;
use crate::types::{Code, Compression, MetadataMap, Status};

pub(super) const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
pub(super) const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub(super) const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");

/// What ringcall's clients call themselves.
pub(super) const AGENT: &str = concat!("grpc-rust-ringcall/", env!("CARGO_PKG_VERSION"));

/// The headers of gRPC and HTTP themselves are never metadata, in either direction.
fn is_reserved(name: &str) -> bool {
    match name.strip_prefix("grpc-") {
        Some(rest) => matches!(
            rest,
            "timeout"
                | "encoding"
                | "accept-encoding"
                | "message"
                | "message-type"
                | "status"
                | "status-details-bin"
        ),
        None => matches!(
            name,
            "connection"
                | "content-length"
                | "content-type"
                | "host"
                | "keep-alive"
                | "proxy-connection"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        ),
    }
}

/// What is escaped in a status's message, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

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

pub(super) fn encode(metadata: &MetadataMap) -> Result<HeaderMap, Status> {
    let mut headers = HeaderMap::new();
    for ((key, value), is_sensitive) in metadata.pairs().zip(metadata.sensitivities()) {
        if is_reserved(key) {
            continue;
        }
        let value = match is_binary(key) {
            true => BASE64.encode(value).into(),
            false => value.slice_ref(value.trim_ascii()),
        };
        let mut append = || -> Result<bool, http::Error> {
            let mut value = HeaderValue::from_maybe_shared(value.clone())?;
            value.set_sensitive(is_sensitive);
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
        if is_reserved(key) {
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

/// The size of the headers that the sender of a request takes, given the limit that it announced.
pub(super) fn certain_limit(request: &HeaderMap, announced: u32) -> u32 {
    // gRPC's C core, which Python, C++ and Ruby use, announces its hard limit, and refuses at
    // random what is over its soft one. That is 8 KiB, or else four fifths of a raised hard limit.
    let agent = request
        .get(USER_AGENT)
        .map_or(&[][..], HeaderValue::as_bytes);
    match agent.windows(7).any(|word| word == b"grpc-c/") {
        true if announced <= 16 << 10 => announced.min(8 << 10),
        true => announced / 5 * 4,
        false => announced,
    }
}

/// Names the encoding of the messages that follow `head`.
pub(super) fn announce(compression: Option<&Compression>, head: &mut HeaderMap) {
    if let Some(compression) = compression {
        let name = compression::name(compression.encoding);
        head.insert(ENCODING, HeaderValue::from_static(name));
    }
}

/// The trailers that carry `status`, and the status that they carry instead if it is over `limit`.
pub(super) fn from_status(status: &Status, limit: u32) -> (HeaderMap, Option<Status>) {
    let within_limit = |status: &Status| {
        let headers = trailers(status)?;
        check_size(OWN_HEADERS + size(&headers), limit).map(|()| headers)
    };
    let cause = match within_limit(status) {
        Ok(headers) => return (headers, None),
        Err(cause) => cause,
    };
    let short = cut_short(status, &cause);
    // Programs read the details and the metadata, so a long message goes before they do.
    let (details, metadata) = (status.details().to_vec().into(), status.metadata().clone());
    let message = format!("{:.KEPT$} [cut short]", status.message());
    let fuller = Status::with_details_and_metadata(short.code(), message, details, metadata);
    let bare = Status::new(short.code(), "[cut short]");
    let forms = [fuller, short]
        .into_iter()
        .skip((status.code() == Code::Ok).into());
    let mut fitting = forms.filter_map(|form| Some((within_limit(&form).ok()?, Some(form))));
    (fitting.next()).unwrap_or_else(|| (trailers(&bare).unwrap_or_default(), Some(bare)))
}

fn trailers(status: &Status) -> Result<HeaderMap, Status> {
    const NUMBERS: [&str; 17] = [
        "0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10", "11", "12", "13", "14", "15", "16",
    ];
    let ascii = |text: String| HeaderValue::try_from(text).expect("it is encoded as ASCII");
    let mut headers = encode(status.metadata())?;
    let mut add = |name, value| {
        let added = headers.try_insert(name, value);
        added.map_err(|_| Status::resource_exhausted("HTTP/2 cannot carry so much metadata"))
    };
    add(
        STATUS,
        HeaderValue::from_static(NUMBERS[status.code() as usize]),
    )?;
    if !status.message().is_empty() {
        add(
            MESSAGE,
            ascii(utf8_percent_encode(status.message(), ESCAPED).collect()),
        )?;
    }
    if !status.details().is_empty() {
        add(DETAILS, ascii(BASE64.encode(status.details())))?;
    }
    Ok(headers)
}

/// The characters of its message that a status keeps when it is cut short.
const KEPT: usize = 250;

/// What is left of a status that is too large: its code and the start of its message. A success
/// becomes an error, since without its trailers it would pass for a whole one.
fn cut_short(status: &Status, cause: &Status) -> Status {
    match status.code() {
        Code::Ok => Status::resource_exhausted(cause.message()),
        code => Status::new(code, marked(status, cause)),
    }
}

/// The start of the message of `status`, and why the rest of that status is missing.
pub(super) fn marked(status: &Status, cause: &Status) -> String {
    let (start, cause) = (status.message(), cause.message());
    format!("{start:.KEPT$} [cut short: {cause}]")
}

/// The status in `trailers`, if they have one. A malformed part costs none of the others.
pub(super) fn to_status(trailers: &HeaderMap, limit: u32) -> Option<Status> {
    let number = trailers.get(STATUS)?.as_bytes();
    let field = |name| trailers.get(name).map_or(&[][..], HeaderValue::as_bytes);
    let encoded = field(MESSAGE);
    let decoded = percent_decode(encoded).decode_utf8();
    let mut message = (decoded.unwrap_or_else(|_| String::from_utf8_lossy(encoded))).into_owned();
    let code = Code::from_i32(tonic::Code::from_bytes(number).into());
    if code == Code::Unknown && number != b"2" {
        message += &format!(" [grpc-status is {}]", number.escape_ascii());
    }
    let details = BASE64.decode(field(DETAILS));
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
        Status::internal("grpc-timeout must be a number and one of the units H, M, S, m, u and n")
    })
}

pub(super) fn content_type(codec: &str) -> Result<HeaderValue, Status> {
    if codec == "proto" {
        return Ok(HeaderValue::from_static("application/grpc"));
    }
    let value = format!("application/grpc+{codec}").try_into();
    value.map_err(|_| Status::internal(format!("gRPC cannot name the codec {codec:?}")))
}

/// The codec that a call asks for. With none it gets its method's own, since most gRPC libraries
/// cannot name one. Ringcall's clients can, and mean protobuf by none.
pub(crate) fn requested_codec(headers: &HeaderMap) -> Option<&str> {
    let (name, _) = AGENT.split_at(AGENT.len() - env!("CARGO_PKG_VERSION").len());
    let is_ours = |agent: &HeaderValue| agent.as_bytes().starts_with(name.as_bytes());
    match codec(headers)? {
        "" => headers
            .get(USER_AGENT)
            .is_some_and(is_ours)
            .then_some("proto"),
        named => Some(named),
    }
}

/// The codec that `headers` name, which may be empty, unless they are not gRPC's.
pub(super) fn codec(headers: &HeaderMap) -> Option<&str> {
    let media_type = headers
        .get(CONTENT_TYPE)?
        .to_str()
        .ok()?
        .split(';')
        .next()?;
    match media_type.trim().strip_prefix("application/grpc")? {
        "" => Some(""),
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
        for (limit, length, end) in [(64 << 10, 2500, ""), (4096, 250, " [cut short]")] {
            let read = to_status(&from_status(&status, limit).0, limit).unwrap();
            assert_eq!(read.code(), Code::NotFound);
            let start = read.message().split(':').next().unwrap();
            assert_eq!(start, "🦀".repeat(length) + end);
        }
    }
}
