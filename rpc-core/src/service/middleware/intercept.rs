//! Interceptors, by themselves and as a layer's service.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::{self, Either, Ready};
use tower::Service;

use super::{CallResult, Next};
use crate::memory::Body;
use crate::sys::clock;
use crate::types::{Expiry, Request, Response, Status};

pub(super) type Interceptor = Arc<dyn Fn(Request<()>) -> Result<Request<()>, Status> + Send + Sync>;

/// In the order in which they run.
#[derive(Clone, Default)]
pub(crate) struct Interceptors(pub(super) Vec<Interceptor>);

impl Interceptors {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn apply(&self, request: Request<Body>) -> Result<Request<Body>, Status> {
        self.0.iter().try_fold(request, intercept)
    }
}

fn intercept(request: Request<Body>, interceptor: &Interceptor) -> Result<Request<Body>, Status> {
    let Request { context, message } = request;
    let (method, origin, before) = (context.method, context.origin.clone(), context.deadline());
    let head = Request {
        context,
        message: (),
    };
    // It may return a request of its own making, which stands for the same call.
    let mut context = interceptor(head).map_err(Status::never_ran)?.context;
    let after = match context.expiry {
        Expiry::After(timeout) => Some(clock::after(Instant::now(), timeout)),
        _ => None,
    };
    let deadline = before.into_iter().chain(after).min();
    context.expiry = deadline.map_or(Expiry::Never, Expiry::At);
    (context.method, context.origin) = (method, origin);
    Ok(Request { context, message })
}

#[derive(Clone)]
pub(super) struct Intercepted(pub(super) Interceptor, pub(super) Next);

impl Service<Request<Body>> for Intercepted {
    type Response = Response<Body>;
    type Error = Status;
    type Future = Either<<Next as Service<Request<Body>>>::Future, Ready<CallResult>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.1.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        match intercept(request, &self.0) {
            Ok(request) => Either::Left(self.1.call(request)),
            Err(status) => Either::Right(future::err(status)),
        }
    }
}
