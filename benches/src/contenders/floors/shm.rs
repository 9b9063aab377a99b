//! The floor of shared memory: for a small call, one cache line out and one back.

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use memmap2::MmapRaw;

use crate::contenders::contender::Contender;
use crate::job::{Job, Transport};
use crate::process::server;
use crate::scenarios;
use crate::scenarios::clients::PollingClient;

#[rustfmt::skip]
pub(super) fn contenders() -> Vec<Contender> {
    vec![Contender::new("floor-shm", Transport::Shm, serve, scenarios::polled::<Client>)]
}

const WORD: usize = size_of::<u64>();

/// Slots are this many bytes apart, because CPUs fetch cache lines in pairs.
const SPACING: usize = 128;

/// One direction: a slot for each call in flight, holding a sequence number and then the payload.
struct Ring {
    words: &'static [AtomicU64],
    slot_words: usize,
    next_slot: usize,
    sequence: u64,
}

impl Ring {
    /// The requests and the replies.
    fn map(job: &Job) -> Result<[Self; 2]> {
        let slot = (WORD + job.load.size).next_multiple_of(SPACING);
        let length = 2 * slot * job.load.in_flight;
        let path = job.scratch.join("rings");
        let file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)?;
        file.set_len(length as u64)?;
        let map = Box::leak(Box::new(MmapRaw::map_raw(&file)?));
        // SAFETY: the mapping is page-aligned, `length` bytes long and never unmapped. Both
        // processes give the file that same length, and touch it only through these atomics.
        let words = unsafe { std::slice::from_raw_parts(map.as_mut_ptr().cast(), length / WORD) };
        let halves: [_; 2] = words.split_at(words.len() / 2).into();
        Ok(halves.map(|words| Self {
            words,
            slot_words: slot / WORD,
            next_slot: 0,
            sequence: 0,
        }))
    }

    fn advance(&mut self) -> &'static [AtomicU64] {
        if self.next_slot == self.words.len() {
            self.next_slot = 0;
        }
        let slot = &self.words[self.next_slot..][..self.slot_words];
        self.next_slot += self.slot_words;
        self.sequence += 1;
        slot
    }

    fn write(&mut self, payload: &[[u8; WORD]]) {
        let slot = self.advance();
        for (word, bytes) in slot[1..].iter().zip(payload) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        slot[0].store(self.sequence, Ordering::Release);
    }

    fn read(&mut self, payload: &mut [[u8; WORD]]) {
        let slot = self.advance();
        while slot[0].load(Ordering::Acquire) != self.sequence {
            std::hint::spin_loop();
        }
        for (word, bytes) in slot[1..].iter().zip(payload) {
            *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
        }
    }
}

fn buffer(job: &Job) -> Vec<[u8; WORD]> {
    vec![[0; WORD]; job.load.size.div_ceil(WORD)]
}

fn serve(job: &Job) -> Result<()> {
    let [mut requests, mut replies] = Ring::map(job)?;
    let mut payload = buffer(job);
    server::announce("");
    loop {
        requests.read(&mut payload);
        job.load.handler.compute();
        replies.write(&payload);
    }
}

struct Client {
    requests: Ring,
    replies: Ring,
    payload: Vec<[u8; WORD]>,
    size: usize,
}

impl PollingClient for Client {
    fn connect(job: &Job, _: &str) -> Result<Self> {
        let [requests, replies] = Ring::map(job)?;
        Ok(Self {
            requests,
            replies,
            payload: buffer(job),
            size: job.load.size,
        })
    }

    fn send(&mut self, request: &[u8]) -> Result<()> {
        self.payload.as_flattened_mut()[..self.size].copy_from_slice(request);
        self.requests.write(&self.payload);
        Ok(())
    }

    fn receive(&mut self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        self.replies.read(&mut self.payload);
        read(&self.payload.as_flattened()[..self.size])
    }
}
