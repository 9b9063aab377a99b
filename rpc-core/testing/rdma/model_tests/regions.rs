//! The protocol's regions on the strict model.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use bytes::Bytes;

use super::*;
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{self, Action, Command, Completion, Key, OneSided, Protocol, Side};
use crate::transport::rdma::traffic::{ALL_RIGHTS, pattern, zeroed_region};

const HANDLE: u64 = 7;
const LEN: usize = 8192;

/// A protocol and its link, joined as in a connection.
struct End {
    protocol: Protocol,
    link: ModelLink,
}

impl End {
    fn turn(&mut self) {
        let Self { protocol, link } = self;
        link.refresh();
        loop {
            while let Some(command) = protocol.next_command() {
                match command {
                    Command::Submit(work) => link.submit(work),
                    Command::Unexpose(key) => link.unexpose(key),
                    Command::Reach { .. } => {}
                }
            }
            match link.receive().unwrap() {
                LinkEvent::Idle => break,
                LinkEvent::Packet(packet) => _ = protocol.receive(packet, Instant::now).unwrap(),
                LinkEvent::Completed(token, completion) => protocol.completed(token, completion),
                LinkEvent::Notified(value) => protocol.notified(value),
                LinkEvent::Busy | LinkEvent::Fetched(..) => {}
            }
        }
        protocol.transmit(link, Instant::now);
        link.flush().unwrap();
    }
}

/// A region, and the two ends of its connection.
struct Rig {
    fabric: Fabric,
    owner: End,
    user: End,
    memory: Arc<Exposed>,
    number: u16,
}

impl Rig {
    fn new(seed: u64, atomics: Atomics, access: Access, prepare: fn(&mut ModelLink)) -> Self {
        let limits = protocol::Limits {
            message: LEN,
            metadata: 0,
            calls: 4,
            buffered: LEN,
        };
        let (fabric, links) = connect(seed, [Profile { atomics, ..MLX5 }; 2]);
        let mut sides = [Side::Client, Side::Server].into_iter();
        let [user, mut owner] = links.map(|mut link| {
            prepare(&mut link);
            let protocol = Protocol::new(
                sides.next().unwrap(),
                limits,
                crate::memory::budget::Account::of_client(),
            );
            End { protocol, link }
        });
        let memory = zeroed_region(&Pool::new(1 << 20), LEN);
        let number = owner
            .protocol
            .expose(HANDLE, &memory, access, Some(&mut owner.link));
        let mut rig = Self {
            fabric,
            owner,
            user,
            memory,
            number: number.unwrap(),
        };
        rig.settle();
        rig
    }

    /// Runs until all is still, and calls `between` after each move of a NIC.
    fn settle_with(&mut self, mut between: impl FnMut(&Exposed)) {
        loop {
            self.owner.turn();
            self.user.turn();
            let woken =
                [&mut self.owner, &mut self.user].map(|end| end.link.poll_wake(&mut context()));
            if !self.fabric.step() && woken.iter().all(Poll::is_pending) {
                return;
            }
            between(&self.memory);
        }
    }

    fn settle(&mut self) {
        self.settle_with(|_| {});
    }

    fn submit(&mut self, actions: impl IntoIterator<Item = (usize, Action)>) -> Key {
        self.user
            .protocol
            .submit(HANDLE, Vec::from_iter(actions))
            .unwrap()
    }

    /// The completions of a batch, unless it is still waiting once all is still.
    fn completions(&mut self, batch: Key) -> Option<Vec<Completion>> {
        self.settle();
        self.user
            .protocol
            .take_completions(batch)
            .map(Result::unwrap)
    }

    fn notice(&mut self) -> Option<u16> {
        match self.owner.protocol.poll_notice(self.number, Waker::noop()) {
            Poll::Ready(notice) => Some(notice.unwrap().unwrap()),
            Poll::Pending => None,
        }
    }
}

fn write(data: Bytes, immediate: Option<u32>) -> (usize, Action) {
    (0, Action::Write { data, immediate })
}

/// How many additions to one word are lost when both ends make them.
fn lost_updates(mut rig: Rig) -> u64 {
    let mut sum = 100;
    let batch = rig.submit((0..sum).map(|_| (0, Action::FetchAdd { amount: 1 })));
    rig.settle_with(|memory| {
        memory.word(0).unwrap().fetch_add(1, SeqCst);
        sum += 1;
    });
    rig.completions(batch).unwrap();
    sum - rig.memory.word(0).unwrap().load(SeqCst)
}

#[test]
fn no_update_is_lost_between_the_owners_cpu_and_any_nic() {
    for atomics in [
        Atomics::None,
        Atomics::Device,
        Atomics::Global,
        Atomics::Broken,
    ] {
        for access in [ALL_RIGHTS, Access::ATOMIC] {
            assert_eq!(lost_updates(Rig::new(0, atomics, access, |_| {})), 0);
        }
    }
    let left_to_the_nic = Rig::new(0, Atomics::Device, ALL_RIGHTS, ModelLink::force_atomics);
    assert!(lost_updates(left_to_the_nic) > 0);
}

#[test]
fn large_reads_and_writes_stay_one_sided_and_in_order_among_the_owners_atomics() {
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let mut rig = Rig::new(seed, Atomics::Device, ALL_RIGHTS, |_| {});
        let (mut memory, mut batches) = (vec![0; LEN], Vec::new());
        for _ in 0..10 {
            let step = |_| {
                let len = rng.choice([8, LEN]).unwrap();
                match rng.u8(..3) {
                    0 => {
                        let found = Bytes::copy_from_slice(&memory[..len]);
                        ((0, Action::Read { len }), Completion::Read(found))
                    }
                    1 => {
                        let data = pattern(rng, len);
                        memory[..len].copy_from_slice(&data);
                        (write(data, None), Completion::Written)
                    }
                    _ => {
                        let word = memory.first_chunk_mut().unwrap();
                        let old = u64::from_ne_bytes(*word);
                        *word = old.wrapping_add(1).to_ne_bytes();
                        ((0, Action::FetchAdd { amount: 1 }), Completion::Word(old))
                    }
                }
            };
            let (actions, completions): (Vec<_>, Vec<_>) = (0..4).map(step).unzip();
            batches.push((rig.submit(actions), completions));
        }
        for (batch, completions) in batches {
            assert!(
                rig.completions(batch).unwrap() == completions,
                "seed {seed}"
            );
        }
        assert!(rig.owner.protocol.bytes_copied <= 40 * 8, "seed {seed}");
    }
}

#[test]
fn notifications_wait_for_room_until_some_are_taken_or_the_region_is_revoked() {
    let mut rig = Rig::new(0, Atomics::Global, ALL_RIGHTS, |_| {});
    let notify = |value: u32| write(Bytes::new(), Some(value & 0xffff));
    let fitting = rig.submit((0..1 << 16).map(notify));
    let [next, last] = [0..1024, 0..1].map(|values| rig.submit(values.map(notify)));
    assert!(rig.completions(fitting).is_some() && rig.completions(next).is_none());

    assert!((0..1024).all(|value| rig.notice() == Some(value)));
    assert!(rig.completions(next).is_some() && rig.completions(last).is_none());

    rig.owner.protocol.revoke(rig.number);
    assert!(rig.completions(last).is_some());
    assert_eq!(Arc::strong_count(&rig.memory), 1);
}

#[test]
fn a_region_that_cannot_be_written_cannot_be_notified() {
    let mut rig = Rig::new(0, Atomics::Global, Access::READ, |_| {});
    rig.owner.protocol.notified(u32::from(rig.number) << 16 | 5);
    assert_eq!(rig.notice(), None);
}
