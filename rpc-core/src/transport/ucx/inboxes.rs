//! The inboxes of the links that share a worker, and which links to wake. Nothing here calls UCX.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::task::{Poll, Waker};

use zerocopy::FromBytes;

use super::inbox::{CLOSED, Header, Inbox, Join, Label};
use crate::protocol::violation;
use crate::types::Status;

/// The links of one worker, with those that are still closing.
pub(super) const MAX_LINKS: usize = 1 << 10;

/// A side's own number for a link. Above its place in the table it counts links, so that what was
/// sent to an earlier one in that place is dropped.
pub(super) type LinkId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// It is about to be looked at, and will then be armed or disarmed.
    Awake,
    /// It must be woken when something comes for it. One that `is_moving_data` is woken by any
    /// progress, which may be its own.
    Parked { is_moving_data: bool },
    /// It makes progress itself, though perhaps not for long.
    Spinning,
}

struct Entry {
    id: LinkId,
    inbox: Inbox,
    mode: Mode,
    has_fired: bool,
    waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Inboxes {
    entries: Vec<Option<Box<Entry>>>,
    len: usize,
    opened: u32,
    parked: usize,
    /// It holds every link that is parked while it moves data.
    moving_data: Vec<LinkId>,
    /// Counts the packets that found their inbox empty.
    pub(super) arrivals: usize,
    /// To be woken once the worker's lock has been released.
    pub(super) woken: Vec<Waker>,
    /// The first error that ends every link.
    pub(super) fault: Option<Status>,
}

impl Inboxes {
    /// Makes the inbox of a link that admits the peer who shows `token`.
    pub(super) fn open(&mut self, token: u128) -> Option<LinkId> {
        let free = self.entries.iter().position(Option::is_none);
        let place = free.or(Some(self.entries.len()).filter(|next| *next < MAX_LINKS))?;
        self.opened = self.opened.wrapping_add(MAX_LINKS as u32);
        let id = self.opened | place as u32;
        self.entries
            .resize_with(self.entries.len().max(place + 1), || None);
        self.entries[place] = Some(Box::new(Entry {
            id,
            inbox: Inbox::new(token),
            mode: Mode::Awake,
            has_fired: false,
            waker: None,
        }));
        self.len += 1;
        Some(id)
    }

    pub(super) fn remove(&mut self, id: LinkId) {
        self.stop_waking(id);
        self.entries[id as usize % MAX_LINKS] = None;
        self.len -= 1;
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn ids(&self) -> Vec<LinkId> {
        self.entries
            .iter()
            .flatten()
            .map(|entry| entry.id)
            .collect()
    }

    #[inline]
    fn find(&mut self, id: LinkId) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(id as usize % MAX_LINKS)?;
        entry.as_deref_mut().filter(|entry| entry.id == id)
    }

    #[inline]
    fn entry(&mut self, id: LinkId) -> &mut Entry {
        self.find(id).expect("the link is open")
    }

    #[inline]
    pub(super) fn get(&mut self, id: LinkId) -> &mut Inbox {
        &mut self.entry(id).inbox
    }

    #[cold]
    pub(super) fn fail(&mut self, status: Status) {
        self.fault.get_or_insert(status);
        self.ids().into_iter().for_each(|id| self.signal(id));
    }

    pub(super) fn put_join(&mut self, message: &[u8]) {
        if let Ok((join, address)) = Join::ref_from_prefix(message)
            && let Some(entry) = self.find(join.link.get())
        {
            entry.inbox.put_join(join, address);
            self.signal(join.link.get());
        }
    }

    #[inline]
    pub(super) fn put_batch(&mut self, mut batch: &[u8]) {
        while !batch.is_empty() {
            let split = Header::ref_from_prefix(batch)
                .ok()
                .and_then(|(header, rest)| {
                    Some((header, rest.split_at_checked(header.len.get().into())?))
                });
            let Some((header, (body, rest))) = split else {
                return self.fail(violation("a packet that is cut short"));
            };
            batch = rest;
            let Some(Entry { inbox, mode, .. }) = self.find(header.link.get()) else {
                continue;
            };
            let (was_empty, is_parked) = (!inbox.has_packet(), matches!(mode, Mode::Parked { .. }));
            match header.kind {
                CLOSED => inbox.peer_has_closed = true,
                _ => inbox.put_packet(*header, body),
            }
            self.arrivals += usize::from(was_empty && inbox.has_packet());
            if is_parked {
                self.signal(header.link.get());
            }
        }
    }

    /// Says whether the rendezvous was kept.
    pub(super) fn put_slice(&mut self, label: &[u8], len: usize, data: NonNull<c_void>) -> bool {
        let Ok(label) = Label::read_from_bytes(label) else {
            self.fail(violation("a slice with no label"));
            return false;
        };
        let entry = self.find(label.link.get());
        let is_kept = entry.is_some_and(|entry| entry.inbox.put_slice(label, len, data));
        self.signal(label.link.get());
        is_kept
    }

