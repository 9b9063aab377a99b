//! A device as its links share it: one protection domain, one pool, and the groups.
//!
//! Nothing in that domain is open to remote access.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::runtime::Handle;

use super::buffers::PACKET;
use super::group::Group;
use super::lane::{self, LinkHandle};
use super::memory::{Share, Use};
use super::nic::{Granted, Nic, Rights, Sge, Shape};
use super::receives::FIRST_WINDOW;
use super::seat::{Bell, Seat};
use super::trial::Capabilities;
use crate::memory::{Access, Pool, Slab};
use crate::sys::lock;
use crate::transport::rdma::RdmaOptions;
use crate::transport::rdma::options::DEPTHS;
use crate::types::Status;

/// The most that the pool of one device maps.
const POOL_LIMIT: usize = 1 << 30;

/// No attribute tells how much a device can send inline, so these are tried in turn.
const INLINE_SIZES: [u32; 8] = [220, 128, 96, 80, 64, 48, 32, 0];

/// mlx5 grants more, but writes no longer request straight to the card.
const MAX_INLINE: u32 = 236;

/// A runtime's first links on a device get a group each, so that its workers do not contend: up to
/// this many, and one for each so many bytes of the memlock limit.
const MAX_SPREAD: usize = 4;
const SPREAD_COST: usize = 4 << 20;

/// The entries of such a group's completion queue. Later groups have more.
const FIRST_CAPACITY: u32 = 4096;
const MAX_CAPACITY: u32 = 65536;

/// How long a slab that could not be registered is left alone.
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Device<N: Nic> {
    pub(crate) nic: N,
    pub(super) domain: N::Domain,
    /// Tells its registrations from those of every other device that a slab may meet.
    serial: usize,
    pool: Mutex<Weak<DevicePool>>,
    groups: Mutex<Vec<Weak<Group<N>>>>,
}

/// It lasts until the last connection on the device has closed.
pub(super) struct DevicePool {
    pub(super) pool: Pool,
    /// The limit, or what the memlock limit leaves of it.
    pub(super) capacity: usize,
}

/// The depths of a link's lane for packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Depths {
    pub(super) send: u32,
    pub(super) receive: u32,
}

/// What a link with default options gets on a device.
pub(crate) struct Queues {
    pub(crate) inline: u32,
    pub(crate) shares_receives: bool,
    pub(crate) pinned_bytes: usize,
}

impl<N: Nic> Device<N> {
    pub(crate) fn new(nic: N) -> Result<Arc<Self>, Status> {
        static SERIAL: AtomicUsize = AtomicUsize::new(0);
        let attributes = nic.attributes();
        if attributes.max_depth < lane::MIN_DEPTH {
            let problem = format!("the queues of {} are too short", attributes.name);
            return Err(Status::unavailable(problem));
        }
        let what = format!("make a protection domain on {}", attributes.name);
        let domain = nic.create_domain();
        Ok(Arc::new(Self {
            domain: domain.map_err(|error| nic.memlock().explain(&what, error))?,
            nic,
            serial: SERIAL.fetch_add(1, Relaxed),
            pool: Mutex::default(),
            groups: Mutex::default(),
        }))
    }

    /// Finds a new link a seat in a group, which `runtime` wakes.
    pub(crate) fn admit(
        self: &Arc<Self>,
        options: &RdmaOptions,
        capabilities: Capabilities,
        runtime: Option<&Handle>,
    ) -> Result<Arc<LinkHandle<N>>, Status> {
        let attributes = self.nic.attributes();
        // One completion queue must hold a whole link.
        let most = (attributes.max_depth).min(attributes.max_completions / 4);
        let cut = |depth: u32| depth.min(most).max(*DEPTHS.start());
        let depths = Depths {
            send: cut(options.send_depth),
            receive: cut(options.receive_depth),
        };
        let mut all = lock(&self.groups);
        all.retain(|group| group.strong_count() > 0);
        let mut groups = Vec::from_iter(all.iter().filter_map(Weak::upgrade));
        groups.retain(|group| group.serves(runtime, depths));
        let workers = runtime.map_or(1, |runtime| runtime.metrics().num_workers());
        let affordable = (self.nic.memlock().limit()).map_or(usize::MAX, |all| all / SPREAD_COST);
        let spreads = groups.len() < workers.min(MAX_SPREAD).min(affordable);

        let roomy = groups.iter().filter(|group| group.has_room());
        let group = match roomy.min_by_key(|group| group.members()) {
            Some(group) if !spreads || group.members() == 0 => group.clone(),
            _ => {
                let before = groups.iter().map(|group| group.capacity).sum::<u32>();
                let grown = if spreads { 0 } else { before.saturating_mul(2) };
                let capacity = grown.clamp(FIRST_CAPACITY, MAX_CAPACITY);
                let capacity = capacity.max(lane::completions(depths, false));
                let capacity = capacity.min(attributes.max_completions);
                let group = Group::new(self, depths, capacity, runtime)?;
                all.push(Arc::downgrade(&group));
                group
            }
        };
        Ok(LinkHandle::new(Seat::new(group)?, capabilities))
    }

