//! Large buffers, which go by rendezvous in slices, so that packets pass between those.
//!
//! A loan's ticket travels in a frame, and its slices beside the packets. Either may come first.

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::inbox::{Label, MAX_SLICES};
use super::inboxes::LinkId;
use super::worker::{Port, Request};
use crate::memory::Pool;
use crate::protocol::violation;
use crate::transport::bulk::{landing::Landing, slices::Slicer};
use crate::types::Status;

/// The most that one rendezvous moves.
const SLICE: usize = 1 << 20;

/// No slice starts while this much is on its way.
const IN_FLIGHT: usize = 2 * SLICE;

/// The loans that may wait for their turn.
const MAX_WAITING: usize = 64;

/// A lender is done with a loan a little before its borrower is.
const MAX_BORROWED: usize = 4 * (MAX_WAITING + MAX_SLICES);

struct SliceSend {
    request: Option<Request>,
    /// UCX reads both until the request ends.
    label: Box<Label>,
    data: Bytes,
}

/// It must outlive its requests.
#[derive(Default)]
pub(super) struct Lender {
    pub(super) waiting: Slicer<MAX_WAITING>,
    in_flight: Vec<SliceSend>,
}

impl Lender {
    #[inline]
    pub(super) fn has_requests(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Offers the peer's link the slices that may start now, and says whether there were any.
    pub(super) fn push(&mut self, port: &mut Port<'_>, peer: LinkId) -> bool {
        let before = self.in_flight.len();
        while self.in_flight.len() < MAX_SLICES
            && self
                .in_flight
                .iter()
                .map(|one| one.data.len())
                .sum::<usize>()
                < IN_FLIGHT
            && let Some((loan, index, data)) = self.waiting.next_slice(SLICE)
        {
            let (link, loan, index) = (peer.into(), loan.into(), index.into());
            self.in_flight.push(SliceSend {
                request: None,
                label: Box::new(Label { link, loan, index }),
                data,
            });
            // Moving a box would end the validity of pointers into it, so it is put in place first.
            let send = self.in_flight.last_mut().expect("it was just pushed");
            // SAFETY: the send is kept until its request has ended or the worker is gone.
            send.request = unsafe { port.send_rendezvous(send.label.as_bytes(), &send.data) };
        }
        self.in_flight.len() > before
    }

    /// Lets go of the slices that the peer is done with, and says whether there were any.
    pub(super) fn reap(&mut self, port: &mut Port<'_>) -> bool {
        let before = self.in_flight.len();
        (self.in_flight).retain_mut(|send| !port.has_ended(&mut send.request));
        self.in_flight.len() < before
    }
}

struct Borrowed {
    number: u32,
    /// The first slice that has not begun, and the bytes from there on.
    next: u32,
    left: usize,
    /// Its token and its memory, unless it is not wanted.
    wanted: Option<(u64, Landing)>,
    requests: Vec<Option<Request>>,
}

/// It must outlive its requests.
#[derive(Default)]
pub(super) struct Borrower(Vec<Borrowed>);

impl Borrower {
    pub(super) fn expect(
        &mut self,
        pool: &Pool,
        loan: u32,
        len: usize,
        token: Option<u64>,
    ) -> Result<(), Status> {
        if self.0.len() >= MAX_BORROWED || self.0.iter().any(|known| known.number == loan) {
            return Err(violation("too many loans, or one twice"));
        }
        let landing = token.map(|_| Landing::new(pool, pool.limit(), len));
        self.0.push(Borrowed {
            number: loan,
            next: 0,
            left: len,
            wanted: token.zip(landing.transpose()?),
            requests: Vec::new(),
        });
        Ok(())
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn has_requests(&self) -> bool {
        self.0.iter().any(|loan| !loan.requests.is_empty())
    }

    /// Accepts or declines the slices whose turn has come, and says whether there were any.
    pub(super) fn pull(&mut self, port: &mut Port<'_>) -> Result<bool, Status> {
        let mut any = false;
        for loan in &mut self.0 {
            while let slices = &mut port.inbox().slices
                && let Some(place) = slices.iter().position(|slice| {
                    slice.label.loan == loan.number && slice.label.index == loan.next
                })
            {
                if loan.left == 0 || slices[place].len != loan.left.min(SLICE) {
                    return Err(violation("a slice that does not fit its loan"));
                }
                let slice = slices.swap_remove(place);
                let offset = loan.next as usize * SLICE;
                loan.next += 1;
                loan.left -= slice.len;
                any = true;
                match &mut loan.wanted {
                    // SAFETY: the slice lies within the landing and overlaps no other. The landing
                    // is kept until its requests have ended or the worker is gone.
                    Some((_, landing)) => unsafe {
                        (loan.requests).push(port.receive_data(slice, landing.start().add(offset)));
                    },
                    None => port.release_data(slice),
                }
            }
        }
        Ok(any)
    }

    /// A buffer that has arrived whole, with its token.
    pub(super) fn take(&mut self, port: &mut Port<'_>) -> Option<(u64, Bytes)> {
        let mut has_ended = |loan: &mut Borrowed| {
            loan.requests.retain_mut(|request| !port.has_ended(request));
            loan.left == 0 && loan.requests.is_empty()
        };
        let mut ended = self.0.extract_if(.., |loan| has_ended(loan));
        let (token, landing) = ended.find_map(|loan| loan.wanted)?;
        // SAFETY: its slices cover it, and each has ended well.
        Some((token, unsafe { landing.finish() }))
    }
}
