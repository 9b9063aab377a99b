//! A closed loop of echoes, each of which is timed and checked.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ringcall::{Bytes, Code, Status};
use tokio::task::JoinSet;

use crate::client::Client;
use crate::failure::{Exit, Failure, Result};
use crate::latencies::Latencies;
use crate::output::size;
use crate::serve::BenchClient;

#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) size: usize,
    pub(super) in_flight: usize,
    pub(super) pooled: bool,
}

pub(super) struct Measured {
    pub(super) load: Load,
    pub(super) latencies: Latencies,
    pub(super) taken: Duration,
}

impl Load {
    /// Calls for `length`. Every caller makes at least one call.
    pub(super) async fn run(self, client: &Arc<Client>, length: Duration) -> Result<Measured> {
        let requests = self.requests(client)?;
        let latencies = Arc::new(Mutex::new(Latencies::new()));
        let began = Instant::now();
        let mut callers = JoinSet::new();
        for own in requests.chunks(2) {
            callers.spawn(caller(
                client.clone(),
                own.to_vec(),
                began + length,
                latencies.clone(),
            ));
        }
        let all = async {
            while let Some(caller) = callers.join_next().await {
                caller.map_err(|error| Failure::local(error.to_string()))??;
            }
            Ok(())
        };
        // One limit for all, since a deadline on each call would be part of what is measured.
        let late = |_| {
            Failure::new(
                Exit::TimedOut,
                format!("{self}: no reply within {:?}", client.patience()),
            )
        };
        tokio::time::timeout(length + client.patience(), all)
            .await
            .map_err(late)??;
        let taken = began.elapsed();
        let latencies = std::mem::replace(&mut *lock(&latencies), Latencies::new());
        Ok(Measured {
            load: self,
            latencies,
            taken,
        })
    }

    /// Two requests for each caller to send in turn, so that a stale or misdelivered reply shows.
    /// They are overlapping windows on one run of random bytes.
    fn requests(self, client: &Client) -> Result<Vec<Bytes>> {
        const STRIDE: usize = 64;
        let count = 2 * self.in_flight;
        let len = self.size + count * STRIDE;
        let bytes = if self.pooled {
            let full = |status: Status| {
                Failure::local(format!("cannot use --pooled: {}", status.message()))
            };
            let mut buffer = client.channel.alloc(len).map_err(full)?;
            fastrand::fill(&mut buffer);
            buffer.freeze()
        } else {
            let mut buffer = vec![0; len];
            fastrand::fill(&mut buffer);
            buffer.into()
        };
        let window = |index| bytes.slice(index * STRIDE..index * STRIDE + self.size);
        Ok((0..count).map(window).collect())
    }
}

async fn caller(
    client: Arc<Client>,
    requests: Vec<Bytes>,
    end: Instant,
    latencies: Arc<Mutex<Latencies>>,
) -> Result {
    let stub = BenchClient::new(client.channel.clone());
    for request in requests.iter().cycle() {
        let data = request.clone();
        let began = Instant::now();
        let reply = client.labelled(stub.echo(data)).await;
        let ended = Instant::now();
        if reply.map_err(explain)? != request {
            return Err(Failure::local("a reply differs from its request"));
        }
        lock(&latencies).record(ended - began);
        if ended >= end {
            break;
        }
    }
    Ok(())
}

fn lock(latencies: &Mutex<Latencies>) -> std::sync::MutexGuard<'_, Latencies> {
    latencies.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cold]
fn explain(status: Status) -> Failure {
    match status.code() {
        Code::Unimplemented => Failure::call(status).advise("run `ringcall serve` there"),
        _ => Failure::call(status),
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, {} in flight",
            size(self.size as u64),
            self.in_flight
        )
    }
}

impl Measured {
    pub(super) fn calls_per_second(&self) -> f64 {
        self.latencies.calls() as f64 / self.taken.as_secs_f64()
    }

    pub(super) fn bytes_per_second(&self) -> f64 {
        self.calls_per_second() * self.load.size as f64
    }
}