    /// Makes the queues of one link, to see what the device grants.
    pub(crate) fn try_queues(self: &Arc<Self>, endpoint: &N::Endpoint) -> Result<Queues, Status> {
        let assumed = Capabilities::assumed(self.nic.attributes());
        let handle = self.admit(&RdmaOptions::new(), assumed, None)?;
        let shares_receives = handle.seat.group.shares_receives();
        Ok(Queues {
            inline: handle.create(lane::LaneKind::Packets, endpoint)?.inline,
            shares_receives,
            pinned_bytes: PACKET * (1 + if shares_receives { 0 } else { FIRST_WINDOW }) as usize,
        })
    }

    /// Makes a queue pair with as much inline data as the device takes, up to that in `shape`.
    pub(super) fn create_queue_pair(
        &self,
        endpoint: &N::Endpoint,
        domain: &N::Domain,
        completions: &N::CompletionQueue,
        receives: Option<&N::SharedQueue>,
        shape: Shape,
    ) -> Result<(N::QueuePair, Granted), Status> {
        let mut sizes = (INLINE_SIZES.into_iter()).filter(|size| *size <= shape.inline);
        loop {
            let inline = sizes.next().unwrap_or(0);
            let shape = Shape { inline, ..shape };
            match (self.nic).create_queue_pair(endpoint, domain, completions, receives, shape) {
                Ok((queue_pair, granted)) => {
                    let inline = granted.inline.min(MAX_INLINE);
                    return Ok((queue_pair, Granted { inline, ..granted }));
                }
                Err(error) if inline == 0 => return Err(self.cannot("create a queue pair", error)),
                Err(_) => {}
            }
        }
    }

    pub(super) fn cannot(&self, what: &str, error: std::io::Error) -> Status {
        let what = format!("{what} on {}", self.nic.attributes().name);
        self.nic.memlock().explain(&what, error)
    }

    pub(super) fn pool(&self) -> Arc<DevicePool> {
        let mut known = lock(&self.pool);
        known.upgrade().unwrap_or_else(|| {
            let (memlock, serial) = (self.nic.memlock().clone(), self.serial);
            let capacity = POOL_LIMIT.min(memlock.allowance(Use::Data));
            // A slab only takes its share here, since it may be made under a connection's lock.
            let reserve = move |slab: &Slab| {
                let share = memlock.take(Use::Data, slab.len()).map_err(|error| {
                    let size = slab.len() / 1024;
                    let what = format!(
                        "register {size} KiB of a pool, as pools get half of the lockable memory"
                    );
                    memlock.explain(&what, error)
                })?;
                SlabRegion::<N>::of(slab, serial, Some(share)).map(drop)
            };
            let pool = Pool::private(POOL_LIMIT, self.nic.attributes().numa_node, reserve);
            let pool = Arc::new(DevicePool { pool, capacity });
            *known = Arc::downgrade(&pool);
            pool
        })
    }

