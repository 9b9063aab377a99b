//! One-sided access to the peer's memory, in both directions.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use ringcall::{
    Access, Bytes, Code, Completion, Context, Operation, Pool, Region, RegionHandle, RemoteRegion,
    Status,
};
use tokio::sync::mpsc;

use crate::harness::{Client, KIB, Local, MIB, Route, assert_mentions, failure, until};

on_every_transport!(
    reads_and_writes_match_a_model_at_any_offset_and_length,
    atomics_from_many_tasks_lose_nothing,
    the_owner_and_the_peer_count_on_one_word_and_lose_nothing,
    a_batch_takes_effect_in_order_or_not_at_all,
    a_notification_comes_after_its_bytes,
    a_notification_arrives_though_the_channel_is_dropped_at_once,
    a_bad_range_right_or_handle_fails_alone_and_touches_nothing,
    revoking_under_load_keeps_the_connection_and_ends_all_access,
    dropped_operations_leave_the_pools_whole,
    the_end_of_the_connection_fails_operations_and_returns_the_buffer,
    a_killed_peer_cannot_hold_a_region,
);

on!(one_host [shm: Shm, tcp: Tcp] [
    a_writer_waits_for_an_owner_that_is_behind_with_its_notifications,
    a_forked_child_can_neither_use_nor_revoke_its_parents_region,
]);

#[cfg(feature = "ucx")]
on!(lanes [ucx: Ucx] [
    only_a_readable_and_writable_region_on_a_nic_is_reached_without_frames,
    a_connection_that_ends_under_operations_returns_its_region_and_harms_no_other,
]);

#[ringcall::service]
trait Memory {
    /// Exposes zeroed memory, and gives the test the server's side of it.
    async fn lend(&self, cx: &Context, len: usize) -> Result<RegionHandle, Status>;
    /// Gives the test the server's view of a client's region.
    async fn borrow(&self, cx: &Context, handle: RegionHandle) -> Result<(), Status>;
}

struct Handler {
    regions: mpsc::UnboundedSender<Region>,
    remotes: mpsc::UnboundedSender<RemoteRegion>,
}

fn everything() -> Access {
    Access::READ | Access::WRITE | Access::ATOMIC
}

impl Memory for Handler {
    async fn lend(&self, cx: &Context, len: usize) -> Result<RegionHandle, Status> {
        let mut buffer = cx.alloc(len)?;
        buffer.fill(0);
        let region = cx.expose(buffer, everything())?;
        let handle = region.handle();
        self.regions.send(region).unwrap();
        Ok(handle)
    }

    async fn borrow(&self, cx: &Context, handle: RegionHandle) -> Result<(), Status> {
        self.remotes.send(cx.remote_region(handle)?).unwrap();
        Ok(())
    }
}

struct Rig {
    server: Local,
    client: Client,
    stub: MemoryClient,
    regions: mpsc::UnboundedReceiver<Region>,
    remotes: mpsc::UnboundedReceiver<RemoteRegion>,
}

