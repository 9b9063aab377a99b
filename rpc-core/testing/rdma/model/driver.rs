//! Stands where a driver does, so that the model sees only what the real posters hand over.

use std::collections::VecDeque;
use std::{io, mem, ptr, slice};

use libc::c_int;

use crate::transport::rdma::data_path::nic::{
    Opcode, Receive, RemoteAddr, Sge, WorkCompletion, WorkRequest,
};
use crate::transport::rdma::verbs::poster;
use crate::transport::rdma::verbs::sys::{self, ibv_send_flags as flags, ibv_wr_opcode as opcode};

/// What a driver has been given, in one list for each call, and how much more it takes.
struct Taken<T> {
    chains: Vec<Vec<T>>,
    room: usize,
}

impl<T> Taken<T> {
    fn new(room: usize) -> Self {
        let chains = Vec::new();
        Self { chains, room }
    }

    /// Takes the front of a list that it cannot take whole.
    ///
    /// # Safety
    ///
    /// `this` is a `Taken<T>`, and the list is valid.
    unsafe fn take<R>(
        this: *mut libc::c_void,
        mut next: *mut R,
        bad: *mut *mut R,
        read: impl Fn(&R) -> (T, *mut R),
    ) -> c_int {
        // SAFETY: the caller's promise.
        unsafe {
            let this = &mut *this.cast::<Self>();
            let mut chain = Vec::new();
            while this.room > 0
                && let Some(request) = next.as_ref()
            {
                let item;
                (item, next) = read(request);
                chain.push(item);
                this.room -= 1;
            }
            this.chains.push(chain);
            *bad = next;
        }
        if next.is_null() { 0 } else { libc::ENOMEM }
    }
}

/// # Safety
///
/// The list has that many.
unsafe fn sges(list: *const sys::ibv_sge, count: c_int) -> [Sge; 2] {
    // SAFETY: the caller's promise.
    let list = unsafe { slice::from_raw_parts(list, count as usize) };
    [0, 1].map(|index| {
        list.get(index).map_or(Sge::NONE, |it| {
            let start = ptr::with_exposed_provenance_mut(it.addr as usize);
            Sge::new(start, it.length as usize, it.lkey)
        })
    })
}

unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    first: *mut sys::ibv_send_wr,
    bad: *mut *mut sys::ibv_send_wr,
) -> c_int {
    // SAFETY: the poster's list is valid, its opcode says what the union holds, and the queue
    // pair's context is the model's.
    unsafe {
        Taken::take((*qp).qp_context, first, bad, |request| {
            let [local, tail] = sges(request.sg_list, request.num_sge);
            let (rdma, atomic) = (&request.wr.rdma, &request.wr.atomic);
            let at = |address, key| RemoteAddr { address, key };
            let operation = match request.opcode {
                opcode::IBV_WR_SEND => Opcode::Send(tail),
                opcode::IBV_WR_RDMA_READ => Opcode::Read(at(rdma.remote_addr, rdma.rkey)),
                opcode::IBV_WR_RDMA_WRITE => Opcode::Write(at(rdma.remote_addr, rdma.rkey)),
                opcode::IBV_WR_ATOMIC_CMP_AND_SWP => Opcode::CompareSwap {
                    remote: at(atomic.remote_addr, atomic.rkey),
                    expected: atomic.compare_add,
                    new: atomic.swap,
                },
                opcode::IBV_WR_ATOMIC_FETCH_AND_ADD => Opcode::FetchAdd {
                    remote: at(atomic.remote_addr, atomic.rkey),
                    amount: atomic.compare_add,
                },
                other => panic!("not every card has the opcode {other}"),
            };
            let work = WorkRequest {
                id: request.wr_id,
                signalled: request.send_flags & flags::IBV_SEND_SIGNALED.0 != 0,
                inline: request.send_flags & flags::IBV_SEND_INLINE.0 != 0,
                local,
                operation,
            };
            (work, request.next)
        })
    }
}

fn read_receive(request: &sys::ibv_recv_wr) -> (Receive, *mut sys::ibv_recv_wr) {
    // SAFETY: the poster's list is valid.
    let [buffer, _] = unsafe { sges(request.sg_list, request.num_sge) };
    let id = request.wr_id;
    (Receive { id, buffer }, request.next)
}

