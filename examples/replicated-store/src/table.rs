//! The latest values, in memory that clients read with no handler running on the node.
//!
//! A key has one slot, which a later key may take. A reader can meet a write half-way, and RDMA reads
//! a slot's bytes in no fixed order, so each slot begins with a checksum.

use std::hash::Hasher;

use fnv::FnvHasher;
use ringcall::{RemoteRegion, SharedBuffer, Status};

const SLOTS: usize = 4096;
const SLOT: usize = 256;

/// The checksum, and a byte each for the lengths of the key and the value.
const HEADER: usize = 10;

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}

fn place_of(key: &str) -> usize {
    hash(key.as_bytes()) as usize % SLOTS * SLOT
}

/// A node's table. Clones share it.
#[derive(Clone)]
pub(crate) struct Table(pub(crate) SharedBuffer);

impl Default for Table {
    fn default() -> Self {
        Self(SharedBuffer::new(SLOTS * SLOT).expect("no memory for the table"))
    }
}

impl Table {
    /// A pair that does not fit leaves its slot empty, so that no older value is found there.
    pub(crate) fn put(&self, key: &str, value: &str) {
        let (mut slot, end) = ([0; SLOT], HEADER + key.len() + value.len());
        let used = if end <= SLOT { end } else { HEADER };
        if end <= SLOT {
            slot[8..HEADER].copy_from_slice(&[key.len() as u8, value.len() as u8]);
            slot[HEADER..][..key.len()].copy_from_slice(key.as_bytes());
            slot[HEADER + key.len()..end].copy_from_slice(value.as_bytes());
            let checksum = hash(&slot[8..end]);
            slot[..8].copy_from_slice(&checksum.to_le_bytes());
        }
        let written = self.0.write(place_of(key), &slot[..used]);
        written.expect("each slot lies in the table");
    }
}

/// The value of `key` in a node's table, if that has it whole.
pub(crate) async fn read(table: &RemoteRegion, key: &str) -> Result<Option<String>, Status> {
    let slot = table.read_into(place_of(key), [0; SLOT]);
    let slot = slot.timeout(crate::client::ATTEMPT).await?;
    let (key_len, value_len) = (usize::from(slot[8]), usize::from(slot[9]));
    let whole = slot.get(8..HEADER + key_len + value_len);
    let whole = whole.filter(|whole| hash(whole).to_le_bytes() == slot[..8]);
    let pair = whole.map(|whole| whole[2..].split_at(key_len));
    let value = pair.filter(|(found, _)| *found == key.as_bytes());
    Ok(value.and_then(|(_, value)| String::from_utf8(value.into()).ok()))
}
