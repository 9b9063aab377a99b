//! A local `.proto` service with an ordered and a one-way method, in both protocols.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use futures_util::poll;
use ringcall::{Channel, Code, Connection, Request, Response, Server, Status};
use tokio::sync::{Semaphore, mpsc};

use crate::probe::{SCHEMES, code};

mod marked {
    ringcall::proto!(
        "journal.proto",
        includes = ["../../proto"],
        ordered = ["Journal.Append"],
        one_way = ["Journal.Note"],
        local = ["Journal"],
    );
}

/// What any other gRPC client is made from.
mod plain {
    ringcall::proto!("journal.proto", includes = ["../../proto"]);
}

use marked::journal_client::JournalClient;
use marked::journal_server::{Journal, JournalServer};
use marked::{Done, Entry};

struct Handler {
    gate: Rc<Semaphore>,
    added: mpsc::UnboundedSender<(u64, Connection)>,
}

impl Journal for Handler {
    async fn append(&self, request: Request<Entry>) -> Result<Response<Done>, Status> {
        let gate = self.gate.clone();
        gate.acquire().await.unwrap().forget();
        self.note(request).await
    }

    async fn note(&self, request: Request<Entry>) -> Result<Response<Done>, Status> {
        let connection = request.context().connection().unwrap();
        self.added
            .send((request.get_ref().number, connection))
            .unwrap();
        Ok(Response::new(Done {}))
    }
}

type Added = mpsc::UnboundedReceiver<(u64, Connection)>;

async fn serve(scheme: &str) -> (Channel, Rc<Semaphore>, Added) {
    let (gate, (added, seen)) = (Rc::new(Semaphore::new(0)), mpsc::unbounded_channel());
    let handler = Handler {
        gate: gate.clone(),
        added,
    };
    let server = Server::builder().accept_grpc(true).max_calls(40);
    let server = server.add_service(JournalServer::new(handler));
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let address = format!("{scheme}://{}", server.local_addr());
    tokio::spawn(server.serve());
    (Channel::connect(address).await.unwrap(), gate, seen)
}

fn entry(number: u64) -> Entry {
    let data = vec![0; [0, 200_000, 30][number as usize % 3]].into();
    Entry { number, data }
}

fn plain_entry(number: u64) -> plain::Entry {
    let data = entry(number).data;
    plain::Entry { number, data }
}

async fn numbers(seen: &mut Added, count: usize) -> Vec<u64> {
    let mut numbers = Vec::new();
    while numbers.len() < count {
        numbers.push(seen.recv().await.unwrap().0);
    }
    numbers
}

#[tokio::test]
async fn an_ordered_stub_keeps_its_order_and_refuses_grpc() {
    let (channel, gate, mut seen) = serve("tcp").await;
    let journal = JournalClient::from(channel);
    gate.add_permits(30);
    let calls = (0..30).map(|number| journal.append(entry(number)));
    try_join_all(calls).await.unwrap();
    assert_eq!(numbers(&mut seen, 30).await, Vec::from_iter(0..30));

    let journal = JournalClient::from(serve("http").await.0);
    assert_eq!(
        code(journal.append(entry(0)).await),
        Code::FailedPrecondition
    );
}

#[tokio::test]
async fn grpc_calls_of_an_ordered_method_run_in_turn_and_leave_the_queue_when_given_up() {
    let (channel, gate, mut seen) = serve("http").await;
    let journal = plain::journal_client::JournalClient::from(channel);
    let mut first = journal.append(plain_entry(1));
    assert!(poll!(&mut first).is_pending());
    // Together they are more than the server's `max_calls`.
    for _ in 0..6 {
        let wait = Duration::from_millis(20);
        let late = (0..10).map(|_| journal.append(plain_entry(0)).timeout(wait));
        let late = tokio::select! {
            _ = &mut first => panic!("it had no permit"),
            late = join_all(late) => late,
        };
        assert!(
            late.into_iter()
                .all(|it| code(it) == Code::DeadlineExceeded)
        );
    }
    gate.add_permits(2);
    tokio::try_join!(first, journal.append(plain_entry(2))).unwrap();
    assert_eq!(numbers(&mut seen, 2).await, [1, 2]);
}

#[tokio::test]
async fn one_way_calls_arrive_and_their_connection_closes_with_its_client() {
    for scheme in SCHEMES {
        let (channel, _gate, mut seen) = serve(scheme).await;
        let journal = JournalClient::from(channel);
        journal.note(entry(1)).await.unwrap();
        journal.note(entry(1)).await.unwrap();
        let (first, second) = (seen.recv().await.unwrap(), seen.recv().await.unwrap());
        assert_eq!((first.0, first.1.id()), (1, second.1.id()), "{scheme}");
        assert!(!first.1.is_closed());
        drop(journal);
        first.1.closed().await;
    }
}
