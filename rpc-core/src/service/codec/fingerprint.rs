//! A hash of an archive's structure, which the receiver compares with that of its own type.

use std::any::{TypeId, type_name};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::hash::Hasher;
use std::marker::{PhantomData, PhantomPinned};
use std::mem::ManuallyDrop;
use std::num::{NonZeroI8, NonZeroU8};

use fnv::FnvHasher;
use rkyv::collections::swiss_table::{
    ArchivedHashMap, ArchivedHashSet, ArchivedIndexMap, ArchivedIndexSet,
};
use rkyv::collections::{btree_map::ArchivedBTreeMap, btree_set::ArchivedBTreeSet, util::Entry};
use rkyv::niche::{niched_option::NichedOption, option_box::ArchivedOptionBox, option_nonzero::*};
use rkyv::rancor::{Panic, ResultExt};
use rkyv::rc::{ArchivedRc, ArchivedRcWeak};
use rkyv::{boxed::ArchivedBox, ffi::ArchivedCString, option::ArchivedOption};
use rkyv::{net::*, ops::*, primitive::*, tuple::*};
use rkyv::{result::ArchivedResult, string::ArchivedString, time::ArchivedDuration};
use rkyv::{traits::ArchivePointee, vec::ArchivedVec};

/// An archived type that can describe its structure, so that [`Rkyv`](super::Rkyv) can refuse the
/// archive of any other.
///
/// `#[ringcall::message(codec = Rkyv)]` implements it. A type that derives rkyv's traits itself
/// [derives](macro@super::Fingerprint) this too. One that implements `Archive` by hand implements
/// this for its archived type:
///
/// ```
/// use ringcall::codec::{Fingerprint, Structure};
/// use ringcall::rkyv::Archived;
///
/// #[repr(transparent)]
/// struct ArchivedCelsius(Archived<f32>);
///
/// impl Fingerprint for ArchivedCelsius {
///     fn describe(structure: &mut Structure) {
///         structure.name("Celsius").part::<Archived<f32>>();
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no fingerprint, so a peer could misread it",
    note = "add `#[derive(ringcall::codec::Fingerprint)]` beside the derive of `Archive`",
    note = "for a type of another crate, put `#[fingerprint(opaque = \"a name\")]` on the field that holds it"
)]
pub trait Fingerprint {
    /// Adds each name and part that a reader of the archive depends on, in order.
    fn describe(structure: &mut Structure);
}

/// The description that a [`Fingerprint`] adds to.
pub struct Structure {
    hasher: FnvHasher,
    /// The types that have been described. One that comes again is named by its place here, which
    /// is what ends a recursive type.
    seen: Vec<TypeId>,
}

impl Structure {
    /// Adds the name of a field, a variant or a format.
    pub fn name(&mut self, name: &str) -> &mut Self {
        self.number(name.len()).hasher.write(name.as_bytes());
        self
    }

    /// Adds a length, a count or a tag.
    pub fn number(&mut self, number: usize) -> &mut Self {
        self.hasher.write(&(number as u64).to_le_bytes());
        self
    }

    /// Adds an archived type that this one holds.
    pub fn part<T: Fingerprint + ?Sized>(&mut self) -> &mut Self {
        let id = typeid::of::<T>();
        if let Some(place) = self.seen.iter().position(|seen| *seen == id) {
            return self.name("^").number(place);
        }
        self.seen.push(id);
        T::describe(self.name("("));
        self.name(")")
    }
}

impl std::fmt::Debug for Structure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Structure").finish_non_exhaustive()
    }
}

/// The fingerprint of `T`. It cannot be a constant, because `T` may hold itself.
pub(super) fn of<T: Fingerprint>() -> [u8; 8] {
    thread_local! {
        static KNOWN: RefCell<BTreeMap<TypeId, [u8; 8]>> = const { RefCell::new(BTreeMap::new()) };
    }
    let id = typeid::of::<T>();
    let known = KNOWN.try_with(|known| known.borrow().get(&id).copied());
    known.ok().flatten().unwrap_or_else(|| {
        let fingerprint = compute::<T>();
        let _ = KNOWN.try_with(|known| known.borrow_mut().insert(id, fingerprint));
        fingerprint
    })
}

#[cold]
fn compute<T: Fingerprint>() -> [u8; 8] {
    let mut structure = Structure {
        hasher: FnvHasher::default(),
        seen: Vec::new(),
    };
    // rkyv's features choose the byte order, the width of pointers and the alignment.
    let one = rkyv::to_bytes::<Panic>(&1_usize).always_ok();
    structure.hasher.write(&one);
    structure.number(align_of::<ArchivedU64>()).part::<T>();
    structure.hasher.finish().to_le_bytes()
}

