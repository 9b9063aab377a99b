//! One link's use of a worker.

use super::{Request, Worker};
use crate::transport::ucx::context::Context;
use crate::transport::ucx::inbox::Inbox;
use crate::transport::ucx::inboxes::LinkId;
use crate::transport::ucx::sys;
use crate::types::Status;

/// Its operations' errors go to the link's own inbox.
pub(in crate::transport::ucx) struct Port<'a> {
    pub(super) worker: &'a mut Worker,
    pub(super) link: LinkId,
}

impl Port<'_> {
    pub(in crate::transport::ucx) fn context(&self) -> &'static Context {
        self.worker.context
    }

    #[inline]
    pub(in crate::transport::ucx) fn inbox(&mut self) -> &mut Inbox {
        self.worker.inboxes().get(self.link)
    }

    #[inline]
    pub(in crate::transport::ucx) fn check(&mut self) -> Result<(), Status> {
        let own = self.inbox().fault.clone();
        let fault = own.or_else(|| self.worker.inboxes().fault.clone());
        fault.map_or(Ok(()), Err)
    }

    /// See [`Worker::has_ended`].
    pub(in crate::transport::ucx) fn has_ended(&mut self, request: &mut Option<Request>) -> bool {
        self.worker.has_ended(request)
    }

    /// Takes nothing more from the peer, and declines what it has offered.
    pub(in crate::transport::ucx) fn close(&mut self) {
        for slice in self.inbox().close() {
            self.release_data(slice);
        }
    }

    /// For a link that has closed: says whether all its operations have ended well, and have taken
    /// place at the peer.
    pub(in crate::transport::ucx) fn wind_down(&mut self) -> bool {
        if self.inbox().has_lost_request {
            return false;
        }
        let own = (self.worker.requests.iter()).filter(|one| one.link == Some(self.link));
        let own: Vec<_> = own.map(|one| Request(one.request.addr())).collect();
        let left = own.into_iter().filter_map(|request| {
            let mut request = Some(request);
            self.worker.has_ended(&mut request);
            request
        });
        if left.count() > 0 {
            return false;
        }
        let Some(keys) = self.worker.keys.remove(&self.link) else {
            return true;
        };
        // SAFETY: no operation is under way.
        (keys.into_values()).for_each(|key| unsafe { sys::ucp_rkey_destroy(key) });
        self.flush().is_none()
    }
}
