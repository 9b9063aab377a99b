//! A process that forks, and does not then run another program.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ringcall::{Code, Pool};
use ringcall_tests::depot::{DepotClient, Source, check};
use ringcall_tests::role::Settings;
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::harness::{Client, KIB, MIB, Route, failure, isolated, on_a_thread};

on!([shm: Shm, socket_file: SocketFile, tcp: Tcp] [
    a_child_makes_connections_of_its_own_and_cannot_harm_its_parent,
    a_child_that_drops_a_server_leaves_it_to_the_parent,
    a_child_can_look_at_a_connection_that_was_busy_at_the_fork,
]);

/// Runs `child` on the child's copy of `inherited`, and returns the parent's.
async fn fork<T: Send + 'static>(inherited: T, child: impl FnOnce(T) + Send + 'static) -> T {
    on_a_thread(|| {
        // SAFETY: the process runs this test alone, and glibc keeps the allocator usable.
        let Some(pid) = Pid::from_raw(unsafe { libc::fork() }) else {
            // SAFETY: it only has the kernel end this process if it hangs.
            unsafe { libc::alarm(60) };
            let passed = catch_unwind(AssertUnwindSafe(|| child(inherited))).is_ok();
            // SAFETY: it ends the process, and runs nothing of the parent's on the way.
            unsafe { libc::_exit(i32::from(!passed)) }
        };
        let (_, end) = waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(end.exit_status(), Some(0), "the child failed: {end:?}");
        inherited
    })
    .await
}

async fn a_child_makes_connections_of_its_own_and_cannot_harm_its_parent(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (server, client) = route.pair().await;
    let held = client.start_hold("parent").await;
    let depot = DepotClient::from(client.channel.clone());
    let received = depot.make(Source::Shared, 1, MIB).await.unwrap();
    let pools = [Pool::new(MIB), client.channel.pool()];
    let ones = |pool: &Pool| {
        let mut buffer = pool.alloc(64 * KIB).unwrap();
        buffer.fill(1);
        buffer
    };
    let frozen = pools.each_ref().map(|pool| ones(pool).freeze());
    let writable = pools.each_ref().map(ones);

    let address = server.address.clone();
    let inherited = (client, received, frozen, writable);
    let (client, received, frozen, writable) = fork(inherited, move |inherited| {
        let (old, received, frozen, mut writable) = inherited;
        drop((received, frozen));
        for (pool, buffer) in pools.iter().zip(&mut writable) {
            buffer[0] = 2;
            assert_eq!(buffer[..2], [2, 1]);
            pool.alloc(64 * KIB).unwrap().fill(2);
        }
        Settings::default().runtime().block_on(async {
            let new = Client::connect(&address).await;
            let hurried = new.probe.hold("child").timeout(Duration::from_millis(20));
            failure(hurried.await, Code::DeadlineExceeded);
            for client in [old, new] {
                client.call_every_way(4, 100 * KIB).await;
            }
        });
    })
    .await;

    // The server overwrites whichever buffers it takes to be free.
    for id in 2..5 {
        depot.make(Source::Shared, id, MIB).await.unwrap();
    }
    check(&received, 1, MIB).unwrap();
    for (frozen, writable) in frozen.iter().zip(&writable) {
        assert!(*frozen == vec![1; 64 * KIB] && **writable == **frozen);
    }
    client.call_every_way(4, 100 * KIB).await;
    client.finish_hold("parent", held).await;
}

async fn a_child_that_drops_a_server_leaves_it_to_the_parent(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (address, _folder) = route.fresh_address();
    let builder = Settings::default().server(&Default::default());
    let server = fork(builder.bind(address).await.unwrap(), drop).await;
    let address = server.local_addr().to_string();
    tokio::spawn(server.serve());
    Client::connect(&address).await.ping().await;
}

async fn a_child_can_look_at_a_connection_that_was_busy_at_the_fork(route: Route) {
    if !isolated(&[]).await {
        return;
    }
    let (_server, client) = route.pair().await;
    let channel = client.channel.clone();
    // A lone caller holds the connection's lock nearly all the time.
    let busy = tokio::spawn(async move {
        loop {
            client.ping().await;
        }
    });
    for _ in 0..20 {
        fork(channel.clone(), |inherited| {
            assert_eq!(inherited.counters().calls, 0)
        })
        .await;
    }
    busy.abort();
}
