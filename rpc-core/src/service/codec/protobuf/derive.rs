//! prost as derived messages see it: the same bytes and errors, from quicker functions.
//!
//! prost writes a varint a byte at a time, and checks for room before each. It also clones a
//! `Bytes` to write it and splits one to read it, and the atomic operations that this takes cost
//! more than all the rest of a small message.

pub use prost::*;

/// What prost's derived code calls for each field.
pub mod encoding {
    use ::bytes::{Buf, BufMut};
    pub use prost::encoding::*;

    /// The lengths that take one byte to write.
    const SHORT: usize = 0x80;

    /// Writes varints, with one check for room.
    #[inline(always)]
    fn put_varints<const N: usize>(values: [u64; N], buf: &mut impl BufMut) {
        const LONGEST: usize = 10;
        let room = buf.chunk_mut();
        if room.len() < N * LONGEST {
            return (values.into_iter()).for_each(|value| put_varint_slowly(value, buf));
        }
        let (start, mut len) = (room.as_mut_ptr(), 0);
        let mut put = |byte| {
            // SAFETY: no varint is longer than `LONGEST`, and there is that much room for each.
            unsafe { start.add(len).write(byte) };
            len += 1;
        };
        for mut value in values {
            while value >= 0x80 {
                put(value as u8 | 0x80);
                value >>= 7;
            }
            put(value as u8);
        }
        // SAFETY: that many bytes of the chunk were written.
        unsafe { buf.advance_mut(len) };
    }

    #[cold]
    #[inline(never)]
    fn put_varint_slowly(value: u64, buf: &mut impl BufMut) {
        encode_varint(value, buf);
    }

    #[inline(always)]
    fn key(tag: u32, wire_type: WireType) -> u64 {
        (tag << 3 | wire_type as u32).into()
    }

    /// Writes what comes before the `len` bytes of a field.
    #[inline(always)]
    fn put_prefix(tag: u32, len: usize, buf: &mut impl BufMut) {
        put_varints([key(tag, WireType::LengthDelimited), len as u64], buf);
    }

    /// The contents of a field whose length is one byte, if they are all in the chunk.
    #[inline(always)]
    fn short_contents(wire_type: WireType, buf: &impl Buf) -> Option<&[u8]> {
        let (&len, rest) = buf.chunk().split_first()?;
        let is_short = wire_type == WireType::LengthDelimited && usize::from(len) < SHORT;
        rest.get(..len.into()).filter(|_| is_short)
    }

    macro_rules! varints {
        ($($name:ident($value:ident: $ty:ident) $bits:expr;)*) => {$(
            /// Fields of this type.
            pub mod $name {
                use core::primitive::$ty;

                pub use prost::encoding::$name::*;

                use super::{BufMut, WireType, encoded_len_varint, key, put_prefix, put_varints};

                #[inline(always)]
                fn bits(&$value: &$ty) -> u64 {
                    $bits
                }

                /// Writes a field.
                #[inline(always)]
                pub fn encode(tag: u32, value: &$ty, buf: &mut impl BufMut) {
                    put_varints([key(tag, WireType::Varint), bits(value)], buf);
                }

                /// Writes a packed field.
                #[inline]
                pub fn encode_packed(tag: u32, values: &[$ty], buf: &mut impl BufMut) {
                    if !values.is_empty() {
                        put_prefix(tag, values.iter().map(bits).map(encoded_len_varint).sum(), buf);
                        values.iter().for_each(|value| put_varints([bits(value)], buf));
                    }
                }
            }
        )*};
    }

    varints! {
        bool(value: bool) value.into();
        int32(value: i32) value as u64;
        int64(value: i64) value as u64;
        uint32(value: u32) value.into();
        uint64(value: u64) value;
        sint32(value: i32) (((value << 1) ^ (value >> 31)) as u32).into();
        sint64(value: i64) ((value << 1) ^ (value >> 63)) as u64;
    }

    macro_rules! fixed {
        ($($name:ident($ty:ty) $wire_type:ident;)*) => {$(
            /// Fields of this type.
            pub mod $name {
                pub use prost::encoding::$name::*;
                use zerocopy::IntoBytes;

                use super::{BufMut, WireType, key, put_prefix, put_varints};

                /// Writes a field.
                #[inline(always)]
                pub fn encode(tag: u32, value: &$ty, buf: &mut impl BufMut) {
                    let key = key(tag, WireType::$wire_type);
                    if key < 0x80 {
                        let mut field = [key as u8; 1 + size_of::<$ty>()];
                        field[1..].copy_from_slice(&value.to_le_bytes());
                        return buf.put_slice(&field);
                    }
                    put_varints([key], buf);
                    buf.put_slice(&value.to_le_bytes());
                }

                /// Writes a packed field.
                #[cfg(target_endian = "little")]
                #[inline]
                pub fn encode_packed(tag: u32, values: &[$ty], buf: &mut impl BufMut) {
                    if !values.is_empty() {
                        put_prefix(tag, size_of_val(values), buf);
                        buf.put_slice(values.as_bytes());
                    }
                }
            }
        )*};
    }

