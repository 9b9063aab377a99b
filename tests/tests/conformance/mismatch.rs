//! A client and a server that disagree about a service.

use ringcall::{Body, Code, Method, Payload, Request, Response, Shape, Status, Streaming};

use crate::harness::{Client, Route, assert_mentions, failure};

on_any_transport!(
    an_unknown_method_fails_that_call_alone,
    a_method_of_another_shape_or_codec_fails_that_call_alone,
    an_undecodable_message_fails_that_call_alone,
    versions_of_a_service_give_the_right_value_or_an_error,
);

static NO_METHOD: Method = Method::new("mirror.Mirror", "Shatter", Shape::Unary, "proto");
static NO_SERVICE: Method = Method::new("window.Window", "Echo", Shape::Unary, "proto");
static ECHO: Method = Method::new("mirror.Mirror", "Echo", Shape::Unary, "proto");
static ECHO_IN_MORSE: Method = Method::new("mirror.Mirror", "Echo", Shape::Unary, "morse");
static UNARY_PRODUCE: Method = Method::new("mirror.Mirror", "Produce", Shape::Unary, "proto");
static ABSORB: Method = Method::new("mirror.Mirror", "Absorb", Shape::ClientStreaming, "proto");

/// Calls with these bytes as the one message.
async fn call(
    client: &Client,
    method: &'static Method,
    bytes: &[u8],
) -> Result<Response<Body>, Status> {
    let payload = Payload::copy_from_slice(bytes);
    let body = match method.shape().streams_requests() {
        true => Body::Many(Streaming::iter([payload])),
        false => Body::One(payload),
    };
    let request = Ok(Request::new(body));
    client.channel.call(method, request, |reply| reply).await
}

async fn an_unknown_method_fails_that_call_alone(route: Route) {
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    // The second call of each names its method by number.
    for method in [&NO_METHOD, &NO_SERVICE, &NO_METHOD, &NO_SERVICE] {
        let status = failure(call(&client, method, b"").await, Code::Unimplemented);
        assert_mentions(status.message(), &[method.service()]);
    }
    client.finish_hold("bystander", held).await;
}

async fn a_method_of_another_shape_or_codec_fails_that_call_alone(route: Route) {
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    for method in [&ECHO_IN_MORSE, &UNARY_PRODUCE] {
        let status = failure(call(&client, method, b"").await, Code::Unimplemented);
        assert_mentions(status.message(), &[&method.to_string()]);
    }
    client.finish_hold("bystander", held).await;
}

async fn an_undecodable_message_fails_that_call_alone(route: Route) {
    let (_server, client) = route.pair().await;
    let held = client.start_hold("bystander").await;
    let announces_four_gib = [0x12, 0xff, 0xff, 0xff, 0xff, 0x0f];
    // Unknown groups, each inside the last, which a parser skips by recursion.
    let nested_deeply = [0x7b; 100_000];
    for method in [&ECHO, &ABSORB] {
        call(&client, method, b"").await.unwrap();
        for bytes in [&[0xff; 20][..], &announces_four_gib, &nested_deeply] {
            let status = failure(call(&client, method, bytes).await, Code::Internal);
            assert_mentions(status.message(), &["decode"]);
        }
    }
    client.finish_hold("bystander", held).await;
}

mod old {
    use ringcall::Status;

    #[ringcall::message]
    pub(super) struct Account {
        pub(super) debit: u64,
        pub(super) credit: u64,
    }

    #[ringcall::service]
    pub(super) trait Bank {
        async fn open(&self, debit: u64, credit: u64) -> Result<Account, Status>;
        async fn fee(&self, amount: u64) -> Result<u64, Status>;
        async fn limit(&self) -> Result<u64, Status>;
        async fn rate(&self, years: u64) -> Result<u64, Status>;
    }

    pub(super) struct Branch;

    impl Bank for Branch {
        async fn open(&self, debit: u64, credit: u64) -> Result<Account, Status> {
            Ok(Account { debit, credit })
        }

        async fn fee(&self, amount: u64) -> Result<u64, Status> {
            Ok(amount / 100)
        }

        async fn limit(&self) -> Result<u64, Status> {
            Ok(1 << 40)
        }

        async fn rate(&self, years: u64) -> Result<u64, Status> {
            Ok(years)
        }
    }
}

#[allow(dead_code)]
mod new {
    use ringcall::Status;

    #[ringcall::message]
    #[derive(Debug, PartialEq)]
    pub(super) struct Account {
        pub(super) owner: Option<String>,
        pub(super) credit: u64,
        pub(super) debit: u64,
    }

    #[ringcall::service]
    pub(super) trait Bank {
        async fn close(&self) -> Result<(), Status>;
        async fn rate(&self, months: u64) -> Result<u64, Status>;
        async fn limit(&self) -> Result<u32, Status>;
        async fn fee(&self, amount: i64) -> Result<u64, Status>;
        async fn open(
            &self,
            #[rpc(ignorable)] note: &str,
            credit: u64,
            debit: u64,
        ) -> Result<Account, Status>;
    }
}

async fn versions_of_a_service_give_the_right_value_or_an_error(route: Route) {
    let service = old::BankServer::new(old::Branch);
    let server = route.local(|server| server.add_service(service)).await;
    let bank = new::BankClient::from(crate::harness::connect(&server.address).await.unwrap());

    let reordered_and_extended = new::Account {
        owner: None,
        credit: 1,
        debit: 2,
    };
    assert_eq!(
        bank.open("new", 1, 2).await.unwrap(),
        reordered_and_extended
    );
    assert_eq!(bank.fee(500).await.unwrap(), 5);
    failure(bank.fee(-500).await, Code::Internal);
    failure(bank.limit().await, Code::Internal);
    let renamed = failure(bank.rate(12).await, Code::Internal);
    assert_mentions(renamed.message(), &["months"]);
    failure(bank.close().await, Code::Unimplemented);
}
