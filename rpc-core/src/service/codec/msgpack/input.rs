//! Splits a payload into MessagePack's tokens.

use bytes::Bytes;
use rmp::Marker;

use super::usual::Usual;
use super::{EXT_I128, EXT_NUMERAL, EXT_OCTETS, EXT_QUOTED, EXT_SOME, EXT_U128, Fault};
use crate::memory::{Payload, copy_bytes};
use crate::service::codec::text::utf8;

/// A scalar, or the header of an array or a map.
#[derive(Clone, Copy)]
pub(super) enum Token<'de> {
    /// A nil inside this many `Some`s.
    Nil(u8),
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    BigUnsigned(&'de [u8; 16]),
    BigSigned(&'de [u8; 16]),
    F32(f32),
    F64(f64),
    Str(&'de str),
    /// A number in decimal, whose type the sender does not know.
    Numeral(&'de str),
    /// A string, which spells the number or the `bool` if that is what is asked for.
    Quoted(&'de str),
    /// A map's key, which is a string unless an integer is asked for. The input has no such form.
    UnsignedKey(u64),
    SignedKey(i64),
    Bin(&'de [u8]),
    /// A sequence of `u8`.
    Octets(&'de [u8]),
    Array(usize),
    Map(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Input<'de> {
    /// What is left of the current part.
    rest: &'de [u8],
    /// The current part and those after it. An inline payload has none.
    parts: &'de [Bytes],
}

impl<'de> Input<'de> {
    /// The sender cuts a payload only around the contents of a `Bytes`. If the transport has cut
    /// it within a value, it is joined, so that every value can be borrowed.
    #[inline(always)]
    pub(super) fn new(payload: &'de mut Payload) -> Self {
        if payload.as_slice().is_none() {
            Self::join_if_cut(payload);
        }
        Self::over(payload)
    }

    #[inline(never)]
    fn join_if_cut(payload: &mut Payload) {
        if !Input::over(payload).reads_to_the_end() {
            *payload = std::mem::take(payload).into_bytes().into();
        }
    }

    #[inline]
    fn over(payload: &'de Payload) -> Self {
        let (rest, parts) = payload.pieces();
        Self { rest, parts }
    }

    fn reads_to_the_end(mut self) -> bool {
        while !self.is_empty() {
            if self.token().is_err() {
                return false;
            }
        }
        true
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.rest.is_empty() && self.parts.len() < 2
    }

    /// The contents of the last token, as a share of the payload unless that is inline.
    #[inline]
    pub(super) fn share(&self, contents: &[u8]) -> Bytes {
        match self.parts.first() {
            Some(part) => part.slice_ref(contents),
            None => copy_bytes(contents),
        }
    }

    /// Takes the usual form of a value if it comes next, which is quicker than reading any token.
    #[inline(always)]
    pub(super) fn usual<T: Usual<'de>>(&mut self) -> Option<T> {
        let (&marker, mut rest) = self.rest.split_first()?;
        let value = T::read(marker, &mut rest)?;
        self.rest = rest;
        Some(value)
    }

    /// Whether it is sure that no nil comes next, in `Some` or not.
    #[inline(always)]
    pub(super) fn has_value(&self) -> bool {
        use Marker::{Ext8, Ext16, Ext32, FixExt1, Null};
        let nils = [Null, FixExt1, Ext8, Ext16, Ext32].map(|marker| marker.to_u8());
        self.rest.first().is_some_and(|first| !nils.contains(first))
    }

    #[inline]
    fn take(&mut self, len: usize) -> Result<&'de [u8], Fault> {
        match self.rest.split_off(..len) {
            Some(bytes) => Ok(bytes),
            None => self.take_from_next_part(len),
        }
    }

    #[cold]
    fn take_from_next_part(&mut self, len: usize) -> Result<&'de [u8], Fault> {
        match self.parts {
            [_, next, ..] if self.rest.is_empty() && len <= next.len() => {
                (self.rest, self.parts) = (&next[len..], &self.parts[1..]);
                Ok(&next[..len])
            }
            _ => Err(Fault::new("the message ends in the middle of a value")),
        }
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<&'de [u8; N], Fault> {
        self.take(N)?.try_into().map_err(Fault::new)
    }

    /// A big-endian unsigned number of `N` bytes.
    #[inline]
    fn number<const N: usize>(&mut self) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        bytes[8 - N..].copy_from_slice(self.array::<N>()?);
        Ok(u64::from_be_bytes(bytes))
    }

    #[inline]
    fn len<const N: usize>(&mut self) -> Result<usize, Fault> {
        Ok(self.number::<N>()? as usize)
    }

    #[inline]
    fn text(&mut self, len: usize) -> Result<&'de str, Fault> {
        utf8(self.take(len)?).ok_or_else(|| Fault::new("a string is not UTF-8"))
    }

    #[inline]
    fn str(&mut self, len: usize) -> Result<Token<'de>, Fault> {
        self.text(len).map(Token::Str)
    }

    #[inline]
    fn bin(&mut self, len: usize) -> Result<Token<'de>, Fault> {
        self.take(len).map(Token::Bin)
    }

    pub(super) fn token(&mut self) -> Result<Token<'de>, Fault> {
        let [first] = *self.array()?;
        Ok(match Marker::from_u8(first) {
            Marker::Null => Token::Nil(0),
            Marker::False => Token::Bool(false),
            Marker::True => Token::Bool(true),
            Marker::FixPos(value) => Token::Unsigned(value.into()),
            Marker::U8 => Token::Unsigned(self.number::<1>()?),
            Marker::U16 => Token::Unsigned(self.number::<2>()?),
            Marker::U32 => Token::Unsigned(self.number::<4>()?),
            Marker::U64 => Token::Unsigned(self.number::<8>()?),
            Marker::FixNeg(value) => Token::Signed(value.into()),
            Marker::I8 => Token::Signed(i8::from_be_bytes(*self.array()?).into()),
            Marker::I16 => Token::Signed(i16::from_be_bytes(*self.array()?).into()),
            Marker::I32 => Token::Signed(i32::from_be_bytes(*self.array()?).into()),
            Marker::I64 => Token::Signed(i64::from_be_bytes(*self.array()?)),
            Marker::F32 => Token::F32(f32::from_be_bytes(*self.array()?)),
            Marker::F64 => Token::F64(f64::from_be_bytes(*self.array()?)),
            Marker::FixStr(len) => self.str(len.into())?,
            Marker::Str8 => self.len::<1>().and_then(|len| self.str(len))?,
            Marker::Str16 => self.len::<2>().and_then(|len| self.str(len))?,
            Marker::Str32 => self.len::<4>().and_then(|len| self.str(len))?,
            Marker::Bin8 => self.len::<1>().and_then(|len| self.bin(len))?,
            Marker::Bin16 => self.len::<2>().and_then(|len| self.bin(len))?,
            Marker::Bin32 => self.len::<4>().and_then(|len| self.bin(len))?,
            Marker::FixArray(len) => Token::Array(len.into()),
            Marker::Array16 => Token::Array(self.len::<2>()?),
            Marker::Array32 => Token::Array(self.len::<4>()?),
            Marker::FixMap(len) => Token::Map(len.into()),
            Marker::Map16 => Token::Map(self.len::<2>()?),
            Marker::Map32 => Token::Map(self.len::<4>()?),
            other => self.extension(other)?,
        })
    }

    fn extension(&mut self, marker: Marker) -> Result<Token<'de>, Fault> {
        let len = match marker {
            Marker::FixExt1 => 1,
            Marker::FixExt2 => 2,
            Marker::FixExt4 => 4,
            Marker::FixExt8 => 8,
            Marker::FixExt16 => 16,
            Marker::Ext8 => self.len::<1>()?,
            Marker::Ext16 => self.len::<2>()?,
            Marker::Ext32 => self.len::<4>()?,
            _ => return Err(Fault::new("a value starts with a reserved byte")),
        };
        match (i8::from_be_bytes(*self.array()?), len) {
            (EXT_OCTETS, _) => self.take(len).map(Token::Octets),
            (EXT_NUMERAL, _) => self.text(len).map(Token::Numeral),
            (EXT_QUOTED, _) => self.text(len).map(Token::Quoted),
            (EXT_SOME, 1) => Ok(Token::Nil(self.array::<1>()?[0])),
            (EXT_U128, 16) => self.array().map(Token::BigUnsigned),
            (EXT_I128, 16) => self.array().map(Token::BigSigned),
            (kind, _) => Err(Fault::new(format_args!(
                "the extension type {kind} is unknown"
            ))),
        }
    }
}
