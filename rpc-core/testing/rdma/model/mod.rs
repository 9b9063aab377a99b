//! A strict model of two connected NICs, which does all that hardware may and Soft-RoCE does not.
//!
//! Nothing moves until [`Fabric::step`], which makes one move that its seed chooses. A breach of
//! the rules of verbs panics.

mod memory;
mod side;

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

use fastrand::Rng;

use self::memory::Regions;
use self::side::Side;
use super::nic::{
    Limits, MemoryWindow, Nic, Receive, Registration, Sge, WorkCompletion, WorkRequest,
};
use crate::memory::{Pool, Slab};
use crate::sys::lock;
use crate::transport::rdma::RdmaOptions;
use crate::types::Status;

/// What a NIC's atomics are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Atomics {
    /// It has none.
    None,
    /// Each other. It reads the word in one move, and writes it back in another.
    Device,
    /// The CPU too.
    Global,
}

/// What one NIC can do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Device {
    pub(super) limits: Limits,
    /// With this many READs and atomics in flight, another holds up the send queue.
    pub(super) reads: u8,
    /// How many memory windows it has.
    pub(super) memory_windows: usize,
    pub(super) atomics: Atomics,
    /// The bytes of slabs that it registers.
    pub(super) lockable: usize,
}

impl Default for Device {
    fn default() -> Self {
        Self {
            limits: Limits {
                max_inline: 96,
                ..RdmaOptions::new().limits(u32::MAX)
            },
            reads: 16,
            memory_windows: 1000,
            atomics: Atomics::Global,
            lockable: 64 << 20,
        }
    }
}

struct State {
    sides: [Side; 2],
    regions: [Regions; 2],
    rng: Rng,
}

/// Both NICs and the wire between them.
#[derive(Clone)]
pub(super) struct Fabric(Arc<Mutex<State>>);

impl Fabric {
    pub(super) fn new(seed: u64, devices: [Device; 2]) -> (Self, [ModelNic; 2]) {
        let fabric = Self(Arc::new(Mutex::new(State {
            sides: devices.map(Side::new),
            regions: Default::default(),
            rng: Rng::with_seed(seed),
        })));
        let nics = [0, 1].map(|side| ModelNic::new(&fabric, side, devices[side]));
        (fabric, nics)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// Makes one move, or returns false if there is none to make.
    pub(super) fn step(&self) -> bool {
        let state = &mut *self.lock();
        let mut moves = [0, 1, 2, 3, 4, 5];
        state.rng.shuffle(&mut moves);
        moves.into_iter().any(|choice| {
            let side = choice % 2;
            let [this, peer] = state.sides.get_disjoint_mut([side, 1 - side]).unwrap();
            match choice / 2 {
                0 => this.transmit(peer, &state.regions[side]),
                1 => this.acknowledge(peer, &state.regions[side]),
                _ => this.report_receive(),
            }
        })
    }

    pub(super) fn settle(&self) {
        while self.step() {}
    }

    /// Delivers a packet that no link would send.
    pub(super) fn forge(&self, to: usize, packet: &[u8]) {
        self.lock().sides[to].accept(packet, None);
    }

    pub(super) fn refuse_sends_after(&self, side: usize, sends: usize) {
        self.lock().sides[side].send_allowance = Some(sends);
    }
}

pub(super) struct ModelNic {
    fabric: Fabric,
    side: usize,
    /// No other model has it.
    name: usize,
    device: Device,
    pool: Pool,
    memory: Sge,
    _region: Arc<Range<usize>>,
}

impl ModelNic {
    fn new(fabric: &Fabric, side: usize, device: Device) -> Self {
        static NAMES: AtomicUsize = AtomicUsize::new(0);
        let (name, len) = (NAMES.fetch_add(1, Relaxed), device.limits.memory());
        let start = Box::into_raw(vec![0u64; len / 8].into_boxed_slice()).cast();
        let regions = &mut fabric.lock().regions[side];
        let (region, key) = regions.add(start, len);
        regions.allowance = device.lockable;
        let hook = fabric.clone();
        let register = move |slab: &Slab| hook.lock().regions[side].register(name, slab).map(drop);
        Self {
            fabric: fabric.clone(),
            side,
            name,
            device,
            pool: Pool::private(1 << 30, None, register),
            memory: Sge {
                start,
                len: len as u32,
                key,
            },
            _region: region,
        }
    }
}

// SAFETY: the memory is zeroed words of the right size, and `drop` forgets all work and memory
// windows before it is freed.
unsafe impl Nic for ModelNic {
    fn limits(&self) -> Limits {
        self.device.limits
    }

    fn memory(&self) -> Sge {
        self.memory
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn pool_capacity(&self) -> usize {
        self.device.lockable
    }

    fn register(&self, slab: &Slab) -> Result<Registration, Status> {
        self.fabric.lock().regions[self.side].register(self.name, slab)
    }

    fn create_memory_window(&mut self) -> Option<MemoryWindow> {
        self.fabric.lock().sides[self.side]
            .memory_windows
            .create(self.device.memory_windows)
    }

    unsafe fn post(&mut self, work: &[WorkRequest]) -> Result<(), Status> {
        let state = &mut *self.fabric.lock();
        state.sides[self.side].post(work, &state.regions[self.side])
    }

    unsafe fn post_receives(
        &mut self,
        receives: impl Iterator<Item = Receive>,
    ) -> Result<(), Status> {
        let state = &mut *self.fabric.lock();
        for receive in receives {
            state.regions[self.side].check(receive.buffer);
            state.sides[self.side].post_receive(receive);
        }
        Ok(())
    }

    fn poll(&mut self, each: impl FnMut(Result<WorkCompletion, Status>)) -> bool {
        let state = &mut *self.fabric.lock();
        let batch = state.rng.usize(1..=8);
        (0..batch)
            .map_while(|_| state.sides[self.side].poll())
            .for_each(each);
        state.sides[self.side].completions.is_empty()
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.fabric.lock().sides[self.side].armed = true;
        Ok(())
    }

    /// Tests ask again after every step, so no waker is kept.
    fn poll_wake(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        match std::mem::take(&mut self.fabric.lock().sides[self.side].fired) {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }
}

impl Drop for ModelNic {
    fn drop(&mut self) {
        let side = &mut self.fabric.lock().sides[self.side];
        *side = Side::new(self.device);
        side.dropped = true;
        let words = self.memory.len as usize / 8;
        let memory = ptr::slice_from_raw_parts_mut(self.memory.start.cast::<u64>(), words);
        // SAFETY: it came from `Box::into_raw`, and the fabric no longer points into it.
        drop(unsafe { Box::from_raw(memory) });
    }
}
