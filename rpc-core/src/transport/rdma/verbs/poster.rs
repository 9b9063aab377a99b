//! Turns lists of work into calls to the driver.
//!
//! Sends go through `ibv_post_send`, which every driver has. Few have `ibv_wr_*`, and there
//! Broadcom's builds only one request of a batch right.

use std::{io, mem, ptr};

use super::sys::{self, ibv_access_flags as rights, ibv_send_flags as flags, returned};
use super::{BindInfo, Opcode, Receive, RemoteAddr, Sge, WorkRequest};
use crate::memory::Access;

fn send_flags(work: &WorkRequest) -> u32 {
    let flag = |on: bool, flag: flags| if on { flag.0 } else { 0 };
    flag(work.signalled, flags::IBV_SEND_SIGNALED)
        | flag(work.operation.is_inline(), flags::IBV_SEND_INLINE)
}

/// Drivers read a memory window's present key from its structure, and leave it to the user to keep
/// that up to date for a type 2 memory window. So this does.
///
/// # Safety
///
/// The memory window is live.
unsafe fn prepare_bind(binding: BindInfo) -> sys::bind_mw_t {
    let window: *mut sys::ibv_mw = ptr::with_exposed_provenance_mut(binding.window.handle);
    // SAFETY: the caller's promise. Only its queue pair's owner uses a memory window.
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

fn piece(sge: Option<Sge>) -> sys::ibv_sge {
    let sge = sge.unwrap_or(Sge::unregistered(ptr::null_mut()));
    sys::ibv_sge {
        addr: sge.start as u64,
        length: sge.len,
        lkey: sge.key,
    }
}

/// The request for `ibv_post_send`, but for its memory and its successor.
///
/// # Safety
///
/// The memory window of a bind is live.
unsafe fn request(work: &WorkRequest) -> sys::ibv_send_wr {
    use sys::ibv_wr_opcode as opcode;
    let mut request = sys::ibv_send_wr {
        wr_id: work.id,
        num_sge: work.operation.local().is_some().into(),
        send_flags: send_flags(work),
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
    request.opcode = match work.operation {
        Opcode::Send { .. } => opcode::IBV_WR_SEND,
        Opcode::Read { remote, .. } => {
            request.wr.rdma = rdma(remote);
            opcode::IBV_WR_RDMA_READ
        }
        Opcode::Write {
            remote, immediate, ..
        } => {
            request.wr.rdma = rdma(remote);
            request.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
            immediate.map_or(opcode::IBV_WR_RDMA_WRITE, |_| {
                opcode::IBV_WR_RDMA_WRITE_WITH_IMM
            })
        }
        Opcode::CompareSwap {
            remote,
            expected,
            new,
            ..
        } => {
            request.wr.atomic = atomic(remote, expected, new);
            opcode::IBV_WR_ATOMIC_CMP_AND_SWP
        }
        Opcode::FetchAdd { remote, amount, .. } => {
            request.wr.atomic = atomic(remote, amount, 0);
            opcode::IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Opcode::Bind(binding) => {
            // SAFETY: the caller's promise.
            request.bind_mw_tso_union.bind_mw = unsafe { prepare_bind(binding) };
            opcode::IBV_WR_BIND_MW
        }
        Opcode::Invalidate { key } => {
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
        requests: impl Iterator<Item = (R, Option<Sge>)>,
        link: impl Fn(&mut R, *mut sys::ibv_sge, *mut R),
    ) -> *mut R {
        self.0.clear();
        (self.0).extend(requests.map(|(request, sge)| (request, piece(sge))));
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
    /// That of `Nic::post`. The queue pair is live.
    pub(super) unsafe fn post(
        &mut self,
        qp: *mut sys::ibv_qp,
        work: &[WorkRequest],
    ) -> io::Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// What a request asks for: its id, opcode and flags, and the length of its memory.
    type Seen = Vec<(u64, sys::ibv_wr_opcode::Type, u32, Option<u32>)>;

    /// A driver's `post_send`, which notes each request in the queue pair's context.
    unsafe extern "C" fn note(
        qp: *mut sys::ibv_qp,
        mut next: *mut sys::ibv_send_wr,
        _bad: *mut *mut sys::ibv_send_wr,
    ) -> libc::c_int {
        // SAFETY: the context is the test's list, and the chain is valid during the call.
        unsafe {
            let seen = &mut *(*qp).qp_context.cast::<Seen>();
            while let Some(request) = next.as_ref() {
                let len = (request.num_sge == 1).then(|| (*request.sg_list).length);
                seen.push((request.wr_id, request.opcode, request.send_flags, len));
                next = request.next;
            }
        }
        0
    }

    #[test]
    fn a_batch_reaches_a_driver_that_has_only_ibv_post_send_whole_and_in_order() {
        use sys::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND};
        let sge = |len| Sge::unregistered(ptr::null_mut()).part(0, len);
        let remote = RemoteAddr { address: 8, key: 9 };
        let operations = [
            Opcode::Send {
                data: sge(40),
                inline: true,
            },
            Opcode::Write {
                data: sge(0),
                inline: false,
                remote,
                immediate: Some(1),
            },
            Opcode::Read {
                into: sge(5000),
                remote,
            },
        ];
        let work = (0..).zip(operations).map(|(id, operation)| WorkRequest {
            id,
            signalled: id == 2,
            operation,
        });
        let mut seen = Seen::new();
        // SAFETY: both structures are integers and pointers, and the driver touches no data.
        unsafe {
            let (mut context, mut qp): (sys::ibv_context, sys::ibv_qp) = mem::zeroed();
            context.ops.post_send = Some(note);
            (qp.context, qp.qp_context) = (&raw mut context, (&raw mut seen).cast());
            let mut chain = Chain::<sys::ibv_send_wr>::new();
            chain.post(&raw mut qp, &Vec::from_iter(work)).unwrap();
        }
        let expected = [
            (0, IBV_WR_SEND, flags::IBV_SEND_INLINE.0, Some(40)),
            (1, IBV_WR_RDMA_WRITE_WITH_IMM, 0, None),
            (2, IBV_WR_RDMA_READ, flags::IBV_SEND_SIGNALED.0, Some(5000)),
        ];
        assert_eq!(seen, expected);
    }
}
