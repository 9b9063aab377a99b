//! A server's port or socket file.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use socket2::{Domain, SockAddr, SockRef, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use crate::types::{Address, Place};

/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// A socket that a hello is about to run on.
pub(crate) enum Socket {
    Network(TcpStream),
    File(UnixStream),
}

pub(crate) enum Listener {
    Network(TcpListener),
    File(SocketFile),
}

impl Listener {
    /// Listens at `address`, and returns it with the port filled in. `mode` is a socket file's.
    pub(crate) async fn bind(address: &Address, mode: u32) -> io::Result<(Self, Address)> {
        let mut address = address.clone();
        let listener = match &mut address.place {
            Place::Network(place) => {
                let listener = TcpListener::bind(&*place).await?;
                SockRef::from(&listener).listen(BACKLOG)?;
                *place = listener.local_addr()?.to_string();
                Self::Network(listener)
            }
            Place::File(path) => Self::File(SocketFile::bind(path, mode)?),
        };
        Ok((listener, address))
    }

    /// Cancel safe.
    pub(crate) async fn accept(&self) -> io::Result<Socket> {
        Ok(match self {
            Self::Network(listener) => Socket::Network(listener.accept().await?.0),
            Self::File(file) => Socket::File(file.listener.accept().await?.0),
        })
    }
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
        let _turn = path.parent().and_then(|folder| {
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
