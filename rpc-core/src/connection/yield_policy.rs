//! Decides when a caller that spins for its replies gives its thread to others.

use super::spin::{Epoch, SPIN_BUDGET, next_epoch};
use crate::sys::clock::Moment;

/// Lone calls between two probes, beyond which only the yields at the end of each slice probe.
const MAX_INTERVAL: u32 = 64;

/// A longer gap between two looks at the clock, in nanoseconds, was not spent on calls.
const GAP: u64 = 10_000;

/// Why a caller is to yield.
#[derive(Clone, Copy)]
pub(super) enum Pause {
    /// For the tasks that are ready.
    Probe,
    /// For the runtime's timers and sockets too, which takes a system call.
    SliceEnd,
}

/// A caller that spins keeps every other task on its thread from sending, so 64 tasks, or a
/// `join!` over three servers, would each seem alone and take turns. Each yield therefore notes
/// whether others used the thread. While they do, every call yields once after sending.
#[derive(Default)]
pub(super) struct YieldPolicy {
    interval: u32,
    countdown: u32,
    /// Taken when the call that is now yielding began to.
    epoch: Option<Epoch>,
    /// The last look at the clock.
    seen: Moment,
    /// Calls follow each other so closely that the slices alone make their task yield.
    pub(super) is_dense: bool,
    /// When the present wait runs out.
    wait_end: Option<Moment>,
}

impl YieldPolicy {
    /// Called when a lone call has been sent, which leaves time to read the clock.
    #[inline]
    pub(super) fn after_sending(&mut self) -> Option<Pause> {
        self.end_wait();
        if self.is_contended() {
            self.is_dense = false;
            return Some(Pause::Probe);
        }
        let pause = self.look(Moment::now());
        if pause.is_some() || self.interval >= MAX_INTERVAL {
            return pause;
        }
        let left = self.countdown.checked_sub(1);
        self.countdown = left.unwrap_or(0);
        left.is_none().then_some(Pause::Probe)
    }

    /// Says whether a slice has ended while the caller was busy with calls.
    #[inline]
    pub(super) fn look(&mut self, now: Moment) -> Option<Pause> {
        let before = std::mem::replace(&mut self.seen, now);
        self.is_dense = now < before + GAP;
        (self.is_dense && now >= before.slice_end()).then_some(Pause::SliceEnd)
    }

    /// Whether other tasks used the thread during the last yield.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.interval == 0
    }

    /// Says whether the present wait has run out.
    pub(super) fn is_budget_spent(&mut self, now: Moment) -> bool {
        let absence = if self.is_contended() {
            now.absence_since(self.seen)
        } else {
            0
        };
        let end = self.wait_end.map_or(now + SPIN_BUDGET, |end| end + absence);
        self.wait_end = Some(end);
        now >= end
    }

    #[inline]
    pub(super) fn end_wait(&mut self) {
        self.wait_end = None;
    }

    pub(super) fn yielding(&mut self) {
        self.epoch = Some(next_epoch());
    }

    /// Called whenever a call is polled.
    #[inline]
    pub(super) fn resume(&mut self) {
        if let Some(epoch) = self.epoch.take() {
            let alone = next_epoch().follows(epoch);
            self.interval = if alone { 2 * self.interval + 1 } else { 0 }.min(MAX_INTERVAL);
            self.countdown = self.interval;
        }
    }
}
