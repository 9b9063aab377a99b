//! The one rule by which calls and bytes are admitted.

/// The deepest nesting of calls that has room of its own. Deeper calls count as this deep.
pub(crate) const MAX_DEPTH: u8 = 8;

/// A claim for more than this is large.
const SMALL: usize = 64 << 10;

pub(crate) const CLASSES: usize = 3 * (MAX_DEPTH as usize + 1);

/// Claims that may wait for each other. No claim waits for one of another class, so a nested call
/// is not stuck behind the calls that wait for it, nor a small message behind large ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(u8);

impl Class {
    /// `depth` counts the handlers that wait for the call.
    pub(crate) fn new(depth: u8, amount: usize) -> Self {
        Self(3 * depth.min(MAX_DEPTH) + u8::from(amount > SMALL))
    }

    /// The class of a stream's next message, which the calls that are open may be waiting for.
    pub(crate) fn of_stream(depth: u8) -> Self {
        Self(3 * depth.min(MAX_DEPTH) + 2)
    }

    pub(crate) fn is_large(self) -> bool {
        !self.0.is_multiple_of(3)
    }

    pub(crate) fn depth(self) -> u8 {
        self.0 / 3
    }

    /// It is below [`CLASSES`].
    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// The part of a [`Quota`] that something was admitted to: a class's reserve, or the common room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place(Option<u8>);

impl Place {
    pub(crate) const COMMON: Self = Self(None);
}

/// A limit that all classes share, and beyond it a reserve for each.
///
/// The reserves halve with each level of nesting, from an eighth of the limit. An
/// empty one takes a claim of any size, so every class always moves.
#[derive(Debug)]
pub(crate) struct Quota {
    limit: usize,
    common: usize,
    reserves: [usize; CLASSES],
}

impl Quota {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            common: 0,
            reserves: [0; CLASSES],
        }
    }

    #[inline]
    pub(crate) fn in_common(&self, amount: usize) -> Option<Place> {
        (self.common.saturating_add(amount) <= self.limit).then_some(Place::COMMON)
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    /// Whether this has no more of the common room, with `amount`, than is left of `all`'s.
    pub(super) fn is_modest(&self, all: &Self, amount: usize) -> bool {
        self.common.saturating_add(amount) <= all.limit.saturating_sub(all.common)
    }

    pub(crate) fn in_reserve(&self, class: Class, amount: usize) -> Option<Place> {
        let used = self.reserves[class.index()];
        let fits = used == 0 || used.saturating_add(amount) <= self.limit >> (class.depth() + 3);
        fits.then_some(Place(Some(class.0)))
    }

    #[inline]
    pub(crate) fn add(&mut self, place: Place, amount: usize) {
        *self.used(place) += amount;
    }

    #[inline]
    pub(crate) fn remove(&mut self, place: Place, amount: usize) {
        *self.used(place) -= amount;
    }

    #[inline]
    fn used(&mut self, place: Place) -> &mut usize {
        match place.0 {
            None => &mut self.common,
            Some(class) => &mut self.reserves[usize::from(class)],
        }
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn total(&self) -> usize {
        self.common + self.reserves.iter().sum::<usize>()
    }
}
