//! Reads the input as a view and as prost does, which must agree.

#[cfg(test)]
mod tests;

use bytes::Bytes;
use prost::Message;
use prost_types::value::Kind;

use self::pb::shapes::legacy::{self, Record, record};
use self::pb::shapes::modern::{self, Node, node};
use crate::codec::{Decode, Prost};
use crate::view::{Map, well_known};
use crate::{Payload, View};

mod pb {
    crate::proto!(
        "legacy.proto",
        includes = ["../proto/views"],
        views = ["Records.Echo"]
    );
}

/// The first byte says how long the parts of the payload are, and the rest are the message.
pub fn views(input: &[u8]) -> usize {
    let Some((&part, message)) = input.split_first() else {
        return 0;
    };
    let payload = match part {
        0 => Payload::copy_from_slice(message),
        _ => (message.chunks(part.into()).map(Bytes::copy_from_slice)).collect(),
    };
    compare(payload, message).into()
}

/// Whether both accept the payload, whose bytes are `message`.
fn compare(mut payload: Payload, message: &[u8]) -> bool {
    let view: Result<View<Record>, _> = Prost::decode(&mut payload);
    match (view, Record::decode(message)) {
        (Ok(view), Ok(owned)) => {
            assert!(view.get().same(&owned), "{:#?}\n{owned:#?}", view.get());
            assert!(view.get().same(&view.decode()));
            assert_eq!(view.to_bytes(), message);
            true
        }
        (Err(_), Err(_)) => false,
        (view, owned) => panic!("a view gave {:?}, and prost {owned:?}", view.map(drop)),
    }
}

/// Equality of what a view gives with what prost holds, under which a NaN equals itself.
trait Same<Owned> {
    fn same(&self, owned: &Owned) -> bool;
}

macro_rules! same {
    ($($viewed:ty, $owned:ty: |$a:ident, $b:ident| $test:expr;)*) => {$(
        impl Same<$owned> for $viewed {
            fn same(&self, $b: &$owned) -> bool {
                let $a = self;
                $test
            }
        }
    )*};
}

/// Compares the fields of these names.
macro_rules! fields {
    ($a:ident $b:ident: $($field:ident)*) => { $($a.$field().same(&$b.$field))&&* };
}

/// Compares the repeated fields of these names.
macro_rules! lists {
    ($a:ident $b:ident: $($field:ident)*) => { $(all_same($a.$field(), &$b.$field))&&* };
}

fn all_same<T>(viewed: impl ExactSizeIterator<Item: Same<T>>, owned: &[T]) -> bool {
    viewed.len() == owned.len() && viewed.zip(owned).all(|(a, b)| a.same(b))
}

/// `find` looks up one of prost's keys in the view.
fn same_map<'a, K, V: Same<T> + 'a, Q: 'a, T: 'a>(
    viewed: &'a Map<'_, K, V>,
    owned: impl IntoIterator<Item = (&'a Q, &'a T), IntoIter: ExactSizeIterator>,
    find: impl Fn(&Q) -> Option<&'a V>,
) -> bool {
    let mut owned = owned.into_iter();
    viewed.iter().len() == owned.len()
        && owned.all(|(key, value)| find(key).is_some_and(|found| found.same(value)))
}

impl<A: Same<B>, B> Same<Option<B>> for Option<A> {
    fn same(&self, owned: &Option<B>) -> bool {
        all_same(self.iter(), owned.as_slice())
    }
}

impl<A: Same<B> + ?Sized, B> Same<B> for &A {
    fn same(&self, owned: &B) -> bool {
        (**self).same(owned)
    }
}

