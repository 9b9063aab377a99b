//! tonic with `Bytes` fields, `TCP_NODELAY`, and large HTTP/2 windows and frames.
//!
//! Those let a large message hold up a small one, so the `-stock` variants keep tonic's own sizes.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::metadata::MetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Router, TcpIncoming};
use tonic::transport::{
    Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
};
use tonic::{Request, Response, Status, Streaming};

use self::stubs::bench_client::BenchClient;
use self::stubs::bench_server::{Bench, BenchServer};
use crate::contenders::contender::Contender;
use crate::contenders::{ringcall, tls};
use crate::job::load::{Extra, Load, Scenario};
use crate::job::{Job, Transport};
use crate::pb::{Digest, Document, Payload};
use crate::process::{network, server};
use crate::scenarios::clients::{Client, METADATA, Replies, Requests, payloads};
use crate::scenarios::{self, run};

#[allow(unreachable_pub)]
mod stubs {
    include!(concat!(env!("OUT_DIR"), "/peers/bench.rs"));
}

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    let stock = |load: &mut Load| load.extra = Extra::StockWindows;
    vec![
        Contender::new("tonic-tcp", Transport::Tcp, serve, run::<Stub>),
        Contender::new("tonic-unix", Transport::Unix, serve, run::<Stub>),
        Contender::new("tonic-tcp-stock", Transport::Tcp, serve, run::<Stub>).varied(stock),
        Contender::new("tonic-unix-stock", Transport::Unix, serve, run::<Stub>).varied(stock),
        Contender::new("tonic-into-ringcall", Transport::Tcp, ringcall::serve_grpc, run::<Stub>).varied(stock),
        Contender::new("ringcall-into-tonic", Transport::Tcp, serve, ringcall::run).varied(stock),
    ]
}

/// Gives a server or an endpoint large windows and frames. Much larger frames are slower, because
/// the two ends then overlap less of their work.
macro_rules! widen {
    ($builder:expr) => {
        $builder
            .initial_stream_window_size(16 << 20)
            .initial_connection_window_size(16 << 20)
            .max_frame_size(128 << 10)
    };
}

pub(crate) use widen;

type Interceptor = fn(Request<()>) -> Result<Request<()>, Status>;
pub(crate) type Reply<T> = Result<Response<T>, Status>;

struct Handler(Load);

