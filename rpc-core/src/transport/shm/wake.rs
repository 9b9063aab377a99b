//! The hand-over between a side that goes to sleep and a side that has news for it.
//!
//! The sleeper writes its flag and then looks at the ring; the other writes the ring and then
//! looks at the flag. A full fence in both makes at least one of them see the other's write.

use std::sync::atomic::{self, AtomicU32, Ordering};

/// The sleeper wants to hear of a new record.
pub(super) const DATA: u32 = 1;
/// The sleeper wants to hear of room in the ring that it writes, or for its loans.
pub(super) const ROOM: u32 = 2;

/// One side's flag. It is a trait so that loom can run the same code on its own atomics.
pub(super) trait Flag {
    fn get(&self) -> u32;
    fn replace(&self, value: u32) -> u32;
    fn fence();

    /// Asks to be woken for `events`. The caller must then look at the rings once more.
    fn arm(&self, events: u32) {
        self.replace(events);
        Self::fence();
    }

    /// Called after `events` have happened. Says whether the flag's owner must be woken, and says
    /// so only once for each arming.
    #[inline]
    fn claim(&self, events: u32) -> bool {
        Self::fence();
        self.get() & events != 0 && self.replace(0) != 0
    }
}

macro_rules! impl_flag {
    ($atomic:ty, $fence:path) => {
        impl Flag for $atomic {
            #[inline]
            fn get(&self) -> u32 {
                self.load(Ordering::Relaxed)
            }

            #[inline]
            fn replace(&self, value: u32) -> u32 {
                self.swap(value, Ordering::Relaxed)
            }

            #[inline]
            fn fence() {
                $fence(Ordering::SeqCst);
            }
        }
    };
}

impl_flag!(AtomicU32, atomic::fence);

#[cfg(test)]
mod tests {
    use loom::sync::atomic::{AtomicU32, fence};
    use loom::sync::{Arc, Notify};

    use super::{DATA, Flag, Ordering, ROOM};

    impl_flag!(AtomicU32, fence);

    /// Loom reports a lost wake-up as a deadlock.
    fn hand_over(wanted: u32, events: [u32; 2]) {
        loom::model(move || {
            let shared = Arc::new((AtomicU32::new(0), AtomicU32::new(0), Notify::new()));
            let peer = loom::thread::spawn({
                let shared = shared.clone();
                move || {
                    let (flag, ring, doorbell) = &*shared;
                    for (count, event) in (1..).zip(events) {
                        ring.store(count, Ordering::Release);
                        if flag.claim(event) {
                            doorbell.notify();
                        }
                    }
                }
            });
            let (flag, ring, doorbell) = &*shared;
            while ring.load(Ordering::Acquire) < 2 {
                flag.arm(wanted);
                if ring.load(Ordering::Acquire) < 2 {
                    doorbell.wait();
                }
            }
            peer.join().unwrap();
            assert_eq!(ring.load(Ordering::Acquire), 2);
        });
    }

    #[test]
    fn loom_finds_no_record_that_a_sleeper_misses() {
        hand_over(DATA, [DATA, DATA]);
    }

    #[test]
    fn loom_finds_no_room_that_a_blocked_writer_misses() {
        hand_over(DATA | ROOM, [DATA, ROOM]);
    }

    #[test]
    fn loom_finds_no_wake_up_that_an_unwanted_event_swallows() {
        hand_over(DATA, [ROOM, DATA]);
    }
}