same! {
    (), (): |_a, _b| true;
    bool, bool: |a, b| a == b;
    i32, i32: |a, b| a == b;
    i64, i64: |a, b| a == b;
    u32, u32: |a, b| a == b;
    u64, u64: |a, b| a == b;
    f32, f32: |a, b| a.to_bits() == b.to_bits();
    f64, f64: |a, b| a.to_bits() == b.to_bits();
    str, String: |a, b| a == b;
    [u8], Bytes: |a, b| a == b;
    [u8], Vec<u8>: |a, b| a == b;

    legacy::views::Record<'_>, Record: |a, b| {
        use legacy::views::record::Choice;
        fields!(a b: node id leaf label magic limit section)
            && lists!(a b: loose)
            && (a.floor(), a.floor_value(), a.level_value()) == (b.floor(), b.floor, b.level)
            && (a.level(), a.level_or_default()) == (b.level.map(|_| b.level()), b.level())
            && (a.label_or_default(), a.magic_or_default()) == (b.label(), b.magic())
            && a.limit_or_default().same(&b.limit())
            && same_map(a.levels(), &b.levels, |key| a.levels().get(key))
            && match (a.choice(), &b.choice) {
                (Some(Choice::Pair(a)), Some(record::Choice::Pair(b))) => fields!(a b: low high),
                (Some(Choice::Flag(a)), Some(record::Choice::Flag(b))) => a == *b,
                (a, b) => a.is_none() && b.is_none(),
            }
    };
    legacy::views::Record<'_>, Box<Record>: |a, b| a.same(&**b);
    legacy::views::record::Section<'_>, Box<record::Section>: |a, b| {
        fields!(a b: record) && lists!(a b: line)
    };
    legacy::views::record::section::Line<'_>, record::section::Line: |a, b| fields!(a b: text);

    modern::views::Node<'_>, Node: |a, b| {
        use modern::views::node::Choice;
        fields!(a b: double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32
                sfixed64 text flag data maybe maybe_text next leaf time note nothing json)
            && lists!(a b: children deltas weights ids texts blocks notes)
            && (a.colour(), a.colour_value()) == (b.colour(), b.colour)
            && a.maybe_colour() == b.maybe_colour.map(|_| b.maybe_colour())
            && a.colours().eq(b.colours())
            && all_same(a.colours_value(), &b.colours)
            && same_map(a.labels(), &b.labels, |key| a.labels().get(key.as_str()))
            && same_map(a.named(), &b.named, |key| a.named().get(key))
            && same_map(a.shades(), &b.shades, |key| a.shades().get(key))
            && match (a.choice(), &b.choice) {
                (Some(Choice::Number(a)), Some(node::Choice::Number(b))) => a.same(b),
                (Some(Choice::Word(a)), Some(node::Choice::Word(b))) => a.same(b),
                (Some(Choice::Wrapped(a)), Some(node::Choice::Wrapped(b))) => a.same(b),
                (Some(Choice::Left(a)), Some(node::Choice::Left(b)))
                | (Some(Choice::Right(a)), Some(node::Choice::Right(b))) => a.same(b),
                (a, b) => a.is_none() && b.is_none(),
            }
    };
    modern::views::Node<'_>, Box<Node>: |a, b| a.same(&**b);
    modern::views::node::Leaf<'_>, node::Leaf: |a, b| fields!(a b: name) && lists!(a b: marks);

    well_known::Timestamp<'_>, prost_types::Timestamp: |a, b| fields!(a b: seconds nanos);
    well_known::Value<'_>, prost_types::Value: |a, b| {
        use well_known::value::Kind as Viewed;
        match (a.kind(), &b.kind) {
            (Some(Viewed::NullValue(a)), Some(Kind::NullValue(b))) => a.same(b),
            (Some(Viewed::NumberValue(a)), Some(Kind::NumberValue(b))) => a.same(b),
            (Some(Viewed::StringValue(a)), Some(Kind::StringValue(b))) => a.same(b),
            (Some(Viewed::BoolValue(a)), Some(Kind::BoolValue(b))) => a.same(b),
            (Some(Viewed::ListValue(a)), Some(Kind::ListValue(b))) => lists!(a b: values),
            (Some(Viewed::StructValue(a)), Some(Kind::StructValue(b))) => {
                same_map(a.fields(), &b.fields, |key| a.fields().get(key.as_str()))
            }
            (a, b) => a.is_none() && b.is_none(),
        }
    };
}
