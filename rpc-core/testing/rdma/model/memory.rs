//! What one model NIC may touch: its regions, and the memory windows that are bound to them.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::{ptr, slice};

use crate::memory::{Access, Slab};
use crate::transport::rdma::data_path::nic::{
    BindInfo, MemoryWindow, Registration, RemoteAddr, Sge,
};
use crate::types::Status;

/// Registered addresses. A region's key is its place in the list, from 1.
type Region = Range<usize>;

#[derive(Default)]
pub(super) struct Regions {
    all: Vec<Weak<Region>>,
    /// The most that may be registered for slabs.
    pub(super) allowance: usize,
}

impl Regions {
    /// The region lasts until the result is dropped.
    pub(super) fn add(&mut self, start: *mut u8, len: usize) -> (Arc<Region>, u32) {
        let region = Arc::new(start.expose_provenance()..start.addr() + len);
        self.all.push(Arc::downgrade(&region));
        (region, self.all.len() as u32)
    }

    /// `device` tells this NIC from every other that the slab may meet.
    pub(super) fn register(&mut self, device: usize, slab: &Slab) -> Result<Registration, Status> {
        let kept = slab.registration(device, || {
            let slabs = self.all.iter().skip(1).filter_map(Weak::upgrade);
            match slabs.map(|region| region.len()).sum::<usize>() + slab.len() <= self.allowance {
                true => Ok(self.add(slab.as_ptr(), slab.len())),
                false => Err(Status::resource_exhausted("the memlock limit is used up")),
            }
        })?;
        let (handle, key) = (kept.1 as usize, kept.1);
        Ok(Registration { handle, key })
    }

    pub(super) fn check(&self, sge: Sge) {
        let region = self.all[sge.key as usize - 1].upgrade();
        let (region, start) = (region.expect("the region is gone"), sge.start.addr());
        let inside = region.start <= start && start + sge.len as usize <= region.end;
        assert!(inside, "unregistered memory");
    }
}

struct Slot {
    key: u32,
    /// What it shows, and what a memory window that is only for reading showed at first.
    bound: Option<(Sge, Access, Option<Vec<u8>>)>,
}

/// A memory window's key is its place in the list, and then a byte of generation.
#[derive(Default)]
pub(super) struct MemoryWindows(Vec<Slot>);

impl MemoryWindows {
    pub(super) fn create(&mut self, most: usize) -> Option<MemoryWindow> {
        let handle = Some(self.0.len()).filter(|count| *count < most)?;
        let key = (handle as u32) << 8 | 0xfd;
        self.0.push(Slot { key, bound: None });
        Some(MemoryWindow { handle, key })
    }

    pub(super) fn bind(&mut self, binding: BindInfo, regions: &Regions) {
        let slot = &mut self.0[binding.window.handle];
        assert!(slot.bound.is_none(), "the window is bound already");
        assert!(binding.len > 0, "a type 2 window cannot be empty");
        assert_eq!(slot.key, binding.window.key);
        let start = ptr::with_exposed_provenance_mut(binding.address as usize);
        let sge = (binding.registration.at(start)).part(0, binding.len as usize);
        regions.check(sge);
        let shown = (binding.access == Access::READ).then(|| read(sge));
        slot.key = binding.key;
        slot.bound = Some((sge, binding.access, shown));
    }

    pub(super) fn invalidate(&mut self, key: u32, regions: &Regions) {
        let slot = &mut self.0[key as usize >> 8];
        assert_eq!(slot.key, key);
        let (sge, _, shown) = slot.bound.take().expect("the window is not bound");
        regions.check(sge);
        let same = shown.is_none_or(|shown| shown == read(sge));
        assert!(same, "a buffer changed while it was lent");
    }

    /// The memory that the peer has asked for, if it may have it.
    pub(super) fn reach(&self, remote: RemoteAddr, len: usize, needed: Access) -> Option<Sge> {
        let slot = self.0.get(remote.key as usize >> 8)?;
        let &(sge, access, _) = slot.bound.as_ref()?;
        let offset = (remote.address as usize).checked_sub(sge.start.addr())?;
        let fits = offset.checked_add(len)? <= sge.len as usize;
        (slot.key == remote.key && fits && access.contains(needed)).then(|| sge.part(offset, len))
    }
}

pub(super) fn read(sge: Sge) -> Vec<u8> {
    // SAFETY: the SGE is one that posted work names, and its NIC has not been dropped.
    unsafe { slice::from_raw_parts(sge.start, sge.len as usize) }.to_vec()
}

pub(super) fn write(sge: Sge, bytes: &[u8]) {
    assert!(bytes.len() <= sge.len as usize, "the buffer is too short");
    // SAFETY: as in `read`, and the work lets the NIC write there.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), sge.start, bytes.len()) };
}

/// Spoils a buffer that the NIC has been given to write, in case it is still in use.
pub(super) fn spoil(sge: Sge) {
    // SAFETY: as in `write`.
    unsafe { sge.start.write_bytes(0xdb, sge.len as usize) };
}
