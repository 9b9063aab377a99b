//! Active messages whose data moves only when the receiver asks for it.

use std::ptr;
use std::sync::Arc;

use super::{Port, Request, params_for};
use crate::transport::ucx::context::Registration;
use crate::transport::ucx::inbox::{Kind, Slice};
use crate::transport::ucx::sys;

impl Port<'_> {
    /// Begins a rendezvous, which moves `data` when the peer asks for it.
    ///
    /// # Safety
    ///
    /// `label` and `data` stay as they are until the request, if there is one, has ended.
    pub(in crate::transport::ucx) unsafe fn send_rendezvous(
        &mut self,
        label: &[u8],
        data: &[u8],
    ) -> Option<Request> {
        // SAFETY: the caller's promise, and the registration ends with the request.
        let registration = unsafe { self.register(data) };
        let mut params = params_for(registration.as_deref());
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
        params.flags = sys::UCP_AM_SEND_FLAG_RNDV;
        // SAFETY: the caller's promise.
        let started = unsafe { self.worker.send_with(Kind::Slice, label, data, &params) };
        self.worker.track(started, Some(self.link), registration)
    }

    /// Has a slice from this link's inbox written to `start`.
    ///
    /// # Safety
    ///
    /// The slice's length from `start` is UCX's alone until the request, if there is one, has
    /// ended.
    pub(in crate::transport::ucx) unsafe fn receive_data(
        &mut self,
        slice: Slice,
        start: *mut u8,
    ) -> Option<Request> {
        let memory = ptr::slice_from_raw_parts(start, slice.len);
        // SAFETY: the caller's promise, and the registration ends with the request.
        let registration = unsafe { self.register(memory) };
        let params = params_for(registration.as_deref());
        let descriptor = slice.descriptor.as_ptr();
        // SAFETY: the caller's promise, and the descriptor is used once.
        let started = unsafe {
            sys::ucp_am_recv_data_nbx(
                self.worker.worker,
                descriptor,
                start.cast(),
                slice.len,
                &params,
            )
        };
        self.worker.track(started, Some(self.link), registration)
    }

    /// Ends a rendezvous from this link's inbox without its data.
    pub(in crate::transport::ucx) fn release_data(&mut self, slice: Slice) {
        // SAFETY: the descriptor is used once.
        unsafe { sys::ucp_am_data_release(self.worker.worker, slice.descriptor.as_ptr()) }
    }

    /// A registration of any memory. Without its cache, UCX 1.18 crashes when it aborts a rendezvous
    /// on memory that it has registered itself. It can still copy what a NIC will not register, such
    /// as read-only pages.
    ///
    /// # Safety
    ///
    /// `memory` stays mapped until the registration is dropped.
    unsafe fn register(&self, memory: *const [u8]) -> Option<Arc<Registration>> {
        let context = self.context();
        // SAFETY: the caller's promise.
        let alone = || unsafe { context.register(memory as *mut u8, memory.len()) };
        context
            .locate(memory)
            .or_else(|| alone().ok().map(Arc::new))
    }
}