    fixed! {
        float(f32) ThirtyTwoBit;
        fixed32(u32) ThirtyTwoBit;
        sfixed32(i32) ThirtyTwoBit;
        double(f64) SixtyFourBit;
        fixed64(u64) SixtyFourBit;
        sfixed64(i64) SixtyFourBit;
    }

    /// Fields of the type `string`.
    pub mod string {
        use prost::DecodeError;
        use prost::encoding::string as plain;
        pub use prost::encoding::string::*;

        use super::{Buf, BufMut, DecodeContext, WireType, put_prefix, short_contents};
        use crate::service::codec::text::utf8;

        /// Writes a field.
        #[inline(always)]
        pub fn encode(tag: u32, value: &String, buf: &mut impl BufMut) {
            put_prefix(tag, value.len(), buf);
            buf.put_slice(value.as_bytes());
        }

        /// Writes a repeated field.
        #[inline]
        pub fn encode_repeated(tag: u32, values: &[String], buf: &mut impl BufMut) {
            values.iter().for_each(|value| encode(tag, value, buf));
        }

        /// Reads a field.
        #[inline]
        pub fn merge(
            wire_type: WireType,
            value: &mut String,
            buf: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            let Some(text) = short_contents(wire_type, buf).and_then(utf8) else {
                return plain::merge(wire_type, value, buf, context);
            };
            match value.capacity() {
                0 => *value = text.to_owned(),
                _ => text.clone_into(value),
            }
            buf.advance(1 + value.len());
            Ok(())
        }

        /// Reads one value of a repeated field.
        #[inline]
        pub fn merge_repeated(
            wire_type: WireType,
            values: &mut Vec<String>,
            buf: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            let mut value = String::new();
            merge(wire_type, &mut value, buf, context)?;
            values.push(value);
            Ok(())
        }
    }

    /// Fields of the type `bytes`.
    pub mod bytes {
        use ::bytes::Bytes;
        use prost::DecodeError;
        use prost::encoding::bytes as plain;
        pub use prost::encoding::bytes::*;

        use super::{
            Buf, BufMut, BytesAdapter, DecodeContext, WireType, put_prefix, short_contents,
        };
        use crate::memory::is_kept;

        /// Writes a field.
        #[inline]
        pub fn encode(tag: u32, value: &(impl BytesAdapter + AsRef<[u8]>), buf: &mut impl BufMut) {
            let bytes = value.as_ref();
            if is_kept(bytes) {
                return plain::encode(tag, value, buf);
            }
            put_prefix(tag, bytes.len(), buf);
            buf.put_slice(bytes);
        }

        /// Writes a repeated field.
        #[inline]
        pub fn encode_repeated(
            tag: u32,
            values: &[impl BytesAdapter + AsRef<[u8]>],
            buf: &mut impl BufMut,
        ) {
            values.iter().for_each(|value| encode(tag, value, buf));
        }

        /// Reads a field.
        #[inline]
        pub fn merge(
            wire_type: WireType,
            value: &mut (impl BytesAdapter + From<Bytes>),
            buf: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            let Some(len) = short_contents(wire_type, buf).map(<[u8]>::len) else {
                return plain::merge(wire_type, value, buf, context);
            };
            buf.advance(1);
            // Dropping the old value first would send the new one through the stack.
            drop(std::mem::replace(value, buf.copy_to_bytes(len).into()));
            Ok(())
        }
    }

    /// prost's functions that read one level deeper, behind a check of the stack.
    macro_rules! descents {
        ($kind:ident $(, $tag:ident)?) => {
            descents!(@ $kind merge(M) [] $($tag)?);
            descents!(@ $kind merge_repeated(Vec<M>) [Default] $($tag)?);
        };
        (@ $kind:ident $name:ident($into:ty) [$($bound:ident)?] $($tag:ident)?) => {
            /// Reads one value of a field.
            #[inline(always)]
            pub fn $name<M: prost::Message $(+ $bound)?>(
                $($tag: u32,)?
                wire_type: super::WireType,
                into: &mut $into,
                buf: &mut impl super::Buf,
                context: super::DecodeContext,
            ) -> Result<(), prost::DecodeError> {
                if crate::sys::stack::is_low() {
                    return Err(super::out_of_stack());
                }
                prost::encoding::$kind::$name($($tag,)? wire_type, into, buf, context)
            }
        };
    }

    #[cold]
    #[expect(deprecated, reason = "prost has no other way to make this error")]
    fn out_of_stack() -> prost::DecodeError {
        prost::DecodeError::new(
            "recursion limit reached: messages of this size nest too deeply for the thread's stack",
        )
    }

    /// Fields that are groups.
    pub mod group {
        pub use prost::encoding::group::*;

        descents!(group, tag);
    }

    /// Fields that are messages.
    pub mod message {
        use prost::Message;
        pub use prost::encoding::message::*;

        use super::{BufMut, put_prefix};

        descents!(message);

        /// Writes a field.
        #[inline]
        pub fn encode(tag: u32, message: &impl Message, buf: &mut impl BufMut) {
            put_prefix(tag, message.encoded_len(), buf);
            message.encode_raw(buf);
        }
    }
}
