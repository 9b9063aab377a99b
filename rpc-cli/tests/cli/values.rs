//! The ways that people write a value, and what `call` makes of them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ringcall::{Request, Response, Server, Status, Streaming};
use serde_json::{Value, json};

use self::pb::Sample;
use self::pb::samples_server::{Samples, SamplesServer};
use crate::program::{Ran, feed, run};
use crate::services::{all, start};

mod pb {
    ringcall::proto!("../proto/awkward/editions.proto");
}

#[ringcall::message]
struct Lease {
    id: u64,
    ratio: f32,
    name: String,
    holders: BTreeMap<u16, IpAddr>,
}

#[ringcall::service]
trait Registry {
    async fn number(&self, id: u64) -> Result<String, Status> {
        Ok(id.to_string())
    }

    async fn lease(&self, lease: Lease, at: SocketAddr) -> Result<(Lease, SocketAddr), Status> {
        Ok((lease, at))
    }

    async fn pairs(&self, pairs: Streaming<(u8, u8)>) -> Result<Streaming<(u8, u8)>, Status> {
        Ok(pairs)
    }

    async fn words(&self, words: Streaming<String>) -> Result<Streaming<String>, Status> {
        Ok(words)
    }

    async fn tag(&self, #[serde(flatten)] tags: BTreeMap<String, u8>) -> Result<usize, Status> {
        Ok(tags.len())
    }
}

impl Registry for () {}

impl Samples for () {
    async fn echo(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        Ok(request.into_inner().into())
    }
}

fn registry() -> String {
    start(all().add_service(RegistryServer::new(())))
}

fn report(ran: &Ran) -> Value {
    serde_json::from_str(&ran.err).unwrap()
}

#[test]
fn an_integer_may_have_a_point_an_exponent_or_quotes_and_is_never_rounded() {
    let address = registry();
    let number = |id| run(&["call", &address, "number", &format!(r#"{{"id": {id}}}"#)]);
    for written in [
        "1042",
        "1042.0",
        "1042.000",
        "1.042e3",
        "10420E-1",
        r#""1042""#,
    ] {
        assert_eq!(number(written).json(), "1042");
    }
    assert_eq!(number("9007199254740993.0").json(), "9007199254740993");
    for written in [
        "1042.5",
        "1042.00000000000000001",
        "18446744073709551616",
        "-1",
        "1e99",
    ] {
        number(written).fails(2, &["InvalidArgument", "`id`"]);
    }
    let stock = run(&["call", &address, "Echo", r#"{"stock": 9007199254740993.0}"#]);
    assert_eq!(stock.json(), json!({"stock": "9007199254740993"}));
}

#[test]
fn the_users_own_types_need_no_marks_and_addresses_are_text() {
    let request = r#"{"at": "[::1]:80",
        "lease": {"id": "7", "ratio": 0.1, "name": "12", "holders": {"3": "192.0.2.1"}}}"#;
    let lease = json!({"id": 7, "ratio": 0.1, "name": "12", "holders": {"3": "192.0.2.1"}});
    let address = registry();
    assert_eq!(
        run(&["call", &address, "lease", request]).json(),
        json!([lease, "[::1]:80"])
    );
    assert_eq!(
        run(&["call", &address, "tag", r#"{"a": 1, "b": 2}"#]).text(),
        "2"
    );
}

#[test]
fn an_array_stands_for_a_stream_unless_it_is_one_of_its_messages() {
    let address = registry();
    let piped = |method, input| feed(&["call", &address, method], input);
    assert_eq!(
        piped("Total", r#"[{"stock": 1}, {"stock": 2}]"#).text(),
        r#"{"stock":"3"}"#
    );
    assert_eq!(piped("double", "[1, 2]").text(), "2\n4");
    assert_eq!(piped("words", r#"["a", "b"]"#).text(), "\"a\"\n\"b\"");
    assert_eq!(piped("pairs", "[1, 2]").text(), "[1,2]");
    assert_eq!(
        run(&["call", &address, "pairs", "[[1, 2], [3, 4]]"]).text(),
        "[1,2]\n[3,4]"
    );
}

#[test]
fn bad_input_is_an_invalid_argument_and_names_its_file() {
    let (address, folder) = (registry(), tempfile::tempdir().unwrap());
    let file = folder.path().join("request.json");
    for (method, text) in [
        ("number", ""),
        ("number", "{"),
        ("number", "{} {}"),
        ("number", r#"{"idd": 1}"#),
        ("number", r#"{"id": true}"#),
        ("number", r#"{"id": 1, "id": 2}"#),
        ("number", &("[".repeat(200) + &"]".repeat(200))),
        ("Echo", r#"{"stok": 1}"#),
        ("Total", r#"[{}, {"stok": 1}]"#),
    ] {
        std::fs::write(&file, text).unwrap();
        let ran = run(&[
            "call",
            &address,
            method,
            &format!("@{}", file.display()),
            "--json",
        ]);
        ran.fails(2, &["request.json"]);
        assert_eq!(report(&ran)["status"]["code"], "InvalidArgument");
    }
}

#[test]
fn an_edition_is_called_by_its_listing_or_its_file() {
    let address = start(Server::builder().add_service(SamplesServer::new(())));
    let sample = json!({"explicit": 0, "needed": 0, "expanded": ["UNIT_VOLT"],
        "delimited": {"needed": -1}, "allDelimited": [{"needed": 0}], "chosen": {"needed": 2}});
    let mut request = sample.clone();
    request["implicit"] = 0.into();
    let call = ["call", &address, "Echo", &request.to_string()];
    assert_eq!(run(&call).json(), sample);
    let file = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../proto/awkward/editions.proto"
    );
    assert_eq!(
        run(&[&call[..], &["--proto", file]].concat()).json(),
        sample
    );
}
