//! Keeps Soft-RoCE from spoiling a bind when it sends earlier work again.
//!
//! After a loss, that driver goes through its send queue again from the oldest request that has
//! not completed, and repeats any bind on the way. The second bind fails, and the queue pair then
//! ignores acknowledgements without ever reporting an error.
//!
//! A bind is safe if nothing before it is still on the wire. The fence flag waits only for READs
//! and atomics, but the driver holds an invalidation until all earlier work has completed. So each
//! follows the invalidation of a spare memory window, which is then bound again for the next time.

use super::{BindInfo, Limits, MemoryWindow, Opcode, Registration, Sge, WorkRequest};
use crate::memory::Access;

pub(super) struct Barrier {
    /// It shows one byte, with no rights. It keeps its key, as one chain may bind it many times.
    spare: BindInfo,
    bound: bool,
    work: Vec<WorkRequest>,
}

impl Barrier {
    /// `memory` lies in `registration`, and both last as long as the unbound `window`.
    pub(super) fn new(window: MemoryWindow, registration: Registration, memory: Sge) -> Self {
        let spare = BindInfo {
            window,
            key: window.key,
            registration,
            address: memory.start as u64,
            len: 1,
            access: Access::NONE,
        };
        Self {
            spare,
            bound: false,
            work: Vec::new(),
        }
    }

    /// What the queues must hold if every task must wait.
    pub(super) fn widen(limits: Limits) -> Limits {
        let rma_depth = 3 * limits.rma_depth + 1;
        Limits {
            rma_depth,
            ..limits
        }
    }

    /// What to post in place of `work`. All of a queue pair's work must pass through here, since
    /// the spare memory window's own first bind has to lead it.
    #[inline]
    pub(super) fn guard<'a>(&'a mut self, work: &'a [WorkRequest]) -> &'a [WorkRequest] {
        match self.bound && !work.iter().any(must_wait) {
            true => work,
            false => self.rewrite(work),
        }
    }

    fn rewrite(&mut self, work: &[WorkRequest]) -> &[WorkRequest] {
        self.work.clear();
        if !std::mem::replace(&mut self.bound, true) {
            self.add(Opcode::Bind(self.spare));
        }
        for work in work {
            if must_wait(work) {
                let key = self.spare.key;
                self.add(Opcode::Invalidate { key });
                self.add(Opcode::Bind(self.spare));
            }
            self.work.push(*work);
        }
        &self.work
    }

    fn add(&mut self, operation: Opcode) {
        self.work.push(WorkRequest {
            id: 0,
            signalled: false,
            operation,
        });
    }
}

fn must_wait(work: &WorkRequest) -> bool {
    matches!(work.operation, Opcode::Bind(_))
}
