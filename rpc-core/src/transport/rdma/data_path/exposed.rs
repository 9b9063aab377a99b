//! The regions that this side has opened to the peer.
//!
//! Each is a memory region of its own, with exactly its bytes and rights, in a domain that only
//! this peer's lane is in. It is registered on another thread, so its key follows in a note.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::lane::{LinkHandle, Mail};
use super::memory::{Share, Use};
use super::nic::{Nic, Rights};
use super::outbox::Notes;
use super::packet::Kind;
use crate::memory::{Access, Exposed};
use crate::protocol::RemoteKey;

/// Memory that the peer can reach until this is dropped.
pub(super) struct Opened<N: Nic> {
    _region: N::Region,
    key: u32,
    _share: Share,
    _memory: Arc<Exposed>,
}

pub(super) struct ExposedRegions<N: Nic> {
    last_number: u32,
    /// Empty while its key is not known.
    regions: HashMap<u32, Option<Opened<N>>>,
}

impl<N: Nic> ExposedRegions<N> {
    pub(super) fn new() -> Self {
        Self {
            last_number: 0,
            regions: HashMap::new(),
        }
    }

    /// Fails if the memlock limit has no room for the region.
    pub(super) fn expose(
        &mut self,
        handle: &Arc<LinkHandle<N>>,
        memory: &Arc<Exposed>,
        access: Access,
    ) -> Option<RemoteKey> {
        let device = handle.seat.group.device.clone();
        let share = device.nic.memlock().take(Use::Data, memory.len()).ok()?;
        let numbers = std::iter::successors(Some(self.last_number), |n| Some(n.wrapping_add(1)));
        let number = numbers.skip(1).find(|n| !self.regions.contains_key(n))?;
        self.last_number = number;
        self.regions.insert(number, None);
        let key = [memory.as_ptr() as u64, number.into()];

        let (link, memory) = (Arc::downgrade(handle), memory.clone());
        let register = move || {
            let Some(link) = link.upgrade() else { return };
            let bytes = ptr::slice_from_raw_parts_mut(memory.as_ptr(), memory.len());
            let made = link.own_domain().and_then(|domain| {
                // SAFETY: `Opened` drops the region before the memory.
                let made = unsafe { device.nic.register(domain, bytes, Rights::writable(access)) };
                made.map_err(|error| device.cannot("register a region", error))
            });
            let made = made.inspect_err(|status| tracing::warn!("{}", status.message()));
            let opened = made.ok().map(|(region, keys)| Opened {
                _region: region,
                key: keys.remote,
                _share: share,
                _memory: memory,
            });
            link.send(Mail::Opened(number, opened));
        };
        (handle.seat.group.device.nic).defer(Duration::ZERO, Box::new(register));
        Some(key)
    }

    pub(super) fn on_opened(
        &mut self,
        nic: &N,
        notes: &mut Notes,
        number: u32,
        opened: Option<Opened<N>>,
    ) {
        match (self.regions.get_mut(&number), opened) {
            (Some(place), Some(opened)) => {
                notes.push(Kind::Key, number, opened.key);
                *place = Some(opened);
            }
            (Some(_), None) => notes.push(Kind::NoKey, number, 0),
            (None, opened) => close(nic, opened),
        }
    }

    pub(super) fn unexpose(&mut self, nic: &N, notes: &mut Notes, [_, number]: RemoteKey) {
        if let Some(opened) = self.regions.remove(&(number as u32)) {
            notes.push(Kind::Forget, number as u32, 0);
            close(nic, opened);
        }
    }
}

fn close<N: Nic>(nic: &N, opened: Option<Opened<N>>) {
    nic.defer(Duration::ZERO, Box::new(move || drop(opened)));
}
