//! Steps a mailbox on a fake clock, and has loom try its hand-overs in every order.
//!
//! Loom reports a lost wake-up as a deadlock.

use std::task::{Wake, Waker};

use loom::sync::{Arc, Mutex, Notify};
use loom::thread;

use super::load::{Load, LoadMeter, WINDOW};
use super::mailbox::{Mailbox, STALL, Then, Verdict};
use crate::connection::LinkOwner;
use crate::sys::clock::Moment;

#[test]
fn only_a_whole_window_of_work_asks_for_another_poller_and_half_of_it_keeps_one() {
    let mut meter = LoadMeter::new(Moment(0));
    let mut judge = |percent: u64, now| {
        meter.busy += WINDOW * percent / 100;
        meter.judge(Moment(now))
    };
    assert_eq!(judge(50, WINDOW / 2), Load::Fair);
    assert_eq!(judge(26, WINDOW), Load::Heavy(Moment(0)));
    assert_eq!(judge(38, 2 * WINDOW), Load::Fair);
    assert_eq!(judge(20, 3 * WINDOW), Load::Light);
}

/// A running poller whose watchdog runs too.
fn running() -> Mailbox<()> {
    let mut mailbox = Mailbox::new();
    assert!(mailbox.collect(&mut Vec::new()) && mailbox.guard());
    mailbox
}

#[test]
fn a_poller_is_retired_only_after_a_whole_stall_with_no_progress() {
    let mut mailbox = running();
    let verdict = mailbox.check(Moment(STALL), Moment(7));
    assert!(matches!(verdict, Verdict::CheckAt(time, None) if time == Moment(STALL + 7)));
    let verdict = mailbox.check(Moment(STALL + 7), Moment(7));
    assert!(matches!(verdict, Verdict::Retire));
}

#[test]
fn a_poller_that_yielded_to_a_slow_task_is_first_woken_and_then_retired() {
    let mut mailbox = running();
    assert!(mailbox.suspend(Some(Waker::noop()), false));
    let mut check = |now| mailbox.check(Moment(now), Moment(0));
    assert!(matches!(check(STALL), Verdict::CheckAt(_, Some(_))));
    assert!(matches!(check(2 * STALL), Verdict::Retire));
}

#[test]
fn the_watchdog_stops_for_a_parked_poller_and_starts_for_one_that_does_not_wake() {
    let mut mailbox = running();
    assert!(mailbox.suspend(Some(Waker::noop()), true));
    let mut checks = (1..100).map(|tick| mailbox.check(Moment(tick * STALL), Moment(0)));
    assert!(checks.any(|verdict| matches!(verdict, Verdict::Stop)));
    let mut post = || mailbox.post((), Moment::default);
    assert!(matches!(post(), Ok(Then::Wake(_))));
    assert!(matches!(post(), Ok(Then::StartWatchdog)));
    assert!(matches!(post(), Ok(Then::Nothing)));
}

struct Bell(Notify);

impl Wake for Bell {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.notify();
    }
}

/// One connection, and two pollers with real mailboxes. The connection stands for its owner and
/// for the work that waits; the steps are those of `Task`, `Member` and `State`.
struct Model {
    connection: Mutex<(LinkOwner, u32)>,
    mailboxes: [Mutex<Mailbox<()>>; 2],
    done: Notify,
}

impl Model {
    fn new(owner: LinkOwner) -> Arc<Self> {
        Arc::new(Self {
            connection: Mutex::new((owner, 0)),
            mailboxes: [(); 2].map(|()| Mutex::new(Mailbox::new())),
            done: Notify::new(),
        })
    }

    fn wake(&self) {
        let post = |to: &Mutex<Mailbox<()>>| to.lock().unwrap().post((), Moment::default).ok();
        if let Some(Then::Wake(waker)) = self.mailboxes.iter().find_map(post) {
            waker.wake();
        }
    }

    /// Leaves work for a poller, as a handler on another worker or a caller that gives up does.
    fn commit(&self) {
        let mut connection = self.connection.lock().unwrap();
        connection.1 += 1;
        let owner = std::mem::replace(&mut connection.0, LinkOwner::Woken);
        drop(connection);
        if owner != LinkOwner::Woken {
            self.wake();
        }
    }

    fn retire(&self, poller: usize) {
        let (waker, orphans) = self.mailboxes[poller].lock().unwrap().retire();
        orphans.iter().for_each(|()| self.wake());
        waker.into_iter().for_each(Waker::wake);
    }

    /// Runs a poller until it is retired.
    fn poll(&self, poller: usize) {
        let bell = std::sync::Arc::new(Bell(Notify::new()));
        let (mailbox, mut mail) = (&self.mailboxes[poller], Vec::new());
        while mailbox.lock().unwrap().collect(&mut mail) {
            if mail.drain(..).count() > 0 {
                let mut connection = self.connection.lock().unwrap();
                if connection.0 != LinkOwner::Caller {
                    *connection = (LinkOwner::Parked, 0);
                    self.done.notify();
                }
            }
            let waker = Waker::from(bell.clone());
            if mailbox.lock().unwrap().suspend(Some(&waker), true) {
                bell.0.wait();
            }
        }
    }

    fn finish(&self) {
        while self.connection.lock().unwrap().1 > 0 {
            self.done.wait();
        }
        self.retire(0);
        self.retire(1);
    }
}

/// Runs `parts` at once, and waits for the work that they leave to be done.
fn explore(owner: LinkOwner, pollers: &'static [usize], parts: [fn(&Model); 2]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let model = Model::new(owner);
        let pollers = Vec::from_iter(pollers.iter().map(|poller| {
            let model = model.clone();
            thread::spawn(move || model.poll(*poller))
        }));
        let other = model.clone();
        let other = thread::spawn(move || parts[0](&other));
        parts[1](&model);
        other.join().unwrap();
        model.finish();
        pollers.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn loom_finds_no_reply_of_a_worker_that_a_parking_poller_misses() {
    explore(LinkOwner::Parked, &[0], [Model::commit, Model::commit]);
}

#[test]
fn loom_finds_no_work_that_is_lost_between_a_caller_and_a_poller() {
    let call = |model: &Model| {
        model.connection.lock().unwrap().0 = LinkOwner::Caller;
        model.commit();
    };
    explore(LinkOwner::Parked, &[0], [Model::commit, call]);
}

#[test]
fn loom_finds_no_work_that_is_lost_when_a_poller_is_retired() {
    let watchdog = |model: &Model| model.retire(0);
    explore(LinkOwner::Parked, &[0, 1], [Model::commit, watchdog]);
}

#[test]
fn loom_finds_no_work_that_stays_with_a_poller_that_blocks() {
    let watchdog = |model: &Model| model.retire(0);
    explore(LinkOwner::Parked, &[1], [Model::commit, watchdog]);
}
