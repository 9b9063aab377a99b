//! What UCX has to say. It returns bare codes, and gives the cause only in its log, which it would
//! print to the program's standard output.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::sync::{LazyLock, Once};
use std::{panic, ptr, slice};

use super::sys;
use crate::sys::deferred_drop::run_user_code;
use crate::types::Status;

thread_local! {
    /// The warnings and errors of this thread, while [`overhear`] runs.
    static HEARD: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// The last level that the user wants in UCX's own log.
static PRINTED: LazyLock<sys::ucs_log_level_t> = LazyLock::new(|| {
    let names = ["UCX_LOG_LEVEL", "UCX_LOG_FILE"];
    match names.iter().any(|name| std::env::var_os(name).is_some()) {
        // SAFETY: it is a plain integer, which UCX sets as it is loaded.
        true => unsafe { sys::ucs_log_level },
        false => sys::UCS_LOG_LEVEL_FATAL,
    }
});

/// Has UCX's warnings and errors come here, whatever level the user has chosen.
fn install() {
    LazyLock::force(&PRINTED);
    // SAFETY: the handler has the signature that UCX expects, and lives for ever. The level is a
    // plain integer, which UCX reads before each message.
    unsafe {
        sys::ucs_log_push_handler(on_message);
        sys::ucs_log_level = sys::UCS_LOG_LEVEL_WARN.max(sys::ucs_log_level);
    }
}

/// Runs `call`, and returns the warnings and errors that UCX logged in it.
pub(super) fn overhear<T>(call: impl FnOnce() -> T) -> (T, Vec<String>) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(install);
    HEARD.set(Some(Vec::new()));
    (call(), HEARD.take().unwrap_or_default())
}

/// Makes a call of the set-up. If it fails, the error holds what UCX logged.
pub(super) fn attempt(what: &str, call: impl FnOnce() -> sys::ucs_status_t) -> Result<(), Status> {
    match overhear(call) {
        (sys::UCS_OK, _) => Ok(()),
        (code, heard) => Err(failure(what, code, &heard)),
    }
}

/// What `print` writes to the stream, which it must leave open.
pub(super) fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut text, mut len) = (ptr::null_mut(), 0);
    // SAFETY: closing the stream leaves null or `len` bytes at `text`, for the caller to free.
    unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if !stream.is_null() {
            print(stream);
            libc::fclose(stream);
        }
        if text.is_null() {
            return String::new();
        }
        let copy = String::from_utf8_lossy(slice::from_raw_parts(text.cast(), len)).into();
        libc::free(text.cast());
        copy
    }
}

#[cold]
pub(super) fn failure(what: &str, code: sys::ucs_status_t, heard: &[String]) -> Status {
    // SAFETY: it returns a static string for any code.
    let code = unsafe { CStr::from_ptr(sys::ucs_status_string(code)) }.to_string_lossy();
    Status::unavailable(match heard {
        [] => format!("UCX cannot {what}: {code}"),
        _ => format!("UCX cannot {what}: {code}: {}", heard.join("; ")),
    })
}

unsafe extern "C" fn on_message(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: sys::Arguments,
) -> c_uint {
    if !(sys::UCS_LOG_LEVEL_ERROR..=sys::UCS_LOG_LEVEL_WARN).contains(&level) {
        return true.into();
    }
    let mut text = [0u8; 1024];
    // SAFETY: UCX gives each handler a fresh list that matches the format.
    unsafe { sys::vsnprintf(text.as_mut_ptr().cast(), text.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    // It may quote a peer.
    let text = text.to_string_lossy().replace(char::is_control, " ");
    // Each worker says this of the presets for lanes that it does not have.
    if text.starts_with("invalid configuration") {
        return false.into();
    }
    // UCX also logs as the program exits, when a subscriber's thread-locals may be gone.
    let _ = HEARD.try_with(|heard| {
        let line = text.clone();
        // A subscriber's panic cannot unwind through UCX, and would abort the process.
        let _ = panic::catch_unwind(|| run_user_code(move || tracing::warn!("UCX: {line}")));
        heard.borrow_mut().as_mut().map(|heard| heard.push(text))
    });
    (level <= *PRINTED).into()
}

#[cfg(test)]
mod tests {
    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Metadata, Subscriber};

    use super::*;

    struct Panics;

    impl Subscriber for Panics {
        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }
        fn event(&self, _: &Event<'_>) {
            panic!("the log is closed");
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    #[test]
    fn a_subscriber_that_panics_inside_ucx_does_not_end_the_process() {
        // SAFETY: the configuration is used only between its making and its release.
        let set_badly = || unsafe {
            let mut config = ptr::null_mut();
            assert_eq!(
                sys::ucp_config_read(ptr::null(), ptr::null(), &mut config),
                sys::UCS_OK
            );
            let code = sys::ucp_config_modify(config, c"RNDV_THRESH".as_ptr(), c"plenty".as_ptr());
            sys::ucp_config_release(config);
            code
        };
        let result = tracing::subscriber::with_default(Panics, || attempt("set", set_badly));
        assert!(result.unwrap_err().message().contains("plenty"));
    }
}
