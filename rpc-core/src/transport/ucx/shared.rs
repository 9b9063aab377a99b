//! A worker and its one endpoint, as the links between two processes share them.
//!
//! A worker is never shared between peers. One that stopped halfway through a write to UCX's
//! shared-memory queue would hold up all the others, and only the end of a worker is sure to end a
//! peer's access to the buffers that were on their way.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Instant;

use zerocopy::{FromZeros, IntoBytes};

use super::context::Context;
use super::host::NewDescriptors;
use super::inbox::{BATCH, CLOSED, Header, Kind};
use super::inboxes::{LinkId, MAX_LINKS};
use super::link::Transfers;
use super::wait::{self, Wait};
use super::worker::{Request, Worker};
use crate::sys::lock;
use crate::types::Status;

/// The rounds of progress that a link makes for the packets of others before its own may come.
const LOOKS: usize = 64;

/// This many frames go without waiting for more, so that the peer works on them while this side
/// writes the next.
pub(super) const EARLY_FRAMES: u32 = 32;

pub(super) struct SharedWorker {
    /// The server's name for this worker and its peer.
    pub(super) id: u64,
    /// What the peer's worker connects to.
    pub(super) address: Vec<u8>,
    /// [`Shared::batches`], for those who do not hold the lock.
    batches: AtomicU64,
    state: Mutex<Shared>,
}

pub(super) struct Shared {
    pub(super) wait: Wait,
    /// It is dropped before the fields below, whose memory it may touch until then.
    pub(super) worker: Worker,
    /// Messages that UCX could not send at once.
    sending: Vec<(Option<Request>, Vec<u8>)>,
    closing: Vec<Closing>,
    /// What closed links no longer need. It is dropped after the lock, since it may be the user's.
    finished: Vec<Transfers>,
    /// Packets that wait for those of other links, and the batches that have gone before them.
    batch: Vec<u8>,
    batch_frames: u32,
    batch_is_lone: bool,
    batches: u64,
    /// The links that got a packet lately, less those that have sent one since.
    expected: usize,
    /// Counts the progress made, so that links which take turns make it once for all.
    round: u64,
    /// Until the first link has been admitted.
    pub(super) descriptors: Option<NewDescriptors>,
    /// No new link may use it.
    pub(super) is_retired: bool,
    pub(super) last_close: Instant,
}

/// A link that has gone, whose memory UCX or the peer may still touch.
struct Closing {
    link: LinkId,
    /// The peer's number for it, until the peer has been told.
    peer: Option<LinkId>,
    transfers: Transfers,
}

impl SharedWorker {
    /// Makes a worker, and the task on the current runtime that waits for it.
    pub(super) fn new(context: &'static Context, id: u64) -> Result<Arc<Self>, Status> {
        let descriptors = NewDescriptors::watch();
        let worker = Worker::new(context)?;
        descriptors.close_on_exec();
        let shared = Arc::new(Self {
            id,
            address: worker.address()?,
            batches: AtomicU64::new(0),
            state: Mutex::new(Shared {
                wait: Wait::new(&worker)?,
                worker,
                sending: Vec::new(),
                closing: Vec::new(),
                finished: Vec::new(),
                batch: Vec::new(),
                batch_frames: 0,
                batch_is_lone: true,
                batches: 0,
                expected: 0,
                round: 0,
                descriptors: Some(descriptors),
                is_retired: false,
                last_close: Instant::now(),
            }),
        });
        wait::spawn_watcher(Arc::downgrade(&shared));
        Ok(shared)
    }

    #[inline]
    pub(super) fn lock(&self) -> Locked<'_> {
        Locked(self, Some(lock(&self.state)))
    }

    /// The number of the open batch.
    #[inline]
    pub(super) fn batches(&self) -> u64 {
        self.batches.load(Ordering::Relaxed)
    }
}

/// Tasks are woken when the lock is released, never under it.
pub(super) struct Locked<'a>(&'a SharedWorker, Option<MutexGuard<'a, Shared>>);

