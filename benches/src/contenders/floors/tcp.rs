//! The floor of TCP: a non-blocking socket that both ends spin on, with no framing.
//!
//! Like any RPC server, this one has a whole request before it replies. With several calls in
//! flight, those that are ready together share a system call.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Result, bail};

use crate::contenders::contender::Contender;
use crate::job::{Job, Transport};
use crate::process::{network, server};
use crate::scenarios;
use crate::scenarios::clients::PollingClient;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    let floor = Contender::new("floor-tcp", Transport::Tcp, serve, scenarios::polled::<Client>);
    // With no framing, the least that can be noticed is a byte.
    vec![floor.varied(|load| load.size = load.size.max(1))]
}

/// The most that one call writes. Given a whole 1 MiB message at once, the echo takes half as long
/// again.
const PIECE: usize = 256 << 10;

struct Socket {
    stream: TcpStream,
    size: usize,
    /// Has room for every call in flight. The bytes in `taken..filled` are yet to be taken.
    input: Vec<u8>,
    taken: usize,
    filled: usize,
}

impl Socket {
    fn new(job: &Job, stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let size = job.load.size;
        Ok(Self {
            stream,
            size,
            input: vec![0; size * job.load.in_flight],
            taken: 0,
            filled: 0,
        })
    }

    fn has_message(&self) -> bool {
        self.filled - self.taken >= self.size
    }

    fn try_read(&mut self) -> Result<()> {
        if self.taken > 0 {
            self.input.copy_within(self.taken..self.filled, 0);
            self.filled -= std::mem::take(&mut self.taken);
        }
        self.filled += moved(self.stream.read(&mut self.input[self.filled..]))?;
        Ok(())
    }
}

fn write_all(mut stream: &TcpStream, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        let piece = &bytes[..bytes.len().min(PIECE)];
        bytes = &bytes[moved(stream.write(piece))?..];
    }
    Ok(())
}

/// The bytes that a non-blocking read or write moved.
fn moved(result: io::Result<usize>) -> Result<usize> {
    match result {
        Ok(0) => bail!("the connection was closed"),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => Ok(result?),
    }
}

fn serve(job: &Job) -> Result<()> {
    let listener = TcpListener::bind(network::any_port(job)?)?;
    server::announce(listener.local_addr()?);
    let mut socket = Socket::new(job, listener.accept()?.0)?;
    loop {
        socket.try_read()?;
        socket.taken = socket.filled - socket.filled % socket.size;
        (0..socket.taken / socket.size).for_each(|_| job.load.handler.compute());
        write_all(&socket.stream, &socket.input[..socket.taken])?;
    }
}

struct Client {
    socket: Socket,
    lone: bool,
    output: Vec<u8>,
}

impl PollingClient for Client {
    fn connect(job: &Job, address: &str) -> Result<Self> {
        Ok(Self {
            socket: Socket::new(job, TcpStream::connect(address)?)?,
            lone: job.load.in_flight == 1,
            output: Vec::new(),
        })
    }

    fn send(&mut self, request: &[u8]) -> Result<()> {
        if self.lone {
            return write_all(&self.socket.stream, request);
        }
        self.output.extend_from_slice(request);
        Ok(())
    }

    fn receive(&mut self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let socket = &mut self.socket;
        while !socket.has_message() {
            if !self.output.is_empty() {
                self.output
                    .drain(..moved(socket.stream.write(&self.output))?);
            }
            socket.try_read()?;
        }
        socket.taken += socket.size;
        read(&socket.input[socket.taken - socket.size..socket.taken])
    }
}
