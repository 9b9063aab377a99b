//! A process's rdma_cm listeners, one for each address, and the tokens that they admit.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::task::AbortHandle;

use super::messages::Greeting;
use super::{PORT_TRIES, is_port_taken};
use crate::sys::fork::{LeakInChild, PerProcess};
use crate::sys::lock;
use crate::transport::rdma::data_path::Reads;
use crate::transport::rdma::verbs::{Event, Id, service};
use crate::types::Status;

/// How long an address that could not be listened on is left alone.
const RETRY: Duration = Duration::from_secs(1);

/// The requests with one token that may wait to be looked at. More are rejected.
const WAITING: usize = 8;

enum Known {
    Listening(Weak<Listener>),
    Failed(Instant, Status),
}

static LISTENERS: PerProcess<Mutex<HashMap<SocketAddr, Known>>> = PerProcess::new(Mutex::default);
static TOKENS: PerProcess<Mutex<HashMap<u128, Sender<Request>>>> = PerProcess::new(Mutex::default);

/// A task of the service thread, which ends when this is dropped.
pub(super) struct Task(AbortHandle);

impl Task {
    pub(super) fn spawn(
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Result<LeakInChild<Self>, Status> {
        let task = service::runtime()?.spawn(task);
        Ok(LeakInChild::new(Self(task.abort_handle())))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// It listens for as long as an offer or a connection holds it.
pub(super) struct Listener {
    pub(super) address: SocketAddr,
    task: LeakInChild<Task>,
}

impl Listener {
    /// The listener for an address with port 0. This fails if no device has the address.
    pub(super) fn at(address: SocketAddr) -> Result<Arc<Self>, Status> {
        let mut all = lock(&LISTENERS);
        all.retain(|_, known| match known {
            Known::Listening(listener) => listener.strong_count() > 0,
            Known::Failed(time, _) => time.elapsed() < RETRY,
        });
        let running = match all.get(&address) {
            Some(Known::Failed(_, status)) => return Err(status.clone()),
            Some(Known::Listening(listener)) => listener.upgrade(),
            None => None,
        };
        if let Some(listener) = running.filter(|it| !it.task.0.is_finished()) {
            return Ok(listener);
        }
        let mut tries = (0..PORT_TRIES).map(|_| Self::new(address));
        let made = tries.find(|made| !made.as_ref().is_err_and(is_port_taken));
        let made = made.unwrap_or_else(|| Self::new(address));
        let known = match &made {
            Ok(listener) => Known::Listening(Arc::downgrade(listener)),
            Err(status) => Known::Failed(Instant::now(), status.clone()),
        };
        all.insert(address, known);
        made
    }

    fn new(mut address: SocketAddr) -> Result<Arc<Self>, Status> {
        let id = Id::new()?;
        address.set_port(id.bind(address)?);
        id.listen()?;
        let task = Task::spawn(pass_on_requests(id))?;
        Ok(Arc::new(Self { address, task }))
    }
}

async fn pass_on_requests(listener: Id) {
    while let Ok(event) = listener.event().await {
        let Event::Request(id, param) = event else {
            continue;
        };
        let id = Arc::new(id);
        let passed = Greeting::read(&param).and_then(|greeting| {
            let (id, reads) = (id.clone(), param.reads);
            let door = lock(&TOKENS).get(&greeting.token.get())?.clone();
            let request = Request {
                id,
                greeting,
                reads,
            };
            door.try_send(request).ok()
        });
        if passed.is_none() {
            id.reject(None);
        }
    }
}

/// A connection request that has shown a token.
pub(super) struct Request {
    pub(super) id: Arc<Id>,
    pub(super) greeting: Greeting,
    pub(super) reads: Reads,
}

/// A random token, which listeners admit until this is dropped.
pub(super) struct Token {
    pub(super) value: u128,
    requests: Receiver<Request>,
    pub(super) listeners: Vec<Arc<Listener>>,
}

impl Token {
    pub(super) fn new(listeners: Vec<Arc<Listener>>) -> Result<Self, Status> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes)
            .map_err(|error| Status::internal(format!("cannot draw a token: {error}")))?;
        let (value, (sender, requests)) = (u128::from_ne_bytes(bytes), mpsc::channel(WAITING));
        lock(&TOKENS).insert(value, sender);
        Ok(Self {
            value,
            requests,
            listeners,
        })
    }

    pub(super) async fn next_request(&mut self) -> Request {
        let request = self.requests.recv().await;
        request.expect("the table holds the sender")
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        let sender = lock(&TOKENS).remove(&self.value);
        drop(sender);
    }
}