#[tonic::async_trait]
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
        let data = scenarios::work(self.0.scenario, request.into_inner().data);
        Ok(Response::new(Payload { data }))
    }

    async fn hang(&self, _: Request<Payload>) -> Reply<Payload> {
        std::future::pending().await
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

fn router(job: &Job) -> Result<Router> {
    let load = job.load;
    let streams =
        matches!(load.scenario, Scenario::Overload { .. }).then_some(load.in_flight as u32);
    // Without this limit, an overloaded server spends its time on calls that it never answers.
    let mut server = Server::builder().max_concurrent_streams(streams);
    if load.extra != Extra::StockWindows {
        server = widen!(server);
    }
    if load.extra == Extra::Tls {
        let (certificate, key) = tls::issue(job)?;
        let identity = Identity::from_pem(certificate, key);
        server = server.tls_config(ServerTlsConfig::new().identity(identity))?;
    }
    let service = BenchServer::new(Handler(load)).max_decoding_message_size(usize::MAX);
    Ok(match load.extra {
        Extra::Interceptor => {
            server.add_service(InterceptedService::new(service, Ok as Interceptor))
        }
        _ => server.add_service(service),
    })
}

fn serve(job: &Job) -> Result<()> {
    job.block_on(async { listen(job, router(job)?).await })
}

/// Serves on the job's kind of socket.
pub(crate) async fn listen(job: &Job, router: Router) -> Result<()> {
    if job.transport == Transport::Unix {
        let path = job.scratch.join(format!("socket-{}", job.replica));
        let incoming = UnixListenerStream::new(UnixListener::bind(&path)?);
        server::announce(format_args!("unix://{}", path.display()));
        return Ok(router.serve_with_incoming(incoming).await?);
    }
    let bind = || {
        let incoming = TcpIncoming::bind(network::any_port(job)?)?.with_nodelay(Some(true));
        let scheme = if job.load.extra == Extra::Tls {
            "https"
        } else {
            "http"
        };
        anyhow::Ok((format!("{scheme}://{}", incoming.local_addr()?), incoming))
    };
    let (mut addresses, incoming) = bind()?;
    if job.load.extra == Extra::Balanced {
        let (address, second) = bind()?;
        addresses = format!("{addresses} {address}");
        tokio::spawn(self::router(job)?.serve_with_incoming(second));
    }
    server::announce(addresses);
    Ok(router.serve_with_incoming(incoming).await?)
}

#[derive(Clone)]
struct Stub {
    client: BenchClient<Channel>,
    intercepted: Option<BenchClient<InterceptedService<Channel, Interceptor>>>,
    extra: Extra,
}

fn replies(response: Response<Streaming<Payload>>) -> Replies {
    let replies = response.into_inner().map_ok(|reply| reply.data);
    replies.err_into().boxed()
}

fn endpoint(job: &Job, address: &str) -> Result<Endpoint> {
    let extra = job.load.extra;
    let mut endpoint = Endpoint::from_shared(address.to_owned())?.tcp_nodelay(true);
    if extra != Extra::StockWindows {
        endpoint = widen!(endpoint);
    }
    if extra == Extra::Tls {
        let trusted = Certificate::from_pem(tls::certificate(job)?);
        let config = ClientTlsConfig::new().ca_certificate(trusted);
        endpoint = endpoint.tls_config(config.domain_name(tls::NAME))?;
    }
    if let Some(keepalive) = job.load.keepalive() {
        endpoint = endpoint
            .http2_keep_alive_interval(keepalive / 2)
            .keep_alive_timeout(keepalive / 2);
    }
    Ok(endpoint)
}

impl Client for Stub {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        let extra = job.load.extra;
        let channel = if extra == Extra::Balanced {
            let endpoints = address.split(' ').map(|address| endpoint(job, address));
            Channel::balance_list(endpoints.collect::<Result<Vec<_>>>()?.into_iter())
        } else {
            endpoint(job, address)?.connect().await?
        };
        let intercept = || BenchClient::with_interceptor(channel.clone(), Ok as Interceptor);
        Ok(Self {
            intercepted: (extra == Extra::Interceptor).then(intercept),
            client: BenchClient::new(channel).max_decoding_message_size(usize::MAX),
            extra,
        })
    }

    async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
        let mut request = Request::new(Payload { data });
        if self.extra == Extra::Metadata {
            for (key, value) in METADATA {
                let value = MetadataValue::from_static(value);
                request.metadata_mut().insert(key, value);
            }
        }
        let reply = match &mut self.intercepted {
            Some(client) => client.echo(request).await,
            None => self.client.echo(request).await,
        };
        Ok(reply?.into_inner().data)
    }

    async fn work(&mut self, data: Bytes, timeout: Option<Duration>) -> Result<Option<Bytes>> {
        let mut request = Request::new(Payload { data });
        timeout.inspect(|timeout| request.set_timeout(*timeout));
        // tonic's own timer starts only once the call has a place in its channel.
        let call =
            tokio::time::timeout(timeout.unwrap_or(Duration::MAX), self.client.work(request));
        match call.await {
            Ok(Ok(reply)) => Ok(Some(reply.into_inner().data)),
            Ok(Err(status)) if timeout.is_none() => Err(status.into()),
            _ => Ok(None),
        }
    }

    async fn hang(&mut self, data: Bytes) -> Result<Bytes> {
        Ok(self.client.hang(Payload { data }).await?.into_inner().data)
    }

    async fn repeat(&mut self, data: Bytes) -> Result<Replies> {
        Ok(replies(self.client.repeat(Payload { data }).await?))
    }

    async fn total(&mut self, requests: Requests) -> Result<u64> {
        let digest = self.client.total(payloads(requests)).await?;
        Ok(digest.get_ref().value)
    }

    async fn chat(&mut self, requests: Requests) -> Result<Replies> {
        Ok(replies(self.client.chat(payloads(requests)).await?))
    }

    async fn mirror(&mut self, document: Document) -> Result<Document> {
        Ok(self.client.mirror(document).await?.into_inner())
    }
}