    #[inline]
    pub(super) fn any_is_parked(&self) -> bool {
        self.parked > 0
    }

    #[inline]
    pub(super) fn is_spinning(&mut self, id: LinkId) -> bool {
        self.entry(id).mode == Mode::Spinning
    }

    #[inline]
    pub(super) fn is_parked(&mut self, id: LinkId) -> bool {
        matches!(self.entry(id).mode, Mode::Parked { .. })
    }

    fn set_mode(&mut self, id: LinkId, mode: Mode) {
        let is_parked = |mode| usize::from(matches!(mode, Mode::Parked { .. }));
        let before = std::mem::replace(&mut self.entry(id).mode, mode);
        self.parked = self.parked + is_parked(mode) - is_parked(before);
    }

    pub(super) fn park(&mut self, id: LinkId, is_moving_data: bool) {
        self.set_mode(id, Mode::Parked { is_moving_data });
        self.entry(id).has_fired = false;
        if is_moving_data && !self.moving_data.contains(&id) {
            self.moving_data.push(id);
        }
    }

    pub(super) fn spin(&mut self, id: LinkId) {
        self.set_mode(id, Mode::Spinning);
    }

    pub(super) fn stop_waking(&mut self, id: LinkId) {
        self.set_mode(id, Mode::Awake);
        let waker = self.entry(id).waker.take();
        self.woken.extend(waker);
    }

    /// Wakes the link if it is parked.
    pub(super) fn signal(&mut self, id: LinkId) {
        let is_parked = |entry: &&mut Entry| matches!(entry.mode, Mode::Parked { .. });
        if let Some(entry) = self.find(id).filter(is_parked) {
            entry.has_fired = true;
            self.stop_waking(id);
        }
    }

    /// Says that the worker has made progress.
    #[inline]
    pub(super) fn signal_moving_data(&mut self) {
        while let Some(id) = self.moving_data.pop() {
            let waiting = Mode::Parked {
                is_moving_data: true,
            };
            if self.find(id).is_some_and(|entry| entry.mode == waiting) {
                self.signal(id);
            }
        }
    }

    /// Ready once for each time that the link has been woken.
    pub(super) fn poll_wake(&mut self, id: LinkId, waker: &Waker) -> Poll<()> {
        let entry = self.entry(id);
        if std::mem::take(&mut entry.has_fired) {
            return Poll::Ready(());
        }
        if !entry.waker.as_ref().is_some_and(|old| old.will_wake(waker)) {
            entry.waker = Some(waker.clone());
        }
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    fn admitted(inboxes: &mut Inboxes) -> LinkId {
        let id = inboxes.open(7).unwrap();
        inboxes.put_join(Join::new(id, 7, 0).as_bytes());
        id
    }

    fn packet(link: LinkId, number: u16) -> Vec<u8> {
        let header = Header {
            link: link.into(),
            number: number.into(),
            len: 1.into(),
            ..Header::new_zeroed()
        };
        [header.as_bytes(), &[1]].concat()
    }

    #[test]
    fn a_batch_wakes_the_parked_links_that_it_is_for_and_no_other() {
        let mut inboxes = Inboxes::default();
        let [parked, spinning, other] = [(); 3].map(|()| admitted(&mut inboxes));
        for id in [parked, spinning, other] {
            inboxes.park(id, false);
            assert!(inboxes.poll_wake(id, Waker::noop()).is_pending());
        }
        inboxes.spin(spinning);
        inboxes.put_batch(&[packet(parked, 0), packet(spinning, 0), packet(parked, 1)].concat());
        inboxes.signal_moving_data();
        assert_eq!(
            (inboxes.woken.len(), inboxes.arrivals, inboxes.parked),
            (1, 2, 1)
        );
        let fired =
            [parked, parked, spinning, other].map(|id| inboxes.poll_wake(id, Waker::noop()));
        assert_eq!(
            fired.map(|poll| poll.is_ready()),
            [true, false, false, false]
        );
    }

    #[test]
    fn what_was_sent_to_a_closed_link_never_reaches_the_next() {
        let mut inboxes = Inboxes::default();
        let old = admitted(&mut inboxes);
        inboxes.remove(old);
        let new = admitted(&mut inboxes);
        inboxes.put_batch(&packet(old, 0));
        assert!(!inboxes.get(new).has_packet() && inboxes.fault.is_none());
    }

    #[test]
    fn a_bad_packet_fails_only_its_link_unless_the_batch_cannot_be_read() {
        let mut inboxes = Inboxes::default();
        let [bad, good] = [(); 2].map(|()| admitted(&mut inboxes));
        inboxes.put_batch(&[packet(bad, 1000), packet(good, 0)].concat());
        assert!(inboxes.get(bad).fault.is_some() && inboxes.fault.is_none());
        assert!(inboxes.get(good).has_packet());
        inboxes.put_batch(&packet(good, 1)[..size_of::<Header>()]);
        assert!(inboxes.fault.is_some());
    }
}
