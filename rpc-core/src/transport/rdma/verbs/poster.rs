//! Turns lists of work into calls to the driver.

use std::{io, mem, ptr};

use super::device::Device;
use super::sys::{self, Handle, ibv_access_flags as rights, ibv_send_flags as flags, returned};
use super::{Binding, Operation, Receive, Remote, Span, Work};
use crate::buffer::Access;

/// The operations that [`Poster::Extended`] uses, which a queue pair must be told of beforehand.
/// A driver refuses a queue pair that asks for one that it lacks.
pub(super) fn send_operations(device: &Device) -> u64 {
    use sys::ibv_qp_create_send_ops_flags as with;
    let mut operations = with::IBV_QP_EX_WITH_SEND
        | with::IBV_QP_EX_WITH_RDMA_READ
        | with::IBV_QP_EX_WITH_RDMA_WRITE
        | with::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    if device.features.atomics {
        operations |=
            with::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | with::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    }
    if device.features.windows {
        operations |= with::IBV_QP_EX_WITH_BIND_MW | with::IBV_QP_EX_WITH_LOCAL_INV;
    }
    operations.0.into()
}

/// One of the two interfaces to a send queue.
pub(super) enum Poster {
    /// `ibv_wr_*`, which writes straight into the queue.
    Extended(Handle<sys::ibv_qp_ex>),
    /// `ibv_post_send`, which every driver has.
    Chained(Chain<sys::ibv_send_wr>),
}

impl Poster {
    /// # Safety
    ///
    /// That of `Nic::post`. The poster was made for this queue pair, which is live.
    pub(super) unsafe fn post(&mut self, qp: *mut sys::ibv_qp, work: &[Work]) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Extended(qp) => post_extended(qp.get(), work),
                Self::Chained(chain) => chain.post(qp, work),
            }
        }
    }
}

/// # Safety
///
/// That of [`Poster::post`].
unsafe fn post_extended(qp: *mut sys::ibv_qp_ex, work: &[Work]) -> io::Result<()> {
    // SAFETY: the caller's promise. Each request sets its id and flags, then its operation, then
    // its data, as ibv_wr_post(3) asks.
    unsafe {
        sys::ibv_wr_start(qp);
        for work in work {
            (*qp).wr_id = work.id;
            (*qp).wr_flags = send_flags(work);
            match work.operation {
                Operation::Send { .. } => sys::ibv_wr_send(qp),
                Operation::Read { remote, .. } => {
                    sys::ibv_wr_rdma_read(qp, remote.key, remote.address)
                }
                Operation::Write {
                    remote, immediate, ..
                } => match immediate {
                    Some(value) => {
                        sys::ibv_wr_rdma_write_imm(qp, remote.key, remote.address, value.to_be())
                    }
                    None => sys::ibv_wr_rdma_write(qp, remote.key, remote.address),
                },
                Operation::CompareSwap {
                    remote,
                    expected,
                    new,
                    ..
                } => {
                    sys::ibv_wr_atomic_cmp_swp(qp, remote.key, remote.address, expected, new);
                }
                Operation::FetchAdd { remote, amount, .. } => {
                    sys::ibv_wr_atomic_fetch_add(qp, remote.key, remote.address, amount);
                }
                // These two take no data.
                Operation::Bind(binding) => {
                    let bind = prepare_bind(binding);
                    sys::ibv_wr_bind_mw(qp, bind.mw, bind.rkey, &bind.bind_info);
                    continue;
                }
                Operation::Invalidate { key } => {
                    sys::ibv_wr_local_inv(qp, key);
                    continue;
                }
            }
            match work.operation.local() {
                Some(data) if work.operation.is_inline() => {
                    sys::ibv_wr_set_inline_data(qp, data.start.cast(), data.len as usize);
                }
                Some(data) => sys::ibv_wr_set_sge(qp, data.key, data.start as u64, data.len),
                None => sys::ibv_wr_set_sge_list(qp, 0, &piece(None)),
            }
        }
        returned(sys::ibv_wr_complete(qp))
    }
}

/// Soft-RoCE wants the inline flag from `ibv_wr_*` too, although the manual does not.
fn send_flags(work: &Work) -> u32 {
    let flag = |on: bool, flag: flags| if on { flag.0 } else { 0 };
    flag(work.signalled, flags::IBV_SEND_SIGNALED)
        | flag(work.operation.is_inline(), flags::IBV_SEND_INLINE)
}

/// Drivers read a window's present key from its structure, and leave it to the user to keep that
/// up to date for a type 2 window. So this does.
///
/// # Safety
///
/// The window is live.
unsafe fn prepare_bind(binding: Binding) -> sys::bind_mw_t {
    let window: *mut sys::ibv_mw = ptr::with_exposed_provenance_mut(binding.window.handle);
    // SAFETY: the caller's promise. Only its queue pair's owner uses a window.
    unsafe { (*window).rkey = binding.window.key };
    let right = |access, right: rights| {
        if binding.access.contains(access) {
            right.0
        } else {
            0
        }
    };
    sys::bind_mw_t {
        mw: window,
        rkey: binding.key,
        bind_info: sys::ibv_mw_bind_info {
            mr: ptr::with_exposed_provenance_mut(binding.registration.handle),
            addr: binding.address,
            length: binding.len.into(),
            mw_access_flags: right(Access::READ, rights::IBV_ACCESS_REMOTE_READ)
                | right(Access::WRITE, rights::IBV_ACCESS_REMOTE_WRITE)
                | right(Access::ATOMIC, rights::IBV_ACCESS_REMOTE_ATOMIC),
        },
    }
}

