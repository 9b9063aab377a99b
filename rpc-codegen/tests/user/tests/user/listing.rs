//! What a server lists of generated services.

use std::collections::HashMap;

use ringcall::{Bytes, Code, Context, Server, Shape, Status, Streaming, inspect};

use crate::serve_all;

#[ringcall::message]
struct Extra {
    note: String,
}

#[ringcall::service(name = "shop.Shelf")]
trait Shelf {
    async fn put(
        &self,
        _cx: &Context,
        r#type: Option<&str>,
        #[serde(default, rename = "by-size")] sizes: HashMap<u8, (Bytes, [f32; 2])>,
        #[serde(rename(serialize = "out", deserialize = "in"))] sided: &[u8],
        #[serde(flatten)] extra: Extra,
        items: ringcall::Streaming<Vec<u64>>,
    ) -> Result<Streaming<()>, String> {
        drop((r#type, sizes, sided, extra, items));
        Ok(Streaming::iter([]))
    }
}

impl Shelf for () {}

#[tokio::test]
async fn a_trait_method_is_listed_with_its_wire_names_and_its_types_as_written() {
    let channel = serve_all(Server::builder().add_service(ShelfServer::new(()))).await;
    let methods = inspect::list(&channel).await.unwrap().methods;
    let names: Vec<_> = methods.iter().map(|m| (&*m.service, &*m.name)).collect();
    let own = "ringcall.Inspect";
    assert_eq!(names, [(own, "list"), (own, "ping"), ("shop.Shelf", "put")]);

    let put = &methods[2];
    assert_eq!((put.shape, &*put.codec), (Shape::Bidirectional, "msgpack"));
    let arguments = put.arguments.iter().flatten();
    let arguments: Vec<_> = arguments.map(|(n, ty)| format!("{n}: {ty}")).collect();
    let written = [
        "type: Option<&str>",
        "by-size: HashMap<u8, (Bytes, [f32; 2])>",
        "in: &[u8]",
        "..: Extra",
        "items: Streaming<Vec<u64>>",
    ];
    assert_eq!(arguments, written);
    let returns = put.returns.as_deref();
    assert_eq!(returns, Some("Result<Streaming<()>, String>"));
}

#[tokio::test]
async fn a_server_with_listing_off_still_answers_pings() {
    let channel = serve_all(Server::builder().listing(false)).await;
    inspect::ping(&channel).await.unwrap();
    let refusal = inspect::list(&channel).await.unwrap_err();
    assert_eq!(refusal.code(), Code::Unimplemented);
}

#[tokio::test]
async fn interceptors_see_pings_and_listings() {
    let closed = Server::builder().interceptor(|_| Err(Status::permission_denied("closed")));
    let channel = serve_all(closed).await;
    let ping = inspect::ping(&channel).await.unwrap_err();
    let list = inspect::list(&channel).await.unwrap_err();
    assert_eq!([ping.code(), list.code()], [Code::PermissionDenied; 2]);
}
