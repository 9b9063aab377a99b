//! Protobuf's types of field.

use std::marker::PhantomData;

use super::arena::List;
use super::cursor::{Malformed, Merged};
use super::reader::{DELIMITED, EIGHT_BYTES, FOUR_BYTES, Fields, Reader, START_GROUP, VARINT};
use crate::service::codec::text::utf8;

/// A type of field.
pub trait Kind<'a>: Sized {
    /// How a view holds one.
    type Value: 'a;
    /// The value before anything is read.
    const EMPTY: Self::Value;
    /// The low bits of its key.
    const WIRE_TYPE: u32;

    /// Reads one, whose key has been read and checked.
    fn merge(value: &mut Self::Value, key: u32, reader: &mut Reader<'_, 'a>) -> Merged;

    /// Reads a length, and that many bytes of packed values.
    #[inline(always)]
    fn merge_packed(values: &mut List<'a, Self::Value>, reader: &mut Reader<'_, 'a>) -> Merged {
        reader.packed::<Self>(values)
    }
}

macro_rules! varints {
    ($($kind:ident($bits:ident) -> $ty:ty = $empty:literal, $convert:expr;)*) => {$(
        /// The protobuf type of this name.
        pub struct $kind;

        impl<'a> Kind<'a> for $kind {
            type Value = $ty;
            const EMPTY: $ty = $empty;
            const WIRE_TYPE: u32 = VARINT;

            #[inline(always)]
            fn merge(value: &mut $ty, _: u32, reader: &mut Reader<'_, 'a>) -> Merged {
                let $bits = reader.0.varint(u64::MAX);
                *value = $convert;
                Ok(())
            }
        }
    )*};
}

varints! {
    Bool(bits) -> bool = false, bits != 0;
    Int32(bits) -> i32 = 0, bits as i32;
    Int64(bits) -> i64 = 0, bits as i64;
    Uint32(bits) -> u32 = 0, bits as u32;
    Uint64(bits) -> u64 = 0, bits;
    Sint32(bits) -> i32 = 0, (bits as u32 >> 1) as i32 ^ -((bits & 1) as i32);
    Sint64(bits) -> i64 = 0, (bits >> 1) as i64 ^ -((bits & 1) as i64);
}

macro_rules! fixed {
    ($($kind:ident -> $ty:ty = $empty:literal, $wire_type:ident;)*) => {$(
        /// The protobuf type of this name.
        pub struct $kind;

        impl<'a> Kind<'a> for $kind {
            type Value = $ty;
            const EMPTY: $ty = $empty;
            const WIRE_TYPE: u32 = $wire_type;

            #[inline(always)]
            fn merge(value: &mut $ty, _: u32, reader: &mut Reader<'_, 'a>) -> Merged {
                *value = <$ty>::from_le_bytes(reader.0.array());
                Ok(())
            }

            #[inline(always)]
            fn merge_packed(values: &mut List<'a, $ty>, reader: &mut Reader<'_, 'a>) -> Merged {
                let (whole, []) = reader.delimited().as_chunks() else {
                    return Err(Malformed);
                };
                values.extend(reader.arena(), whole.iter().map(|bytes| <$ty>::from_le_bytes(*bytes)))
            }
        }
    )*};
}

fixed! {
    Float -> f32 = 0.0, FOUR_BYTES;
    Fixed32 -> u32 = 0, FOUR_BYTES;
    Sfixed32 -> i32 = 0, FOUR_BYTES;
    Double -> f64 = 0.0, EIGHT_BYTES;
    Fixed64 -> u64 = 0, EIGHT_BYTES;
    Sfixed64 -> i64 = 0, EIGHT_BYTES;
}

/// The protobuf type of this name.
pub struct String;

impl<'a> Kind<'a> for String {
    type Value = &'a str;
    const EMPTY: &'a str = "";
    const WIRE_TYPE: u32 = DELIMITED;

    #[inline(always)]
    fn merge(value: &mut &'a str, _: u32, reader: &mut Reader<'_, 'a>) -> Merged {
        *value = utf8(reader.delimited()).ok_or(Malformed)?;
        Ok(())
    }
}

/// The protobuf type of this name.
pub struct Bytes;

impl<'a> Kind<'a> for Bytes {
    type Value = &'a [u8];
    const EMPTY: &'a [u8] = &[];
    const WIRE_TYPE: u32 = DELIMITED;

    #[inline(always)]
    fn merge(value: &mut &'a [u8], _: u32, reader: &mut Reader<'_, 'a>) -> Merged {
        *value = reader.delimited();
        Ok(())
    }
}

/// A message whose fields are `M`.
pub struct Message<M>(PhantomData<M>);

impl<'a, M: Fields<'a>> Kind<'a> for Message<M> {
    type Value = M;
    const EMPTY: M = M::EMPTY;
    const WIRE_TYPE: u32 = DELIMITED;

    #[inline(always)]
    fn merge(fields: &mut M, _: u32, reader: &mut Reader<'_, 'a>) -> Merged {
        reader.message(fields)
    }
}

/// A group whose fields are `M`.
pub struct Group<M>(PhantomData<M>);

impl<'a, M: Fields<'a>> Kind<'a> for Group<M> {
    type Value = M;
    const EMPTY: M = M::EMPTY;
    const WIRE_TYPE: u32 = START_GROUP;

    #[inline(always)]
    fn merge(fields: &mut M, key: u32, reader: &mut Reader<'_, 'a>) -> Merged {
        reader.group(key, fields)
    }
}

/// The value of an enum that has this number, or else the one numbered `default`.
#[inline]
pub fn enumeration<E: TryFrom<i32> + Default>(number: i32, default: i32) -> E {
    let known = E::try_from(number).or_else(|_| E::try_from(default));
    known.unwrap_or_default()
}
