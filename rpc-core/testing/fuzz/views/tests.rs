//! Messages that follow the schema but no encoder's habits, and damaged copies of them.

use std::collections::HashMap;

use fastrand::Rng;
use prost::encoding::encode_varint;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorSet};

use super::*;

const RECORD: &str = ".shapes.legacy.Record";

struct Generator {
    random: Rng,
    fields: HashMap<String, Vec<FieldDescriptorProto>>,
}

impl Generator {
    fn new(seed: u64) -> Self {
        let set = FileDescriptorSet::decode(legacy::records_server::FILE_DESCRIPTOR_SET).unwrap();
        let mut generator = Self {
            random: Rng::with_seed(seed),
            fields: HashMap::new(),
        };
        for file in &set.file {
            generator.learn(&format!(".{}", file.package()), &file.message_type);
        }
        generator
    }

    fn learn(&mut self, scope: &str, messages: &[DescriptorProto]) {
        for message in messages {
            let name = format!("{scope}.{}", message.name());
            self.learn(&name, &message.nested_type);
            self.fields.insert(name, message.field.clone());
        }
    }

    /// Some are longer than they need be.
    fn varint(&mut self, value: u64, out: &mut Vec<u8>) {
        encode_varint(value, out);
        if value < 1 << 56 && self.random.u8(..20) == 0 {
            *out.last_mut().unwrap() |= 0x80;
            out.push(0);
        }
    }

    fn key(&mut self, number: i32, wire_type: u64, out: &mut Vec<u8>) {
        self.varint((number as u64) << 3 | wire_type, out);
    }

    fn delimited(&mut self, contents: &[u8], out: &mut Vec<u8>) {
        self.varint(contents.len() as u64, out);
        out.extend(contents);
    }

    /// Fields in any order, so that singular ones repeat and sub-messages come in pieces.
    fn message(&mut self, name: &str, depth: usize) -> Vec<u8> {
        let mut out = Vec::new();
        let mut fields = self.fields[name].clone();
        self.random.shuffle(&mut fields);
        fields.truncate(self.random.usize(2..12));
        fields.push(self.unknown_field());
        for _ in 0..self.random.usize(..=3 * depth) {
            let field = &fields[self.random.usize(..fields.len())];
            let is_run = field.label() == Label::Repeated && self.random.u8(..8) == 0;
            let (count, depth) = if is_run { (40, 1) } else { (1, depth - 1) };
            (0..count).for_each(|_| self.field(field, depth.min(4), is_run, &mut out));
        }
        out
    }

    fn unknown_field(&mut self) -> FieldDescriptorProto {
        use Type::{Bytes, Fixed32, Fixed64, Group, Int64};
        let kind = self.random.choice([Bytes, Fixed32, Fixed64, Group, Int64]);
        FieldDescriptorProto {
            number: Some(self.random.i32(100..20_000)),
            r#type: kind.map(Into::into),
            type_name: Some(".google.protobuf.Timestamp".into()),
            ..Default::default()
        }
    }

