//! A device's asynchronous events, and the connections that they end.

use libc::c_int;

use super::channel::{Attachment, Watchers};
use super::sys::{self, ibv_event_type as kind};
use crate::types::Status;

/// `ibv_async_event`, whose type may be one that the bindings' enum lacks.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct AsyncEvent {
    element: Element,
    kind: u32,
}

/// It is zeroed before it is filled.
#[derive(Clone, Copy)]
#[repr(C)]
union Element {
    address: usize,
    port: c_int,
}

const _: () = assert!(size_of::<AsyncEvent>() == size_of::<sys::ibv_async_event>());

impl AsyncEvent {
    pub(super) const DEVICE_FATAL: Self = Self {
        element: Element { address: 0 },
        kind: kind::IBV_EVENT_DEVICE_FATAL as u32,
    };

    pub(super) fn is_fatal_to_device(&self) -> bool {
        self.kind == Self::DEVICE_FATAL.kind
    }

    /// Logs an event of the device with this name and address, and ends the connections it hits.
    ///
    /// A queue is not destroyed while an event of it is unacknowledged. So the connections are found
    /// before `acknowledge`, when no new queue can have the same address. They are told after it,
    /// since that may destroy the queue.
    pub(super) fn act(self, device: &str, own: usize, all: &Watchers, acknowledge: impl FnOnce()) {
        // SAFETY: the union was zeroed, and holds only integers.
        let (address, port) = unsafe { (self.element.address, self.element.port) };
        let is = |kinds: &[kind]| {
            // SAFETY: the enum is a `u32`, and is not `Copy` in both bindings.
            let number = |kind: &kind| unsafe { *std::ptr::from_ref(kind).cast::<u32>() };
            kinds.iter().any(|kind| number(kind) == self.kind)
        };
        let on_port = |it: &Attachment| c_int::from(it.port) == port;
        let on_queue = |it: &Attachment| it.queues.contains(&address);
        let (problem, is_hit): (_, &dyn Fn(&Attachment) -> bool) = if self.is_fatal_to_device() {
            let problem = format!("the RDMA device {device} failed or was removed");
            (problem, &|_| true)
        } else if is(&[kind::IBV_EVENT_PORT_ERR]) {
            let problem = format!("port {port} of the RDMA device {device} went down");
            (problem, &on_port)
        } else if is(&[kind::IBV_EVENT_QP_ACCESS_ERR]) {
            let problem =
                format!("an RDMA peer of {device} named memory that was not opened to it");
            (problem, &on_queue)
        } else if is(&[
            kind::IBV_EVENT_QP_FATAL,
            kind::IBV_EVENT_QP_REQ_ERR,
            kind::IBV_EVENT_CQ_ERR,
            kind::IBV_EVENT_SRQ_ERR,
        ]) {
            let problem = format!("a queue on the RDMA device {device} failed");
            (problem, &on_queue)
        } else {
            acknowledge();
            return match is(&[kind::IBV_EVENT_PORT_ACTIVE]) {
                true => tracing::info!(device, "port {port} of the RDMA device {device} is up"),
                false => tracing::debug!(device, event = self.kind, "an event of the RDMA device"),
            };
        };
        let status = Status::unavailable(problem.clone());
        let to_tell = super::channel::end_where(all, |it| it.device == own && is_hit(it), status);
        acknowledge();
        tracing::warn!(device, event = self.kind, "{problem}");
        to_tell.into_iter().for_each(|tell| tell());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::sys::lock;
    use crate::transport::rdma::verbs::channel::Watcher;

    #[test]
    fn an_event_spares_a_new_queue_pair_that_gets_the_address_of_the_one_it_is_about() {
        let (device, address) = (1, 64);
        let (watchers, (happenings, history)) = (Watchers::default(), mpsc::channel());
        let connect = |id, name| {
            let happenings = happenings.clone();
            let watcher = Watcher {
                events: tokio::sync::mpsc::unbounded_channel().0,
                attachment: Some(Attachment {
                    device,
                    port: 1,
                    queues: [address, 8, 0],
                }),
                on_end: Some(Box::new(move |_| happenings.send(name).unwrap())),
                end: None,
            };
            lock(&watchers).insert(id, watcher);
        };
        connect(1, "the old one ended");
        let event = AsyncEvent {
            element: Element { address },
            kind: kind::IBV_EVENT_QP_FATAL as u32,
        };
        // Another thread has been waiting to destroy it, and a third connects at once.
        event.act("model", device, &watchers, || {
            happenings.send("acknowledged").unwrap();
            lock(&watchers).remove(&1);
            connect(2, "the new one ended");
        });
        let history = Vec::from_iter(history.try_iter());
        assert_eq!(history, ["acknowledged", "the old one ended"]);
        assert!(lock(&watchers)[&2].end.is_none());
    }
}
