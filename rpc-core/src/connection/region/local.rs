//! A region as its owner holds it.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::connection::Connection;
use crate::memory::{Access, Backing, Buffer, Exposed, SharedBuffer};
use crate::sys::fork::Generation;
use crate::types::Status;

/// Names a region to the peer. Send it in any message: as it is under serde, or as a `u64`.
/// It means nothing on any other connection, or after the region is revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RegionHandle(u64);

impl From<u64> for RegionHandle {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<RegionHandle> for u64 {
    fn from(handle: RegionHandle) -> Self {
        handle.0
    }
}

/// What a [`Region`] can be made of: a [`Buffer`], or a [`SharedBuffer`].
pub trait Exposable: Into<Backing> {
    #[doc(hidden)]
    fn take_back(backing: Backing) -> Self;
}

impl Exposable for Buffer {
    fn take_back(backing: Backing) -> Self {
        match backing {
            Backing::Own(buffer) => buffer,
            Backing::Copied(mut buffer, copy) => {
                copy.read(0, &mut buffer).expect("the copy is as long");
                buffer
            }
            Backing::Shared(_) => unreachable!("a region gives back what it was made of"),
        }
    }
}

impl Exposable for SharedBuffer {
    fn take_back(backing: Backing) -> Self {
        let (Backing::Shared(shared) | Backing::Copied(_, shared)) = backing else {
            unreachable!("a region gives back what it was made of");
        };
        shared
    }
}

/// A buffer that the peer can act on with no handler running here. Dropping it revokes it.
///
/// The peer may change it at any moment, so it is reached by copies and atomic words, never as a
/// slice. Only an aligned word is sure to be read or written whole.
///
/// A [trusted](crate::ServerBuilder::trust_shared_memory) shared-memory peer maps it, and so needs
/// nothing of this process. A mapping cannot be taken back: its rights and its end are then kept by
/// ringcall in that peer, and a [`Buffer`] is copied when it is exposed and when it is returned.
///
/// It stays with the process that exposed it. In a forked child, access fails with
/// `FailedPrecondition`, and dropping it does nothing.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// # let server = ringcall::Server::builder().bind("127.0.0.1:0").await?;
/// # let address = server.local_addr();
/// # tokio::spawn(server.serve());
/// use ringcall::{Access, Channel};
///
/// let channel = Channel::connect(address).await?;
/// let region = channel.expose(channel.alloc(4096)?, Access::READ)?;
/// region.write(0, b"hello")?;
/// let handle = region.handle(); // The peer can read once it gets this in a message.
///
/// let buffer = region.revoke().await;
/// assert_eq!(&buffer[..5], b"hello");
/// # Ok(())
/// # }
/// ```
pub struct Region<B = Buffer> {
    lease: Lease,
    handle: RegionHandle,
    memory: Arc<Exposed>,
    returned: oneshot::Receiver<Backing>,
    kind: PhantomData<fn() -> B>,
}

/// The region's number on its connection.
struct Lease {
    connection: Arc<Connection>,
    number: u16,
    made: Generation,
}

impl Lease {
    /// A forked child shares the memory and the link with its parent, and must leave both alone.
    fn check(&self) -> Result<(), Status> {
        match self.made.is_inherited() {
            true => Err(Status::failed_precondition(
                "the region belongs to the parent of this forked process; connect and expose anew",
            )),
            false => Ok(()),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.made.is_inherited() {
            self.connection.lock().revoke(self.number);
        }
    }
}

impl<B: Exposable> Region<B> {
    pub(crate) fn new(
        connection: Arc<Connection>,
        buffer: B,
        access: Access,
    ) -> Result<Self, Status> {
        let is_mapped = connection.lock().is_mapped_by_peer();
        let (memory, returned) = match is_mapped {
            true => Exposed::in_file(buffer.into())?,
            false => Exposed::new(buffer)?,
        };
        let memory = Arc::new(memory);
        let handle = getrandom::u64().map_err(std::io::Error::other)?;
        let number = connection.lock().expose(handle, &memory, access)?;
        Ok(Self {
            lease: Lease {
                connection,
                number,
                made: Generation::current(),
            },
            handle: handle.into(),
            memory,
            returned,
            kind: PhantomData,
        })
    }

    /// What to send to the peer.
    pub fn handle(&self) -> RegionHandle {
        self.handle
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.memory.len()
    }

    /// Copies the bytes at `offset` into `bytes`.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Status> {
        self.lease.check()?;
        self.memory.read(offset, bytes)
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.lease.check()?;
        self.memory.write(offset, bytes)
    }

    /// The word at `offset`, a multiple of 8. Its operations and the peer's atomics are atomic
    /// against each other.
    pub fn word(&self, offset: usize) -> Result<&AtomicU64, Status> {
        self.lease.check()?;
        self.memory.word(offset)
    }

    /// Waits for the peer's next [`write_and_notify`](super::RemoteRegion::write_and_notify), whose
    /// bytes can then be read, and returns its value. Cancel safe.
    ///
    /// A region keeps up to 65,536 notifications that have not been taken, and then the peer waits.
    pub async fn notified(&mut self) -> Result<u16, Status> {
        self.lease.check()?;
        let Lease {
            connection, number, ..
        } = &self.lease;
        let notice = poll_fn(|cx| connection.lock().poll_notice(*number, cx.waker()));
        let closed = || Err(Status::unavailable("the region's connection has closed"));
        notice.await.unwrap_or_else(closed)
    }

    /// Ends the peer's access, and returns the buffer once the peer's actions under way have ended
    /// or the connection has. The connection lives on. If the future is dropped, the buffer goes
    /// back to its pool at that time instead.
    ///
    /// # Panics
    ///
    /// In a forked child, since the buffer is still the parent's.
    pub async fn revoke(self) -> B {
        self.lease.check().expect("cannot revoke");
        drop((self.lease, self.memory));
        let backing = self.returned.await;
        B::take_back(backing.expect("exposed memory hands its buffer back"))
    }
}

impl<B> std::fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Region({:?}, {} bytes)", self.handle, self.memory.len())
    }
}
