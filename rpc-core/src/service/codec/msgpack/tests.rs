use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;

use bytes::{Buf, Bytes};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::*;

pub(super) fn encode<T: Serialize + ?Sized>(value: &T) -> Payload {
    let mut writer = PayloadWriter::new();
    MessagePack::encode(value, &mut writer).unwrap();
    writer.finish()
}

pub(super) fn decode<T: DeserializeOwned>(mut payload: Payload) -> Result<T, String> {
    MessagePack::decode(&mut payload).map_err(|error| error.to_string())
}

fn from_raw<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    decode(Payload::copy_from_slice(bytes))
}

#[track_caller]
pub(super) fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
    assert_eq!(decode(encode(&value)), Ok(value));
}

fn block(fill: u8) -> Bytes {
    vec![fill; 8192].into()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Number(i64),
    Pair(u64, f64),
    Named { text: String, data: Bytes },
    Boxed(Box<Tree>),
    List(Vec<Option<Tree>>),
    Table(BTreeMap<String, Tree>),
}

fn trees() -> impl Strategy<Value = Tree> {
    use proptest::collection::{btree_map, vec};
    let leaf = prop_oneof![
        Just(Tree::Leaf),
        (any::<i64>(), 0..64).prop_map(|(n, shift)| Tree::Number(n >> shift)),
        (any::<u64>(), 0..64, -1e9..1e9).prop_map(|(n, shift, x)| Tree::Pair(n >> shift, x)),
        (0..200usize, 0..3000usize).prop_map(|(text, data)| Tree::Named {
            text: "é".repeat(text),
            data: vec![7; data].into()
        }),
    ];
    leaf.prop_recursive(3, 40, 20, |inner| {
        prop_oneof![
            inner.clone().prop_map(|tree| Tree::Boxed(tree.into())),
            vec(proptest::option::of(inner.clone()), 0..20).prop_map(Tree::List),
            btree_map(any::<u16>().prop_map(|n| n.to_string()), inner, 0..20).prop_map(Tree::Table),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_format_is_that_of_rmp_serde_with_named_fields(tree in trees()) {
        prop_assert_eq!(encode(&tree).into_bytes(), rmp_serde::to_vec_named(&tree).unwrap());
        survives(tree);
    }

    #[test]
    fn a_message_reads_the_same_wherever_it_is_cut(tree in trees(), cuts in any::<[u16; 3]>()) {
        let mut rest = encode(&tree).into_bytes();
        let parts = cuts.map(|cut| rest.split_to(usize::from(cut) % (rest.len() + 1)));
        prop_assert_eq!(decode(parts.into_iter().chain([rest]).collect()), Ok(tree));
    }

    #[test]
    fn a_truncated_message_is_refused(tree in trees(), end in any::<u16>()) {
        let bytes = encode(&tree).into_bytes();
        prop_assert!(from_raw::<Tree>(&bytes[..usize::from(end) % bytes.len()]).is_err());
    }

    #[test]
    fn damaged_input_is_refused_or_read_as_rmp_serde_reads_it(tree in trees(), at in 0..64usize, byte in any::<u8>()) {
        let mut bytes = encode(&tree).into_bytes().to_vec();
        let at = at % bytes.len();
        bytes[at] = byte;
        if let Ok(read) = from_raw::<Tree>(&bytes) {
            prop_assert_eq!(encode(&read).into_bytes(), encode(&rmp_serde::from_slice::<Tree>(&bytes).unwrap()).into_bytes());
        }
    }
}

#[test]
fn nested_options_keep_their_depth() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Wrapped(Option<u8>);

    survives([None, Some(None), Some(Some(None)), Some(Some(Some(1u8)))]);
    survives((
        Some(()),
        None::<()>,
        Some(Wrapped(None)),
        Some(vec![None, Some(1u8)]),
    ));
}

#[test]
fn wide_integers_survive_and_are_never_wrapped() {
    survives((u128::MAX, i128::MIN, i128::MAX, -1i128, 7u128));
    assert_eq!(decode(encode(&7u32)), Ok(7u128));
    assert!(decode::<i128>(encode(&u128::MAX)).is_err());
    assert!(decode::<u8>(encode(&256)).is_err());
}

#[test]
fn byte_vectors_and_slices_are_packed_and_interchangeable() {
    let expected = [0xd5, 3, 200, 201];
    assert_eq!(encode(&vec![200u8, 201]).into_bytes(), expected[..]);
    assert_eq!(encode(&[200u8, 201][..]).into_bytes(), expected[..]);
    assert_eq!(from_raw(&expected), Ok(vec![200u8, 201]));
    assert_eq!(from_raw(&expected), Ok([200u8, 201]));
    assert_eq!(decode(encode(&b"ab".to_vec())), Ok(Bytes::from("ab")));
    assert_eq!(decode(encode(&Bytes::from("ab"))), Ok(b"ab".to_vec()));
    assert_eq!(from_raw(&expected), Ok(VecDeque::from([200u8, 201])));
    assert_eq!(
        decode(encode(&[200u8, 201])),
        Ok(Bytes::from_static(&[200, 201]))
    );
}

#[test]
fn large_bytes_are_never_copied_wherever_they_sit() {
    #[derive(Serialize, Deserialize)]
    struct Newtype(Bytes);
    type Message = (
        Bytes,
        Option<Bytes>,
        Vec<Newtype>,
        BTreeMap<u8, Bytes>,
        Tree,
    );

    let blocks = [0, 1, 2, 3, 4].map(block);
    let [a, b, c, d, data] = blocks.clone();
    let sent: Message = (
        a,
        Some(b),
        vec![Newtype(c)],
        [(0, d)].into(),
        Tree::Named {
            text: "t".into(),
            data,
        },
    );
    let (a, b, c, d, Tree::Named { data, .. }): Message = decode(encode(&sent)).unwrap() else {
        panic!("another variant arrived");
    };
    let received = [&a, &b.unwrap(), &c[0].0, &d[&0], &data].map(|bytes| bytes.as_ptr_range());
    assert_eq!(
        received,
        blocks.each_ref().map(|bytes| bytes.as_ptr_range())
    );
}

#[test]
fn strings_and_slices_borrow_from_the_message() {
    let bytes = encode(&("text", &block(1)[..])).into_bytes();
    let mut payload = Payload::from(bytes.clone());
    let (text, data): (&str, &[u8]) = MessagePack::decode(&mut payload).unwrap();
    assert_eq!((text, data), ("text", &block(1)[..]));
    assert!(bytes.as_ptr_range().contains(&text.as_ptr()));
    assert!(bytes.as_ptr_range().contains(&data.as_ptr()));
}

#[test]
fn a_visitor_of_the_users_own_still_sees_its_bytes() {
    struct Reverse;
    impl serde::de::Visitor<'_> for Reverse {
        type Value = Bytes;
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("bytes")
        }
        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Bytes, E> {
            Ok(bytes.iter().rev().copied().collect())
        }
    }
    fn reverse<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        deserializer.deserialize_byte_buf(Reverse)
    }
    #[derive(Deserialize)]
    struct Reversed(#[serde(deserialize_with = "reverse")] Bytes);

    assert_eq!(
        decode::<Reversed>(encode(&Bytes::from("abc"))).unwrap().0,
        "cba"
    );
}