impl Rig {
    async fn new(route: Route) -> Self {
        let ((to_regions, regions), (to_remotes, remotes)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let service = MemoryServer::new(Handler {
            regions: to_regions,
            remotes: to_remotes,
        });
        let server = route.local(|server| server.add_service(service)).await;
        let client = Client::connect(&server.address).await;
        let stub = client.channel.clone().into();
        Self {
            server,
            client,
            stub,
            regions,
            remotes,
        }
    }

    async fn on_server(&mut self, len: usize) -> (Region, RemoteRegion) {
        let handle = self.stub.lend(len).await.unwrap();
        let remote = self.client.channel.remote_region(handle).unwrap();
        (self.regions.recv().await.unwrap(), remote)
    }

    async fn on_client(&mut self, len: usize, access: Access) -> (Region, RemoteRegion) {
        let mut buffer = self.client.channel.alloc(len).unwrap();
        buffer.fill(0);
        let region = self.client.channel.expose(buffer, access).unwrap();
        self.stub.borrow(region.handle()).await.unwrap();
        (region, self.remotes.recv().await.unwrap())
    }

    async fn both_ways(&mut self, len: usize) -> [(Region, RemoteRegion); 2] {
        [
            self.on_server(len).await,
            self.on_client(len, everything()).await,
        ]
    }
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

#[cfg(feature = "ucx")]
async fn a_connection_that_ends_under_operations_returns_its_region_and_harms_no_other(
    route: Route,
) {
    let mut rig = Rig::new(route).await;
    let other = Client::connect(&rig.server.address).await;
    let held = other.start_hold("other").await;
    let (region, remote) = rig.on_client(MIB, everything()).await;
    let operations = tokio::spawn(async move {
        let data = Bytes::from(vec![1; MIB - 8]);
        while remote.fetch_add(0, 1).await.is_ok() && remote.write(8, data.clone()).await.is_ok() {}
    });
    until(async || region.word(0).unwrap().load(Ordering::Relaxed) > 1).await;
    drop((rig.client, rig.stub));
    operations.await.unwrap();
    assert_eq!(region.revoke().await.len(), MIB);
    other.call_every_way(2, 100 * KIB).await;
    other.finish_hold("other", held).await;
}

#[cfg(feature = "ucx")]
async fn only_a_readable_and_writable_region_on_a_nic_is_reached_without_frames(route: Route) {
    let mut rig = Rig::new(route).await;
    for access in [everything(), Access::READ, Access::READ | Access::WRITE] {
        let (region, remote) = rig.on_client(4 * KIB, access).await;
        region.write(8, b"seen").unwrap();
        let sent = || rig.client.channel.counters().packets;
        let before = sent();
        for _ in 0..20 {
            assert_eq!(remote.read(8, 4).await.unwrap(), &b"seen"[..]);
        }
        let direct =
            access.contains(Access::READ | Access::WRITE) && crate::harness::ucx_lanes() == "verbs";
        assert_eq!(sent() - before < 20, direct, "{access:?}");
    }
}

async fn reads_and_writes_match_a_model_at_any_offset_and_length(route: Route) {
    let mut rig = Rig::new(route).await;
    let mut rng = fastrand::Rng::with_seed(1);
    for (region, remote) in rig.both_ways(MIB).await {
        let mut model = vec![0; MIB];
        let lens = [0, 1, 7, 8, 9, 220, 221, 959, 960, 961, 64 * KIB + 3, MIB];
        for (round, len) in lens.into_iter().cycle().take(2 * lens.len()).enumerate() {
            let offset = rng.usize(..=MIB - len);
            let written = &mut model[offset..offset + len];
            rng.fill(written);
            if round < lens.len() {
                remote
                    .write(offset, Bytes::copy_from_slice(written))
                    .await
                    .unwrap();
            } else {
                region.write(offset, written).unwrap();
            }
            let offset = offset.saturating_sub(5);
            let expected = &model[offset..MIB.min(offset + len + 10)];
            assert!(remote.read(offset, expected.len()).await.unwrap() == expected);
            let mut local = vec![0; expected.len()];
            region.read(offset, &mut local).unwrap();
            assert!(local == expected);
        }
        assert!(contents(&region) == model);
        assert_eq!(remote.read(MIB, 0).await.unwrap(), "");
    }
}

async fn atomics_from_many_tasks_lose_nothing(route: Route) {
    let mut rig = Rig::new(route).await;
    for (region, remote) in rig.both_ways(64).await {
        let adders = (0..200).map(|_| {
            let remote = remote.clone();
            tokio::spawn(async move { remote.fetch_add(8, 1).await.unwrap() })
        });
        let mut seen = try_join_all(adders).await.unwrap();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..200));
        assert_eq!(remote.compare_and_swap(8, 199, 7).await.unwrap(), 200);
        assert_eq!(
            remote.compare_and_swap(8, 200, u64::MAX).await.unwrap(),
            200
        );
        assert_eq!(remote.fetch_add(8, 3).await.unwrap(), u64::MAX);
        assert_eq!(region.word(8).unwrap().load(Ordering::SeqCst), 2);
    }
}

