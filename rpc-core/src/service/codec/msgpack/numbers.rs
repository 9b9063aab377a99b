//! Reads a number as the type that is asked for, where that loses nothing.

use std::str::FromStr;

use serde::de::{Error as _, Unexpected, Visitor};

use super::Fault;
use super::de::mismatch;
use super::input::Token;

/// Gives the visitor the integer that `text` spells.
#[cold]
pub(super) fn integer<'de, V: Visitor<'de>>(text: &str, visitor: V) -> Result<V::Value, Fault> {
    let digits = text.strip_suffix(".0").unwrap_or(text);
    if let Ok(value) = digits.parse() {
        visitor.visit_u64(value)
    } else if let Ok(value) = digits.parse() {
        visitor.visit_i64(value)
    } else if let Ok(value) = digits.parse() {
        visitor.visit_u128(value)
    } else if let Ok(value) = digits.parse() {
        visitor.visit_i128(value)
    } else {
        Err(misfit(text, &visitor))
    }
}

/// Gives the visitor the number that `text` spells, as an integer if it is written as one.
#[cold]
pub(super) fn any<'de, V: Visitor<'de>>(text: &str, visitor: V) -> Result<V::Value, Fault> {
    match text.contains(['.', 'e', 'E']) {
        true => {
            let value = float(Token::Numeral(text), &visitor, |wide| wide)?;
            visitor.visit_f64(value)
        }
        false => integer(text, visitor),
    }
}

/// A float from a token of another type. Text is read to the nearest, and a number only if it is
/// exact, where serde would round it.
#[cold]
pub(super) fn float<F: FromStr + Into<f64> + Copy>(
    token: Token<'_>,
    expected: &dyn serde::de::Expected,
    narrow: fn(f64) -> F,
) -> Result<F, Fault> {
    let whole = |value: i128| Some(narrow(value as f64)).filter(|&f| f.into() as i128 == value);
    let value = match token {
        Token::Unsigned(value) => whole(value.into()),
        Token::Signed(value) => whole(value.into()),
        Token::F64(value) => Some(narrow(value)).filter(|&f| f.into() == value || value.is_nan()),
        Token::Numeral(text) | Token::Quoted(text) => {
            // A number that is too large parses as an infinity.
            let fits =
                |&f: &F| f.into().is_finite() || !text.contains(|c: char| c.is_ascii_digit());
            return (text.parse().ok().filter(fits)).ok_or_else(|| misfit(text, expected));
        }
        _ => None,
    };
    value.ok_or_else(|| mismatch(token, expected))
}

fn misfit(text: &str, expected: &dyn serde::de::Expected) -> Fault {
    Fault::invalid_value(Unexpected::Other(&format!("`{text:.60}`")), expected)
}
