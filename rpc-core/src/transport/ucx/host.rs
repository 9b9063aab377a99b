//! Undoes what UCX does to the program that it is loaded into.

use std::collections::HashSet;
use std::os::fd::RawFd;
use std::sync::{Mutex, OnceLock};

use super::sys;
use crate::sys::fork::Generation;
use crate::sys::lock;
use crate::types::Status;

/// UCX takes over SIGHUP and the signals of faults as it is loaded. This runs after that, and
/// before Rust's runtime, which reports stack overflows only if it finds SIGSEGV untouched.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = give_signals_back;

extern "C" fn give_signals_back() {
    let is_set = |name| std::env::var_os(name).is_some();
    if !is_set("UCX_DEBUG_SIGNO") {
        give_back(libc::SIGHUP);
    }
    if !is_set("UCX_HANDLE_ERRORS") && !is_set("UCX_ERROR_SIGNALS") {
        let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];
        faults.into_iter().for_each(give_back);
    }
}

fn give_back(signal: libc::c_int) {
    // SAFETY: zeroes are a valid action, which is only written to. UCX is ready, because a
    // library's constructors run before those of what links to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        // UCX complains of a signal that its configuration file has kept it from taking.
        if ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
            sys::ucs_debug_disable_signal(signal);
        }
    }
}

/// The process that has started UCX.
static STARTED: OnceLock<Generation> = OnceLock::new();

/// Whether UCX's state is a copy of a parent's. Its thread is then gone, its locks may be held, and
/// its event set, devices and segments are still the parent's, so nothing of it may be used or
/// freed.
pub(super) fn is_inherited() -> bool {
    STARTED.get().is_some_and(|by| by.is_inherited())
}

/// Comes before any other use of UCX, or of this transport's statics.
pub(super) fn claim() -> Result<(), Status> {
    STARTED.get_or_init(Generation::current);
    match is_inherited() {
        false => Ok(()),
        true => Err(Status::unavailable(
            "UCX cannot run in a process that was forked after its parent had used UCX; fork \
             before the first UCX connection, exec after the fork, or use another transport",
        )),
    }
}

/// The set-ups under way, and the descriptors that children could inherit before the first began.
static SET_UPS: Mutex<(usize, Option<HashSet<RawFd>>)> = Mutex::new((0, None));

/// Keeps from children the descriptors that appear while it lives. UCX opens all of its own without
/// `O_CLOEXEC`, some on another thread, and does not say which they are.
pub(super) struct NewDescriptors(());

impl NewDescriptors {
    pub(super) fn watch() -> Self {
        let (count, before) = &mut *lock(&SET_UPS);
        if *count == 0 {
            *before = inheritable();
        }
        *count += 1;
        Self(())
    }

    /// Marks those that have appeared so far.
    pub(super) fn close_on_exec(&self) {
        if let (_, Some(before)) = &*lock(&SET_UPS) {
            for fd in inheritable().unwrap_or_default().difference(before) {
                // SAFETY: this touches no memory, and fails if the descriptor has been closed.
                unsafe { libc::fcntl(*fd, libc::F_SETFD, libc::FD_CLOEXEC) };
            }
        }
    }
}

impl Drop for NewDescriptors {
    fn drop(&mut self) {
        if !is_inherited() {
            self.close_on_exec();
            lock(&SET_UPS).0 -= 1;
        }
    }
}

fn inheritable() -> Option<HashSet<RawFd>> {
    let entries = std::fs::read_dir("/proc/self/fd").ok()?;
    let open = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: as above.
    let flags = |fd| unsafe { libc::fcntl(fd, libc::F_GETFD) };
    Some(open.filter(|fd| flags(*fd) == 0).collect())
}