    fn field(&mut self, field: &FieldDescriptorProto, depth: usize, run: bool, out: &mut Vec<u8>) {
        let (number, kind) = (field.number(), field.r#type());
        let contents = match kind {
            Type::Group | Type::Message => {
                // A run ends here, which keeps messages from growing without end.
                let depth = if run && self.random.u8(..4) == 0 {
                    0
                } else {
                    depth
                };
                match run && self.fields[field.type_name()].len() > 2 {
                    true => Vec::new(),
                    false => self.message(field.type_name(), depth),
                }
            }
            Type::String => {
                let len = self.random.choice([0, 1, 1, 2, 5, 12, 30, 140]).unwrap();
                let last = self.random.choice(['z', 'z', '\u{2000}']).unwrap();
                String::from_iter((0..len).map(|_| self.random.char('a'..=last))).into()
            }
            Type::Bytes => Vec::from_iter((0..self.random.u8(..)).map(|_| self.random.u8(..))),
            _ if field.label() == Label::Repeated && self.random.bool() => {
                let count = self.random.usize(..12);
                (0..count).flat_map(|_| self.number(kind).1).collect()
            }
            _ => {
                let (wire_type, bytes) = self.number(kind);
                self.key(number, wire_type, out);
                return out.extend(bytes);
            }
        };
        if kind == Type::Group {
            self.key(number, 3, out);
            out.extend(contents);
            self.key(number, 4, out);
        } else {
            self.key(number, 2, out);
            self.delimited(&contents, out);
        }
    }

    /// Its wire type, and its bytes.
    fn number(&mut self, kind: Type) -> (u64, Vec<u8>) {
        let bits = match self.random.bool() {
            true => self.random.i64(-1..6) as u64,
            false => self.random.u64(..) >> self.random.u32(..64),
        };
        match kind {
            Type::Double | Type::Fixed64 | Type::Sfixed64 => (1, bits.to_le_bytes().into()),
            Type::Float | Type::Fixed32 | Type::Sfixed32 => (5, bits.to_le_bytes()[..4].into()),
            _ => {
                let mut bytes = Vec::new();
                self.varint(bits, &mut bytes);
                (0, bytes)
            }
        }
    }

    /// A record, most of whose bytes are in its node.
    fn record(&mut self) -> Vec<u8> {
        let mut record = self.message(RECORD, 3);
        for _ in 0..2 {
            let node = self.message(".shapes.modern.Node", 3);
            record.extend(wrapped(&[0x0a], &node));
        }
        record
    }

    fn damage(&mut self, bytes: &mut Vec<u8>) {
        let at = self.random.usize(..bytes.len());
        match self.random.u8(..5) {
            0 => bytes.truncate(at),
            1 => drop(bytes.remove(at)),
            2 => bytes.insert(at, self.random.u8(..)),
            3 => bytes[at] = self.random.u8(..),
            _ => bytes[at] ^= 1 << self.random.u8(..8),
        }
    }

    /// Compares in one piece or in many.
    fn compare(&mut self, message: &[u8]) -> bool {
        let part = self.random.choice([0, 0, 1, 3, 17, 255]).unwrap();
        views(&[&[part], message].concat()) > 0
    }
}

/// A length-delimited field.
fn wrapped(key: &[u8], contents: &[u8]) -> Vec<u8> {
    let mut field = key.to_vec();
    encode_varint(contents.len() as u64, &mut field);
    [&field, contents].concat()
}

fn accepts(message: &[u8]) -> bool {
    compare(Payload::copy_from_slice(message), message)
}

#[test]
fn a_view_reads_generated_messages_as_prost_does() {
    let mut generator = Generator::new(1);
    for _ in 0..1000 {
        let record = generator.record();
        assert!(generator.compare(&record));
        let owned = Record::decode(&record[..]).unwrap();
        let encoded = owned.encode_to_vec();
        assert_eq!(encoded.len(), owned.encoded_len());
        assert_eq!(View::new(&owned).to_bytes(), encoded);
        assert!(View::new(&owned).get().same(&owned));
    }
}

#[test]
fn a_view_accepts_the_damaged_messages_that_prost_does() {
    let (mut generator, mut accepted) = (Generator::new(2), 0);
    for _ in 0..500 {
        let record = generator.record();
        for _ in 0..10 {
            let mut damaged = record.clone();
            generator.damage(&mut damaged);
            accepted += usize::from(generator.compare(&damaged));
        }
    }
    assert!((500..4500).contains(&accepted), "{accepted} of 5000");
}

#[test]
fn every_way_to_nest_has_the_limit_that_it_has_in_prost() {
    let next = |inner: Vec<u8>| wrapped(&[0xb2, 1], &inner);
    let named = |inner: Vec<u8>| wrapped(&[0xf2, 1], &wrapped(&[0x12], &inner));
    let unknown_group = |inner: Vec<u8>| [&[0xa3, 6], &*inner, &[0xa4, 6]].concat();
    let section = |inner: Vec<u8>| [&[0x5b], &*wrapped(&[0x0a], &inner), &[0x5c]].concat();
    let in_node = |node: Vec<u8>| wrapped(&[0x0a], &node);
    type Wrap<'a> = &'a dyn Fn(Vec<u8>) -> Vec<u8>;
    let ways: [(Wrap<'_>, Wrap<'_>); 4] = [
        (&next, &in_node),
        (&named, &in_node),
        (&unknown_group, &in_node),
        (&section, &|record| record),
    ];
    let test = |(nest, finish): (Wrap<'_>, Wrap<'_>), core: &[u8]| {
        let nested = std::iter::successors(Some(core.to_vec()), |it| Some(nest(it.clone())));
        let accepted = nested.take(110).filter(|it| accepts(&finish(it.clone())));
        assert!((49..=100).contains(&accepted.count()));
    };
    for way in ways {
        test(way, &[]);
        test(way, &[0xa0, 6, 0]);
    }
    assert!(!accepts(&[0xa3, 6].repeat(1 << 20)));
}

/// Any second look at earlier pieces or keys would make this take hours.
#[test]
fn a_message_in_many_pieces_is_read_in_one_pass() {
    const PIECES: u32 = 100_000;
    let piece = |n: u32| {
        let mut node = Node::default();
        node.labels.insert(n.to_string(), String::new());
        node.deltas.push(n.into());
        wrapped(&[0x0a], &node.encode_to_vec())
    };
    let bytes = Bytes::from_iter((0..PIECES).flat_map(piece));
    let view = View::<Record>::try_from(bytes).unwrap();
    let node = view.get().node().unwrap();
    assert!(node.deltas().eq(0..PIECES.into()));
    assert_eq!(node.labels().len(), PIECES as usize);
    assert!((0..PIECES).all(|n| node.labels().get(&*n.to_string()).is_some()));
}

#[test]
fn a_refusal_names_the_field() {
    let bytes = Bytes::from(wrapped(&[0x0a], &wrapped(&[0x72], b"\xff")));
    let error = View::<Record>::try_from(bytes).unwrap_err().to_string();
    assert!(
        error.contains("Node.text") && error.contains("UTF-8"),
        "{error}"
    );
}

#[test]
fn clones_on_several_threads_share_one_index() {
    let view = View::new(&"shared".to_owned());
    let read = |view: View<String>| std::thread::spawn(move || view.get().as_ptr().addr());
    for reader in [view.clone(), view.clone()].map(read) {
        assert_eq!(reader.join().unwrap(), view.get().as_ptr().addr());
    }
    assert_eq!(view.get(), "shared");
}

/// The same message under prost's own functions and under the quicker ones.
macro_rules! scalars {
    ($name:ident $path:literal) => {
        #[derive(PartialEq, prost::Message)]
        #[prost(prost_path = $path)]
        struct $name {
            #[prost(int32, repeated, tag = 3)]
            int32: Vec<i32>,
            #[prost(sint32, tag = 7)]
            sint32: i32,
            #[prost(sint64, repeated, tag = 15)]
            sint64: Vec<i64>,
            #[prost(sfixed64, tag = 12)]
            sfixed64: i64,
            #[prost(string, tag = 14)]
            text: String,
            #[prost(bytes = "bytes", tag = 17)]
            data: Bytes,
            #[prost(fixed32, repeated, tag = 24)]
            weights: Vec<u32>,
            #[prost(fixed64, tag = 25)]
            id: u64,
            #[prost(string, repeated, tag = 26)]
            texts: Vec<String>,
            #[prost(btree_map = "string, string", tag = 29)]
            labels: std::collections::BTreeMap<String, String>,
            #[prost(message, repeated, tag = 13)]
            children: Vec<$name>,
        }
    };
}

scalars!(Plain "::prost");
scalars!(Quick "::ringcall::stub::prost");

#[test]
fn derived_messages_have_the_bytes_that_prost_gives_them() {
    let (mut generator, mut compared) = (Generator::new(3), 0);
    for round in 0..2000 {
        let mut node = generator.message(".shapes.modern.Node", 4);
        if round % 2 == 0 && !node.is_empty() {
            generator.damage(&mut node);
        }
        let plain = Plain::decode(&node[..]).ok().map(|it| it.encode_to_vec());
        let quick = Quick::decode(&node[..]).ok().map(|it| it.encode_to_vec());
        assert_eq!(plain, quick);
        compared += usize::from(plain.is_some_and(|bytes| !bytes.is_empty()));
    }
    assert!(compared > 500, "{compared}");
}
