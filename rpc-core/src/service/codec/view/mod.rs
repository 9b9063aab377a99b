//! Protobuf messages that are read in place.
//!
//! One pass over the bytes checks them and builds an index: for each message, a generated struct
//! that holds its numbers and points to its strings. Reading a field is then a load. The pass
//! merges fields as prost does, so no order or nesting of them costs a second look.

mod arena;
mod cursor;
mod kinds;
mod map;
mod reader;
mod shared;
mod well_known;

use std::fmt;
use std::marker::PhantomData;

use bytes::Bytes;
use prost::{DecodeError, Message};

use self::reader::Fields;
use self::shared::Shared;
use super::{Decode, Encode, Error, Prost};
use crate::memory::{Payload, PayloadWriter, copy_bytes};

/// What a [`View`] gives.
///
/// The type for each of your messages is in the module `views` of its package.
pub mod public {
    pub use super::Viewable;
    pub use super::map::Map;
    #[doc(inline)]
    pub use super::well_known::views as well_known;
}

/// What generated views are made of.
pub mod generated {
    pub use super::arena::{Boxed, List};
    pub use super::cursor::{Malformed, Merged};
    pub use super::kinds::*;
    pub use super::reader::{Fields, Reader};
}

/// A protobuf message that a [`View`] can hold. The generator implements it.
#[diagnostic::on_unimplemented(
    message = "no view was generated for `{Self}`",
    note = "name the message, or a method that uses it, in `views` where its `.proto` is compiled"
)]
pub trait Viewable: Message + Default + 'static {
    /// What [`View::get`] gives: a reference to a struct with a method for each field or, for a
    /// wrapper such as `StringValue`, the value itself.
    type Ref<'a>: Copy;

    #[doc(hidden)]
    type Fields<'a>: Fields<'a>;

    /// Whether prost knows another version of some message in it, and so must check it too.
    #[doc(hidden)]
    const DIFFERS_IN_PROST: bool = false;

    #[doc(hidden)]
    fn lend<'a, 'bytes: 'a>(fields: &'a Self::Fields<'bytes>) -> Self::Ref<'a>;
}

/// An encoded protobuf message of type `T`, whose fields are read where they lie.
///
/// It is checked once, on arrival, so reading it cannot fail and allocates nothing. It is cheap to
/// clone, and is sent on as it came, unknown fields included. The methods named in `views` take and
/// return it, and a trait with `codec = Prost` may.
///
/// ```
/// use ringcall::View;
/// use ringcall::prost_types::FieldMask;
///
/// let mask = FieldMask { paths: vec!["name".into(), "place.city".into()] };
/// let view = View::new(&mask);
/// assert_eq!(view.get().paths().last(), Some("place.city"));
/// assert_eq!(view.decode(), mask);
/// ```
pub struct View<T>(Shared, PhantomData<fn() -> T>);

impl<T: Viewable> View<T> {
    /// Encodes a message. Its large `Bytes` are kept by reference.
    #[inline]
    pub fn new(message: &T) -> Self {
        let mut writer = PayloadWriter::new();
        message.encode_raw(&mut writer);
        Self(Shared::new(writer.finish()), PhantomData)
    }

    /// The fields. On a view from [`new`](Self::new), the first call makes a pass over the bytes.
    #[inline]
    pub fn get(&self) -> T::Ref<'_> {
        // SAFETY: a `View<T>` indexes its bytes only as `T`.
        unsafe { self.0.get::<T>() }
    }

    /// The message as prost's type, without its unknown fields.
    ///
    /// # Panics
    ///
    /// If [`try_decode`](Self::try_decode) would fail.
    pub fn decode(&self) -> T {
        (self.try_decode()).expect("the message nests more deeply than prost can decode")
    }

    /// The same, or an error if prost's types nest too deeply: for the thread's stack, which takes
    /// very wide messages, or more than 100 deep, which only [`new`](Self::new) lets through.
    pub fn try_decode(&self) -> Result<T, DecodeError> {
        self.0.payload().clone().decode_protobuf()
    }

    /// A `bytes` field of this view as `Bytes`, which can outlive it. A large one is not copied.
    ///
    /// ```
    /// # use ringcall::{Bytes, View, prost_types::Any};
    /// let view = View::new(&Any { value: vec![7; 1 << 20], ..Any::default() });
    /// let value: Bytes = view.slice_ref(view.get().value());
    /// assert_eq!(value.as_ptr(), view.get().value().as_ptr());
    /// ```
    pub fn slice_ref(&self, field: &[u8]) -> Bytes {
        let field_range = field.as_ptr_range();
        let holds = |part: &&Bytes| {
            let range = part.as_ptr_range();
            range.start <= field_range.start && field_range.end <= range.end
        };
        match self.0.payload().pieces().1.iter().find(holds) {
            Some(part) => part.slice_ref(field),
            None => copy_bytes(field),
        }
    }

    /// The number of bytes that it takes on the wire.
    #[inline]
    pub fn encoded_len(&self) -> usize {
        self.0.payload().len()
    }

    /// The encoded message, which is copied unless it is large and in one piece.
    pub fn to_bytes(&self) -> Bytes {
        self.0.payload().clone().into_bytes()
    }

    #[inline]
    fn check(payload: Payload) -> Result<Self, Error> {
        let mut view = Self(Shared::new(payload), PhantomData);
        match view.0.check::<T>() {
            Ok(()) if !T::DIFFERS_IN_PROST || view.try_decode().is_ok() => Ok(view),
            _ => Err(view.explain()),
        }
    }

    /// prost refuses the same bytes, and its error names the field.
    #[cold]
    fn explain(&self) -> Error {
        match self.try_decode() {
            Err(error) => error.into(),
            Ok(_) => "the message is over the recursion limit, or has too long a list".into(),
        }
    }
}

impl<T: Viewable> TryFrom<Bytes> for View<T> {
    type Error = Error;

    /// Checks an encoded message, such as one from a file, and keeps it without a copy.
    fn try_from(encoded: Bytes) -> Result<Self, Error> {
        Self::check(encoded.into())
    }
}

impl<T> Encode<View<T>> for Prost {
    #[inline]
    fn encode(view: &View<T>, writer: &mut PayloadWriter) -> Result<(), Error> {
        writer.put_payload(view.0.payload());
        Ok(())
    }
}

impl<T: Viewable> Decode<'_, View<T>> for Prost {
    #[inline]
    fn decode(payload: &mut Payload) -> Result<View<T>, Error> {
        View::check(std::mem::take(payload))
    }
}

impl<T> Clone for View<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Viewable> Default for View<T> {
    fn default() -> Self {
        Self::new(&T::default())
    }
}

impl<T: Viewable + fmt::Debug> fmt::Debug for View<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("View");
        match self.try_decode() {
            Ok(message) => tuple.field(&message).finish(),
            Err(_) => tuple.finish_non_exhaustive(),
        }
    }
}
