//! A peer that speaks the wire format of rpc-core/WIRE.md by hand, and so can get it wrong.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use ringcall::prost::Message;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::{TcpStream, UnixStream};

pub(crate) const VERSION: u32 = 2;

pub(crate) const HEADERS: u8 = 1;
pub(crate) const MESSAGE: u8 = 2;
pub(crate) const RUN: u8 = 4;
pub(crate) const CHUNK: u8 = 5;
pub(crate) const LOAN: u8 = 6;
pub(crate) const WINDOW: u8 = 7;
const BIND: u8 = 9;
pub(crate) const GO_AWAY: u8 = 11;
const CLOSE: u8 = 12;
pub(crate) const BATCH: u8 = 18;
pub(crate) const ASK: u8 = 21;
pub(crate) const RELEASE: u8 = 23;
pub(crate) const CREDIT: u8 = 22;

pub(crate) const OPEN: u8 = 1;
pub(crate) const DEADLINE: u8 = 2;
pub(crate) const LAST: u8 = 4;
pub(crate) const SPLIT: u8 = 8;

const HEADER: usize = 12;

/// A frame of the method that was bound first.
pub(crate) fn frame(kind: u8, flags: u8, call: u32, body: &[u8]) -> Vec<u8> {
    let (call, len) = (call.to_le_bytes(), (body.len() as u32).to_le_bytes());
    [&[kind, flags, 0, 0][..], &call, &len, body].concat()
}

/// A frame whose body is one length.
pub(crate) fn length(kind: u8, flags: u8, call: u32, len: u64) -> Vec<u8> {
    frame(kind, flags, call, &len.to_le_bytes())
}

/// The frame that gives a method of the mirror the next number.
pub(crate) fn bind(name: &str) -> Vec<u8> {
    #[derive(Message)]
    #[prost(prost_path = "ringcall::prost")]
    struct Binding {
        #[prost(string, tag = "1")]
        service: String,
        #[prost(string, tag = "2")]
        name: String,
        #[prost(string, tag = "3")]
        codec: String,
        #[prost(bool, tag = "4")]
        streams_requests: bool,
        #[prost(bool, tag = "5")]
        streams_replies: bool,
    }
    let binding = Binding {
        service: "mirror.Mirror".into(),
        name: name.into(),
        codec: "proto".into(),
        streams_requests: matches!(name, "Absorb" | "Reflect"),
        streams_replies: matches!(name, "Produce" | "Reflect"),
    };
    frame(BIND, 0, 0, &binding.encode_to_vec())
}

pub(crate) fn hello(version: u32, body: &[u8]) -> Vec<u8> {
    let (version, len) = (version.to_le_bytes(), (body.len() as u32).to_le_bytes());
    [&b"RINGCALL"[..], &version, &len, body].concat()
}

/// The body of a proposal of `transport`, or with none of an answer that accepts. It asks for no
/// limits and no heartbeats, so that the other side's own settings are all that protect it.
pub(crate) fn terms(transport: Option<&str>) -> Vec<u8> {
    use ringcall::prost::encoding::{bytes, uint64};
    let (mut limits, mut body) = (Vec::new(), Vec::new());
    (1..=5).for_each(|tag| uint64::encode(tag, &u64::MAX, &mut limits));
    bytes::encode(1, &limits, &mut body);
    if let Some(transport) = transport {
        bytes::encode(2, &Vec::from(transport), &mut body);
    }
    body
}

/// Reads one message of the hello, and returns its version.
pub(crate) async fn read_hello(socket: &mut (impl AsyncRead + Unpin)) -> u32 {
    let magic = socket.read_u64().await.unwrap();
    assert_eq!(&magic.to_be_bytes(), b"RINGCALL");
    let version = socket.read_u32_le().await.unwrap();
    let mut body = vec![0; socket.read_u32_le().await.unwrap() as usize];
    socket.read_exact(&mut body).await.unwrap();
    version
}

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

/// The socket that a hello with the server at `address` would run on.
pub(crate) async fn socket(address: &str) -> Box<dyn Socket> {
    let socket: Box<dyn Socket> = match address.split_once("://").unwrap().1 {
        path if path.starts_with('/') => Box::new(UnixStream::connect(path).await.unwrap()),
        place => Box::new(TcpStream::connect(place).await.unwrap()),
    };
    #[cfg(feature = "tls")]
    let socket = crate::tls::suite::secure(socket).await;
    socket
}

/// Reads until the peer closes the socket or resets it.
pub(crate) async fn read_until_closed(socket: &mut (impl AsyncRead + Unpin)) -> Vec<u8> {
    let mut all = Vec::new();
    while socket.read_buf(&mut all).await.is_ok_and(|count| count > 0) {}
    all
}

/// A client that has finished the hello. It reads nothing until it is asked why it was closed.
pub(crate) enum Mock {
    Tcp(TcpStream),
    Shm(UnixStream, Rings),
}

