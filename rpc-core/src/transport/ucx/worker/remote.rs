//! One-sided operations on the memory that the peer has given keys to.

use std::ptr;

use super::{Port, Request, params_for};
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

impl Port<'_> {
    /// # Safety
    ///
    /// `packed` is a key that UCX packed. It is read with no check.
    pub(in crate::transport::ucx) unsafe fn unpack_rkey(
        &mut self,
        region: u64,
        packed: &[u8],
    ) -> Result<(), Status> {
        let endpoint = self.worker.endpoint();
        let keys = self.worker.keys.entry(self.link).or_default();
        if keys.len() >= MAX_KEYS || keys.contains_key(&region) {
            return Err(violation("too many keys, or one twice"));
        }
        let mut key = ptr::null_mut();
        // SAFETY: the caller's promise.
        log::attempt("use a region's key", || unsafe {
            sys::ucp_ep_rkey_unpack(endpoint, packed.as_ptr().cast(), &mut key)
        })?;
        keys.insert(region, key);
        Ok(())
    }

    /// # Safety
    ///
    /// No operation on the region is under way.
    pub(in crate::transport::ucx) unsafe fn destroy_rkey(&mut self, region: u64) {
        let keys = self.worker.keys.get_mut(&self.link);
        if let Some(key) = keys.and_then(|keys| keys.remove(&region)) {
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
        let key = self
            .worker
            .keys
            .get(&self.link)
            .and_then(|keys| keys.get(&region));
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
        let registration = self.context().locate(into);
        let (endpoint, params) = (self.worker.endpoint(), params_for(registration.as_deref()));
        let (start, len) = (into.cast(), into.len());
        // SAFETY: the caller's promise.
        let started =
            unsafe { sys::ucp_get_nbx(endpoint, start, len, from.address, from.key, &params) };
        self.worker.track(started, Some(self.link), registration)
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
        let registration = self.context().locate(data);
        let (endpoint, params) = (self.worker.endpoint(), params_for(registration.as_deref()));
        let (start, len) = (data.as_ptr().cast(), data.len());
        // SAFETY: the caller's promise.
        let started =
            unsafe { sys::ucp_put_nbx(endpoint, start, len, to.address, to.key, &params) };
        self.worker.track(started, Some(self.link), registration)
    }

    /// Ends once every earlier put has taken place, and every earlier packet has arrived.
    pub(in crate::transport::ucx) fn flush(&mut self) -> Option<Request> {
        // SAFETY: the endpoint is live.
        let started = unsafe { sys::ucp_ep_flush_nbx(self.worker.endpoint(), &Default::default()) };
        self.worker.track(started, Some(self.link), None)
    }
}
