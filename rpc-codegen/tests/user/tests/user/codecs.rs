use ringcall::bytes::BufMut;
use ringcall::codec::{self, Codec, Decode, Encode, Prost, Rkyv};
use ringcall::rkyv::Archived;
use ringcall::{Bytes, CallError, Code, Payload, PayloadWriter, Status, Streaming};

use crate::protos::{Handlers, item, pb};
use crate::{collect, serve};

fn encode<C: Encode<T>, T>(message: &T) -> Payload {
    let mut writer = PayloadWriter::new();
    C::encode(message, &mut writer).unwrap();
    writer.finish()
}

#[test]
fn protobuf_bytes_are_never_copied_at_any_depth() {
    let [a, b, c] = [1, 2, 3].map(|fill| Bytes::from(vec![fill; 8192]));
    let child = pb::Item {
        data: a.clone(),
        named: [("b".into(), b.clone())].into(),
        either: Some(pb::item::Either::Chosen(c.clone())),
        ..item(1)
    };
    let sent = pb::Item {
        children: vec![item(2), child],
        ..item(3)
    };
    let received: pb::Item = Prost::decode(&mut encode::<Prost, _>(&sent)).unwrap();
    assert_eq!(received, sent);
    let child = &received.children[1];
    let pb::item::Either::Chosen(chosen) = child.either.as_ref().unwrap();
    let pointers = [&child.data, &child.named["b"], chosen].map(|bytes| bytes.as_ptr());
    assert_eq!(pointers, [a.as_ptr(), b.as_ptr(), c.as_ptr()]);
}

#[test]
fn protobuf_bytes_are_slices_of_a_message_in_one_piece() {
    let whole = encode::<Prost, _>(&pb::Item {
        data: vec![1; 200].into(),
        ..item(1)
    })
    .into_bytes();
    let received: pb::Item = Prost::decode(&mut whole.clone().into()).unwrap();
    assert!(whole.as_ptr_range().contains(&received.data.as_ptr()));
}

#[ringcall::message(codec = Prost)]
#[derive(PartialEq)]
struct Number {
    #[prost(uint64, tag = 1)]
    value: u64,
}

#[ringcall::service(name = "awkward.calls.Calls", codec = Prost)]
trait AsTrait {
    #[rpc(name = "Echo")]
    async fn echo(&self, number: &Number) -> Result<Number, Status>;
    #[rpc(name = "Sum")]
    async fn sum(&self, numbers: Streaming<Number>) -> Result<Number, Status>;
    #[rpc(name = "Relay")]
    async fn relay(&self, numbers: Streaming<Number>) -> Result<Streaming<Number>, Status>;
}

#[tokio::test]
async fn a_prost_trait_calls_the_proto_service_of_its_name() {
    let client: AsTraitClient = serve(pb::calls_server::CallsServer::new(Handlers)).await;
    let numbers = || Streaming::iter([2, 3].map(|value| Number { value }));
    assert_eq!(client.echo(&Number { value: 4 }).await.unwrap().value, 4);
    assert_eq!(client.sum(numbers()).await.unwrap().value, 5);
    let relayed = collect(client.relay(numbers()).await.unwrap())
        .await
        .unwrap();
    assert_eq!(relayed, collect(numbers()).await.unwrap());
}

#[ringcall::message(codec = Rkyv)]
#[derive(Debug, PartialEq)]
struct Query {
    name: String,
    weights: Vec<u128>,
}

#[ringcall::service(codec = Rkyv)]
trait Index {
    async fn weigh(&self, query: &Archived<Query>) -> Result<u128, String>;
    async fn split(&self, query: Query) -> Result<Streaming<Query>, Status>;
    async fn ping(&self) -> Result<(), Status>;
}

impl Index for Handlers {
    async fn weigh(&self, query: &ArchivedQuery) -> Result<u128, String> {
        tokio::task::yield_now().await;
        let weights = query.weights.iter().map(|weight| weight.to_native());
        weights
            .reduce(|a, b| a + b)
            .ok_or_else(|| format!("{} is empty", query.name))
    }

    async fn split(&self, query: Query) -> Result<Streaming<Query>, Status> {
        let part = move |weight| Query {
            name: query.name.clone(),
            weights: vec![weight],
        };
        Ok(Streaming::iter(query.weights.into_iter().map(part)))
    }

    async fn ping(&self) -> Result<(), Status> {
        Ok(())
    }
}

