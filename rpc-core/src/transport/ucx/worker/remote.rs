//! One-sided operations on the memory that the peer has given keys to.

use std::ptr;

use super::{Request, Worker};
use crate::protocol::violation;
use crate::transport::ucx::{log, sys};
use crate::types::Status;

/// More than the regions that a connection may have.
const MAX_KEYS: usize = 1 << 16;

/// A place in one of the peer's regions.
#[derive(Clone, Copy)]
pub(in crate::transport::ucx) struct RemoteAddr {
    key: sys::ucp_rkey_h,
    address: u64,
}

/// What an atomic operation takes, and where it leaves the old word.
#[derive(Default)]
pub(in crate::transport::ucx) struct Operands {
    pub(in crate::transport::ucx) first: u64,
    pub(in crate::transport::ucx) word: u64,
}

impl Worker {
    /// # Safety
    ///
    /// `packed` is a key that UCX packed. It is read with no check.
    pub(in crate::transport::ucx) unsafe fn unpack_rkey(
        &mut self,
        region: u64,
        packed: &[u8],
    ) -> Result<(), Status> {
        if self.keys.len() >= MAX_KEYS || self.keys.contains_key(&region) {
            return Err(violation("too many keys, or one twice"));
        }
        let mut key = ptr::null_mut();
        // SAFETY: the caller's promise.
        log::attempt("use a region's key", || unsafe {
            sys::ucp_ep_rkey_unpack(self.endpoint(), packed.as_ptr().cast(), &mut key)
        })?;
        self.keys.insert(region, key);
        Ok(())
    }

    /// # Safety
    ///
    /// No operation on the region is under way.
    pub(in crate::transport::ucx) unsafe fn destroy_rkey(&mut self, region: u64) {
        if let Some(key) = self.keys.remove(&region) {
            // SAFETY: the caller's promise.
            unsafe { sys::ucp_rkey_destroy(key) }
        }
    }

    /// It is good until the region's key is destroyed.
    pub(in crate::transport::ucx) fn locate(
        &self,
        region: u64,
        address: u64,
    ) -> Result<RemoteAddr, Status> {
        let key = self.keys.get(&region);
        let key = *key.ok_or_else(|| violation("a region with no key"))?;
        Ok(RemoteAddr { key, address })
    }

    /// # Safety
    ///
    /// `into` is UCX's alone, and `from` good, until the request, if there is one, has ended.
    pub(in crate::transport::ucx) unsafe fn get(
        &mut self,
        from: RemoteAddr,
        into: *mut [u8],
    ) -> Option<Request> {
        let (endpoint, params) = (self.endpoint(), self.params_for(into));
        // SAFETY: the caller's promise.
        self.track(unsafe {
            sys::ucp_get_nbx(
                endpoint,
                into.cast(),
                into.len(),
                from.address,
                from.key,
                &params,
            )
        })
    }

    /// Its end says only that `data` is free again.
    ///
    /// # Safety
    ///
    /// `data` stays as it is, and `to` good, until the request, if there is one, has ended.
    pub(in crate::transport::ucx) unsafe fn put(
        &mut self,
        to: RemoteAddr,
        data: &[u8],
    ) -> Option<Request> {
        let (endpoint, params) = (self.endpoint(), self.params_for(data));
        let start = data.as_ptr().cast();
        // SAFETY: the caller's promise.
        self.track(unsafe {
            sys::ucp_put_nbx(endpoint, start, data.len(), to.address, to.key, &params)
        })
    }

    /// Ends once every earlier put has taken place, and every earlier packet has arrived.
    pub(in crate::transport::ucx) fn flush(&mut self) -> Option<Request> {
        // SAFETY: the endpoint is live.
        self.track(unsafe { sys::ucp_ep_flush_nbx(self.endpoint(), &Default::default()) })
    }

    /// # Safety
    ///
    /// `operands` are UCX's alone, and `at` good, until the request, if there is one, has ended.
    pub(in crate::transport::ucx) unsafe fn atomic(
        &mut self,
        at: RemoteAddr,
        operation: sys::ucp_atomic_op_t,
        operands: &mut Operands,
    ) -> Option<Request> {
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_DATATYPE | sys::UCP_OP_ATTR_FIELD_REPLY_BUFFER,
            datatype: ((u64::BITS / 8) << sys::UCP_DATATYPE_SHIFT | sys::UCP_DATATYPE_CONTIG)
                .into(),
            reply_buffer: (&raw mut operands.word).cast(),
            ..Default::default()
        };
        let (endpoint, first) = (self.endpoint(), (&raw const operands.first).cast());
        // SAFETY: the caller's promise.
        self.track(unsafe {
            sys::ucp_atomic_op_nbx(endpoint, operation, first, 1, at.address, at.key, &params)
        })
    }
}
