//! What the side under test does with regions, so that the peer's frames about them have a target.

use std::sync::Arc;

use super::{Input, zeros};
use crate::memory::{Access, Exposed, Pool};
use crate::protocol::{Action, Key, Protocol};

#[derive(Default)]
pub(super) struct Regions {
    exposed: Vec<u16>,
    batches: Vec<Key>,
}

impl Regions {
    pub(super) fn act(&mut self, choice: u8, input: &mut Input<'_>, protocol: &mut Protocol) {
        let action = match choice % 8 {
            0 => Action::FetchAdd { amount: 1 },
            1 => return self.expose(Access(choice >> 3 & 7), protocol),
            2 => Action::Read {
                len: input.size(4096),
            },
            3 => Action::Write {
                data: zeros(input.size(4096)),
                immediate: (choice & 8 != 0).then_some(1),
            },
            4 => return self.exposed.pop().map_or((), |last| protocol.revoke(last)),
            _ => return self.finish_one(protocol),
        };
        let (handle, offset) = (input.byte().into(), input.number() as usize);
        let batch = protocol.submit(handle, vec![(offset, action)]);
        self.batches.extend(batch);
    }

    fn expose(&mut self, access: Access, protocol: &mut Protocol) {
        let (memory, _) = Exposed::new(Pool::of_process().alloc(1024).unwrap()).unwrap();
        let number = protocol.expose(0, &Arc::new(memory), access, None);
        self.exposed.extend(number);
    }

    fn finish_one(&mut self, protocol: &mut Protocol) {
        if let Some(batch) = self.batches.pop() {
            protocol.take_completions(batch);
            protocol.forget_batch(batch);
        }
    }

    pub(super) fn finish(mut self, protocol: &mut Protocol) {
        while !self.batches.is_empty() {
            self.finish_one(protocol);
        }
    }
}
