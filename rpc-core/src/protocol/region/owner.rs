//! The side whose memory a region is.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use zerocopy::{IntoBytes, TryFromBytes};

use super::{
    Announcement, Command, MAX_NOTICES, MAX_PIECES, MAX_REGIONS, Opcode, PIECE, Piece, TAKEN, check,
};
use crate::memory::{Access, Exposed, Payload};
use crate::protocol::frame::{Frame, Header, Kind, violation};
use crate::protocol::{OneSided, Protocol, RemoteKey, register};
use crate::types::Status;

struct Local {
    memory: Arc<Exposed>,
    access: Access,
    key: Option<RemoteKey>,
    /// The peer has been asked to stop.
    revoking: bool,
    notices: Notices,
    listener: Option<Waker>,
}

#[derive(Default)]
struct Notices {
    kept: VecDeque<u16>,
    /// Those that have been taken, and that the peer has not heard of.
    unreported: usize,
    /// The peer has sent more than it may, so none is kept from then on.
    overrun: bool,
}

impl Notices {
    fn push(&mut self, notice: u16) {
        self.overrun |= self.kept.len() == MAX_NOTICES;
        if !self.overrun {
            self.kept.push_back(notice);
        }
    }

    fn pop(&mut self) -> Option<Result<u16, Status>> {
        let Some(notice) = self.kept.pop_front() else {
            let overrun = || Err(violation("more notifications than a region keeps"));
            return self.overrun.then(overrun);
        };
        self.unreported += 1;
        Some(Ok(notice))
    }
}

#[derive(Default)]
pub(super) struct Owner {
    /// By number. A number is free again once the peer has agreed to its revocation.
    regions: Vec<Option<Local>>,
    exposed: usize,
    pub(super) answers: VecDeque<Payload>,
    /// Once the connection has closed, what each region had not taken.
    left_over: Vec<Notices>,
}

impl Owner {
    fn get(&mut self, number: u32) -> Option<&mut Local> {
        self.regions.get_mut(number as usize)?.as_mut()
    }

    /// Gives up every region, and keeps only their notifications.
    pub(super) fn into_closed(self, woken: &mut Vec<Waker>) -> Self {
        let mut close = |local: Local| {
            woken.extend(local.listener);
            local.notices
        };
        let regions = self.regions.into_iter();
        Self {
            left_over: Vec::from_iter(
                regions.map(|local| local.map(&mut close).unwrap_or_default()),
            ),
            ..Self::default()
        }
    }
}

/// A key to `memory`, with as much of `access` as the link can be left to carry out.
fn open(
    link: &mut dyn OneSided,
    memory: &Arc<Exposed>,
    access: Access,
) -> Option<(RemoteKey, Access)> {
    let access = match link.has_atomics() {
        true => access,
        false => access.without(Access::ATOMIC),
    };
    if access == Access::NONE {
        return None;
    }
    Some((link.expose(memory, access)?, access))
}

impl Protocol {
    /// Whether the peer may act on this side's memory at any time.
    #[inline]
    pub(crate) fn has_exposed(&self) -> bool {
        self.regions.owner.exposed > 0
    }

    /// Announces a region and returns its number. `link` is asked for a key to it.
    pub(crate) fn expose(
        &mut self,
        handle: u64,
        memory: &Arc<Exposed>,
        access: Access,
        link: Option<&mut dyn OneSided>,
    ) -> Result<u16, Status> {
        let owner = &mut self.regions.owner;
        if owner.exposed == MAX_REGIONS {
            let problem = format!("a connection can expose {MAX_REGIONS} regions; revoke some");
            return Err(Status::resource_exhausted(problem));
        }
        if owner.exposed == owner.regions.len() {
            owner.regions.push(None);
        }
        let number = owner.regions.iter().rposition(Option::is_none).unwrap_or(0);
        let (key, key_access) = link.and_then(|link| open(link, memory, access)).unzip();
        owner.exposed += 1;
        owner.regions[number] = Some(Local {
            memory: memory.clone(),
            access,
            key,
            revoking: false,
            notices: Notices::default(),
            listener: None,
        });
        let announcement = Announcement {
            handle: handle.into(),
            len: (memory.len() as u64).into(),
            key: key.unwrap_or_default().map(Into::into),
            key_access: key_access.unwrap_or(Access::NONE).0,
            access: access.0,
        };
        self.tell(Kind::Expose, number as u16, announcement.as_bytes());
        Ok(number as u16)
    }

