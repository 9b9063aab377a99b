//! What reaches the terminal, and what happens when the reader goes away.

use std::io::Read;
use std::sync::Arc;

use ringcall::{Method, Routes, Server, Service, Shape, Status};
use serde_json::{Value, json};

use crate::program::{PATH, Ran, finish, has, run, spawn};
use crate::services::{all, start};

/// An escape, a bell, line breaks, DEL, C1's escape, and marks that reorder text.
const STEERING: &str = "a\x1b[2J\x07\r\n\x7f\u{9b}\u{202e}\u{2066}\u{200f}\u{2028}z";

#[track_caller]
fn is_harmless(ran: &Ran) {
    let all = format!("{}{}", ran.out, ran.err);
    has(&all, &[r"\u001b", r"\u009b", r"\u202e"]);
    assert!(
        all.chars().all(|c| c == '\n' || matches!(c, ' '..='~')),
        "{all:?}"
    );
}

#[test]
fn replies_and_errors_cannot_steer_the_terminal_and_keep_their_meaning() {
    let address = start(all());
    let call = |method, request: Value, options: &[&str]| {
        let ran = run(&[&["call", &address, method, &request.to_string()], options].concat());
        is_harmless(&ran);
        ran
    };
    let item = json!({"displayName": STEERING, "variants": {STEERING: {}}});
    assert_eq!(call("Echo", item.clone(), &[]).json(), item);
    assert_eq!(
        call("blob", json!({"data": STEERING}), &[]).json(),
        STEERING
    );
    call("fail", json!({"text": STEERING}), &[]).fails(4, &["NotFound"]);
    call("decline", json!({"payment": {"Voucher": STEERING}}), &[]).fails(4, &[]);
    let ran = call("fail", json!({"text": STEERING}), &["--json"]);
    let report: Value = serde_json::from_str(&ran.err).unwrap();
    assert_eq!(report["status"]["message"], STEERING);
}

#[test]
fn the_names_in_a_listing_cannot_steer_the_terminal() {
    struct Odd;

    impl Service for Odd {
        fn register(self, routes: &mut Routes) {
            static METHOD: Method = Method::new(STEERING, "odd", Shape::Unary, STEERING);
            routes.add(&METHOD, &Arc::new(()), |_, _| async {
                Err(Status::internal(""))
            });
        }
    }

    let address = start(Server::builder().add_service(Odd));
    is_harmless(&run(&["list", &address]));
    is_harmless(&run(&["list", &address, "--json"]));
    is_harmless(&run(&["call", &address, "odd"]));
    is_harmless(&run(&["call", &address, "something"]));
}

#[test]
fn a_closed_pipe_ends_an_endless_stream_in_silence() {
    let endless = json!({"to": u64::MAX}).to_string();
    let mut child = spawn(PATH, &["call", &start(all()), "count", &endless]);
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 2])
        .unwrap();
    let ran = finish(child);
    assert_eq!((ran.code, &*ran.err), (141, ""));
}
