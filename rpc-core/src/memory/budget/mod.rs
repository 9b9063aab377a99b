//! The account of the memory that a process holds for its peers.
//!
//! A [`Budget`] has three equal parts, so that none can take what another needs in order to drain:
//! requests, replies, and what is spare. Spare memory only makes things quicker, and nothing waits
//! for it. Each connection has an [`Account`], which has a limit of its own.

mod quota;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

pub(crate) use quota::{CLASSES, Class, MAX_DEPTH, Place, Quota};

use crate::sys::{deferred_drop, lock};

/// A lower limit is raised to this.
const MIN_LIMIT: usize = 8 << 20;

/// The parts of a budget that can be waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A request, from the leave to send it until its call ends; or a message of a stream.
    Requests,
    /// A reply, from before its handler starts until it has gone.
    Replies,
}

/// What is in use of one limit.
struct Usage {
    quotas: [Quota; 2],
    spare: usize,
    /// The size of each part.
    part: usize,
}

impl Usage {
    /// It leaves room for a request and a reply of the `largest` size in their reserves.
    fn new(limit: usize, largest: usize) -> Self {
        let limit = limit.max(MIN_LIMIT);
        let part = (limit.saturating_sub(largest.saturating_mul(2))).max(limit / 2) / 4;
        Self {
            quotas: [Quota::new(part), Quota::new(part)],
            spare: 0,
            part,
        }
    }
}

/// The memory of one server, or of one connection of a client.
#[derive(Clone)]
pub(crate) struct Budget(Arc<Mutex<Ledger>>);

struct Ledger {
    usage: Usage,
    limit: usize,
    largest: usize,
    /// For each purpose and class, in order of arrival.
    waiting: [[VecDeque<Arc<Pending>>; CLASSES]; 2],
    claims: usize,
}

/// One connection's part in a budget.
#[derive(Clone)]
pub(crate) struct Account(Arc<Holder>);

struct Holder {
    budget: Budget,
    /// Locked only under the budget's lock.
    usage: Mutex<Usage>,
    unsent: AtomicUsize,
}

/// Memory that counts against an account until this is dropped, which may be on any thread.
pub(crate) struct Charge {
    account: Account,
    bytes: usize,
    kind: Kind,
    /// It is a reply that waits only for the link.
    is_unsent: bool,
}

#[derive(Clone, Copy)]
enum Kind {
    /// With its places in the account and in the budget.
    Admitted(Purpose, [Place; 2]),
    Spare,
}

/// A place in the queue for memory. Dropping it gives that up.
pub(crate) struct Claim(Arc<Pending>);

struct Pending {
    account: Account,
    purpose: Purpose,
    class: Class,
    bytes: usize,
    waker: Waker,
    granted: Mutex<Option<Charge>>,
}

impl Budget {
    /// `largest` is the size limit of a message.
    pub(crate) fn new(limit: usize, largest: usize) -> Self {
        Self(Arc::new(Mutex::new(Ledger {
            usage: Usage::new(limit, largest),
            limit,
            largest,
            waiting: Default::default(),
            claims: 0,
        })))
    }

    pub(crate) fn account(&self, limit: usize) -> Account {
        let ledger = lock(&self.0);
        Account(Arc::new(Holder {
            budget: self.clone(),
            usage: Mutex::new(Usage::new(limit.min(ledger.limit), ledger.largest)),
            unsent: AtomicUsize::new(0),
        }))
    }

    /// Changes the ledger, and then gives what there is room for to those who wait.
    fn update(&self, change: impl FnOnce(&mut Ledger)) {
        let mut ledger = lock(&self.0);
        change(&mut ledger);
        let mut served = Vec::new();
        if ledger.claims > 0 {
            ledger.serve(&mut served);
        }
        let wakers = Vec::from_iter(served.iter().map(|pending| pending.waker.clone()));
        // Each is still held by its claim, so no charge is dropped under the lock.
        drop(served);
        drop(ledger);
        wakers.into_iter().for_each(deferred_drop::wake);
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn used(&self) -> usize {
        let Usage { quotas, spare, .. } = &lock(&self.0).usage;
        quotas.iter().map(Quota::total).sum::<usize>() + spare
    }
}

/// Why memory cannot be had yet.
enum Lack {
    /// Something that other claims do not need: its own account's room, or its class's reserve.
    Own,
    Common,
}

impl Ledger {
    /// Charges `account` if there is room. `overtakes` keeps it to its reserve, since a claim that
    /// goes first waits for the common room.
    fn admit(
        usage: &mut Usage,
        account: &Account,
        (purpose, class, bytes): (Purpose, Class, usize),
        overtakes: bool,
    ) -> Result<Charge, Lack> {
        let own = &mut lock(&account.0.usage).quotas[purpose as usize];
        let all = &mut usage.quotas[purpose as usize];
        // Of large messages, a connection gets one, and more only while it leaves as much free.
        let is_modest = !class.is_large() || own.is_modest(all, bytes);
        let in_own = own.in_common(bytes).filter(|_| is_modest);
        let in_own = in_own.or(own.in_reserve(class, bytes));
        let in_all = all.in_common(bytes).filter(|_| !overtakes);
        let in_all = in_all.or(all.in_reserve(class, bytes));
        let lack = if bytes > all.limit() {
            Lack::Own
        } else {
            Lack::Common
        };
        let places = [in_own.ok_or(Lack::Own)?, in_all.ok_or(lack)?];
        own.add(places[0], bytes);
        all.add(places[1], bytes);
        Ok(account.charge(bytes, Kind::Admitted(purpose, places)))
    }

