//! An encoded message, and the readers that codecs use.

use std::collections::VecDeque;

use bytes::{Buf, BufMut, Bytes};
use prost::{DecodeError, Message};

use super::small_buf::SmallBuf;
use crate::sys::deferred_drop;

/// The bytes of one encoded message, in one piece or several.
///
/// Only the sequence of bytes is sure to reach the peer: where it is cut into parts may change.
pub struct Payload(pub(super) SmallBuf);

impl Payload {
    /// A payload with a copy of these bytes.
    #[inline]
    pub fn copy_from_slice(bytes: &[u8]) -> Self {
        SmallBuf::copy(bytes, 0).map_or_else(|| Self::copy_large(bytes), Self)
    }

    #[inline(never)]
    fn copy_large(bytes: &[u8]) -> Self {
        Self::join([Bytes::copy_from_slice(bytes)])
    }

    /// Joins parts whose owners are ringcall's own, or guarded already.
    pub(crate) fn join(parts: impl IntoIterator<Item = Bytes>) -> Self {
        let mut payload = Self::default();
        parts.into_iter().for_each(|part| payload.0.append(part));
        payload
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.data.len() + self.0.in_parts
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are in one piece.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        let (first, parts) = self.pieces();
        (parts.len() < 2).then_some(first)
    }

    /// The first piece, and every piece as `Bytes`, of which a small payload has none.
    #[inline]
    pub(crate) fn pieces(&self) -> (&[u8], &[Bytes]) {
        match &self.0.parts[..] {
            [] => (&self.0.data, &[]),
            parts => (&parts[0], parts),
        }
    }

    /// The bytes in one piece, which copies them if they are in several.
    pub fn into_bytes(mut self) -> Bytes {
        match self.pieces() {
            (small, []) => copy_bytes(small),
            (_, [_]) => self.0.parts.swap_remove(0),
            (_, parts) => parts.concat().into(),
        }
    }

    /// A `Buf` over the bytes.
    pub fn into_reader(self) -> PayloadReader {
        PayloadReader {
            remaining: self.len(),
            parts: self.into_parts(),
        }
    }

    /// The protobuf message that the bytes hold, whose large fields are slices of them.
    #[inline(always)]
    pub(crate) fn decode_protobuf<T: Message + Default>(&mut self) -> Result<T, DecodeError> {
        match self.pieces() {
            (rest, parts @ ([] | [_])) => {
                // Each function that returns a message copies it, and stalls on its fresh fields.
                let (mut message, owner) = (T::default(), parts.first());
                message.merge(SliceReader { rest, owner })?;
                Ok(message)
            }
            _ => std::mem::take(self).decode_parts(),
        }
    }

    #[inline(never)]
    fn decode_parts<T: Message + Default>(self) -> Result<T, DecodeError> {
        T::decode(self.into_reader())
    }

    /// The pieces in order, none of them empty.
    pub(crate) fn into_parts(mut self) -> VecDeque<Bytes> {
        match self.pieces() {
            (small @ [_, ..], []) => [copy_bytes(small)].into(),
            _ => std::mem::take(&mut self.0.parts).into(),
        }
    }
}

impl Default for Payload {
    #[inline]
    fn default() -> Self {
        Self(SmallBuf::new())
    }
}

impl Clone for Payload {
    fn clone(&self) -> Self {
        match self.pieces() {
            (small, []) => Self::copy_from_slice(small),
            (_, parts) => Self::join(parts.iter().cloned()),
        }
    }
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Payload({} bytes)", self.len())
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self::from_iter([bytes])
    }
}

impl FromIterator<Bytes> for Payload {
    /// Joins the parts without copying them.
    fn from_iter<I: IntoIterator<Item = Bytes>>(parts: I) -> Self {
        Self::join(parts.into_iter().map(deferred_drop::guard))
    }
}

/// `Bytes::copy_from_slice`, in a form that is inlined.
#[inline]
pub(crate) fn copy_bytes(bytes: &[u8]) -> Bytes {
    Box::<[u8]>::from(bytes).into()
}

/// Reads a payload of one piece. A plain slice would take three times as long to give `Bytes`.
struct SliceReader<'a> {
    rest: &'a [u8],
    owner: Option<&'a Bytes>,
}

impl Buf for SliceReader<'_> {
    #[inline]
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        self.rest
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.rest = &self.rest[count..];
    }

    #[inline]
    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        let bytes;
        (bytes, self.rest) = self.rest.split_at(len);
        match self.owner {
            Some(owner) => owner.slice_ref(bytes),
            None => copy_bytes(bytes),
        }
    }
}

/// Reads a [`Payload`]. `copy_to_bytes` copies nothing when the bytes lie within one part.
#[derive(Debug)]
pub struct PayloadReader {
    parts: VecDeque<Bytes>,
    remaining: usize,
}

impl Buf for PayloadReader {
    #[inline]
    fn remaining(&self) -> usize {
        self.remaining
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        self.parts.front().map_or(&[], |part| part)
    }

    #[inline]
    fn advance(&mut self, mut count: usize) {
        assert!(
            count <= self.remaining,
            "advanced past the end of a payload"
        );
        self.remaining -= count;
        while let Some(part) = self.parts.front_mut() {
            if count < part.len() {
                return part.advance(count);
            }
            count -= part.len();
            self.parts.pop_front();
        }
    }

    fn copy_to_bytes(&mut self, len: usize) -> Bytes {
        if let Some(part) = self.parts.front().filter(|part| len <= part.len()) {
            let bytes = part.slice(..len);
            self.advance(len);
            return bytes;
        }
        assert!(len <= self.remaining, "read past the end of a payload");
        let mut joined = Vec::with_capacity(len);
        joined.put(self.take(len));
        joined.into()
    }
}
