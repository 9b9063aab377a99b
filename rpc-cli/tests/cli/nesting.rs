//! `call` with messages that nest deeply.

use ringcall::prost::Message;
use ringcall::prost_types::Any;
use ringcall::{Request, Response, Server, Status};
use serde_json::json;

use self::pb::boxes_server::{Boxes, BoxesServer};
use self::pb::{Crate, Depth};
use crate::program::run;
use crate::services::start;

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

    call("Make", r#"{"anys": 17}"#).fails(4, &["`Any` nests more than 16 deep"]);
    call("Make", r#"{"anys": 3, "between": 50}"#).fails(4, &["nest more than 128 deep"]);
    deepest["@type"] = URL.into();
    let request = json!({"contents": {"a": deepest}}).to_string();
    call("Echo", &request).fails(2, &["`Any` nests more than 16 deep"]);
}
