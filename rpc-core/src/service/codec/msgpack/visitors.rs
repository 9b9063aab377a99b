//! Recognises the visitors that are private to serde and to `bytes`.

use std::any::TypeId;
use std::sync::LazyLock;

use bytes::Bytes;
use serde::de::{self, Deserialize, Visitor};

use super::Fault;

#[inline]
pub(super) fn makes_bytes<V>() -> bool {
    static VISITOR: LazyLock<Option<TypeId>> = LazyLock::new(visitor_of::<Bytes>);
    Some(typeid::of::<V>()) == *VISITOR
}

#[inline]
pub(super) fn makes_byte_vec<V>() -> bool {
    static VISITOR: LazyLock<Option<TypeId>> = LazyLock::new(visitor_of::<Vec<u8>>);
    Some(typeid::of::<V>()) == *VISITOR
}

/// Whether `V` is the one with which serde keeps a value until it knows the value's type.
pub(super) fn buffers<V>() -> bool {
    #[derive(serde::Deserialize)]
    #[serde(untagged)]
    enum Buffered {
        Unit,
    }

    static VISITOR: LazyLock<Option<TypeId>> = LazyLock::new(visitor_of::<Buffered>);
    Some(typeid::of::<V>()) == *VISITOR
}

/// The type of the visitor that `T` deserializes with, since another that yields a `T` may
/// do so in a way of its own.
fn visitor_of<T: for<'de> Deserialize<'de>>() -> Option<TypeId> {
    struct Probe<'a>(&'a mut Option<TypeId>);

    impl<'de> de::Deserializer<'de> for Probe<'_> {
        type Error = Fault;

        fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
            *self.0 = Some(typeid::of::<V>());
            visitor.visit_unit()
        }

        serde::forward_to_deserialize_any! {
            bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
        }
    }

    let mut visitor = None;
    drop(T::deserialize(Probe(&mut visitor)));
    visitor
}
