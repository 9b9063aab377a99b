//! Steps waiters on a fake clock.

use super::*;

const US: u64 = 1_000;

/// A waiter on a host where waking takes `wake_up`.
struct Party {
    waiter: Waiter,
    wake_up: u64,
    spun: u64,
    sleeps: u32,
}

impl Party {
    fn new(wake_up: u64) -> Self {
        Self {
            waiter: Waiter::default(),
            wake_up,
            spun: 0,
            sleeps: 0,
        }
    }

    /// Waits from `began` for a packet that is sent at `sent`, and returns when it is seen.
    fn wait(&mut self, began: u64, sent: u64) -> u64 {
        let mut now = began;
        while self.waiter.spins(Moment(now)) && now < sent {
            now += US;
        }
        self.spun += now - began;
        if !self.waiter.spins(Moment(now)) {
            self.sleeps += 1;
            now = now.max(sent) + self.wake_up;
        }
        self.waiter.found(|| Moment(now));
        now
    }
}

/// A client and a server, each with a core.
struct Pair {
    client: Party,
    server: Party,
    now: u64,
    replied: u64,
}

impl Pair {
    fn new(client_wake_up: u64, server_wake_up: u64) -> Self {
        Self {
            client: Party::new(client_wake_up),
            server: Party::new(server_wake_up),
            now: 0,
            replied: 0,
        }
    }

    /// Makes calls, each `gap` after the last, and returns how often either side slept.
    fn call(&mut self, calls: u32, mut gap: impl FnMut() -> u64, handler: u64) -> u32 {
        let before = self.client.sleeps + self.server.sleeps;
        for _ in 0..calls {
            self.now += gap();
            self.replied = self.server.wait(self.replied, self.now) + handler;
            self.now = self.client.wait(self.now, self.replied);
        }
        self.client.sleeps + self.server.sleeps - before
    }

    fn busiest_percent(&self) -> u64 {
        100 * self.client.spun.max(self.server.spun) / self.now
    }
}

#[test]
fn two_sides_that_sleep_find_back_to_spinning_however_slowly_they_wake() {
    for (client, server) in [(30, 30), (110, 110), (300, 300), (30, 300), (300, 30)] {
        let mut pair = Pair::new(client * US, server * US);
        for _ in 0..3 {
            assert!(pair.call(1000, || 5000 * US, US) >= 1000);
            pair.call(1000, || US, US);
            assert_eq!(pair.call(5000, || US, US), 0, "{client} {server}");
        }
    }
}

#[test]
fn a_lull_costs_few_sleeps_once_a_slow_wake_up_is_known() {
    let mut pair = Pair::new(300 * US, 300 * US);
    for _ in 0..5 {
        pair.call(1, || 5000 * US, US);
        pair.call(1000, || US, US);
    }
    let sleeps = pair.call(1, || 5000 * US, US) + pair.call(1000, || US, US);
    assert!(sleeps <= 2, "{sleeps}");
}

#[test]
fn a_thousand_calls_a_second_spin_little_whether_even_or_random() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut random = move || (-random.f64().ln() * 1e6) as u64;
    for gap in [&mut (|| 1000 * US) as &mut dyn FnMut() -> u64, &mut random] {
        let mut pair = Pair::new(30 * US, 30 * US);
        pair.call(20_000, gap, US);
        assert!(pair.busiest_percent() <= 5, "{}", pair.busiest_percent());
    }
}

#[test]
fn a_slow_handler_is_not_taken_for_a_slow_wake_up() {
    let mut pair = Pair::new(30 * US, 30 * US);
    pair.call(10_000, || US, 500 * US);
    assert!(100 * pair.client.spun / pair.now <= 2);
}

#[test]
fn spinning_all_but_stops_when_the_peer_needs_the_same_core() {
    let (mut party, mut now) = (Party::new(5 * US), 0);
    for _ in 0..10_000 {
        while party.waiter.spins(Moment(now)) {
            now += US;
            party.spun += US;
        }
        now += 2 * party.wake_up;
        party.waiter.found(|| Moment(now));
    }
    assert!(party.spun <= 10_000 * US / 2, "{}", party.spun);
}

