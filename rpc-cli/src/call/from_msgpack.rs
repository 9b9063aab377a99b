//! MessagePack to JSON, written as it is read.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use ringcall::Payload;
use ringcall::codec::{self, Decode, MessagePack};
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

pub(super) fn decode(mut payload: Payload) -> Result<String, codec::Error> {
    let Json(text) = MessagePack::decode(&mut payload)?;
    Ok(String::from_utf8(text)?)
}

struct Json(Vec<u8>);

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut text = Vec::new();
        Writer::new(&mut text).deserialize(from)?;
        Ok(Self(text))
    }
}

/// Appends one value to the text.
struct Writer<'a> {
    text: &'a mut Vec<u8>,
    /// Whether the value is within a key. Keys are quoted, which doubles their escapes each time.
    in_key: bool,
}

impl<'a> Writer<'a> {
    fn new(text: &'a mut Vec<u8>) -> Self {
        Self {
            text,
            in_key: false,
        }
    }

    fn inner(&mut self) -> Writer<'_> {
        Writer {
            text: self.text,
            in_key: self.in_key,
        }
    }

    fn write<E: Error>(&mut self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.text, &value).map_err(E::custom)
    }

    /// JSON has no number for NaN or an infinity.
    fn float<E: Error>(mut self, value: impl Serialize + Into<f64> + Copy) -> Result<(), E> {
        match value.into() {
            wide if wide.is_finite() => self.write(value),
            wide => self.write(wide.to_string()),
        }
    }

    /// Ends an array or an object, each of whose items has a comma after it.
    fn close(self, bracket: u8) {
        self.text.pop_if(|last| *last == b',');
        self.text.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Writer<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! as_they_are {
    ($($visit:ident($ty:ty))*) => {$(
        fn $visit<E: Error>(mut self, value: $ty) -> Result<(), E> {
            self.write(value)
        }
    )*};
}

impl<'de> Visitor<'de> for Writer<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    as_they_are!(visit_bool(bool) visit_u64(u64) visit_i64(i64) visit_str(&str));

    fn visit_u128<E: Error>(mut self, value: u128) -> Result<(), E> {
        self.write(value.to_string())
    }

    fn visit_i128<E: Error>(mut self, value: i128) -> Result<(), E> {
        self.write(value.to_string())
    }

    fn visit_f32<E: Error>(self, value: f32) -> Result<(), E> {
        self.float(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.float(value)
    }

    fn visit_unit<E: Error>(mut self) -> Result<(), E> {
        self.write(())
    }

    fn visit_bytes<E: Error>(mut self, bytes: &[u8]) -> Result<(), E> {
        match str::from_utf8(bytes) {
            Ok(text) => self.write(text),
            Err(_) => self.write(serde_json::json!({ "$base64": BASE64_STANDARD.encode(bytes) })),
        }
    }

    /// The codec tells of a `Some` only where it holds what would otherwise be `null`.
    fn visit_some<D: Deserializer<'de>>(mut self, from: D) -> Result<(), D::Error> {
        self.text.extend(br#"{"$some":"#);
        self.inner().deserialize(from)?;
        self.close(b'}');
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.text.push(b'[');
        while items.next_element_seed(self.inner())?.is_some() {
            self.text.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        self.text.push(b'{');
        let mut key = Vec::new();
        while entries
            .next_key_seed(Writer {
                text: &mut key,
                in_key: true,
            })?
            .is_some()
        {
            match key.first() {
                Some(b'"') => self.text.extend(&key),
                Some(b'{' | b'[') if self.in_key => {
                    return Err(Error::custom(
                        "JSON has no form for a compound key within a key",
                    ));
                }
                _ => self.write(String::from_utf8_lossy(&key))?,
            }
            key.clear();
            self.text.push(b':');
            entries.next_value_seed(self.inner())?;
            self.text.push(b',');
        }
        self.close(b'}');
        Ok(())
    }
}
