//! A ring of records from one process to another.
//!
//! A record starts on a cache line with one word: a tag made from its position, and its length.
//! The reader polls that word, so a small record crosses between cores as a single line. The tag
//! tells it from the record that lay there a lap ago, so the reader never writes to the ring.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::segment::{RingMemory, Segment};
use crate::protocol::{HEADER, violation};
use crate::types::Status;

pub(super) const SIZE: usize = 64 << 10;
pub(super) const MAX_RECORD: usize = SIZE / 4 - WORD;

const LINE: usize = 64;
const WORD: usize = 8;

/// Frames are gathered outside the ring until they are this long, and then published, so that the
/// peer works on one record while the next is written.
pub(super) const ENOUGH: usize = 512;

/// A reader that prefetched records of this length would take lines back from their writer.
const PREFETCHED: usize = 8 * LINE - WORD;

/// Where a ring is in its segment.
#[derive(Clone)]
pub(super) struct Ring {
    data: RingMemory<SIZE>,
    /// The offset of the word that says how far the reader has come.
    consumed: usize,
}

impl Ring {
    /// `data` is the offset of its `SIZE` bytes.
    pub(super) fn new(segment: Arc<Segment>, data: usize, consumed: usize) -> Self {
        let data = RingMemory::new(segment, data);
        Self { data, consumed }
    }

    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        self.data.word(position)
    }

    fn consumed(&self) -> &AtomicU64 {
        self.data.segment.u64_at(self.consumed)
    }
}

/// The tag of the record at `position`. On the first lap none is zero, as fresh memory is.
#[inline]
fn tag(position: u64) -> u32 {
    (position / LINE as u64 + 1) as u32
}

/// The room that a record of `len` bytes takes.
#[inline]
fn footprint(len: usize) -> u64 {
    (WORD + len).next_multiple_of(LINE) as u64
}

pub(super) struct Writer {
    ring: Ring,
    /// Where the open record starts.
    position: u64,
    /// The open record, which is not in the ring yet. A store to a line that the reader holds
    /// stalls the next atomic operation, so small frames cross together.
    staged: Box<[u8; ENOUGH]>,
    open: usize,
    /// From here on, every line starts with the header of the lap before.
    suspect_until: u64,
    /// The last known end of the room.
    limit: u64,
}

impl Writer {
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            staged: Box::new([0; _]),
            open: 0,
            suspect_until: 0,
            limit: SIZE as u64,
        }
    }

    #[inline]
    pub(super) fn open_len(&self) -> usize {
        self.open
    }

    /// Whether the open record can grow by `len` bytes, which must keep it within `MAX_RECORD`.
    #[inline]
    pub(super) fn has_room(&mut self, len: usize) -> bool {
        let end = self.position + footprint(self.open + len);
        end <= self.limit || end <= self.ask_reader()
    }

    #[inline(never)]
    fn ask_reader(&mut self) -> u64 {
        // A reader that lies here only has its own unread records overwritten.
        let consumed = self.ring.consumed().load(Ordering::Acquire);
        self.limit = consumed.saturating_add(SIZE as u64);
        self.limit
    }

    /// Adds a frame that there is room for to the open record, unless that would be `ENOUGH`.
    #[inline]
    pub(super) fn stage(&mut self, header: &[u8], body: &[u8]) -> bool {
        let end = self.open + header.len() + body.len();
        let Some(place) = self.staged.get_mut(self.open..end) else {
            return false;
        };
        let (first, second) = place.split_at_mut(header.len());
        self.open = end;
        with_usual_len(header, |header| first.copy_from_slice(header));
        second.copy_from_slice(body);
        true
    }

    /// Shows the reader the open record, and in it a last frame that there is room for.
    #[inline]
    pub(super) fn publish(&mut self, header: &[u8], body: &[u8]) {
        let (data, staged) = (&self.ring.data, std::mem::take(&mut self.open));
        let len = staged + header.len() + body.len();
        let (start, next) = (self.position, self.position + footprint(len));
        // The next header's place may hold an old record's bytes that happen to look like it.
        if next < self.suspect_until {
            let stale = data.word(next);
            if (stale.load(Ordering::Relaxed) >> 32) as u32 == tag(next) {
                stale.store(u64::from(!tag(next)) << 32, Ordering::Relaxed);
            }
        }
        if len > LINE - WORD {
            self.suspect_until = next + SIZE as u64;
        }
        self.position = next;
        // The first line is written last, since the reader takes it back whenever it looks.
        let place = start + (WORD + staged) as u64;
        data.write(place + header.len() as u64, body);
        with_usual_len(header, |header| data.write(place, header));
        if staged > 0 {
            data.write(start + WORD as u64, &self.staged[..staged]);
        }
        let word = u64::from(tag(start)) << 32 | len as u64;
        data.word(start).store(word, Ordering::Release);
    }
}

