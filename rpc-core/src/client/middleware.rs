//! The way of calls through the middleware of a channel, and of a stub.

use std::sync::Arc;
use std::time::Duration;

use tower::service_fn;

use super::balancer::Balancer;
use super::{Channel, ChannelBuilder};
use crate::memory::Body;
use crate::protocol::Side;
use crate::service::middleware::{CallResult, Interceptors, Next, Options, Stack, shaped};
use crate::types::{Method, Request, deadline_passed};

/// What a call passes before a connection is chosen for it.
#[derive(Clone, Default)]
pub(super) struct ClientMiddleware {
    pub(super) interceptors: Interceptors,
    /// For calls with one reply, and with a stream. With no layers, a call goes on by itself.
    layers: [Option<Next>; 2],
    /// For a stub's, the channel that the stub was given, and what it has added.
    stub: Option<(Channel, Options)>,
}

impl ClientMiddleware {
    /// `plain` is the same channel with no middleware.
    pub(super) fn new(config: &ChannelBuilder, plain: &Channel) -> Option<Arc<Self>> {
        let mut middleware = Self::around(&config.middleware, plain);
        if let Some(timeout) = config.timeout {
            middleware.limit_wait(timeout, plain);
        }
        let is_needed = !config.middleware.is_empty() || config.timeout.is_some();
        is_needed.then(|| middleware.into())
    }

    /// `stack`, and after it whatever `inner` has.
    fn around(stack: &Stack, inner: &Channel) -> Self {
        let mut middleware = Self::default();
        if stack.has_layers() {
            let inner = inner.clone();
            let layers = stack.around(move |method, request| pass(inner.clone(), method, request));
            middleware.layers = [Some(layers.clone()), Some(layers)];
        } else if let Some(inner) = &inner.middleware {
            middleware = Self::clone(inner);
        }
        middleware.interceptors.prepend(&stack.leading);
        middleware
    }

    /// Gives a call with one reply a deadline. A stream of replies must only begin in time.
    fn limit_wait(&mut self, timeout: Duration, plain: &Channel) {
        let mut first = Stack::default();
        first.push_interceptor(move |mut request| {
            if !(request.context.method).is_some_and(|method| method.shape().streams_replies()) {
                request.set_timeout(timeout);
            }
            Ok(request)
        });
        self.interceptors.prepend(&first.leading);
        let plain = plain.clone();
        let send = move |method, request| pass(plain.clone(), method, request);
        let next = (self.layers[1].take()).unwrap_or_else(|| Stack::default().around(send));
        self.layers[1] = Some(Next::new(service_fn(move |request: Request<Body>| {
            let (clock, response) = (request.context.clock, next.run(request));
            async move {
                let response = clock.timeout(timeout, response).await;
                response.unwrap_or_else(|| Err(deadline_passed()))
            }
        })));
    }

    #[inline]
    pub(super) fn layers(&self, method: &Method) -> Option<&Next> {
        self.layers[usize::from(method.shape().streams_replies())].as_ref()
    }
}

impl Channel {
    /// The same channel for one stub, whose options `change` sets. Generated code calls it.
    #[doc(hidden)]
    #[must_use]
    pub fn configure(self, change: impl FnOnce(&mut Options)) -> Self {
        let earlier = self.middleware.as_ref().and_then(|it| it.stub.clone());
        let (inner, mut options) = earlier.unwrap_or((self, Options::default()));
        change(&mut options);
        let mut middleware = ClientMiddleware::around(&options.stack(Side::Client), &inner);
        let balancer = inner.balancer.clone();
        middleware.stub = Some((inner, options));
        Self {
            balancer,
            middleware: Some(middleware.into()),
        }
    }

    /// A channel with the same middleware, over `balancer`.
    pub(super) fn moved_to(&self, balancer: Arc<Balancer>) -> Self {
        match self.middleware.as_ref().and_then(|it| it.stub.clone()) {
            Some((inner, options)) => inner.moved_to(balancer).configure(|own| *own = options),
            None => Self::new(balancer),
        }
    }
}

/// Takes a call that has been through some layers through the middleware of `channel`, and sends it.
async fn pass(channel: Channel, method: &'static Method, mut request: Request<Body>) -> CallResult {
    if let Some(middleware) = &channel.middleware {
        middleware.interceptors.apply(&mut request.context)?;
        if let Some(layers) = middleware.layers(method) {
            return layers.run(request).await;
        }
    }
    request.message = shaped(request.message, method.shape().streams_requests())?;
    let call = channel.call(method, Ok(request), |outcome| outcome);
    call.continued().await
}