    /// Asks the peer to stop using a region.
    pub(crate) fn revoke(&mut self, number: u16) {
        if let Some(local) = self.regions.owner.get(number.into()) {
            local.revoking = true;
            self.tell(Kind::Revoke, number, &[]);
        }
    }

    pub(super) fn on_revoked(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let owner = &mut self.regions.owner;
        let place = owner.regions.get_mut(frame.header.call.get() as usize);
        let local = place.and_then(|place| place.take_if(|local| local.revoking));
        let local = local.ok_or_else(|| violation("the end of a region that was not revoked"))?;
        owner.exposed -= 1;
        self.regions
            .commands
            .extend(local.key.map(Command::Unexpose));
        self.woken.extend(local.listener);
        Ok(())
    }

    /// Carries out one frame of an action. The peer has checked it, so a bad one is its fault.
    pub(super) fn on_action(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let (owner, number) = (&mut self.regions.owner, frame.header.call.get());
        if owner.answers.len() >= MAX_PIECES {
            return Err(violation("more actions on regions than may be unanswered"));
        }
        let bad = || violation("an action that its region does not allow");
        let (piece, data) = Piece::try_read_from_prefix(frame.body).map_err(|_| bad())?;
        let Local { memory, access, .. } = owner.get(number).ok_or_else(bad)?;
        let offset = usize::try_from(piece.offset.get()).map_err(|_| bad())?;
        let [first, second] = piece.operands.map(u64::from);
        let (needed, len) = match piece.opcode {
            Opcode::Read if first <= PIECE as u64 => (Access::READ, first as usize),
            Opcode::Read => return Err(bad()),
            Opcode::Write | Opcode::WriteAndNotify => (Access::WRITE, data.len()),
            Opcode::CompareSwap | Opcode::FetchAdd => (Access::ATOMIC, 8),
        };
        check(memory.len(), *access, needed, offset, len).map_err(|_| bad())?;
        let mut answer = [0; PIECE];
        let answer = &mut answer[..if needed == Access::WRITE { 0 } else { len }];
        match piece.opcode {
            Opcode::Read => memory.read(offset, answer)?,
            Opcode::Write | Opcode::WriteAndNotify => memory.write(offset, data)?,
            Opcode::CompareSwap => {
                let old = memory.compare_swap(offset, first, second)?;
                answer.copy_from_slice(&old.to_le_bytes());
            }
            Opcode::FetchAdd => {
                let old = memory.fetch_add(offset, first)?;
                answer.copy_from_slice(&old.to_le_bytes());
            }
        }
        let answer = Header::new(Kind::Completion, 0, number).to_payload(answer);
        owner.answers.push_back(answer);
        self.bytes_copied += len as u64;
        if piece.opcode == Opcode::WriteAndNotify {
            self.notified(number << 16 | u32::from(piece.notice.get()));
        }
        Ok(())
    }

    /// Takes in a write's immediate value: the region's number, and then the writer's 16 bits.
    pub(crate) fn notified(&mut self, immediate: u32) {
        // A NIC does not compare the value with the key, so a peer can name any region.
        let local = self.regions.owner.get(immediate >> 16);
        let Some(local) = local.filter(|local| local.access.contains(Access::WRITE)) else {
            return;
        };
        local.notices.push(immediate as u16);
        self.woken.extend(local.listener.take());
    }

    /// The oldest notification of a region, or `None` if no more can come. It may leave a frame
    /// to send.
    pub(crate) fn poll_notice(
        &mut self,
        number: u16,
        waker: &Waker,
    ) -> Poll<Option<Result<u16, Status>>> {
        let Some(local) = self.regions.owner.get(number.into()) else {
            let left_over = self.regions.owner.left_over.get_mut(usize::from(number));
            return Poll::Ready(left_over.and_then(Notices::pop));
        };
        if let Some(notice) = local.notices.pop() {
            if local.notices.unreported == TAKEN {
                local.notices.unreported = 0;
                self.tell(Kind::Taken, number, &[]);
            }
            return Poll::Ready(Some(notice));
        }
        register(&mut local.listener, waker, &mut self.woken);
        Poll::Pending
    }
}
