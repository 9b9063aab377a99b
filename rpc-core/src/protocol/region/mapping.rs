//! A peer's region that this process has mapped, and acts on with no lock of the connection.
//!
//! Whatever it turns down takes the way of frames, which also gives the error if there is one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{PoisonError, RwLock};

use super::check;
use crate::memory::{Access, Pages, Words};
use crate::protocol::{Action, Completion};
use crate::sys::fork::Generation;
use crate::types::Status;

/// The regions that a process maps, which leaves most of the kernel's limit on mappings to others.
const MAX_MAPPED: usize = 8 << 10;
static MAPPED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Mapping {
    words: Words,
    _pages: Pages,
    access: Access,
    max_len: usize,
    /// False while actions are on their way in frames, which none may overtake, and for good once
    /// the region has ended.
    is_open: AtomicBool,
    /// Shared by those who change the memory, so that the end of the region can wait for them.
    writers: RwLock<()>,
    made: Generation,
}

impl Mapping {
    /// `pages` are writable if `access` needs that. No action may be longer than `max_len`.
    pub(super) fn new(pages: Pages, access: Access, max_len: usize) -> Option<Self> {
        let is_allowed = MAPPED.fetch_add(1, Ordering::Relaxed) < MAX_MAPPED;
        let mapping = Self {
            // SAFETY: the pages are kept with the words, and `access` is checked before each action.
            words: unsafe { Words::new(pages.as_ptr(), pages.len()) },
            _pages: pages,
            access,
            max_len,
            is_open: true.into(),
            writers: RwLock::default(),
            made: Generation::current(),
        };
        is_allowed.then_some(mapping)
    }

    pub(super) fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Ordering::SeqCst);
    }

    /// Returns once nothing acts on the memory, or ever will.
    pub(super) fn close(&self) {
        self.set_open(false);
        // A forked child has none of the threads that may have held the lock.
        if !self.made.is_inherited() {
            drop(self.writers.write());
        }
    }

    #[inline]
    fn allows(&self, needed: Access, offset: usize, len: usize) -> bool {
        len <= self.max_len && check(self.words.len(), self.access, needed, offset, len).is_ok()
    }

    /// Runs `act` if the region is open. What only reads takes no lock, and looks again afterwards.
    #[inline]
    fn enter<T>(&self, writes: bool, act: impl FnOnce() -> Result<T, Status>) -> Option<T> {
        let is_open = || self.is_open.load(Ordering::SeqCst);
        if self.made.is_inherited() {
            return None;
        }
        let _writing = writes.then(|| self.writers.read().unwrap_or_else(PoisonError::into_inner));
        let outcome = is_open().then(act)?.ok()?;
        (writes || is_open()).then_some(outcome)
    }

    #[inline]
    pub(crate) fn read_into(&self, offset: usize, bytes: &mut [u8]) -> Option<()> {
        let is_allowed = self.allows(Access::READ, offset, bytes.len());
        is_allowed.then(|| self.enter(false, || self.words.read(offset, bytes)))?
    }

    /// Carries out all of the actions or none, and gives `done` each one's completion.
    #[inline]
    pub(crate) fn apply(
        &self,
        actions: &[(usize, Action)],
        mut done: impl FnMut(Completion),
    ) -> Option<()> {
        let mut writes = false;
        for (offset, action) in actions {
            (self.allows(action.needs(), *offset, action.len())).then_some(())?;
            writes |= action.needs() != Access::READ;
        }
        self.enter(writes, || {
            (actions.iter())
                .try_for_each(|(offset, action)| self.act(*offset, action).map(&mut done))
        })
    }

    #[inline]
    fn act(&self, offset: usize, action: &Action) -> Result<Completion, Status> {
        Ok(match *action {
            Action::Read { len } => {
                let mut bytes = vec![0; len];
                self.words.read(offset, &mut bytes)?;
                Completion::Read(bytes.into())
            }
            Action::Write { ref data, .. } => {
                self.words.write(offset, data)?;
                Completion::Written
            }
            Action::CompareSwap { expected, new } => {
                Completion::Word(self.words.compare_swap(offset, expected, new)?)
            }
            Action::FetchAdd { amount } => Completion::Word(self.words.fetch_add(offset, amount)?),
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        MAPPED.fetch_sub(1, Ordering::Relaxed);
    }
}
