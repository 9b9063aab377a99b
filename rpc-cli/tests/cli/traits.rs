//! `call` on the methods of a trait.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};

use crate::program::{PATH, feed, finish, run, spawn};
use crate::services::{all, start};

pub(crate) fn sale() -> Value {
    json!({"payment": "Cash", "weight": 0.5, "price": 0.1, "receipt": "text", "raw": [0, 255],
        "coupon": null, "serial": 1, "counts": {}})
}

#[test]
fn listed_types_decide_how_json_is_sent() {
    let arguments = r#"{"weights": [0.1, 2, "NaN"], "price": 3, "raw": "hi", "borrowed": [1, 2],
        "by-id": {"7": ["-170141183460469231731687303715884105728", 0.3]}}"#;
    let arrived = "[0.1, 2.0, NaN] Some(3.0) [104, 105] [1, 2] \
        {7: (-170141183460469231731687303715884105728, 0.3)}";
    assert_eq!(
        run(&["call", &start(all()), "typed", arguments]).json(),
        arrived
    );
}

#[test]
fn the_users_own_types_go_both_ways_with_marks_where_json_has_no_form() {
    let address = start(all());
    let echo = |sale: &Value| {
        run(&[
            "call",
            &address,
            "Till/echo",
            &json!({"sale": sale}).to_string(),
        ])
        .json()
    };
    assert_eq!(echo(&sale()), sale());

    let (bytes, huge) = (json!({"$base64": "AP8="}), u128::MAX.to_string());
    let marked = json!({"payment": {"Card": {"digits": 12}}, "weight": {"$f32": 0.1},
        "price": {"$f64": "-inf"}, "receipt": bytes, "raw": bytes, "coupon": {"$some": null},
        "serial": {"$u128": huge}, "counts": {"$HashMap<u8, _>": {"4": true}}});
    let shown = json!({"payment": {"Card": {"digits": 12}}, "weight": 0.1,
        "price": "-inf", "receipt": bytes, "raw": [0, 255], "coupon": {"$some": null},
        "serial": huge, "counts": {"4": true}});
    assert_eq!(echo(&marked), shown);
}

#[test]
fn bytes_that_travel_by_reference_arrive_whole() {
    let data = "0123456789".repeat(30_000);
    let ran = feed(
        &["call", &start(all()), "blob", "-"],
        json!({"data": data}).to_string(),
    );
    assert_eq!(ran.json(), data);
}

#[test]
fn a_handlers_own_error_is_shown_as_json() {
    let address = start(all());
    let call = [
        "call",
        &address,
        "decline",
        r#"{"payment": {"Voucher": "old"}}"#,
    ];
    run(&call).fails(4, &["Payment", r#"{"Voucher":"old"}"#]);
    let ran = run(&[&call[..], &["--json"]].concat());
    let report: Value = serde_json::from_str(&ran.err).unwrap();
    assert_eq!(report["value"], json!({"Voucher": "old"}));
    assert_eq!(
        (&report["exit_code"], &report["status"]["code"]),
        (&json!(4), &json!("Unknown"))
    );
}

#[test]
fn a_stream_beside_arguments_comes_from_standard_input_or_an_array() {
    let address = start(all());
    assert_eq!(
        feed(&["call", &address, "sum", r#"{"start": 1}"#], "2\n0.1\n").text(),
        "3.1"
    );
    assert_eq!(
        run(&["call", &address, "sum", r#"{"start": 1, "terms": [2, 3]}"#]).text(),
        "6.0"
    );
    assert_eq!(
        run(&["call", &address, "count", r#"{"to": 3}"#]).text(),
        "1\n2\n3"
    );
}

#[test]
fn each_reply_comes_before_the_next_request_and_a_failure_ends_the_wait_for_input() {
    let mut child = spawn(PATH, &["call", &start(all()), "double"]);
    let mut requests = child.stdin.take().unwrap();
    let mut replies = BufReader::new(child.stdout.take().unwrap()).lines();
    for number in 1..4 {
        writeln!(requests, "{number}").unwrap();
        assert_eq!(replies.next().unwrap().unwrap(), (2 * number).to_string());
    }
    writeln!(requests, "{}", u64::MAX).unwrap();
    finish(child).fails(4, &["OutOfRange"]);
}

#[test]
fn a_shape_stands_in_for_the_listing() {
    let address = start(all().listing(false));
    let count = |method, shape| run(&["call", &address, method, r#"{"to": 2}"#, "--shape", shape]);
    assert_eq!(count("shop.Till/count", "server-streaming").text(), "1\n2");
    count("shop.Till/count", "unary").fails(2, &["shape of shop.Till/count"]);
    count("shop.Till/cuont", "unary").fails(2, &["cuont"]);
    count("count", "unary").fails(2, &["Service/method"]);
    let double = [
        "call",
        &address,
        "shop.Till/double",
        "--shape",
        "bidirectional",
    ];
    assert_eq!(feed(&double, "4\n5").text(), "8\n10");
}

#[test]
fn a_call_has_metadata_and_a_timeout() {
    let address = start(all());
    assert_eq!(
        run(&["call", &address, "tenant", "-H", "tenant=t1"]).json(),
        "t1"
    );
    run(&["call", &address, "hang", "--timeout", "2s"]).fails(5, &["DeadlineExceeded"]);
}

#[test]
fn an_rkyv_method_is_refused() {
    run(&["call", &start(all()), "open"]).fails(2, &["Vault/open", "`rkyv`"]);
}
