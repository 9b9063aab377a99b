//! Each mistake gets one line that names it and, where it can, what was meant.

use serde_json::{Value, json};

use crate::program::{feed, run};
use crate::services::{all, start};
use crate::traits::sale;

#[test]
fn a_wrong_command_option_or_value_is_named() {
    let at = "127.0.0.1:0";
    run(&["docter"]).fails(2, &["docter", "doctor"]);
    run(&["ping", at, "--cuont", "1"]).fails(2, &["--cuont", "--count"]);
    run(&["serve"]).fails(2, &["<ADDRESS>"]);
    run(&["ping", at, "--timeout", "5"]).fails(2, &["--timeout", "5s"]);
    run(&["ping", at, "-H", "a b=c"]).fails(2, &["a b"]);
    run(&["doctor", "--require", "rmda"]).fails(2, &["rmda", "`rdma`"]);
    run(&["bench", at, "--size", "1TiB"]).fails(2, &["1TiB", "63 MiB"]);
    run(&["bench", at, "--size", "32MiB", "--in-flight", "64"]).fails(2, &["1 GiB"]);
    let report: Value = serde_json::from_str(&run(&["--json", "docter"]).err).unwrap();
    assert_eq!(report["exit_code"], 2);
}

#[test]
fn a_wrong_address_is_named_with_the_nearest_right_one() {
    for (wrong, right) in [
        ("tpc://127.0.0.1:0", "`tcp://127.0.0.1:0`"),
        ("rdma:/127.0.0.1:0", "`rdma://127.0.0.1:0`"),
        ("/absent/a.sock", "`shm:///absent/a.sock`"),
        ("0", "`127.0.0.1:0`"),
        ("localhost", "host:port"),
        ("127.0.0.1:99999", "65535"),
    ] {
        run(&["ping", wrong]).fails(2, &[wrong, right]);
    }
}

#[test]
fn a_server_that_is_not_there_and_an_address_in_use_have_their_own_codes() {
    let folder = tempfile::tempdir().unwrap();
    let absent = format!("shm://{}/absent.sock", folder.path().display());
    run(&["list", &absent]).fails(3, &["cannot connect to", &absent]);
    run(&["serve", &start(all())]).fails(1, &["cannot listen"]);
}

#[test]
fn a_wrong_method_is_named_with_the_nearest_right_one() {
    let address = start(all());
    for (wrong, right) in [
        ("shop.Till/cuont", "did you mean `shop.Till/count`?"),
        ("catalog/echo", "did you mean `Catalogue/Echo`?"),
        ("tenent", "did you mean `tenant`?"),
        ("nothing.Like/that", "the nearest is"),
    ] {
        run(&["call", &address, wrong]).fails(2, &[wrong, right]);
    }
}

#[test]
fn a_name_that_two_services_share_is_not_guessed_at() {
    #[ringcall::service]
    trait Radar {
        async fn ping(&self) -> Result<(), ringcall::Status> {
            Ok(())
        }
    }
    impl Radar for () {}

    let address = start(all().add_service(RadarServer::new(())));
    run(&["call", &address, "ping"]).fails(2, &["`Radar/ping` or `ringcall.Inspect/ping`"]);
}

#[test]
fn a_wrong_field_is_named_with_the_nearest_right_one() {
    let address = start(all());
    for (method, request, words) in [
        ("Echo", r#"{"stok": 1}"#, ["`stok`", "`stock`"]),
        (
            "Echo",
            r#"{"parts": [{"variants": {"a": {"display_nam": ""}}}]}"#,
            ["`display_nam`", "`display_name`"],
        ),
        (
            "Echo",
            r#"{"colour": "COLOR_GREEN"}"#,
            ["`COLOR_GREEN`", "`COLOUR_GREEN`"],
        ),
        (
            "Echo",
            r#"{"parts": [{"stock": true}]}"#,
            ["`parts[0].stock`", "boolean"],
        ),
        ("typed", r#"{"prise": 1}"#, ["`prise`", "`price`"]),
        ("typed", r#"{"weights": [1e300]}"#, ["`weights`", "f32"]),
        ("count", r#"{"to": "three"}"#, ["`to`", "u64"]),
        ("count", "{}", ["missing", "`to`"]),
        ("count", "3", ["by name", r#"{"to": …}"#]),
        ("count", "{to: 3}", ["bad JSON", "column 2"]),
        ("count", r#"{"to": 3,}"#, ["column 10", "trailing comma"]),
        ("count", "{} {}", ["one JSON value", "more"]),
        ("count", "@absent.json", ["cannot read", "absent.json"]),
        ("decline", r#"{"payment": "Csh"}"#, ["`Csh`", "`Cash`"]),
        (
            "decline",
            r#"{"payment": {"Card": {"digit": 1}}}"#,
            ["`digit`", "`digits`"],
        ),
    ] {
        run(&["call", &address, method, request]).fails(2, &words);
    }
    let mut sale = sale();
    sale["weight"] = json!("heavy");
    let request = json!({"sale": sale}).to_string();
    run(&["call", &address, "Till/echo", &request]).fails(2, &["`weight`", "f32"]);
}

#[test]
fn a_mistake_in_a_stream_cancels_the_call_and_says_where_it_is() {
    let total = ["call", &start(all()), "Total"];
    for (input, words) in [
        ("{}\n{\"stok\": 1}\n", ["message 2", "`stock`"]),
        ("{}\n{]\n", ["bad JSON", "line 2"]),
    ] {
        let ran = feed(&total, input);
        ran.fails(2, &words);
        assert_eq!(ran.out, "");
    }
}

#[test]
fn a_byte_order_mark_crlf_and_utf_16_change_nothing() {
    let (address, folder) = (start(all()), tempfile::tempdir().unwrap());
    let file = folder.path().join("a é.json");
    std::fs::write(&file, "\u{feff}{\r\n  \"to\": 1\r\n}\r\n").unwrap();
    assert_eq!(
        run(&["call", &address, "count", &format!("@{}", file.display())]).text(),
        "1"
    );
    let double = ["call", &address, "double"];
    assert_eq!(feed(&double, "\u{feff}1\r\n\r\n2\r\n").text(), "2\n4");
    assert_eq!(feed(&double, b"\xff\xfe1\0").text(), "2");
    assert_eq!(feed(&double, b"\xfe\xff\x001").text(), "2");
}
