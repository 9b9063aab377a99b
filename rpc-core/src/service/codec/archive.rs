//! rkyv archives, which can be read where they lie.

use bytes::{BufMut, Bytes};
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator, to_bytes_in};
use rkyv::bytecheck::CheckBytes;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::ser::writer::IoWriter;
use rkyv::util::AlignedVec;
use rkyv::validation::{Validator, archive::ArchiveValidator, shared::SharedValidator};
use rkyv::{Archive, Deserialize, Serialize, rancor};

use super::fingerprint::{self, Fingerprint};
use super::{Codec, Decode, Encode, Error, MAX_DEPTH};
use crate::memory::{Payload, PayloadWriter};

const ALIGNMENT: usize = 16;

/// A message is an archive and then its fingerprint. This follows them in an argument that a
/// server may drop.
pub(crate) const IGNORABLE: &[u8; 8] = b"optional";

/// rkyv archives. An argument written `&Archived<T>` is sent from a `&T`, and its handler reads
/// the validated archive in place. Any other message is validated and then deserialized.
///
/// Each message carries the [`Fingerprint`](trait@Fingerprint) of its type, and is refused by a
/// peer whose type differs.
///
/// ```
/// #[ringcall::message(codec = Rkyv)]
/// struct Extents(Vec<(u64, u64)>);
///
/// #[ringcall::service(codec = Rkyv)]
/// trait Disk {
///     async fn size(&self) -> Result<u64, ringcall::Status>;
/// }
/// ```
///
/// rkyv keeps all of a `usize` or an `isize` only with its feature `pointer_width_64`. Without
/// that, a message or a service that holds one does not compile:
///
/// ```compile_fail,E0080
/// #[ringcall::message(codec = Rkyv)]
/// struct Extents(Vec<(u64, usize)>);
/// ```
///
/// ```compile_fail,E0080
/// #[ringcall::service(codec = Rkyv)]
/// trait Disk {
///     async fn size(&self) -> Result<usize, ringcall::Status>;
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Rkyv;

/// Whether rkyv archives a `usize` whole.
pub const RKYV_KEEPS_64_BITS: bool = size_of::<rkyv::primitive::FixedUsize>() == 8;

/// The validated archive of a `T`, inside its payload.
pub struct InPlace<'a, T: Archive>(pub &'a T::Archived);

impl Codec for Rkyv {
    const NAME: &'static str = "rkyv";
}

type Writer<'w> = IoWriter<&'w mut PayloadWriter>;

impl<T> Encode<T> for Rkyv
where
    T: Archive<Archived: Fingerprint>,
    T: for<'w, 'a> Serialize<HighSerializer<Writer<'w>, ArenaHandle<'a>, rancor::Error>>,
{
    fn encode(message: &T, writer: &mut PayloadWriter) -> Result<(), Error> {
        to_bytes_in(message, IoWriter::new(&mut *writer))?;
        writer.put_slice(&fingerprint::of::<T::Archived>());
        Ok(())
    }
}

impl<'a, T> Decode<'a, InPlace<'a, T>> for Rkyv
where
    T: Archive<Archived: Fingerprint + for<'v> CheckBytes<HighValidator<'v, rancor::Error>>>,
{
    fn decode(payload: &'a mut Payload) -> Result<InPlace<'a, T>, Error> {
        let message = aligned(payload);
        let message = message.strip_suffix(IGNORABLE).unwrap_or(message);
        let bytes = message.strip_suffix(&fingerprint::of::<T::Archived>());
        let bytes = bytes.ok_or_else(|| differs(std::any::type_name::<T>()))?;
        let archive = ArchiveValidator::with_max_depth(bytes, MAX_DEPTH.try_into().ok());
        let mut validator = Validator::new(archive, SharedValidator::new());
        let root = rkyv::api::access_with_context::<_, _, rancor::Error>(bytes, &mut validator)?;
        Ok(InPlace(root))
    }
}

impl<T> Decode<'_, T> for Rkyv
where
    T: Archive<Archived: Fingerprint + for<'v> CheckBytes<HighValidator<'v, rancor::Error>>>,
    T::Archived: Deserialize<T, HighDeserializer<rancor::Error>>,
{
    fn decode(payload: &mut Payload) -> Result<T, Error> {
        let InPlace(root) = <Self as Decode<'_, InPlace<'_, T>>>::decode(payload)?;
        Ok(rkyv::deserialize(root)?)
    }
}

#[cold]
fn differs(name: &str) -> Error {
    format!("`{name}` differs from the sender's type: build both sides from the same rkyv types")
        .into()
}

/// Whether the message is the archive of `()`, or an argument that a server may drop.
pub(crate) fn is_unit_or_ignorable(payload: &mut Payload) -> bool {
    let is = |message: &[u8]| message == fingerprint::of::<()>() || message.ends_with(IGNORABLE);
    match payload.as_slice() {
        Some(message) => is(message),
        None => is(&std::mem::take(payload).into_bytes()),
    }
}

/// The payload in one aligned piece. It is copied only if it is not that already.
fn aligned(payload: &mut Payload) -> &[u8] {
    let in_place = payload
        .as_slice()
        .is_some_and(|bytes| bytes.as_ptr().addr() % ALIGNMENT == 0);
    if !in_place {
        let mut copy = AlignedVec::<ALIGNMENT>::with_capacity(payload.len());
        let (first, parts) = payload.pieces();
        copy.extend_from_slice(first);
        parts
            .iter()
            .skip(1)
            .for_each(|part| copy.extend_from_slice(part));
        *payload = Bytes::from_owner(copy).into();
    }
    payload.as_slice().unwrap_or_default()
}