/// Compiles `copy` a second time for the usual length of a header, which spares a call of `memcpy`.
#[inline(always)]
fn with_usual_len(header: &[u8], copy: impl FnOnce(&[u8])) {
    match <&[u8; HEADER]>::try_from(header) {
        Ok(usual) => copy(&{ *usual }),
        Err(_) => copy(header),
    }
}

/// The header that a reader's next record will have, for one who does not hold the reader.
pub(crate) struct Word {
    header: NonNull<AtomicU64>,
    tag: u32,
    expected: usize,
    segment: Arc<Segment>,
}

// SAFETY: the pointer stands for a shared reference to an atomic.
unsafe impl Send for Word {}

impl Word {
    #[inline(always)]
    pub(crate) fn is_set(&self) -> bool {
        // SAFETY: the header lies in `self.segment`, which stays mapped.
        let header = unsafe { self.header.as_ref() };
        (header.load(Ordering::Relaxed) >> 32) as u32 == self.tag
    }

    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        prefetch(self.header.as_ptr(), self.expected);
    }
}

/// Asks for the rest of a record that may take `footprint` bytes. Once it is written, those lines
/// then cross beside its header, and not after that.
#[inline(always)]
fn prefetch(header: *const AtomicU64, footprint: usize) {
    for line in 1..footprint / LINE {
        crate::sys::prefetch(header.wrapping_byte_add(line * LINE));
    }
}

pub(super) struct Reader {
    ring: Ring,
    position: u64,
    reported: u64,
    /// The footprint of the last record, if the next is to be prefetched.
    expected: usize,
    /// The last record, out of the writer's reach.
    copy: Vec<u8>,
}

