//! rdma_cm: its event channel, ids and events.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{io, mem, ptr, slice};

use libc::c_int;
use socket2::SockAddr;

use super::descriptor::Descriptor;
use super::device::protect_from_fork;
use super::sys::{self, Handle, created, rdma_cm_event_type as kind, returned};
use super::{RdmaOptions, cannot};
use crate::types::Status;

/// How often a packet is sent again before the link fails. Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;

/// Credits see to it that a receive is always posted, so finding none is a fault, not a wait.
const RNR_RETRIES: u8 = 0;

/// One try at resolving an address. It is short because the kernel can miss an ARP reply that
/// comes very quickly, and then looks again only when the time is up.
const ADDRESS_MILLIS: c_int = 50;

/// One try at getting the path record, which on InfiniBand comes from the subnet manager.
const ROUTE_MILLIS: c_int = 2000;

/// Connection requests that may wait at a listener.
const BACKLOG: c_int = 16;

/// What one side says when it connects or accepts.
#[derive(Debug)]
pub(crate) struct ConnParam {
    /// It arrives padded with zeros.
    pub(crate) private_data: Vec<u8>,
    pub(crate) reads: Reads,
}

/// How many READs and atomics may be in flight, as seen from this side.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reads {
    pub(crate) outgoing: u8,
    pub(crate) incoming: u8,
}

impl Reads {
    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            outgoing: self.outgoing.min(other.outgoing),
            incoming: self.incoming.min(other.incoming),
        }
    }
}

pub(crate) enum Event {
    /// The address or the route has been found.
    Resolved,
    /// The time for finding it ran out.
    Unanswered,
    /// Somebody wants to connect to a listener.
    Request(Id, ConnParam),
    Established(ConnParam),
    /// Nothing that calls for action.
    Notice,
}

pub(super) struct RawChannel(Handle<sys::rdma_event_channel>);

impl RawChannel {
    /// This is the first call into the libraries.
    pub(super) fn open() -> io::Result<Self> {
        protect_from_fork();
        // SAFETY: the call has no preconditions.
        created(unsafe { sys::rdma_create_event_channel() }).map(Self)
    }

    /// Says why [`RawChannel::open`] failed.
    pub(super) fn explain(error: io::Error) -> Status {
        if sys::libraries_are_missing(&error) {
            return Status::unavailable(
                "cannot load librdmacm.so.1 and libibverbs.so.1; install the rdma-core libraries",
            );
        }
        match error.raw_os_error() {
            Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS) => Status::unavailable(
                "this host has no usable RDMA device; `ibv_devices` should list one, and \
                 /dev/infiniband/rdma_cm should exist",
            ),
            _ => cannot("open /dev/infiniband/rdma_cm")(error),
        }
    }
}

impl Drop for RawChannel {
    fn drop(&mut self) {
        let Some(raw) = self.0.own() else { return };
        // SAFETY: every id holds the channel, so none is left.
        unsafe { sys::rdma_destroy_event_channel(raw) };
    }
}

/// The events of one connection, and of its listener before it.
struct Channel {
    descriptor: Descriptor,
    raw: RawChannel,
}

impl Channel {
    fn open() -> Result<Self, Status> {
        let raw = RawChannel::open().map_err(RawChannel::explain)?;
        // SAFETY: the channel is open, and the order of the fields closes it last.
        let descriptor = unsafe { Descriptor::watch((*raw.0.get()).fd) };
        let descriptor = descriptor.map_err(cannot("watch for RDMA connection events"))?;
        Ok(Self { descriptor, raw })
    }
}

/// rdma_cm's counterpart of a socket.
pub(crate) struct Id {
    raw: Handle<sys::rdma_cm_id>,
    channel: Arc<Channel>,
}

impl Id {
    /// Makes an id with an event channel of its own, on the current runtime.
    pub(crate) fn new() -> Result<Self, Status> {
        let channel = Arc::new(Channel::open()?);
        let mut raw = ptr::null_mut();
        let space = sys::rdma_port_space::RDMA_PS_TCP;
        // SAFETY: the channel is open, and the id will hold it.
        let code =
            unsafe { sys::rdma_create_id(channel.raw.0.get(), &mut raw, ptr::null_mut(), space) };
        let raw = returned(code).and_then(|()| created(raw));
        let raw = raw.map_err(cannot("create an RDMA connection"))?;
        Ok(Self { raw, channel })
    }

