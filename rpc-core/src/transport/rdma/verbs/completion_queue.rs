//! A completion queue, and the channel on which it raises events.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::{io, ptr};

use super::WorkCompletion;
use super::context::DeviceContext;
use super::descriptor::Descriptor;
use super::sys::{self, Handle, created, ibv_wc_status as status, returned};
use crate::types::Status;

struct Channel {
    raw: Handle<sys::ibv_comp_channel>,
    _context: Arc<DeviceContext>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: the queue holds the channel, so it is gone.
        unsafe { sys::ibv_destroy_comp_channel(raw) };
    }
}

pub(crate) struct CompletionQueue {
    raw: Handle<sys::ibv_cq>,
    descriptor: Descriptor,
    channel: Channel,
}

impl CompletionQueue {
    pub(super) fn new(context: &Arc<DeviceContext>, depth: u32) -> io::Result<Self> {
        let channel = Channel {
            // SAFETY: the channel will hold the context.
            raw: created(unsafe { sys::ibv_create_comp_channel(context.raw()) })?,
            _context: context.clone(),
        };
        // SAFETY: the channel is open, and is dropped after the descriptor, here and in the queue.
        let descriptor = unsafe { Descriptor::watch((*channel.raw.get()).fd) }?;
        let (events, vector) = (channel.raw.get(), context.next_vector());
        // SAFETY: the queue will hold the channel.
        let raw = created(unsafe {
            sys::ibv_create_cq(context.raw(), depth as _, ptr::null_mut(), events, vector)
        })?;
        Ok(Self {
            raw,
            descriptor,
            channel,
        })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.get()
    }

    pub(super) fn poll_event(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.descriptor.poll_read(cx, || {
            let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel is open, and its events are all for this live queue.
            unsafe {
                let channel = self.channel.raw.get();
                returned(sys::ibv_get_cq_event(channel, &mut queue, &mut context))?;
                sys::ibv_ack_cq_events(queue, 1);
            }
            Ok(())
        })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: queue pairs hold this queue, so they are gone. The call would wait for events
        // that are not acknowledged, but each is as soon as it is read.
        unsafe { sys::ibv_destroy_cq(raw) };
    }
}

/// Whether the NIC gave up on reaching the peer.
pub(crate) fn is_unanswered(failed: WorkCompletion) -> bool {
    failed.status == status::IBV_WC_RETRY_EXC_ERR
}

#[cold]
pub(super) fn explain(failed: WorkCompletion) -> Status {
    let (failure, vendor_error) = (failed.status, failed.detail);
    let cause = match failure {
        status::IBV_WC_RETRY_EXC_ERR => "the peer does not answer; it is gone, or the link is down",
        status::IBV_WC_RNR_RETRY_EXC_ERR => "the peer granted credit for a receive that it lacks",
        status::IBV_WC_LOC_LEN_ERR => "the peer sent a packet that is too long",
        status::IBV_WC_REM_ACCESS_ERR => "the peer named memory that it had not opened",
        status::IBV_WC_WR_FLUSH_ERR => "it was closed, by the peer or by the device",
        _ => "the device reported an error",
    };
    // SAFETY: the call returns a static string for any number.
    let name = unsafe { sys::text(sys::ibv_wc_status_str(failure)) };
    Status::unavailable(format!(
        "the RDMA connection failed: {cause} ({name}, vendor error {vendor_error:#x})"
    ))
}
