//! A method's code, in a box that has room for one call and is used again for the next.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use crate::memory::Body;
use crate::service::middleware::CallResult;
use crate::types::{MetadataMap, Request, Status, deadline};

pub(super) type Boxed = Pin<Box<dyn Handler>>;

/// Makes a method's handlers, each with no call in it.
pub(super) type Factory = Arc<dyn Fn() -> Boxed + Send + Sync>;

/// The future of the call that was last started. After a panic it is not used again.
pub(super) trait Handler: Future<Output = CallResult> + Send {
    fn start(self: Pin<&mut Self>, request: Request<Body>);
}

pin_project_lite::pin_project! {
    struct Typed<S, H, F> {
        service: Arc<S>,
        code: H,
        #[pin]
        call: Option<F>,
    }
}

pub(super) fn typed<S, H, F>(service: Arc<S>, code: H) -> Factory
where
    S: Send + Sync + 'static,
    H: Fn(Arc<S>, Request<Body>) -> F + Copy + Send + Sync + 'static,
    F: Future<Output = CallResult> + Send + 'static,
{
    Arc::new(move || {
        Box::pin(Typed {
            service: service.clone(),
            code,
            call: None,
        })
    })
}

impl<S, H, F> Handler for Typed<S, H, F>
where
    S: Send + Sync,
    H: Fn(Arc<S>, Request<Body>) -> F + Send,
    F: Future<Output = CallResult> + Send,
{
    fn start(self: Pin<&mut Self>, request: Request<Body>) {
        let mut this = self.project();
        this.call
            .set(Some((this.code)(this.service.clone(), request)));
    }
}

impl<S, H, F: Future> Future for Typed<S, H, F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut call = self.project().call;
        let started = call.as_mut().as_pin_mut().expect("a call has been started");
        let poll = started.poll(cx);
        if poll.is_ready() {
            call.set(None);
        }
        poll
    }
}

/// What a handler's response comes to.
pub(super) type Replies = Result<(MetadataMap, Body), Status>;

/// Polls a handler, and drops its response's extensions, which may run the user's code too.
#[inline(always)]
pub(super) fn poll_replies(handler: &mut Boxed, cx: &mut Context<'_>) -> Poll<Replies> {
    (handler.as_mut().poll(cx)).map_ok(|response| (response.metadata, response.message))
}

/// Runs a handler's code under its deadline, and turns a panic into the failure of its call.
#[inline(always)]
pub(super) fn guarded<T>(deadline: Option<Instant>, code: impl FnOnce() -> T) -> Result<T, Status> {
    catch_unwind(AssertUnwindSafe(|| deadline::scope(deadline, code))).map_err(|_| panicked())
}

pub(super) fn panicked() -> Status {
    Status::internal("the handler panicked; the server's log has the cause")
}
