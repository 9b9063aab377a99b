//! Turns lists of work into calls to the driver, and its completions back.
//!
//! Sends go through `ibv_post_send`, which every driver has. Few have `ibv_wr_*`, and there
//! Broadcom's builds only one request of a batch right.

use std::mem::MaybeUninit;
use std::{io, mem, ptr};

use libc::c_int;

use super::sys::{self, ibv_send_flags as flags, returned};
use super::{Opcode, Receive, RemoteAddr, Sge, WorkCompletion, WorkRequest};

/// The most receives in one call. MANA rings no doorbell for a chain of 256.
const RECEIVES: usize = 32;

/// The most completions that one poll takes.
const COMPLETIONS: usize = 32;

fn piece(sge: Sge) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: sge.start as u64,
        length: sge.len,
        lkey: sge.key,
    }
}

/// The request for `ibv_post_send`, but for its links, and its memory.
#[inline]
fn request(work: &WorkRequest) -> (sys::ibv_send_wr, [sys::ibv_sge; 2]) {
    use sys::ibv_wr_opcode as opcode;
    let flag = |on: bool, flag: flags| u32::from(on) * flag.0;
    let mut request = sys::ibv_send_wr {
        wr_id: work.id,
        send_flags: flag(work.signalled, flags::IBV_SEND_SIGNALED)
            | flag(work.inline, flags::IBV_SEND_INLINE),
        // SAFETY: the other fields are integers and pointers.
        ..unsafe { mem::zeroed() }
    };
    let rdma = |remote: RemoteAddr| sys::rdma_t {
        remote_addr: remote.address,
        rkey: remote.key,
    };
    let atomic = |remote: RemoteAddr, compare_add, swap| sys::atomic_t {
        remote_addr: remote.address,
        compare_add,
        swap,
        rkey: remote.key,
    };
    let mut second = Sge::NONE;
    request.opcode = match work.operation {
        Opcode::Send(tail) => {
            second = tail;
            opcode::IBV_WR_SEND
        }
        Opcode::Read(remote) => {
            request.wr.rdma = rdma(remote);
            opcode::IBV_WR_RDMA_READ
        }
        Opcode::Write(remote) => {
            request.wr.rdma = rdma(remote);
            opcode::IBV_WR_RDMA_WRITE
        }
        Opcode::CompareSwap {
            remote,
            expected,
            new,
        } => {
            request.wr.atomic = atomic(remote, expected, new);
            opcode::IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Opcode::FetchAdd { remote, amount } => {
            request.wr.atomic = atomic(remote, amount, 0);
            opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
    };
    request.num_sge = 1 + c_int::from(!second.is_none());
    (request, [piece(work.local), piece(second)])
}

/// Room for a linked list of requests.
#[derive(Default)]
pub(crate) struct Sends(Vec<(sys::ibv_send_wr, [sys::ibv_sge; 2])>);

// SAFETY: the pointers in the requests mean nothing between one post and the next.
unsafe impl Send for Sends {}

impl Sends {
    /// # Safety
    ///
    /// That of `Nic::post`. The queue pair is live.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        qp: *mut sys::ibv_qp,
        work: &[WorkRequest],
    ) -> io::Result<()> {
        self.0.clear();
        self.0.extend(work.iter().map(request));
        let mut next = ptr::null_mut();
        for (request, pieces) in self.0.iter_mut().rev() {
            (request.sg_list, request.next) = (pieces.as_mut_ptr(), next);
            next = request;
        }
        // SAFETY: the caller's promise. The list is read only during the call.
        returned(unsafe { sys::ibv_post_send(qp, next, &mut ptr::null_mut()) })
    }
}

/// Has `post` take the receives as linked lists. An error comes with the number that it took.
fn post_chains(
    receives: &[Receive],
    post: impl Fn(*mut sys::ibv_recv_wr, &mut *mut sys::ibv_recv_wr) -> c_int,
) -> Result<(), (usize, io::Error)> {
    type Entry = (sys::ibv_recv_wr, sys::ibv_sge);
    let mut room = [const { MaybeUninit::<Entry>::uninit() }; RECEIVES];
    for (index, batch) in receives.chunks(RECEIVES).enumerate() {
        let mut next = ptr::null_mut();
        for (receive, place) in batch.iter().zip(&mut room).rev() {
            let request = sys::ibv_recv_wr {
                wr_id: receive.id,
                next,
                sg_list: ptr::null_mut(),
                num_sge: 1,
            };
            let (request, piece) = place.write((request, piece(receive.buffer)));
            request.sg_list = piece;
            next = request;
        }
        let mut refused = next;
        returned(post(next, &mut refused)).map_err(|error| {
            let taken = refused.addr().saturating_sub(next.addr()) / size_of::<Entry>();
            (index * RECEIVES + taken, error)
        })?;
    }
    Ok(())
}

/// # Safety
///
/// That of `Nic::post_receives`. The queue pair is live.
pub(crate) unsafe fn post_receives(qp: *mut sys::ibv_qp, receives: &[Receive]) -> io::Result<()> {
    // SAFETY: the caller's promise. The list is read only during the call.
    let posted = post_chains(receives, |first, bad| unsafe {
        sys::ibv_post_recv(qp, first, bad)
    });
    posted.map_err(|(_, error)| error)
}

/// # Safety
///
/// That of `Nic::post_shared`. The queue is live.
pub(crate) unsafe fn post_shared(queue: *mut sys::ibv_srq, receives: &[Receive]) -> usize {
    // SAFETY: the caller's promise. The list is read only during the call.
    let post = |first, bad: &mut _| unsafe { sys::ibv_post_srq_recv(queue, first, bad) };
    post_chains(receives, post).map_or_else(|(taken, _)| taken, |()| receives.len())
}

/// Hands over a batch of completions, and says whether that emptied the queue.
///
/// # Safety
///
/// The queue is live.
#[inline]
pub(crate) unsafe fn poll(
    queue: *mut sys::ibv_cq,
    mut each: impl FnMut(WorkCompletion),
) -> io::Result<bool> {
    let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; COMPLETIONS];
    // SAFETY: the caller's promise, and the batch has room.
    let count = unsafe { sys::ibv_poll_cq(queue, COMPLETIONS as _, batch.as_mut_ptr().cast()) };
    let count = usize::try_from(count).map_err(|_| io::ErrorKind::Other)?;
    for entry in &batch[..count] {
        let entry = entry.as_ptr();
        // SAFETY: the driver has filled in the fields that are read: the id, the queue pair and
        // the status always, the vendor's code on failure, and else the opcode and a receive's length.
        each(unsafe {
            WorkCompletion {
                id: (*entry).wr_id,
                queue_pair: (*entry).qp_num,
                status: (*entry).status,
                detail: match (*entry).status {
                    sys::ibv_wc_status::IBV_WC_SUCCESS => match (*entry).opcode {
                        sys::ibv_wc_opcode::IBV_WC_RECV => (*entry).byte_len,
                        _ => 0,
                    },
                    _ => (*entry).vendor_err,
                },
            }
        });
    }
    Ok(count < COMPLETIONS)
}
