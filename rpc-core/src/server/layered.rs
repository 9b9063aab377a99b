//! Calls routes from outside a connection's dispatcher, and so puts middleware in front of them.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::handler::{Boxed, Factory, Handler, guarded};
use super::routes::{Route, Routes};
use crate::memory::Body;
use crate::protocol::Side;
use crate::service::middleware::{CallResult, Interceptors, Options, Stack, shaped};
use crate::types::{Method, Request, Response, deadline};

impl Route {
    /// Runs the handler under its deadline. A panic fails the call.
    pub(super) async fn call(&self, request: Request<Body>) -> CallResult {
        let (deadline, mut handler) = (request.context.deadline(), self.factory()());
        guarded(deadline, || handler.as_mut().start(request))?;
        poll_fn(|cx| guarded(deadline, || handler.as_mut().poll(cx))?).await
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
                own.insert(route.method, route.factory());
            }
            let wrapped = own
                .behind_layers(&stack)
                .behind_interceptors(&stack.leading);
            for outer in wrapped.routes() {
                let route = self.get(service, outer.method.name());
                route
                    .expect("it was copied from here")
                    .set_factory(outer.factory());
            }
        }
    }

    /// The same methods, with `interceptors` in front.
    pub(super) fn behind_interceptors(&self, interceptors: &Interceptors) -> Self {
        let mut outer = Self::new();
        for route in self.routes() {
            let factory = match interceptors.is_empty() {
                true => route.factory(),
                false => intercepting(interceptors.clone(), route.factory()),
            };
            outer.insert(route.method, factory);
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
    way: Arc<(Interceptors, Factory)>,
    /// They see it at the first poll, so slow ones keep their method spawned.
    request: Option<Request<Body>>,
    /// As they have left it.
    deadline: Option<Instant>,
    /// Made for the first call that they let through.
    inner: Option<Boxed>,
}

fn intercepting(interceptors: Interceptors, inner: Factory) -> Factory {
    let way = Arc::new((interceptors, inner));
    Arc::new(move || {
        Box::pin(Intercepting {
            way: way.clone(),
            request: None,
            deadline: None,
            inner: None,
        })
    })
}

impl Handler for Intercepting {
    fn start(mut self: Pin<&mut Self>, request: Request<Body>) {
        self.request = Some(request);
    }
}

impl Future for Intercepting {
    type Output = CallResult;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<CallResult> {
        let this = self.get_mut();
        let (interceptors, factory) = &*this.way;
        if let Some(request) = &mut this.request {
            interceptors.apply(&mut request.context)?;
            this.deadline = request.context.deadline();
        }
        let inner = this.inner.get_or_insert_with(|| factory());
        deadline::scope(this.deadline, || {
            if let Some(request) = this.request.take() {
                inner.as_mut().start(request);
            }
            inner.as_mut().poll(cx)
        })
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
