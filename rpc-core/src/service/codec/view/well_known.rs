//! Views of the types of `google.protobuf`, which no user's crate may implement a trait for.

use super::Viewable;
use super::cursor::Merged;
use super::kinds::{self, Kind};
use super::reader::{Fields, Reader};

ringcall_macros::well_known_views!();

/// prost takes a Rust value for the message that wraps it, such as `u32` for `UInt32Value`.
macro_rules! wrappers {
    ($($owned:ty => $borrowed:ty, $kind:ident;)*) => {$(
        impl<'a> Fields<'a> for $borrowed {
            const EMPTY: Self = <kinds::$kind as Kind<'a>>::EMPTY;

            #[inline(always)]
            fn merge_field(&mut self, key: u32, reader: &mut Reader<'_, 'a>) -> Merged {
                match key >> 3 {
                    1 => reader.plain::<kinds::$kind>(key, self),
                    _ => reader.skip(key),
                }
            }
        }

        impl Viewable for $owned {
            type Ref<'a> = $borrowed;
            type Fields<'a> = $borrowed;

            #[inline]
            fn lend<'a, 'bytes: 'a>(fields: &'a Self::Fields<'bytes>) -> Self::Ref<'a> {
                *fields
            }
        }
    )*};
}

wrappers! {
    bool => bool, Bool;
    i32 => i32, Int32;
    i64 => i64, Int64;
    u32 => u32, Uint32;
    u64 => u64, Uint64;
    f32 => f32, Float;
    f64 => f64, Double;
    String => &'a str, String;
    Vec<u8> => &'a [u8], Bytes;
}

/// `Empty`, and any group that is unknown.
impl<'a> Fields<'a> for () {
    const EMPTY: Self = ();

    #[inline(always)]
    fn merge_field(&mut self, key: u32, reader: &mut Reader<'_, 'a>) -> Merged {
        reader.skip(key)
    }
}

impl Viewable for () {
    type Ref<'a> = ();
    type Fields<'a> = ();

    #[inline]
    fn lend<'a, 'bytes: 'a>((): &'a Self::Fields<'bytes>) -> Self::Ref<'a> {}
}
