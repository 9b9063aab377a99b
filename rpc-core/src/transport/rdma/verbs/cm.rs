//! rdma_cm's ids.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{io, mem, ptr};

use libc::c_int;
use socket2::{SockAddr, SockAddrStorage};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::channel::{Attachment, Channel, Watcher};
use super::sys::{self, Handle, created, returned};
use super::{RdmaOptions, Reads, cannot};
use crate::sys::lock;
use crate::types::{Code, Status};

/// How often a packet is sent again before the link fails.
const RETRIES: u8 = 6;

/// The most retries. For a peer that has no receive posted, and on Soft-RoCE, it means for ever.
const MAX_RETRIES: u8 = 7;

/// A sender that finds no receive waits 0.32 ms. rdma_cm would have it wait 655 ms.
const RNR_TIMER: u8 = 10;

/// One try at resolving an address. It is short because the kernel can miss an ARP reply that
/// comes very quickly, and then looks again only when the time is up.
const ADDRESS_MILLIS: c_int = 50;

/// One try at getting the path record, which on InfiniBand comes from the subnet manager.
const ROUTE_MILLIS: c_int = 2000;

/// Connection requests that may wait at a listener.
const BACKLOG: c_int = 1024;

/// What InfiniBand lets a rejection say.
const MAX_REJECTION: usize = 148;

/// What one side says when it connects or accepts.
#[derive(Clone, Debug, Default)]
pub(crate) struct ConnParam {
    /// It arrives padded with zeros.
    pub(crate) private_data: Vec<u8>,
    pub(crate) reads: Reads,
    /// This side may be out of receives for a moment, so the peer is to wait for one. Otherwise
    /// that is a fault.
    pub(crate) shares_receives: bool,
    /// The queue pair carries long messages, and another tells when the path is dead. Soft-RoCE
    /// gets its retries back only every 66 packets of those, and so can use them up at 1% loss.
    pub(crate) is_patient: bool,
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

/// rdma_cm's counterpart of a socket.
pub(crate) struct Id {
    raw: Handle<sys::rdma_cm_id>,
    events: tokio::sync::Mutex<UnboundedReceiver<Result<Event, Status>>>,
    channel: Arc<Channel>,
}

impl Id {
    pub(crate) fn new() -> Result<Self, Status> {
        let channel = Channel::of_process()?;
        let mut raw = ptr::null_mut();
        let space = sys::rdma_port_space::RDMA_PS_TCP;
        // SAFETY: the channel is open, and the id will hold it.
        let code = unsafe { sys::rdma_create_id(channel.raw(), &mut raw, ptr::null_mut(), space) };
        let raw = returned(code).and_then(|()| created(raw));
        let raw = raw.map_err(cannot("create an RDMA connection"))?;
        Ok(Self::adopt(raw, channel))
    }

    /// Takes over an id of the channel, which has had no event yet.
    pub(super) fn adopt(raw: Handle<sys::rdma_cm_id>, channel: Arc<Channel>) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let watcher = Watcher {
            events: sender,
            attachment: None,
            on_end: None,
            end: None,
        };
        lock(&channel.watchers).insert(raw.get().addr(), watcher);
        Self {
            raw,
            events: events.into(),
            channel,
        }
    }

    pub(super) fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    fn watcher<T>(&self, change: impl FnOnce(&mut Watcher) -> T) -> T {
        let mut watchers = lock(&self.channel.watchers);
        change(watchers.get_mut(&self.raw().addr()).expect("an id has one"))
    }

