//! Recognises byte containers behind a type parameter, so that a serde codec can move them whole.
//!
//! `Any` cannot do it, because serde's type parameters may borrow. `typeid::of` ignores lifetimes,
//! so each function here names types for which that loses nothing.

use std::any::TypeId;
use std::mem::{ManuallyDrop, transmute_copy};

use bytes::Bytes;

#[inline]
fn is<T: ?Sized, U: 'static>() -> bool {
    typeid::of::<T>() == TypeId::of::<U>()
}

/// The value, if it is a `Bytes` or a reference to one.
#[inline]
pub(crate) fn as_bytes<T: ?Sized>(value: &T) -> Option<&Bytes> {
    let pointer = std::ptr::from_ref(value);
    if is::<T, Bytes>() {
        // SAFETY: `T` is `Bytes`, which has no lifetimes.
        Some(unsafe { &*pointer.cast::<Bytes>() })
    } else if is::<T, &Bytes>() {
        // SAFETY: `T` is `&'x Bytes`, and `'x` outlives the borrow of `value` that we return under.
        Some(unsafe { *pointer.cast::<&Bytes>() })
    } else {
        None
    }
}

/// The value, if it is a `&[u8]` or a `&Vec<u8>`.
#[inline]
pub(crate) fn as_slice<T>(value: &T) -> Option<&[u8]> {
    let pointer = std::ptr::from_ref(value);
    if is::<T, &[u8]>() {
        // SAFETY: `T` is `&'x [u8]`, and `'x` outlives the borrow of `value` that we return under.
        Some(unsafe { *pointer.cast::<&[u8]>() })
    } else if is::<T, &Vec<u8>>() {
        // SAFETY: likewise, for `&'x Vec<u8>`.
        Some(unsafe { *pointer.cast::<&Vec<u8>>() })
    } else {
        None
    }
}

/// The bytes as a `T`, if `T` is `Bytes`.
#[inline]
pub(crate) fn from_bytes<T>(bytes: Bytes) -> Option<T> {
    // SAFETY: `T` is `Bytes`, which has no lifetimes, and the original is not dropped.
    is::<T, Bytes>().then(|| unsafe { transmute_copy(&*ManuallyDrop::new(bytes)) })
}

/// The vector as a `T`, if `T` is `Vec<u8>`.
#[inline]
pub(crate) fn from_vec<T>(vec: Vec<u8>) -> Option<T> {
    // SAFETY: `T` is `Vec<u8>`, which has no lifetimes, and the original is not dropped.
    is::<T, Vec<u8>>().then(|| unsafe { transmute_copy(&*ManuallyDrop::new(vec)) })
}
