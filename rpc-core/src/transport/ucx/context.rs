//! The UCP context and the registered pool that a process's connections share.

use std::ffi::{CStr, CString};
use std::sync::Mutex;
use std::{ptr, slice};

use super::{log, sys};
use crate::buffer::{Pool, Slab};
use crate::status::Status;
use crate::timer::lock;

/// The most that the pool maps.
const POOL_LIMIT: usize = 1 << 30;

/// A setting and its value, unless a variable of the user's sets it. A lane's settings also go by
/// longer names, so one counts whose name ends like the part after the slash.
type Preset = (&'static str, &'static CStr);

const PRESETS: [Preset; 9] = [
    // Without this, an endpoint that handles its peer's failure gets no shared-memory lane.
    ("MM_/ERROR_HANDLING", c"y"),
    // Otherwise a peer that does not answer blocks the thread that connects to it.
    ("/CONN_NB", c"y"),
    // A connection has its own heartbeats. UCX's take a lane on which 1.13 aborts the process if
    // an endpoint is closed before it is connected.
    ("/KEEPALIVE_INTERVAL", c"inf"),
    // The endpoints find each other during the hello, and not in the first large call.
    ("/RESOLVE_REMOTE_EP_ID", c"y"),
    // On TCP lanes a rendezvous goes in segments of this size, with a system call or two each.
    ("/RX_SEG_SIZE", c"256k"),
    // UCX sizes a worker for thousands of peers.
    ("MM_/RX_BUFS_GROW", c"128"),
    ("IB_/RX_QUEUE_LEN", c"128"),
    ("IB_/RX_BUFS_GROW", c"160"),
    ("IB_/TX_BUFS_GROW", c"64"),
];

/// A worker listens on every device that it may use, which a loopback connection has no need of.
const LOOPBACK: Preset = ("/NET_DEVICES", c"lo");

/// It is never cleaned up, since buffers that are registered with it may live as long as the process.
#[derive(Clone, Copy)]
struct Handle(sys::ucp_context_h);

// SAFETY: the context is made with `mt_workers_shared`, so it locks itself.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub(super) struct Context {
    handle: Handle,
    pub(super) pool: Pool,
}

impl Context {
    /// The context for connections over loopback, or that for the others. A failure is not kept.
    pub(super) fn get(loopback: bool) -> Result<&'static Self, Status> {
        static CONTEXTS: Mutex<[Option<&Context>; 2]> = Mutex::new([None; 2]);
        let known = &mut lock(&CONTEXTS)[usize::from(loopback)];
        if let Some(context) = *known {
            return Ok(context);
        }
        let handle = Config::read(loopback)?.start()?;
        let pool = Pool::private(POOL_LIMIT, None, move |slab| {
            handle.register(slab).map(drop)
        });
        Ok(known.insert(Box::leak(Box::new(Self { handle, pool }))))
    }

    pub(super) fn as_ptr(&self) -> sys::ucp_context_h {
        self.handle.0
    }

    /// Registers `len` bytes by themselves.
    ///
    /// # Safety
    ///
    /// They stay mapped until the registration is dropped.
    pub(super) unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
    ) -> Result<Registration, Status> {
        // SAFETY: the caller's promise.
        unsafe { self.handle.map(start, len) }
    }

    /// The registration that covers `bytes`, if they lie in a pool that can be registered. It is
    /// good for as long as the caller holds them.
    pub(super) fn locate(&self, bytes: *const [u8]) -> Option<sys::ucp_mem_h> {
        self.handle.register(&Slab::of(bytes)?.0).ok()
    }
}

struct Config(*mut sys::ucp_config_t);

impl Config {
    fn read(loopback: bool) -> Result<Self, Status> {
        let mut config = ptr::null_mut();
        // SAFETY: the prefix and the file are optional.
        log::attempt("read its settings", || unsafe {
            sys::ucp_config_read(ptr::null(), ptr::null(), &mut config)
        })?;
        let config = Self(config);
        let variables = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let variables: Vec<_> = variables.filter(|name| name.starts_with("UCX_")).collect();
        for (name, value) in PRESETS.into_iter().chain(loopback.then_some(LOOPBACK)) {
            let (prefix, end) = name.split_once('/').expect("each has a slash");
            if !variables.iter().any(|variable| variable.ends_with(end)) {
                let name = CString::new([prefix, end].concat()).expect("it has no zero");
                // SAFETY: the configuration is live, and copies the strings.
                log::attempt("change a setting", || unsafe {
                    sys::ucp_config_modify(config.0, name.as_ptr(), value.as_ptr())
                })?;
            }
        }
        Ok(config)
    }

