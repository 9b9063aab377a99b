//! A server's port or socket file.

use std::fs::{self, File, Permissions};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::task::Poll;

use socket2::{Domain, SockAddr, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use super::Duplex;
use crate::sys::timer::Clock;
use crate::types::{Address, Place};

/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// A socket that a hello is about to run on.
pub(crate) enum Socket {
    Network(TcpStream),
    File(UnixStream),
    /// One that the user has accepted.
    Custom(Box<dyn Duplex>),
}

impl Socket {
    pub(crate) fn of(stream: impl Duplex + 'static) -> Self {
        let mut slot = Some(stream);
        let tcp = (&mut slot as &mut dyn std::any::Any).downcast_mut();
        let tcp = tcp.and_then(Option::take).map(Self::Network);
        let socket = tcp.or_else(|| Some(Self::Custom(Box::new(slot?))));
        socket.expect("the stream is in one place or the other")
    }

    pub(crate) fn clock(&self) -> Clock {
        match self {
            Self::Network(_) | Self::File(_) => Clock::System,
            Self::Custom(_) => Clock::Tokio,
        }
    }
}

pub(crate) enum Listener {
    /// One for each address of a name.
    Network(Vec<TcpListener>),
    File(SocketFile),
}

impl Listener {
    /// Listens at `address`, and returns it with the port filled in. `mode` is a socket file's.
    pub(crate) async fn bind(
        address: &Address,
        mode: u32,
        reuse_port: bool,
    ) -> io::Result<(Self, Address)> {
        let mut address = address.clone();
        let listener = match &mut address.place {
            Place::Network(place) => {
                let found = tokio::net::lookup_host(&*place).await?.collect();
                let listeners = bind_each(found, reuse_port)?;
                *place = listeners[0].local_addr()?.to_string();
                Self::Network(listeners)
            }
            Place::File(path) => Self::File(SocketFile::bind(path, mode)?),
        };
        Ok((listener, address))
    }

    /// Cancel safe.
    pub(crate) async fn accept(&self) -> io::Result<Socket> {
        let listeners = match self {
            Self::Network(listeners) => listeners,
            Self::File(file) => return Ok(Socket::File(file.listener.accept().await?.0)),
        };
        // A busy one must not keep the others waiting.
        let (last, first) = listeners.split_at(fastrand::usize(..listeners.len()));
        poll_fn(|cx| {
            let ready = (first.iter().chain(last))
                .map(|it| it.poll_accept(cx))
                .find(Poll::is_ready);
            ready
                .unwrap_or(Poll::Pending)
                .map_ok(|(socket, _)| Socket::Network(socket))
        })
        .await
    }
}

/// Listens on one port at each of these addresses that this host has, of which there must be one.
fn bind_each(mut addresses: Vec<SocketAddr>, reuse_port: bool) -> io::Result<Vec<TcpListener>> {
    let mut seen = std::collections::HashSet::new();
    addresses.retain(|address| seen.insert(*address));
    let (mut listeners, mut absent) = (Vec::<TcpListener>::new(), None);
    for mut address in addresses {
        if let Some(first) = listeners.first() {
            address.set_port(first.local_addr()?.port());
        }
        let not_here = [libc::EADDRNOTAVAIL, libc::EAFNOSUPPORT].map(Some);
        match bind_one(address, reuse_port) {
            Ok(listener) => listeners.push(listener),
            Err(error) if not_here.contains(&error.raw_os_error()) => absent = Some(error),
            Err(error) => return Err(error),
        }
    }
    if listeners.is_empty() {
        return Err(absent.unwrap_or_else(|| io::Error::other("the name has no IP address")));
    }
    Ok(listeners)
}

fn bind_one(address: SocketAddr, reuse_port: bool) -> io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(reuse_port)?;
    socket.bind(address)?;
    socket.listen(BACKLOG as u32)
}

/// A listening socket file, removed on drop.
pub(crate) struct SocketFile {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    fn bind(path: &Path, mode: u32) -> io::Result<Self> {
        let new_socket = || {
            let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let address = SockAddr::unix(path)?;
        // Two servers that start together must not both find the old file dead. The lock is
        // only a courtesy between them, so a folder that cannot be locked is no error.
        let _turn = std::path::absolute(path)?.parent().and_then(|folder| {
            let folder = File::open(folder).ok()?;
            (0..100).find_map(|_| {
                let locked = folder.try_lock().ok();
                locked.or_else(|| {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                    None
                })
            })?;
            Some(folder)
        });
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && new_socket()?.connect(&address).is_err_and(refused) {
            fs::remove_file(path)?;
        }
        let socket = new_socket()?;
        socket.bind(&address)?;
        // Nobody can connect before `listen`, so the umask's permissions never count.
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        socket.listen(BACKLOG)?;
        Ok(Self {
            listener: UnixListener::from_std(std::os::fd::OwnedFd::from(socket).into())?,
            path: path.into(),
            inode: fs::metadata(path)?.ino(),
        })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            // A file that stays behind does not block the next server.
            let _ = fs::remove_file(&self.path);
        }
    }
}
