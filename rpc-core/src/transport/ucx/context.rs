//! The UCP context and the registered pool that a process's connections share.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use super::host::NewDescriptors;
use super::{devices, host, log, sys};
use crate::memory::{Pool, Slab};
use crate::sys::lock;
use crate::types::Status;

/// The most that the pool maps.
const POOL_LIMIT: usize = 1 << 30;

/// A setting and its value, unless a variable of the user's sets it. A lane's settings also go by
/// longer names, so one counts whose name ends like the part after the slash.
type Preset = (&'static str, &'static str);

const PRESETS: [Preset; 11] = [
    // Without this, an endpoint that handles its peer's failure gets no shared-memory lane.
    ("MM_/ERROR_HANDLING", "y"),
    // Otherwise a peer that does not answer blocks the thread that connects to it.
    // UCX 1.13 knows a lane's own settings only without their prefix, and 1.18 only with it.
    ("/CONN_NB", "y"),
    ("TCP_/CONN_NB", "y"),
    // A connection has its own heartbeats. UCX's take a lane on which 1.13 aborts the process if
    // an endpoint is closed before it is connected.
    ("/KEEPALIVE_INTERVAL", "inf"),
    // The endpoints find each other during the hello, and not in the first large call.
    ("/RESOLVE_REMOTE_EP_ID", "y"),
    // On TCP lanes a rendezvous goes in segments of this size, with a system call or two each.
    ("/RX_SEG_SIZE", "256k"),
    ("TCP_/RX_SEG_SIZE", "256k"),
    // UCX sizes a worker for thousands of peers.
    ("MM_/RX_BUFS_GROW", "128"),
    ("IB_/RX_QUEUE_LEN", "128"),
    ("IB_/RX_BUFS_GROW", "160"),
    ("IB_/TX_BUFS_GROW", "64"),
];

/// It is never cleaned up, since buffers that are registered with it may live as long as the
/// process.
#[derive(Clone, Copy)]
struct Handle(sys::ucp_context_h);

// SAFETY: the context is made with `mt_workers_shared`, so it locks itself.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub(super) struct Context {
    handle: Handle,
    pub(super) pool: Pool,
    /// Gets and puts take the lanes of large messages, as they do by default from UCX 1.16.
    pub(super) has_new_protocols: bool,
}

impl Context {
    /// The context for these network devices, or for those that the user has chosen instead. A
    /// failure is not kept.
    pub(super) fn get(devices: &str) -> Result<&'static Self, Status> {
        static CONTEXTS: Mutex<BTreeMap<Option<String>, &Context>> = Mutex::new(BTreeMap::new());
        let devices = (!has_variable("NET_DEVICES")).then(|| devices.to_owned());
        let mut known = lock(&CONTEXTS);
        if let Some(context) = known.get(&devices) {
            return Ok(context);
        }
        let _descriptors = NewDescriptors::watch();
        let config = Config::read(devices.as_deref())?;
        let handle = config.start()?;
        let pool = Pool::private(POOL_LIMIT, None, move |slab| {
            handle.register(slab).map(drop)
        });
        let context = Box::leak(Box::new(Self {
            handle,
            pool,
            has_new_protocols: config.get("PROTO_ENABLE").is_some_and(|on| on == "y"),
        }));
        Ok(known.entry(devices).or_insert(context))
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

    /// The registration that covers `bytes`, if they lie in a pool that can be registered. The
    /// caller holds them for as long as it holds that.
    pub(super) fn locate(&self, bytes: *const [u8]) -> Option<Arc<Registration>> {
        self.handle.register(&Slab::of(bytes)?.0).ok()
    }
}

fn has_variable(end: &str) -> bool {
    let mut names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.any(|name| name.starts_with("UCX_") && name.ends_with(end))
}

struct Config {
    settings: *mut sys::ucp_config_t,
    /// The network devices are not the user's choice, so UCX may do without some of them.
    own_devices: bool,
}

