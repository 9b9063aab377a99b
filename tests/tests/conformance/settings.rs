//! Settings that are out of range.

use std::time::Duration;

use ringcall::{Channel, Code, Server, Status, inspect};

const ANY_PORT: &str = "127.0.0.1:0";

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Status>, words: &str) {
    let status = outcome.err().unwrap_or_else(|| panic!("accepted: {words}"));
    assert_eq!(status.code(), Code::InvalidArgument, "{status}");
    assert!(status.message().starts_with(words), "{status}");
}

/// The bad values of the setters that both builders have.
macro_rules! shared {
    ($new:expr) => {
        [
            ($new.max_message_size(0), "max_message_size must"),
            ($new.max_metadata_size(4095), "max_metadata_size must"),
            (
                $new.keepalive(Duration::from_millis(99)),
                "keepalive must be at least 100ms, not 99ms",
            ),
            ($new.hello_timeout(Duration::ZERO), "hello_timeout must"),
        ]
    };
}

#[tokio::test]
async fn bind_refuses_a_bad_setting_by_name() {
    let new = Server::builder;
    let own = [
        (new().max_calls(0), "max_calls must"),
        (
            new().max_calls_per_connection(0),
            "max_calls_per_connection must",
        ),
        (new().max_connections(0), "max_connections must"),
        (
            new().socket_file_mode(0o1232),
            "socket_file_mode must be at most 0o777, not 0o1232",
        ),
    ];
    for (builder, words) in own.into_iter().chain(shared!(new())) {
        assert_refused(builder.bind(ANY_PORT).await, words);
    }
}

#[tokio::test]
async fn a_channel_refuses_a_bad_setting_by_name_however_it_connects() {
    let server = Server::builder().bind(ANY_PORT).await.unwrap();
    let address = server.local_addr();
    tokio::spawn(server.serve());
    let new = || Channel::balanced([&address]);
    let own = [
        (new().connections(0), "connections must"),
        (
            new().connections(1025),
            "connections must be from 1 to 1024, not 1025",
        ),
    ];
    for (builder, words) in own.into_iter().chain(shared!(new())) {
        assert_refused(builder.clone().connect().await, words);
        let lazy = builder.lazy();
        assert_refused(lazy.set_addresses([&address]), words);
        assert_refused(inspect::ping(&lazy).await, words);
    }
}

#[tokio::test]
async fn the_ends_of_a_range_are_accepted() {
    let server = Server::builder()
        .max_metadata_size(4096)
        .max_calls(1)
        .max_calls_per_connection(usize::MAX)
        .max_buffered_bytes(0)
        .socket_file_mode(0o777);
    let server = server.bind(ANY_PORT).await.unwrap();
    let channel = Channel::builder(server.local_addr())
        .connections(0)
        .connections(1);
    tokio::spawn(server.serve());
    inspect::ping(&channel.lazy()).await.unwrap();
}
