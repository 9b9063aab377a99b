//! The bindings that the build script makes, and a few that are simpler to declare.

#![allow(
    dead_code,
    non_camel_case_types,
    non_upper_case_globals,
    unreachable_pub
)]
#![allow(clippy::undocumented_unsafe_blocks, clippy::upper_case_acronyms)]

use std::ffi::{c_char, c_int, c_uint, c_void};

include!(concat!(env!("OUT_DIR"), "/ucx.rs"));

/// A `va_list` parameter, which the 64-bit ABIs that UCX supports all pass as one pointer.
pub type Arguments = *mut c_void;

/// Takes a message's file, line, function, level, component, format and arguments, and returns
/// whether the next handler gets it too.
pub type LogHandler = unsafe extern "C" fn(
    *const c_char,
    c_uint,
    *const c_char,
    ucs_log_level_t,
    *const c_void,
    *const c_char,
    Arguments,
) -> c_uint;

/// Has `ucp_config_print` show each setting, and nothing else.
pub const PRINT_CONFIG: c_uint = 1;

unsafe extern "C" {
    /// The first field of UCX's options: the last level that it logs.
    #[link_name = "ucs_global_opts"]
    pub static mut ucs_log_level: ucs_log_level_t;

    pub fn ucp_config_print(
        config: *const ucp_config_t,
        stream: *mut libc::FILE,
        title: *const c_char,
        flags: c_uint,
    );
    pub fn ucs_log_push_handler(handler: LogHandler);
    pub fn ucs_debug_disable_signal(signal: c_int);
    pub fn vsnprintf(text: *mut c_char, len: usize, format: *const c_char, _: Arguments) -> c_int;
}