fn piece(span: Option<Span>) -> sys::ibv_sge {
    let span = span.unwrap_or(Span::unregistered(ptr::null_mut()));
    sys::ibv_sge {
        addr: span.start as u64,
        length: span.len,
        lkey: span.key,
    }
}

/// The request for `ibv_post_send`, but for its memory and its successor.
///
/// # Safety
///
/// That of [`Poster::post`].
unsafe fn request(work: &Work) -> sys::ibv_send_wr {
    use sys::ibv_wr_opcode as opcode;
    let mut request = sys::ibv_send_wr {
        wr_id: work.id,
        num_sge: work.operation.local().is_some().into(),
        send_flags: send_flags(work),
        // SAFETY: the other fields are integers and pointers.
        ..unsafe { mem::zeroed() }
    };
    let rdma = |remote: Remote| sys::rdma_t {
        remote_addr: remote.address,
        rkey: remote.key,
    };
    let atomic = |remote: Remote, compare_add, swap| sys::atomic_t {
        remote_addr: remote.address,
        compare_add,
        swap,
        rkey: remote.key,
    };
    request.opcode = match work.operation {
        Operation::Send { .. } => opcode::IBV_WR_SEND,
        Operation::Read { remote, .. } => {
            request.wr.rdma = rdma(remote);
            opcode::IBV_WR_RDMA_READ
        }
        Operation::Write {
            remote, immediate, ..
        } => {
            request.wr.rdma = rdma(remote);
            request.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
            immediate.map_or(opcode::IBV_WR_RDMA_WRITE, |_| {
                opcode::IBV_WR_RDMA_WRITE_WITH_IMM
            })
        }
        Operation::CompareSwap {
            remote,
            expected,
            new,
            ..
        } => {
            request.wr.atomic = atomic(remote, expected, new);
            opcode::IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Operation::FetchAdd { remote, amount, .. } => {
            request.wr.atomic = atomic(remote, amount, 0);
            opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Operation::Bind(binding) => {
            // SAFETY: the caller's promise.
            request.bind_mw_tso_union.bind_mw = unsafe { prepare_bind(binding) };
            opcode::IBV_WR_BIND_MW
        }
        Operation::Invalidate { key } => {
            request.imm_data_invalidated_rkey_union.invalidated_rkey = key;
            opcode::IBV_WR_LOCAL_INV
        }
    };
    request
}

/// Room for a linked list of requests, each with at most one piece of memory.
pub(super) struct Chain<R>(Vec<(R, sys::ibv_sge)>);

// SAFETY: the pointers in the requests mean nothing between one post and the next.
unsafe impl<R> Send for Chain<R> {}
// SAFETY: a shared chain has no methods.
unsafe impl<R> Sync for Chain<R> {}

impl<R> Chain<R> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    /// Stores the requests, lets `link` point each at its memory and the next, and returns the
    /// first.
    fn build(
        &mut self,
        requests: impl Iterator<Item = (R, Option<Span>)>,
        link: impl Fn(&mut R, *mut sys::ibv_sge, *mut R),
    ) -> *mut R {
        self.0.clear();
        (self.0).extend(requests.map(|(request, span)| (request, piece(span))));
        let mut next = ptr::null_mut();
        for (request, piece) in self.0.iter_mut().rev() {
            link(request, piece, next);
            next = request;
        }
        next
    }
}

impl Chain<sys::ibv_send_wr> {
    /// # Safety
    ///
    /// That of [`Poster::post`].
    unsafe fn post(&mut self, qp: *mut sys::ibv_qp, work: &[Work]) -> io::Result<()> {
        // SAFETY: the caller's promise.
        let requests = (work.iter()).map(|work| (unsafe { request(work) }, work.operation.local()));
        let first = self.build(requests, |request, piece, next| {
            (request.sg_list, request.next) = (piece, next);
        });
        // SAFETY: the caller's promise. The list is read only during the call.
        returned(unsafe { sys::ibv_post_send(qp, first, &mut ptr::null_mut()) })
    }
}

impl Chain<sys::ibv_recv_wr> {
    /// # Safety
    ///
    /// That of `Nic::post_receives`. The queue pair is live.
    pub(super) unsafe fn post(
        &mut self,
        qp: *mut sys::ibv_qp,
        receives: impl Iterator<Item = Receive>,
    ) -> io::Result<()> {
        let requests = receives.map(|receive| {
            let request = sys::ibv_recv_wr {
                wr_id: receive.id,
                next: ptr::null_mut(),
                sg_list: ptr::null_mut(),
                num_sge: 1,
            };
            (request, Some(receive.buffer))
        });
        let first = self.build(requests, |request, piece, next| {
            (request.sg_list, request.next) = (piece, next);
        });
        // SAFETY: the caller's promise. The list is read only during the call.
        returned(unsafe { sys::ibv_post_recv(qp, first, &mut ptr::null_mut()) })
    }
}
