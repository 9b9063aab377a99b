//! A service that makes, keeps and reports on large buffers.

use std::sync::{Mutex, MutexGuard};

use futures_util::{StreamExt, stream};
use procfs::process::Process;
use ringcall::{Access, Bytes, Context, Pool, Region, RegionHandle, Status, Streaming};

use crate::mirror::{Blob, MirrorClient};
use crate::role::Settings;

/// The limit of the pool that every test server shares.
pub const SHARED_LIMIT: usize = 32 << 20;

/// Where a block's bytes are put before they are sent.
#[ringcall::message]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A `Vec`.
    Heap,
    /// The connection's pool.
    Connection,
    /// A pool that was given to `share_pool`.
    Shared,
}

impl Source {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Heap, Self::Connection, Self::Shared];

    /// The data of `Blob::new(id, size)`, in this kind of memory.
    pub fn block(self, pools: &Pools, id: u64, size: usize) -> Result<Bytes, Status> {
        let data = Blob::new(id, size).data;
        let mut buffer = match self {
            Self::Heap => return Ok(data),
            Self::Connection => pools.connection.alloc(size)?,
            Self::Shared => pools.shared.alloc(size)?,
        };
        buffer.copy_from_slice(&data);
        Ok(buffer.freeze())
    }
}

/// Fails unless `data` is the block with this id and size.
pub fn check(data: &Bytes, id: u64, size: usize) -> Result<(), Status> {
    let data = data.clone();
    Blob { id, data }.check(id, size)
}

/// One end's pools.
#[derive(Clone, Debug)]
pub struct Pools {
    /// The connection's.
    pub connection: Pool,
    /// The one that it shares.
    pub shared: Pool,
}

impl Pools {
    /// The bytes in use in both.
    pub fn in_use(&self) -> usize {
        self.connection.in_use() + self.shared.in_use()
    }
}

/// The inode of the file whose mapping holds `data`, which is 0 for none, and the offset in it.
pub fn place(data: &[u8]) -> (u64, u64) {
    let address = data.as_ptr().addr() as u64;
    let maps = Process::myself().and_then(|process| process.maps());
    let mut maps = maps.expect("cannot read the mappings").into_iter();
    let map = maps.find(|map| (map.address.0..map.address.1).contains(&address));
    let map = map.expect("the data is mapped");
    (map.inode, map.offset + address - map.address.0)
}

/// Blocks at several depths of one message.
#[ringcall::message]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shelf {
    /// Small bytes between the blocks.
    pub label: String,
    /// Its own blocks.
    pub blocks: Vec<Bytes>,
    /// The next shelf.
    pub below: Option<Box<Shelf>>,
}

/// Blocks are the data of a [`Blob`], and are checked by whoever receives them.
#[ringcall::service]
pub trait Depot {
    /// Returns a block.
    async fn make(&self, cx: &Context, from: Source, id: u64, size: usize)
    -> Result<Bytes, Status>;
    /// Returns the same block of the shared pool again and again.
    async fn flood(&self, cx: &Context, size: usize) -> Result<Streaming<Bytes>, Status>;
    /// Returns a buffer of the shared pool without writing to it.
    async fn unwritten(&self, size: usize) -> Result<Bytes, Status>;
    /// Checks a block.
    async fn take(&self, id: u64, size: usize, data: Bytes) -> Result<(), Status>;
    /// Returns its request.
    async fn echo(&self, shelf: Shelf) -> Result<Shelf, Status>;
    /// Has the server at `address` echo a block.
    async fn relay(&self, address: &str, size: usize) -> Result<(), Status>;

    /// Keeps a block. The first has the id 0, the next 1, and so on.
    async fn keep(&self, data: Bytes) -> Result<(), Status>;
    /// Keeps this many blocks from the server at `address`, and starts a flood that it does not read.
    async fn hoard(&self, address: &str, count: u64, size: usize) -> Result<(), Status>;
    /// Checks and drops the blocks that it has kept, and returns their number.
    async fn let_go(&self) -> Result<u64, Status>;