    /// Serves the deepest calls first, since others wait for them.
    fn serve(&mut self, served: &mut Vec<Arc<Pending>>) {
        for classes in &mut self.waiting {
            let mut overtakes = false;
            for queue in classes.iter_mut().rev() {
                let mut next = 0;
                while let Some(pending) = queue.get(next) {
                    let wanted = (pending.purpose, pending.class, pending.bytes);
                    match Self::admit(&mut self.usage, &pending.account, wanted, overtakes) {
                        Ok(charge) => {
                            *lock(&pending.granted) = Some(charge);
                            served.extend(queue.remove(next));
                            self.claims -= 1;
                        }
                        Err(Lack::Own) => next += 1,
                        Err(Lack::Common) => {
                            overtakes = true;
                            break;
                        }
                    }
                }
            }
        }
    }
}

impl Account {
    /// The account of a client's connection, which only its streams' windows draw on.
    pub(crate) fn of_client() -> Self {
        const LIMIT: usize = 512 << 20;
        Budget::new(LIMIT, 0).account(LIMIT)
    }

    fn charge(&self, bytes: usize, kind: Kind) -> Charge {
        Charge {
            account: self.clone(),
            bytes,
            kind,
            is_unsent: false,
        }
    }

    /// Takes memory now, or else a place in the queue, and then wakes `waker` once it is there.
    pub(crate) fn claim(
        &self,
        purpose: Purpose,
        class: Class,
        bytes: usize,
        waker: &Waker,
    ) -> Result<Charge, Claim> {
        let mut ledger = lock(&self.0.budget.0);
        if ledger.claims == 0
            && let Ok(charge) =
                Ledger::admit(&mut ledger.usage, self, (purpose, class, bytes), false)
        {
            return Ok(charge);
        }
        drop(ledger);
        let claim = Claim(Arc::new(Pending {
            account: self.clone(),
            purpose,
            class,
            bytes,
            waker: waker.clone(),
            granted: Mutex::default(),
        }));
        self.0.budget.update(|ledger| {
            ledger.waiting[purpose as usize][class.index()].push_back(claim.0.clone());
            ledger.claims += 1;
        });
        claim.take().ok_or(claim)
    }

    /// Counts memory that exists already, room or no room.
    pub(crate) fn overdraw(&self, purpose: Purpose, bytes: usize) -> Charge {
        let mut charge = self.charge(0, Kind::Admitted(purpose, [Place::COMMON; 2]));
        charge.resize(bytes);
        charge
    }

    /// The bytes of replies that wait only for the link.
    #[inline]
    pub(crate) fn unsent(&self) -> usize {
        self.0.unsent.load(Ordering::Relaxed)
    }

    /// Takes memory that the connection can do without, and may keep for long. It never gets more
    /// than it leaves for the others.
    pub(crate) fn try_charge_spare(&self, bytes: usize) -> Option<Charge> {
        let all = &mut lock(&self.0.budget.0).usage;
        let mut own = lock(&self.0.usage);
        let left = (all.part - all.spare).checked_sub(bytes)?;
        if own.spare + bytes > left.min(own.part) {
            return None;
        }
        own.spare += bytes;
        all.spare += bytes;
        Some(self.charge(bytes, Kind::Spare))
    }

    /// The spare memory that it has.
    pub(crate) fn spare(&self) -> usize {
        let _ledger = lock(&self.0.budget.0);
        lock(&self.0.usage).spare
    }

    /// Whether another connection waits for memory.
    pub(crate) fn others_wait(&self) -> bool {
        let ledger = lock(&self.0.budget.0);
        let mut waiting = ledger.waiting.iter().flatten().flatten();
        waiting.any(|pending| !Arc::ptr_eq(&pending.account.0, &self.0))
    }
}

impl Claim {
    /// The memory, once it is there.
    pub(crate) fn take(&self) -> Option<Charge> {
        lock(&self.0.granted).take()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Pending { purpose, class, .. } = *self.0;
        self.0.account.0.budget.update(|ledger| {
            let queue = &mut ledger.waiting[purpose as usize][class.index()];
            if let Some(at) = queue.iter().position(|it| Arc::ptr_eq(it, &self.0)) {
                queue.remove(at);
                ledger.claims -= 1;
            }
        });
    }
}

impl Charge {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Joins two charges of one account's spare memory.
    pub(crate) fn absorb(&mut self, mut other: Self) {
        debug_assert!(matches!(
            (self.kind, other.kind),
            (Kind::Spare, Kind::Spare)
        ));
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Gives back some of it.
    pub(crate) fn release(&mut self, bytes: usize) {
        self.resize(self.bytes.saturating_sub(bytes));
    }

    /// Makes it count for `bytes`, room or no room. What was set aside for a reply is to become that
    /// reply in this way, or it would leave its place to the next.
    pub(crate) fn resize(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes == before {
            return;
        }
        let holder = &self.account.0;
        if self.is_unsent {
            (holder.unsent).fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
        }
        holder.budget.update(|ledger| {
            let usages = [&mut *lock(&holder.usage), &mut ledger.usage];
            for (level, usage) in usages.into_iter().enumerate() {
                let Kind::Admitted(purpose, places) = self.kind else {
                    usage.spare = usage.spare - before + bytes;
                    continue;
                };
                usage.quotas[purpose as usize].remove(places[level], before);
                usage.quotas[purpose as usize].add(places[level], bytes);
            }
        });
    }

    /// Has it count in [`Account::unsent`].
    pub(crate) fn mark_unsent(&mut self) {
        if !std::mem::replace(&mut self.is_unsent, true) {
            (self.account.0.unsent).fetch_add(self.bytes, Ordering::Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl std::fmt::Debug for Charge {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Charge({} bytes)", self.bytes)
    }
}
