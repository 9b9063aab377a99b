//! A UCP worker with one endpoint, and the operations that its links have begun.

mod port;
mod remote;
mod rendezvous;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Arc;

pub(super) use port::Port;

use super::context::{Context, Registration};
use super::inbox::Kind;
use super::inboxes::{Inboxes, LinkId};
use super::{host, log, sys};
use crate::protocol::violation;
use crate::types::Status;

/// Rounds of progress in which a closed endpoint's operations are cancelled.
const CLOSING_ROUNDS: usize = 64;

/// An operation that has not ended well. UCX may touch its memory until [`Worker::has_ended`] says
/// so, or the worker is dropped.
pub(super) struct Request(usize);

struct Tracked {
    request: *mut c_void,
    /// With none, it is a message that may hold packets of any link.
    link: Option<LinkId>,
    _registration: Option<Arc<Registration>>,
}

/// Errors after the set-up go to the inboxes.
pub(super) struct Worker {
    context: &'static Context,
    worker: sys::ucp_worker_h,
    /// Null until it is connected.
    endpoint: sys::ucp_ep_h,
    /// Empty until they are first asked for.
    lanes: Vec<String>,
    /// A box that the callbacks share. They run only within calls that take `&mut self`.
    inboxes: NonNull<Inboxes>,
    requests: Vec<Tracked>,
    /// The keys to the peer's regions, by link and number.
    keys: HashMap<LinkId, HashMap<u64, sys::ucp_rkey_h>>,
}

// SAFETY: the worker is made in UCX's serialized mode, which allows any one thread at a time.
unsafe impl Send for Worker {}

impl Worker {
    pub(super) fn new(context: &'static Context) -> Result<Self, Status> {
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut worker = ptr::null_mut();
        // SAFETY: the mask names only fields that are set.
        log::attempt("make a worker", || unsafe {
            sys::ucp_worker_create(context.as_ptr(), &params, &mut worker)
        })?;
        let worker = Self {
            context,
            worker,
            endpoint: ptr::null_mut(),
            lanes: Vec::new(),
            inboxes: Box::leak(Box::<Inboxes>::default()).into(),
            requests: Vec::new(),
            keys: HashMap::new(),
        };
        worker.listen::<{ Kind::Join as u32 }>()?;
        worker.listen::<{ Kind::Batch as u32 }>()?;
        worker.listen::<{ Kind::Slice as u32 }>()?;
        Ok(worker)
    }

    fn listen<const KIND: u32>(&self) -> Result<(), Status> {
        let params = sys::ucp_am_handler_param_t {
            field_mask: (sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: KIND,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message::<KIND>),
            arg: self.inboxes.as_ptr().cast(),
        };
        // SAFETY: the inboxes outlive the worker.
        log::attempt("take active messages", || unsafe {
            sys::ucp_worker_set_am_recv_handler(self.worker, &params)
        })
    }

    /// What the peer's worker connects to.
    pub(super) fn address(&self) -> Result<Vec<u8>, Status> {
        let mut found = sys::ucp_worker_attr_t {
            field_mask: sys::UCP_WORKER_ATTR_FIELD_ADDRESS.into(),
            ..Default::default()
        };
        // SAFETY: the worker is live.
        log::attempt("tell its address", || unsafe {
            sys::ucp_worker_query(self.worker, &mut found)
        })?;
        // SAFETY: the query has allocated that many bytes, which are copied before their release.
        unsafe {
            let address = slice::from_raw_parts(found.address.cast(), found.address_length).into();
            sys::ucp_worker_release_address(self.worker, found.address);
            Ok(address)
        }
    }

    /// The descriptor that fires after [`Worker::arm`]. It is open until the worker is dropped.
    pub(super) fn descriptor(&self) -> Result<RawFd, Status> {
        let mut fd = -1;
        // SAFETY: the worker is live.
        log::attempt("wait for events", || unsafe {
            sys::ucp_worker_get_efd(self.worker, &mut fd)
        })?;
        Ok(fd)
    }

    pub(super) fn is_connected(&self) -> bool {
        !self.endpoint.is_null()
    }

    /// Makes the endpoint, unless there is one.
    ///
    /// # Safety
    ///
    /// `address` is a worker's. UCX reads it with no check, not even of its length.
    pub(super) unsafe fn connect(&mut self, address: &[u8]) -> Result<(), Status> {
        if self.is_connected() {
            return Ok(());
        }
        let params = sys::ucp_ep_params_t {
            field_mask: (sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER)
                .into(),
            address: address.as_ptr().cast(),
            // This also rules out lanes on which the peer could read a buffer after the close.
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t {
                cb: Some(on_failure),
                arg: self.inboxes.as_ptr().cast(),
            },
            ..Default::default()
        };
        // SAFETY: the caller's promise, and the inboxes outlive the endpoint.
        log::attempt("reach the peer", || unsafe {
            sys::ucp_ep_create(self.worker, &params, &mut self.endpoint)
        })
    }

