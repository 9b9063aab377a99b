//! `ping` and `list`.

use ringcall::{Server, Status};
use serde_json::json;

use crate::program::{has, run};
use crate::services::{all, start};

#[test]
fn ping_makes_ten_calls_to_a_server_with_no_services() {
    let address = start(Server::builder());
    let ran = run(&["ping", &address]);
    assert_eq!(ran.text().lines().count(), 12);
    has(ran.text(), &["over shared memory", "  10  ", "p50"]);

    let report = run(&["ping", &format!("tcp://{address}"), "-c", "3", "--json"]).json();
    assert_eq!(
        (&report["calls"], &report["connection"]["transport"]),
        (&json!(3), &json!("tcp"))
    );
    assert!(report["latency_ns"]["min"].as_u64() > Some(0));
}

#[test]
fn ping_and_list_pass_through_interceptors_with_their_metadata() {
    let address = start(
        all().interceptor(|request| match request.metadata().get("token") {
            Some(token) if token == "a=b" => Ok(request),
            _ => Err(Status::unauthenticated("no token")),
        }),
    );
    for command in ["ping", "list"] {
        run(&[command, &address]).fails(4, &["Unauthenticated: no token"]);
        run(&[command, &address, "-H", "token=a=b"]).text();
    }
}

#[test]
fn list_shows_the_signatures_of_both_kinds_of_service() {
    let address = start(all());
    let lines = [
        "shop.Till (msgpack)\n",
        "  sum(start: f32, terms: Streaming<f32>) -> Result<f32, Status>\n",
        "shop.v1.Catalogue (proto)\n",
        "  Total(stream shop.v1.Item {displayName: string, stock: int64,",
        "parts: repeated shop.v1.Item, variants: map<string, shop.v1.Item>}) -> shop.v1.Item",
        "Vault (rkyv)\n",
    ];
    has(run(&["list", &address]).text(), &lines);

    let listing = run(&["list", &address, "--json"]).json();
    let count = json!({
        "service": "shop.Till", "name": "count", "shape": "server-streaming", "codec": "msgpack",
        "request": null, "arguments": [{"name": "to", "type": "u64"}],
        "returns": "Result<Streaming<u64>, Status>",
    });
    assert!(listing["methods"].as_array().unwrap().contains(&count));
}

#[test]
fn a_server_with_listing_off_refuses_list_and_answers_ping() {
    let address = start(all().listing(false));
    run(&["list", &address]).fails(4, &["listing turned off"]);
    run(&["ping", &address]).text();
}

#[cfg(feature = "grpc")]
#[test]
fn turning_listing_off_turns_off_grpcs_reflection() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("reflection.proto");
    let enough = "syntax = 'proto3'; package grpc.reflection.v1;
        service ServerReflection { rpc ServerReflectionInfo(stream Question) returns (stream Answer); }
        message Question { optional string list_services = 7; }
        message Answer { string services = 6; }";
    std::fs::write(&file, enough).unwrap();
    let ask = |listing| {
        let address = format!("http://{}", start(all().accept_grpc(true).listing(listing)));
        let (question, file) = (r#"{"listServices": ""}"#, file.to_str().unwrap());
        run(&[
            "call",
            &address,
            "ServerReflectionInfo",
            question,
            "--proto",
            file,
        ])
    };
    has(ask(true).text(), &["shop.v1.Catalogue"]);
    ask(false).fails(4, &["listing turned off"]);
}
