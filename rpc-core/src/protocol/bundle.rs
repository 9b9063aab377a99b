//! Small messages of a stream that are ready together, which travel and wait as one item.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::StreamExt;

use super::{Protocol, violation};
use crate::buffer::Payload;
use crate::status::Status;
use crate::streaming::Streaming;

/// The most messages in a bundle, and so the most that the first waits for.
const MAX_MESSAGES: usize = 32;

/// One item of a stream.
pub(crate) struct Parcel {
    pub(crate) payload: Payload,
    /// The payload is several messages, each after its length in one byte.
    pub(crate) is_bundle: bool,
}

impl From<Payload> for Parcel {
    #[inline]
    fn from(payload: Payload) -> Self {
        Self {
            payload,
            is_bundle: false,
        }
    }
}

type Polled<T> = Poll<Option<Result<T, Status>>>;

/// Takes parcels from the user's stream. It never waits for a message to join another.
pub(crate) struct Packer {
    pub(crate) messages: Streaming<Payload>,
    /// How many messages are sure to stay within the size limit.
    most: usize,
    /// What the stream gave after the last parcel's messages, or its panic.
    next: Option<Result<Polled<Payload>, Box<dyn Any + Send>>>,
}

impl Packer {
    pub(crate) fn new(messages: Streaming<Payload>, protocol: &Protocol) -> Self {
        Self {
            messages,
            most: MAX_MESSAGES.min(protocol.limits.message >> u8::BITS),
            next: None,
        }
    }

    /// Forgets that the stream was found pending, since it may have been woken.
    pub(crate) fn refresh(&mut self) {
        self.next.take_if(|next| matches!(next, Ok(Poll::Pending)));
    }

    #[inline]
    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Polled<Parcel> {
        let first = ready!(match self.next.take() {
            None => self.messages.poll_next_unpin(cx),
            Some(next) => next.unwrap_or_else(|panic| resume_unwind(panic)),
        });
        Poll::Ready(first.map(|first| Ok(self.gather(first?, cx))))
    }

    #[inline]
    fn gather(&mut self, first: Payload, cx: &mut Context<'_>) -> Parcel {
        let Some(start) = small(&first) else {
            return first.into();
        };
        let mut bundle = Vec::new();
        let rest = || {
            for _ in 1..self.most {
                let next = self.messages.poll_next_unpin(cx);
                let bytes = match &next {
                    Poll::Ready(Some(Ok(message))) => small(message),
                    _ => None,
                };
                let Some(bytes) = bytes else {
                    return Some(next);
                };
                if bundle.is_empty() {
                    bundle.reserve(self.most * (1 + bytes.len()));
                    pack(&mut bundle, start);
                }
                pack(&mut bundle, bytes);
            }
            None
        };
        self.next = catch_unwind(AssertUnwindSafe(rest)).transpose();
        match bundle.is_empty() {
            true => first.into(),
            false => Parcel {
                payload: Payload::join([bundle.into()]),
                is_bundle: true,
            },
        }
    }
}

#[inline]
fn small(message: &Payload) -> Option<&[u8]> {
    (message.as_slice()).filter(|bytes| bytes.len() <= u8::MAX.into())
}

#[inline]
fn pack(bundle: &mut Vec<u8>, message: &[u8]) {
    bundle.push(message.len() as u8);
    bundle.extend_from_slice(message);
}

/// Gives the messages of parcels one by one.
#[derive(Default)]
pub(crate) struct Unpacker {
    bundle: Bytes,
    taken: usize,
}

impl Unpacker {
    /// The first message of `parcel`. The rest come from [`Unpacker::next`].
    #[inline]
    pub(crate) fn open(&mut self, parcel: Parcel) -> Result<Payload, Status> {
        if !parcel.is_bundle {
            return Ok(parcel.payload);
        }
        (self.bundle, self.taken) = (parcel.payload.into_bytes(), 0);
        (self.next()).unwrap_or_else(|| Err(violation("an empty bundle")))
    }
}

impl Iterator for Unpacker {
    type Item = Result<Payload, Status>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (&len, rest) = self.bundle.get(self.taken..)?.split_first()?;
        self.taken += 1 + usize::from(len);
        let message = rest.get(..len.into()).map(Payload::copy_from_slice);
        Some(message.ok_or_else(|| violation("a bundle that is cut short")))
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::protocol::{Budget, Limits, Side};

    fn packer(limit: usize, lens: impl Iterator<Item = usize> + Send + 'static) -> Packer {
        let limits = Limits {
            message: limit,
            metadata: 0,
            calls: 1,
            buffered: 0,
        };
        let protocol = Protocol::new(Side::Client, limits, Budget::unlimited());
        let message = |len| Payload::copy_from_slice(&vec![len as u8; len]);
        Packer::new(Streaming::iter(lens.map(message)), &protocol)
    }

    fn next(packer: &mut Packer) -> Option<Parcel> {
        let Poll::Ready(parcel) = packer.poll_next(&mut Context::from_waker(Waker::noop())) else {
            panic!("a ready stream was pending");
        };
        parcel.map(Result::unwrap)
    }

    fn lens_in(parcel: Parcel) -> Vec<usize> {
        let mut unpacker = Unpacker::default();
        let messages = [unpacker.open(parcel)].into_iter().chain(unpacker);
        let messages = messages.map(|message| message.unwrap().into_bytes());
        let checked = messages.inspect(|m| assert!(m.iter().all(|byte| *byte == m.len() as u8)));
        checked.map(|message| message.len()).collect()
    }

    #[test]
    fn messages_keep_their_order_and_bundles_the_size_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for limit in [300, 512, 1000, 1 << 20] {
            let lens = Vec::from_iter((0..2000).map(|_| random.usize(..=260)));
            let mut packer = packer(limit, lens.clone().into_iter());
            let parcels = Vec::from_iter(std::iter::from_fn(|| next(&mut packer)));
            assert!(parcels.iter().all(|parcel| parcel.payload.len() <= limit));
            assert_eq!(parcels.len() < lens.len(), limit >= 512);
            assert_eq!(Vec::from_iter(parcels.into_iter().flat_map(lens_in)), lens);
        }
    }

    #[test]
    fn messages_before_a_panic_are_not_lost() {
        let lens = (0..).inspect(|len| assert!(*len < 3));
        let mut packer = packer(1 << 20, lens);
        assert_eq!(lens_in(next(&mut packer).unwrap()), [0, 1, 2]);
        assert!(catch_unwind(AssertUnwindSafe(|| next(&mut packer))).is_err());
    }

    #[test]
    fn a_malformed_bundle_is_an_error() {
        for bytes in [&[][..], &[2, 0]] {
            let parcel = Parcel {
                payload: Payload::copy_from_slice(bytes),
                is_bundle: true,
            };
            assert!(Unpacker::default().open(parcel).is_err());
        }
    }
}
