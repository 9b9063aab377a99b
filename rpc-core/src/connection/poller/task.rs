//! A poller's task: it sweeps over its connections, and decides once for all of them how to wait.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake};

use super::load::{Load, LoadMeter};
use super::mailbox::Mailbox;
use super::member::{Member, Sweep};
use super::sockets::Sockets;
use super::{Batch, Dispatched, Poller, Pollers, WORK_PER_WORKER};
use crate::connection::Connection;
use crate::connection::caller::POLLS_PER_CLOCK;
use crate::connection::waiter::{Epoch, Waiter, next_epoch, offer_core};
use crate::sys::clock::Moment;
use crate::sys::fork::Generation;
use crate::sys::{lock, stealing};
use crate::transport::Sign;
use crate::types::Status;

/// The signs that are looked at between two readings of the clock.
const SIGNS_PER_CLOCK: usize = 32;

/// So few sockets are read in turn, which is quicker than asking `epoll` first.
const FEW: usize = 2;

/// The nanoseconds between two visits that no sign asked for. Connections get them in turn, and so
/// are parked when they have gone quiet, and have whatever their sign does not show attended to.
const ROUNDS: u64 = 4_000;

/// Starts a poller.
pub(super) fn spawn(pollers: &Arc<Pollers>, is_first: bool) -> Arc<Poller> {
    let poller = Arc::new(Poller {
        mailbox: Mutex::new(Mailbox::new()),
        has_mail: false.into(),
        progress: 0.into(),
        watchdog: Mutex::default(),
    });
    let mut task = Task {
        poller: poller.clone(),
        pollers: Arc::downgrade(pollers),
        is_first,
        is_threaded: pollers.is_threaded,
        has_workers: pollers.workers > 1,
        room: WORK_PER_WORKER * pollers.workers as u64,
        generation: pollers.generation,
        members: Vec::new(),
        places: HashMap::new(),
        mail: Vec::new(),
        sockets: Sockets::default(),
        waiter: Waiter::default(),
        epoch: Epoch::default(),
        cursor: 0,
        holding: false,
        is_parked: true,
        is_guarded: false,
        round: (0, Moment::default()),
        load: LoadMeter::new(Moment::now()),
    };
    pollers.runtime.spawn(poll_fn(move |cx| task.poll(cx)));
    poller
}

/// How a turn ends.
#[derive(PartialEq, Eq)]
enum End {
    /// Come back after the runtime has run its other tasks and polled its sockets and timers.
    Yield,
    /// A task that this one woke waits in a slot that other workers cannot steal from. This one
    /// goes where they can, in case that task is slow.
    Requeue,
    Park,
    Retire,
}

struct Task {
    poller: Arc<Poller>,
    pollers: Weak<Pollers>,
    is_first: bool,
    is_threaded: bool,
    has_workers: bool,
    room: u64,
    generation: Generation,
    members: Vec<Member>,
    /// Where each is, by its token.
    places: HashMap<usize, usize>,
    mail: Vec<Arc<Connection>>,
    sockets: Sockets,
    waiter: Waiter,
    epoch: Epoch,
    /// The member that was looked at last.
    cursor: usize,
    /// That member's dispatcher holds a handler.
    holding: bool,
    is_parked: bool,
    /// The watchdog is known to run until this turn ends.
    is_guarded: bool,
    /// The last member to get a visit unasked, and when the next does.
    round: (usize, Moment),
    load: LoadMeter,
}

