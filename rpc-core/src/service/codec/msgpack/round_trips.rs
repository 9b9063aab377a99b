//! Whatever comes back equal from serde_json comes back equal from MessagePack.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::{DeserializeOwned, Error};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::tests::{decode, encode, survives};
use crate::memory::Payload;

macro_rules! messages {
    ($($item:item)*) => {$(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)*};
}

messages! {
    /// Every kind of value, and every way for one to hold another.
    enum Value {
        Unit,
        Marker(Marker),
        Numbers(u8, i64, u64, f32, f64),
        Wide(u128, i128),
        Text { text: String, letter: char, path: PathBuf },
        Data { shared: Bytes, owned: Vec<u8>, fixed: [u8; 3] },
        Standard(IpAddr, SocketAddr, Duration),
        Cell(Cell),
        Patch(Patch),
        Maybe(Option<Box<Value>>),
        List(Vec<Value>),
        ByName(BTreeMap<String, Value>),
        ByNumber(BTreeMap<i16, Value>),
        ByAddress(BTreeMap<IpAddr, Value>),
        Internal(Box<Internal>),
        Adjacent(Box<Adjacent>),
        Untagged(Box<Untagged>),
        Flat(Box<Flat>),
    }

    struct Marker;

    struct Holder { held: Value }

    #[serde(untagged)]
    enum Cell {
        Empty,
        Whole(i64),
        Real(f64),
        Address(IpAddr),
        Text(String),
        Blob(Bytes),
        Texts { all: Vec<String> },
        Blobs { all: Vec<Bytes> },
    }

    struct Patch {
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
        limit: Option<Option<u8>>,
    }

    #[serde(tag = "kind")]
    enum Internal { Unit, Newtype(Holder), Struct { value: Value } }

    #[serde(tag = "kind", content = "is")]
    enum Adjacent { Unit, Newtype(Value), Tuple(Value, bool), Struct { value: Value } }

    #[serde(untagged)]
    enum Untagged { Tuple(Value, bool), Struct { value: Value }, Newtype(Holder) }

    struct Flat {
        id: u8,
        #[serde(flatten)]
        holder: Holder,
        #[serde(flatten)]
        rest: BTreeMap<String, Cell>,
    }

    struct FlatEnums {
        #[serde(flatten)]
        internal: Internal,
        #[serde(flatten)]
        patch: Patch,
    }
}

fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

fn blobs() -> impl Strategy<Value = Bytes> + Clone {
    prop_oneof![vec(any::<u8>(), 0..100), vec(0..128u8, 0..200)].prop_map(Bytes::from)
}

fn texts() -> impl Strategy<Value = String> + Clone {
    vec(any::<char>(), 0..5).prop_map(String::from_iter)
}

fn cells() -> impl Strategy<Value = Cell> {
    prop_oneof![
        Just(Cell::Empty),
        any::<i64>().prop_map(Cell::Whole),
        (-9..9).prop_map(|halves| Cell::Real(f64::from(halves) / 2.0)),
        any::<IpAddr>().prop_map(Cell::Address),
        texts().prop_map(Cell::Text),
        blobs().prop_map(Cell::Blob),
        vec(texts(), 0..3).prop_map(|all| Cell::Texts { all }),
        vec(blobs(), 0..3).prop_map(|all| Cell::Blobs { all }),
    ]
}

