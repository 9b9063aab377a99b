//! Arguments that travel by name, and what becomes of those that the server lacks.
//!
//! The server drops such an argument only if its client says that it may, in a mark just before
//! it, or if it has no mark and is nil. The client sends an argument even at its default, because
//! a server that has the argument may have another default.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{self, BorrowedStrDeserializer, StrDeserializer, U64Deserializer};
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

use super::lacking;

/// What the key of a mark has before the argument's name.
const MARK: char = '\0';

/// The server's struct of arguments.
pub trait Names<'de>: Deserialize<'de> {
    /// Whether the method has an argument of this name, or has retired one.
    fn has(name: &str) -> bool;
}

/// Decodes as `T` does, but refuses an argument that `T` lacks and must not drop.
pub struct Named<T>(pub T);

impl<'de, T: Names<'de>> Deserialize<'de> for Named<T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(Checked::<D, T>(from, PhantomData)).map(Self)
    }
}

/// A deserializer, and then its visitor, on their way to the [`Entries`] of a `T`.
struct Checked<I, T>(I, PhantomData<T>);

impl<'de, D: Deserializer<'de>, T: Names<'de>> Deserializer<'de> for Checked<D, T> {
    type Error = D::Error;

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        (self.0).deserialize_struct(name, fields, Checked(visitor, self.1))
    }

    /// A struct with a flattened field asks for a map, and no struct asks for anything else.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_map(Checked(visitor, self.1))
    }

    serde::forward_to_deserialize_any! {
        bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, V: Visitor<'de>, T: Names<'de>> Visitor<'de> for Checked<V, T> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Entries(entries, self.1))
    }

    /// A user's codec may leave the names out.
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(items)
    }
}

/// The entries that `T` has a name for.
struct Entries<A, T>(A, PhantomData<T>);

impl<'de, A: MapAccess<'de>, T: Names<'de>> MapAccess<'de> for Entries<A, T> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let mut mark = None;
        let key = loop {
            match self.0.next_key_seed(KeyVisitor)? {
                None => return Ok(None),
                Some(Key::Position(position)) => {
                    break seed.deserialize(U64Deserializer::new(position));
                }
                Some(Key::Name(name)) if name.starts_with(MARK) => {
                    mark = Some((name, self.0.next_value()?));
                }
                Some(Key::Name(name)) if !T::has(&name) => self.skip(&name, mark.take())?,
                Some(Key::Name(Cow::Borrowed(name))) => {
                    break seed.deserialize(BorrowedStrDeserializer::new(name));
                }
                Some(Key::Name(Cow::Owned(name))) => {
                    break seed.deserialize(StrDeserializer::new(&name));
                }
            }
        };
        key.map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.0.next_value_seed(seed)
    }
}

impl<'de, A: MapAccess<'de>, T> Entries<A, T> {
    /// Passes over the value of an argument that the server lacks, if that is allowed.
    #[cold]
    fn skip(&mut self, name: &str, mark: Option<(Cow<'_, str>, bool)>) -> Result<(), A::Error> {
        let value: Option<IgnoredAny> = self.0.next_value()?;
        let mark = mark.filter(|(key, _)| key.strip_prefix(MARK) == Some(name));
        match mark.map_or(value.is_none(), |(_, ignorable)| ignorable) {
            true => Ok(()),
            false => Err(Error::custom(lacking(Some(name)))),
        }
    }
}

enum Key<'de> {
    Name(Cow<'de, str>),
    Position(u64),
}

struct KeyVisitor;

impl<'de> DeserializeSeed<'de> for KeyVisitor {
    type Value = Key<'de>;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Key<'de>, D::Error> {
        from.deserialize_identifier(self)
    }
}

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = Key<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an argument's name")
    }

    #[inline]
    fn visit_borrowed_str<E>(self, name: &'de str) -> Result<Key<'de>, E> {
        Ok(Key::Name(name.into()))
    }

    fn visit_str<E>(self, name: &str) -> Result<Key<'de>, E> {
        Ok(Key::Name(name.to_owned().into()))
    }

    fn visit_bytes<E: Error>(self, name: &[u8]) -> Result<Key<'de>, E> {
        self.visit_str(str::from_utf8(name).map_err(E::custom)?)
    }

    fn visit_u64<E>(self, position: u64) -> Result<Key<'de>, E> {
        Ok(Key::Position(position))
    }
}

/// Whether a flattened `T` takes the entry `name`. One that reads itself as a map takes them all.
pub fn flattens<'de, T: Deserialize<'de>>(name: &str) -> bool {
    let mut names = None;
    drop(T::deserialize(Probe(&mut names)));
    names.is_none_or(|names| names.contains(&name))
}

/// Learns the names that a type asks for.
struct Probe<'a>(&'a mut Option<&'static [&'static str]>);

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, value::Error> {
        Err(Error::custom(""))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, value::Error> {
        *self.0 = Some(fields);
        self.deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, value::Error> {
        self.deserialize_struct(name, variants, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, value::Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, value::Error> {
        visitor.visit_newtype_struct(self)
    }

    serde::forward_to_deserialize_any! {
        bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string bytes byte_buf unit unit_struct
        seq tuple tuple_struct map identifier ignored_any
    }
}

/// An argument whose default is a function's, if it was sent. The struct of arguments does not
/// know its fields' types, so the function is called outside it.
pub struct Given<T>(pub Option<T>);

impl<T> Default for Given<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Given<T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(from).map(|value| Self(Some(value)))
    }
}

/// An argument and its default. `equal` is `==`, or false for a type that has none.
pub struct Pair<'a, T: ?Sized>(pub &'a T, pub &'a T);

impl<T: PartialEq + ?Sized> Pair<'_, T> {
    /// Whether the two are equal.
    #[inline]
    pub fn equal(&self) -> bool {
        self.0 == self.1
    }
}

/// What the compiler falls back on where [`Pair::equal`] does not apply.
pub trait Incomparable {
    /// They cannot be known to be.
    fn equal(&self) -> bool {
        false
    }
}

impl<T: ?Sized> Incomparable for Pair<'_, T> {}
