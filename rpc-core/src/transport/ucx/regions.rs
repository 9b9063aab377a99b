//! Regions through UCX's one-sided operations, where those keep what regions promise.
//!
//! That takes a NIC that checks a key: on other lanes UCX sends the bare address, and copies with
//! no regard for words. It also takes a region that may be read and written, because a UCX key
//! allows both. Atomics travel in frames.

use std::collections::{HashMap, VecDeque};
use std::ptr;
use std::sync::Arc;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::context::{Context, Registration};
use super::worker::{Port, Request};
use crate::memory::{Access, Exposed};
use crate::protocol::{Action, Completion, RemoteKey, Work, violation};
use crate::transport::LinkEvent;
use crate::transport::bulk::landing::Landing;
use crate::types::Status;

/// The most that one operation moves, and so about the most that a packet waits behind.
const PIECE: usize = 256 << 10;

/// The reads in a row that may overlap. Anything else runs alone, since UCX orders nothing.
const MAX_READS: usize = 16;

const WORD: usize = size_of::<u64>();

/// Travels in a packet of its own, in order with the frames.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Notice {
    kind: u8,
    value: U64,
}

/// The value is a region's number, and its key follows.
const OPENED: u8 = 0;
/// The value is a region's number.
const CLOSED: u8 = 1;
/// The value is that of a write which has taken place.
const WRITTEN: u8 = 2;

fn notice(kind: u8, value: u64, rest: &[u8]) -> Vec<u8> {
    let value = value.into();
    [Notice { kind, value }.as_bytes(), rest].concat()
}

struct Job {
    work: Work,
    request: Option<Request>,
    /// The bytes that operations have covered.
    covered: usize,
    /// It is a write that notifies, and is past its bytes. It waits while any notice is unsent.
    notifying: bool,
    /// Its last operation has begun.
    ending: bool,
    landing: Option<Landing>,
}

/// It must outlive its requests, and the peer's.
#[derive(Default)]
pub(super) struct Regions {
    /// Each is registered by itself, so that its key reaches nothing else, and ends with it.
    exposed: HashMap<u64, (Registration, Arc<Exposed>)>,
    numbered: u64,
    /// These must be sent before any later frame.
    pub(super) notices: VecDeque<Vec<u8>>,
    waiting: VecDeque<Work>,
    running: VecDeque<Job>,
}

impl Regions {
    pub(super) fn expose(
        &mut self,
        context: &Context,
        memory: &Arc<Exposed>,
        access: Access,
    ) -> Option<RemoteKey> {
        if access != Access::READ | Access::WRITE {
            return None;
        }
        // SAFETY: the memory is kept with its registration, and dropped after it.
        let registration = unsafe { context.register(memory.as_ptr(), memory.len()) }.ok()?;
        let key = registration.key().ok()?;
        self.numbered += 1;
        self.notices.push_back(notice(OPENED, self.numbered, &key));
        (self.exposed).insert(self.numbered, (registration, memory.clone()));
        Some([self.numbered, memory.as_ptr().expose_provenance() as u64])
    }

    pub(super) fn unexpose(&mut self, [region, _]: RemoteKey) {
        self.exposed.remove(&region);
        self.notices.push_back(notice(CLOSED, region, &[]));
    }

    #[inline]
    pub(super) fn any_is_exposed(&self) -> bool {
        !self.exposed.is_empty()
    }

    pub(super) fn submit(&mut self, work: Work) {
        self.waiting.push_back(work);
    }