impl Task {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.generation.is_inherited() {
            return Poll::Ready(());
        }
        let end = self.turn(cx);
        if end == End::Retire || (end == End::Park && !self.is_first) {
            self.retire();
            return Poll::Ready(());
        }
        if end == End::Yield && !self.is_guarded {
            self.poller.guard();
        }
        let waker = (end != End::Requeue).then_some(cx.waker());
        self.is_parked = end == End::Park;
        if !lock(&self.poller.mailbox).suspend(waker, self.is_parked) {
            cx.waker().wake_by_ref();
        } else if end == End::Yield {
            // Its first poll hands the waker to the runtime, for after the next look at events.
            _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        Poll::Pending
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> End {
        let mut now = Moment::now();
        self.poller.progress.store(now.0, Ordering::Relaxed);
        let epoch = next_epoch();
        // Where there are other workers, a yield is slow in any case: it may wake one of them.
        let shared = !epoch.follows(std::mem::replace(&mut self.epoch, epoch))
            || (!self.has_workers && self.waiter.was_kept_waiting(now));
        if std::mem::take(&mut self.is_parked) {
            self.waiter.arrive(now);
        }
        self.waiter.resume(now, shared);
        self.is_guarded = !self.is_threaded;
        if !self.collect() && !self.holding {
            return End::Retire;
        }
        let (mut is_quiet, mut woke, mut has_expired) = (true, false, false);
        loop {
            let before = now;
            let (served, worked, dispatched) = self.sweep(now, is_quiet, &mut woke, cx);
            now = if served > before {
                served
            } else {
                Moment::now()
            };
            self.poller.progress.store(now.0, Ordering::Relaxed);
            is_quiet = !worked;
            if worked {
                self.waiter.found(|| before);
                self.load.busy += now.0 - before.0;
            }
            if self.waiter.runs_out(now) {
                let awake = self.members.iter().filter(|member| !member.is_parked);
                self.waiter.spare_wake_ups(awake.count());
            }
            let spins = self.waiter.spins(now);
            if self.holding {
                return End::Yield;
            }
            if !spins {
                self.members.iter_mut().for_each(Member::expire);
            }
            if now >= self.round.1 && !self.make_rounds(now) {
                return End::Retire;
            }
            if dispatched == Dispatched::Spawned || (woke && self.has_workers) {
                return End::Requeue;
            }
            if self.members.is_empty() || (!spins && self.members.iter().all(Member::can_sleep)) {
                self.waiter.sleep();
                return End::Park;
            }
            // One that is about to park need not yield first.
            let parks = !std::mem::replace(&mut has_expired, !spins) && !spins;
            if !woke && self.waiter.offers(now) && !self.members.iter().any(|it| it.is_endless) {
                let is_taken = offer_core(now);
                now = Moment::now();
                self.waiter.offered(is_taken, now);
            } else if !parks && (woke || self.waiter.pause(now).is_some()) {
                return End::Yield;
            }
            if self.poller.has_mail.load(Ordering::Relaxed) && !self.collect() {
                return End::Retire;
            }
        }
    }

    /// Waits a moment for members that want a visit, and visits each of those once. Returns the
    /// time, if handlers had it read, whether there was work, and what became of the handlers.
    #[inline]
    fn sweep(
        &mut self,
        now: Moment,
        is_quiet: bool,
        woke: &mut bool,
        cx: &mut Context<'_>,
    ) -> (Moment, bool, Dispatched) {
        let is_contended = self.waiter.is_contended();
        let is_single = self.members.len() == 1 && !is_contended;
        let mut sweep = Sweep {
            batch: Batch {
                now,
                is_quiet,
                has_workers: self.has_workers,
                may_run_in_place: true,
                room: self.room,
            },
            polls: if is_single { POLLS_PER_CLOCK } else { 1 },
            is_guarded: self.is_guarded,
            worked: false,
            woke: *woke,
            dispatched: Dispatched::InPlace,
        };
        if self.holding {
            self.visit(&mut sweep, cx);
        } else if let Some(first) = self.watch(is_contended) {
            self.cursor = first;
            let slice_end = self.waiter.slice_end(now);
            let mut left = self.members.len();
            loop {
                self.visit(&mut sweep, cx);
                if self.holding || sweep.batch.now >= slice_end || sweep.batch.room == 0 {
                    break;
                }
                let Some(next) = self.next_due(&mut left, 1) else {
                    break;
                };
                self.cursor = next;
            }
            if sweep.batch.room == 0 && !self.holding {
                self.visit_woken(&mut sweep, cx);
            }
        }
        (self.is_guarded, *woke) = (sweep.is_guarded, sweep.woke);
        (sweep.batch.now, sweep.worked, sweep.dispatched)
    }

    /// Sends the replies of tasks, which must not wait for their connection's next turn to start
    /// handlers. That turn stays where it is.
    #[inline(never)]
    fn visit_woken(&mut self, sweep: &mut Sweep, cx: &mut Context<'_>) {
        let turn = self.cursor;
        for index in (0..self.members.len()).rev() {
            if self.members[index].is_woken {
                self.cursor = index;
                self.visit(sweep, cx);
            }
        }
        self.cursor = turn;
    }

    /// Looks at the signs for a fraction of a microsecond, until one asks for a visit.
    #[inline]
    fn watch(&mut self, once: bool) -> Option<usize> {
        let count = self.members.len();
        let spins = self.waiter.is_spinning();
        let looks = || spins || self.members.iter().any(|it| !it.is_parked && !it.is_due);
        if !self.sockets.is_empty() && looks() {
            self.sockets.poll(|token| {
                if let Some(&index) = self.places.get(&token) {
                    self.members[index].is_due = true;
                }
            });
        }
        let mut signs = match once || !self.sockets.is_empty() {
            true => 1,
            false => SIGNS_PER_CLOCK,
        };
        loop {
            if let Some(Sign::Word(word)) = self.members.get(self.cursor).map(|last| &last.sign) {
                word.prefetch();
            }
            let due = self.next_due(&mut { count }, 0);
            signs = signs.saturating_sub(count.max(1));
            if due.is_some() || signs == 0 {
                return due;
            }
            std::hint::spin_loop();
        }
    }

    /// The next member after the cursor that wants a visit, among `left` less `spare` of them.
    #[inline(always)]
    fn next_due(&self, left: &mut usize, spare: usize) -> Option<usize> {
        let (mut index, spins) = (self.cursor, self.waiter.is_spinning());
        while *left > spare {
            *left -= 1;
            index = if index + 1 < self.members.len() {
                index + 1
            } else {
                0
            };
            if self.members.get(index)?.wants_visit(spins) {
                return Some(index);
            }
        }
        None
    }

    /// Visits the member at the cursor.
    #[inline]
    fn visit(&mut self, sweep: &mut Sweep, cx: &mut Context<'_>) {
        let count = self.members.len();
        let member = &mut self.members[self.cursor];
        let stays = member.visit(self.holding, sweep, &self.poller, &mut self.waiter, cx);
        self.holding = sweep.dispatched == Dispatched::Holding;
        if !stays {
            self.remove(self.cursor);
        } else if let (Sign::Socket(socket), None) = (&member.sign, &member.in_epoll)
            && count > FEW
            && !member.is_parked
            && self.sockets.add(socket, member.token())
        {
            member.in_epoll = Some(socket.clone());
        }
    }

    /// Takes in the mail, and says whether to go on.
    #[inline(never)]
    fn collect(&mut self) -> bool {
        let mut mailbox = lock(&self.poller.mailbox);
        if !mailbox.collect(&mut self.mail) {
            return false;
        }
        self.poller.has_mail.store(false, Ordering::Relaxed);
        drop(mailbox);
        for connection in self.mail.drain(..) {
            if let Some(&index) = self.places.get(&Arc::as_ptr(&connection).addr()) {
                let member = &mut self.members[index];
                (member.is_due, member.is_woken) = (true, true);
            } else if let Some(member) = Member::admit(connection, &self.poller) {
                let mut mailbox = lock(&self.poller.mailbox);
                mailbox.roster.push(member.connection.clone());
                if !self.members.is_empty() {
                    // Others that are armed may follow, which only the runtime can tell.
                    self.waiter.hurry();
                }
                self.places.insert(member.token(), self.members.len());
                self.members.push(member);
            }
        }
        true
    }

    #[inline(never)]
    fn remove(&mut self, index: usize) -> Arc<Connection> {
        lock(&self.poller.mailbox).roster.swap_remove(index);
        let member = self.members.swap_remove(index);
        self.places.remove(&member.token());
        (self.places).extend(self.members.get(index).map(|moved| (moved.token(), index)));
        (member.in_epoll.iter()).for_each(|socket| self.sockets.remove(socket));
        if self.members.len() == FEW {
            self.sockets = Sockets::default();
            (self.members.iter_mut()).for_each(|member| member.in_epoll = None);
        }
        member.leave()
    }

    /// Marks the next member for a visit, judges the load, and says whether to go on.
    #[inline(never)]
    fn make_rounds(&mut self, now: Moment) -> bool {
        let index = (self.round.0 + 1) % self.members.len().max(1);
        self.round = (index, now + ROUNDS);
        if let Some(member) = self.members.get_mut(index) {
            member.is_due |= !member.is_parked || self.waiter.is_spinning() || member.is_stale(now);
        }
        match self.load.judge(now) {
            Load::Light => return self.is_first,
            Load::Heavy(since) if self.has_workers => self.split(since),
            Load::Fair | Load::Heavy(_) => {}
        }
        true
    }

    /// Gives a new poller every other member that has had work `since`.
    #[cold]
    fn split(&mut self, since: Moment) {
        let busy = (0..self.members.len()).filter(|at| self.members[*at].last_work >= since);
        let leaving = Vec::from_iter(busy.skip(1).step_by(2));
        let pollers = self.pollers.upgrade().filter(|_| !leaving.is_empty());
        let Some(other) = pollers.and_then(|pollers| pollers.another()) else {
            return;
        };
        for index in leaving.into_iter().rev() {
            let connection = self.remove(index);
            // If this poller has been retired, the next has the connection, and only while it has
            // the seat too does it learn that the connection has closed.
            if let Some(seat) = &mut *lock(&connection.seat)
                && Arc::ptr_eq(&seat.poller, &self.poller)
            {
                seat.poller = other.clone();
            }
            connection.wake();
        }
        stealing::share_last_task();
    }

    /// Hands every member over. The watchdog may have done so already, but visits since then may
    /// have undone what the next poller did.
    fn retire(&mut self) {
        self.poller.retire();
        while let Some(last) = self.members.len().checked_sub(1) {
            self.remove(last).wake();
        }
        self.mail.drain(..).for_each(Wake::wake);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            std::mem::forget(std::mem::take(&mut self.members));
        } else if std::thread::panicking() && !self.is_parked {
            // A panic costs the connection that was being visited, and no other.
            if let Some(member) = self.members.get(self.cursor) {
                let reason = Status::internal("serving the connection panicked; see the log");
                member.connection.lock().close(reason);
            }
            self.retire();
        } else {
            let _connections = lock(&self.poller.mailbox).stop();
        }
    }
}
