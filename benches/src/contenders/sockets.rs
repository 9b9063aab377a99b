//! tokio's TCP and Unix sockets as one type, for contenders that take any byte stream.

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

use crate::job::{Job, Transport};
use crate::process::{network, server};

pub(super) type Socket = Either<TcpStream, UnixStream>;

fn without_delay(socket: TcpStream) -> Result<Socket> {
    socket.set_nodelay(true)?;
    Ok(Either::Left(socket))
}

pub(super) async fn connect(job: &Job, address: &str) -> Result<Socket> {
    match job.transport {
        Transport::Unix => Ok(Either::Right(UnixStream::connect(address).await?)),
        _ => without_delay(TcpStream::connect(address).await?),
    }
}

/// Gives each connection a task.
pub(super) fn serve<F>(job: &Job, task: impl Fn(Socket) -> F) -> Result<()>
where
    F: Future<Output: Send> + Send + 'static,
{
    job.block_on(async {
        if job.transport == Transport::Unix {
            let path = job.scratch.join("socket");
            let listener = UnixListener::bind(&path)?;
            server::announce(path.display());
            loop {
                tokio::spawn(task(Either::Right(listener.accept().await?.0)));
            }
        }
        let listener = TcpListener::bind(network::any_port(job)?).await?;
        server::announce(listener.local_addr()?);
        loop {
            tokio::spawn(task(without_delay(listener.accept().await?.0)?));
        }
    })
}
