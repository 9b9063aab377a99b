//! The way of calls through a channel's middleware.

use super::Channel;
use crate::memory::Body;
use crate::service::middleware::{CallResult, Interceptors, Next, Stack, shaped};
use crate::types::{Method, Request};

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

async fn send(channel: Channel, method: &'static Method, request: Request<Body>) -> CallResult {
    let Request { context, message } = request;
    let message = shaped(message, method.shape().streams_requests())?;
    let call = channel.call(method, Ok(Request { context, message }), |outcome| outcome);
    call.continued().await
}