unsafe extern "C" fn post_recv(
    qp: *mut sys::ibv_qp,
    first: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe { Taken::take((*qp).qp_context, first, bad, read_receive) }
}

unsafe extern "C" fn post_srq_recv(
    queue: *mut sys::ibv_srq,
    first: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe { Taken::take((*queue).srq_context, first, bad, read_receive) }
}

unsafe extern "C" fn poll_cq(
    queue: *mut sys::ibv_cq,
    most: c_int,
    into: *mut sys::ibv_wc,
) -> c_int {
    // SAFETY: the queue's context is the model's list, and the poster has room for `most` entries,
    // which are integers.
    unsafe {
        let waiting = &mut *(*queue).cq_context.cast::<VecDeque<WorkCompletion>>();
        let count = waiting.len().min(most as usize);
        for (index, done) in waiting.drain(..count).enumerate() {
            let mut entry: sys::ibv_wc = mem::zeroed();
            (entry.wr_id, entry.qp_num, entry.status) = (done.id, done.queue_pair, done.status);
            // What verbs leave undefined is rubbish.
            (entry.opcode, entry.byte_len) = match (done.status, done.id >> 63) {
                (0, 1) => (sys::ibv_wc_opcode::IBV_WC_RECV, done.detail),
                _ => (sys::ibv_wc_opcode::IBV_WC_SEND, u32::MAX),
            };
            into.add(index).write(entry);
        }
        count as c_int
    }
}

fn context() -> sys::ibv_context {
    // SAFETY: it is integers and pointers.
    let mut context: sys::ibv_context = unsafe { mem::zeroed() };
    context.ops.post_send = Some(post_send);
    context.ops.post_recv = Some(post_recv);
    context.ops.post_srq_recv = Some(post_srq_recv);
    context.ops.poll_cq = Some(poll_cq);
    context
}

/// What a queue with `room` gets of the work, and what the poster then says.
pub(super) fn sends(work: &[WorkRequest], room: usize) -> (Vec<WorkRequest>, io::Result<()>) {
    let (mut taken, mut context) = (Taken::new(room), context());
    // SAFETY: a queue pair is integers and pointers, and this driver touches no data.
    let posted = unsafe {
        let mut qp: sys::ibv_qp = mem::zeroed();
        (qp.context, qp.qp_context) = (&raw mut context, (&raw mut taken).cast());
        poster::Sends::default().post(&raw mut qp, work)
    };
    assert_eq!(taken.chains.len(), 1, "a batch rings one doorbell");
    (taken.chains.concat(), posted)
}

/// The same for receives, by chain, with the number that the poster says were taken.
pub(super) fn receives(
    all: &[Receive],
    is_shared: bool,
    room: usize,
) -> (Vec<Vec<Receive>>, usize) {
    let (mut taken, mut context) = (Taken::new(room), context());
    // SAFETY: as above.
    let count = unsafe {
        let (mut qp, mut queue): (sys::ibv_qp, sys::ibv_srq) = mem::zeroed();
        (qp.context, qp.qp_context) = (&raw mut context, (&raw mut taken).cast());
        (queue.context, queue.srq_context) = (qp.context, qp.qp_context);
        match is_shared {
            true => poster::post_shared(&raw mut queue, all),
            false => poster::post_receives(&raw mut qp, all).map_or(0, |()| all.len()),
        }
    };
    (taken.chains, count)
}

/// Takes a batch from the front of `waiting`, and says whether that was the last.
pub(super) fn poll(waiting: &mut VecDeque<WorkCompletion>) -> (Vec<WorkCompletion>, bool) {
    let (mut batch, mut context) = (Vec::new(), context());
    // SAFETY: as above.
    let emptied = unsafe {
        let mut queue: sys::ibv_cq = mem::zeroed();
        (queue.context, queue.cq_context) = (&raw mut context, ptr::from_mut(waiting).cast());
        poster::poll(&raw mut queue, |done| batch.push(done))
    };
    (batch, emptied.unwrap())
}