    /// The transport, device and uses of each lane of the endpoint.
    pub(super) fn lanes(&mut self) -> &[String] {
        if self.lanes.is_empty() {
            let endpoint = self.endpoint();
            // SAFETY: the endpoint and the stream are live.
            let description =
                log::printed(|stream| unsafe { sys::ucp_ep_print_info(endpoint, stream.cast()) });
            self.lanes = lanes(&description, self.context.has_new_protocols);
        }
        &self.lanes
    }

    /// Whether a NIC carries out every get and put, and checks its key.
    pub(super) fn has_direct_rma(&mut self) -> bool {
        let mut rma = self
            .lanes()
            .iter()
            .filter(|lane| lane.ends_with(" rma"))
            .peekable();
        rma.peek().is_some() && rma.all(|lane| lane.starts_with("rc_") || lane.starts_with("dc_"))
    }

    #[inline]
    fn endpoint(&self) -> sys::ucp_ep_h {
        assert!(self.is_connected(), "the worker is not connected");
        self.endpoint
    }

    #[inline]
    pub(super) fn inboxes(&mut self) -> &mut Inboxes {
        // SAFETY: no callback runs while `self` is borrowed.
        unsafe { self.inboxes.as_mut() }
    }

    #[inline]
    pub(super) fn port(&mut self, link: LinkId) -> Port<'_> {
        Port { worker: self, link }
    }

    /// Moves what can move, wakes the links that it was for, and says whether anything did.
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        // SAFETY: the worker is live.
        let moved = unsafe { sys::ucp_worker_progress(self.worker) != 0 };
        if moved {
            self.inboxes().signal_moving_data();
        }
        if !self.requests.is_empty() && self.inboxes().any_is_parked() {
            self.signal_ended();
        }
        moved
    }

    /// UCX does not count every end of a request as progress.
    #[inline(never)]
    fn signal_ended(&mut self) {
        for place in 0..self.requests.len() {
            let Tracked { request, link, .. } = self.requests[place];
            // SAFETY: the requests in the list have not been freed.
            if unsafe { sys::ucp_request_check_status(request) } != sys::UCS_INPROGRESS {
                match link {
                    Some(link) => self.inboxes().signal(link),
                    None => self.inboxes().signal_moving_data(),
                }
            }
        }
    }

    /// Asks for the descriptor to fire at the next event. UCX refuses while it has work to do.
    pub(super) fn arm(&mut self) -> Result<bool, Status> {
        // SAFETY: the worker is live.
        match unsafe { sys::ucp_worker_arm(self.worker) } {
            sys::UCS_OK => Ok(true),
            sys::UCS_ERR_BUSY => Ok(false),
            code => Err(log::failure("wait for events", code, &[])),
        }
    }

    /// Sends `data` at once, whether or not the peer is ready for it.
    ///
    /// # Safety
    ///
    /// `data` stays as it is until the request, if there is one, has ended.
    #[inline]
    pub(super) unsafe fn send(&mut self, kind: Kind, data: &[u8]) -> Option<Request> {
        let mut params = host_params();
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_FLAGS;
        params.flags = sys::UCP_AM_SEND_FLAG_EAGER;
        // SAFETY: the caller's promise.
        self.track(
            unsafe { self.send_with(kind, &[], data, &params) },
            None,
            None,
        )
    }

    #[inline]
    unsafe fn send_with(
        &self,
        kind: Kind,
        header: &[u8],
        data: &[u8],
        params: &sys::ucp_request_param_t,
    ) -> sys::ucs_status_ptr_t {
        // SAFETY: the caller keeps the header and the data.
        unsafe {
            sys::ucp_am_send_nbx(
                self.endpoint(),
                kind as u32,
                header.as_ptr().cast(),
                header.len(),
                data.as_ptr().cast(),
                data.len(),
                params,
            )
        }
    }

    /// Takes what an operation of `link`'s returned: nothing, an error's code, or a request. It
    /// keeps `registration` until the operation has ended.
    #[inline]
    fn track(
        &mut self,
        started: sys::ucs_status_ptr_t,
        link: Option<LinkId>,
        registration: Option<Arc<Registration>>,
    ) -> Option<Request> {
        match started.addr() as isize {
            0 => return None,
            // It is not in the list, so it never ends.
            code if (sys::UCS_ERR_LAST.into()..0).contains(&code) => {
                self.fail(link, code as sys::ucs_status_t);
            }
            _ => self.requests.push(Tracked {
                request: started,
                link,
                _registration: registration,
            }),
        }
        Some(Request(started.addr()))
    }

    #[cold]
    fn fail(&mut self, link: Option<LinkId>, code: sys::ucs_status_t) {
        let Some(link) = link else {
            return self.inboxes().fail(lost(code));
        };
        let inbox = self.inboxes().get(link);
        inbox.has_lost_request = true;
        inbox.fail(lost(code));
    }

    /// Whether the operation has ended well. If so, `request` is emptied.
    ///
    /// One that fails is a fault, and never ends: its memory may be unwritten, or still be within
    /// the peer's reach until the worker is gone.
    pub(super) fn has_ended(&mut self, request: &mut Option<Request>) -> bool {
        let Some(Request(address)) = *request else {
            return true;
        };
        let place = self
            .requests
            .iter()
            .position(|one| one.request.addr() == address);
        let Some(place) = place else {
            return false;
        };
        // SAFETY: the requests in the list have not been freed.
        match unsafe { sys::ucp_request_check_status(self.requests[place].request) } {
            sys::UCS_INPROGRESS => return false,
            sys::UCS_OK => {}
            code => {
                self.fail(self.requests[place].link, code);
                return false;
            }
        }
        // SAFETY: as above, and it leaves the list.
        unsafe { sys::ucp_request_free(self.requests.swap_remove(place).request) };
        *request = None;
        true
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if host::is_inherited() {
            return;
        }
        for link in self.inboxes().ids() {
            self.port(link).close();
        }
        let keys = self.keys.drain().flat_map(|(_, keys)| keys.into_values());
        // SAFETY: keys must end before their endpoint. An operation reads its key only as it is
        // posted, and closing cancels those that wait before there is any more progress.
        keys.for_each(|key| unsafe { sys::ucp_rkey_destroy(key) });
        if self.is_connected() {
            // Any other close would wait for the peer.
            let params = sys::ucp_request_param_t {
                op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
                flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
                ..Default::default()
            };
            // SAFETY: the endpoint is not used again.
            let closing = unsafe { sys::ucp_ep_close_nbx(self.endpoint, &params) };
            self.track(closing, None, None);
            (0..CLOSING_ROUNDS).all(|_| self.progress());
        }
        // SAFETY: each is freed once, and no callback runs after the worker's end. That also ends
        // its sockets and queue pairs, and with them the peer's access to this side's memory.
        unsafe {
            (self.requests.iter()).for_each(|one| sys::ucp_request_free(one.request));
            sys::ucp_worker_destroy(self.worker);
            drop(Box::from_raw(self.inboxes.as_ptr()));
        }
    }
}

