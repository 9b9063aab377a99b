//! Compresses and decompresses messages, and agrees with the peer on how.

use std::io::{self, Read};

use bytes::Buf;
use flate2::{bufread, write};
use http::{HeaderMap, HeaderValue};

use super::headers::{ACCEPT_ENCODING, ENCODING};
use crate::memory::Payload;
use crate::types::{Compressed, Compression, CompressionEncoding as Encoding, Status};

/// What this side accepts.
pub(super) const ACCEPTED: HeaderValue = HeaderValue::from_static("gzip,zstd,deflate,identity");

const ALL: [Encoding; 3] = [Encoding::Gzip, Encoding::Deflate, Encoding::Zstd];

pub(super) const fn name(encoding: Encoding) -> &'static str {
    match encoding {
        Encoding::Gzip => "gzip",
        Encoding::Deflate => "deflate",
        Encoding::Zstd => "zstd",
    }
}

/// The encoding of the messages that follow `headers`. The error is the name of an unknown one.
pub(super) fn announced(headers: &HeaderMap) -> Result<Option<Compressed>, String> {
    let Some(value) = headers.get(ENCODING).filter(|value| *value != "identity") else {
        return Ok(None);
    };
    let known = ALL.into_iter().find(|encoding| value == name(*encoding));
    let unknown = || format!("{:.40}", value.as_bytes().escape_ascii().to_string());
    let compression = Compression::new(known.ok_or_else(unknown)?);
    compression.set_enabled(false);
    Ok(Some(Compressed(compression)))
}

/// The encodings that a peer accepts.
#[derive(Clone, Copy)]
pub(super) struct Accepted(u8);

impl Accepted {
    pub(super) fn by(headers: &HeaderMap) -> Self {
        let lists = headers.get_all(ACCEPT_ENCODING).into_iter();
        let names = lists.flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
        let known = |text: &[u8]| (ALL.into_iter()).find(|it| name(*it).as_bytes() == text);
        let accepted = names.filter_map(|text| known(text.trim_ascii()));
        Self(accepted.fold(0, |set, encoding| set | 1 << encoding as u8))
    }

    pub(super) fn has(self, encoding: Encoding) -> bool {
        self.0 & 1 << encoding as u8 != 0
    }
}

/// Appends `message`, compressed, to `out`.
pub(super) fn compress(
    encoding: Encoding,
    message: Payload,
    out: &mut Vec<u8>,
) -> Result<(), Status> {
    let (len, level) = (message.len() as u64, flate2::Compression::default());
    let mut plain = message.into_reader().reader();
    let mut write = || match encoding {
        Encoding::Gzip => {
            let mut encoder = write::GzEncoder::new(&mut *out, level);
            io::copy(&mut plain, &mut encoder).and(encoder.try_finish())
        }
        Encoding::Deflate => {
            let mut encoder = write::ZlibEncoder::new(&mut *out, level);
            io::copy(&mut plain, &mut encoder).and(encoder.try_finish())
        }
        Encoding::Zstd => {
            let mut encoder = zstd::Encoder::new(&mut *out, zstd::DEFAULT_COMPRESSION_LEVEL)?;
            // With the size, both ends need no larger a window than the message.
            encoder.set_pledged_src_size(Some(len))?;
            io::copy(&mut plain, &mut encoder).and(encoder.do_finish())
        }
    };
    write().map_err(|error| Status::internal(format!("cannot compress a message: {error}")))
}

/// The message in `packed`, or nothing as soon as it proves longer than `limit`.
pub(super) fn decompress(
    encoding: Encoding,
    packed: &[u8],
    limit: usize,
) -> Result<Option<Vec<u8>>, Status> {
    let mut message = Vec::new();
    let mut read = |decoder: &mut dyn Read| {
        let enough = (limit as u64).saturating_add(1);
        decoder.take(enough).read_to_end(&mut message)
    };
    let len = match encoding {
        Encoding::Gzip => read(&mut bufread::MultiGzDecoder::new(packed)),
        Encoding::Deflate => read(&mut bufread::ZlibDecoder::new(packed)),
        Encoding::Zstd => zstd::Decoder::with_buffer(packed).and_then(|mut it| read(&mut it)),
    };
    let len = len.map_err(|error| {
        let name = name(encoding);
        Status::internal(format!("cannot decompress a {name} message: {error}"))
    })?;
    message.shrink_to_fit();
    Ok((len <= limit).then_some(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_comes_back_whole_or_not_at_all() {
        for encoding in ALL {
            for plain in [vec![], b"rows ".repeat(5000)] {
                let (mut packed, len) = (Vec::new(), plain.len());
                compress(encoding, Payload::copy_from_slice(&plain), &mut packed).unwrap();
                assert_eq!(decompress(encoding, &packed, len).unwrap(), Some(plain));
                if len > 0 {
                    assert_eq!(decompress(encoding, &packed, len - 1).unwrap(), None);
                }
                for end in 0..packed.len() {
                    let cut = decompress(encoding, &packed[..end], len);
                    assert!(cut.is_err(), "{encoding:?} cut to {end} bytes");
                }
            }
        }
    }
}