async fn the_owner_and_the_peer_count_on_one_word_and_lose_nothing(route: Route) {
    const ADDS: usize = 200;
    /// The peer counts in the upper half of the word, and the owner in the lower.
    const PEER: u64 = 1 << 32;
    let mut rig = Rig::new(route).await;
    for (region, remote) in rig.both_ways(8).await {
        let done = Arc::new(AtomicBool::new(false));
        let owner = tokio::task::spawn_blocking({
            let done = done.clone();
            move || {
                let (word, mut count) = (region.word(0).unwrap(), 0);
                while !done.load(Ordering::Relaxed) && count < PEER - 1 {
                    word.fetch_add(1, Ordering::SeqCst);
                    count += 1;
                }
                (region, count)
            }
        });
        let add = Operation::FetchAdd {
            offset: 0,
            amount: PEER,
        };
        let added = async {
            while remote.fetch_add(0, 0).await? == 0 {}
            remote.batch(vec![add; ADDS]).await
        };
        let added = added.await;
        done.store(true, Ordering::Relaxed);
        added.unwrap();
        let (region, count) = owner.await.unwrap();
        let word = region.word(0).unwrap().load(Ordering::SeqCst);
        assert_eq!((word / PEER, word % PEER), (ADDS as u64, count));
    }
}

async fn a_writer_waits_for_an_owner_that_is_behind_with_its_notifications(route: Route) {
    let mut rig = Rig::new(route).await;
    let (mut region, remote) = rig.on_server(8).await;
    let notify = |value| Operation::WriteAndNotify {
        offset: 0,
        data: Bytes::new(),
        value,
    };
    remote.batch((0..=u16::MAX).map(notify)).await.unwrap();
    let mut one_more = pin!(remote.write_and_notify(0, Bytes::from_static(b"one more"), 7));
    for _ in 0..2 {
        assert!(one_more.as_mut().now_or_never().is_none());
        rig.client.ping().await;
    }
    assert_eq!(contents(&region), [0; 8]);
    for value in (0..=u16::MAX).chain([7]) {
        assert_eq!(region.notified().await.unwrap(), value);
    }
    one_more.await.unwrap();
    assert_eq!(contents(&region), b"one more");
}

async fn a_forked_child_can_neither_use_nor_revoke_its_parents_region(route: Route) {
    let mut rig = Rig::new(route).await;
    let (mut region, remote) = rig.on_client(8, everything()).await;
    // SAFETY: the child takes no lock but the allocator's, which is safe after a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let errors = [
            region.write(0, &[1; 8]).err(),
            region.read(0, &mut [0; 8]).err(),
            region.word(0).err(),
            region.notified().now_or_never().and_then(Result::err),
        ];
        drop(region);
        let codes = errors.map(|error| error.map(|status| status.code()));
        // SAFETY: the call has no preconditions.
        unsafe { libc::_exit((codes != [Some(Code::FailedPrecondition); 4]).into()) };
    }
    let mut status = -1;
    // SAFETY: the status is a live integer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(remote.read(0, 8).await.unwrap(), [0; 8][..]);
    assert_eq!(status, 0, "the child was not refused");
}

