//! The time that ringcall itself spends on an RDMA call, on a model of a NIC that costs nothing.
//!
//! The model joins two threads, so this row has one process. It counts the time of both sides, and
//! leaves out their waits for each other. What is left of the model's own cost is not taken off:
//! `floor-rdma-model` shows it.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use ringcall::RdmaModel;

use super::client::AnyStub;
use super::server;
use crate::contenders::contender::Contender;
use crate::figures::{Round, combine};
use crate::job::load::Extra;
use crate::job::{Job, Side, Transport};
use crate::process::launch;
use crate::process::server::serve_nothing;
use crate::scenarios::clients::Client;
use crate::scenarios::payload::{check, message};

/// The calls between two readings of the model's clock.
const BATCH: u32 = 1000;

pub(super) fn contenders() -> [Contender; 2] {
    [
        Contender::new("ringcall-rdma-model", Transport::Rdma, serve_nothing, run),
        Contender::new("floor-rdma-model", Transport::Rdma, serve_nothing, floor),
    ]
}

fn run(job: &Job) -> Result<Round> {
    let model = Arc::new(RdmaModel::new());
    let (builder, serving) = (server::builder(job)?, job.clone());
    let (near, far) = (model.clone(), model.clone());
    // It ends with the process.
    std::thread::spawn(move || {
        launch::enter(&serving, Side::Server)?;
        serving.block_on(async { Ok(far.serve(builder.bind("127.0.0.1:0").await?).await?) })
    });
    let (length, request) = (job.warm_up() + job.length, message(job.load.size));
    let calls = async move {
        let mut stub = AnyStub::Proto(near.connect()?.into(), Extra::Nothing);
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < length {
            let before = model.busy();
            for _ in 0..BATCH {
                check(&request, &stub.echo(request.clone()).await?)?;
            }
            times.push((model.busy() - before).as_nanos() as f64 / f64::from(BATCH));
        }
        anyhow::Ok(times)
    };
    let times = job.block_on(async { tokio::spawn(calls).await? })?;
    Ok(median(job, times))
}

fn median(job: &Job, times: Vec<f64>) -> Round {
    let figure = job.load.figure();
    Round::default().with(figure, combine(figure, times))
}

fn floor(job: &Job) -> Result<Round> {
    let batch = |_| RdmaModel::floor(BATCH).as_nanos() as f64 / f64::from(BATCH);
    let times = (0..21).map(batch).collect();
    Ok(median(job, times))
}
