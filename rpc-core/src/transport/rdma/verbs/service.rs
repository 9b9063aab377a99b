//! The thread that reads the events of rdma_cm and of the devices, and connects further lanes. Its
//! helpers register memory and destroy queue pairs. It sleeps when there is none of that to do.

use std::io;
use std::sync::{Mutex, mpsc};

use tokio::runtime::{Builder, Handle};

use super::cannot;
use crate::sys::deferred_drop::forbid_user_code;
use crate::sys::fork::PerProcess;
use crate::sys::lock;
use crate::types::Status;

const NAME: &str = "ringcall-rdma";

/// With two, one long registration holds up no other work.
const HELPERS: usize = 2;

/// Its runtime, which is started on first use and lasts as long as the process.
pub(crate) fn runtime() -> Result<Handle, Status> {
    static RUNTIME: PerProcess<Mutex<Option<Handle>>> = PerProcess::new(Mutex::default);
    let mut known = lock(&RUNTIME);
    if let Some(runtime) = &*known {
        return Ok(runtime.clone());
    }
    let runtime = start().map_err(cannot("start the thread for RDMA events"))?;
    Ok(known.insert(runtime).clone())
}

fn start() -> io::Result<Handle> {
    let (sender, started) = mpsc::channel();
    std::thread::Builder::new()
        .name(NAME.into())
        .spawn(move || {
            forbid_user_code();
            let mut builder = Builder::new_current_thread();
            builder.enable_all().max_blocking_threads(HELPERS);
            match (builder.thread_name(NAME).on_thread_start(forbid_user_code)).build() {
                Ok(runtime) => {
                    _ = sender.send(Ok(runtime.handle().clone()));
                    runtime.block_on(std::future::pending())
                }
                Err(error) => _ = sender.send(Err(error)),
            }
        })?;
    started.recv().map_err(io::Error::other)?
}
