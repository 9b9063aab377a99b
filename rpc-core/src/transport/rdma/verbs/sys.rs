//! The one file that knows which binding is in use.

use std::ffi::CStr;
use std::io;
use std::mem::{self, offset_of};
use std::ptr::{self, NonNull};

use libc::{c_char, c_int};
#[cfg(feature = "rdma-dlopen")]
pub(crate) use rdma_mummy_sys::*;
#[cfg(not(feature = "rdma-dlopen"))]
pub(crate) use rdma_sys::*;

use crate::sys::fork::Generation;

// From an unnamed enum in rdma_cma.h, which neither binding exports.
pub(super) const OPTION_LEVEL_ID: c_int = 0;
pub(super) const OPTION_TOS: c_int = 0;
pub(super) const OPTION_ACK_TIMEOUT: c_int = 3;

// From verbs.h.
pub(super) const LINK_LAYER_ETHERNET: u8 = 2;
pub(super) const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

/// The size that a value of `ibv_mtu` stands for.
pub(super) fn mtu_bytes(mtu: ibv_mtu::Type) -> u32 {
    128 << mtu.min(ibv_mtu::IBV_MTU_4096)
}

/// Whether the first call into the libraries failed because they could not be loaded.
pub(super) fn libraries_are_missing(error: &io::Error) -> bool {
    cfg!(feature = "rdma-dlopen") && error.raw_os_error() == Some(libc::EOPNOTSUPP)
}

/// One of a driver's extended calls, if it has it. On a 64-bit host rdma-sys never finds them.
///
/// A context whose `abi_compat` is all ones is the last field of a `verbs_context`, which grows at
/// the front and whose size is in `sz`.
macro_rules! extended {
    ($context:ident.$call:ident) => {{
        let outer = $context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let outer = outer.cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $call);
        match (*$context).abi_compat.addr() == usize::MAX && (*outer).sz >= needed {
            true => (*outer).$call,
            false => None,
        }
    }};
}

/// `ibv_query_device_ex`.
///
/// # Safety
///
/// The context is open.
pub(super) unsafe fn query_device(context: *mut ibv_context) -> io::Result<ibv_device_attr_ex> {
    // SAFETY: the caller's promise, and the attributes are plain integers.
    unsafe {
        let mut attributes: ibv_device_attr_ex = mem::zeroed();
        let size = size_of_val(&attributes);
        let mut code = match extended!(context.query_device_ex) {
            Some(query) => query(context, ptr::null(), &mut attributes, size),
            None => libc::EOPNOTSUPP,
        };
        if code == libc::EOPNOTSUPP || code == libc::ENOSYS {
            code = ibv_query_device(context, &mut attributes.orig_attr);
        }
        returned(code).map(|()| attributes)
    }
}

/// `ibv_query_port`, which the bindings name differently.
///
/// # Safety
///
/// The context is open.
pub(super) unsafe fn query_port(context: *mut ibv_context, port: u8) -> io::Result<ibv_port_attr> {
    #[cfg(not(feature = "rdma-dlopen"))]
    use ___ibv_query_port as ibv_query_port;
    // SAFETY: the caller's promise, and the attributes are plain integers.
    unsafe {
        let mut attributes = mem::zeroed();
        returned(ibv_query_port(context, port, &mut attributes)).map(|()| attributes)
    }
}

/// `ibv_create_qp_ex`. It returns null, with `errno` set, if it fails.
///
/// # Safety
///
/// The context is open, and what the attributes name is live and belongs to it.
pub(super) unsafe fn create_queue_pair(
    context: *mut ibv_context,
    attributes: &mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the caller's promise. The plain attributes are the start of the extended ones.
    unsafe {
        if attributes.comp_mask == ibv_qp_init_attr_mask::IBV_QP_INIT_ATTR_PD.0 {
            return ibv_create_qp(attributes.pd, ptr::from_mut(attributes).cast());
        }
        let Some(create) = extended!(context.create_qp_ex) else {
            *libc::__errno_location() = libc::EOPNOTSUPP;
            return ptr::null_mut();
        };
        create(context, attributes)
    }
}

/// The result of a call that returns an error number, or -1 with `errno` set.
pub(super) fn returned(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.abs())),
    }
}

/// The result of a call that returns null with `errno` set.
pub(super) fn created<T>(pointer: *mut T) -> io::Result<Handle<T>> {
    NonNull::new(pointer)
        .map(|pointer| Handle(pointer, Generation::current()))
        .ok_or_else(io::Error::last_os_error)
}

/// A pointer to an object of the libraries.
pub(super) struct Handle<T>(NonNull<T>, Generation);

// SAFETY: libibverbs and librdmacm are thread-safe, and tie no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub(super) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }

    /// The pointer to free, unless this is a forked child, which would free its parent's object.
    pub(super) fn own(&self) -> Option<*mut T> {
        (!self.1.is_inherited()).then(|| self.get())
    }
}

/// Copies a name out of the libraries.
///
/// # Safety
///
/// The pointer is null or a C string.
pub(super) unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return "unknown".into();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}