fn query(weights: impl IntoIterator<Item = u128>) -> Query {
    Query {
        name: "the query".into(),
        weights: weights.into_iter().collect(),
    }
}

#[tokio::test]
async fn archives_of_any_size_reach_their_handlers() {
    let index: IndexClient = serve(IndexServer::new(Handlers)).await;
    for count in [1, 10, 50_000] {
        assert_eq!(
            index.weigh(&query(1..=count)).await.unwrap(),
            count * (count + 1) / 2
        );
    }
    let error = index.weigh(&query([])).await.unwrap_err();
    assert!(matches!(error, CallError::Service(text) if text == "the query is empty"));
    let parts = collect(index.split(query([1, 2])).await.unwrap())
        .await
        .unwrap();
    assert_eq!(parts, [query([1]), query([2])]);
    index.ping().await.unwrap();
}

#[test]
fn an_archive_is_read_in_place_if_it_is_aligned_and_copied_if_not() {
    use ringcall::stub::InPlace;

    let archive = encode::<Rkyv, _>(&query(0..100)).into_bytes();
    for offset in [0, 1, 8] {
        let mut memory = ringcall::rkyv::util::AlignedVec::<16>::new();
        memory.resize(offset, 0);
        memory.extend_from_slice(&archive);
        let bytes = Bytes::from_owner(memory).slice(offset..);
        let mut payload = bytes.clone().into();
        let InPlace::<Query>(read) = Rkyv::decode(&mut payload).unwrap();
        assert_eq!(read.weights[99], 99);
        assert_eq!(
            bytes.as_ptr_range().contains(&read.name.as_ptr()),
            offset == 0
        );
    }
}

#[test]
fn an_archive_that_nests_too_deeply_is_refused() {
    use ringcall::rkyv::{de, rancor, ser, validation};

    #[ringcall::message(codec = Rkyv)]
    #[rkyv(
        serialize_bounds(__S: ser::Writer),
        deserialize_bounds(__D: de::Pooling, __D::Error: rancor::Source),
        bytecheck(bounds(__C: validation::ArchiveContext, __C::Error: rancor::Source))
    )]
    struct Chain(#[rkyv(omit_bounds)] Option<Box<Chain>>);

    let decodes = |depth| {
        let chain = (0..depth).fold(Chain(None), |chain, _| Chain(Some(chain.into())));
        <Rkyv as Decode<'_, Chain>>::decode(&mut encode::<Rkyv, _>(&chain)).is_ok()
    };
    assert!(decodes(codec::MAX_DEPTH - 2));
    assert!(!decodes(codec::MAX_DEPTH + 1));
}

/// A codec of the user's own, which sends bytes as they are and says that they are an archive.
struct Forged;

impl Codec for Forged {
    const NAME: &'static str = Rkyv::NAME;
}

impl Encode<Bytes> for Forged {
    fn encode(message: &Bytes, writer: &mut PayloadWriter) -> Result<(), codec::Error> {
        if message.is_empty() {
            return Err("nothing to send".into());
        }
        writer.put_slice(message);
        Ok(())
    }
}

impl Decode<'_, Bytes> for Forged {
    fn decode(payload: &mut Payload) -> Result<Bytes, codec::Error> {
        Ok(std::mem::take(payload).into_bytes())
    }
}

#[ringcall::service(name = "Index", codec = Forged)]
trait Raw {
    async fn weigh(&self, archive: Bytes) -> Result<Bytes, Status>;
}

#[tokio::test]
async fn a_message_that_cannot_be_encoded_or_decoded_fails_only_its_call() {
    let raw: RawClient = serve(IndexServer::new(Handlers)).await;
    let error = raw.weigh(Bytes::new()).await.unwrap_err();
    assert_eq!(
        error.message(),
        "cannot encode the request: nothing to send"
    );
    assert!(!error.may_have_run());

    let valid = encode::<Rkyv, _>(&query([5])).into_bytes();
    let fingerprint = &valid[valid.len() - 8..];
    let garbled = [&[0xbf; 64], fingerprint].concat();
    let error = raw.weigh(garbled.into()).await.unwrap_err();
    assert_eq!(error.code(), Code::Internal);
    assert!(
        error
            .message()
            .starts_with("cannot decode the request of Index/weigh"),
        "{error}"
    );

    let reply = encode::<Rkyv, _>(&5u128).into_bytes();
    assert_eq!(raw.weigh(valid).await.unwrap(), reply);
}
