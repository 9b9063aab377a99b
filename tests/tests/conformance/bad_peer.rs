//! A client that breaks the protocol costs its own connection, and a bounded amount of memory.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use ringcall::prost::Message;
use ringcall_tests::mirror::{Blob, Order};
use ringcall_tests::role::Settings;
use tokio::io::AsyncWriteExt;

use crate::harness::{Client, KIB, MIB, Remote, Route, assert_mentions, endless, until};
use crate::mock::{
    ASK, BATCH, CHUNK, CREDIT, DEADLINE, GO_AWAY, HEADERS, LAST, LOAN, MESSAGE, Mock, OPEN,
    RELEASE, RUN, SPLIT, WINDOW, bind, frame, length,
};

on!([socket_file: SocketFile, tcp: Tcp] [
    a_malformed_frame_ends_its_connection_with_the_reason,
    an_oversized_packet_ends_its_connection_with_the_reason,
    random_frames_harm_no_other_connection,
    a_peer_that_ignores_its_window_is_closed,
    a_peer_that_never_reads_costs_bounded_memory,
    announcing_huge_messages_costs_no_memory,
]);

on!(segment [socket_file: SocketFile] [
    rubbish_in_shared_memory_harms_no_other_connection,
    a_peer_cannot_resize_the_segment,
]);

const BUFFERED: usize = 32 * MIB;

/// Runs `misbehave` beside a good client, and checks what it cost the server.
async fn beside_a_bystander(
    route: Route,
    most: usize,
    misbehave: impl AsyncFnOnce(&Remote, &Client),
) {
    let settings = Settings {
        max_message_size: Some(4 * MIB),
        max_buffered_bytes_per_connection: Some(BUFFERED),
        ..Settings::default()
    };
    let (server, client) = route.pair_with(settings, Settings::default()).await;
    let held = client.start_hold("bystander").await;
    let before = server.process.usage();

    misbehave(&server, &client).await;

    client.finish_hold("bystander", held).await;
    until(async || server.process.usage().descriptors <= before.descriptors).await;
    let grown = server
        .process
        .usage()
        .peak_memory
        .saturating_sub(before.peak_memory);
    assert!(grown <= most as u64, "the server grew by {grown} bytes");
    Client::connect(&server.address).await.ping().await;
}

async fn a_malformed_frame_ends_its_connection_with_the_reason(route: Route) {
    let open = || frame(HEADERS, OPEN, 0, b"");
    let split = || length(MESSAGE, SPLIT, 0, 5000);
    let cases = [
        (vec![vec![2, 0, 0]], "cut short"),
        (vec![frame(0xee, 0, 0, b"")], "unknown kind"),
        (
            vec![frame(HEADERS, OPEN, 0, b"four")[..14].into()],
            "longer than its packet",
        ),
        (vec![frame(HEADERS, OPEN | DEADLINE, 0, b"1")], "deadline"),
        (vec![frame(HEADERS, OPEN, u32::MAX, b"")], "more calls"),
        (vec![frame(HEADERS, OPEN, 0, b"\xff\xff")], "metadata"),
        (vec![frame(RELEASE, 0, 0, b"")], "unexpected"),
        (vec![frame(GO_AWAY, 0, 0, b""), open()], "makes no more"),
        (vec![open(), open()], "running"),
        (vec![open(), length(WINDOW, 0, 0, u64::MAX)], "window"),
        (vec![open(), length(MESSAGE, SPLIT, 0, u64::MAX)], "limit"),
        (vec![length(HEADERS, OPEN | SPLIT, 0, 1 << 30)], "limit"),
        (vec![open(), frame(CHUNK, 0, 0, b"stray")], "no message"),
        (
            vec![open(), split(), length(RUN, 0, 0, 5001)],
            "does not fit",
        ),
        (
            vec![open(), split(), frame(LOAN, 0, 0, &[0xff; 32])],
            "does not fit",
        ),
        (vec![open(), split(), split()], "inside another"),
        (vec![length(MESSAGE, OPEN | SPLIT, 0, 1 << 20)], "window"),
        (
            Vec::from_iter((0..9).map(|call| frame(HEADERS, OPEN, call, b""))),
            "credit",
        ),
        (vec![length(CREDIT, 0, 0, 1)], "credit"),
        (vec![length(ASK, OPEN, 0, 1 << 30)], "limit"),
        (
            Vec::from_iter((0..99).map(|call| length(ASK, OPEN, call, 1 << 22))),
            "at once",
        ),
        (vec![bind("Absent"); 300], "method names"),
        (vec![open(), frame(BATCH, 0, 0, &[2, 0])], "batch"),
        (vec![open(), length(BATCH, SPLIT, 0, 1 << 20)], "limit"),
    ];
    beside_a_bystander(route, 8 * MIB, async |server, _| {
        for (frames, fault) in cases {
            let mut mock = Mock::connect(&server.address).await;
            mock.send(&bind("Absorb")).await.unwrap();
            mock.send(&frames.concat()).await.unwrap();
            assert_mentions(mock.closed().await, &["protocol error", fault]);
        }
        let mut mock = Mock::connect(&server.address).await;
        mock.send(&open()).await.unwrap();
        assert_mentions(mock.closed().await, &["not named"]);
    })
    .await;
}

async fn an_oversized_packet_ends_its_connection_with_the_reason(route: Route) {
    beside_a_bystander(route, 8 * MIB, async |server, _| {
        for len in [1 << 20, i32::MAX as u32, u32::MAX] {
            let mut mock = Mock::connect(&server.address).await;
            mock.send_claiming(len, &[0; 4]).await.unwrap();
            assert_mentions(mock.closed().await, &["protocol error"]);
        }
    })
    .await;
}

