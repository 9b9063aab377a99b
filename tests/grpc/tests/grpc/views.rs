//! Views over gRPC, whose frames cut a message anywhere.

use ringcall::{Channel, Request, Response, Server, Status, Streaming, View};

use self::plain::shop_server::{Shop, ShopServer};
use self::viewed::{Item, Order};

mod viewed {
    ringcall::proto!("../../proto/shop.proto", views = ["Shop.Relay"]);
}

mod plain {
    ringcall::proto!("../../proto/shop.proto");
}

type Reply<T> = Result<Response<T>, Status>;
type Orders = Streaming<plain::Order>;

impl Shop for () {
    type SplitStream = Orders;
    type RelayStream = Orders;

    async fn place(&self, _: Request<plain::Order>) -> Reply<plain::Receipt> {
        Ok(Response::new(plain::Receipt::default()))
    }

    async fn split(&self, request: Request<plain::Order>) -> Reply<Orders> {
        Ok(Response::new(Streaming::iter([request.into_inner()])))
    }

    async fn total(&self, _: Request<Orders>) -> Reply<plain::Receipt> {
        Ok(Response::new(plain::Receipt::default()))
    }

    async fn relay(&self, request: Request<Orders>) -> Reply<Orders> {
        Ok(Response::new(request.into_inner()))
    }
}

#[tokio::test]
async fn a_client_may_use_views_for_one_method_of_a_server_that_uses_none() {
    let builder = Server::builder().accept_grpc(true);
    let server = builder.add_service(ShopServer::new(())).bind("127.0.0.1:0");
    let server = server.await.unwrap();
    let address = format!("http://{}", server.local_addr());
    tokio::spawn(server.serve());
    let shop = viewed::shop_client::ShopClient::new(Channel::connect(address).await.unwrap());

    let item = |cents| Item {
        article: format!("article {cents}"),
        cents,
    };
    let order = Order {
        city: "Tromsø".into(),
        picture: vec![7; 100_000].into(),
        items: (0..10_000).map(item).collect(),
    };
    let replies = shop.relay(Streaming::iter([View::new(&order)])).await;
    let reply = replies
        .unwrap()
        .into_inner()
        .message()
        .await
        .unwrap()
        .unwrap();
    assert!(reply.get().items().map(|item| item.cents()).eq(0..10_000));
    assert_eq!(reply.get().picture(), order.picture);
    assert_eq!(reply.decode(), order);
    assert_eq!(shop.place(order).await.unwrap().into_inner().cents, 0);
}