    /// Acts on a notice from the peer.
    pub(super) fn on_notice(
        &mut self,
        port: &mut Port<'_>,
        notice: &[u8],
    ) -> Result<LinkEvent<'static>, Status> {
        let malformed = || violation("a malformed notice");
        let (notice, key) = Notice::ref_from_prefix(notice).map_err(|_| malformed())?;
        let value = notice.value.get();
        match notice.kind {
            // SAFETY: nothing can check a key, and UCX trusts the peer with far more.
            OPENED if !key.is_empty() => unsafe { port.unpack_rkey(value, key) }?,
            CLOSED if self.running.iter().all(|job| job.work.key[0] != value) => {
                // SAFETY: no job is using it.
                unsafe { port.destroy_rkey(value) }
            }
            WRITTEN => return Ok(LinkEvent::Notified(value as u32)),
            _ => return Err(malformed()),
        }
        Ok(LinkEvent::Busy)
    }

    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.waiting.is_empty() || !self.running.is_empty()
    }

    /// Moves the work on. It gives the next job that has ended, or says that an operation began.
    pub(super) fn advance(
        &mut self,
        port: &mut Port<'_>,
    ) -> Result<Option<LinkEvent<'static>>, Status> {
        while let Some(work) = self.next_work() {
            let pool = &port.context().pool;
            let landing = match work.action {
                Action::Read { len } => Landing::new(pool, pool.limit(), len).map(Some),
                _ => Ok(None),
            };
            match landing {
                Err(status) => return Ok(Some(LinkEvent::Completed(work.token, Err(status)))),
                Ok(landing) => self.running.push_back(Job {
                    work,
                    request: None,
                    covered: 0,
                    notifying: false,
                    ending: false,
                    landing,
                }),
            }
        }
        let mut began = false;
        for job in &mut self.running {
            while port.has_ended(&mut job.request)
                && !job.ending
                && (!job.notifying || self.notices.is_empty())
                && port.check().is_ok()
            {
                job.step(port, &mut self.notices)?;
                began = true;
            }
        }
        let has_ended = |job: &Job| job.ending && job.request.is_none();
        // UCX may report a flush of a failed endpoint as done.
        if !self.running.front().is_some_and(has_ended) || port.check().is_err() {
            return Ok(began.then_some(LinkEvent::Busy));
        }
        let job = self.running.pop_front().expect("it has ended");
        let completion = match job.landing {
            // SAFETY: its operations cover it, and each has ended well.
            Some(landing) => Completion::Read(unsafe { landing.finish() }),
            None => Completion::Written,
        };
        Ok(Some(LinkEvent::Completed(job.work.token, Ok(completion))))
    }

    /// The next work, if it may start. None does while notices could pile up.
    fn next_work(&mut self) -> Option<Work> {
        let reads = |work: &Work| matches!(work.action, Action::Read { .. });
        let next = self.waiting.front()?;
        let fits = (self.running.back())
            .is_none_or(|last| reads(&last.work) && reads(next) && self.running.len() < MAX_READS);
        (fits && self.notices.is_empty()).then(|| self.waiting.pop_front())?
    }
}

impl Job {
    /// Begins its next operation. A write that notifies flushes twice: its bytes before the notice
    /// is sent, and the notice before it ends, since the caller may then close the connection.
    fn step(&mut self, port: &mut Port<'_>, notices: &mut VecDeque<Vec<u8>>) -> Result<(), Status> {
        let (covered, [region, start]) = (self.covered, self.work.key);
        let offset = self.work.offset + covered;
        let remote = port.locate(region, start.wrapping_add(offset as u64))?;
        // UCX cuts an operation up from its start, so a long one starts at a word.
        let aligned = offset.is_multiple_of(WORD);
        let count =
            (self.work.action).piece_len(covered, offset, if aligned { PIECE } else { WORD });
        self.covered += count;
        self.request = match (&mut self.work.action, &mut self.landing) {
            (Action::FetchAdd { .. } | Action::CompareSwap { .. }, _) => {
                return Err(violation("a key that allows atomics"));
            }
            (Action::Read { .. }, Some(landing)) if count > 0 => {
                let into =
                    ptr::slice_from_raw_parts_mut(landing.start().wrapping_add(covered), count);
                // SAFETY: the job, and with it the key, is kept until its request has ended or the
                // worker is gone. This part of the landing is no other operation's.
                unsafe { port.get(remote, into) }
            }
            (Action::Write { data, .. }, _) if count > 0 => {
                // SAFETY: as above.
                unsafe { port.put(remote, &data[covered..self.covered]) }
            }
            (Action::Write { immediate, .. }, _) if immediate.is_some() => {
                if std::mem::replace(&mut self.notifying, true) {
                    let value = immediate.take();
                    notices.extend(value.map(|value| notice(WRITTEN, value.into(), &[])));
                    None
                } else {
                    port.flush()
                }
            }
            (action, _) => {
                self.ending = true;
                matches!(action, Action::Write { .. })
                    .then(|| port.flush())
                    .flatten()
            }
        };
        Ok(())
    }
}