#[test]
fn flattened_and_tagged_types_survive() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Inner {
        Block {
            data: Bytes,
            raw: Vec<u8>,
            note: Option<Option<u8>>,
        },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Outer {
        id: u32,
        #[serde(flatten)]
        inner: Inner,
    }

    let data = block(1);
    let outer = Outer {
        id: 1,
        inner: Inner::Block {
            data: data.clone(),
            raw: vec![1, 2],
            note: Some(None),
        },
    };
    let mut reader = encode(&outer).into_reader();
    reader.advance(reader.chunk().len());
    while reader.chunk().len() < data.len() {
        reader.advance(reader.chunk().len());
    }
    assert_eq!(reader.chunk().as_ptr(), data.as_ptr());
    survives(outer);
}

#[test]
fn values_are_not_matched_by_position_or_rounded() {
    #[derive(Debug, Deserialize)]
    struct Point {
        #[serde(rename = "x")]
        _x: u8,
    }

    assert!(decode::<Point>(encode(&(1u8,))).is_err());
    assert!(decode::<Point>(encode(&BTreeMap::from([(0u8, 1u8)]))).is_err());
    assert!(decode::<Tree>(encode(&0u8)).is_err());
    assert!(decode::<(u8,)>(encode(&(1u8, 2u8))).is_err());
    assert!(decode::<f32>(encode(&0.1f64)).is_err());
    assert!(decode::<f64>(encode(&u64::MAX)).is_err());
    assert!(from_raw::<u8>(&[1, 2]).is_err());
    let error = decode::<Point>(encode(&BTreeMap::from([("x", "one")]))).unwrap_err();
    assert_eq!(error, "invalid type: string \"one\", expected u8, in `x`");
}

#[test]
fn nesting_is_accepted_up_to_the_limit_and_refused_beyond_it() {
    let nest = |depth| (0..depth).fold(Tree::Leaf, |tree, _| Tree::Boxed(tree.into()));
    survives(nest(MAX_DEPTH));
    assert!(MessagePack::encode(&nest(MAX_DEPTH + 1), &mut PayloadWriter::new()).is_err());

    #[derive(Debug, Deserialize)]
    struct Endless(#[expect(dead_code)] Option<Box<Endless>>);

    let errors = [
        from_raw::<IgnoredAny>(&[0x91; 100_000]).unwrap_err(),
        from_raw::<Tree>(&b"\x81\xa5Boxed".repeat(100_000)).unwrap_err(),
    ];
    assert_eq!(errors, ["values nest more than 128 deep"; 2]);
    let error = from_raw::<Endless>(&[1]).unwrap_err();
    assert_eq!(error, "options and newtypes nest more than 255 deep");
}

#[test]
fn a_claimed_length_reserves_nothing() {
    struct Hint;
    impl<'de> serde::de::Visitor<'de> for Hint {
        type Value = ();
        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array")
        }
        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, items: A) -> Result<(), A::Error> {
            Err(serde::de::Error::custom(format_args!(
                "{:?}",
                items.size_hint()
            )))
        }
    }

    let claim = |marker| [marker, 0xff, 0xff, 0xff, 0xff];
    let mut payload = Payload::copy_from_slice(&claim(0xdd));
    let mut deserializer = de::Deserializer::new(input::Input::new(&mut payload));
    let hint = serde::Deserializer::deserialize_seq(&mut deserializer, Hint);
    assert_eq!(hint.unwrap_err().to_string(), "None");
    assert!(from_raw::<Vec<u64>>(&claim(0xdd)).is_err());
    assert!(from_raw::<Vec<u8>>(&claim(0xc6)).is_err());
    assert!(from_raw::<String>(&claim(0xdb)).is_err());
}
