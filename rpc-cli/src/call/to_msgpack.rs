//! JSON to MessagePack, guided by Rust types where they are known.

use base64::prelude::{BASE64_STANDARD, Engine};
use ringcall::codec::{Encode, MessagePack};
use ringcall::{Bytes, Payload, PayloadWriter};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use super::rust_type::RustType;

type Result<T> = std::result::Result<T, String>;

/// A value in serde's data model.
#[derive(Serialize)]
#[serde(untagged)]
enum Item {
    /// One that JSON and MessagePack agree on.
    Plain(Value),
    Unsigned(u128),
    Signed(i128),
    F32(f32),
    F64(f64),
    Bytes(Bytes),
    Some(Option<Box<Self>>),
    Sequence(Vec<Self>),
    Map(#[serde(serialize_with = "entries")] Vec<(Self, Self)>),
}

fn entries<S: Serializer>(entries: &[(Item, Item)], to: S) -> std::result::Result<S::Ok, S::Error> {
    to.collect_map(entries.iter().map(|(key, value)| (key, value)))
}

/// Encodes the arguments of a call. `typed` has the types of those that are listed.
pub(super) fn arguments(given: &Map<String, Value>, typed: &[(&str, RustType)]) -> Result<Payload> {
    let entries = given.iter().map(|(name, value)| {
        let ty = typed.iter().find(|(listed, _)| listed == name);
        entry(
            name,
            &RustType::Other,
            value,
            ty.map_or(&RustType::Other, |(_, ty)| ty),
        )
    });
    encode(&Item::Map(entries.collect::<Result<_>>()?))
}

/// Encodes a message of a stream.
pub(super) fn message(value: &Value, ty: &RustType) -> Result<Payload> {
    encode(&item(value, ty)?)
}

fn encode(item: &Item) -> Result<Payload> {
    let mut writer = PayloadWriter::new();
    MessagePack::encode(item, &mut writer).map_err(|error| error.to_string())?;
    Ok(writer.finish())
}

/// A type is known only by its name, so a value that does not suit it is left to the server.
fn item(value: &Value, ty: &RustType) -> Result<Item> {
    if let Some(item) = marked(value, ty) {
        return item;
    }
    let other = &RustType::Other;
    Ok(match (ty, value) {
        (_, Value::Null | Value::Bool(_)) => Item::Plain(value.clone()),
        (RustType::Option(inner), _) => Item::Some(Some(Box::new(item(value, inner)?))),
        (RustType::F32, Value::Number(_) | Value::String(_)) => Item::F32(float(value)?),
        (RustType::F64, Value::Number(_) | Value::String(_)) => Item::F64(float(value)?),
        (RustType::Int128, Value::String(digits)) => (digits.parse().map(Item::Unsigned))
            .or_else(|_| digits.parse().map(Item::Signed))
            .map_err(|_| format!("{value} is no integer of 128 bits"))?,
        (RustType::Int128, Value::Number(number)) if number.is_f64() => {
            return Err("write an integer beyond 64 bits as a string".into());
        }
        (RustType::Bytes, Value::String(text)) => Item::Bytes(text.clone().into()),
        (RustType::Bytes, Value::Array(_)) => {
            let bytes = Vec::<u8>::deserialize(value).map_err(|error| error.to_string())?;
            Item::Bytes(bytes.into())
        }
        (_, Value::Array(values)) => {
            let items = values.iter().enumerate().map(|(index, value)| match ty {
                RustType::Sequence(ty) => item(value, ty),
                RustType::Tuple(types) => item(value, types.get(index).unwrap_or(other)),
                _ => item(value, other),
            });
            Item::Sequence(items.collect::<Result<_>>()?)
        }
        (_, Value::Object(members)) => {
            let (keys, values) = match ty {
                RustType::Map(keys, values) => (&**keys, &**values),
                _ => (other, other),
            };
            let entries = members
                .iter()
                .map(|(key, value)| entry(key, keys, value, values));
            Item::Map(entries.collect::<Result<_>>()?)
        }
        (_, Value::Number(number)) => match number.as_f64().filter(|_| number.is_f64()) {
            // Both widths read the narrow form, so it is used wherever it loses nothing.
            Some(wide) if f64::from(wide as f32) == wide => Item::F32(wide as f32),
            _ => Item::Plain(value.clone()),
        },
        (_, Value::String(_)) => Item::Plain(value.clone()),
    })
}

/// Reads `{"$base64": …}`, `{"$some": …}` and `{"$TYPE": …}`. Any other object is only an object.
fn marked(value: &Value, ty: &RustType) -> Option<Result<Item>> {
    let (key, inner) = value.as_object().filter(|o| o.len() == 1)?.iter().next()?;
    Some(match key.strip_prefix('$')? {
        "base64" => (inner
            .as_str()
            .and_then(|text| BASE64_STANDARD.decode(text).ok()))
        .map(|bytes| Item::Bytes(bytes.into()))
        .ok_or_else(|| "`$base64` takes a string of base64".into()),
        "some" => {
            let ty = if let RustType::Option(ty) = ty {
                ty
            } else {
                ty
            };
            item(inner, ty).map(|inner| Item::Some(Some(Box::new(inner))))
        }
        name => item(
            inner,
            &Some(RustType::parse(name)).filter(|ty| *ty != RustType::Other)?,
        ),
    })
}

/// JSON's keys are strings, so a key of another type is written as JSON inside one.
fn entry(key: &str, keys: &RustType, value: &Value, values: &RustType) -> Result<(Item, Item)> {
    let written = match keys {
        RustType::Scalar | RustType::Tuple(_) | RustType::Sequence(_) | RustType::Option(_) => {
            serde_json::from_str(key)
                .map_err(|_| format!("the key `{key}` does not suit its map"))?
        }
        _ => Value::from(key),
    };
    let value = item(value, values).map_err(|cause| format!("{cause}, in `{key}`"))?;
    Ok((item(&written, keys)?, value))
}

/// A number, or a string such as `"NaN"` or `"-inf"`.
fn float<F: std::str::FromStr + Into<f64> + Copy>(value: &Value) -> Result<F> {
    let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
    let fits = |float: &F| value.is_string() || f64::is_finite((*float).into());
    let float = text.parse().ok().filter(fits);
    float.ok_or_else(|| format!("{value} is no {}", std::any::type_name::<F>()))
}