impl Reader {
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            position: 0,
            reported: 0,
            expected: 0,
            copy: Vec::new(),
        }
    }

    pub(super) fn next_word(&self) -> Word {
        Word {
            header: self.ring.header(self.position).into(),
            tag: tag(self.position),
            expected: self.expected,
            segment: self.ring.data.segment.clone(),
        }
    }

    /// Makes a word of this reader's the next one.
    #[inline]
    pub(super) fn advance(&self, word: &mut Word) {
        assert!(Arc::ptr_eq(&word.segment, &self.ring.data.segment));
        (word.header, word.tag) = (self.ring.header(self.position).into(), tag(self.position));
        word.expected = self.expected;
    }

    /// Watches the next header for a moment.
    #[inline]
    pub(super) fn linger(&self) {
        let (header, tag) = (self.ring.header(self.position), tag(self.position));
        for _ in 0..12 {
            prefetch(header, self.expected);
            if (header.load(Ordering::Relaxed) >> 32) as u32 == tag {
                return;
            }
            std::hint::spin_loop();
        }
    }

    /// A copy of the next record, if there is one.
    #[inline]
    pub(super) fn read(&mut self) -> Result<Option<&[u8]>, Status> {
        let header = self.ring.header(self.position).load(Ordering::Acquire);
        if (header >> 32) as u32 != tag(self.position) {
            return Ok(None);
        }
        let len = header as u32 as usize;
        if len > self.copy.len() {
            self.grow(len)?;
        }
        let start = self.position + WORD as u64;
        self.position += footprint(len);
        self.expected = if len < PREFETCHED {
            footprint(len) as usize
        } else {
            0
        };
        match self.copy.first_chunk_mut::<{ LINE - WORD }>() {
            Some(line) if len <= line.len() => self.ring.data.read(start, line),
            _ => self.ring.data.read(start, &mut self.copy[..len]),
        }
        Ok(Some(&self.copy[..len]))
    }

    #[cold]
    fn grow(&mut self, len: usize) -> Result<(), Status> {
        if len > MAX_RECORD {
            return Err(violation("a record that is too long for the ring"));
        }
        self.copy.resize(len.max(LINE), 0);
        Ok(())
    }

    /// Returns room to the writer a quarter of the ring at a time, and says whether it did. A
    /// writer that is short of room has always filled more than that.
    #[inline]
    pub(super) fn report(&mut self) -> bool {
        let due = self.position - self.reported >= SIZE as u64 / 4;
        if due {
            self.reported = self.position;
            self.ring.consumed().store(self.position, Ordering::Release);
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn ring() -> (Writer, Reader) {
        let segment = Arc::new(Segment::create(4096 + SIZE).unwrap().0);
        let ring = Ring::new(segment, 4096, 0);
        (Writer::new(ring.clone()), Reader::new(ring))
    }

    /// Bytes in which each line starts with the header that the next lap will expect there.
    fn decoy(position: u64, len: usize) -> Vec<u8> {
        let words = (1..).map(|word| position + 8 * word + SIZE as u64);
        let bytes = words.flat_map(|place| (u64::from(tag(place)) << 32 | 1).to_le_bytes());
        bytes.take(len).collect()
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            cases: 32,
            failure_persistence: None,
            ..Config::default()
        })]

        /// Each step writes a record of that length, or reads one.
        #[test]
        fn the_ring_behaves_like_a_queue(
            steps in prop::collection::vec(
                prop::option::of(prop_oneof![1..200usize, 1..=MAX_RECORD, Just(MAX_RECORD)]),
                0..400,
            )
        ) {
            let (mut writer, mut reader) = ring();
            let mut model = VecDeque::new();
            for step in steps {
                match step {
                    Some(len) if writer.has_room(len) => {
                        let record = decoy(writer.position, len);
                        let (start, rest) = record.split_at(len / 3);
                        match writer.stage(&[], start) {
                            true => writer.publish(&[], rest),
                            false => writer.publish(start, rest),
                        }
                        model.push_back(record);
                    }
                    Some(_) => prop_assert!(!model.is_empty(), "an empty ring has no room"),
                    None => {
                        prop_assert_eq!(reader.read().unwrap().map(Vec::from), model.pop_front());
                        reader.report();
                    }
                }
            }
        }
    }

    #[test]
    fn no_stale_record_is_read_where_the_tags_wrap_round() {
        let (mut writer, mut reader) = ring();
        let (wrap, lap) = ((LINE as u64) << 32, SIZE as u64);
        (writer.position, reader.position) = (wrap - 3 * lap, wrap - 3 * lap);
        reader.report();
        for len in [1, 57, 60, 4000, MAX_RECORD].into_iter().cycle().take(100) {
            let record = decoy(writer.position, len);
            assert!(writer.has_room(len));
            writer.publish(&[], &record);
            assert_eq!(reader.read().unwrap(), Some(&record[..]));
            assert_eq!(reader.read().unwrap(), None);
            reader.report();
        }
        assert!(reader.position > wrap + 2 * lap);
    }

    #[test]
    fn a_record_that_is_too_long_is_an_error() {
        let (writer, mut reader) = ring();
        let header = u64::from(tag(0)) << 32 | (MAX_RECORD as u64 + 1);
        writer.ring.header(0).store(header, Ordering::Release);
        assert!(reader.read().is_err());
    }
}
