//! ringcall's echo as the only method of a service, and as the last of 200 that have all been used.

use anyhow::Result;
use bytes::Bytes;
use ringcall::{Server, Service, Status};

use crate::contenders::contender::Contender;
use crate::job::{Job, Transport};
use crate::process::{network, server};
use crate::scenarios::clients::Client;
use crate::scenarios::only_echo;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    vec![
        Contender::new("ringcall-shm-1-method", Transport::Shm, |job| serve(job, NarrowServer::new(())), only_echo::<NarrowClient>),
        Contender::new("ringcall-shm-200-methods", Transport::Shm, |job| serve(job, WideServer::new(())), only_echo::<WideClient>),
    ]
}

/// Defines a service of echoes, whose client calls each once and then only `echo`.
macro_rules! echoes {
    ($service:ident $client:ident $($other:ident)*) => {
        #[ringcall::service]
        trait $service {
            $(async fn $other(&self, data: Bytes) -> Result<Bytes, Status> {
                Ok(data)
            })*

            async fn echo(&self, data: Bytes) -> Result<Bytes, Status> {
                Ok(data)
            }
        }

        impl $service for () {}

        impl Client for $client {
            async fn connect(_: &Job, address: &str) -> Result<Self> {
                let client = $client::connect(address).await?;
                let stubs: &[fn(&Self, Bytes) -> ringcall::Call<'_, Bytes>] = &[$(Self::$other),*];
                for stub in stubs {
                    stub(&client, Bytes::new()).await?;
                }
                Ok(client)
            }

            async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
                Ok($client::echo(self, data).await?)
            }
        }
    };
}

echoes!(Narrow NarrowClient);
include!(concat!(env!("OUT_DIR"), "/peers/wide.rs"));

#[tokio::main(flavor = "current_thread")]
async fn serve(job: &Job, service: impl Service) -> Result<()> {
    let server = Server::builder()
        .add_service(service)
        .bind(network::any_port(job)?)
        .await?;
    server::announce(server.local_addr().over(ringcall::Transport::SharedMemory));
    Ok(server.serve().await?)
}
