//! What the protocol needs from a transport in order to send.

use bytes::Bytes;

/// The least that [`Wire::max_frame`] may be.
pub(crate) const MIN_FRAME: usize = 1024;

/// Tells the peer's link where a lent buffer is. Its meaning is the transport's own.
pub(crate) type Ticket = [u64; 3];

/// A transport's answer when it is offered a large buffer.
#[derive(Debug)]
pub(crate) enum Lend {
    /// The link keeps the buffer until the peer can no longer touch it.
    Lent(Ticket),
    /// Send it in frames.
    Refused,
    /// Too much is on its way already. Offer it again after the link has made progress, which
    /// must not depend on what the peer's application does.
    Later,
}

/// The half of a link that the protocol writes to.
///
/// These methods cannot fail. A link that meets an error keeps it for its next flush or receive.
pub(crate) trait Wire {
    /// The longest frame, header included, that fits in a packet. It never changes, and is below
    /// 64 KiB.
    fn max_frame(&self) -> usize;

    /// Writes one frame into the open packet, or into a new one if it does not fit there. Returns
    /// false, having written nothing, if the link has no room until the peer drains it.
    fn append(&mut self, header: &[u8], body: &[u8]) -> bool;

    /// Appends a frame that no other will follow soon, so a link that can do so cheaply may show it
    /// to the peer now, while this side does its bookkeeping. A flush still follows.
    fn append_alone(&mut self, header: &[u8], body: &[u8]) -> bool {
        self.append(header, body)
    }

    /// The size from which a buffer is offered to [`Wire::lend`].
    fn lend_threshold(&self) -> usize {
        usize::MAX
    }

    /// Offers a large buffer for the peer to fetch. The ticket is in the next frame that the
    /// protocol appends, and the peer then fetches or declines it exactly once.
    fn lend(&mut self, _buffer: &Bytes) -> Lend {
        Lend::Refused
    }

    /// Whether the link charges its account for what it lends. Otherwise a buffer counts as unsent
    /// until the link drops it, which must not depend on what the peer's application does.
    fn charges_for_loans(&self) -> bool {
        false
    }
}
