//! Reads MessagePack as serde's data model. It refuses whatever it could read only by guessing.

mod access;

use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer as _, Error as _, Unexpected, Visitor,
};

use self::access::Items;
use super::input::{Input, Token};
use super::reading::Reading;
use super::usual::{Entries, Usual};
use super::{Fault, MAX_DEPTH, MAX_WRAPPERS, numbers, visitors};
use crate::service::codec::cast;
use crate::sys::stack;

pub(super) struct Deserializer<'de> {
    input: Input<'de>,
    /// A token that was read and put back.
    next: Option<Token<'de>>,
    depth: usize,
    wrappers: usize,
    /// The last name that was read as a token.
    field: &'de str,
    reading: Reading,
}

impl<'de> Deserializer<'de> {
    #[inline]
    pub(super) fn new(input: Input<'de>) -> Self {
        Self {
            input,
            next: None,
            depth: 0,
            wrappers: 0,
            field: "",
            reading: Reading::default(),
        }
    }

    /// Reads all of the input as a `T`.
    #[inline]
    pub(super) fn message<T: Deserialize<'de>>(&mut self) -> Result<T, Fault> {
        let start = self.input;
        loop {
            let fault = match T::deserialize(&mut *self) {
                Ok(_) if !self.input.is_empty() => {
                    return Err(Fault::new("there are bytes after the end of the message"));
                }
                Ok(message) if self.reading.is_final() => return Ok(message),
                other => other.err(),
            };
            self.reading.revise(fault)?;
            (self.input, self.next, self.field) = (start, None, "");
        }
    }

    #[inline(always)]
    fn usual<T: Usual<'de>>(&mut self) -> Option<T> {
        match self.next {
            None => self.input.usual(),
            Some(_) => None,
        }
    }

    #[inline]
    fn token(&mut self) -> Result<Token<'de>, Fault> {
        match self.next.take() {
            Some(token) => Ok(token),
            None => self.input.token(),
        }
    }

    /// The next token, for a visitor that takes bytes in one piece.
    #[inline]
    fn token_as_bin(&mut self) -> Result<Token<'de>, Fault> {
        Ok(match self.token()? {
            Token::Octets(contents) => Token::Bin(contents),
            other => other,
        })
    }

    /// Every step that a type could repeat without end passes through here or through `wrapped`.
    #[inline]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<T, Fault> {
        if self.depth == MAX_DEPTH {
            return Err(Fault::too_deep());
        } else if stack::is_low() {
            return Err(Fault::new("values nest too deeply for the thread's stack"));
        }
        self.depth += 1;
        let value = read(self);
        self.depth -= 1;
        value
    }

    #[inline]
    fn wrapped<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Fault>) -> Result<T, Fault> {
        if self.wrappers == MAX_WRAPPERS {
            return Err(Fault::too_wrapped());
        }
        self.wrappers += 1;
        let value = read(self);
        self.wrappers -= 1;
        value
    }

    #[inline]
    fn items<T>(
        &mut self,
        len: usize,
        read: impl FnOnce(&mut Items<'_, 'de>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.nested(|deserializer| {
            let mut items = Items {
                deserializer,
                left: len,
                is_struct: false,
                field: "",
            };
            let value = read(&mut items)?;
            match items.left {
                0 => Ok(value),
                left => Err(too_many(len, len - left)),
            }
        })
    }

    #[inline]
    fn some<V: Visitor<'de>>(&mut self, token: Token<'de>, visitor: V) -> Result<V::Value, Fault> {
        self.next = Some(token);
        self.wrapped(|deserializer| visitor.visit_some(deserializer))
    }

    /// A nil inside `somes` of `Some`. A field that tells a null from its absence writes
    /// `Some(None)`, and reads that with the inner option alone.
    #[cold]
    fn some_nil<V: Visitor<'de>>(&mut self, somes: u8, visitor: V) -> Result<V::Value, Fault> {
        let option = typeid::of::<V>();
        if self.reading.is_shallow(option) {
            return visitor.visit_none();
        }
        (self.some(Token::Nil(somes - 1), visitor))
            .inspect_err(|_| self.reading.note_shallow(option))
    }

    /// Reads the next token ahead, if it is a key that JSON would have as a string.
    #[cold]
    fn quote_key(&mut self) -> Result<(), Fault> {
        self.next = Some(match self.token()? {
            Token::Unsigned(value) => Token::UnsignedKey(value),
            Token::Signed(value) => Token::SignedKey(value),
            other => other,
        });
        Ok(())
    }

    #[inline(never)]
    fn key<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        if self.reading.has_string_keys() {
            self.quote_key()?;
        }
        seed.deserialize(self)
    }

    #[inline(never)]
    fn as_it_comes<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Fault> {
        let token = self.token()?;
        self.visit(token, visitor)
    }

    #[inline(never)]
    fn any_integer<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Fault> {
        match self.token()? {
            Token::Unsigned(value) | Token::UnsignedKey(value) => visitor.visit_u64(value),
            Token::Signed(value) | Token::SignedKey(value) => visitor.visit_i64(value),
            Token::Numeral(text) | Token::Quoted(text) => numbers::integer(text, visitor),
            other => self.visit(other, visitor),
        }
    }

    #[cold]
    fn any_bool<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value, Fault> {
        match self.token()? {
            Token::Quoted(text @ ("true" | "false")) => visitor.visit_bool(text == "true"),
            other => self.visit(other, visitor),
        }
    }

    #[cold]
    fn any_f32(&mut self, expected: &dyn de::Expected) -> Result<f32, Fault> {
        match self.token()? {
            Token::F32(value) => Ok(value),
            other => numbers::float(other, expected, |wide| wide as f32),
        }
    }

    #[cold]
    fn any_f64(&mut self, expected: &dyn de::Expected) -> Result<f64, Fault> {
        match self.token()? {
            Token::F64(value) => Ok(value),
            Token::F32(value) => Ok(value.into()),
            other => numbers::float(other, expected, |wide| wide),
        }
    }

    fn any_map(&mut self, expected: &dyn de::Expected) -> Result<usize, Fault> {
        match self.token()? {
            Token::Map(len) => Ok(len),
            other => Err(mismatch(other, expected)),
        }
    }

    /// Reads ahead what an option holds, and gives the `Some`s around it if it is a nil.
    fn nil(&mut self) -> Result<Option<u8>, Fault> {
        self.next = match self.token()? {
            Token::Nil(somes) => return Ok(Some(somes)),
            other => Some(other),
        };
        Ok(None)
    }

    #[inline]
    fn visit<V: Visitor<'de>>(&mut self, token: Token<'de>, visitor: V) -> Result<V::Value, Fault> {
        match token {
            Token::Nil(0) => visitor.visit_unit(),
            Token::Nil(somes) => self.some(Token::Nil(somes - 1), visitor),
            Token::Bool(value) => visitor.visit_bool(value),
            Token::Unsigned(value) => visitor.visit_u64(value),
            Token::Signed(value) => visitor.visit_i64(value),
            Token::BigUnsigned(bytes) => visitor.visit_u128(u128::from_be_bytes(*bytes)),
            Token::BigSigned(bytes) => visitor.visit_i128(i128::from_be_bytes(*bytes)),
            Token::F32(value) => visitor.visit_f32(value),
            Token::F64(value) => visitor.visit_f64(value),
            Token::Str(value) | Token::Quoted(value) => visitor.visit_borrowed_str(value),
            Token::Numeral(text) => numbers::any(text, visitor),
            Token::UnsignedKey(value) => visitor.visit_string(value.to_string()),
            Token::SignedKey(value) => visitor.visit_string(value.to_string()),
            Token::Bin(value) => visitor.visit_borrowed_bytes(value),
            Token::Octets(value) => {
                SeqDeserializer::new(value.iter().copied()).deserialize_any(visitor)
            }
            Token::Array(len) => self.items(len, |items| visitor.visit_seq(items)),
            Token::Map(len) => self.items(len, |items| visitor.visit_map(items)),
        }
    }
}

