//! Many messages inside one call.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, future, stream};
use tokio::sync::mpsc;

use super::caller::Caller;
use super::clients::{Client, Replies};
use super::echo;
use super::payload::{check, message};
use super::pooled::sum;
use crate::figures::Round;
use crate::job::Job;
use crate::job::load::{Load, Scenario};
use crate::process::server::Server;

/// The clock is read once for this many messages.
const BATCH: u64 = 256;

pub(super) async fn one_way(job: &Job, server: &mut Server, client: impl Client) -> Result<Round> {
    let request = message(job.load.size);
    let (messages, usage) = if job.load.scenario == Scenario::Download {
        // A second call would wait behind whatever the first one left in its flow-control window.
        let replies = client.clone().repeat(request.clone()).await?;
        let read = |replies, length| tokio::spawn(download(replies, request.clone(), length));
        let (_, replies) = read(replies, job.warm_up()).await??;
        let measured = async { Ok(read(replies, job.length).await??.0) };
        server.watch(measured).await?
    } else {
        // A whole call is timed, so messages in transit count only once they arrive.
        let call = |length| tokio::spawn(upload(client.clone(), request.clone(), length));
        call(job.warm_up()).await??;
        server.watch(async { call(job.length).await? }).await?
    };
    let rate = messages as f64 / usage.seconds;
    Ok(Round::default()
        .with("messages_per_s", rate)
        .with("cpu_of_client_percent", 100.0 * usage.client)
        .with("cpu_of_server_percent", 100.0 * usage.server))
}

fn goes_on(messages: u64, stop: Instant) -> bool {
    messages == 0 || !messages.is_multiple_of(BATCH) || Instant::now() < stop
}

async fn download(
    mut replies: Replies,
    request: Bytes,
    length: Duration,
) -> Result<(u64, Replies)> {
    let (stop, mut messages) = (Instant::now() + length, 0);
    while goes_on(messages, stop) {
        let reply = replies.try_next().await?.context("the stream ended")?;
        check(&request, &reply)?;
        messages += 1;
    }
    Ok((messages, replies))
}

async fn upload(mut client: impl Client, request: Bytes, length: Duration) -> Result<u64> {
    let stop = Instant::now() + length;
    let (each, sent) = (sum(&request), Arc::new(AtomicU64::new(0)));
    let count = sent.clone();
    let requests = (0..).map_while(move |messages| {
        count.store(messages, Ordering::Relaxed);
        goes_on(messages, stop).then(|| request.clone())
    });
    let total = client.total(stream::iter(requests).boxed()).await?;
    let messages = sent.load(Ordering::Relaxed);
    ensure!(
        total == each.wrapping_mul(messages),
        "the server saw other bytes than were sent"
    );
    Ok(messages)
}

/// What a server makes of a stream of requests.
pub(crate) async fn total<E>(requests: impl Stream<Item = Result<Bytes, E>>) -> Result<u64, E> {
    let add = |total: u64, request: Bytes| future::ok(total.wrapping_add(sum(&request)));
    requests.try_fold(0, add).await
}

pub(super) async fn chat(job: &Job, server: &mut Server, client: impl Client) -> Result<Round> {
    let call = async |length| tokio::spawn(converse(client.clone(), job.load, length)).await?;
    call(job.warm_up()).await?;
    let (callers, usage) = server.watch(call(job.length)).await?;
    Ok(echo::summarise(&callers, &usage))
}

/// Keeps every caller's message in flight, for `length`.
async fn converse(mut client: impl Client, load: Load, length: Duration) -> Result<Vec<Caller>> {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let requests = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    let mut replies = client.chat(requests.boxed()).await?;
    let (mut waiting, mut done) = (VecDeque::new(), Vec::new());
    let mut fresh = Caller::all(load, length).into_iter();
    loop {
        let mut caller = if let Some(caller) = fresh.next() {
            caller
        } else if let Some(oldest) = waiting.pop_front() {
            let mut caller: Caller = oldest;
            caller.end(&replies.try_next().await?.context("the stream ended")?)?;
            caller
        } else {
            return Ok(done);
        };
        match caller.begin() {
            Some(request) => {
                sender.send(request.clone())?;
                waiting.push_back(caller);
            }
            None => done.push(caller),
        }
    }
}
