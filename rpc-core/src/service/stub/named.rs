//! Arguments that travel by name, and what becomes of those that the server lacks.
//!
//! The server drops such an argument only if its client says that it may, in a mark just before
//! it, or if it has no mark and is nil. The client sends an argument even at its default, because
//! a server that has the argument may have another default.
//!
//! A client with a flattened argument says so first, and marks all of its others. Only the entries
//! that then have no mark may go into a map that the server has flattened.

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
pub trait Names {
    /// The arguments that are dropped whatever they hold.
    const RETIRED: &'static [&'static str];

    /// Whether the method takes this name, which `is_entry` of an argument that the client flattened.
    fn has(name: &str, is_entry: bool) -> bool;
}

/// Decodes as `T` does, but refuses an argument that `T` lacks and must not drop.
pub struct Named<T>(pub T);

impl<'de, T: Names + Deserialize<'de>> Deserialize<'de> for Named<T> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(Checked::<D, T>(from, PhantomData)).map(Self)
    }
}

/// A deserializer, and then its visitor, on their way to the [`Entries`] of a `T`.
struct Checked<I, T>(I, PhantomData<T>);

impl<'de, D: Deserializer<'de>, T: Names> Deserializer<'de> for Checked<D, T> {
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

impl<'de, V: Visitor<'de>, T: Names> Visitor<'de> for Checked<V, T> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.0.visit_map(Entries {
            entries,
            flattens: false,
            names: self.1,
        })
    }

    /// A user's codec may leave the names out.
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        self.0.visit_seq(items)
    }
}

/// The entries that `T` has a name for.
struct Entries<A, T> {
    entries: A,
    /// Whether the client has said that it has a flattened argument.
    flattens: bool,
    names: PhantomData<T>,
}

impl<'de, A: MapAccess<'de>, T: Names> MapAccess<'de> for Entries<A, T> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let mut mark = None;
        let key = loop {
            match self.entries.next_key_seed(KeyVisitor)? {
                None => return Ok(None),
                Some(Key::Position(position)) => {
                    break seed.deserialize(U64Deserializer::new(position));
                }
                Some(Key::Name(name)) if name.starts_with(MARK) => {
                    self.flattens |= name.len() == MARK.len_utf8();
                    mark = Some((name, self.entries.next_value()?));
                }
                Some(Key::Name(name)) if T::RETIRED.contains(&&*name) => {
                    self.entries.next_value::<IgnoredAny>()?;
                }
                Some(Key::Name(name))
                    if !T::has(&name, self.flattens && said(&mark, &name).is_none()) =>
                {
                    self.skip(&name, said(&mark, &name).flatten())?;
                }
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
        self.entries.next_value_seed(seed)
    }
}

impl<'de, A: MapAccess<'de>, T> Entries<A, T> {
    /// Passes over the value of an argument that the server lacks, if that is allowed.
    #[cold]
    fn skip(&mut self, name: &str, ignorable: Option<bool>) -> Result<(), A::Error> {
        let value: Option<IgnoredAny> = self.entries.next_value()?;
        match ignorable.unwrap_or(value.is_none()) {
            true => Ok(()),
            false => Err(Error::custom(lacking(Some(name)))),
        }
    }
}

/// The value of the last mark, if it is that of the argument `name`.
#[inline]
fn said(mark: &Option<(Cow<'_, str>, Option<bool>)>, name: &str) -> Option<Option<bool>> {
    let (key, ignorable) = mark.as_ref()?;
    (key.strip_prefix(MARK) == Some(name)).then_some(*ignorable)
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

/// Whether a flattened `T` takes the entry `name`. One that reads itself as a map does not say.
pub fn flattens<'de, T: Deserialize<'de>>(name: &str) -> Option<bool> {
    let mut names = None;
    drop(T::deserialize(Probe(&mut names)));
    names.map(|names| names.contains(&name))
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
