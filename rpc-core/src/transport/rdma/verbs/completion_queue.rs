//! A completion queue, and the channel on which it wakes a parked connection.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::descriptor::Descriptor;
use super::device::Device;
use super::memory::cannot_pin;
use super::sys::{
    self, Handle, created, ibv_wc_opcode as opcode, ibv_wc_status as status, returned,
};
use super::{WorkCompletion, cannot};
use crate::types::Status;

/// The most completions that one poll takes.
const BATCH: usize = 32;

struct Channel {
    raw: Handle<sys::ibv_comp_channel>,
    _device: Arc<Device>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: the queue holds the channel, so it is gone.
        unsafe { sys::ibv_destroy_comp_channel(raw) };
    }
}

pub(super) struct CompletionQueue {
    raw: Handle<sys::ibv_cq>,
    descriptor: Descriptor,
    channel: Channel,
}

impl CompletionQueue {
    pub(super) fn new(device: &Arc<Device>, depth: u32) -> Result<Self, Status> {
        let context = device.context();
        // SAFETY: the channel will hold the device.
        let raw = created(unsafe { sys::ibv_create_comp_channel(context) });
        let channel = Channel {
            raw: raw.map_err(cannot("create an RDMA completion channel"))?,
            _device: device.clone(),
        };
        // SAFETY: the channel is open, and is dropped after the descriptor, here and in the queue.
        let descriptor = unsafe { Descriptor::watch((*channel.raw.get()).fd) };
        let descriptor = descriptor.map_err(cannot("watch for RDMA completions"))?;
        // SAFETY: the queue will hold the channel.
        let raw = created(unsafe {
            sys::ibv_create_cq(context, depth as _, ptr::null_mut(), channel.raw.get(), 0)
        });
        Ok(Self {
            raw: raw.map_err(|error| cannot_pin("create an RDMA completion queue", error))?,
            descriptor,
            channel,
        })
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.get()
    }

    /// Says whether that emptied the queue.
    #[inline]
    pub(super) fn poll(&mut self, mut each: impl FnMut(Result<WorkCompletion, Status>)) -> bool {
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        // SAFETY: the queue is live, and the batch has room.
        let count = unsafe { sys::ibv_poll_cq(self.raw(), BATCH as _, batch.as_mut_ptr().cast()) };
        let Ok(count) = usize::try_from(count) else {
            each(Err(Status::unavailable("the RDMA completion queue failed")));
            return false;
        };
        for entry in &batch[..count] {
            let entry = entry.as_ptr();
            // SAFETY: the driver has filled in the fields that are read: the status always, the id
            // and opcode on success, and the length or the immediate value where the opcode says so.
            each(unsafe {
                match (*entry).status {
                    status::IBV_WC_SUCCESS => Ok(WorkCompletion {
                        id: (*entry).wr_id,
                        len: match (*entry).opcode {
                            opcode::IBV_WC_RECV => (*entry).byte_len,
                            _ => 0,
                        },
                        immediate: ((*entry).opcode == opcode::IBV_WC_RECV_RDMA_WITH_IMM).then(
                            || u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data),
                        ),
                    }),
                    failure => Err(explain(failure, (*entry).vendor_err)),
                }
            });
        }
        count < BATCH
    }

    pub(super) fn arm(&mut self) -> Result<(), Status> {
        // SAFETY: the queue is live.
        returned(unsafe { sys::ibv_req_notify_cq(self.raw(), 0) })
            .map_err(cannot("arm the RDMA completion queue"))
    }

    pub(super) fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        let read = || {
            let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: the channel is open, and its events are all for this live queue.
            unsafe {
                returned(sys::ibv_get_cq_event(
                    self.channel.raw.get(),
                    &mut queue,
                    &mut context,
                ))?;
                sys::ibv_ack_cq_events(queue, 1);
            }
            Ok(())
        };
        let woken = self.descriptor.poll_read(cx, read);
        woken.map_err(cannot("read RDMA completion events"))
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let Some(raw) = self.raw.own() else { return };
        // SAFETY: the queue pair holds this queue, so it is gone. The call would wait for events
        // that are not acknowledged, but each is as soon as it is read.
        unsafe { sys::ibv_destroy_cq(raw) };
    }
}

#[cold]
fn explain(failure: status::Type, vendor_error: u32) -> Status {
    let cause = match failure {
        status::IBV_WC_RETRY_EXC_ERR => "the peer does not answer; it is gone, or the link is down",
        status::IBV_WC_RNR_RETRY_EXC_ERR => "the peer granted credit for a receive that it lacks",
        status::IBV_WC_LOC_LEN_ERR => "the peer sent a packet that is too long",
        status::IBV_WC_REM_ACCESS_ERR => "the peer named memory that it had not opened",
        status::IBV_WC_WR_FLUSH_ERR => "the queue pair was shut down",
        _ => "the device reported an error",
    };
    // SAFETY: the call returns a static string for any number.
    let name = unsafe { sys::text(sys::ibv_wc_status_str(failure)) };
    Status::unavailable(format!(
        "the RDMA connection failed: {cause} ({name}, vendor error {vendor_error:#x})"
    ))
}