#[cold]
fn too_many(found: usize, expected: usize) -> Fault {
    Fault::new(format_args!("found {found} items, expected {expected}"))
}

#[cold]
pub(super) fn mismatch(token: Token<'_>, expected: &dyn de::Expected) -> Fault {
    let found = match token {
        Token::Nil(_) => Unexpected::Other("nil"),
        Token::Bool(value) => Unexpected::Bool(value),
        Token::Unsigned(value) | Token::UnsignedKey(value) => Unexpected::Unsigned(value),
        Token::Signed(value) | Token::SignedKey(value) => Unexpected::Signed(value),
        Token::BigUnsigned(_) | Token::BigSigned(_) => Unexpected::Other("128-bit integer"),
        Token::F32(value) => Unexpected::Float(value.into()),
        Token::F64(value) => Unexpected::Float(value),
        Token::Numeral(_) => Unexpected::Other("number"),
        Token::Str(_) | Token::Quoted(_) => Unexpected::Other("string"),
        Token::Bin(value) => Unexpected::Bytes(value),
        Token::Octets(_) | Token::Array(_) => Unexpected::Seq,
        Token::Map(_) => Unexpected::Map,
    };
    Fault::invalid_type(found, expected)
}

macro_rules! strings {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            match self.usual() {
                Some(text) => visitor.visit_borrowed_str(text),
                None => self.as_it_comes(visitor),
            }
        }
    )*};
}