    /// [`Pools::in_use`] in the server.
    async fn in_use(&self, cx: &Context) -> Result<usize, Status>;
    /// The server's count of copied bytes on this connection.
    async fn copied(&self, cx: &Context) -> Result<u64, Status>;
    /// The [`place`] of `data` in the server.
    async fn place(&self, data: Bytes) -> Result<(u64, u64), Status>;
    /// Exposes a word of zero for as long as the connection lasts.
    async fn expose(&self, cx: &Context) -> Result<RegionHandle, Status>;
}

/// Implements [`Depot`].
#[derive(Debug)]
pub struct Yard {
    /// To be given to the server's `share_pool`.
    pub shared: Pool,
    kept: Mutex<Vec<Bytes>>,
}

impl Default for Yard {
    fn default() -> Self {
        Self {
            shared: Pool::new(SHARED_LIMIT),
            kept: Mutex::default(),
        }
    }
}

impl Yard {
    fn pools(&self, cx: &Context) -> Pools {
        Pools {
            connection: cx.pool(),
            shared: self.shared.clone(),
        }
    }

    fn kept(&self) -> MutexGuard<'_, Vec<Bytes>> {
        self.kept.lock().expect("nothing panics under the lock")
    }
}

impl Depot for Yard {
    async fn make(
        &self,
        cx: &Context,
        from: Source,
        id: u64,
        size: usize,
    ) -> Result<Bytes, Status> {
        from.block(&self.pools(cx), id, size)
    }

    async fn flood(&self, cx: &Context, size: usize) -> Result<Streaming<Bytes>, Status> {
        let block = Source::Shared.block(&self.pools(cx), 0, size)?;
        Ok(Streaming::new(stream::repeat(block).map(Ok)))
    }

    async fn unwritten(&self, size: usize) -> Result<Bytes, Status> {
        Ok(self.shared.alloc(size)?.freeze())
    }

    async fn take(&self, id: u64, size: usize, data: Bytes) -> Result<(), Status> {
        check(&data, id, size)
    }

    async fn echo(&self, shelf: Shelf) -> Result<Shelf, Status> {
        Ok(shelf)
    }

    async fn relay(&self, address: &str, size: usize) -> Result<(), Status> {
        let other = MirrorClient::from(Settings::default().channel(address).connect().await?);
        other
            .echo(Blob::new(0, size))
            .await?
            .get_ref()
            .check(0, size)
    }

    async fn keep(&self, data: Bytes) -> Result<(), Status> {
        self.kept().push(data);
        Ok(())
    }

    async fn hoard(&self, address: &str, count: u64, size: usize) -> Result<(), Status> {
        let other = DepotClient::from(Settings::default().channel(address).connect().await?);
        for id in 0..count {
            let block = other.make(Source::Shared, id, size).await?;
            self.kept().push(block);
        }
        let mut flood = other.flood(size).await?;
        flood.message().await?;
        tokio::spawn(async move {
            let _held = (other, flood);
            std::future::pending::<()>().await
        });
        Ok(())
    }

    async fn let_go(&self) -> Result<u64, Status> {
        let kept = std::mem::take(&mut *self.kept());
        for (id, data) in (0..).zip(&kept) {
            check(data, id, kept[0].len())?;
        }
        Ok(kept.len() as u64)
    }

    async fn in_use(&self, cx: &Context) -> Result<usize, Status> {
        Ok(self.pools(cx).in_use())
    }

    async fn copied(&self, cx: &Context) -> Result<u64, Status> {
        Ok(cx
            .counters()
            .expect("a handler has a connection")
            .bytes_copied)
    }

    async fn place(&self, data: Bytes) -> Result<(u64, u64), Status> {
        Ok(place(&data))
    }

    async fn expose(&self, cx: &Context) -> Result<RegionHandle, Status> {
        let region = cx.expose(cx.alloc(8)?, Access::READ | Access::ATOMIC)?;
        let (handle, connection) = (region.handle(), cx.connection());
        let kept = connection
            .expect("it is a handler")
            .state::<Mutex<Vec<Region>>>();
        kept.lock()
            .expect("nothing panics under the lock")
            .push(region);
        Ok(handle)
    }
}