impl Config {
    fn read(devices: Option<&str>) -> Result<Self, Status> {
        let mut settings = ptr::null_mut();
        // SAFETY: the prefix and the file are optional.
        log::attempt("read its settings", || unsafe {
            sys::ucp_config_read(ptr::null(), ptr::null(), &mut settings)
        })?;
        let mut config = Self {
            settings,
            own_devices: false,
        };
        // Newer releases refuse the name of a setting that they lack, which then needs no change.
        for (name, value) in PRESETS {
            let (prefix, end) = name.split_once('/').expect("each has a slash");
            if !has_variable(end) {
                let _ = config.set(&[prefix, end].concat(), value);
            }
        }
        // Regions rest on the next two, so no variable changes them. With no cache, 1.13 and 1.14
        // would give out one lasting key to the whole address space.
        for name in ["REG_METHODS", "IB_REG_METHODS"] {
            let _ = config.set(name, "direct");
        }
        // Newer releases might otherwise send a small get or put as a message with a bare address.
        let _ = config.set("PREFER_OFFLOAD", "y");
        // A configuration file may have narrowed the devices further.
        if let Some(devices) = devices
            && (devices == devices::LOOPBACK
                || config.get("NET_DEVICES").is_none_or(|list| list == "all"))
        {
            config.set("NET_DEVICES", devices)?;
            config.own_devices = true;
        }
        Ok(config)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Status> {
        let [name, value] = [name, value].map(|text| CString::new(text).expect("it has no zero"));
        // SAFETY: the configuration is live, and copies the strings.
        log::attempt(&format!("set {name:?}"), || unsafe {
            sys::ucp_config_modify(self.settings, name.as_ptr(), value.as_ptr())
        })
    }

    /// The value of a setting that is not a lane's own.
    fn get(&self, name: &str) -> Option<String> {
        // SAFETY: the configuration and the stream are live.
        let text = log::printed(|stream| unsafe {
            sys::ucp_config_print(self.settings, stream, c"".as_ptr(), sys::PRINT_CONFIG)
        });
        let start = format!("UCX_{name}=");
        text.lines()
            .find_map(|line| Some(line.strip_prefix(&start)?.into()))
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
                | sys::UCP_FEATURE_WAKEUP
                // No tag is sent, but only with this does UCX pass over lanes that have no events.
                | sys::UCP_FEATURE_TAG)
                .into(),
            name: c"ringcall".as_ptr(),
            // Each peer has a worker of its own.
            estimated_num_eps: 1,
            mt_workers_shared: 1,
            ..Default::default()
        };
        let (major, minor) = (sys::UCP_API_MAJOR, sys::UCP_API_MINOR);
        let mut context = ptr::null_mut();
        // SAFETY: the mask names only fields that are set.
        let (code, heard) = log::overhear(|| unsafe {
            sys::ucp_init_version(major, minor, &params, self.settings, &mut context)
        });
        if code != sys::UCS_OK {
            return Err(log::failure("start", code, &heard));
        }
        // UCX only warns of a missing device or transport, and would quietly use a slower one.
        let is_own = |line: &str| self.own_devices && line.starts_with("network device");
        let mut missing = heard.iter().filter(|line| line.contains(" not available"));
        if let Some(missing) = missing.find(|line| !is_own(line)) {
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
        unsafe { sys::ucp_config_release(self.settings) }
    }
}

impl Handle {
    /// Registers a slab of any pool, once.
    fn register(self, slab: &Slab) -> Result<Arc<Registration>, Status> {
        // SAFETY: a slab drops what is kept with it before it unmaps its pages.
        let map = || unsafe { self.map(slab.as_ptr(), slab.len()) };
        slab.lease(self.0.addr(), map)
    }

    unsafe fn map(self, start: *mut u8, len: usize) -> Result<Registration, Status> {
        let params = sys::ucp_mem_map_params_t {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
                .into(),
            address: start.cast(),
            length: len,
            memory_type: sys::UCS_MEMORY_TYPE_HOST,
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
        if host::is_inherited() {
            return;
        }
        // SAFETY: whoever uses the handle keeps this.
        unsafe { sys::ucp_mem_unmap(self.0.0, self.1) };
    }
}
