//! What the model's NICs may touch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{ptr, slice};

use crate::memory::Access;
use crate::transport::rdma::data_path::nic::{Keys, RemoteAddr, Rights, Sge};

pub(super) struct Region {
    pub(super) side: usize,
    pub(super) domain: usize,
    pub(super) addresses: Range<usize>,
    pub(super) rights: Rights,
}

/// By their keys, of which the local and the remote one are the same, and easy to guess.
#[derive(Default)]
pub(super) struct Regions(pub(super) BTreeMap<u32, Region>);

impl Regions {
    pub(super) fn add(&mut self, key: u32, region: Region) -> Keys {
        self.0.insert(key, region);
        let (local, remote) = (key, key);
        Keys { local, remote }
    }

    /// Returns the rights that peers have on the memory.
    pub(super) fn check(&self, domain: usize, sge: Sge) -> Access {
        let (address, key) = (sge.start.addr() as u64, sge.key);
        let found = self.reach(
            domain,
            RemoteAddr { address, key },
            sge.len as usize,
            Access::NONE,
        );
        assert!(
            found.is_some(),
            "memory that is not registered in the domain"
        );
        self.0[&key].rights.remote
    }

    /// Spoils a buffer that the NIC has been given to write, in case it is still in use.
    pub(super) fn spoil(&self, domain: usize, sge: Sge) {
        self.check(domain, sge);
        let is_writable = self.0[&sge.key].rights.local_write;
        assert!(is_writable, "memory that the NIC may not write");
        // SAFETY: the SGE has just been checked, and the work lets the NIC write there.
        unsafe { sge.start.write_bytes(0xdb, sge.len as usize) };
    }

    /// The memory that a queue pair's peer has asked for, if it may have it.
    pub(super) fn reach(
        &self,
        domain: usize,
        remote: RemoteAddr,
        len: usize,
        needed: Access,
    ) -> Option<Sge> {
        let (region, start) = (self.0.get(&remote.key)?, remote.address as usize);
        let Range { start: first, end } = region.addresses;
        let fits = first <= start && start.checked_add(len)? <= end;
        (fits && region.domain == domain && region.rights.remote.contains(needed))
            .then(|| Sge::new(ptr::with_exposed_provenance_mut(start), len, remote.key))
    }
}

pub(super) fn read(sge: Sge) -> Vec<u8> {
    if sge.is_none() {
        return Vec::new();
    }
    // SAFETY: the SGE has been checked against a region that is still registered.
    unsafe { slice::from_raw_parts(sge.start, sge.len as usize) }.to_vec()
}

pub(super) fn write(sge: Sge, bytes: &[u8]) {
    assert!(bytes.len() <= sge.len as usize, "the buffer is too short");
    // SAFETY: as in `read`, and the work lets the NIC write there.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), sge.start, bytes.len()) };
}
