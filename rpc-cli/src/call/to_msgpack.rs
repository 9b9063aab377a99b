//! JSON to MessagePack, guided by Rust types where they are known.
//!
//! Numbers, and strings that spell one, go as text. The server knows which type they are for.

use base64::prelude::{BASE64_STANDARD, Engine};
use ringcall::{Bytes, Payload};
use rmp::encode::{self, ByteBuf};

use super::json::Json;
use super::rust_type::RustType;

type Result<T = ()> = std::result::Result<T, String>;

/// The codec's extension types: a nil inside `Some`s, a number as text, and a string that may be one.
const EXT_SOME: i8 = 0;
const EXT_NUMERAL: i8 = 4;
const EXT_QUOTED: i8 = 5;

const UNKNOWN: &RustType = &RustType::Other;

/// Encodes the arguments of a call. `typed` has the types of those that are listed.
pub(super) fn arguments(given: &[(String, Json)], typed: &[(&str, RustType)]) -> Result<Payload> {
    let type_of = |name: &str| typed.iter().find(|(listed, _)| *listed == name);
    let mut writer = Writer::default();
    writer.map(given, UNKNOWN, |name| {
        type_of(name).map_or(UNKNOWN, |(_, ty)| ty)
    })?;
    Ok(writer.finish())
}

/// Encodes a message of a stream.
pub(super) fn message(value: &Json, ty: &RustType) -> Result<Payload> {
    let mut writer = Writer::default();
    writer.value(value, ty, 0)?;
    Ok(writer.finish())
}

#[derive(Default)]
struct Writer(ByteBuf);

fn length(len: usize) -> Result<u32> {
    len.try_into().map_err(|_| "a value is too long".into())
}

/// Drops the result of an rmp function, as writing to memory never fails.
fn wrote<T, E>(_: std::result::Result<T, E>) -> Result {
    Ok(())
}

impl Writer {
    fn finish(self) -> Payload {
        Bytes::from(self.0.into_vec()).into()
    }

    fn extension(&mut self, kind: i8, data: &[u8]) -> Result {
        wrote(encode::write_ext_meta(
            &mut self.0,
            length(data.len())?,
            kind,
        ))?;
        self.0.as_mut_vec().extend(data);
        Ok(())
    }

    /// A type is known only by its name, so a value that does not suit it is left to the server.
    /// `somes` counts the `$some`s that are directly around the value.
    fn value(&mut self, value: &Json, ty: &RustType, somes: u8) -> Result {
        match (ty, value) {
            (_, Json::Null) if somes > 0 => self.extension(EXT_SOME, &[somes]),
            (_, Json::Null) => wrote(encode::write_nil(&mut self.0)),
            (_, Json::Bool(value)) => wrote(encode::write_bool(&mut self.0, *value)),
            (RustType::Option(inner), _) => self.value(value, inner, somes),
            (RustType::Scalar, Json::Number(text) | Json::String(text)) => self.extension(
                EXT_NUMERAL,
                text.strip_suffix(".0").unwrap_or(text).as_bytes(),
            ),
            (RustType::Float, Json::String(text)) => match text.parse::<f64>() {
                Ok(special) if text.ends_with(char::is_alphabetic) => {
                    wrote(encode::write_f64(&mut self.0, special))
                }
                _ => self.extension(EXT_NUMERAL, text.as_bytes()),
            },
            (RustType::Bytes, Json::String(text)) => {
                wrote(encode::write_bin(&mut self.0, text.as_bytes()))
            }
            (RustType::Bytes, Json::Array(items)) => {
                let bytes = items.iter().map(byte).collect::<Option<Vec<_>>>();
                let bytes = bytes.ok_or("bytes are numbers from 0 to 255")?;
                wrote(encode::write_bin(&mut self.0, &bytes))
            }
            (_, Json::Number(text)) => self.extension(EXT_NUMERAL, text.as_bytes()),
            (_, Json::String(text)) => self.string(text),
            (_, Json::Array(items)) => {
                wrote(encode::write_array_len(&mut self.0, length(items.len())?))?;
                items
                    .iter()
                    .enumerate()
                    .try_for_each(|(index, item)| match ty {
                        RustType::Sequence(ty) => self.value(item, ty, 0),
                        RustType::Tuple(types) => {
                            self.value(item, types.get(index).unwrap_or(UNKNOWN), 0)
                        }
                        _ => self.value(item, UNKNOWN, 0),
                    })
            }
            (_, Json::Object(members)) => {
                self.marked(members, ty, somes).unwrap_or_else(|| match ty {
                    RustType::Map(keys, values) => self.map(members, keys, |_| values),
                    _ => self.map(members, UNKNOWN, |_| UNKNOWN),
                })
            }
        }
    }

    fn string(&mut self, text: &str) -> Result {
        match text.parse::<f64>().is_ok() || text.parse::<bool>().is_ok() {
            true => self.extension(EXT_QUOTED, text.as_bytes()),
            false => wrote(encode::write_str(&mut self.0, text)),
        }
    }

    /// Writes `{"$base64": …}`, `{"$some": …}` and `{"$TYPE": …}`. Any other object is only an object.
    fn marked(&mut self, members: &[(String, Json)], ty: &RustType, somes: u8) -> Option<Result> {
        let [(key, inner)] = members else { return None };
        Some(match (key.strip_prefix('$')?, inner) {
            ("base64", Json::String(text)) => match BASE64_STANDARD.decode(text) {
                Ok(bytes) => wrote(encode::write_bin(&mut self.0, &bytes)),
                Err(error) => Err(format!("bad `$base64`: {error}")),
            },
            ("base64", _) => Err("`$base64` takes a string of base64".into()),
            ("some", _) => self.value(inner, ty, somes + 1),
            (name, _) => {
                let ty = Some(RustType::parse(name)).filter(|ty| ty != UNKNOWN)?;
                self.value(inner, &ty, somes)
            }
        })
    }

    /// JSON's keys are strings, so a key of another type is written as JSON inside one.
    fn map<'a>(
        &mut self,
        members: &[(String, Json)],
        keys: &RustType,
        values: impl Fn(&str) -> &'a RustType,
    ) -> Result {
        wrote(encode::write_map_len(&mut self.0, length(members.len())?))?;
        for (key, value) in members {
            match keys {
                RustType::Scalar
                | RustType::Tuple(_)
                | RustType::Sequence(_)
                | RustType::Option(_) => {
                    let written = serde_json::from_str(key).and_then(Json::parse);
                    let written =
                        written.map_err(|_| format!("the key `{key}` does not suit its map"))?;
                    self.value(&written, keys, 0)?;
                }
                _ => self.value(&Json::String(key.clone()), keys, 0)?,
            }
            (self.value(value, values(key), 0)).map_err(|cause| format!("{cause}, in `{key}`"))?;
        }
        Ok(())
    }
}

fn byte(value: &Json) -> Option<u8> {
    let (Json::Number(text) | Json::String(text)) = value else {
        return None;
    };
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}
