//! A JSON value whose numbers keep all of their digits.

use std::collections::HashSet;
use std::fmt;

use ringcall::codec::MAX_DEPTH;
use serde::de::{Deserializer as _, Error, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Deserializer, Result, Value, from_str};

/// No integer type has more digits.
const LONGEST_INTEGER: usize = 39;

pub(super) enum Json {
    Null,
    Bool(bool),
    /// As it was written, except that a whole number with a point or an exponent is `DIGITS.0`.
    Number(String),
    String(String),
    Array(Vec<Self>),
    Object(Vec<(String, Self)>),
}

impl Json {
    pub(super) fn parse(raw: &RawValue) -> Result<Self> {
        Self::within(0, raw)
    }

    fn within(depth: usize, raw: &RawValue) -> Result<Self> {
        let (text, inner) = (raw.get(), |raw| Self::within(depth + 1, raw));
        Ok(match text.bytes().next() {
            Some(b'[' | b'{') if depth == MAX_DEPTH => {
                return Err(Error::custom(format!(
                    "it nests more than {MAX_DEPTH} deep"
                )));
            }
            Some(b'[') => {
                let items: Vec<&RawValue> = from_str(text)?;
                Self::Array(items.into_iter().map(inner).collect::<Result<_>>()?)
            }
            Some(b'{') => {
                let members = Deserializer::from_str(text).deserialize_map(Members)?;
                let mut seen = HashSet::new();
                if let Some((name, _)) = members.iter().find(|(name, _)| !seen.insert(name)) {
                    return Err(Error::custom(format!("`{name}` is given twice")));
                }
                let members = members
                    .into_iter()
                    .map(|(name, raw)| Ok((name, inner(raw)?)));
                Self::Object(members.collect::<Result<_>>()?)
            }
            Some(b'"') => Self::String(from_str(text)?),
            Some(b't' | b'f') => Self::Bool(text == "true"),
            Some(b'n') => Self::Null,
            _ => Self::Number(whole(text).unwrap_or_else(|| text.into())),
        })
    }

    /// As serde_json has it. A whole number that a float would round is given as an integer.
    pub(super) fn to_value(&self) -> Result<Value> {
        Ok(match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(*value),
            Self::Number(text) => from_str(
                text.strip_suffix(".0")
                    .filter(|digits| digits.len() > 15)
                    .unwrap_or(text),
            )?,
            Self::String(text) => Value::String(text.clone()),
            Self::Array(items) => items.iter().map(Self::to_value).collect::<Result<_>>()?,
            Self::Object(members) => (members.iter())
                .map(|(name, member)| Ok((name.clone(), member.to_value()?)))
                .collect::<Result<_>>()?,
        })
    }
}

/// `1042.0` for `1042.00` or `1.042e3`, and nothing for a fraction or a plain integer.
fn whole(number: &str) -> Option<String> {
    let (sign, number) = number.split_at(usize::from(number.starts_with('-')));
    let (mantissa, exponent) = match number.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i16>().ok()?),
        None => (Some(number).filter(|number| number.contains('.'))?, 0),
    };
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = [integer, fraction].concat();
    let digits = all.trim_matches('0');
    if digits.is_empty() {
        return Some(format!("{sign}0.0"));
    }
    let trailing = all.len() - all.trim_end_matches('0').len();
    let zeros = trailing
        .checked_add_signed(exponent.into())?
        .checked_sub(fraction.len())?;
    (digits.len() + zeros <= LONGEST_INTEGER)
        .then(|| format!("{sign}{digits}{}.0", "0".repeat(zeros)))
}

/// Reads an object's members in order, with any that repeat.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut map: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
