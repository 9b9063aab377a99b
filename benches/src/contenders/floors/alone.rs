//! The floors that need no second process: one copy of a payload, and the work that a codec does
//! for an echo, which is to encode and decode a message twice.

use anyhow::{Result, anyhow};
use ringcall::PayloadWriter;
use ringcall::codec::{Decode, Encode, MessagePack};
use ringcall::prost::Message;
use ringcall::rkyv::{self, rancor};

use crate::contenders::contender::Contender;
use crate::figures::Round;
use crate::job::{Job, Transport};
use crate::pb::Document;
use crate::process::server::serve_nothing;
use crate::scenarios::clients::PollingClient;
use crate::scenarios::documents::Documents;
use crate::scenarios::polled;

pub(super) fn contenders() -> Vec<Contender> {
    let floor = |name, run| Contender::new(name, Transport::Shm, serve_nothing, run);
    vec![
        floor("floor-copy", polled::<Copier>),
        floor("floor-prost", prost),
        floor("floor-rmp-serde", rmp),
        floor("floor-msgpack", msgpack),
        #[cfg(feature = "peers")]
        floor("floor-bincode", bincode),
        floor("floor-rkyv", archive),
    ]
}

struct Copier(Vec<u8>);

impl PollingClient for Copier {
    fn connect(job: &Job, _: &str) -> Result<Self> {
        anyhow::ensure!(job.load.in_flight == 1, "it copies one call at a time");
        Ok(Self(vec![0; job.load.size]))
    }

    fn send(&mut self, request: &[u8]) -> Result<()> {
        self.0.copy_from_slice(request);
        Ok(())
    }

    fn receive(&mut self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        read(&self.0)
    }
}

fn time(job: &Job, mut one_way: impl FnMut(Document) -> Result<Document>) -> Result<Round> {
    let mut documents = Documents::new(job.load.scenario, job.warm_up(), job.length);
    while let Some(request) = documents.begin() {
        let received = one_way(request)?;
        documents.end(one_way(received)?)?;
    }
    Ok(Round::timed(&documents.latencies))
}

fn prost(job: &Job) -> Result<Round> {
    let mut bytes = Vec::new();
    time(job, |document| {
        bytes.clear();
        document.encode(&mut bytes)?;
        Ok(Document::decode(&bytes[..])?)
    })
}

fn rmp(job: &Job) -> Result<Round> {
    let mut bytes = Vec::new();
    time(job, |document| {
        bytes.clear();
        rmp_serde::encode::write_named(&mut bytes, &document)?;
        Ok(rmp_serde::from_slice(&bytes)?)
    })
}

/// ringcall's own MessagePack, so that the floor is the quicker of two.
fn msgpack(job: &Job) -> Result<Round> {
    time(job, |document| {
        let mut writer = PayloadWriter::new();
        MessagePack::encode(&document, &mut writer).map_err(|error| anyhow!(error))?;
        MessagePack::decode(&mut writer.finish()).map_err(|error| anyhow!(error))
    })
}

/// tarpc's codec, which writes no names.
#[cfg(feature = "peers")]
fn bincode(job: &Job) -> Result<Round> {
    let mut bytes = Vec::new();
    time(job, |document| {
        bytes.clear();
        bincode::serialize_into(&mut bytes, &document)?;
        Ok(bincode::deserialize(&bytes)?)
    })
}

fn archive(job: &Job) -> Result<Round> {
    let mut bytes = rkyv::util::AlignedVec::<16>::new();
    time(job, |document| {
        bytes.clear();
        rkyv::api::high::to_bytes_in::<_, rancor::Error>(&document, &mut bytes)?;
        Ok(rkyv::from_bytes::<_, rancor::Error>(&bytes)?)
    })
}
