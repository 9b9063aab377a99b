//! What becomes of the user's own types that hold the bytes of a message.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringcall::{Buffer, Bytes, Code, Context, Pool, Status};
use ringcall_tests::role::Settings;
use tokio::sync::mpsc;

use crate::harness::{Client, KIB, MIB, Route, failure, until};

on_every_transport!(
    received_bytes_never_change_after_their_connection_has_ended,
    an_owner_is_never_dropped_on_the_timers_thread,
    a_new_buffer_holds_zeros_whatever_was_sent_before,
);

/// Reports the name of the thread that drops it.
struct Owner<T>(Arc<T>, mpsc::UnboundedSender<String>);

impl<T: AsRef<[u8]>> AsRef<[u8]> for Owner<T> {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        let thread = std::thread::current();
        _ = self.1.send(thread.name().unwrap_or_default().into());
    }
}

#[ringcall::service]
trait Cache {
    /// A page of ones from the connection's pool, which the server keeps too.
    async fn page(&self, cx: &Context) -> Result<Bytes, Status>;
    /// Whether new buffers of this size hold only zeros.
    async fn are_blank(&self, cx: &Context, size: usize) -> Result<bool, Status>;
}

struct Pages {
    kept: Mutex<Option<Arc<Buffer>>>,
    /// The connection's pool, if the test has made a place for it.
    pool: Mutex<Option<Pool>>,
    dropped: mpsc::UnboundedSender<String>,
}

impl Cache for Pages {
    async fn page(&self, cx: &Context) -> Result<Bytes, Status> {
        let mut page = cx.alloc(128 * KIB)?;
        page.fill(1);
        let page = self.kept.lock().unwrap().insert(page.into()).clone();
        if let Some(pool) = &mut *self.pool.lock().unwrap() {
            *pool = cx.pool();
        }
        Ok(Bytes::from_owner(Owner(page, self.dropped.clone())))
    }

    async fn are_blank(&self, cx: &Context, size: usize) -> Result<bool, Status> {
        let buffers = [cx.alloc(size)?, cx.alloc(size)?];
        Ok(buffers.iter().all(|buffer| **buffer == vec![0; size]))
    }
}

fn pages() -> (Arc<Pages>, mpsc::UnboundedReceiver<String>) {
    let (dropped, threads) = mpsc::unbounded_channel();
    let pages = Pages {
        kept: None.into(),
        pool: None.into(),
        dropped,
    };
    (pages.into(), threads)
}

/// Takes a page from a server that has stopped by the time this returns.
async fn page_of_a_stopped_server(route: Route, pages: &Arc<Pages>) -> Bytes {
    let service = CacheServer::from_arc(pages.clone());
    let server = route.local(|server| server.add_service(service)).await;
    let cache = CacheClient::from(Client::connect(&server.address).await.channel);
    let page = cache.page().await.unwrap();
    drop((cache, server.shutdown));
    server.serving.await.unwrap().unwrap();
    page
}

async fn received_bytes_never_change_after_their_connection_has_ended(route: Route) {
    let (pages, _) = pages();
    let received = page_of_a_stopped_server(route, &pages).await;
    let mut kept = pages.kept.lock().unwrap().take().unwrap();
    if let Some(page) = Arc::get_mut(&mut kept) {
        page.fill(2);
    }
    assert!(received == vec![1; 128 * KIB]);
    drop(received);
    until(async || Arc::strong_count(&kept) == 1).await;
}

async fn an_owner_is_never_dropped_on_the_timers_thread(route: Route) {
    let (pages, mut threads) = pages();
    *pages.pool.lock().unwrap() = Some(Pool::new(0));
    drop(page_of_a_stopped_server(route, &pages).await);
    assert_ne!(threads.recv().await.unwrap(), "ringcall-timer");

    // The timer also ends a call whose request has not left, and a connection that is silent.
    let impatient = Settings {
        keepalive: Some(Duration::from_secs(2)),
        ..Settings::default()
    };
    let (server, client) = route.pair_with(Settings::default(), impatient).await;
    client.ping().await;
    server.process.stop();
    let request = || {
        let padding = Owner(Arc::new(vec![0; 16 * MIB]), pages.dropped.clone());
        client.probe.record_padded("", Bytes::from_owner(padding))
    };
    let hurried = || request().timeout(Duration::from_millis(100));
    let (first, second, last) = tokio::join!(request(), hurried(), hurried());
    failure(first, Code::Unavailable);
    assert!(second.is_err() && last.is_err());
    for _ in 0..3 {
        assert_ne!(threads.recv().await.unwrap(), "ringcall-timer");
    }
}

async fn a_new_buffer_holds_zeros_whatever_was_sent_before(route: Route) {
    let service = CacheServer::from_arc(pages().0);
    let server = route.local(|server| server.add_service(service)).await;
    let client = Client::connect(&server.address).await;
    let cache = CacheClient::from(client.channel.clone());
    for size in [16 * KIB, 200 * KIB] {
        client.echo(1, size).await.unwrap();
        client.ping().await;
        assert!(cache.are_blank(size).await.unwrap());
        assert!(*client.channel.alloc(size).unwrap() == vec![0; size]);
    }
}
