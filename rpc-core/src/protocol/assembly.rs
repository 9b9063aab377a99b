//! Joins the runs and loans of a split item.

use bytes::Bytes;

use super::call::Received;
use super::frame::{Frame, Kind, LAST, Loan, violation};
use super::{Key, Protocol, Ticket};
use crate::memory::budget::{Charge, Purpose};
use crate::memory::{self, Payload};
use crate::types::Status;

/// Nothing smaller is lent, which bounds the parts of a message by its size.
pub(super) const MIN_LOAN: usize = 1024;

/// A split item on its way in.
pub(super) struct Assembly {
    serial: u64,
    kind: Kind,
    /// A part that is being fetched is empty.
    parts: Vec<Bytes>,
    max_parts: usize,
    /// Bytes that no run or loan has covered.
    uncovered: usize,
    run: Vec<u8>,
    /// Bytes that the current run still lacks.
    lacking: usize,
    fetching: usize,
}

impl Assembly {
    /// Accounts for the next run or loan.
    fn cover(&mut self, len: usize) -> Result<(), Status> {
        let fits = (1..=self.uncovered).contains(&len) && self.parts.len() < self.max_parts;
        if !fits || self.lacking > 0 {
            return Err(violation("a part that does not fit its message"));
        }
        self.uncovered -= len;
        Ok(())
    }

    fn take_payload(&mut self) -> Payload {
        Payload::join(self.parts.drain(..))
    }
}

/// Where a buffer that the link is fetching belongs.
pub(super) struct Fetch {
    key: Key,
    serial: u64,
    part: usize,
    /// The link keeps the memory even if the call ends first, so it is then charged here.
    len: usize,
    charge: Option<Charge>,
}

impl Protocol {
    #[inline(never)]
    pub(super) fn begin_assembly(
        &mut self,
        key: Key,
        frame: &Frame<'_>,
        len: usize,
    ) -> Result<(), Status> {
        if frame.header.has(LAST) {
            return Err(violation("an end in the middle of a message"));
        }
        self.serial += 1;
        if let Some(call) = self.calls.get(key) {
            call.queues().assembly = Some(Box::new(Assembly {
                serial: self.serial,
                kind: frame.header.kind,
                parts: Vec::new(),
                max_parts: 2 * (len / MIN_LOAN) + 1,
                uncovered: len,
                run: Vec::new(),
                lacking: 0,
                fetching: 0,
            }));
        }
        Ok(())
    }

    /// Handles a run, chunk or loan.
    #[inline(never)]
    pub(super) fn on_part(&mut self, key: Key, frame: &Frame<'_>) -> Result<(), Status> {
        let Some(call) = self.calls.get(key) else {
            return Ok(());
        };
        let assembly = call.queues().assembly.take();
        let mut item = assembly.ok_or_else(|| violation("a part of no message"))?;
        self.progress.received = true;
        match frame.header.kind {
            Kind::Run => {
                item.lacking = frame
                    .length()
                    .and_then(|len| item.cover(len).map(|()| len))?;
                match memory::reserve(item.lacking) {
                    Ok(run) => item.run = run,
                    Err(status) => {
                        self.fail(key, status);
                        return Ok(());
                    }
                }
            }
            Kind::Chunk if (1..=item.lacking).contains(&frame.body.len()) => {
                item.run.extend_from_slice(frame.body);
                item.lacking -= frame.body.len();
                self.bytes_copied += frame.body.len() as u64;
                if item.lacking == 0 {
                    item.parts.push(std::mem::take(&mut item.run).into());
                }
            }
            Kind::Loan if item.kind == Kind::Message => {
                let loan: Loan = frame.fixed()?;
                let len = usize::try_from(loan.len.get()).unwrap_or(usize::MAX);
                if len < MIN_LOAN {
                    return Err(violation("a loan that is too small"));
                }
                item.cover(len)?;
                self.serial += 1;
                let fetch = Fetch {
                    key,
                    serial: item.serial,
                    part: item.parts.len(),
                    len,
                    charge: None,
                };
                self.fetches.insert(self.serial, fetch);
                self.loans
                    .push_back((loan.ticket(), len, Some(self.serial)));
                item.parts.push(Bytes::new());
                item.fetching += 1;
            }
            _ => return Err(violation("a part that does not fit its message")),
        }
        let last = frame.header.has(LAST);
        if item.uncovered > 0 || item.lacking > 0 {
            if last {
                return Err(violation("an end in the middle of a message"));
            }
            call.queues().assembly = Some(item);
            return Ok(());
        }
        let kind = item.kind;
        let content = match item.fetching {
            0 => Received::Whole(item.take_payload()),
            _ => {
                call.queues().fetching += 1;
                Received::Fetching(item)
            }
        };
        self.deliver(key, kind, content, last)
    }

    /// Charges for the buffers that the link is still fetching for a call that has been given up.
    pub(super) fn orphan_fetches(&mut self, key: Key) {
        let orphans = self.fetches.values_mut().filter(|fetch| fetch.key == key);
        for fetch in orphans.filter(|fetch| fetch.charge.is_none()) {
            fetch.charge = Some(self.account.overdraw(Purpose::Requests, fetch.len));
        }
    }

    /// Whether [`Protocol::next_loan`] or [`Protocol::next_command`] has anything.
    #[inline]
    pub(crate) fn has_pending_operations(&self) -> bool {
        !self.loans.is_empty() || self.regions.has_commands()
    }

    /// The next loan for the link to fetch under a token, or to decline.
    #[inline]
    pub(crate) fn next_loan(&mut self) -> Option<(Ticket, usize, Option<u64>)> {
        self.loans.pop_front()
    }

    /// Takes in a buffer that the link has fetched.
    pub(crate) fn fetched(&mut self, token: u64, buffer: Bytes) {
        let Some(fetch) = self.fetches.remove(&token) else {
            return;
        };
        self.progress.received = true;
        let Some(call) = self.calls.get(fetch.key).filter(|call| !call.state.failed) else {
            return;
        };
        let mut buffer = Some(buffer);
        let mut place = |item: &mut Assembly| {
            let buffer = buffer.take_if(|_| item.serial == fetch.serial)?;
            item.parts[fetch.part] = buffer;
            item.fetching -= 1;
            Some(item.fetching)
        };
        let queues = call.queues();
        queues.assembly.as_deref_mut().and_then(&mut place);
        for message in &mut queues.inbox {
            if let Received::Fetching(item) = message
                && place(item) == Some(0)
            {
                *message = Received::Whole(item.take_payload());
                queues.fetching -= 1;
                if !call.state.receives_stream
                    && let Some(only) = call.queues().inbox.pop_front()
                {
                    call.keep(only);
                }
                return self.notify(fetch.key);
            }
        }
    }
}
