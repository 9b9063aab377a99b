//! The values that editions, aliases and deep messages come to in generated code.

use ringcall::prost::Message;
use ringcall::{Request, Response, Status, View};
use ringcall_codegen_user::awkward::awkward::editions::samples_client::SamplesClient;
use ringcall_codegen_user::awkward::awkward::editions::samples_server::{Samples, SamplesServer};
use ringcall_codegen_user::awkward::awkward::editions::{Grade, Sample};
use ringcall_codegen_user::awkward::awkward::options::{Inner, Limits};

use crate::{assert_refused, serve};

mod viewed {
    ringcall::proto!(
        "../../../proto/awkward/edition2024.proto",
        views = ["Batches.Echo"]
    );
}

#[test]
fn an_unset_field_gives_its_default_whatever_that_is_called() {
    let limits = Limits::default();
    assert_eq!(limits.lamp(), Inner::On);
    assert_eq!(
        (limits.low(), limits.high()),
        (f64::NEG_INFINITY, f32::INFINITY)
    );
    let sample = Sample::default();
    assert_eq!((sample.named(), sample.grade()), ("none", Grade::Good));
}

#[test]
fn a_view_reads_an_edition_by_its_features() {
    // An explicit zero, two unpacked numbers, and a group that holds `implicit` and `needed`.
    let bytes = [0x10, 0, 0x18, 1, 0x18, 2, 0x2b, 0x10, 7, 0x18, 1, 0x2c];
    let batch = viewed::Batch::decode(&bytes[..]).unwrap();
    assert_eq!(batch.encode_to_vec(), bytes);

    let view = View::new(&batch);
    let (batch, sample) = (view.get(), view.get().delimited().unwrap());
    assert_eq!((batch.implicit(), batch.explicit_value()), (0.0, Some(0)));
    assert!(batch.expanded().eq([1, 2]));
    assert_eq!(
        (sample.explicit(), sample.implicit(), sample.needed()),
        (None, 7, -1)
    );
}

struct Echo;

impl Samples for Echo {
    async fn echo(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        Ok(request.into_inner().into())
    }
}

#[tokio::test]
async fn a_message_that_nests_too_deeply_is_refused_with_that_cause() {
    let client: SamplesClient = serve(SamplesServer::new(Echo)).await;
    let nested = |depth| {
        (0..depth).fold(Sample::default(), |inner, _| Sample {
            delimited: Some(inner.into()),
            ..Sample::default()
        })
    };
    client.echo(nested(99)).await.unwrap();
    assert_refused(client.echo(nested(101)).await, "recursion limit");
}

/// Each of these holds four of the last, so that `Wide` is 24 KiB.
macro_rules! widths {
    ($($outer:ident($inner:ty))*) => {$(
        #[ringcall::message(codec = Prost)]
        struct $outer(
            #[prost(message, required, tag = 1)] $inner,
            #[prost(message, required, tag = 2)] $inner,
            #[prost(message, required, tag = 3)] $inner,
            #[prost(message, required, tag = 4)] $inner,
        );
    )*};
}

widths!(A(String) B(A) C(B) D(C) Wide(D));

#[ringcall::message(codec = Prost)]
struct Tree {
    #[prost(message, repeated, tag = 1)]
    branches: Vec<Tree>,
    #[prost(message, optional, tag = 2)]
    wide: Option<Wide>,
}

#[test]
fn wide_messages_within_the_nesting_limit_do_not_overflow_the_stack() {
    let decode = |depth| {
        let bytes = (0..depth).fold(vec![0x0a, 0], |inner: Vec<u8>, _| inner.encode_to_vec());
        Tree::decode(&bytes[..]).map(drop)
    };
    decode(1).unwrap();
    let thread = std::thread::Builder::new().stack_size(2 << 20);
    let outcome = thread.spawn(move || decode(98)).unwrap().join().unwrap();
    assert!(
        outcome
            .unwrap_err()
            .to_string()
            .contains("the thread's stack")
    );
}