#[test]
fn a_rare_miss_costs_no_later_spin() {
    let mut pair = Pair::new(30 * US, 30 * US);
    for _ in 0..100 {
        assert_eq!(pair.call(1, || 5000 * US, US) + pair.call(99, || US, US), 1);
    }
}

/// The yields in a millisecond of looks.
fn yields(waiter: &mut Waiter, from: u64, shared: bool) -> usize {
    let looks = (from..from + 1000).map(|micros| Moment(micros * US));
    let yields = looks.filter(|now| {
        let pause = waiter.pause(*now);
        pause.inspect(|_| waiter.resume(*now, shared)).is_some()
    });
    yields.count()
}

#[test]
fn it_yields_at_every_look_among_other_tasks_and_once_in_a_slice_alone() {
    let mut waiter = Waiter::default();
    assert_eq!(yields(&mut waiter, 0, true), 1000);
    assert!(yields(&mut waiter, 1000, false) <= 20);
    assert!((12..=13).contains(&yields(&mut waiter, 2000, false)));
    assert!(yields(&mut waiter, 3000, true) >= 920);
}

#[test]
fn the_time_of_other_tasks_does_not_count_toward_a_spin() {
    let mut waiter = Waiter::default();
    assert!(waiter.spins(Moment(0)));
    waiter.resume(Moment(5000 * US), true);
    assert!(waiter.spins(Moment(5050 * US)));
    assert!(!waiter.spins(Moment(5100 * US)));
}

#[test]
fn a_spin_lasts_longer_the_more_links_would_have_to_be_woken() {
    let spun = |links| {
        let mut waiter = Waiter::default();
        waiter.spins(Moment(0));
        waiter.spare_wake_ups(links);
        (0..).find(|micros| !waiter.spins(Moment(micros * US)))
    };
    assert_eq!([1, 1000, 100_000].map(spun), [100, 2000, 4000].map(Some));
}

/// The offers of the core in a millisecond of waits that each last `each` microseconds.
fn offers(waiter: &mut Waiter, from: u64, each: u64, is_taken: bool) -> usize {
    let mut offers = 0;
    for micros in from..from + 1000 {
        let now = Moment(micros * US);
        if micros % each == 0 {
            waiter.found(|| now);
        }
        assert!(waiter.spins(now));
        if waiter.offers(now) {
            offers += 1;
            waiter.offered(is_taken, now);
        } else if waiter.pause(now).is_some() {
            waiter.resume(now, false);
        }
    }
    offers
}

#[test]
fn only_a_long_spin_offers_its_core_and_then_every_look_does_while_others_take_it() {
    let mut waiter = Waiter::default();
    assert_eq!(offers(&mut waiter, 0, 10, true), 0);
    assert!((1..=13).contains(&offers(&mut waiter, 1000, 50, false)));
    offers(&mut waiter, 2000, 50, true);
    // The rest are the yields to the runtime, which go on.
    assert!((987..=988).contains(&offers(&mut waiter, 3000, 10, true)));
    assert_eq!(offers(&mut waiter, 4000, 10, false), usize::from(UNTAKEN));
}

#[test]
fn offers_all_but_stop_beside_a_thread_that_keeps_the_core() {
    let offers_in_a_minute = |kept: u64| {
        let mut offers = offer::Offers::default();
        let times = (0..60_000).map(|millis| Moment(millis * 1000 * US));
        let made = times.filter(|now| {
            let is_due = offers.is_due(*now);
            is_due.then(|| offers.taken(*now, *now + kept)).is_some()
        });
        made.count()
    };
    assert_eq!(offers_in_a_minute(200 * US), 60_000);
    assert!(offers_in_a_minute(3000 * US) <= 12);
}