async fn random_frames_harm_no_other_connection(route: Route) {
    let mut random = fastrand::Rng::with_seed(1);
    beside_a_bystander(route, 16 * MIB, async |server, _| {
        for method in ["Echo", "Absorb", "Reflect"].repeat(70) {
            let mut packet = [bind(method), frame(HEADERS, OPEN, 0, b"")].concat();
            for _ in 0..random.usize(1..6) {
                let (kind, flags, call) = (
                    [1, 2, 3, 4, 5, 6, 7, 8, ASK, CREDIT][random.usize(..10)],
                    random.u8(..16),
                    random.u32(..2),
                );
                let body = random.u64(..5000).to_le_bytes().repeat(4);
                packet.extend(frame(
                    kind,
                    flags,
                    call,
                    &body[..[0, 8, 16, 32][random.usize(..4)]],
                ));
            }
            // Should all of that be lawful, this is not, and the server closes in any case.
            packet.push(0);
            let mut mock = Mock::connect(&server.address).await;
            mock.send(&packet).await.unwrap();
            assert_mentions(mock.closed().await, &["protocol error"]);
        }
    })
    .await;
}

async fn a_peer_that_ignores_its_window_is_closed(route: Route) {
    beside_a_bystander(route, 16 * MIB, async |server, _| {
        // The server stops reading this stream, because nobody reads what it reflects.
        let mut mock = Mock::connect(&server.address).await;
        mock.send(&[bind("Reflect"), frame(HEADERS, OPEN, 0, b"")].concat())
            .await
            .unwrap();
        let message = frame(MESSAGE, 0, 0, &Blob::new(0, 8 * KIB).encode_to_vec());
        let mut sent = 0;
        while mock.send(&message).await.is_ok() {
            sent += message.len();
            assert!(sent < 64 * MIB, "the server goes on taking messages");
        }
    })
    .await;
}

/// Waits until the server's memory has stopped growing.
async fn settle(server: &Remote, client: &Client) {
    until(async || {
        let before = server.process.usage().peak_memory;
        client.call_every_way(1, 32).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        server.process.usage().peak_memory == before
    })
    .await;
}

async fn a_peer_that_never_reads_costs_bounded_memory(route: Route) {
    // Each asks for several times what a connection may buffer.
    for (method, order, calls) in [
        ("Make", Order::new(1, MIB), 150),
        ("Produce", endless("", MIB), 150),
    ] {
        beside_a_bystander(route, BUFFERED + 16 * MIB, async |server, client| {
            let mut mock = Mock::connect(&server.address).await;
            mock.send(&bind(method)).await.unwrap();
            let order = order.encode_to_vec();
            for call in 0..calls {
                let open = frame(MESSAGE, OPEN | LAST, call, &order);
                let packet = [open, length(WINDOW, 0, call, 1 << 40)].concat();
                mock.send(&packet).await.unwrap();
            }
            settle(server, client).await;
        })
        .await;
    }
}

async fn announcing_huge_messages_costs_no_memory(route: Route) {
    beside_a_bystander(route, 8 * MIB, async |server, client| {
        let mut mock = Mock::connect(&server.address).await;
        mock.send(&bind("Echo")).await.unwrap();
        for call in 0..8 {
            let ask = length(ASK, OPEN, call, 4 * MIB as u64);
            mock.send(&ask).await.unwrap();
        }
        settle(server, client).await;
        let other = Client::connect(&server.address).await;
        other.echo(0, MIB).await.unwrap();
    })
    .await;
}

async fn rubbish_in_shared_memory_harms_no_other_connection(route: Route) {
    beside_a_bystander(route, 32 * MIB, async |server, client| {
        for seed in 0..20 {
            // The server is kept writing, so that it also reads the words that steer its own ring.
            let mut mock = Mock::connect(&server.address).await;
            let order = endless("victim", KIB).encode_to_vec();
            let call = [bind("Produce"), frame(MESSAGE, OPEN | LAST, 0, &order)];
            mock.send(&call.concat()).await.unwrap();
            client
                .probe
                .wait_for("victim started", seed + 1)
                .await
                .unwrap();

            let Mock::Shm(mut bell, rings) = mock else {
                unreachable!("the route is a socket file");
            };
            let size = rings.segment.metadata().unwrap().len() as usize;
            for rubbish in [
                Blob::new(seed, size).data,
                vec![0xff; size].into(),
                vec![0; size].into(),
            ] {
                rings.segment.write_all_at(&rubbish, 0).unwrap();
                // The server may close the connection at any point.
                let _ = bell.write_all(&rubbish[..100]).await;
                client.ping().await;
            }
        }
        client.probe.wait_for("victim dropped", 20).await.unwrap();
    })
    .await;
}

async fn a_peer_cannot_resize_the_segment(route: Route) {
    beside_a_bystander(route, 8 * MIB, async |server, _| {
        let Mock::Shm(_bell, rings) = Mock::connect(&server.address).await else {
            unreachable!("the route is a socket file");
        };
        // Touching a page past the end of a shrunken segment would kill the server.
        for len in [0, 1 << 30] {
            let refused = rings.segment.set_len(len).unwrap_err();
            assert_eq!(refused.kind(), std::io::ErrorKind::PermissionDenied);
        }
    })
    .await;
}
