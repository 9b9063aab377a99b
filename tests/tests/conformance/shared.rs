//! Memory that many peers reach at once, and memory that the application already has.

use std::io::Write;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::try_join_all;
use ringcall::{
    Access, Bytes, Code, Context, Operation, Pool, Region, RegionHandle, RemoteRegion,
    SharedBuffer, Status, Transport,
};
use ringcall_tests::depot::DepotClient;
use ringcall_tests::mirror::Blob;
use ringcall_tests::role::Settings;

use crate::harness::{Client, KIB, Local, MIB, NOBODY, Route, assert_mentions, failure};

on_every_transport!(
    eight_clients_on_mixed_transports_and_the_owner_count_on_one_word,
    each_peer_has_its_own_rights_and_loses_them_alone,
    only_a_mapped_region_is_reached_while_its_owner_is_stopped,
    the_application_s_own_memory_arrives_whole_and_rdma_does_not_copy_it,
);

on!(root [shm: Shm] [a_peer_of_another_user_gets_no_mapping]);

#[ringcall::service]
trait Table {
    async fn open(&self, cx: &Context, writable: bool) -> Result<RegionHandle, Status>;
    async fn close(&self, cx: &Context) -> Result<(), Status>;
}

type Opened = Mutex<Option<Region<SharedBuffer>>>;

impl Table for SharedBuffer {
    async fn open(&self, cx: &Context, writable: bool) -> Result<RegionHandle, Status> {
        let all = Access::READ | Access::WRITE | Access::ATOMIC;
        let region = cx.expose(self.clone(), if writable { all } else { Access::READ })?;
        let opened = cx.connection().unwrap().state::<Opened>();
        Ok(opened.lock().unwrap().insert(region).handle())
    }

    async fn close(&self, cx: &Context) -> Result<(), Status> {
        let opened = cx.connection().unwrap().state::<Opened>();
        let region = opened.lock().unwrap().take().unwrap();
        assert_eq!(region.revoke().await.size(), self.size());
        Ok(())
    }
}

async fn serve(route: Route, table: &SharedBuffer) -> Local {
    let service = TableServer::new(table.clone());
    route.local(|server| server.add_service(service)).await
}

async fn open(server: &Local, writable: bool) -> (TableClient, RemoteRegion) {
    let table = TableClient::from(Client::connect(&server.address).await.channel);
    let handle = table.open(writable).await.unwrap();
    let remote = table.as_ref().remote_region(handle).unwrap();
    (table, remote)
}

async fn eight_clients_on_mixed_transports_and_the_owner_count_on_one_word(route: Route) {
    const AT_ONCE: u64 = 50;
    let each = match route {
        Route::Tcp => 100_000,
        _ => 1000,
    };
    let table = SharedBuffer::new(64).unwrap();
    let mut servers = Vec::new();
    for route in [route, Route::Shm, Route::Tcp] {
        servers.push(serve(route, &table).await);
    }
    let (offset, amount) = (8, 1);
    let mut clients = Vec::new();
    for server in servers.iter().cycle().take(8) {
        clients.push(open(server, true).await);
    }
    let adders = clients.into_iter().map(|(stub, remote)| {
        tokio::spawn(async move {
            for _ in 0..each / AT_ONCE {
                let adds = vec![Operation::FetchAdd { offset, amount }; AT_ONCE as usize - 1];
                tokio::try_join!(remote.batch(adds), remote.fetch_add(offset, amount)).unwrap();
            }
            drop(stub);
        })
    });
    let adders = try_join_all(adders);
    let word = table.word(offset).unwrap();
    (0..100_000).for_each(|_| _ = word.fetch_add(1, Ordering::SeqCst));
    adders.await.unwrap();
    assert_eq!(word.load(Ordering::SeqCst), 8 * each + 100_000);
}

async fn each_peer_has_its_own_rights_and_loses_them_alone(route: Route) {
    failure(SharedBuffer::new(12), Code::InvalidArgument);
    let table = SharedBuffer::new(64 * KIB).unwrap();
    let server = serve(route, &table).await;
    let ((_stub, reader), (stub, writer)) = (open(&server, false).await, open(&server, true).await);
    let data = Blob::new(1, 60 * KIB).data;
    writer.write(3, data.clone()).await.unwrap();
    assert_eq!(
        reader.read_into(3, vec![0; data.len()]).await.unwrap(),
        data
    );
    failure(reader.write(0, data).await, Code::PermissionDenied);
    failure(reader.fetch_add(0, 1).await, Code::PermissionDenied);
    failure(reader.read_into(64 * KIB, [0]).await, Code::OutOfRange);

    stub.close().await.unwrap();
    failure(writer.fetch_add(0, 1).await, Code::NotFound);
    failure(writer.read_into(0, [0]).await, Code::NotFound);
    table.write(0, b"still").unwrap();
    let mut seen = [0; 5];
    reader.read_into(0, &mut seen[..]).await.unwrap();
    assert_eq!(&seen, b"still");
}