    /// Has `on_end` called when the connection ends, or now if it has.
    pub(crate) fn on_end(&self, on_end: impl FnOnce(Status) + Send + 'static) {
        let now = self.watcher(|watcher| {
            watcher.on_end = Some(Box::new(on_end));
            watcher
                .end
                .clone()
                .and_then(|end| Some((watcher.on_end.take()?, end)))
        });
        now.into_iter().for_each(|(on_end, end)| on_end(end));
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

    /// The number of its device's port. The id is bound, or has a route.
    pub(crate) fn device_port(&self) -> u8 {
        // SAFETY: the id is live.
        unsafe { (*self.raw()).port_num }
    }

    /// The address of this end, with port 0. The id is bound, or has a route.
    pub(crate) fn source(&self) -> Option<SocketAddr> {
        let mut storage = SockAddrStorage::zeroed();
        let len = storage.size_of();
        // SAFETY: the id is live, and holds a whole `sockaddr_storage`.
        let address = unsafe {
            let own = &raw const (*self.raw()).route.addr.src_addr_union;
            *storage.view_as() = own.cast::<libc::sockaddr_storage>().read();
            SockAddr::new(storage, len)
        };
        let mut address = address.as_socket()?;
        address.set_port(0);
        Some(address)
    }

    /// Gives the id a queue pair, in the context of the domain that `attributes` name.
    ///
    /// # Safety
    ///
    /// What they name is live, of one context, and on the id's device. The queue pair is
    /// [detached](Self::detach_queue_pair) before it is destroyed.
    pub(super) unsafe fn create_queue_pair(
        &self,
        attributes: &mut sys::ibv_qp_init_attr_ex,
    ) -> io::Result<Handle<sys::ibv_qp>> {
        let reading = lock(&self.channel.reading);
        // SAFETY: the caller's promise. librdmacm makes the queue pair in the context that it finds
        // in the id, and afterwards reaches it only through `qp`, as the kernel does by its number.
        let (made, port) = unsafe {
            let shared = ptr::replace(&raw mut (*self.raw()).verbs, (*attributes.pd).context);
            let made = returned(sys::rdma_create_qp_ex(self.raw(), attributes));
            (*self.raw()).verbs = shared;
            made?;
            (created((*self.raw()).qp)?, (*self.raw()).port_num)
        };
        drop(reading);
        let attachment = Attachment {
            device: self.device().addr(),
            port,
            queues: [
                made.get().addr(),
                attributes.send_cq.addr(),
                attributes.srq.addr(),
            ],
        };
        self.watcher(|watcher| watcher.attachment = Some(attachment));
        Ok(made)
    }

    pub(super) fn detach_queue_pair(&self) {
        self.watcher(|watcher| watcher.attachment = None);
        let _reading = lock(&self.channel.reading);
        // SAFETY: the id is live, and no event of it is being read.
        unsafe { (*self.raw()).qp = ptr::null_mut() };
    }

    /// Puts the queue pair in the error state, and tells the peer.
    pub(super) fn disconnect(&self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: the id is live. The call only fails if it never connected.
        unsafe { sys::rdma_disconnect(raw) };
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
                     `rdma link` lists",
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
            if let Event::Established(accepted) = self.event().await? {
                return self.finish(param).map(|()| accepted);
            }
        }
    }

    pub(crate) fn accept(&self, param: &ConnParam) -> Result<(), Status> {
        // SAFETY: the id is live, and the private data is copied during the call.
        returned(unsafe { sys::rdma_accept(self.raw(), &mut parameters(param)) })
            .map_err(cannot("accept an RDMA connection"))?;
        self.finish(param)
    }

    fn finish(&self, param: &ConnParam) -> Result<(), Status> {
        let _reading = lock(&self.channel.reading);
        // SAFETY: the id is live, and so is its queue pair while that lock is held. The attributes
        // are integers.
        let code = unsafe {
            let queue_pair = (*self.raw()).qp;
            if !param.shares_receives || queue_pair.is_null() {
                return Ok(());
            }
            let mut attributes: sys::ibv_qp_attr = mem::zeroed();
            attributes.min_rnr_timer = RNR_TIMER;
            let mask = sys::ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER;
            sys::ibv_modify_qp(queue_pair, &mut attributes, mask.0 as _)
        };
        returned(code).map_err(cannot("set the RDMA queue pair's RNR timer"))
    }

    /// Refuses a request, with as much of the reason as fits.
    pub(crate) fn reject(&self, reason: Option<&Status>) {
        let mut data = Vec::new();
        if let Some(reason) = reason {
            let mut text = reason.message();
            while text.len() >= MAX_REJECTION {
                text = text
                    .rsplit_once([',', ';', ':'])
                    .map_or("", |(front, _)| front);
            }
            data.push(1 + u8::from(reason.code() == Code::ResourceExhausted));
            data.extend(text.bytes());
        }
        // SAFETY: the id is live, and the data is copied during the call. If that fails, destroying
        // the id rejects the request too.
        unsafe { sys::rdma_reject(self.raw(), data.as_ptr().cast(), data.len() as u8) };
    }

    /// The id's next event. One that ends the connection is an error.
    pub(crate) async fn event(&self) -> Result<Event, Status> {
        let event = self.events.lock().await.recv().await;
        event.expect("its watcher holds the sender")
    }
}

/// Reads what [`Id::reject`] wrote.
pub(super) fn rejection(data: &[u8]) -> Status {
    let Some((&kind @ (1 | 2), text)) = data.split_first() else {
        return Status::unavailable("the peer rejected the RDMA connection");
    };
    let printable = text.iter().take_while(|byte| matches!(byte, b' '..=b'~'));
    let reason = String::from_iter(printable.map(|byte| char::from(*byte)));
    let message = format!("the server rejected the RDMA connection: {reason}");
    match kind {
        2 => Status::resource_exhausted(message),
        _ => Status::unavailable(message),
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        let watcher = lock(&self.channel.watchers).remove(&raw.addr());
        drop(watcher);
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
        retry_count: if param.is_patient {
            MAX_RETRIES
        } else {
            RETRIES
        },
        rnr_retry_count: if param.shares_receives {
            MAX_RETRIES
        } else {
            0
        },
        // SAFETY: the other fields are integers.
        ..unsafe { mem::zeroed() }
    }
}
