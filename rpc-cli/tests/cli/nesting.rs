//! `call` with messages that hold `Any`.

use ringcall::prost::Message;
use ringcall::prost_types::Any;
use ringcall::{Request, Response, Server, Status};
use serde_json::json;

use self::pb::boxes_server::{Boxes, BoxesServer};
use self::pb::{Crate, Depth, Packed};
use crate::program::run;
use crate::services::{all, start};

mod pb {
    ringcall::proto!("tests/cli/nesting.proto");
}

const URL: &str = "type.googleapis.com/nesting.Crate";

impl Boxes for () {
    async fn make(&self, request: Request<Depth>) -> Result<Response<Crate>, Status> {
        let (depth, mut made) = (request.into_inner(), Crate::default());
        for _ in 0..depth.anys {
            let any = Any {
                type_url: URL.into(),
                value: std::mem::take(&mut made).encode_to_vec(),
            };
            made.contents.insert("a".into(), any);
            for _ in 0..depth.between {
                let inner = std::mem::take(&mut made);
                made.crates.push(inner);
            }
        }
        Ok(made.into())
    }

    async fn pack(&self, request: Request<Packed>) -> Result<Response<Crate>, Status> {
        let Packed { type_url, value } = request.into_inner();
        let mut packed = Crate::default();
        packed.contents.insert(
            "a".into(),
            Any {
                type_url,
                value: value.into(),
            },
        );
        Ok(packed.into())
    }

    async fn echo(&self, request: Request<Crate>) -> Result<Response<Crate>, Status> {
        Ok(request.into_inner().into())
    }
}

#[test]
fn any_nests_only_so_deep() {
    let address = start(Server::builder().add_service(BoxesServer::new(())));
    let call = |method, json: &str| run(&["call", &address, method, json]);
    let mut deepest = call("Make", r#"{"anys": 16}"#).json();
    assert_eq!(call("Echo", &deepest.to_string()).json(), deepest);

    for (depth, shown) in [
        (r#"{"anys": 40}"#, 17),
        (r#"{"anys": 3, "between": 50}"#, 2),
    ] {
        let ran = call("Make", depth);
        let counts = [URL, r#""value":"#].map(|text| ran.text().matches(text).count());
        assert_eq!(counts, [shown, 1]);
    }
    deepest["@type"] = URL.into();
    let request = json!({"contents": {"a": deepest}}).to_string();
    call("Echo", &request).fails(2, &["`Any` nests more than 16 deep"]);
}

#[test]
fn an_any_that_cannot_be_read_is_shown_as_its_url_and_its_bytes() {
    let address = start(all().add_service(BoxesServer::new(())));
    let shown = |url: &str, value: &str| {
        let request = json!({"type_url": url, "value": value}).to_string();
        run(&["call", &address, "Pack", &request]).json()["contents"]["a"].take()
    };
    let too_late = "CP//////////fw==";
    for (url, value) in [
        ("x/not.Known", "CAU="),
        (URL, "/w=="),
        ("", ""),
        ("x/google.protobuf.Timestamp", too_late),
    ] {
        assert_eq!(shown(url, value), json!({"@type": url, "value": value}));
    }
    // Neither is among the imports of the method's file.
    assert_eq!(shown("x/google.protobuf.Duration", "CAU=")["value"], "5s");
    assert_eq!(
        shown("x/shop.v1.Item", ""),
        json!({"@type": "x/shop.v1.Item"})
    );
}
