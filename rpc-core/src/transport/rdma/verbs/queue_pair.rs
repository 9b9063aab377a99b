//! A reliably connected queue pair, and a shared receive queue.

use std::sync::Arc;
use std::{io, mem, ptr};

use super::cm::Id;
use super::completion_queue::CompletionQueue;
use super::context::Domain;
use super::poster::Sends;
use super::sys::{self, Handle, created, ibv_qp_init_attr_mask as mask};
use super::{Granted, Shape};

pub(crate) struct SharedQueue {
    raw: Handle<sys::ibv_srq>,
    _domain: Arc<Domain>,
}

impl SharedQueue {
    pub(super) fn new(domain: &Arc<Domain>, depth: u32) -> io::Result<Self> {
        // SAFETY: the attributes are integers and a pointer. The queue will hold the domain.
        let raw = unsafe {
            let mut wanted: sys::ibv_srq_init_attr = mem::zeroed();
            (wanted.attr.max_wr, wanted.attr.max_sge) = (depth, 1);
            created(sys::ibv_create_srq(domain.raw(), &mut wanted))?
        };
        let _domain = domain.clone();
        Ok(Self { raw, _domain })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_srq {
        self.raw.get()
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: queue pairs hold this queue, so they are gone.
        unsafe { sys::ibv_destroy_srq(raw) };
    }
}

pub(crate) struct QueuePair {
    raw: Handle<sys::ibv_qp>,
    pub(super) sends: Sends,
    id: Arc<Id>,
    _made_from: (Arc<Domain>, Arc<CompletionQueue>, Option<Arc<SharedQueue>>),
}

impl QueuePair {
    /// The id has a route, or came with a connection request, on the device of the others.
    pub(super) fn new(
        id: &Arc<Id>,
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        receives: Option<&Arc<SharedQueue>>,
        shape: Shape,
    ) -> io::Result<(Self, Granted)> {
        let shared = receives.map_or(ptr::null_mut(), |queue| queue.raw());
        let mut wanted = initial_attributes(domain.raw(), completions.raw(), shared, shape, None);
        // SAFETY: all are of that device, and the queue pair will hold them.
        let raw = unsafe { id.create_queue_pair(&mut wanted) }?;
        let granted = Granted {
            // SAFETY: the queue pair is live.
            number: unsafe { (*raw.get()).qp_num },
            inline: wanted.cap.max_inline_data,
        };
        let queue_pair = Self {
            raw,
            sends: Sends::default(),
            id: id.clone(),
            _made_from: (domain.clone(), completions.clone(), receives.cloned()),
        };
        Ok((queue_pair, granted))
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.get()
    }

    pub(super) fn disconnect(&mut self) {
        self.id.disconnect();
    }

    /// What the driver says of the connection.
    #[cfg(test)]
    pub(crate) fn attributes(&self) -> sys::ibv_qp_attr {
        use sys::ibv_qp_attr_mask as mask;
        let wanted = mask::IBV_QP_TIMEOUT
            | mask::IBV_QP_RETRY_CNT
            | mask::IBV_QP_RNR_RETRY
            | mask::IBV_QP_MIN_RNR_TIMER
            | mask::IBV_QP_MAX_QP_RD_ATOMIC
            | mask::IBV_QP_AV;
        // SAFETY: the queue pair is live, and both structures are integers and pointers.
        unsafe {
            let (mut attributes, mut initial) = (mem::zeroed(), mem::zeroed());
            let code = sys::ibv_query_qp(self.raw(), &mut attributes, wanted.0 as _, &mut initial);
            sys::returned(code).unwrap();
            attributes
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        self.id.detach_queue_pair();
        // SAFETY: it is live, and librdmacm no longer knows it. Once it is destroyed, the device
        // touches none of its memory.
        unsafe { sys::ibv_destroy_qp(raw) };
    }
}

/// What to ask of a new queue pair. The survey names `operations`, to see if `ibv_wr_*` has them.
pub(super) fn initial_attributes(
    domain: *mut sys::ibv_pd,
    completions: *mut sys::ibv_cq,
    receives: *mut sys::ibv_srq,
    shape: Shape,
    operations: Option<u64>,
) -> sys::ibv_qp_init_attr_ex {
    let extended = operations.map_or(0, |_| mask::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS.0);
    sys::ibv_qp_init_attr_ex {
        send_cq: completions,
        recv_cq: completions,
        srq: receives,
        cap: sys::ibv_qp_cap {
            max_send_wr: shape.sends,
            max_recv_wr: shape.receives,
            max_send_sge: shape.sges,
            max_recv_sge: shape.receives.min(1),
            max_inline_data: shape.inline,
        },
        qp_type: sys::ibv_qp_type::IBV_QPT_RC,
        comp_mask: mask::IBV_QP_INIT_ATTR_PD.0 | extended,
        pd: domain,
        send_ops_flags: operations.unwrap_or(0),
        // SAFETY: the other fields are integers and pointers.
        ..unsafe { mem::zeroed() }
    }
}