/// Whether operations succeed while the owner's process is stopped.
async fn works_without_owner(route: Route, settings: Settings) -> bool {
    let (server, client) = route.pair_with(settings, Settings::default()).await;
    let handle = DepotClient::from(client.channel.clone()).expose().await;
    let remote = client.channel.remote_region(handle.unwrap()).unwrap();
    assert_eq!(remote.fetch_add(0, 5).await.unwrap(), 0);
    server.process.stop();
    let added = remote.fetch_add(0, 1).timeout(Duration::from_millis(100));
    let works = match added.await {
        Ok(old) => old == 5 && remote.read(0, 8).await.unwrap() == 6_u64.to_ne_bytes()[..],
        late => failure(late, Code::DeadlineExceeded).code() == Code::Ok,
    };
    server.process.resume();
    assert_eq!(remote.fetch_add(0, 0).await.unwrap(), 6);
    works
}

async fn only_a_mapped_region_is_reached_while_its_owner_is_stopped(route: Route) {
    let works = works_without_owner(route, Settings::default()).await;
    // A NIC may do so too, if its atomics are atomic against the CPU.
    if route.transport() != Transport::Rdma {
        assert_eq!(works, route.transport() == Transport::SharedMemory);
    }
}

async fn a_peer_of_another_user_gets_no_mapping(route: Route) {
    let (user, settings) = (Some(NOBODY), Settings::default());
    assert!(!works_without_owner(route, Settings { user, ..settings }).await);
}

/// Tells when it is dropped.
struct Arena(Vec<u8>, #[expect(dead_code)] Arc<()>);

impl AsMut<[u8]> for Arena {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

async fn the_application_s_own_memory_arrives_whole_and_rdma_does_not_copy_it(route: Route) {
    const BLOCK: usize = 128 * KIB;
    let (_server, client) = route.pair().await;
    let depot = DepotClient::from(client.channel.clone());
    let send = async |id, data: Bytes| {
        let before = client.channel.counters().bytes_copied;
        depot.take(id, BLOCK, data).await.unwrap();
        let copied = client.channel.counters().bytes_copied - before;
        assert!(route != Route::Rdma || copied < KIB as u64, "{copied}");
    };

    let mut file = tempfile::tempfile().unwrap();
    (0..4).for_each(|id| file.write_all(&Blob::new(id, BLOCK).data).unwrap());
    let options = memmap2::MmapOptions::new();
    // SAFETY: nothing else has the file.
    let mappings = unsafe { [options.map_copy_read_only(&file), options.map(&file)] };
    let [private, shared] = mappings.map(|mapping| Pool::adopt(mapping.unwrap()));
    send(2, private.slice(2 * BLOCK..3 * BLOCK)).await;
    // Before Linux 6.2 no device can register a mapping that is both shared and read-only.
    (depot.take(0, BLOCK, shared.slice(..BLOCK)).await).unwrap();

    let alive = Arc::new(());
    let pool = Pool::from_memory(Arena(vec![9; MIB], alive.clone()), BLOCK).unwrap();
    let mut pages = Vec::from_iter(std::iter::from_fn(|| pool.alloc(BLOCK).ok()));
    assert!((7..=8).contains(&pages.len()) && pages.iter().all(|page| **page == [0; BLOCK]));
    let mut page = pages.pop().unwrap();
    page.copy_from_slice(&Blob::new(7, BLOCK).data);
    assert_mentions(pool.alloc(BLOCK + 1).unwrap_err(), &["blocks"]);
    drop((pages, pool));
    send(7, page.freeze()).await;
    client.ping().await;
    crate::harness::until(async || {
        client.echo(1, 8).await.is_ok() && Arc::strong_count(&alive) == 1
    })
    .await;
    failure(Pool::from_memory([0; 256], 100), Code::InvalidArgument);
}
