//! Reads JSON values from an argument, a file or standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use serde_json::{Deserializer, Value};

use crate::failure::{Failure, Result};

/// The name of standard input.
pub(super) const STDIN: &str = "-";

/// The values that `source` stands for, each as soon as it is whole.
pub(super) fn values(source: &str) -> Result<impl Iterator<Item = Result<Value>> + use<>> {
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
    let reader = reader.and_then(after_byte_order_mark);
    let reader = reader.map_err(|e| Failure::input(format!("cannot read {name}: {e}")))?;
    let bad = move |error| Failure::input(format!("bad JSON in {name}: {error}"));
    Ok(Deserializer::from_reader(reader)
        .into_iter()
        .map(move |value| value.map_err(&bad)))
}

/// The only value of `source`.
pub(super) fn value(source: &str) -> Result<Value> {
    let mut values = values(source)?;
    let empty = || Failure::input("the request is empty; write {} for one with no fields");
    let first = values.next().ok_or_else(empty)??;
    match values.next().transpose()? {
        Some(_) => Err(Failure::input(
            "the request must be one JSON value, and there are more",
        )),
        None => Ok(first),
    }
}

fn after_byte_order_mark(reader: impl Read) -> io::Result<impl Read> {
    let mut reader = BufReader::new(reader);
    match reader.fill_buf()? {
        [0xef, 0xbb, 0xbf, ..] => reader.consume(3),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
        }
        _ => {}
    }
    Ok(reader)
}