impl Deref for Locked<'_> {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        self.1.as_ref().expect("it is taken only on drop")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shared {
        self.1.as_mut().expect("it is taken only on drop")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut state) = self.1.take() else {
            return;
        };
        self.0.batches.store(state.batches, Ordering::Relaxed);
        if !state.worker.inboxes().woken.is_empty() || !state.finished.is_empty() {
            unlock_and_wake(state);
        }
    }
}

#[inline(never)]
fn unlock_and_wake(mut state: MutexGuard<'_, Shared>) {
    let woken = std::mem::take(&mut state.worker.inboxes().woken);
    let _finished = std::mem::take(&mut state.finished);
    drop(state);
    woken.into_iter().for_each(Waker::wake);
}

impl Shared {
    /// Whether a new link may use it.
    pub(super) fn has_room(&mut self) -> bool {
        let inboxes = self.worker.inboxes();
        !self.is_retired && inboxes.fault.is_none() && inboxes.len() < MAX_LINKS / 2
    }

    /// Whether it holds nothing for any link, open or closed.
    pub(super) fn is_empty(&mut self) -> bool {
        self.sending.is_empty() && self.worker.inboxes().len() == 0
    }

    /// Moves what can move for every link, and says whether anything did.
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        self.round += 1;
        let moved = self.worker.progress();
        if !self.sending.is_empty() || !self.closing.is_empty() {
            self.reap();
        }
        moved
    }

    /// Makes progress for a link that has no packet, unless another has since the link's last
    /// `round`. To look `afresh` is to go on until whatever has arrived for it has been found.
    #[inline]
    pub(super) fn look(&mut self, link: LinkId, round: &mut u64, afresh: bool) -> bool {
        let mut moved = false;
        if afresh || *round == self.round {
            self.wait.has_spun |= self.worker.inboxes().is_spinning(link);
            self.worker.inboxes().arrivals = 0;
            for _ in 0..LOOKS {
                let before = self.worker.inboxes().arrivals;
                let moves = self.progress();
                moved |= moves;
                let inboxes = self.worker.inboxes();
                let is_for_others = afresh || inboxes.arrivals > before;
                if !moves || !is_for_others || inboxes.get(link).has_packet() {
                    break;
                }
            }
            // A link that is alone in getting packets waits for nobody.
            match self.worker.inboxes().arrivals {
                0 => {}
                1 => self.expected = self.expected.max(1),
                more => self.expected = (self.expected + more).min(self.worker.inboxes().len()),
            }
        }
        *round = self.round;
        moved
    }

    /// The number of the open batch, if it has any packet.
    #[inline]
    pub(super) fn open_batch(&self) -> Option<u64> {
        (!self.batch.is_empty()).then_some(self.batches)
    }

    /// Sends a packet of `link`'s. While other links are about to send too, it waits for theirs,
    /// unless `link` is parked and so would not come back for it. Says whether it is the first to wait.
    #[inline]
    pub(super) fn submit(&mut self, link: LinkId, packet: &mut Vec<u8>, frames: u32) -> bool {
        if self.batch.len() + packet.len() > BATCH {
            self.send_batch();
        }
        let is_first = self.batch.is_empty();
        match is_first {
            true => std::mem::swap(&mut self.batch, packet),
            false => self.batch.extend_from_slice(packet),
        }
        self.batch_is_lone = is_first;
        self.batch_frames += frames;
        self.expected = self.expected.saturating_sub(1);
        if self.expected == 0
            || self.batch_frames >= EARLY_FRAMES
            || self.worker.inboxes().is_parked(link)
        {
            self.send_batch();
            return false;
        }
        is_first
    }

    /// Sends the open batch without waiting for more. A packet that has waited alone is a sign that
    /// fewer links answer than was expected.
    pub(super) fn send_held(&mut self) {
        if !self.batch.is_empty() {
            self.expected >>= u8::from(self.batch_is_lone);
            self.send_batch();
        }
    }

    #[inline]
    fn send_batch(&mut self) {
        // SAFETY: the bytes are kept until the request has ended or the worker is gone.
        match unsafe { self.worker.send(Kind::Batch, &self.batch) } {
            None => self.batch.clear(),
            request => {
                let batch = std::mem::take(&mut self.batch);
                self.keep_sending(request, batch);
            }
        }
        self.batch_frames = 0;
        self.batches += 1;
    }

    pub(super) fn send(&mut self, kind: Kind, message: Vec<u8>) {
        // SAFETY: as in `send_batch`.
        if let request @ Some(_) = unsafe { self.worker.send(kind, &message) } {
            self.keep_sending(request, message);
        }
    }

    #[cold]
    fn keep_sending(&mut self, request: Option<Request>, message: Vec<u8>) {
        self.sending.push((request, message));
        self.rearm();
    }

    /// Has the worker armed anew if any link is parked, as UCX asks after each new request.
    fn rearm(&mut self) {
        let inboxes = self.worker.inboxes();
        if inboxes.any_is_parked() {
            inboxes.woken.extend(self.wait.watcher.take());
        }
    }

    /// Whether UCX has a message that it could not send at once.
    #[inline]
    pub(super) fn is_sending(&self) -> bool {
        !self.sending.is_empty()
    }

    /// Asks for `link` to be woken when something comes for it, or by any progress if it
    /// `is_moving_data`.
    pub(super) fn arm(&mut self, link: LinkId, is_moving_data: bool) {
        self.worker.inboxes().park(link, is_moving_data);
        self.wait.has_spun = false;
        self.rearm();
    }

    /// Says that `link` may have begun an operation. If it is parked, it must be armed anew.
    pub(super) fn note_request(&mut self, link: LinkId) {
        self.worker.inboxes().signal(link);
    }

    pub(super) fn disarm(&mut self, link: LinkId) {
        self.worker.inboxes().spin(link);
        if !self.worker.inboxes().any_is_parked() {
            self.wait.unwatch();
        }
    }

    /// Ends a link, which the peer knows as `peer` if it was admitted.
    pub(super) fn close(&mut self, link: LinkId, peer: Option<LinkId>, transfers: Transfers) {
        self.send_held();
        // A link that was never admitted may mean that the path has failed, unknown to UCX.
        self.is_retired |= peer.is_none() || self.worker.port(link).check().is_err();
        self.last_close = Instant::now();
        self.worker.inboxes().stop_waking(link);
        self.worker.port(link).close();
        self.closing.push(Closing {
            link,
            peer,
            transfers,
        });
        self.reap();
        self.rearm();
    }

    /// Lets go of what has been sent, and of the closed links that nothing can touch any more.
    #[inline(never)]
    fn reap(&mut self) {
        let mut closing = std::mem::take(&mut self.closing);
        let over: Vec<_> = closing.extract_if(.., |one| self.wind_down(one)).collect();
        self.closing = closing;
        for Closing {
            link, transfers, ..
        } in over
        {
            self.worker.inboxes().remove(link);
            self.finished.push(transfers);
        }
        (self.sending).retain_mut(|(request, _)| !self.worker.has_ended(request));
    }

    /// Tells the peer once this side is done with its regions, and says whether the peer is done
    /// with this side's too.
    fn wind_down(&mut self, closing: &mut Closing) -> bool {
        if !self.worker.port(closing.link).wind_down() {
            return false;
        }
        if let Some(peer) = closing.peer.take() {
            let header = Header {
                link: peer.into(),
                kind: CLOSED,
                ..Header::new_zeroed()
            };
            self.send(Kind::Batch, header.as_bytes().to_vec());
        }
        !closing.transfers.regions.any_is_exposed()
            || self.worker.inboxes().get(closing.link).peer_has_closed
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.wait.watcher.take().into_iter().for_each(Waker::wake);
    }
}
