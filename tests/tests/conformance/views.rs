//! Messages that are read in place, with views on either side or on both.

use futures_util::TryStreamExt;
use ringcall::prost::Message;
use ringcall::{Bytes, Code, Request, Response, Status, Streaming, View};

use self::viewed::shop_server::{Shop, ShopServer};
use self::viewed::{Item, Order, Receipt};
use crate::harness::{KIB, MIB, Route, assert_mentions, connect, failure};

mod viewed {
    ringcall::proto!("../proto/shop.proto", views = [".shop.Shop"]);
}

mod plain {
    ringcall::proto!("../proto/shop.proto");
}

on_every_transport! {
    views_of_any_size_serve_all_four_kinds_of_call,
}

on_any_transport! {
    a_view_is_sent_on_with_its_unknown_fields,
    a_bad_message_fails_only_its_call_and_names_the_field,
    a_trait_may_take_and_return_views,
}

on!(lending [shm: Shm] [a_large_field_of_a_view_is_never_copied]);

type Reply<T> = Result<Response<T>, Status>;
type Orders = Streaming<View<Order>>;

fn cents(order: &View<Order>) -> i64 {
    order.get().items().map(|item| item.cents()).sum()
}

struct Handler;

impl Shop for Handler {
    type SplitStream = Orders;
    type RelayStream = Orders;

    async fn place(&self, request: Request<View<Order>>) -> Reply<View<Receipt>> {
        let order = request.get_ref();
        let (cents, picture) = (cents(order), order.slice_ref(order.get().picture()));
        Ok(Response::new(View::new(&Receipt { cents, picture })))
    }

    async fn split(&self, request: Request<View<Order>>) -> Reply<Orders> {
        let count = request.get_ref().get().items().len();
        let copies = std::iter::repeat_n(request.into_inner(), count);
        Ok(Response::new(Streaming::iter(copies)))
    }

    async fn total(&self, request: Request<Orders>) -> Reply<View<Receipt>> {
        let (mut orders, mut receipt) = (request.into_inner(), Receipt::default());
        while let Some(order) = orders.message().await? {
            receipt.cents += cents(&order);
        }
        Ok(Response::new(View::new(&receipt)))
    }

    async fn relay(&self, request: Request<Orders>) -> Reply<Orders> {
        Ok(Response::new(request.into_inner()))
    }
}

/// The same service to a client that can send any bytes.
#[ringcall::service(name = "shop.Shop", codec = Prost)]
trait Loose {
    #[rpc(name = "Place")]
    async fn place(&self, city: Bytes) -> Result<View<Receipt>, Status>;
}

#[ringcall::service(codec = Prost)]
trait Till {
    async fn city(&self, order: View<Order>) -> Result<View<String>, Status> {
        Ok(View::new(&order.get().city().to_owned()))
    }

    async fn cents(&self, order: &View<Order>) -> Result<i64, Status> {
        Ok(cents(order))
    }
}

impl Till for Handler {}

fn order(picture: Bytes) -> Order {
    let item = |cents| Item {
        article: format!("article {cents}"),
        cents,
    };
    Order {
        city: "Tromsø".into(),
        picture,
        items: vec![item(250), item(-50)],
    }
}

/// A channel to both services, and what keeps their server running.
async fn start(route: Route) -> (ringcall::Channel, impl Sized) {
    let services = |server: ringcall::ServerBuilder| {
        (server.add_service(ShopServer::new(Handler))).add_service(TillServer::new(Handler))
    };
    let server = route.local(services).await;
    (connect(&server.address).await.unwrap(), server)
}

async fn views_of_any_size_serve_all_four_kinds_of_call(route: Route) {
    let (channel, _server) = start(route).await;
    let shop = viewed::shop_client::ShopClient::new(channel.clone());
    let plain_shop = plain::shop_client::ShopClient::new(channel);
    for size in [0, 300, 3 * KIB, 9 * KIB, 300 * KIB] {
        let order = order((0..size).map(|i| (i % 251) as u8).collect());
        let view = View::new(&order);
        let twice = || Streaming::iter([view.clone(), view.clone()]);

        let receipt = shop.place(view.clone()).await.unwrap().into_inner();
        assert_eq!(receipt.get().cents(), 200);
        assert_eq!(receipt.get().picture(), order.picture);
        assert_eq!(
            shop.total(twice()).await.unwrap().get_ref().get().cents(),
            400
        );
        for replies in [shop.split(view.clone()).await, shop.relay(twice()).await] {
            let orders = replies.unwrap().into_inner().map_ok(|view| view.decode());
            let orders: Vec<_> = orders.try_collect().await.unwrap();
            assert_eq!(orders, [order.clone(), order.clone()]);
        }

        let plain_order = plain::Order::decode(view.to_bytes()).unwrap();
        let receipt = plain_shop.place(plain_order).await.unwrap().into_inner();
        assert_eq!((receipt.cents, receipt.picture), (200, order.picture));
    }
}

async fn a_view_is_sent_on_with_its_unknown_fields(route: Route) {
    let (channel, _server) = start(route).await;
    let shop = viewed::shop_client::ShopClient::new(channel);
    // Field 9, then the city twice.
    let bytes = Bytes::from_static(b"\x48\x07\x0a\x01a\x0a\x01b");
    let order = View::<Order>::try_from(bytes.clone()).unwrap();
    let replies = shop.relay(Streaming::iter([order])).await.unwrap();
    let reply = replies.into_inner().message().await.unwrap().unwrap();
    assert_eq!((reply.get().city(), reply.to_bytes()), ("b", bytes));
}

async fn a_bad_message_fails_only_its_call_and_names_the_field(route: Route) {
    let (channel, _server) = start(route).await;
    let shop = LooseClient::new(channel);
    let status = failure(shop.place(b"\xff"[..].into()).await, Code::Internal);
    assert_mentions(&status, &["Order.city", "UTF-8"]);
    assert_eq!(shop.place("Oslo".into()).await.unwrap().get().cents(), 0);
}

async fn a_trait_may_take_and_return_views(route: Route) {
    let (channel, _server) = start(route).await;
    let (till, order) = (TillClient::new(channel), View::new(&order(Bytes::new())));
    assert_eq!(till.cents(&order).await.unwrap(), 200);
    assert_eq!(till.city(order).await.unwrap().get(), "Tromsø");
}

async fn a_large_field_of_a_view_is_never_copied(route: Route) {
    let (channel, _server) = start(route).await;
    let shop = viewed::shop_client::ShopClient::new(channel.clone());
    let picture = channel.alloc(MIB).unwrap().freeze();
    let request = View::new(&order(picture.clone()));
    let receipt = shop.place(request).await.unwrap().into_inner();
    let returned = receipt.slice_ref(receipt.get().picture());
    drop(receipt);
    assert_eq!(returned.as_ptr(), picture.as_ptr());
}
