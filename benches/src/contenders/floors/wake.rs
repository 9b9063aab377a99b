//! The floor of sleeping: a bare tokio socket or a pair of pipes, with no framing, which both ends wait on in `epoll`.
//! With neither, it is the floor of the open loop's generator, whose calls then do nothing.

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use rustix::fs::{CWD, Mode, mkfifoat};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Join};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;
use tokio_util::either::Either;

use crate::contenders::contender::Contender;
use crate::contenders::sockets::{self, Socket};
use crate::job::{Job, Transport};
use crate::process::server::{self, serve_nothing};
use crate::scenarios::clients::Client;
use crate::scenarios::run;

pub(super) fn contenders() -> Vec<Contender> {
    vec![
        Contender::new("floor-wake-pipe", Transport::Shm, serve_pipes, run::<Bare>),
        Contender::new("floor-wake-unix", Transport::Unix, serve, run::<Bare>),
        Contender::new("floor-wake-tcp", Transport::Tcp, serve, run::<Bare>),
        Contender::new("floor-pacer", Transport::Shm, serve_nothing, run::<Bare>),
    ]
}

type Pipes = Join<pipe::Receiver, pipe::Sender>;

fn pipes(job: &Job, from: &str, to: &str) -> Result<Pipes> {
    let mut options = pipe::OpenOptions::new();
    // An end that is open both ways does not wait for the other.
    options.read_write(true);
    let receiver = options.open_receiver(job.scratch.join(from))?;
    let sender = options.open_sender(job.scratch.join(to))?;
    Ok(tokio::io::join(receiver, sender))
}

async fn reflect(stream: impl AsyncRead + AsyncWrite) -> Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    tokio::io::copy(&mut reader, &mut writer).await?;
    Ok(())
}

fn serve(job: &Job) -> Result<()> {
    sockets::serve(job, reflect)
}

fn serve_pipes(job: &Job) -> Result<()> {
    job.block_on(async {
        for name in ["requests", "replies"] {
            mkfifoat(CWD, job.scratch.join(name), Mode::RUSR | Mode::WUSR)?;
        }
        let pipes = pipes(job, "requests", "replies")?;
        server::announce("pipes");
        tokio::spawn(reflect(pipes)).await?
    })
}

/// Carries one call at a time.
#[derive(Clone)]
struct Bare(Option<Arc<Mutex<Either<Socket, Pipes>>>>);

impl Client for Bare {
    async fn connect(job: &Job, address: &str) -> Result<Self> {
        let stream = match address {
            "" => return Ok(Self(None)),
            "pipes" => Either::Right(pipes(job, "replies", "requests")?),
            _ => Either::Left(sockets::connect(job, address).await?),
        };
        Ok(Self(Some(Arc::new(stream.into()))))
    }

    async fn echo(&mut self, data: Bytes) -> Result<Bytes> {
        let Some(socket) = &self.0 else {
            return Ok(data);
        };
        // A read that leaves room tells tokio that the socket is empty, which saves the next.
        let (mut socket, mut reply) = (socket.lock().await, Vec::with_capacity(data.len() + 1));
        socket.write_all(&data).await?;
        while reply.len() < data.len() && socket.read_buf(&mut reply).await? > 0 {}
        Ok(reply.into())
    }
}
