//! The forms in which most values come, read without a token in between.

use crate::service::codec::text::utf8;

// Markers. The length of a short map or string is added to its own.
const FIX_MAP: u8 = 0x80;
const FIX_STR: u8 = 0xa0;
const FALSE: u8 = 0xc2;
const TRUE: u8 = 0xc3;
const F32: u8 = 0xca;
const F64: u8 = 0xcb;
const U8: u8 = 0xcc;
const U16: u8 = 0xcd;
const U32: u8 = 0xce;
const U64: u8 = 0xcf;

/// A value that a type can ask for.
pub(super) trait Usual<'de>: Sized {
    /// Reads what follows `marker`, or gives `None` to leave it to `Input::token`.
    fn read(marker: u8, rest: &mut &'de [u8]) -> Option<Self>;
}

#[inline(always)]
fn chunk<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    let chunk;
    (chunk, *rest) = rest.split_first_chunk()?;
    Some(*chunk)
}

impl Usual<'_> for u64 {
    #[inline(always)]
    fn read(marker: u8, rest: &mut &[u8]) -> Option<Self> {
        Some(match marker {
            ..0x80 => marker.into(),
            U8 => u8::from_be_bytes(chunk(rest)?).into(),
            U16 => u16::from_be_bytes(chunk(rest)?).into(),
            U32 => u32::from_be_bytes(chunk(rest)?).into(),
            U64 => u64::from_be_bytes(chunk(rest)?),
            _ => return None,
        })
    }
}

impl Usual<'_> for bool {
    #[inline(always)]
    fn read(marker: u8, _: &mut &[u8]) -> Option<Self> {
        matches!(marker, FALSE | TRUE).then_some(marker == TRUE)
    }
}

impl Usual<'_> for f32 {
    #[inline(always)]
    fn read(marker: u8, rest: &mut &[u8]) -> Option<Self> {
        chunk(rest)
            .filter(|_| marker == F32)
            .map(Self::from_be_bytes)
    }
}

impl Usual<'_> for f64 {
    #[inline(always)]
    fn read(marker: u8, rest: &mut &[u8]) -> Option<Self> {
        chunk(rest)
            .filter(|_| marker == F64)
            .map(Self::from_be_bytes)
    }
}

impl<'de> Usual<'de> for &'de str {
    #[inline(always)]
    fn read(marker: u8, rest: &mut &'de [u8]) -> Option<Self> {
        let len = marker.checked_sub(FIX_STR).filter(|len| *len < 32)?;
        utf8(rest.split_off(..usize::from(len))?)
    }
}

/// The number of entries in a map.
pub(super) struct Entries(pub(super) usize);

impl Usual<'_> for Entries {
    #[inline(always)]
    fn read(marker: u8, _: &mut &[u8]) -> Option<Self> {
        let len = marker.checked_sub(FIX_MAP).filter(|len| *len < 16)?;
        Some(Self(len.into()))
    }
}
