//! Active messages whose data moves only when the receiver asks for it.

use std::ptr;

use super::{Request, Worker};
use crate::transport::ucx::context::Registration;
use crate::transport::ucx::inbox::{Kind, Slice};
use crate::transport::ucx::sys;

impl Worker {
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
        let (mut params, registration) = unsafe { self.rendezvous_params(data) };
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
        params.flags = sys::UCP_AM_SEND_FLAG_RNDV;
        // SAFETY: the caller's promise.
        let started = unsafe { self.send_with(Kind::Slice, label, data, &params) };
        self.track_with(started, registration)
    }

    /// Has a slice from this worker's inbox written to `start`.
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
        let (params, registration) = unsafe { self.rendezvous_params(memory) };
        let descriptor = slice.descriptor.as_ptr();
        // SAFETY: the caller's promise, and the descriptor is used once.
        let started = unsafe {
            sys::ucp_am_recv_data_nbx(self.worker, descriptor, start.cast(), slice.len, &params)
        };
        self.track_with(started, registration)
    }

    /// Ends a rendezvous from this worker's inbox without its data.
    pub(in crate::transport::ucx) fn release_data(&mut self, slice: Slice) {
        // SAFETY: the descriptor is used once.
        unsafe { sys::ucp_am_data_release(self.worker, slice.descriptor.as_ptr()) }
    }

    /// Names a registration of any memory, and returns it if it is new. Without its cache, UCX 1.18
    /// crashes when it aborts a rendezvous on memory that it has registered itself.
    ///
    /// # Safety
    ///
    /// `memory` stays mapped until the registration is dropped.
    unsafe fn rendezvous_params(
        &self,
        memory: *const [u8],
    ) -> (sys::ucp_request_param_t, Option<Registration>) {
        let mut params = self.params_for(memory);
        if params.memh.is_null()
            // SAFETY: the caller's promise.
            && let Ok(own) = unsafe { self.context.register(memory as *mut u8, memory.len()) }
        {
            params.op_attr_mask = sys::UCP_OP_ATTR_FIELD_MEMH;
            params.memh = own.as_ptr();
            return (params, Some(own));
        }
        // UCX can still copy what a NIC will not register, such as read-only pages.
        (params, None)
    }
}