    fn start(&self) -> Result<Handle, Status> {
        // UCX would patch libc's `munmap` under running threads in order to cache registrations,
        // and would still miss the pools' direct system calls. Pools keep their own instead.
        // SAFETY: it is a plain integer, which UCX reads when it makes a cache.
        unsafe { sys::ucm_global_opts.enable_events = 0 };
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES
                | sys::UCP_PARAM_FIELD_NAME
                | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
                .into(),
            features: (sys::UCP_FEATURE_AM
                | sys::UCP_FEATURE_RMA
                | sys::UCP_FEATURE_AMO64
                | sys::UCP_FEATURE_WAKEUP)
                .into(),
            name: c"ringcall".as_ptr(),
            // Each connection has a worker of its own.
            estimated_num_eps: 1,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        let mut context = ptr::null_mut();
        // SAFETY: the mask names only fields that are set.
        let (code, heard) = log::overhear(|| unsafe {
            sys::ucp_init_version(major, minor, &params, self.0, &mut context)
        });
        if code != sys::UCS_OK {
            return Err(log::failure("start", code, &heard));
        }
        // UCX only warns of a missing device or transport, and would quietly use a slower one.
        if let Some(missing) = heard.iter().find(|line| line.contains(" not available")) {
            // SAFETY: nothing has used the context.
            unsafe { sys::ucp_cleanup(context) };
            return Err(Status::unavailable(format!(
                "UCX lacks what UCX_NET_DEVICES or UCX_TLS names: {missing}; to go on without it, \
                 set UCX_WARN_INVALID_CONFIG=n"
            )));
        }
        Ok(Handle(context))
    }
}

impl Drop for Config {
    fn drop(&mut self) {
        // SAFETY: it is live, and a context keeps no pointer into it.
        unsafe { sys::ucp_config_release(self.0) }
    }
}

impl Handle {
    /// Registers a slab of any pool, once, for as long as the slab lives.
    fn register(self, slab: &Slab) -> Result<sys::ucp_mem_h, Status> {
        // SAFETY: a slab drops what is kept with it before it unmaps its pages.
        let map = || unsafe { self.map(slab.as_ptr(), slab.len()) };
        Ok(slab.registration(self.0.addr(), map)?.1)
    }

    unsafe fn map(self, start: *mut u8, len: usize) -> Result<Registration, Status> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH)
                .into(),
            address: start.cast(),
            length: len,
            ..Default::default()
        };
        let mut memory = ptr::null_mut();
        // SAFETY: the caller keeps the memory.
        let map = || unsafe { sys::ucp_mem_map(self.0, &params, &mut memory) };
        log::attempt("register memory", map).map_err(|error| {
            Status::resource_exhausted(format!(
                "{}; it needs {len} more bytes under the memlock limit (`ulimit -l`)",
                error.message()
            ))
        })?;
        Ok(Registration(self, memory))
    }
}

pub(super) struct Registration(Handle, sys::ucp_mem_h);

impl Registration {
    pub(super) fn as_ptr(&self) -> sys::ucp_mem_h {
        self.1
    }

    /// What the peer needs in order to reach the memory.
    pub(super) fn key(&self) -> Result<Vec<u8>, Status> {
        let (mut packed, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the handle is live.
        log::attempt("make a key", || unsafe {
            sys::ucp_rkey_pack(self.0.0, self.1, &mut packed, &mut len)
        })?;
        // SAFETY: packing has allocated that many bytes, which are copied before their release.
        unsafe {
            let key = slice::from_raw_parts(packed.cast(), len).into();
            sys::ucp_rkey_buffer_release(packed);
            Ok(key)
        }
    }
}

// SAFETY: a memory handle does not change, and its context locks itself.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: whoever uses the handle keeps this, or a buffer of the slab that does.
        unsafe { sys::ucp_mem_unmap(self.0.0, self.1) };
    }
}
