//! Makes sure that no packet is sent unless the peer has a receive posted for it.
//!
//! Every packet costs a credit, and grants the peer those that it is owed. A side that has nothing
//! to say sends a bare packet once it owes half of its receive queue. As that is at least two, and
//! a bare packet costs one, bare packets cannot keep each other going.
//!
//! The last credit is kept for such a packet. So a side with none left has just given some to its
//! peer, and the two can never both be left without.

use crate::types::Status;

#[derive(Debug)]
pub(crate) struct Credits {
    /// Receives that the peer has posted and that no packet has claimed.
    held: u32,
    /// The depth of the peer's receive queue.
    most: u32,
    /// Receives that were posted again here, and that the peer has not heard of.
    owed: u32,
    /// The debt that calls for a bare packet.
    overdue: u32,
}

impl Credits {
    pub(crate) fn new(receive_depth: u32) -> Self {
        Self {
            held: 0,
            most: 0,
            owed: 0,
            overdue: receive_depth / 2,
        }
    }

    /// The peer starts with its whole receive queue posted.
    pub(crate) fn start(&mut self, peer_depth: u32) {
        self.held = peer_depth;
        self.most = peer_depth;
    }

    /// For a peer that starts with only so many posted, and grants more later.
    pub(crate) fn hold_only(&mut self, credits: u32) {
        self.held = self.held.min(credits);
    }

    /// The peer has now been told of this many receives in all, which is at least three.
    pub(crate) fn resize(&mut self, receive_depth: u32) {
        self.overdue = (receive_depth / 2).max(2);
    }

    /// Whether an ordinary packet may be sent.
    pub(crate) fn can_send(&self) -> bool {
        self.held > 1
    }

    /// Whether a packet may be spent on fewer frames than it could hold.
    pub(crate) fn are_plenty(&self) -> bool {
        self.held > self.most / 2
    }

    /// Whether a bare packet should be sent, and may be.
    pub(crate) fn must_grant(&self) -> bool {
        self.is_overdue_with(0) && self.held > 0
    }

    /// Whether posting this many receives would call for a bare packet.
    pub(crate) fn is_overdue_with(&self, receives: u32) -> bool {
        self.owed + receives >= self.overdue
    }

    /// Pays for a packet, and returns the grant that it carries.
    pub(crate) fn spend(&mut self) -> u32 {
        self.held -= 1;
        std::mem::take(&mut self.owed)
    }

    pub(crate) fn owe(&mut self, receives: u32) {
        self.owed += receives;
    }

    /// Takes a grant from the peer.
    pub(crate) fn gain(&mut self, grant: u32) -> Result<(), Status> {
        if grant > self.most - self.held {
            return Err(Status::internal(format!(
                "the peer granted {grant} credits when it owed at most {}",
                self.most - self.held
            )));
        }
        self.held += grant;
        Ok(())
    }
}
