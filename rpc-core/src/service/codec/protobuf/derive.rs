//! prost as derived messages see it: the same, but for `bytes` fields.
//!
//! prost clones a `Bytes` to write it and splits one to read it, and the atomic operations that
//! this takes cost more than all the rest of a small message. Short fields are just copied here.

pub use prost::*;

/// What prost's derived code calls for each field.
pub mod encoding {
    pub use prost::encoding::*;

    /// Fields of the type `bytes`.
    pub mod bytes {
        use bytes::{Buf, BufMut, Bytes};
        use prost::DecodeError;
        pub use prost::encoding::bytes::*;
        use prost::encoding::{BytesAdapter, DecodeContext, WireType, bytes as plain, encode_key};

        /// The lengths that take one byte to write.
        const SHORT: usize = 0x80;

        /// Writes a field.
        #[inline]
        pub fn encode(tag: u32, value: &(impl BytesAdapter + AsRef<[u8]>), buf: &mut impl BufMut) {
            let bytes = value.as_ref();
            if bytes.len() >= SHORT {
                return plain::encode(tag, value, buf);
            }
            encode_key(tag, WireType::LengthDelimited, buf);
            buf.put_u8(bytes.len() as u8);
            buf.put_slice(bytes);
        }

        /// Reads a field.
        #[inline]
        pub fn merge(
            wire_type: WireType,
            value: &mut (impl BytesAdapter + From<Bytes>),
            buf: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            let len = buf.chunk().first().map_or(SHORT, |len| usize::from(*len));
            if wire_type != WireType::LengthDelimited || len >= SHORT.min(buf.remaining()) {
                return plain::merge(wire_type, value, buf, context);
            }
            buf.advance(1);
            *value = buf.copy_to_bytes(len).into();
            Ok(())
        }
    }
}
