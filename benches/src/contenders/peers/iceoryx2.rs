//! iceoryx2's request-response, set up like its own benchmark: the single-threaded `ipc` service,
//! both ends busy-polling, loaned samples, and no more ports or buffers than are used.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use iceoryx2::pending_response::PendingResponse;
use iceoryx2::port::client;
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::request_response;

use crate::contenders::contender::Contender;
use crate::job::load::Scenario;
use crate::job::{Job, Transport};
use crate::process::server;
use crate::scenarios;
use crate::scenarios::clients::{PollingClient, ZeroCopyClient};

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    vec![
        Contender::new("iceoryx2-shm", Transport::Shm, serve, scenarios::polled::<Client>),
        Contender::new("iceoryx2-shm-loaned", Transport::Shm, serve, scenarios::pooled::<Client>),
    ]
}

type Ports = request_response::PortFactory<ipc::Service, [u8], (), [u8], ()>;
type Port = client::Client<ipc::Service, [u8], (), [u8], ()>;
type Pending = PendingResponse<ipc::Service, [u8], (), [u8], ()>;

fn open(job: &Job) -> Result<Ports> {
    set_log_level(LogLevel::Error);
    // Files go into the scratch folder and segments take its name, so all are removed with it.
    let name = job
        .scratch
        .file_name()
        .context("the scratch folder has no name")?;
    let mut config = Config::default();
    config.global.prefix = FileName::new(name.as_encoded_bytes())?;
    config
        .global
        .set_root_path(&Path::new(job.scratch.as_os_str().as_encoded_bytes())?);
    let node = NodeBuilder::new()
        .config(&config)
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create::<ipc::Service>()?;
    Ok(node
        .service_builder(&"echo".try_into()?)
        .request_response::<[u8], [u8]>()
        .max_servers(1)
        .max_clients(1)
        .max_active_requests_per_client(job.load.in_flight)
        .max_response_buffer_size(1)
        .max_borrowed_responses_per_pending_response(1)
        .open_or_create()?)
}

fn serve(job: &Job) -> Result<()> {
    let ports = open(job)?;
    let port = ports
        .server_builder()
        .initial_max_slice_len(job.load.size)
        .create()?;
    server::announce("");
    loop {
        if let Some(request) = port.receive()? {
            let answer = match job.load.scenario {
                Scenario::WriteAndRead => &scenarios::sum(request.payload()).to_le_bytes(),
                _ => request.payload(),
            };
            let reply = request.loan_slice_uninit(answer.len())?;
            reply.write_from_slice(answer).send()?;
        }
    }
}

struct Client {
    pending: VecDeque<Pending>,
    port: Port,
}

impl ZeroCopyClient for Client {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        PollingClient::connect(job, address)
    }

    async fn sum(&mut self, source: &[u8]) -> Result<u64> {
        self.send(source)?;
        let mut sum = 0;
        self.receive(|reply| {
            sum = scenarios::sum(reply);
            Ok(())
        })?;
        Ok(sum)
    }
}

impl PollingClient for Client {
    fn connect(job: &Job, _: &str) -> Result<Self> {
        let port = open(job)?
            .client_builder()
            .initial_max_slice_len(job.load.size)
            .create()?;
        Ok(Self {
            pending: VecDeque::new(),
            port,
        })
    }

    fn send(&mut self, request: &[u8]) -> Result<()> {
        let sample = self.port.loan_slice_uninit(request.len())?;
        self.pending
            .push_back(sample.write_from_slice(request).send()?);
        Ok(())
    }

    fn receive(&mut self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let pending = self.pending.pop_front().context("no call is in flight")?;
        loop {
            if let Some(reply) = pending.receive()? {
                return read(reply.payload());
            }
        }
    }
}