fn values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        1 => Just(Value::Unit),
        1 => Just(Value::Marker(Marker)),
        1 => any::<(u8, i64, u64, f32, f64)>().prop_map(|(a, b, c, d, e)| Value::Numbers(a, b, c, d, e)),
        1 => any::<(u128, i128)>().prop_map(|(a, b)| Value::Wide(a, b)),
        1 => (texts(), any::<char>()).prop_map(|(text, letter)| Value::Text { path: text.clone().into(), text, letter }),
        1 => (blobs(), any::<[u8; 3]>()).prop_map(|(shared, fixed)| Value::Data { owned: shared.to_vec(), shared, fixed }),
        1 => any::<(IpAddr, u16, Duration)>().prop_map(|(ip, port, time)| Value::Standard(ip, (ip, port).into(), time)),
        4 => cells().prop_map(Value::Cell),
        1 => any::<Option<Option<u8>>>().prop_map(|limit| Value::Patch(Patch { limit })),
    ];
    leaf.prop_recursive(4, 24, 2, |inner| {
        let wrapped = (inner.clone(), 0..10).prop_map(|(value, form)| match form {
            0 => Value::Internal(Internal::Unit.into()),
            1 => Value::Internal(Internal::Newtype(Holder { held: value }).into()),
            2 => Value::Internal(Internal::Struct { value }.into()),
            3 => Value::Adjacent(Adjacent::Unit.into()),
            4 => Value::Adjacent(Adjacent::Newtype(value).into()),
            5 => Value::Adjacent(Adjacent::Tuple(value, true).into()),
            6 => Value::Adjacent(Adjacent::Struct { value }.into()),
            7 => Value::Untagged(Untagged::Tuple(value, false).into()),
            8 => Value::Untagged(Untagged::Struct { value }.into()),
            _ => Value::Untagged(Untagged::Newtype(Holder { held: value }).into()),
        });
        let flat = (inner.clone(), btree_map(texts(), cells(), 0..3)).prop_map(|(held, rest)| {
            let holder = Holder { held };
            Value::Flat(
                Flat {
                    id: 1,
                    holder,
                    rest,
                }
                .into(),
            )
        });
        prop_oneof![
            8 => wrapped,
            2 => flat,
            1 => option::of(inner.clone()).prop_map(|value| Value::Maybe(value.map(Box::new))),
            2 => vec(inner.clone(), 0..4).prop_map(Value::List),
            1 => btree_map(texts(), inner.clone(), 0..3).prop_map(Value::ByName),
            1 => btree_map(any::<i16>(), inner.clone(), 0..3).prop_map(Value::ByNumber),
            1 => btree_map(any::<IpAddr>(), inner, 0..3).prop_map(Value::ByAddress),
        ]
    })
}

fn survives_json<T: Serialize + DeserializeOwned + PartialEq>(value: &T) -> bool {
    let text = serde_json::to_string(value);
    (text.and_then(|text| serde_json::from_str::<T>(&text))).is_ok_and(|back| back == *value)
}

#[track_caller]
fn survives_both<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert!(survives_json(&value), "{value:?}");
    survives(value);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, max_global_rejects: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn whatever_survives_json_survives(value in values(), limit in any::<Option<Option<u8>>>()) {
        prop_assume!(survives_json(&value));
        survives(value.clone());
        let flat = FlatEnums { internal: Internal::Struct { value }, patch: Patch { limit } };
        if survives_json(&flat) {
            survives(flat);
        }
    }
}

#[test]
fn bytes_of_any_length_are_not_taken_for_a_string() {
    for length in [0, 3, 64, 65, 20_000] {
        let blob = Value::Cell(Cell::Blob("x".repeat(length).into()));
        survives_both(blob.clone());
        survives_both(Internal::Struct { value: blob });
    }
}

#[test]
fn long_text_in_a_tagged_enum_stays_in_one_piece() {
    messages! {
        #[serde(tag = "kind")]
        enum Owned { Put { data: Bytes } }
    }
    /// Only a whole slice can be borrowed.
    #[derive(Deserialize)]
    #[serde(tag = "kind")]
    enum Borrowed<'a> {
        Put { data: &'a [u8] },
    }

    for length in [5, 100_000] {
        let data = Bytes::from("x".repeat(length));
        let mut payload = encode(&Owned::Put { data: data.clone() });
        let read = <super::MessagePack as super::Decode<_>>::decode(&mut payload);
        let Borrowed::Put { data: borrowed } = read.unwrap();
        assert_eq!(borrowed, data);
    }
}

