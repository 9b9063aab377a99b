//! Loans and regions: all of a link that is not the frames in its packets.

use std::collections::VecDeque;
use std::sync::Arc;

use super::exposed::ExposedRegions;
use super::fetches::{Fetched, Fetches};
use super::lane::{Lane, LaneKind, LinkHandle, Mail, PROBE};
use super::loans::{Loans, PULL_THRESHOLD};
use super::nic::{Agreement, Nic, WorkCompletion};
use super::outbox::Notes;
use super::packet::{Kind, Note, breach};
use super::rma_queue::{Ended, RmaQueue};
use crate::memory::{Access, Exposed};
use crate::protocol::{Action, RemoteKey, Ticket, Work};
use crate::transport::LinkEvent;
use crate::types::{Counters, Status};

/// No more work on regions starts while this many results wait for their notes to be sent.
const MAX_HELD: usize = 1024;

/// What a link needs from whoever set it up.
pub(crate) trait Path: Send {
    /// On a client, connects another lane and gives it to the link's handle. A server waits.
    fn open(&self, _kind: LaneKind) {}

    /// A request has failed.
    fn on_failure(&self, _failed: WorkCompletion) {}

    /// The device and the route, for people to read.
    fn details(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// For a link that has no peer yet, or carries only packets.
impl Path for () {}

enum LaneState<N: Nic> {
    Closed,
    Opening,
    /// The client's probe is yet to come.
    Accepted(Lane<N>),
    Open(Lane<N>),
    Failed(Status),
}

/// The lanes are dropped first, since the NIC may touch what the other fields hold until then.
pub(super) struct Remote<N: Nic> {
    /// All but that for packets.
    lanes: [LaneState<N>; 3],
    pub(super) loans: Loans,
    fetches: Fetches,
    work: RmaQueue,
    exposed: ExposedRegions<N>,
    pub(super) notes: Notes,
    /// What the link has to report.
    pub(super) ready: VecDeque<LinkEvent<'static>>,
    /// Results that are ready once so many notes have been sealed, so that no frame that follows a
    /// write can overtake its notification.
    held: VecDeque<(u64, LinkEvent<'static>)>,
    pub(super) agreement: Agreement,
    pub(super) path: Box<dyn Path>,
    pub(super) handle: Arc<LinkHandle<N>>,
}

impl<N: Nic> Remote<N> {
    pub(super) fn new(handle: Arc<LinkHandle<N>>) -> Self {
        Self {
            lanes: [const { LaneState::Closed }; 3],
            loans: Loans::new(),
            fetches: Fetches::default(),
            work: RmaQueue::new(),
            exposed: ExposedRegions::new(),
            notes: Notes::default(),
            ready: VecDeque::new(),
            held: VecDeque::new(),
            agreement: Agreement::default(),
            path: Box::new(()),
            handle,
        }
    }

    pub(super) fn start(&mut self, agreement: Agreement, path: Box<dyn Path>) {
        (self.agreement, self.path) = (agreement, path);
        self.work.max_answers = agreement.reads;
    }

    pub(super) fn bytes_copied(&self) -> u64 {
        self.loans.bytes_copied + self.fetches.bytes_copied + self.work.bytes_copied
    }

    pub(super) fn pinned_bytes(&self) -> u64 {
        let pinned = |lane: &LaneState<N>| match lane {
            LaneState::Open(lane) => u64::from(lane.memory().len),
            _ => 0,
        };
        self.lanes.iter().map(pinned).sum()
    }

    pub(super) fn open(&mut self, kind: LaneKind) {
        let lane = &mut self.lanes[place(kind)];
        if matches!(lane, LaneState::Closed) {
            *lane = LaneState::Opening;
            self.path.open(kind);
        }
    }

    pub(super) fn awaits_bulk_lane(&self) -> bool {
        let lane = &self.lanes[place(LaneKind::Bulk)];
        matches!(lane, LaneState::Opening | LaneState::Accepted(_))
    }

    pub(super) fn fetch(
        &mut self,
        [number, ..]: Ticket,
        len: usize,
        token: Option<u64>,
    ) -> Result<(), Status> {
        if len >= PULL_THRESHOLD && token.is_some() {
            self.open(LaneKind::Bulk);
        }
        let (seat, notes) = (&self.handle.seat, &mut self.notes);
        let fetched = (self.fetches).fetch(seat, notes, number as u32, len, token)?;
        self.report(fetched);
        Ok(())
    }

    fn report(&mut self, fetched: Fetched) {
        let event = fetched.map(|(token, bytes)| LinkEvent::Fetched(token, bytes));
        self.ready.extend(event);
    }

    pub(super) fn expose(&mut self, memory: &Arc<Exposed>, access: Access) -> Option<RemoteKey> {
        let lacks_atomics = access.contains(Access::ATOMIC) && !self.agreement.atomics;
        let lacks_lane = matches!(self.lanes[place(LaneKind::Target)], LaneState::Failed(_));
        if lacks_atomics || lacks_lane || !self.agreement.regions {
            return None;
        }
        let key = self.exposed.expose(&self.handle, memory, access)?;
        self.open(LaneKind::Target);
        Some(key)
    }

    pub(super) fn unexpose(&mut self, key: RemoteKey) {
        let nic = &self.handle.seat.group.device.nic;
        self.exposed.unexpose(nic, &mut self.notes, key);
    }

    pub(super) fn submit(&mut self, work: Work) {
        let is_atomic = !matches!(work.action, Action::Read { .. } | Action::Write { .. });
        if self.agreement.regions && (self.agreement.atomics || !is_atomic) {
            self.open(LaneKind::Initiator);
            self.work.add(work);
        } else {
            let status = breach("offered what this connection cannot do");
            (self.ready).push_back(LinkEvent::Completed(work.token, Err(status)));
        }
    }

    /// Whether a packet would have a trailer.
    #[inline]
    pub(super) fn has_trailer(&self) -> bool {
        self.notes.len() > 0 || self.loans.has_slices()
    }

    /// Whether anything waits for this side's link to be looked at again.
    pub(super) fn is_behind(&self) -> bool {
        self.notes.len() + self.ready.len() > 0
            || self.loans.has_unsent()
            || self.fetches.has_unpulled()
            || self.work.has_unpushed()
    }

    /// Posts all that the other lanes have room for.
    pub(super) fn push(&mut self, counters: &mut Counters) -> Result<(), Status> {
        let seat = &self.handle.seat;
        match &mut self.lanes[place(LaneKind::Bulk)] {
            LaneState::Open(lane) => {
                self.loans.push(lane, counters)?;
                self.fetches.pull(lane, seat, &mut self.notes)?;
            }
            LaneState::Failed(_) => self.fetches.pull_all_in_slices(&mut self.notes)?,
            _ => {}
        }
        match &mut self.lanes[place(LaneKind::Initiator)] {
            LaneState::Open(lane) if self.held.len() < MAX_HELD => {
                self.work.push(lane, seat, counters)?;
            }
            LaneState::Failed(status) => self.work.refuse_all(status),
            _ => {}
        }
        self.take_ended();
        Ok(())
    }

    fn take_ended(&mut self) {
        while let Some(ended) = self.work.ended.pop_front() {
            let Ended {
                token,
                outcome,
                notice,
            } = ended;
            let event = LinkEvent::Completed(token, outcome);
            if let Some(value) = notice {
                self.notes.push(Kind::Notify, 0, value);
            } else if self.held.is_empty() {
                self.ready.push_back(event);
                continue;
            }
            let notes = self.notes.sealed + self.notes.len() as u64;
            self.held.push_back((notes, event));
        }
    }

    /// Follows the sealing of notes.
    pub(super) fn release_held(&mut self) {
        let is_due = |(notes, _): &&(u64, _)| *notes <= self.notes.sealed;
        let count = self.held.iter().take_while(is_due).count();
        (self.ready).extend(self.held.drain(..count).map(|(_, event)| event));
    }

    pub(super) fn read_trailer(&mut self, mut trailer: &[u8]) -> Result<(), Status> {
        while !trailer.is_empty() {
            let note = Note::take(&mut trailer)?;
            match note.kind {
                Kind::Slice => {
                    let bytes = std::mem::take(&mut trailer);
                    let fetched = self.fetches.on_slice(&self.handle.seat, note, bytes)?;
                    self.report(fetched);
                }
                Kind::Pull | Kind::PullSlices | Kind::Decline => self.loans.on_note(note)?,
                Kind::Key | Kind::NoKey | Kind::Forget => {
                    self.work.on_note(note)?;
                    if note.kind == Kind::Key {
                        self.open(LaneKind::Initiator);
                    }
                }
                Kind::Notify => self.ready.push_back(LinkEvent::Notified(note.value.get())),
                Kind::NoLane => {
                    let kind = LaneKind::from_number(note.number.get());
                    let kind = kind.filter(|kind| *kind != LaneKind::Packets);
                    let kind = kind.ok_or_else(|| breach("named a lane that there is not"))?;
                    let status = Status::unavailable(
                        "the client could not connect the RDMA queue pair for regions; see its log",
                    );
                    self.give_up(kind.mirrored(), status);
                }
            }
        }
        Ok(())
    }

    fn give_up(&mut self, kind: LaneKind, status: Status) {
        let lane = &mut self.lanes[place(kind)];
        if matches!(lane, LaneState::Closed | LaneState::Opening) {
            *lane = LaneState::Failed(status);
        }
    }

    /// Takes in what other threads have left, and fails with the first fault among that.
    pub(super) fn read_mail(&mut self) -> Result<(), Status> {
        let mut outcome = Ok(());
        for mail in self.handle.take_mail() {
            match mail {
                Mail::Connected(kind, lane) => self.lanes[place(kind)] = LaneState::Open(lane),
                Mail::Accepted(kind, lane) => self.lanes[place(kind)] = LaneState::Accepted(lane),
                Mail::NoLane(kind, status) => {
                    tracing::warn!("no further RDMA queue pair: {}", status.message());
                    self.notes.push(Kind::NoLane, kind as u32, 0);
                    self.give_up(kind, status);
                }
                Mail::Opened(number, opened) => {
                    let nic = &self.handle.seat.group.device.nic;
                    self.exposed.on_opened(nic, &mut self.notes, number, opened);
                }
                Mail::Fault(status) => outcome = outcome.and(Err(status)),
            }
        }
        outcome
    }

    pub(super) fn on_sent(&mut self, kind: LaneKind, id: u64) {
        match kind {
            _ if id == PROBE => {}
            LaneKind::Bulk => self.loans.on_sent(id),
            _ => {
                self.work.on_sent(id);
                self.take_ended();
            }
        }
    }

    pub(super) fn on_received(&mut self, kind: LaneKind, len: u32) -> Result<(), Status> {
        if matches!(self.lanes[place(kind)], LaneState::Open(_)) {
            let fetched = self.fetches.on_received(len)?;
            self.report(fetched);
            return Ok(());
        }
        // This is the probe. The lane was sent before it was accepted, but may be unread.
        let outcome = self.read_mail();
        let lane = &mut self.lanes[place(kind)];
        *lane = match std::mem::replace(lane, LaneState::Closed) {
            LaneState::Accepted(lane) => LaneState::Open(lane),
            other => other,
        };
        outcome
    }
}

fn place(kind: LaneKind) -> usize {
    kind as usize - 1
}
