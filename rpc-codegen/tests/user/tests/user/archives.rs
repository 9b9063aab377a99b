//! rkyv types that differ between the two sides.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ringcall::codec::{DecodeOwned, Encode, Rkyv};
use ringcall::rkyv::{Archived, de, rancor, ser, validation, with};
use ringcall::{Bytes, CallError, PayloadWriter, Status, Streaming};

use crate::{assert_refused, collect, serve};

const DIFFERS: &str = "differs from the sender's type";

macro_rules! messages {
    ($($item:item)*) => {$(
        #[ringcall::message(codec = Rkyv)]
        #[derive(Debug, Default)]
        $item
    )*};
}

type Slot<T> = Option<(u8, Arc<T>)>;

messages! {
    struct Move { from: u64, to: u64 }
    struct Same { from: u64, to: u64 }
    struct Added { from: u64, to: u64, fee: u64 }
    struct Removed { to: u64 }
    struct Reordered { to: u64, from: u64 }
    struct Renamed { from: u64, via: u64 }
    struct Retyped { from: u64, to: i64 }
    struct Metres(u32);
    struct Feet(u32);
    struct Batch<T> { moves: HashMap<String, Vec<Slot<T>>> }
    struct Boxed<T> { #[rkyv(with = with::AsBox)] value: T }
    enum Side { #[default] Buy, Sell }
    enum Swapped { #[default] Sell, Buy }

    #[rkyv(
        serialize_bounds(__S: ser::Writer + ser::Allocator, __S::Error: rancor::Source),
        deserialize_bounds(__D: de::Pooling, __D::Error: rancor::Source),
        bytecheck(bounds(__C: validation::ArchiveContext, __C::Error: rancor::Source))
    )]
    struct Tree<T> { value: T, #[rkyv(omit_bounds)] branches: Vec<Branch<T>> }
    struct Branch<T> { tree: Tree<T> }
}

/// Whether the archive of an `A` is read as a `B`.
fn is_read_as<A: Default, B>() -> bool
where
    Rkyv: Encode<A> + DecodeOwned<B>,
{
    let mut writer = PayloadWriter::new();
    Rkyv::encode(&A::default(), &mut writer).unwrap();
    let read = <Rkyv as ringcall::codec::Decode<'_, B>>::decode(&mut writer.finish());
    read.map_err(|error| assert!(error.to_string().contains(DIFFERS), "{error}"))
        .is_ok()
}

#[test]
fn an_archive_of_a_type_that_differs_at_any_depth_is_refused() {
    assert!(!is_read_as::<Added, Move>());
    assert!(!is_read_as::<Removed, Move>());
    assert!(!is_read_as::<Reordered, Move>());
    assert!(!is_read_as::<Renamed, Move>());
    assert!(!is_read_as::<Retyped, Move>());
    assert!(!is_read_as::<Metres, Feet>());
    assert!(!is_read_as::<Side, Swapped>());
    assert!(!is_read_as::<u32, f32>());
    assert!(!is_read_as::<[u8; 2], [u8; 1]>());
    assert!(!is_read_as::<BTreeMap<u8, i8>, BTreeMap<i8, u8>>());
    assert!(!is_read_as::<Batch<Reordered>, Batch<Move>>());
    assert!(!is_read_as::<Boxed<Reordered>, Boxed<Move>>());
    assert!(!is_read_as::<Tree<Reordered>, Tree<Move>>());
}

#[test]
fn an_archive_of_a_type_with_the_same_structure_is_read() {
    assert!(is_read_as::<Same, Move>());
    assert!(is_read_as::<Batch<Same>, Batch<Move>>());
    assert!(is_read_as::<Tree<Same>, Tree<Move>>());
    assert!(is_read_as::<Vec<u8>, Bytes>());
}

#[ringcall::service(name = "Bank", codec = Rkyv)]
trait Old {
    async fn pay(&self, order: &Archived<Move>) -> Result<u64, Status> {
        Ok(order.to.into())
    }
    async fn last(&self) -> Result<Move, Status> {
        Ok(Move::default())
    }
    async fn all(&self) -> Result<Streaming<Move>, Status> {
        Ok(Streaming::iter([Move::default()]))
    }
    async fn fail(&self) -> Result<(), Move> {
        Err(Move::default())
    }
}

impl Old for () {}

#[ringcall::service(name = "Bank", codec = Rkyv)]
trait New {
    async fn pay(&self, order: Added) -> Result<u64, Status>;
    async fn last(&self) -> Result<Reordered, Status>;
    async fn all(&self) -> Result<Streaming<Reordered>, Status>;
    async fn fail(&self) -> Result<(), Reordered>;
}

#[tokio::test]
async fn requests_replies_streams_and_errors_of_differing_archives_fail() {
    let new: NewClient = serve(OldServer::new(())).await;
    assert_refused(new.pay(Added::default()).await, DIFFERS);
    let Err(CallError::Status(error)) = new.fail().await else {
        panic!("the handler's error was misread")
    };
    let item = collect(new.all().await.unwrap()).await.unwrap_err();
    for status in [new.last().await.unwrap_err(), item, error] {
        assert!(status.message().contains(DIFFERS), "{status}");
    }
}

#[test]
fn types_that_derive_rkyv_themselves_have_fingerprints_too() {
    use ringcall::codec::Fingerprint;
    use ringcall::rkyv::{Archive, Deserialize, Serialize};

    #[derive(Archive, Serialize, Deserialize, Fingerprint, Default)]
    #[rkyv(crate = ringcall::rkyv, archived = Flat, derive(Debug))]
    struct ByHand {
        from: u64,
        to: u64,
    }

    #[derive(Archive, Serialize, Deserialize, Debug, Default)]
    #[rkyv(crate = ringcall::rkyv)]
    struct Foreign(u64);

    #[ringcall::message(codec = Rkyv)]
    struct Borrowing<'a, const N: usize> {
        #[rkyv(with = with::InlineAsBox)]
        text: &'a str,
        #[rkyv(with = with::Skip)]
        cache: std::cell::Cell<u8>,
        #[rkyv(with = with::NicheInto<ringcall::rkyv::niche::niching::NaN>)]
        weight: Option<f32>,
        bytes: [u8; N],
    }

    messages! {
        struct First { #[fingerprint(opaque = "1")] id: Foreign }
        struct Second { #[fingerprint(opaque = "2")] id: Foreign }
        enum Low { #[default] A = 1, B = 2 }
        enum High { #[default] A = 2, B = 1 }
    }

    assert!(is_read_as::<ByHand, Move>());
    assert!(!is_read_as::<ByHand, Reordered>());
    assert!(is_read_as::<First, First>());
    assert!(!is_read_as::<First, Second>());
    assert!(!is_read_as::<Low, High>());
    let borrowing = Borrowing {
        text: "a",
        cache: 1.into(),
        weight: None,
        bytes: [1],
    };
    Rkyv::encode(&borrowing, &mut PayloadWriter::new()).unwrap();
    assert_eq!(borrowing.cache.get(), 1);
}
