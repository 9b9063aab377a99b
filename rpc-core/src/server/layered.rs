//! Calls routes from outside a connection's dispatcher, and so puts middleware in front of them.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Context;

use futures_util::FutureExt;

use super::routes::{CallResult, Handler, Route, Routes, Started, guarded, poll_handler};
use crate::memory::Body;
use crate::protocol::Side;
use crate::service::middleware::{Interceptors, Options, Stack, shaped};
use crate::types::{Method, Request, Response};

impl Route {
    /// Runs the handler under its deadline. A panic fails the call.
    pub(super) async fn call(&self, request: Request<Body>) -> CallResult {
        let deadline = request.context.deadline();
        let mut handler = match self.handler().start(request, None) {
            Started::Finished(outcome) => return outcome,
            Started::Pending(handler) => handler,
        };
        poll_fn(|cx| poll_handler(&mut handler, deadline, cx)).await
    }
}

impl Routes {
    /// Gives one service middleware and limits of its own. Generated code calls it.
    #[doc(hidden)]
    pub fn configure(&mut self, service: &'static str, options: Options) {
        self.options.push((service, options));
    }

    /// Puts each service's own middleware in front of its methods.
    pub(super) fn apply_options(&self) {
        for (service, options) in &self.options {
            let stack = options.stack(Side::Server);
            if stack.is_empty() {
                continue;
            }
            let mut own = Self::new();
            for route in self.routes().filter(|it| it.method.service() == *service) {
                own.insert(route.method, route.handler());
            }
            let wrapped = own
                .behind_layers(&stack)
                .behind_interceptors(&stack.leading);
            for outer in wrapped.routes() {
                let route = self.get(service, outer.method.name());
                route
                    .expect("it was copied from here")
                    .set_handler(outer.handler());
            }
        }
    }

    /// The same methods, with `interceptors` in front.
    pub(super) fn behind_interceptors(&self, interceptors: &Interceptors) -> Self {
        let mut outer = Self::new();
        for route in self.routes() {
            let way = Arc::new((interceptors.clone(), route.clone()));
            let handler = match interceptors.is_empty() {
                true => route.handler(),
                false => Box::new(Intercepting { way, inner: None }),
            };
            outer.insert(route.method, handler);
        }
        outer
    }

    /// The same methods, each answered by the layers, with these routes inside them.
    pub(super) fn behind_layers(self, middleware: &Stack) -> Self {
        if !middleware.has_layers() {
            return self;
        }
        let inner = Arc::new(self);
        let core = {
            let inner = inner.clone();
            move |method, request| handle(inner.clone(), method, request)
        };
        let layers = Arc::new(middleware.around(core));
        let mut outer = Self::new();
        for method in inner.methods() {
            outer.add(method, &layers, |layers, request| async move {
                let method = request.context.method;
                let streamed = method.is_some_and(|method| method.shape().streams_replies());
                let (metadata, body, extensions) = layers.run(request).await?.into_parts();
                Ok(Response::from_parts(
                    metadata,
                    shaped(body, streamed)?,
                    extensions,
                ))
            });
        }
        outer
    }
}

struct Intercepting {
    way: Arc<(Interceptors, Arc<Route>)>,
    /// The route's handler, for calls that run in place.
    inner: Option<Box<dyn Handler>>,
}

impl Handler for Intercepting {
    fn copy(&self) -> Box<dyn Handler> {
        let way = self.way.clone();
        Box::new(Self { way, inner: None })
    }

    fn start(&mut self, mut request: Request<Body>, cx: Option<&mut Context<'_>>) -> Started {
        if cx.is_none() {
            // The interceptors run in the call's task too, so slow ones keep its method spawned.
            let way = self.way.clone();
            let call = async move {
                way.0.apply(&mut request.context)?;
                way.1.call(request).await
            };
            return Started::Pending(Box::pin(call.map(Some)));
        }
        let (interceptors, route) = &*self.way;
        match guarded(request.context.deadline(), || {
            interceptors.apply(&mut request.context)
        }) {
            Ok(Ok(())) => (self.inner.get_or_insert_with(|| route.handler())).start(request, cx),
            Ok(Err(status)) | Err(status) => Started::Finished(Err(status)),
        }
    }
}

async fn handle(
    routes: Arc<Routes>,
    method: &'static Method,
    request: Request<Body>,
) -> CallResult {
    let route = routes.get(method.service(), method.name())?.clone();
    route.call(request).await
}