/// Types that are known by their name and by their parameters, which are their parts.
macro_rules! known {
    ($($name:ident $(<$($part:ident),+>)?)*) => {$(
        impl $(<$($part: Fingerprint),+>)? Fingerprint for $name $(<$($part),+>)? {
            fn describe(structure: &mut Structure) {
                structure.name(stringify!($name)) $($(.part::<$part>())+)?;
            }
        }
    )*};
}

known! {
    bool i8 u8 NonZeroI8 NonZeroU8 str CStr PhantomPinned ManuallyDrop<T>
    ArchivedI16 ArchivedI32 ArchivedI64 ArchivedI128 ArchivedF32 ArchivedF64
    ArchivedU16 ArchivedU32 ArchivedU64 ArchivedU128 ArchivedChar
    ArchivedNonZeroI16 ArchivedNonZeroI32 ArchivedNonZeroI64 ArchivedNonZeroI128
    ArchivedNonZeroU16 ArchivedNonZeroU32 ArchivedNonZeroU64 ArchivedNonZeroU128
    ArchivedOptionNonZeroI8 ArchivedOptionNonZeroI16 ArchivedOptionNonZeroI32
    ArchivedOptionNonZeroI64 ArchivedOptionNonZeroI128
    ArchivedOptionNonZeroU8 ArchivedOptionNonZeroU16 ArchivedOptionNonZeroU32
    ArchivedOptionNonZeroU64 ArchivedOptionNonZeroU128
    ArchivedString ArchivedCString ArchivedDuration
    ArchivedIpAddr ArchivedIpv4Addr ArchivedIpv6Addr
    ArchivedSocketAddr ArchivedSocketAddrV4 ArchivedSocketAddrV6
    ArchivedOption<T> ArchivedResult<T, E> ArchivedVec<T> Entry<K, V>
    ArchivedHashMap<K, V> ArchivedIndexMap<K, V> ArchivedBTreeMap<K, V>
    ArchivedHashSet<K> ArchivedIndexSet<K> ArchivedBTreeSet<K>
    ArchivedRangeFull ArchivedRange<T> ArchivedRangeInclusive<T> ArchivedRangeFrom<T>
    ArchivedRangeTo<T> ArchivedRangeToInclusive<T> ArchivedBound<T>
    ArchivedTuple1<A> ArchivedTuple2<A, B> ArchivedTuple3<A, B, C> ArchivedTuple4<A, B, C, D>
    ArchivedTuple5<A, B, C, D, E> ArchivedTuple6<A, B, C, D, E, F>
    ArchivedTuple7<A, B, C, D, E, F, G> ArchivedTuple8<A, B, C, D, E, F, G, H>
    ArchivedTuple9<A, B, C, D, E, F, G, H, I> ArchivedTuple10<A, B, C, D, E, F, G, H, I, J>
    ArchivedTuple11<A, B, C, D, E, F, G, H, I, J, K>
    ArchivedTuple12<A, B, C, D, E, F, G, H, I, J, K, L>
    ArchivedTuple13<A, B, C, D, E, F, G, H, I, J, K, L, M>
}

/// Pointers, whose target may have no size, and whose flavour is not in the archive.
macro_rules! pointers {
    ($($name:ident $(<$flavour:ident>)?)*) => {$(
        impl<T: Fingerprint + ArchivePointee + ?Sized $(, $flavour)?> Fingerprint
            for $name<T $(, $flavour)?>
        {
            fn describe(structure: &mut Structure) {
                structure.name(stringify!($name)).part::<T>();
            }
        }
    )*};
}

pointers!(ArchivedBox ArchivedOptionBox ArchivedRc<F> ArchivedRcWeak<F>);

impl Fingerprint for () {
    fn describe(_: &mut Structure) {}
}

impl<T: ?Sized> Fingerprint for PhantomData<T> {
    fn describe(_: &mut Structure) {}
}

impl<T: Fingerprint> Fingerprint for [T] {
    fn describe(structure: &mut Structure) {
        structure.name("slice").part::<T>();
    }
}

impl<T: Fingerprint, const N: usize> Fingerprint for [T; N] {
    fn describe(structure: &mut Structure) {
        structure.name("array").number(N).part::<T>();
    }
}

impl<T: Fingerprint, N: ?Sized> Fingerprint for NichedOption<T, N> {
    /// `N` says which value stands for `None`. Its paths may differ between builds.
    fn describe(structure: &mut Structure) {
        structure.name("NichedOption").part::<T>();
        for path in type_name::<N>().split(['<', '>', ',']) {
            structure.name(path.rsplit("::").next().unwrap_or(path));
        }
    }
}
