//! The same handlers behind a `.proto` service, and behind traits with each of the other codecs.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, TryStreamExt, stream};
use ringcall::{
    Context, Counters, Identity, Request, Response, Server, ServerBuilder, ServerTlsConfig, Status,
    Streaming,
};

use super::restart;
use super::settings::configure;
use crate::contenders::tls;
use crate::figures::Figures;
use crate::job::Job;
use crate::job::load::{BLOCK, Blocking, Extra, Load, Scenario};
use crate::pb::bench_server::{Bench, BenchServer};
use crate::pb::sink_server::{Sink, SinkServer};
use crate::pb::{Digest, Document, Payload};
use crate::process::{network, server};
use crate::scenarios;
use crate::scenarios::clients::{METADATA, TOKEN};

#[ringcall::service]
pub(super) trait Plain {
    async fn echo(&self, data: Bytes) -> Result<Bytes, Status>;
    async fn repeat(&self, data: Bytes) -> Result<Streaming<Bytes>, Status>;
    async fn total(&self, requests: Streaming<Bytes>) -> Result<u64, Status>;
    async fn chat(&self, requests: Streaming<Bytes>) -> Result<Streaming<Bytes>, Status>;
    async fn mirror(&self, document: Document) -> Result<Document, Status>;
    /// The counters of the server's end of the connection.
    async fn counters(&self, cx: &Context) -> Result<Figures, Status>;
    async fn lateness(&self, length: Duration, other_core: usize) -> Result<Figures, Status>;
}

#[ringcall::service(codec = Rkyv)]
pub(super) trait Archives {
    async fn echo(&self, data: Bytes) -> Result<Bytes, Status> {
        Ok(data)
    }

    async fn mirror(&self, document: Document) -> Result<Document, Status> {
        Ok(document)
    }
}

struct Handler(Load);

impl Archives for Handler {}

impl Plain for Handler {
    async fn echo(&self, data: Bytes) -> Result<Bytes, Status> {
        self.0.handler.work().await;
        Ok(data)
    }

    async fn repeat(&self, data: Bytes) -> Result<Streaming<Bytes>, Status> {
        Ok(Streaming::iter(std::iter::repeat(data)))
    }

    async fn total(&self, requests: Streaming<Bytes>) -> Result<u64, Status> {
        scenarios::total(requests).await
    }

    async fn chat(&self, requests: Streaming<Bytes>) -> Result<Streaming<Bytes>, Status> {
        Ok(requests)
    }

    async fn mirror(&self, document: Document) -> Result<Document, Status> {
        Ok(document)
    }

    async fn counters(&self, cx: &Context) -> Result<Figures, Status> {
        let counters = cx
            .counters()
            .ok_or_else(|| Status::internal("no counters"))?;
        let mut figures = figures("server", counters);
        figures.extend(self.0.handler.counters());
        Ok(figures)
    }

    async fn lateness(&self, length: Duration, other_core: usize) -> Result<Figures, Status> {
        let figures = scenarios::lateness(length, other_core).await;
        figures.map_err(|error| Status::internal(error.to_string()))
    }
}

type Reply<T> = Result<Response<T>, Status>;

impl Bench for Handler {
    type RepeatStream = stream::Repeat<Result<Payload, Status>>;
    type ChatStream = Streaming<Payload>;

    async fn echo(&self, request: Request<Payload>) -> Reply<Payload> {
        if self.0.extra == Extra::Metadata && !request.metadata().contains_key(METADATA[0].0) {
            return Err(Status::invalid_argument("no metadata"));
        }
        self.0.handler.work().await;
        Ok(Response::new(request.into_inner()))
    }

    async fn work(&self, request: Request<Payload>) -> Reply<Payload> {
        let block = || std::thread::sleep(BLOCK);
        match self.0.scenario {
            Scenario::BesideBlocked(_) if request.get_ref().data.is_empty() => {}
            Scenario::BesideBlocked(Blocking::Sleep) => block(),
            Scenario::BesideBlocked(Blocking::InPlace) => tokio::task::block_in_place(block),
            _ => {}
        }
        let data = scenarios::work(self.0.scenario, request.into_inner().data);
        Ok(Response::new(Payload { data }))
    }

