//! Small messages of a stream that are ready together, which travel and wait as one item.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::{Context, Poll, ready};

use bytes::BufMut;
use futures_util::StreamExt;

use super::{Protocol, violation};
use crate::memory::{Payload, PayloadWriter};
use crate::types::{Status, Streaming};

/// The most messages in a batch, and so the most that the first waits for.
const MAX_MESSAGES: usize = 32;

/// The most bytes in one, which its reader holds outside the connection's budget.
pub(super) const MAX_SIZE: usize = MAX_MESSAGES << u8::BITS;

/// One item of a stream.
pub(crate) enum StreamItem {
    Message(Payload),
    /// Several messages, each after its length in one byte.
    Batch(Payload),
}

impl StreamItem {
    #[inline]
    pub(super) fn len(&self) -> usize {
        let (Self::Message(payload) | Self::Batch(payload)) = self;
        payload.len()
    }
}

type Polled<T> = Poll<Option<Result<T, Status>>>;

/// Takes items from the user's stream. It never waits for a message to join another.
pub(crate) struct Packer {
    pub(crate) messages: Streaming<Payload>,
    /// How many messages are sure to stay within the size limit.
    most: usize,
    /// What the stream gave after the last item's messages, or its panic.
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
    pub(crate) fn poll_next(&mut self, cx: &mut Context<'_>) -> Polled<StreamItem> {
        let first = ready!(match self.next.take() {
            None => self.messages.poll_next_unpin(cx),
            Some(next) => next.unwrap_or_else(|panic| resume_unwind(panic)),
        });
        Poll::Ready(first.map(|first| Ok(self.gather(first?, cx))))
    }

    #[inline]
    fn gather(&mut self, first: Payload, cx: &mut Context<'_>) -> StreamItem {
        let Some(start) = small(&first) else {
            return StreamItem::Message(first);
        };
        let mut batch = None;
        let mut room = PayloadWriter::REUSED - (1 + start.len());
        let rest = || {
            for _ in 1..self.most {
                let next = self.messages.poll_next_unpin(cx);
                let bytes = match &next {
                    Poll::Ready(Some(Ok(message))) => small(message),
                    _ => None,
                };
                let Some(bytes) = bytes.filter(|bytes| bytes.len() < room) else {
                    return Some(next);
                };
                room -= 1 + bytes.len();
                let batch = batch.get_or_insert_with(|| {
                    let likely = (self.most * (1 + bytes.len())).min(PayloadWriter::REUSED);
                    let mut batch = PayloadWriter::with_capacity(likely);
                    pack(&mut batch, start);
                    batch
                });
                pack(batch, bytes);
            }
            None
        };
        self.next = catch_unwind(AssertUnwindSafe(rest)).transpose();
        match batch {
            None => StreamItem::Message(first),
            Some(batch) => StreamItem::Batch(batch.finish()),
        }
    }
}

#[inline]
fn small(message: &Payload) -> Option<&[u8]> {
    (message.as_slice()).filter(|bytes| bytes.len() <= u8::MAX.into())
}

#[inline]
fn pack(batch: &mut PayloadWriter, message: &[u8]) {
    batch.put_u8(message.len() as u8);
    batch.put_slice(message);
}

/// The first message of a batch, and the rest.
#[inline]
fn split(batch: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = batch.split_first()?;
    rest.split_at_checked(len.into())
}

/// A batch from the peer, in one piece, if it is made of whole messages and not too many.
pub(super) fn check(mut batch: Payload) -> Result<Payload, Status> {
    if batch.as_slice().is_none() {
        batch = Payload::join([batch.into_bytes()]);
    }
    let splits = std::iter::successors(split(batch.pieces().0), |(_, rest)| split(rest));
    match splits.take(MAX_MESSAGES).last() {
        Some((_, [])) => Ok(batch),
        _ => Err(violation("a malformed batch")),
    }
}

/// Gives the messages of items one by one.
#[derive(Default)]
pub(crate) struct Unpacker {
    batch: Option<Payload>,
    /// Where its next message starts.
    offset: usize,
}

impl Unpacker {
    /// The first message of `item`. The rest come from [`Unpacker::next`].
    #[inline]
    pub(crate) fn open(&mut self, item: StreamItem) -> Payload {
        match item {
            StreamItem::Message(message) => message,
            StreamItem::Batch(batch) => {
                (self.batch, self.offset) = (Some(batch), 0);
                self.next().expect("a batch is not empty")
            }
        }
    }
}

impl Iterator for Unpacker {
    type Item = Payload;

    #[inline]
    fn next(&mut self) -> Option<Payload> {
        let (bytes, rest) = split(self.batch.as_ref()?.pieces().0.get(self.offset..)?)?;
        let message = Payload::copy_from_slice(bytes);
        self.offset += 1 + bytes.len();
        if rest.is_empty() {
            self.batch = None;
        }
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::memory::budget::Account;
    use crate::protocol::{Limits, Side};

    fn packer(limit: usize, lens: impl Iterator<Item = usize> + Send + 'static) -> Packer {
        let limits = Limits {
            message: limit,
            metadata: 0,
            calls: 1,
            buffered: 0,
        };
        let protocol = Protocol::new(Side::Client, limits, Account::of_client());
        let message = |len| Payload::copy_from_slice(&vec![len as u8; len]);
        Packer::new(Streaming::iter(lens.map(message)), &protocol)
    }

    fn next(packer: &mut Packer) -> Option<StreamItem> {
        let Poll::Ready(item) = packer.poll_next(&mut Context::from_waker(Waker::noop())) else {
            panic!("a ready stream was pending");
        };
        item.map(Result::unwrap)
    }

    fn lens_in(item: StreamItem) -> Vec<usize> {
        let mut unpacker = Unpacker::default();
        let messages = [unpacker.open(item)].into_iter().chain(unpacker);
        let messages = messages.map(Payload::into_bytes);
        let checked = messages.inspect(|m| assert!(m.iter().all(|byte| *byte == m.len() as u8)));
        checked.map(|message| message.len()).collect()
    }

    #[test]
    fn messages_keep_their_order_and_batches_the_size_limit() {
        let mut random = fastrand::Rng::with_seed(1);
        for limit in [300, 512, 1000, 1 << 20] {
            let lens = Vec::from_iter((0..2000).map(|_| random.usize(..=260)));
            let mut packer = packer(limit, lens.clone().into_iter());
            let items = Vec::from_iter(std::iter::from_fn(|| next(&mut packer)));
            assert!(items.iter().all(|item| item.len() <= limit));
            assert_eq!(items.len() < lens.len(), limit >= 512);
            assert_eq!(Vec::from_iter(items.into_iter().flat_map(lens_in)), lens);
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
    fn a_batch_must_be_made_of_a_few_whole_messages() {
        let passes = |bytes: &[u8]| check(Payload::copy_from_slice(bytes)).is_ok();
        assert!(passes(&[1, 7, 0]) && passes(&[0; MAX_MESSAGES]));
        assert!(!passes(&[]) && !passes(&[0, 2, 7]) && !passes(&[0; MAX_MESSAGES + 1]));
    }
}
