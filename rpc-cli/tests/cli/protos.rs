//! `call` on the methods of a `.proto` service.

use serde_json::json;

use crate::program::{feed, has, run};
use crate::services::{PROTO, all, start};

#[test]
fn messages_have_their_canonical_json() {
    let address = start(all());
    let item = r#"{"display_name": "é", "stock": 9007199254740993, "picture": "AP8=",
        "colour": 1, "added": "2020-01-02T03:04:05Z", "variants": {"a": {}}}"#;
    let canonical = json!({"displayName": "é", "stock": "9007199254740993", "picture": "AP8=",
        "colour": "COLOUR_GREEN", "added": "2020-01-02T03:04:05Z", "variants": {"a": {}}});
    for method in [
        "shop.v1.Catalogue/Echo",
        "/shop.v1.Catalogue/Echo",
        "Catalogue.Echo",
        "Echo",
    ] {
        assert_eq!(run(&["call", &address, method, item]).json(), canonical);
    }
}

#[test]
fn streams_are_lines_of_json() {
    let address = start(all());
    let lines = "{\"stock\":\"1\"}\n{\"stock\":\"2\"}";
    assert_eq!(
        feed(&["call", &address, "Total"], lines).text(),
        r#"{"stock":"3"}"#
    );
    assert_eq!(
        run(&["call", &address, "Total", lines]).text(),
        r#"{"stock":"3"}"#
    );
    assert_eq!(feed(&["call", &address, "Total"], "").text(), "{}");
    assert_eq!(feed(&["call", &address, "Reflect"], lines).text(), lines);
    let whole = r#"{"parts": [{"stock": 1}, {"stock": 2}]}"#;
    assert_eq!(run(&["call", &address, "Parts", whole]).text(), lines);
}

#[test]
fn a_proto_file_stands_in_for_the_listing() {
    let address = start(all().listing(false));
    let call = ["call", &address, "Echo", r#"{"stock": 1}"#];
    run(&call).fails(4, &["listing turned off", "--proto", "--shape"]);
    let described = |file| run(&[&call[..], &["--proto", file]].concat());
    assert_eq!(described(PROTO).text(), r#"{"stock":"1"}"#);
    described("absent.proto").fails(2, &["absent.proto", "current folder"]);
}

#[test]
fn metadata_goes_out_and_is_shown_on_request() {
    let address = start(all());
    let ran = run(&[
        "call",
        &address,
        "Echo",
        "-v",
        "-H",
        "Tenant: t1",
        "-H",
        "id-bin=AP8=",
    ]);
    assert_eq!((ran.code, &*ran.out), (0, "{}\n"));
    has(
        &ran.err,
        &["metadata: tenant=t1\n", "metadata: id-bin=AP8=\n"],
    );
}