/// With no kind of memory given, UCX would ask a host's GPU driver about every buffer.
#[inline]
fn host_params() -> sys::ucp_request_param_t {
    sys::ucp_request_param_t {
        op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        memory_type: sys::UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

/// Names a registration. With none, UCX registers the memory itself if its lanes need that.
fn params_for(registration: Option<&Registration>) -> sys::ucp_request_param_t {
    let mut params = host_params();
    if let Some(registration) = registration {
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
        params.memh = registration.as_ptr();
    }
    params
}

/// Reads UCX's description of an endpoint, and adds the use `rma` to the lanes of gets and puts.
fn lanes(description: &str, has_new_protocols: bool) -> Vec<String> {
    let with_rma = |(index, lane): (_, String)| {
        let has_rma = match has_new_protocols {
            true => lane.contains(" rma_bw#"),
            false => description.contains(&format!(" put[{index}]")),
        };
        if has_rma { lane + " rma" } else { lane }
    };
    description
        .lines()
        .filter_map(lane)
        .enumerate()
        .map(with_rma)
        .collect()
}

/// Reads a line of UCX's description such as
/// `lane[0]: 2:posix/memory.0 md[2] -> md[2]/posix/sysdev[255] am am_bw#0`.
fn lane(line: &str) -> Option<String> {
    let mut words = line.split_once("lane[")?.1.split_whitespace();
    let (_, name) = words.nth(1)?.split_once(':')?;
    let name = name.rsplit_once('.').map_or(name, |(name, _path)| name);
    let uses = words.skip_while(|word| *word != "->").skip(2);
    Some([name].into_iter().chain(uses).collect::<Vec<_>>().join(" "))
}

#[cold]
fn lost(code: sys::ucs_status_t) -> Status {
    log::failure("reach the peer", code, &[])
}

unsafe extern "C" fn on_failure(inboxes: *mut c_void, _: sys::ucp_ep_h, code: sys::ucs_status_t) {
    // SAFETY: these are the worker's inboxes, which are not borrowed during a call into UCX.
    unsafe { &mut *inboxes.cast::<Inboxes>() }.fail(lost(code));
}

unsafe extern "C" fn on_message<const KIND: u32>(
    inboxes: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: as in `on_failure`, and UCX's arguments are good for the length of the callback.
    let (inboxes, flags) = unsafe { (&mut *inboxes.cast::<Inboxes>(), (*params).recv_attr) };
    let bytes = |start: *const c_void, len| match len {
        0 => &[][..],
        // SAFETY: as above. It is not called for the data of a rendezvous, which has not come.
        _ => unsafe { slice::from_raw_parts(start.cast::<u8>(), len) },
    };
    let rendezvous = flags & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
    match NonNull::new(data).filter(|_| rendezvous) {
        None if KIND == Kind::Batch as u32 => inboxes.put_batch(bytes(data, len)),
        None if KIND == Kind::Join as u32 => inboxes.put_join(bytes(data, len)),
        Some(descriptor) if KIND == Kind::Slice as u32 => {
            let label = bytes(header, header_len);
            if inboxes.put_slice(label, len, descriptor) {
                return sys::UCS_INPROGRESS;
            }
        }
        _ => inboxes.fail(violation("an active message of the wrong protocol")),
    }
    sys::UCS_OK
}