macro_rules! integers {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            match self.usual() {
                Some(value) => visitor.visit_u64(value),
                None => self.any_integer(visitor),
            }
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Deserializer<'de> {
    type Error = Fault;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let token = match self.token()? {
            Token::Bin(bytes) => (self.reading.bytes(bytes, visitors::buffers::<V>()))
                .map_or(Token::Octets(bytes), Token::Bin),
            Token::Nil(1..) if self.reading.buffers_plain_nils() => Token::Nil(0),
            other => other,
        };
        self.visit(token, visitor)
    }

    strings!(deserialize_char deserialize_str deserialize_string);

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.as_it_comes(visitor)
    }

    integers! {
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.usual() {
            Some(value) => visitor.visit_bool(value),
            None => self.any_bool(visitor),
        }
    }

    #[inline]
    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.token()? {
            Token::Nil(_) => visitor.visit_unit(),
            other => self.visit(other, visitor),
        }
    }

    #[inline]
    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_unit(visitor)
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let token = self.token_as_bin()?;
        self.visit(token, visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_bytes(visitor)
    }

    #[inline]
    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let value = self.usual().map_or_else(|| self.any_f32(&visitor), Ok)?;
        visitor.visit_f32(value)
    }

    #[inline]
    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let value = self.usual().map_or_else(|| self.any_f64(&visitor), Ok)?;
        visitor.visit_f64(value)
    }

    /// serde has no way to hand a visitor shared bytes, so the visitor of `Bytes` is bypassed.
    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let token = self.token_as_bin()?;
        if let Token::Bin(contents) = token
            && visitors::makes_bytes::<V>()
            && let Some(bytes) = cast::from_bytes(self.input.share(contents))
        {
            return Ok(bytes);
        }
        self.visit(token, visitor)
    }

    /// The visitor of `Vec<u8>` would take one byte at a time, so it is bypassed too.
    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.token_as_bin()? {
            Token::Array(len) => self.items(len, |items| visitor.visit_seq(items)),
            Token::Bin(contents) => {
                if visitors::makes_byte_vec::<V>()
                    && let Some(vec) = cast::from_vec(contents.to_vec())
                {
                    return Ok(vec);
                }
                self.visit(Token::Octets(contents), visitor)
            }
            other => Err(mismatch(other, &visitor)),
        }
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        self.deserialize_seq(visitor)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let has_value = self.next.is_none() && self.input.has_value();
        match if has_value { None } else { self.nil()? } {
            Some(0) => visitor.visit_none(),
            Some(somes) => self.some_nil(somes, visitor),
            None => self.wrapped(|deserializer| visitor.visit_some(deserializer)),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Fault> {
        // serde_json's `RawValue` writes itself as a struct, and asks for a newtype.
        if name == "$serde_json::private::RawValue" {
            return self.deserialize_map(visitor);
        }
        self.wrapped(|deserializer| visitor.visit_newtype_struct(deserializer))
    }

    /// serde would also fill the fields from an array, by position.
    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let len = match self.usual() {
            Some(Entries(len)) => len,
            None => self.any_map(&visitor)?,
        };
        self.items(len, |items| {
            items.is_struct = true;
            visitor.visit_map(items)
        })
    }

    /// serde would also take a number, as a position.
    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.token()? {
            Token::Str(name) | Token::Quoted(name) => {
                self.field = name;
                visitor.visit_borrowed_str(name)
            }
            key @ (Token::UnsignedKey(_) | Token::SignedKey(_)) => self.visit(key, visitor),
            other => Err(mismatch(other, &visitor)),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        match self.token()? {
            Token::Str(name) | Token::Quoted(name) => {
                visitor.visit_enum(BorrowedStrDeserializer::new(name))
            }
            Token::Map(1) => visitor.visit_enum(self),
            other => Err(mismatch(other, &visitor)),
        }
    }
}
