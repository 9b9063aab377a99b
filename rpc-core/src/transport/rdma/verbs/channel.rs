//! rdma_cm's event channel. A process has one, whose events the service thread passes to its ids.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::{io, ptr, slice};

use tokio::sync::mpsc::UnboundedSender;

use super::cm::{ConnParam, Event, Id, rejection};
use super::context::protect_from_fork;
use super::descriptor::Descriptor;
use super::sys::{self, Handle, created, rdma_cm_event_type as kind, returned};
use super::{Reads, cannot, service};
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::types::Status;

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

/// Where an id's queue pair is, as a device's events name it.
#[derive(Clone, Copy)]
pub(super) struct Attachment {
    pub(super) device: usize,
    pub(super) port: u8,
    /// The addresses of the queue pair, its completion queue and its shared receive queue.
    pub(super) queues: [usize; 3],
}

pub(super) type OnEnd = Box<dyn FnOnce(Status) + Send>;

/// Who hears of one id's events.
pub(super) struct Watcher {
    pub(super) events: UnboundedSender<Result<Event, Status>>,
    pub(super) attachment: Option<Attachment>,
    pub(super) on_end: Option<OnEnd>,
    /// Why its connection has ended.
    pub(super) end: Option<Status>,
}

/// By the address of the id.
pub(super) type Watchers = Mutex<HashMap<usize, Watcher>>;

/// Ends the connections whose queue pairs are `chosen`, and returns what to call to tell them.
pub(super) fn end_where(
    watchers: &Watchers,
    chosen: impl Fn(&Attachment) -> bool,
    status: Status,
) -> Vec<Box<dyn FnOnce()>> {
    let mut watchers = lock(watchers);
    let hit = (watchers.values_mut()).filter(|it| it.attachment.as_ref().is_some_and(&chosen));
    Vec::from_iter(hit.filter_map(|watcher| {
        _ = watcher.events.send(Err(status.clone()));
        Some(Box::new(watcher.note(&Err(status.clone()))?) as Box<dyn FnOnce()>)
    }))
}

pub(super) struct Channel {
    raw: RawChannel,
    pub(super) watchers: Watchers,
    /// Held while an event is read, since librdmacm then acts on the id's queue pair.
    pub(super) reading: Mutex<()>,
}

impl Channel {
    pub(super) fn of_process() -> Result<Arc<Self>, Status> {
        static CHANNEL: PerProcess<Mutex<Option<Arc<Channel>>>> = PerProcess::new(Mutex::default);
        let mut known = lock(&CHANNEL);
        if let Some(channel) = &*known {
            return Ok(channel.clone());
        }
        let channel = Arc::new(Self {
            raw: RawChannel::open().map_err(RawChannel::explain)?,
            watchers: Mutex::default(),
            reading: Mutex::default(),
        });
        let service = service::runtime()?;
        let _inside = service.enter();
        // SAFETY: the channel is open, and stays so for as long as the process lives.
        let descriptor = unsafe { Descriptor::watch((*channel.raw()).fd) };
        let descriptor = descriptor.map_err(cannot("watch for RDMA connection events"))?;
        service.spawn(channel.clone().serve(descriptor));
        Ok(known.insert(channel).clone())
    }

    pub(super) fn raw(&self) -> *mut sys::rdma_event_channel {
        self.raw.0.get()
    }

    async fn serve(self: Arc<Self>, descriptor: Descriptor) {
        loop {
            let passed = poll_fn(|cx| descriptor.poll_read(cx, || self.pass_on())).await;
            if let Err(error) = passed {
                tracing::warn!("cannot read an RDMA connection event: {error}");
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
        }
    }

    fn pass_on(self: &Arc<Self>) -> io::Result<()> {
        let mut raw = ptr::null_mut();
        let reading = lock(&self.reading);
        // SAFETY: the channel is open.
        returned(unsafe { sys::rdma_get_cm_event(self.raw(), &mut raw) })?;
        drop(reading);
        // SAFETY: the event is valid, and its id cannot be destroyed, until it is acknowledged.
        let (id, meaning) = unsafe {
            let event = &*raw;
            let is_request = event.event == kind::RDMA_CM_EVENT_CONNECT_REQUEST;
            let id = if is_request {
                event.listen_id
            } else {
                event.id
            };
            (id.addr(), self.interpret(event))
        };
        let mut watchers = lock(&self.watchers);
        let watcher = watchers.get_mut(&id);
        let (events, on_end) = watcher
            .map(|it| (it.events.clone(), it.note(&meaning)))
            .unzip();
        drop(watchers);
        // SAFETY: as above.
        unsafe { sys::rdma_ack_cm_event(raw) };
        on_end.flatten().into_iter().for_each(|tell| tell());
        // A request that nobody takes is dropped here, which rejects it.
        events.map(|events| events.send(meaning));
        Ok(())
    }

    /// An event that ends the connection is an error.
    ///
    /// # Safety
    ///
    /// The event came from this channel, and has not been acknowledged.
    unsafe fn interpret(self: &Arc<Self>, event: &sys::rdma_cm_event) -> Result<Event, Status> {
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
                    ..ConnParam::default()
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
                let id = Id::adopt(created(event.id)?, self.clone());
                return Ok(Event::Request(id, param()));
            }
            kind::RDMA_CM_EVENT_ESTABLISHED => return Ok(Event::Established(param())),
            kind::RDMA_CM_EVENT_ADDR_ERROR => "the address did not resolve",
            kind::RDMA_CM_EVENT_ROUTE_ERROR => "no path was found",
            kind::RDMA_CM_EVENT_CONNECT_ERROR => "the RDMA connection could not be made",
            kind::RDMA_CM_EVENT_UNREACHABLE => "the peer cannot be reached over RDMA",
            kind::RDMA_CM_EVENT_REJECTED => return Err(rejection(&param().private_data)),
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

impl Watcher {
    /// Returns what to call, with no lock held, if the event ends the connection.
    fn note(&mut self, event: &Result<Event, Status>) -> Option<impl FnOnce() + use<>> {
        let status = self
            .end
            .get_or_insert(event.as_ref().err()?.clone())
            .clone();
        self.on_end.take().map(|on_end| || on_end(status))
    }
}
