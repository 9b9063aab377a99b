//! Seeded loans and work on regions, whose every result is known beforehand.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;

use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Action, Completion, Lend, Work};
use crate::transport::{Link, LinkEvent};
use crate::types::Status;

/// What one side tells the other in a frame: a kind, and then a ticket or a key.
pub(super) type Command = [u64; 4];

const LENT: u64 = 0;
const REFUSED: u64 = 1;
const EXPOSED: u64 = 2;
const NOT_EXPOSED: u64 = 3;

pub(crate) const ALL_RIGHTS: Access = Access(Access::READ.0 | Access::WRITE.0 | Access::ATOMIC.0);

/// Bytes in which a piece that is out of place shows, and which are quick to make.
pub(crate) fn pattern(rng: &mut Rng, len: usize) -> Bytes {
    let mut unit = [0; 251];
    rng.fill(&mut unit);
    Bytes::from(unit.repeat(len / unit.len() + 1)).slice(..len)
}

/// A copy of `bytes` that is a slice of a buffer of `pool`.
pub(crate) fn pooled(pool: &Pool, bytes: &[u8]) -> Bytes {
    let mut buffer = pool.alloc(bytes.len() + 3).unwrap();
    buffer[3..].copy_from_slice(bytes);
    buffer.freeze().slice(3..)
}

pub(crate) fn zeroed_region(pool: &Pool, len: usize) -> Arc<Exposed> {
    Arc::new(Exposed::new(pool.alloc(len).unwrap()).unwrap().0)
}

/// One side's share.
#[derive(Default)]
pub(crate) struct Bulk {
    unlent: VecDeque<Bytes>,
    /// The peer's loans that are yet to be announced, and whether each is wanted.
    unannounced: VecDeque<(Bytes, bool)>,
    fetching: HashMap<u64, Bytes>,
    /// Every buffer that was fetched.
    pub(crate) kept: Vec<Bytes>,
    /// How many loans and regions this side's link would not take.
    pub(crate) refused: usize,
    unexposed: Option<(Arc<Exposed>, Access)>,
    /// What to do to the peer's region, and what must come of it there and here.
    actions: Vec<(usize, Action)>,
    notices: VecDeque<u32>,
    completions: VecDeque<Completion>,
    pub(super) commands: VecDeque<Command>,
}

impl Bulk {
    /// Has this side lend `bytes`, which `peer` fetches if they are `wanted` and else declines.
    pub(crate) fn lend(&mut self, peer: &mut Self, bytes: Bytes, wanted: bool) {
        (peer.unannounced).push_back((Bytes::copy_from_slice(&bytes), wanted));
        self.unlent.push_back(bytes);
    }

    /// Adds loans of mixed sizes, from the heap and from `pool`.
    pub(crate) fn lend_some(&mut self, peer: &mut Self, rng: &mut Rng, pool: &Pool, count: usize) {
        for _ in 0..count {
            let len = 1 + mixed_len(rng, 600_000);
            let bytes = pattern(rng, len);
            let bytes = if rng.bool() {
                pooled(pool, &bytes)
            } else {
                bytes
            };
            self.lend(peer, bytes, rng.u8(..6) > 0);
        }
    }

    /// Has this side expose a region of `pool`, on which `peer` then acts in one batch.
    pub(crate) fn expose(
        &mut self,
        peer: &mut Self,
        rng: &mut Rng,
        pool: &Pool,
        count: usize,
        atomics: bool,
    ) {
        let (access, kinds) = match atomics {
            true => (ALL_RIGHTS, 6),
            false => (Access::READ | Access::WRITE, 4),
        };
        let mut memory = vec![0; 600_000];
        self.unexposed = Some((zeroed_region(pool, memory.len()), access));
        for _ in 0..count {
            // The actions crowd the first words, so that any that passes another is noticed.
            let (mut offset, len) = (rng.usize(..24), mixed_len(rng, memory.len() - 24));
            let (action, completion) = match rng.u8(..kinds) {
                0..2 => {
                    let found = Bytes::copy_from_slice(&memory[offset..][..len]);
                    (Action::Read { len }, Completion::Read(found))
                }
                2..4 => {
                    let data = pattern(rng, len);
                    let data = if rng.bool() {
                        pooled(pool, &data)
                    } else {
                        data
                    };
                    memory[offset..][..len].copy_from_slice(&data);
                    let immediate = rng.bool().then(|| rng.u32(..));
                    self.notices.extend(immediate);
                    (Action::Write { data, immediate }, Completion::Written)
                }
                _ => {
                    offset &= !7;
                    atomic(rng, memory[offset..].first_chunk_mut().unwrap())
                }
            };
            peer.plan(offset, action, completion);
        }
    }

