//! ringcall's stubs behind one type, so that the scenarios are compiled once for all of them.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use ringcall::metadata::AsciiMetadataValue;
use ringcall::{
    Call, Certificate, Channel, ClientTlsConfig, Code, RdmaOptions, Response, Streaming,
};

use super::restart;
use super::server::{ArchivesClient, PlainClient, figures};
use super::settings::configure;
use crate::contenders::tls;
use crate::figures::Figures;
use crate::job::Job;
use crate::job::load::{Extra, Scenario, Stub};
use crate::pb::bench_client::BenchClient;
use crate::pb::sink_client::SinkClient;
use crate::pb::{Document, Payload};
use crate::process::network;
use crate::scenarios::clients::{
    Client, METADATA, Replies, Requests, TOKEN, ZeroCopyClient, payloads,
};

const DEADLINE: Duration = Duration::from_secs(5);

async fn connect(job: &Job, address: &str) -> Result<Channel> {
    let balanced = job.load.extra.has(Extra::Balanced);
    let builder = match balanced {
        true => Channel::balanced(address.split(' ')),
        false => Channel::builder(address),
    };
    let mut builder = configure!(builder, job.load);
    if job.load.extra.has(Extra::Token) {
        // A real token is read at run time, so it is not a static string.
        let token: AsciiMetadataValue = TOKEN.1.parse()?;
        builder = builder.interceptor(move |mut request| {
            request.metadata_mut().insert(TOKEN.0, token.clone());
            Ok(request)
        });
    }
    if job.load.extra == Extra::Tls {
        let trusted = Certificate::from_pem(tls::certificate(job)?);
        let config = ClientTlsConfig::new().ca_certificate(trusted);
        builder = builder.tls_config(config.domain_name(tls::NAME))?;
    }
    if let Some(device) = network::client_device(job)? {
        builder = builder.rdma(RdmaOptions::new().local_address(device)?);
    }
    let channel = builder.connect().await?;
    while balanced && channel.peers().len() < 2 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    if job.load.extra.has(Extra::Reconnected) {
        restart::reconnect(&channel, 2).await?;
    }
    Ok(channel)
}

#[derive(Clone)]
pub(super) enum AnyStub {
    Proto(BenchClient, Extra),
    Trait(PlainClient),
    Rkyv(ArchivesClient),
}

impl AnyStub {
    fn channel(&self) -> &Channel {
        match self {
            Self::Proto(stub, _) => stub.as_ref(),
            Self::Trait(stub) => stub.as_ref(),
            Self::Rkyv(stub) => stub.as_ref(),
        }
    }

    fn proto(&self) -> Result<&BenchClient> {
        match self {
            Self::Proto(stub, _) => Ok(stub),
            _ => anyhow::bail!("this stub lacks that method"),
        }
    }

    fn plain(&self) -> PlainClient {
        self.channel().clone().into()
    }
}

fn replies(response: Response<Streaming<Payload>>) -> Replies {
    let replies = response.into_inner().map_ok(|reply| reply.data);
    replies.err_into().boxed()
}

impl Client for AnyStub {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        let channel = connect(job, address).await?;
        Ok(match job.load.stub {
            Stub::Proto => Self::Proto(channel.into(), job.load.extra),
            Stub::Trait => Self::Trait(channel.into()),
            Stub::Rkyv => Self::Rkyv(channel.into()),
        })
    }

    async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
        let [first, second] = METADATA;
        let call = match self {
            Self::Trait(stub) => return Ok(stub.echo(data).await?),
            Self::Rkyv(stub) => return Ok(stub.echo(data).await?),
            Self::Proto(stub, extra) if extra.has(Extra::Deadline) => {
                stub.echo(Payload { data }).timeout(DEADLINE)
            }
            Self::Proto(stub, Extra::Metadata) => stub
                .echo(Payload { data })
                .metadata(first.0, first.1)
                .metadata(second.0, second.1),
            Self::Proto(stub, _) => {
                return Ok(stub.echo(Payload { data }).await?.into_inner().data);
            }
        };
        Ok(call.await?.into_inner().data)
    }

    async fn work(&mut self, data: Bytes, timeout: Option<Duration>) -> Result<Option<Bytes>> {
        let call = self.proto()?.work(Payload { data });
        match timeout.into_iter().fold(call, Call::timeout).await {
            Err(status)
                if matches!(
                    status.code(),
                    Code::ResourceExhausted | Code::DeadlineExceeded
                ) =>
            {
                Ok(None)
            }
            reply => Ok(Some(reply?.into_inner().data)),
        }
    }

    async fn hang(&mut self, data: Bytes) -> Result<Bytes> {
        let call = self.proto()?.hang(Payload { data });
        Ok(call.await?.into_inner().data)
    }

    async fn repeat(&mut self, data: Bytes) -> Result<Replies> {
        Ok(match self {
            Self::Trait(stub) => stub.repeat(data).await?.err_into().boxed(),
            _ => replies(self.proto()?.repeat(Payload { data }).await?),
        })
    }

    async fn total(&mut self, requests: Requests) -> Result<u64> {
        Ok(match self {
            Self::Trait(stub) => stub.total(streaming(requests)).await?,
            _ => {
                self.proto()?
                    .total(payloads(requests))
                    .await?
                    .get_ref()
                    .value
            }
        })
    }

    async fn chat(&mut self, requests: Requests) -> Result<Replies> {
        Ok(match self {
            Self::Trait(stub) => stub.chat(streaming(requests)).await?.err_into().boxed(),
            _ => replies(self.proto()?.chat(payloads(requests)).await?),
        })
    }

    async fn mirror(&mut self, document: Document) -> Result<Document> {
        Ok(match self {
            Self::Proto(stub, _) => stub.mirror(document).await?.into_inner(),
            Self::Trait(stub) => stub.mirror(document).await?,
            Self::Rkyv(stub) => stub.mirror(document).await?,
        })
    }

    async fn lateness(&mut self, length: Duration, other_core: usize) -> Result<Figures> {
        Ok(self.plain().lateness(length, other_core).await?)
    }

    async fn counters(&mut self) -> Result<Figures> {
        let balanced = matches!(self, Self::Proto(_, extra) if extra.has(Extra::Balanced));
        if balanced || self.channel().peer().is_none_or(|peer| peer.is_grpc()) {
            return Ok(Figures::new());
        }
        let mut both = figures("client", self.channel().counters());
        both.extend(self.plain().counters().await?);
        Ok(both)
    }
}

fn streaming(requests: Requests) -> Streaming<Bytes> {
    Streaming::new(requests.map(Ok))
}

pub(super) struct Pooled {
    sink: SinkClient,
    /// A pooled buffer of the job's size, which has been written.
    full: Bytes,
}

impl ZeroCopyClient for Pooled {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        let channel = connect(job, address).await?;
        let full = channel.alloc(job.load.size)?.freeze();
        let sink = channel.into();
        Ok(Self { sink, full })
    }

    async fn hand_over(&mut self, size: usize) -> Result<u64> {
        let _next = self.sink.as_ref().pool().alloc_empty(size)?.freeze();
        let data = self.full.clone();
        Ok(self.sink.take(Payload { data }).await?.get_ref().value)
    }

    async fn sum(&mut self, source: &[u8]) -> Result<u64> {
        let mut buffer = self.sink.as_ref().pool().alloc_empty(source.len())?;
        bytes::BufMut::put_slice(&mut buffer, source);
        let data = buffer.freeze();
        Ok(self.sink.sum(Payload { data }).await?.get_ref().value)
    }
}