async fn a_batch_takes_effect_in_order_or_not_at_all(route: Route) {
    let mut rig = Rig::new(route).await;
    let (region, remote) = rig.on_server(64).await;
    let word = |number: u64| Bytes::copy_from_slice(&number.to_ne_bytes());
    let write = |number| Operation::Write {
        offset: 0,
        data: word(number),
    };
    let read = Operation::Read { offset: 0, len: 8 };
    let before = rig.client.channel.counters();
    let add = Operation::FetchAdd {
        offset: 0,
        amount: 2,
    };
    let done = remote
        .batch([write(5), add, read.clone(), write(9)])
        .await
        .unwrap();
    let expected = [
        Completion::Written,
        Completion::Word(5),
        Completion::Read(word(7)),
        Completion::Written,
    ];
    assert_eq!(done, expected);
    let after = rig.client.channel.counters();
    // The last write waits for the read, and a heartbeat may add one.
    assert!(
        after.doorbells - before.doorbells <= 3,
        "{before:?} {after:?}"
    );
    assert_eq!(after.calls, before.calls);

    let beyond = Operation::Read { offset: 60, len: 8 };
    failure(remote.batch([write(1), beyond]).await, Code::OutOfRange);
    assert_eq!(region.word(0).unwrap().load(Ordering::SeqCst), 9);
    assert_eq!(remote.batch([]).await.unwrap(), []);
    let many = remote.batch(vec![read; 2000]).await.unwrap();
    assert_eq!(many, vec![Completion::Read(word(9)); 2000]);
}

async fn a_notification_comes_after_its_bytes(route: Route) {
    const SLOT: usize = 2 * KIB;
    let mut rig = Rig::new(route).await;
    for (mut region, remote) in rig.both_ways(200 * SLOT).await {
        let writes = (0..200_u8).map(|slot| Operation::WriteAndNotify {
            offset: usize::from(slot) * SLOT,
            data: vec![slot + 1; SLOT].into(),
            value: u16::MAX - u16::from(slot),
        });
        let reader = async {
            for slot in 0..200_u8 {
                assert_eq!(region.notified().await.unwrap(), u16::MAX - u16::from(slot));
                let mut bytes = [0; SLOT];
                region.read(usize::from(slot) * SLOT, &mut bytes).unwrap();
                assert_eq!(bytes, [slot + 1; SLOT]);
            }
        };
        tokio::join!(remote.batch(writes), reader).0.unwrap();
        remote.write_and_notify(0, Bytes::new(), 3).await.unwrap();
        assert_eq!(region.notified().await.unwrap(), 3);
    }
}

async fn a_notification_arrives_though_the_channel_is_dropped_at_once(route: Route) {
    let mut rig = Rig::new(route).await;
    let (mut region, remote) = rig.on_server(8).await;
    let data = Bytes::from_static(b"farewell");
    remote.write_and_notify(0, data, 7).await.unwrap();
    drop((remote, rig.stub, rig.client));
    assert_eq!(region.notified().await.unwrap(), 7);
    assert_eq!(contents(&region), b"farewell");
    failure(region.notified().await, Code::Unavailable);
}

async fn a_bad_range_right_or_handle_fails_alone_and_touches_nothing(route: Route) {
    let mut rig = Rig::new(route).await;
    let held = rig.client.start_hold("beside").await;
    let ones = Bytes::from_static(&[1; 16]);
    let (region, remote) = rig.on_server(64).await;
    for offset in [49, 64, usize::MAX, usize::MAX - 8] {
        let status = failure(remote.write(offset, ones.clone()).await, Code::OutOfRange);
        assert_mentions(status, &["16 bytes", "64 bytes"]);
        failure(remote.read(offset, 16).await, Code::OutOfRange);
        failure(region.write(offset, &ones), Code::OutOfRange);
    }
    failure(remote.read(1, usize::MAX).await, Code::OutOfRange);
    failure(remote.fetch_add(64, 1).await, Code::OutOfRange);
    failure(remote.fetch_add(4, 1).await, Code::InvalidArgument);

    let (read_only, reader) = rig.on_client(64, Access::READ).await;
    failure(reader.write(0, ones).await, Code::PermissionDenied);
    failure(
        reader.compare_and_swap(0, 0, 1).await,
        Code::PermissionDenied,
    );
    assert_eq!([contents(&region), contents(&read_only)], [[0; 64]; 2]);

    let other = Client::connect(&rig.server.address).await;
    failure(other.channel.remote_region(region.handle()), Code::NotFound);
    failure(
        rig.client.channel.remote_region(read_only.handle()),
        Code::NotFound,
    );
    failure(rig.stub.borrow(7.into()).await, Code::NotFound);
    failure(rig.stub.lend(12).await, Code::InvalidArgument);
    rig.client.finish_hold("beside", held).await;
}

