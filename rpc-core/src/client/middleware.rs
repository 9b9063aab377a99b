//! The way of calls through a channel's middleware.

use std::time::Instant;

use super::Channel;
use crate::memory::Body;
use crate::service::middleware::{CallResult, Interceptors, Next, Stack, shaped};
use crate::sys::timer;
use crate::types::{Method, Request, deadline_passed};

/// What a call passes before a connection is chosen for it.
pub(super) struct ClientMiddleware {
    pub(super) interceptors: Interceptors,
    /// With no layers, the call goes on by itself.
    pub(super) layers: Option<Next>,
}

impl ClientMiddleware {
    /// `plain` is the same channel with no middleware.
    pub(super) fn new(middleware: &Stack, plain: Channel) -> Self {
        let core = move |method, request| send(plain.clone(), method, request);
        Self {
            interceptors: middleware.leading.clone(),
            layers: middleware.has_layers().then(|| middleware.around(core)),
        }
    }
}

/// Runs a call through layers, whose own time counts toward its deadline.
pub(super) async fn through(layers: &Next, request: Request<Body>) -> CallResult {
    let deadline = request.context.deadline();
    let call = layers.run(request);
    let Some(deadline) = deadline else {
        return call.await;
    };
    let outcome = timer::timeout(deadline - Instant::now(), call).await;
    outcome.unwrap_or_else(|| Err(deadline_passed()))
}

async fn send(channel: Channel, method: &'static Method, request: Request<Body>) -> CallResult {
    let Request { context, message } = request;
    let message = shaped(message, method.shape().streams_requests())?;
    let call = channel.call(method, Ok(Request { context, message }), |outcome| outcome);
    call.continued().await
}
