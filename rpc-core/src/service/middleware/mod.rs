//! What interceptors and tower layers are built from. docs/middleware.md is their manual.
//!
//! On both sides a layer wraps [`Next`], a tower service from `Request<Body>` to `Response<Body>`.
//!
//! ```
//! use ringcall::middleware::{Next, on_end};
//! use ringcall::{Body, Request, Server};
//! use tower::layer::layer_fn;
//! use tower::{ServiceExt, service_fn};
//!
//! let log = layer_fn(|next: Next| {
//!     service_fn(move |request: Request<Body>| {
//!         let mut next = next.clone();
//!         async move {
//!             let method = request.context().method();
//!             let report = move |status: &_| println!("{method:?}: {status}");
//!             on_end(next.ready().await?, request, report).await
//!         }
//!     })
//! });
//! let builder = Server::builder().layer(log);
//! ```

mod end;
mod intercept;
mod options;
mod stack;

use std::task::{Context, Poll};

pub use end::on_end;
pub(crate) use end::{abandoned, watched};
use futures_util::future::BoxFuture;
pub(crate) use intercept::Interceptors;
#[doc(hidden)]
pub use options::Options;
pub use options::{GrpcMethod, Interceptor};
pub(crate) use stack::{Stack, middleware_setters};
#[doc(no_inline)]
pub use tower::Layer;
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt};

use crate::memory::Body;
use crate::types::{Method, Request, Response, Status};

pub(crate) type CallResult = Result<Response<Body>, Status>;

/// The rest of a call's way: the layers that were added later, and then the connection on a
/// client, or the handler on a server.
#[derive(Clone, Debug)]
pub struct Next(BoxCloneSyncService<Request<Body>, Response<Body>, Status>);

/// A tower service that a layer may make of [`Next`]. Every service of that shape is one.
pub trait CallService:
    Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>, Future: Send + 'static>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> CallService for S where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>>
        + Service<Request<Body>, Future: Send + 'static>
        + Clone
        + Send
        + Sync
        + 'static
{
}

impl Next {
    pub(crate) fn new(service: impl CallService) -> Self {
        let service = service.map_err(|error| status_of(error.into()));
        Self(BoxCloneSyncService::new(service))
    }

    /// Waits until a clone of the service is ready, and calls that.
    pub(crate) fn run(&self, request: Request<Body>) -> impl Future<Output = CallResult> + use<> {
        self.0.clone().oneshot(request)
    }
}

impl Service<Request<Body>> for Next {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        self.0.call(request)
    }
}

impl Status {
    /// The status that `error` is or has as a source; the one for tower's timeout or overload; or
    /// else `Unknown`, with the error's text.
    pub fn from_error(error: BoxError) -> Self {
        status_of(error)
    }
}

/// The status of a call that a layer has failed.
fn status_of(error: BoxError) -> Status {
    let first: &dyn std::error::Error = &*error;
    let mut causes = std::iter::successors(Some(first), |cause| cause.source());
    let known = causes.find_map(|cause| {
        if cause.is::<Elapsed>() {
            Some(Status::deadline_exceeded("a layer's timeout passed"))
        } else if cause.is::<Overloaded>() {
            Some(Status::resource_exhausted(
                "a layer is overloaded; try later",
            ))
        } else {
            cause.downcast_ref::<Status>().cloned()
        }
    });
    let status = known.unwrap_or_else(|| Status::unknown(error.to_string()));
    match error.is::<Status>() {
        true => status,
        false => status.with_source(error),
    }
}

/// The method of a request that has come through the layers.
fn method_of(request: &Request<Body>) -> Result<&'static Method, Status> {
    request.context.method.ok_or_else(|| {
        Status::internal(
            "a layer passed on a new request, which has no method; \
             change the old one, or use `Request::map`",
        )
    })
}

/// Holds what a layer has passed on to the method's shape.
pub(crate) fn shaped(body: Body, streamed: bool) -> Result<Body, Status> {
    if streamed {
        Ok(Body::Many(body.into_many()))
    } else {
        body.into_one().map(Body::One)
    }
}

impl Request<Body> {
    /// A copy for a layer to send again, unless the request is a stream.
    pub fn try_clone(&self) -> Option<Self> {
        let Body::One(message) = &self.message else {
            return None;
        };
        Some(Self {
            context: self.context.clone(),
            message: Body::One(message.clone()),
        })
    }
}