    async fn hang(&self, _: Request<Payload>) -> Reply<Payload> {
        pending().await
    }

    async fn repeat(&self, request: Request<Payload>) -> Reply<Self::RepeatStream> {
        Ok(Response::new(stream::repeat(Ok(request.into_inner()))))
    }

    async fn total(&self, requests: Request<Streaming<Payload>>) -> Reply<Digest> {
        let value = scenarios::total(requests.into_inner().map_ok(|each| each.data)).await?;
        Ok(Response::new(Digest { value }))
    }

    async fn chat(&self, requests: Request<Streaming<Payload>>) -> Reply<Self::ChatStream> {
        Ok(Response::new(requests.into_inner()))
    }

    async fn mirror(&self, request: Request<Document>) -> Reply<Document> {
        Ok(Response::new(request.into_inner()))
    }
}

impl Sink for Handler {
    async fn take(&self, request: Request<Payload>) -> Reply<Digest> {
        let value = request.get_ref().data.len() as u64;
        Ok(Response::new(Digest { value }))
    }

    async fn sum(&self, request: Request<Payload>) -> Reply<Digest> {
        let value = scenarios::sum(&request.get_ref().data);
        Ok(Response::new(Digest { value }))
    }
}

pub(super) fn figures(side: &str, counters: Counters) -> Figures {
    let named = [
        ("packets", counters.packets),
        ("doorbells", counters.doorbells),
        ("inline_sends", counters.inline_sends),
        ("signalled_sends", counters.signalled_sends),
        ("parks", counters.parks),
        ("bytes_copied", counters.bytes_copied),
        ("pinned_bytes", counters.pinned_bytes),
    ];
    named
        .map(|(name, count)| (format!("{side}_{name}"), count as f64))
        .into()
}

pub(super) fn builder(job: &Job) -> Result<ServerBuilder> {
    let mut builder = configure!(Server::builder(), job.load);
    if job.load.extra.has(Extra::Token) {
        builder = builder.interceptor(|request| match request.metadata().get(TOKEN.0) {
            Some(token) if token.as_bytes() == TOKEN.1.as_bytes() => Ok(request),
            _ => Err(Status::unauthenticated("the token is missing or wrong")),
        });
    }
    if job.load.extra == Extra::Tls {
        let (certificate, key) = tls::issue(job)?;
        let identity = Identity::from_pem(certificate, key);
        builder = builder.tls_config(ServerTlsConfig::new().identity(identity))?;
    }
    Ok(builder
        .add_service(BenchServer::new(Handler(job.load)))
        .add_service(SinkServer::new(Handler(job.load)))
        .add_service(PlainServer::new(Handler(job.load)))
        .add_service(ArchivesServer::new(Handler(job.load))))
}

pub(super) fn serve(job: &Job) -> Result<()> {
    job.block_on(async {
        let address = network::address(job)?;
        let (mut addresses, first) = bind(job, &address).await?;
        let mut second = pending().boxed();
        if job.load.extra.has(Extra::Balanced) {
            let (address, serve) = bind(job, &address).await?;
            addresses = format!("{addresses} {address}");
            second = tokio::spawn(serve).map(|served| Ok(served??)).boxed();
        }
        server::announce(addresses);
        tokio::select! {
            served = first => Ok(served?),
            served = second => served,
        }
    })
}

/// Gives a server's address, and what runs it.
async fn bind(
    job: &Job,
    address: &str,
) -> Result<(String, BoxFuture<'static, Result<(), Status>>)> {
    if job.load.extra.has(Extra::Reconnected) {
        let (address, serve) = restart::bind([builder(job)?, builder(job)?], address).await?;
        return Ok((address, serve.boxed()));
    }
    let server = builder(job)?.bind(address).await?;
    Ok((server.local_addr().to_string(), server.serve().boxed()))
}

#[cfg(feature = "peers")]
pub(crate) fn serve_grpc(job: &Job) -> Result<()> {
    job.block_on(async {
        let builder = builder(job)?.accept_grpc(true);
        let server = builder.bind(network::any_port(job)?).await?;
        server::announce(format_args!("http://{}", server.local_addr()));
        Ok(server.serve().await?)
    })
}