    /// The registration of the pool's slab that `bytes` lie in. One that is yet to be made is made
    /// on another thread, which then rings `bell`.
    pub(super) fn lease(self: &Arc<Self>, bytes: *const [u8], bell: &Arc<Bell>) -> Found<Lease> {
        let Some((slab, _)) = Slab::of(bytes) else {
            return Found::Never;
        };
        let Ok(kept) = SlabRegion::<N>::of(&slab, self.serial, None) else {
            return Found::Never;
        };
        if let Some(&(_, key)) = kept.made.get() {
            return Found::Now(kept.lease(key));
        }
        let mut attempt = lock(&kept.attempt);
        if let Some(&(_, key)) = kept.made.get() {
            drop(attempt);
            return Found::Now(kept.lease(key));
        }
        if attempt.failed.is_some_and(|time| time.elapsed() < RETRY) {
            return Found::Never;
        }
        if attempt.share.is_none() {
            attempt.share = self.nic.memlock().take(Use::Data, slab.len()).ok();
            if attempt.share.is_none() {
                return Found::Never;
            }
        }
        if attempt.waiting.is_empty() {
            let (device, kept) = (self.clone(), kept.clone());
            // A tuple drops its first field first, and the region must go before its pages.
            let job = (kept, slab);
            let job = move || device.register_slab(job);
            self.nic.defer(Duration::ZERO, Box::new(job));
        }
        if !attempt.waiting.iter().any(|other| Arc::ptr_eq(other, bell)) {
            attempt.waiting.push(bell.clone());
        }
        Found::Later
    }

    fn register_slab(&self, job: (Arc<SlabRegion<N>>, Arc<Slab>)) {
        let (kept, slab) = &job;
        let bytes = ptr::slice_from_raw_parts_mut(slab.as_ptr(), slab.len());
        let rights = Rights {
            local_write: kept.is_own,
            remote: Access::NONE,
        };
        // SAFETY: the slab drops what is kept with it before it unmaps its pages, and a lease is
        // dropped before the bytes that it was taken for.
        let made = unsafe { self.nic.register(&self.domain, bytes, rights) };
        let mut attempt = lock(&kept.attempt);
        match made {
            Ok((region, keys)) => _ = kept.made.set((region, keys.local)),
            Err(error) => {
                let status = self.cannot("register a pool's memory", error);
                tracing::warn!("{}; its bytes will be copied", status.message());
                (attempt.failed, attempt.share) = (Some(Instant::now()), None);
            }
        }
        let waiting = std::mem::take(&mut attempt.waiting);
        drop(attempt);
        waiting.iter().for_each(|bell| bell.ring());
    }
}

/// The answer to a search for registered memory.
pub(super) enum Found<T> {
    Now(T),
    /// The link's bell will ring when it is worth asking again.
    Later,
    Never,
}

/// What a device keeps with a slab.
struct SlabRegion<N: Nic> {
    made: OnceLock<(N::Region, u32)>,
    /// It is of the device's own pool. Any other is only sent from, and may be mapped read-only.
    is_own: bool,
    attempt: Mutex<Attempt>,
}

struct Attempt {
    share: Option<Share>,
    /// While there are any, a job is on its way.
    waiting: Vec<Arc<Bell>>,
    failed: Option<Instant>,
}

impl<N: Nic> SlabRegion<N> {
    /// Only the device's own pool brings a `share`.
    fn of(slab: &Slab, serial: usize, share: Option<Share>) -> Result<Arc<Self>, Status> {
        slab.lease(serial, || {
            Ok(Self {
                made: OnceLock::new(),
                is_own: share.is_some(),
                attempt: Mutex::new(Attempt {
                    share,
                    waiting: Vec::new(),
                    failed: None,
                }),
            })
        })
    }

    fn lease(self: Arc<Self>, key: u32) -> Lease {
        Lease {
            key,
            is_writable: self.is_own,
            _region: self,
        }
    }
}

/// Keeps a slab registered. It must be dropped before the bytes that it was taken for.
#[derive(Clone)]
pub(super) struct Lease {
    pub(super) key: u32,
    pub(super) is_writable: bool,
    _region: Arc<dyn Send + Sync>,
}

/// Bytes that the NIC can read.
pub(super) struct Source {
    lease: Lease,
    bytes: Bytes,
}

impl Source {
    pub(super) fn new(lease: Lease, bytes: Bytes) -> Self {
        Self { lease, bytes }
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Its start, to take [parts](Sge::part) from, or all of it if it is under 4 GiB.
    pub(super) fn sge(&self) -> Sge {
        Sge::new(self.bytes.as_ptr().cast_mut(), self.len(), self.lease.key)
    }

    /// Takes `len` bytes from its front. What is left may be empty, and still keeps the buffer.
    pub(super) fn split_to(&mut self, len: usize) -> Self {
        let front = Self::new(self.lease.clone(), self.bytes.slice(..len));
        bytes::Buf::advance(&mut self.bytes, len);
        front
    }
}