async fn revoking_under_load_keeps_the_connection_and_ends_all_access(route: Route) {
    let mut rig = Rig::new(route).await;
    let held = rig.client.start_hold("beside").await;
    for (mut region, remote) in rig.both_ways(64 * KIB).await {
        let writer = tokio::spawn(async move {
            for round in 1_u8.. {
                let data = vec![round; 64 * KIB].into();
                if let Err(status) = remote.write_and_notify(0, data, 0).await {
                    return (round - 1, status);
                }
                if round == 200 {
                    while remote.read(0, 1).await.is_ok() {}
                }
            }
            unreachable!()
        });
        region.notified().await.unwrap();
        let buffer = region.revoke().await;
        let (last, status) = writer.await.unwrap();
        assert_eq!(status.code(), Code::NotFound);
        assert!(buffer.iter().all(|byte| *byte == last));
    }
    // The numbers of revoked regions are used again, and their handles are not.
    let (old, stale) = rig.on_server(8).await;
    drop(old.revoke().await);
    let (_new, fresh) = rig.on_server(8).await;
    failure(stale.fetch_add(0, 1).await, Code::NotFound);
    assert_eq!(fresh.fetch_add(0, 1).await.unwrap(), 0);
    rig.client.finish_hold("beside", held).await;
}

async fn dropped_operations_leave_the_pools_whole(route: Route) {
    let mut rig = Rig::new(route).await;
    let pool = Pool::new(16 * MIB);
    let region = rig
        .client
        .channel
        .expose(pool.alloc(MIB).unwrap(), everything())
        .unwrap();
    rig.stub.borrow(region.handle()).await.unwrap();
    let remote = rig.remotes.recv().await.unwrap();
    let mut source = pool.alloc(MIB).unwrap();
    source.fill(9);
    remote.write(0, source.freeze()).now_or_never();
    remote.read(0, MIB).now_or_never();
    assert_eq!(remote.read(MIB - 2, 2).await.unwrap(), [9, 9][..]);
    drop(region);
    until(async || pool.in_use() == 0).await;
    failure(remote.read(0, 1).await, Code::NotFound);
}

async fn the_end_of_the_connection_fails_operations_and_returns_the_buffer(route: Route) {
    let mut rig = Rig::new(route).await;
    let [(mut theirs, remote), (mut ours, _)] = rig.both_ways(MIB).await;
    let reader = tokio::spawn(async move {
        loop {
            if let Err(status) = remote.read(0, MIB).await {
                return status;
            }
        }
    });
    rig.client.ping().await;
    rig.server.serving.abort();
    assert_eq!(reader.await.unwrap().code(), Code::Unavailable);
    for region in [&mut theirs, &mut ours] {
        failure(region.notified().await, Code::Unavailable);
    }
    assert_eq!(
        theirs.revoke().await.len() + ours.revoke().await.len(),
        2 * MIB
    );
}

async fn a_killed_peer_cannot_hold_a_region(route: Route) {
    let (mut server, client) = route.pair().await;
    let buffer = client.channel.alloc(4 * KIB).unwrap();
    let region = client.channel.expose(buffer, everything()).unwrap();
    client.ping().await;
    server.process.stop();
    let revoking = tokio::spawn(region.revoke());
    server.process.kill().await;
    assert_eq!(revoking.await.unwrap().len(), 4 * KIB);
}
