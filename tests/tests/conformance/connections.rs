//! What a server keeps for each client, and services that stay on one thread.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Mutex;

use ringcall::{Code, Connection, Context, Server, Status};
use ringcall_tests::role::Settings;
use tokio::sync::{mpsc, oneshot};

use crate::harness::{Client, Route, assert_mentions, failure, on_a_thread};

on_every_transport!(a_connection_s_state_lasts_until_its_client_has_gone);

on_any_transport!(
    a_local_service_shares_state_that_is_not_send_between_waiting_handlers,
    a_local_service_is_refused_on_workers_and_on_another_thread,
);

#[ringcall::service]
trait Sessions {
    /// Gives the connection's id, and the number of calls on it.
    async fn visit(&self, cx: &Context) -> Result<(u64, usize), Status>;
}

/// Each sender tells the test when it is dropped.
#[derive(Default)]
struct Session(Mutex<Vec<oneshot::Sender<()>>>);

impl Sessions for mpsc::UnboundedSender<(Connection, oneshot::Receiver<()>)> {
    async fn visit(&self, cx: &Context) -> Result<(u64, usize), Status> {
        let (connection, (held, freed)) = (cx.connection().unwrap(), oneshot::channel());
        let session = connection.state::<Session>();
        let mut visits = session.0.lock().unwrap();
        visits.push(held);
        self.send((connection.clone(), freed)).unwrap();
        Ok((connection.id(), visits.len()))
    }
}

async fn a_connection_s_state_lasts_until_its_client_has_gone(route: Route) {
    let (sender, mut visits) = mpsc::unbounded_channel();
    let service = SessionsServer::new(sender);
    let server = route.local(|it| it.add_service(service)).await;
    let connect = async || SessionsClient::from(Client::connect(&server.address).await.channel);
    let (leaving, staying) = (connect().await, connect().await);
    let (first, _) = leaving.visit().await.unwrap();
    assert_eq!(leaving.visit().await.unwrap(), (first, 2));
    let (second, count) = staying.visit().await.unwrap();
    assert!(first != second && count == 1);

    let (connection, mut freed) = visits.recv().await.unwrap();
    assert!(!connection.is_closed());
    assert_eq!(freed.try_recv(), Err(oneshot::error::TryRecvError::Empty));
    drop(leaving);
    connection.closed().await;
    freed.await.unwrap_err();
    assert!(connection.state::<Session>().0.lock().unwrap().is_empty());
    assert_eq!(staying.visit().await.unwrap(), (second, 2));
}

#[ringcall::service(local)]
trait Shard {
    async fn push(&self, value: u32) -> Result<usize, Status>;
}

impl Shard for Rc<RefCell<Vec<u32>>> {
    async fn push(&self, value: u32) -> Result<usize, Status> {
        let values = self.clone();
        if value.is_multiple_of(2) {
            tokio::task::yield_now().await;
        }
        values.borrow_mut().push(value);
        Ok(values.borrow().len())
    }
}

fn one_thread() -> tokio::runtime::Runtime {
    let workers = 0;
    let settings = Settings::default();
    Settings {
        workers,
        ..settings
    }
    .runtime()
}

async fn a_local_service_shares_state_that_is_not_send_between_waiting_handlers(route: Route) {
    let serve = async move || {
        let values = Rc::new(RefCell::new(Vec::new()));
        let service = ShardServer::new(values.clone());
        let server = route.local(|it| it.add_service(service)).await;
        let shard = ShardClient::from(Client::connect(&server.address).await.channel);
        let pushes = futures_util::future::try_join_all((0..200).map(|value| shard.push(value)));
        assert_eq!(pushes.await.unwrap().into_iter().max(), Some(200));
        drop((shard, server.shutdown));
        server.serving.await.unwrap().unwrap();
        assert_eq!(Rc::into_inner(values).unwrap().into_inner().len(), 200);
    };
    on_a_thread(move || one_thread().block_on(serve())).await;
}

async fn a_local_service_is_refused_on_workers_and_on_another_thread(route: Route) {
    let builder = || {
        let service = ShardServer::new(Rc::<RefCell<_>>::default());
        Server::builder().add_service(service)
    };
    let (address, _folder) = route.fresh_address();
    let refused = failure(builder().bind(&address).await, Code::FailedPrecondition);
    assert_mentions(refused, &["Shard", "current-thread"]);

    // The runtime moves to another thread after the server has been bound.
    let (runtime, server) = on_a_thread(move || {
        let runtime = one_thread();
        let server = runtime.block_on(builder().bind(address)).unwrap();
        (runtime, server)
    })
    .await;
    let refused = on_a_thread(move || {
        runtime.block_on(async {
            let shard = ShardClient::from(ringcall::Channel::lazy(server.local_addr()));
            tokio::spawn(server.serve());
            shard.push(1).await
        })
    });
    failure(refused.await, Code::FailedPrecondition);
}
