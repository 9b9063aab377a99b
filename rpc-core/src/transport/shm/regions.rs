//! Regions between peers that trust each other: the owner passes a file, and the other maps it.

use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::SealFlags;

use super::doorbell::Doorbell;
use super::segment::sealed_size;
use crate::memory::{Access, Exposed, Pages};
use crate::protocol::{OneSided, Reach, RemoteKey, Work};

impl OneSided for Doorbell {
    fn needs_file(&self) -> bool {
        self.is_trusted()
    }

    fn reach(&mut self, [number, _]: RemoteKey, len: usize, writable: bool) -> Reach {
        let file = self.take_region(number);
        let file = file.filter(|file| sealed_size(file, SealFlags::empty()) == Some(len));
        let pages = file.and_then(|file| Pages::open(file, len, writable).ok());
        pages.map_or(Reach::InFrames, Reach::Mapped)
    }

    fn expose(&mut self, memory: &Arc<Exposed>, _: Access) -> Option<RemoteKey> {
        let number = self.pass_region(memory.take_file()?.as_fd()).ok()?;
        Some([number, 0])
    }

    fn unexpose(&mut self, _: RemoteKey) {}

    fn submit(&mut self, _: Work) {
        unreachable!("no region is reached by its key");
    }
}
