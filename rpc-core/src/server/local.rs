//! Services whose state and handlers are not `Send`.
//!
//! They are routed and dispatched like any other. What is not `Send` is wrapped, and is touched only
//! after a check that this is the thread which added it.

use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use futures_util::future::{Either, ready};
use send_wrapper::SendWrapper;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::Routes;
use crate::memory::Body;
use crate::types::{Method, Request, Response, Status};

/// Another thread cannot reach the value, and leaks it rather than drop it.
struct Confined<T>(Option<SendWrapper<T>>);

impl<T> Confined<T> {
    fn get(&self) -> Option<&T> {
        self.0.as_ref().filter(|it| it.valid()).map(|it| &**it)
    }
}

impl<T> Drop for Confined<T> {
    fn drop(&mut self) {
        std::mem::forget(self.0.take_if(|it| !it.valid()));
    }
}

impl Routes {
    /// The same as [`add`](Self::add), for a service that stays on this thread. The server must be
    /// bound and served here, on a current-thread runtime.
    pub fn add_local<S: 'static, F>(
        &mut self,
        method: &'static Method,
        service: &Rc<S>,
        handler: fn(Rc<S>, Request<Body>) -> F,
    ) where
        F: Future<Output = Result<Response<Body>, Status>> + 'static,
    {
        self.local.push((method, thread::current().id()));
        let service = Confined(Some(SendWrapper::new(service.clone())));
        let way = Arc::new((service, handler, method));
        self.add(method, &way, |way, request| match way.0.get() {
            // Another thread leaks the box. Freeing a pinned future without dropping it is unsound.
            Some(service) => {
                Either::Left(SendWrapper::new(Box::pin(way.1(service.clone(), request))))
            }
            None => Either::Right(ready(Err(misplaced(way.2)))),
        });
    }

    /// Fails unless the local services can run where the server is being set up.
    pub(super) fn check_local(&self) -> Result<(), Status> {
        let flavor = Handle::try_current().map(|runtime| runtime.runtime_flavor());
        let is_single = flavor.is_ok_and(|flavor| flavor == RuntimeFlavor::CurrentThread);
        let mut local = self.local.iter();
        let stray = local.find(|(_, thread)| !is_single || *thread != thread::current().id());
        stray.map_or(Ok(()), |(method, _)| Err(misplaced(method)))
    }
}

#[cold]
fn misplaced(method: &Method) -> Status {
    Status::failed_precondition(format!(
        "{} is a local service: add it, bind and serve on one thread, on a current-thread runtime",
        method.service()
    ))
}