#[test]
fn buffered_bytes_reach_a_type_that_checks_them() {
    fn hundred<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
        let bytes = Bytes::deserialize(from)?;
        (bytes.len() == 100)
            .then_some(bytes)
            .ok_or_else(|| Error::custom("not 100 bytes"))
    }
    messages! {
        #[serde(tag = "kind")]
        enum Signed { By { #[serde(deserialize_with = "hundred")] key: Bytes } }
    }

    let signed = |length| Signed::By {
        key: vec![0; length].into(),
    };
    survives_both(signed(100));
    assert_eq!(
        decode::<Signed>(encode(&signed(99))),
        Err("not 100 bytes".into())
    );
}

#[test]
fn a_null_that_is_told_from_absence_leaves_other_options_whole() {
    let patch = Patch { limit: Some(None) };
    survives_both(patch.clone());
    survives((Some(None::<String>), patch, Some(())));
}

#[test]
fn types_that_read_what_json_would_have_written_survive() {
    fn parsed<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<i8, u8>, D::Error> {
        let entries = BTreeMap::<String, u8>::deserialize(from)?.into_iter();
        entries
            .map(|(key, value)| Ok((key.parse().map_err(Error::custom)?, value)))
            .collect()
    }
    fn through_value<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Bytes>, D::Error> {
        serde_json::from_value(Deserialize::deserialize(from)?).map_err(Error::custom)
    }
    fn whole<S: Serializer>(value: &f32, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_i64(*value as i64)
    }
    messages! {
        #[serde(tag = "kind")]
        enum Keyed { By { #[serde(deserialize_with = "parsed")] ids: BTreeMap<i8, u8> } }
        struct Indirect(#[serde(deserialize_with = "through_value")] Vec<Bytes>);
        struct Whole(#[serde(serialize_with = "whole")] f32);
    }

    let ids = BTreeMap::from([(-1, 1), (2, 2)]);
    survives_both((ids.clone(), Keyed::By { ids }));
    survives_both(Indirect(vec!["ab".into()]));
    survives_both(Whole(-3.0));
    survives_both(serde_json::json!({"a": [1, -1, 0.5, null, "b"]}));
    let raw = RawValue::from_string("[1, 2]".into()).unwrap();
    assert_eq!(
        decode::<Box<RawValue>>(encode(&raw)).unwrap().get(),
        "[1, 2]"
    );
}

#[test]
fn a_wrong_length_from_a_hand_written_type_does_no_harm() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Sloppy {
        data: Bytes,
    }
    impl Serialize for Sloppy {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            let mut fields = to.serialize_struct("Sloppy", 3)?;
            fields.serialize_field("data", &self.data)?;
            fields.end()
        }
    }

    let data = vec![1; 10_000].into();
    survives_both(("before".to_owned(), Some(Sloppy { data }), 7));
}

#[test]
fn options_and_newtypes_add_no_depth() {
    messages! {
        struct Node { next: Option<Link> }
        struct Link(Box<Node>);
    }

    let end = Node { next: None };
    survives_both((0..126).fold(end, |node, _| Node {
        next: Some(Link(node.into())),
    }));
}

#[test]
fn a_number_in_text_is_read_as_the_type_that_is_asked_for() {
    fn read<T: DeserializeOwned>(kind: u8, text: &str) -> Option<T> {
        let bytes = [&[0xc7, text.len() as u8, kind], text.as_bytes()].concat();
        decode(Payload::copy_from_slice(&bytes)).ok()
    }
    const NUMERAL: u8 = 4;
    const QUOTED: u8 = 5;

    for kind in [NUMERAL, QUOTED] {
        assert_eq!(
            read(kind, "9007199254740993.0"),
            Some(9_007_199_254_740_993u64)
        );
        assert_eq!(read(kind, &i128::MIN.to_string()), Some(i128::MIN));
        assert_eq!(read(kind, "0.1"), Some(0.1f32));
        assert_eq!(read::<u8>(kind, "256"), None);
        assert_eq!(read::<u8>(kind, "1.5"), None);
        assert_eq!(read::<f32>(kind, "1e300"), None);
    }
    assert_eq!(read(QUOTED, "-inf"), Some(f64::NEG_INFINITY));
    assert_eq!(read(QUOTED, "true"), Some(true));
    assert_eq!(read(QUOTED, "7"), Some(Cell::Text("7".into())));
    assert_eq!(read(NUMERAL, "7"), Some(Cell::Whole(7)));
    assert_eq!(read(NUMERAL, "7.0"), Some(Cell::Real(7.0)));
    assert_eq!(read::<String>(NUMERAL, "7"), None);
}
