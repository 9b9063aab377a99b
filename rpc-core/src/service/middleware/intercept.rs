//! Interceptors, by themselves and as a layer's service.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::{self, Either, Ready};
use tower::Service;

use super::{CallResult, Next};
use crate::memory::Body;
use crate::sys::clock;
use crate::types::{self, Expiry, Request, Response, Status};

pub(super) type Interceptor = Arc<dyn Fn(Request<()>) -> Result<Request<()>, Status> + Send + Sync>;

/// In the order in which they run.
#[derive(Clone, Default)]
pub(crate) struct Interceptors(pub(super) Vec<Interceptor>);

impl Interceptors {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn prepend(&mut self, first: &Self) {
        self.0.splice(..0, first.0.iter().cloned());
    }

    #[inline]
    pub(crate) fn apply(&self, context: &mut types::Context) -> Result<(), Status> {
        (self.0.iter()).try_for_each(|interceptor| intercept(context, interceptor))
    }
}

fn intercept(context: &mut types::Context, interceptor: &Interceptor) -> Result<(), Status> {
    let head = Request {
        context: types::Context {
            metadata: std::mem::take(&mut context.metadata),
            extensions: std::mem::take(&mut context.extensions),
            origin: context.origin.clone(),
            ..*context
        },
        message: (),
    };
    // It may return a request of its own making, which stands for the same call.
    let mut returned = interceptor(head);
    let changed = match &mut returned {
        Ok(request) => &mut request.context,
        Err(_) => return returned.map(drop).map_err(Status::never_ran),
    };
    std::mem::swap(&mut context.metadata, &mut changed.metadata);
    std::mem::swap(&mut context.extensions, &mut changed.extensions);
    if let Expiry::After(nanos) = changed.expiry {
        let own = clock::after(context.clock.now(), Duration::from_nanos(nanos));
        context.expiry = Expiry::At(context.deadline().map_or(own, |before| before.min(own)));
    }
    Ok(())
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

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        match intercept(&mut request.context, &self.0) {
            Ok(()) => Either::Left(self.1.call(request)),
            Err(status) => Either::Right(future::err(status)),
        }
    }
}
