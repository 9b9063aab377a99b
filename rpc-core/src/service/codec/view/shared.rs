//! A message's bytes with their index, in memory that each thread reuses.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use bumpalo::Bump;

use super::Viewable;
use super::cursor::{Malformed, Merged};
use super::reader;
use crate::memory::Payload;
use crate::sys::lock;

/// prost's limit on nesting.
const MAX_DEPTH: u32 = 100;

/// The longest message of the first size class. Each of the others takes twice as much. Memory is
/// reused only within a class, so that a short message does not hold the index of a long one.
const SMALLEST: usize = 256;

const CLASSES: usize = 10;

/// An index is reused only if it is at most this many times the size of its class.
const MAX_RATIO: usize = 32;

/// The bytes that a thread keeps for reuse. Any more go back to the allocator.
const KEPT: usize = 1 << 20;

#[derive(Default)]
struct Inner {
    /// It is `None` only while this is spare.
    payload: Option<Payload>,
    /// It holds the index, and is locked only to build that.
    arena: Mutex<Bump>,
    /// The fields of the outermost message, or null until they are needed.
    root: AtomicPtr<()>,
}

struct Spare {
    /// Each with the bytes that it holds.
    classes: [Vec<(Arc<Inner>, usize)>; CLASSES],
    bytes: usize,
}

thread_local! {
    static SPARE: RefCell<Spare> = const {
        RefCell::new(Spare { classes: [const { Vec::new() }; CLASSES], bytes: 0 })
    };
}

#[inline]
fn class_of(payload: &Payload) -> usize {
    (usize::BITS - (payload.len() / SMALLEST).leading_zeros()) as usize
}

#[derive(Clone)]
pub(super) struct Shared(ManuallyDrop<Arc<Inner>>);

impl Shared {
    pub(super) fn new(payload: Payload) -> Self {
        let spare = SPARE.try_with(|spare| {
            let spare = &mut *spare.borrow_mut();
            let (inner, bytes) = spare.classes.get_mut(class_of(&payload))?.pop()?;
            spare.bytes -= bytes;
            Some(inner)
        });
        let mut shared = Self(ManuallyDrop::new(spare.ok().flatten().unwrap_or_default()));
        shared.unique().expect("nobody shares a new view").payload = Some(payload);
        shared
    }

    /// `Arc::get_mut`, without the atomic write that only `Weak` pointers make necessary.
    #[inline]
    fn unique(&mut self) -> Option<&mut Inner> {
        if Arc::strong_count(&self.0) > 1 {
            return None;
        }
        // What the other owners did happens before their release of the count.
        std::sync::atomic::fence(Ordering::Acquire);
        // SAFETY: this is the only `Arc`, it is borrowed mutably, and no `Weak` is ever made.
        Some(unsafe { &mut *Arc::as_ptr(&self.0).cast_mut() })
    }

    #[inline]
    pub(super) fn payload(&self) -> &Payload {
        self.0.payload.as_ref().expect("a view has its bytes")
    }

    /// Indexes bytes from a peer.
    #[inline]
    pub(super) fn check<T: Viewable>(&mut self) -> Merged {
        let inner = self.unique().expect("nobody shares a new view");
        let payload = inner.payload.as_ref().expect("a view has its bytes");
        let arena = (inner.arena.get_mut()).unwrap_or_else(PoisonError::into_inner);
        *inner.root.get_mut() = index::<T>(payload, arena, MAX_DEPTH)?;
        Ok(())
    }

    /// # Safety
    ///
    /// Every call of this and of `check`, on this or a clone, must name the same `T`.
    #[inline]
    pub(super) unsafe fn get<T: Viewable>(&self) -> T::Ref<'_> {
        let mut root = self.0.root.load(Ordering::Acquire);
        if root.is_null() {
            root = self.index_own::<T>();
        }
        // SAFETY: `root` came from `index::<T>`. It points into the arena and the payload, whose
        // contents neither move nor change while any owner lives. `lend` is generic over the
        // lifetime of the bytes, so it can give out no longer a one than that of `self`.
        T::lend(unsafe { &*root.cast::<T::Fields<'_>>() })
    }

    /// Indexes bytes that this process encoded, which nest no deeper than its stack allowed.
    #[cold]
    fn index_own<T: Viewable>(&self) -> *mut () {
        let arena = lock(&self.0.arena);
        if self.0.root.load(Ordering::Acquire).is_null() {
            let root = index::<T>(self.payload(), &arena, u32::MAX);
            let root = root.expect(
                "the message differs from its `.proto` file, or nests too deeply for the stack",
            );
            self.0.root.store(root, Ordering::Release);
        }
        self.0.root.load(Ordering::Acquire)
    }
}

#[inline(never)]
fn index<T: Viewable>(payload: &Payload, arena: &Bump, depth: u32) -> Result<*mut (), Malformed> {
    let fields = reader::read::<T::Fields<'_>>(payload, arena, depth)?;
    Ok(ptr::from_mut(fields).cast())
}

impl Drop for Shared {
    fn drop(&mut self) {
        let emptied = self.unique().and_then(Inner::empty);
        // SAFETY: the `Arc` is taken only here, and not used again.
        let inner = unsafe { ManuallyDrop::take(&mut self.0) };
        let Some((class, bytes)) = emptied else {
            return;
        };
        // This fails only on a thread that is exiting.
        let _ = SPARE.try_with(|spare| {
            let spare = &mut *spare.borrow_mut();
            if spare.bytes + bytes <= KEPT {
                spare.bytes += bytes;
                spare.classes[class].push((inner, bytes));
            }
        });
    }
}

impl Inner {
    /// Drops the message. Gives the class and size of what is left, if that is fit for reuse.
    #[inline]
    fn empty(&mut self) -> Option<(usize, usize)> {
        let class = class_of(&self.payload.take()?);
        *self.root.get_mut() = ptr::null_mut();
        let arena = self.arena.get_mut().ok()?;
        arena.reset();
        let bytes = arena.allocated_bytes() + size_of::<Self>();
        (class < CLASSES && bytes <= MAX_RATIO * (SMALLEST << class)).then_some((class, bytes))
    }
}