    pub(super) fn raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.get()
    }

    /// The device that the id is bound to, or null.
    pub(super) fn device(&self) -> *mut sys::ibv_device {
        // SAFETY: the id is live, and keeps its context open if it has one.
        let context = unsafe { (*self.raw()).verbs.as_ref() };
        context.map_or(ptr::null_mut(), |context| context.device)
    }

    /// Gives the id a queue pair, in the context of the domain that `attributes` name.
    ///
    /// # Safety
    ///
    /// The domain and the completion queue are live, of one context, and on the id's device.
    pub(super) unsafe fn create_queue_pair(
        &self,
        attributes: &mut sys::ibv_qp_init_attr_ex,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise. librdmacm makes the queue pair in the context that it finds
        // in the id, and afterwards reaches it only through `qp`, as the kernel does by its number.
        unsafe {
            let shared = ptr::replace(&raw mut (*self.raw()).verbs, (*attributes.pd).context);
            let created = returned(sys::rdma_create_qp_ex(self.raw(), attributes));
            (*self.raw()).verbs = shared;
            created
        }
    }

    /// The id, unless this is a forked child.
    pub(super) fn own(&self) -> Option<*mut sys::rdma_cm_id> {
        self.raw.own()
    }

    /// Applies the options. This must come before the route is resolved.
    pub(crate) fn configure(&self, options: &RdmaOptions) -> Result<(), Status> {
        if let Some(class) = options.traffic_class {
            self.set(sys::OPTION_TOS, class)
                .map_err(cannot("set the RDMA traffic class"))?;
        }
        self.set(sys::OPTION_ACK_TIMEOUT, options.ack_exponent)
            .map_err(cannot("set the RDMA ACK timeout"))
    }

    fn set(&self, option: c_int, mut value: u8) -> io::Result<()> {
        let value = (&raw mut value).cast();
        // SAFETY: the id is live, and both options take one byte.
        returned(unsafe {
            sys::rdma_set_option(self.raw(), sys::OPTION_LEVEL_ID, option, value, 1)
        })
    }

    /// Binds to the device that has this address, and returns the port.
    pub(crate) fn bind(&self, address: SocketAddr) -> Result<u16, Status> {
        let raw = SockAddr::from(address);
        // SAFETY: the id is live, and the address is only read.
        let code = unsafe { sys::rdma_bind_addr(self.raw(), raw.as_ptr().cast_mut().cast()) };
        match returned(code) {
            // A loopback address binds, but to no device.
            Ok(()) if !self.device().is_null() => {}
            Err(e) if !matches!(e.raw_os_error(), Some(libc::ENODEV | libc::EADDRNOTAVAIL)) => {
                return Err(cannot(&format!("bind RDMA to {}", address.ip()))(e));
            }
            _ => {
                return Err(Status::unavailable(format!(
                    "no RDMA device has the address {}; use the address of an interface that \
                     `rdma link` lists, or name it in `RdmaOptions::local_address`",
                    address.ip()
                )));
            }
        }
        // SAFETY: the id is bound, and both address families keep the port in the same place.
        let port = unsafe { (*self.raw()).route.addr.src_addr_union.src_sin.sin_port };
        Ok(u16::from_be(port))
    }

    pub(crate) fn listen(&self) -> Result<(), Status> {
        // SAFETY: the id is live.
        returned(unsafe { sys::rdma_listen(self.raw(), BACKLOG) })
            .map_err(cannot("listen for an RDMA connection"))
    }

    /// Finds the device and the path that lead to `peer`. It goes on for as long as the next hop
    /// is silent, so the caller sets a limit.
    pub(crate) async fn resolve(&self, peer: SocketAddr) -> Result<(), Status> {
        let address = SockAddr::from(peer);
        // SAFETY: the id is live, and the address is only read.
        let find_device = || unsafe {
            let peer = address.as_ptr().cast_mut().cast();
            sys::rdma_resolve_addr(self.raw(), ptr::null_mut(), peer, ADDRESS_MILLIS)
        };
        // SAFETY: the id is live.
        let find_path = || unsafe { sys::rdma_resolve_route(self.raw(), ROUTE_MILLIS) };
        let found = async {
            self.look_up(find_device).await?;
            self.look_up(find_path).await
        };
        found.await.map_err(|cause| {
            Status::unavailable(format!(
                "no RDMA device has a route to {} ({}); compare `ip route get` with `rdma link`",
                peer.ip(),
                cause.message()
            ))
        })
    }

    async fn look_up(&self, start: impl Fn() -> c_int) -> Result<(), Status> {
        returned(start())?;
        loop {
            match self.event().await? {
                Event::Resolved => return Ok(()),
                Event::Unanswered => returned(start())?,
                _ => {}
            }
        }
    }

    /// Connects the id's queue pair, and returns the terms on which it was accepted.
    pub(crate) async fn connect(&self, param: &ConnParam) -> Result<ConnParam, Status> {
        // SAFETY: the id is live, and the private data is copied during the call.
        returned(unsafe { sys::rdma_connect(self.raw(), &mut parameters(param)) })
            .map_err(cannot("connect over RDMA"))?;
        loop {
            if let Event::Established(param) = self.event().await? {
                return Ok(param);
            }
        }
    }

    pub(crate) fn accept(&self, param: &ConnParam) -> Result<(), Status> {
        // SAFETY: the id is live, and the private data is copied during the call.
        returned(unsafe { sys::rdma_accept(self.raw(), &mut parameters(param)) })
            .map_err(cannot("accept an RDMA connection"))
    }

    pub(crate) fn reject(self) {
        // SAFETY: the id is live. If the call fails, destroying the id rejects the request too.
        unsafe { sys::rdma_reject(self.raw(), ptr::null(), 0) };
    }

    pub(crate) async fn event(&self) -> Result<Event, Status> {
        poll_fn(|cx| self.poll_event(cx)).await
    }

    /// The next event on the id's channel. One that ends the connection is an error.
    pub(super) fn poll_event(&self, cx: &mut Context<'_>) -> Poll<Result<Event, Status>> {
        let event = self.channel.descriptor.poll_read(cx, || self.read_event());
        event.map(|event| event.map_err(cannot("read RDMA connection events"))?)
    }

    /// The same without waiting. The outer error is `WouldBlock` if there is none.
    pub(super) fn read_event(&self) -> io::Result<Result<Event, Status>> {
        let mut event = ptr::null_mut();
        // SAFETY: the channel is open. The event is valid until it is acknowledged.
        unsafe {
            returned(sys::rdma_get_cm_event(self.channel.raw.0.get(), &mut event))?;
            let meaning = self.interpret(&*event);
            sys::rdma_ack_cm_event(event);
            Ok(meaning)
        }
    }

    /// # Safety
    ///
    /// The event came from this id's channel, and has not been acknowledged.
    unsafe fn interpret(&self, event: &sys::rdma_cm_event) -> Result<Event, Status> {
        let param = || {
            // SAFETY: a reliable connection's events hold `conn`, whose data lives as they do.
            unsafe {
                let conn = &event.param.conn;
                let (data, len) = (conn.private_data.cast::<u8>(), conn.private_data_len.into());
                ConnParam {
                    private_data: match data.is_null() {
                        true => Vec::new(),
                        false => slice::from_raw_parts(data, len).to_vec(),
                    },
                    reads: Reads {
                        outgoing: conn.initiator_depth,
                        incoming: conn.responder_resources,
                    },
                }
            }
        };
        let cause = match event.event {
            kind::RDMA_CM_EVENT_ADDR_RESOLVED | kind::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                return Ok(Event::Resolved);
            }
            kind::RDMA_CM_EVENT_ADDR_ERROR | kind::RDMA_CM_EVENT_ROUTE_ERROR
                if event.status == -libc::ETIMEDOUT =>
            {
                return Ok(Event::Unanswered);
            }
            kind::RDMA_CM_EVENT_CONNECT_REQUEST => {
                let id = Self {
                    raw: created(event.id)?,
                    channel: self.channel.clone(),
                };
                return Ok(Event::Request(id, param()));
            }
            kind::RDMA_CM_EVENT_ESTABLISHED => return Ok(Event::Established(param())),
            kind::RDMA_CM_EVENT_ADDR_ERROR => "the address did not resolve",
            kind::RDMA_CM_EVENT_ROUTE_ERROR => "no path was found",
            kind::RDMA_CM_EVENT_CONNECT_ERROR => "the RDMA connection could not be made",
            kind::RDMA_CM_EVENT_UNREACHABLE => "the peer cannot be reached over RDMA",
            kind::RDMA_CM_EVENT_REJECTED => "the peer rejected the RDMA connection",
            kind::RDMA_CM_EVENT_DISCONNECTED => "the peer closed the RDMA connection",
            kind::RDMA_CM_EVENT_DEVICE_REMOVAL => "the RDMA device was removed",
            _ => return Ok(Event::Notice),
        };
        Err(Status::unavailable(match event.status {
            0 => cause.to_owned(),
            errno @ ..0 => format!("{cause}: {}", io::Error::from_raw_os_error(-errno)),
            reason => format!("{cause} (reason {reason})"),
        }))
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: a queue pair holds its id, so it is gone. The call would wait for events that
        // are not acknowledged, but each is as soon as it is read.
        unsafe { sys::rdma_destroy_id(raw) };
    }
}

/// The result points into `param`.
fn parameters(param: &ConnParam) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        private_data: param.private_data.as_ptr().cast(),
        private_data_len: param.private_data.len() as u8,
        responder_resources: param.reads.incoming,
        initiator_depth: param.reads.outgoing,
        retry_count: RETRIES,
        rnr_retry_count: RNR_RETRIES,
        // SAFETY: the other fields are integers.
        ..unsafe { mem::zeroed() }
    }
}
