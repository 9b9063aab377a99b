//! Reads JSON values from an argument, a file or standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::json::Json;
use crate::failure::{Failure, Result};

/// The name of standard input.
pub(super) const STDIN: &str = "-";

/// The values that `source` stands for, each as soon as it is whole.
pub(super) fn values(source: &str) -> Result<impl Iterator<Item = Result<Json>> + use<>> {
    let (name, reader): (String, io::Result<Box<dyn Read>>) = match source.strip_prefix('@') {
        Some(path) => (
            path.into(),
            File::open(path).map(|file| Box::new(file) as _),
        ),
        None if source == STDIN => ("standard input".into(), Ok(Box::new(io::stdin()))),
        None => (
            "the request".into(),
            Ok(Box::new(Cursor::new(source.to_owned()))),
        ),
    };
    let reader = reader.and_then(as_utf8);
    let reader = reader.map_err(|e| Failure::input(format!("cannot read {name}: {e}")))?;
    let bad = move |error: serde_json::Error| {
        let failure = Failure::input(format!("bad JSON in {name}: {error}"));
        match error.is_syntax() {
            true => {
                failure.advise("JSON has no comments, trailing commas or bare words such as NaN")
            }
            false => failure,
        }
    };
    let texts = Deserializer::from_reader(reader).into_iter::<Box<RawValue>>();
    Ok(texts.map(move |text| text.and_then(|text| Json::parse(&text)).map_err(&bad)))
}

/// The only value of `source`.
pub(super) fn value(source: &str) -> Result<Json> {
    let mut values = values(source)?;
    let bad = |cause| blame(source, Failure::input(cause));
    let first = values.next();
    let first =
        first.ok_or_else(|| bad("the request is empty; write {} for one with no fields"))??;
    match values.next().transpose()? {
        Some(_) => Err(bad(
            "the request must be one JSON value, and there are more",
        )),
        None => Ok(first),
    }
}

/// Names the file that a mistake is in, if `source` is one.
pub(super) fn blame(source: &str, failure: Failure) -> Failure {
    match source.strip_prefix('@') {
        Some(path) => failure.within(path),
        None => failure,
    }
}

/// The text after any byte-order mark. UTF-16 is read to its end first.
fn as_utf8(reader: Box<dyn Read>) -> io::Result<Box<dyn Read>> {
    let mut reader = BufReader::new(reader);
    let unit = match reader.fill_buf()? {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        start => {
            if start.starts_with("\u{feff}".as_bytes()) {
                reader.consume(3);
            }
            return Ok(Box::new(reader));
        }
    };
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes)?;
    let units: Vec<_> = bytes[2..].as_chunks().0.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).map_err(io::Error::other)?;
    Ok(Box::new(Cursor::new(text)))
}
