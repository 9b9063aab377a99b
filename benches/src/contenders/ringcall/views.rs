//! Documents that are echoed as views: read on both sides, or only passed on.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use ringcall::{Status, View};

use super::server::builder;
use crate::contenders::contender::Contender;
use crate::figures::Round;
use crate::job::{Job, Transport};
use crate::pb::{Document, Payload, views};
use crate::process::{network, server};
use crate::scenarios::documents::document;
use crate::scenarios::payload::message;

pub(super) fn contenders() -> Vec<Contender> {
    let row = |name, run| Contender::new(name, Transport::Shm, serve, run);
    vec![
        row("ringcall-shm-view", |job| run(job, read)),
        row("ringcall-shm-view-encoded", |job| run(job, encode_and_read)),
        row("ringcall-shm-relay-view", |job| run(job, relay_view)),
        row("ringcall-shm-relay-bytes-view", |job| {
            run(job, relay_bytes_view)
        }),
        row("ringcall-shm-relay-bytes", |job| run(job, relay_bytes)),
    ]
}

#[ringcall::service(codec = Prost)]
trait Views {
    async fn read(&self, document: View<Document>) -> Result<View<Document>, Status> {
        black_box(digest(document.get()));
        Ok(document)
    }

    async fn relay_view(&self, document: View<Document>) -> Result<View<Document>, Status> {
        Ok(document)
    }

    async fn relay_bytes_view(&self, payload: View<Payload>) -> Result<View<Payload>, Status> {
        Ok(payload)
    }

    async fn relay_bytes(&self, payload: Payload) -> Result<Payload, Status> {
        Ok(payload)
    }
}

impl Views for () {}

fn serve(job: &Job) -> Result<()> {
    job.block_on(async {
        let address = format!("shm://{}", network::any_port(job)?);
        let builder = builder(job)?.add_service(ViewsServer::new(()));
        let server = builder.bind(address).await?;
        server::announce(server.local_addr());
        Ok(server.serve().await?)
    })
}

/// What a row's calls are made of.
struct Caller {
    stub: ViewsClient,
    document: Document,
    view: View<Document>,
    digest: u64,
    /// One `bytes` field, as long as the document.
    payload: Payload,
    payload_view: View<Payload>,
}

impl Caller {
    async fn read(&self, request: View<Document>) -> Result<bool> {
        Ok(digest(self.stub.read(request).await?.get()) == self.digest)
    }
}

async fn read(caller: &Caller) -> Result<bool> {
    caller.read(caller.view.clone()).await
}

async fn encode_and_read(caller: &Caller) -> Result<bool> {
    caller.read(View::new(&caller.document)).await
}

async fn relay_view(Caller { stub, view, .. }: &Caller) -> Result<bool> {
    Ok(stub.relay_view(view.clone()).await?.encoded_len() == view.encoded_len())
}

async fn relay_bytes_view(caller: &Caller) -> Result<bool> {
    let reply = caller.stub.relay_bytes_view(caller.payload_view.clone());
    Ok(reply.await?.get().data().len() == caller.payload.data.len())
}

async fn relay_bytes(Caller { stub, payload, .. }: &Caller) -> Result<bool> {
    Ok(stub.relay_bytes(payload.clone()).await?.data.len() == payload.data.len())
}

/// Times `call`, which says whether its reply was right.
fn run(job: &Job, call: impl AsyncFn(&Caller) -> Result<bool>) -> Result<Round> {
    job.block_on(async {
        let server = server::Server::start(job)?;
        let document = document(job.load.scenario, 1);
        let view = View::new(&document);
        let data = message(view.encoded_len());
        let payload = Payload { data };
        let caller = Caller {
            stub: ViewsClient::connect(&server.address).await?,
            digest: digest(view.get()),
            payload_view: View::new(&payload),
            document,
            view,
            payload,
        };
        let start = Instant::now() + job.warm_up();
        let mut latencies = Vec::new();
        loop {
            let began = Instant::now();
            if began >= start + job.length && !latencies.is_empty() {
                return Ok(Round::timed(&latencies));
            }
            ensure!(call(&caller).await?, "a reply differs from its request");
            latencies.extend((began >= start).then_some(began.elapsed()));
        }
    })
}

/// A sum over every field.
fn digest(document: &views::Document<'_>) -> u64 {
    let entries = document.entries();
    let entries = entries.map(|entry| {
        sum([
            entry.id(),
            text(entry.key()),
            entry.score().to_bits().into(),
        ])
    });
    sum(entries.chain(document.order().map(order)))
}

fn order(order: &views::Order<'_>) -> u64 {
    let item = |item: &views::Item<'_>| {
        sum([
            text(item.article()),
            item.count().into(),
            item.cents() as u64,
            item.in_stock().into(),
        ])
    };
    sum([
        order.id(),
        text(order.reference()),
        order.state() as u64,
        order.created() as u64,
        order.shipped().unwrap_or(0) as u64,
        order.total().to_bits(),
        order.discount().to_bits().into(),
        order.gift().into(),
        text(order.signature()),
        sum(order.tags().map(text)),
        sum(order.warehouses().map(u64::from)),
        sum(order
            .labels()
            .iter()
            .map(|(key, value)| text(key) + text(value))),
        order.customer().map_or(0, customer),
        sum(order.items().map(item)),
        order.priority() as u64,
        order.trace(),
    ])
}

fn customer(customer: &views::Customer<'_>) -> u64 {
    let place = |place: &views::Place<'_>| {
        let words = text(place.street()) + text(place.city()) + text(place.country());
        sum([
            words,
            place.postcode().into(),
            place.latitude().to_bits(),
            place.longitude().to_bits(),
        ])
    };
    sum([
        customer.id(),
        text(customer.name()) + text(customer.email()),
        customer.verified().into(),
        customer.orders().into(),
        customer.place().map_or(0, place),
    ])
}

/// Its length and its last byte.
fn text(text: impl AsRef<[u8]>) -> u64 {
    let bytes = text.as_ref();
    bytes.len() as u64 + u64::from(bytes.last().copied().unwrap_or(0))
}

fn sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::wrapping_add)
}