impl Mock {
    /// Connects over TCP, or to a socket file.
    pub(crate) async fn connect(address: &str) -> Self {
        let (scheme, place) = address.split_once("://").unwrap();
        let proposal = hello(VERSION, &terms(Some(scheme)));
        if scheme == "tcp" {
            let mut socket = TcpStream::connect(place).await.unwrap();
            socket.write_all(&proposal).await.unwrap();
            read_hello(&mut socket).await;
            return Self::Tcp(socket);
        }
        let mut socket = UnixStream::connect(place).await.unwrap();
        socket.write_all(&proposal).await.unwrap();
        read_hello(&mut socket).await;
        let rings = Rings::receive(&socket).await;
        Self::Shm(socket, rings)
    }

    /// Sends a packet. It fails once the server has closed the connection.
    pub(crate) async fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        self.send_claiming(packet.len() as u32, packet).await
    }

    /// Sends a packet whose record claims to be `len` bytes long.
    pub(crate) async fn send_claiming(&mut self, len: u32, packet: &[u8]) -> io::Result<()> {
        match self {
            Self::Tcp(socket) => socket.write_all(&record(len, packet)).await,
            Self::Shm(bell, rings) => {
                while !rings.write(len, packet) {
                    bell.write_all(&[0]).await?;
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                // The server may have acted on the packet already, without waiting for the bell.
                let _ = bell.try_write(&[0]);
                Ok(())
            }
        }
    }

    /// Waits for the server to close the connection, and returns the reason that it gave.
    pub(crate) async fn closed(self) -> String {
        let mut frames = Vec::new();
        match self {
            Self::Tcp(mut socket) => {
                let records = read_until_closed(&mut socket).await;
                let mut rest = &records[..];
                while let Some((len, after)) = rest.split_first_chunk()
                    && let Some(split) = after.split_at_checked(u32::from_le_bytes(*len) as usize)
                {
                    frames.extend(split.0);
                    rest = split.1;
                }
            }
            Self::Shm(mut bell, rings) => {
                read_until_closed(&mut bell).await;
                frames = rings.first_lap_from_the_server();
            }
        }
        let mut rest = &frames[..];
        while let Some((header, after)) = rest.split_first_chunk::<HEADER>() {
            let body;
            (body, rest) = after.split_at(u32::from_le_bytes(*header.last_chunk().unwrap()) as _);
            if header[0] == CLOSE {
                return String::from_utf8_lossy(body).into();
            }
        }
        "no reason".into()
    }
}

/// A packet as TCP carries it.
pub(crate) fn record(len: u32, packet: &[u8]) -> Vec<u8> {
    [&len.to_le_bytes(), packet].concat()
}

/// A connection's segment, reached through its descriptor.
pub(crate) struct Rings {
    pub(crate) segment: File,
    position: u64,
}

impl Rings {
    const SIZE: u64 = 64 << 10;
    const LINE: u64 = 64;
    const CONSUMED_BY_SERVER: u64 = 256;
    const FROM_CLIENT: u64 = 4096;
    const FROM_SERVER: u64 = Self::FROM_CLIENT + Self::SIZE;

    async fn receive(socket: &UnixStream) -> Self {
        let receive = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
            let data = &mut [IoSliceMut::new(&mut byte)];
            rustix::net::recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
            match control.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut fds)) => Ok(fds.next().unwrap()),
                _ => panic!("the server passed no segment"),
            }
        };
        let segment = socket.async_io(Interest::READABLE, receive).await;
        Self {
            segment: segment.unwrap().into(),
            position: 0,
        }
    }

    fn word(&self, offset: u64) -> u64 {
        let mut word = [0; 8];
        self.segment.read_exact_at(&mut word, offset).unwrap();
        u64::from_le_bytes(word)
    }

    /// Writes a record, if there is room.
    fn write(&mut self, len: u32, packet: &[u8]) -> bool {
        let next = (self.position + 8 + packet.len() as u64).next_multiple_of(Self::LINE);
        if next > self.word(Self::CONSUMED_BY_SERVER) + Self::SIZE {
            return false;
        }
        let tag = (self.position / Self::LINE + 1) as u32;
        // The tag goes last, since it shows the record to the server.
        for (at, bytes) in [
            (8, packet),
            (0, &len.to_le_bytes()),
            (4, &tag.to_le_bytes()),
        ] {
            let at = (self.position + at) % Self::SIZE;
            let (first, wrapped) = bytes.split_at(bytes.len().min((Self::SIZE - at) as usize));
            for (at, bytes) in [(at, first), (0, wrapped)] {
                let offset = Self::FROM_CLIENT + at;
                self.segment.write_all_at(bytes, offset).unwrap();
            }
        }
        self.position = next;
        true
    }

    fn first_lap_from_the_server(&self) -> Vec<u8> {
        let (mut frames, mut at) = (Vec::new(), 0);
        while at < Self::SIZE
            && let word = self.word(Self::FROM_SERVER + at)
            && word >> 32 == at / Self::LINE + 1
        {
            let mut packet = vec![0; word as u32 as usize];
            let offset = Self::FROM_SERVER + at + 8;
            self.segment.read_exact_at(&mut packet, offset).unwrap();
            at = (at + 8 + packet.len() as u64).next_multiple_of(Self::LINE);
            frames.extend(packet);
        }
        frames
    }
}