    /// Adds to the batch of actions on the peer's region.
    fn plan(&mut self, offset: usize, action: Action, completion: Completion) {
        self.actions.push((offset, action));
        self.completions.push_back(completion);
    }

    fn submit(&mut self, link: &mut dyn Link, key: [u64; 2]) {
        let tokens = (1..=self.actions.len() as u64).rev();
        for (token, (offset, action)) in tokens.zip(self.actions.drain(..)) {
            link.one_sided().unwrap().submit(Work {
                token,
                key,
                offset,
                action,
            });
        }
    }

    pub(super) fn is_done(&self) -> bool {
        let left = self.unlent.len() + self.unannounced.len() + self.fetching.len();
        left + self.notices.len() + self.completions.len() + self.commands.len() == 0
    }

    /// Opens the next region or buffer, unless a note is waiting or the link says to wait.
    pub(super) fn offer(&mut self, link: &mut dyn Link) {
        if !self.commands.is_empty() {
            return;
        }
        let command = if let Some((memory, access)) = self.unexposed.take() {
            let key = link.one_sided().unwrap().expose(&memory, access);
            key.map_or([NOT_EXPOSED; 4], |[a, b]| [EXPOSED, a, b, 0])
        } else {
            let command = match self.unlent.front().map(|bytes| link.lend(bytes)) {
                Some(Lend::Lent([a, b, c])) => [LENT, a, b, c],
                Some(Lend::Refused) => [REFUSED; 4],
                Some(Lend::Later) | None => return,
            };
            self.unlent.pop_front();
            command
        };
        if command[0] == NOT_EXPOSED {
            self.notices.clear();
        }
        self.refused += usize::from(matches!(command[0], REFUSED | NOT_EXPOSED));
        self.commands.push_back(command);
    }

    pub(super) fn on_note(
        &mut self,
        link: &mut dyn Link,
        [kind, a, b, c]: Command,
    ) -> Result<(), Status> {
        match kind {
            LENT => {
                let (bytes, wanted) = self.unannounced.pop_front().expect("a loan too many");
                let token = wanted.then_some(self.unannounced.len() as u64);
                link.fetch([a, b, c], bytes.len(), token)?;
                self.fetching.extend(token.map(|token| (token, bytes)));
            }
            REFUSED => _ = self.unannounced.pop_front(),
            EXPOSED => self.submit(link, [a, b]),
            _ => (self.actions, self.completions) = Default::default(),
        }
        Ok(())
    }

    pub(super) fn check(&mut self, event: LinkEvent<'_>) {
        match event {
            LinkEvent::Fetched(token, bytes) => {
                assert!(
                    self.fetching.remove(&token).unwrap() == bytes,
                    "a loan was changed"
                );
                self.kept.push(bytes);
            }
            LinkEvent::Completed(token, completion) => {
                assert_eq!(
                    token,
                    self.completions.len() as u64,
                    "work ended out of order"
                );
                let expected = self.completions.pop_front().unwrap();
                assert!(
                    completion.unwrap() == expected,
                    "work took effect out of order"
                );
            }
            LinkEvent::Notified(value) => assert_eq!(self.notices.pop_front(), Some(value)),
            _ => {}
        }
    }
}

/// Sizes that go inline, through scratch memory, in one piece and in several.
fn mixed_len(rng: &mut Rng, most: usize) -> usize {
    match rng.u8(..16) {
        0 => rng.usize(..=most),
        1..3 => 0,
        3..6 => rng.usize(..70_000),
        6..10 => rng.usize(..1000),
        _ => rng.usize(..40),
    }
}

fn atomic(rng: &mut Rng, word: &mut [u8; 8]) -> (Action, Completion) {
    let (old, operand) = (u64::from_ne_bytes(*word), rng.u64(..));
    let swap = |expected| Action::CompareSwap {
        expected,
        new: operand,
    };
    let (action, new) = match rng.u8(..3) {
        0 => (swap(old), operand),
        1 => (swap(!old), old),
        _ => (
            Action::FetchAdd { amount: operand },
            old.wrapping_add(operand),
        ),
    };
    *word = new.to_ne_bytes();
    (action, Completion::Word(old))
}
