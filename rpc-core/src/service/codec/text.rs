//! Checks that a peer's bytes are text.

/// `str::from_utf8`, which is several times slower on the short ASCII strings that most fields are.
#[inline(always)]
pub(super) fn utf8(bytes: &[u8]) -> Option<&str> {
    if is_short_ascii(bytes) {
        // SAFETY: ASCII is UTF-8.
        return Some(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes).ok()
}

#[inline(always)]
fn is_short_ascii(bytes: &[u8]) -> bool {
    /// The first and last `N` bytes, which between them cover up to twice that many.
    #[inline(always)]
    fn ends<const N: usize>(bytes: &[u8]) -> Option<[[u8; N]; 2]> {
        Some([*bytes.first_chunk()?, *bytes.last_chunk()?])
    }

    const HIGH_BITS: u64 = u64::from_ne_bytes([0x80; 8]);
    let bits = if let Some([first, last]) = ends(bytes) {
        let mut bits = u64::from_ne_bytes(first) | u64::from_ne_bytes(last);
        match bytes.len() {
            ..=16 => {}
            17..=32 => {
                let inner = ends(&bytes[8..]).zip(ends(&bytes[..bytes.len() - 8]));
                bits |= inner.map_or(HIGH_BITS, |([second, _], [_, third])| {
                    u64::from_ne_bytes(second) | u64::from_ne_bytes(third)
                });
            }
            _ => return false,
        }
        bits
    } else if let Some([first, last]) = ends(bytes) {
        (u32::from_ne_bytes(first) | u32::from_ne_bytes(last)).into()
    } else if let Some([[first], [last]]) = ends(bytes) {
        (first | bytes[bytes.len() / 2] | last).into()
    } else {
        0
    };
    bits & HIGH_BITS == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_byte_is_found_at_every_place_in_every_length() {
        for len in 0..70 {
            let ascii = vec![b'a'; len];
            assert_eq!(utf8(&ascii).map(str::len), Some(len));
            for place in 0..len {
                let mut bytes = ascii.clone();
                bytes[place] = 0x80;
                assert_eq!(utf8(&bytes), None, "at {place} of {len}");
            }
        }
        assert_eq!(utf8("café".as_bytes()), Some("café"));
    }
}
