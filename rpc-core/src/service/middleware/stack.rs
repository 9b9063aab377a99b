//! The interceptors and layers of one builder.

use std::sync::Arc;

use futures_util::future::{self, Either};
use tower::Layer;
use tower::layer::layer_fn;

use super::intercept::{Intercepted, Interceptor, Interceptors};
use super::{CallResult, CallService, Next, method_of};
use crate::memory::Body;
use crate::types::{Method, Request, Status};

#[derive(Clone, Default)]
pub(crate) struct Stack {
    /// The interceptors that come before any layer, and so need none of tower's boxes.
    pub(crate) leading: Interceptors,
    /// The rest, outermost first.
    layers: Vec<Arc<dyn Fn(Next) -> Next + Send + Sync>>,
}

impl Stack {
    pub(crate) fn is_empty(&self) -> bool {
        self.leading.is_empty() && !self.has_layers()
    }

    pub(crate) fn has_layers(&self) -> bool {
        !self.layers.is_empty()
    }

    pub(crate) fn push_layer(
        &mut self,
        layer: impl Layer<Next, Service: CallService> + Send + Sync + 'static,
    ) {
        let wrap = move |next| Next::new(layer.layer(next));
        self.layers.push(Arc::new(wrap));
    }

    pub(crate) fn push_interceptor(
        &mut self,
        interceptor: impl Fn(Request<()>) -> Result<Request<()>, Status> + Send + Sync + 'static,
    ) {
        let interceptor: Interceptor = Arc::new(interceptor);
        if self.has_layers() {
            self.push_layer(layer_fn(move |next| Intercepted(interceptor.clone(), next)));
        } else {
            self.leading.0.push(interceptor);
        }
    }

    /// Makes the layers' services, once, around `core`.
    pub(crate) fn around<F: Future<Output = CallResult> + Send + 'static>(
        &self,
        core: impl Fn(&'static Method, Request<Body>) -> F + Clone + Send + Sync + 'static,
    ) -> Next {
        let core = tower::service_fn(move |request| match method_of(&request) {
            Ok(method) => Either::Left(core(method, request)),
            Err(status) => Either::Right(future::err(status.never_ran())),
        });
        let layers = self.layers.iter().rev();
        layers.fold(Next::new(core), |next, wrap| wrap(next))
    }
}

impl std::fmt::Debug for Stack {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Stack(of {})", self.leading.0.len() + self.layers.len())
    }
}

/// Defines the setters of a builder that has a `middleware` field.
macro_rules! middleware_setters {
    () => {
        /// Shows every call to `interceptor`, which may change its metadata and extensions, or
        /// fail it. Interceptors and layers see a request in the order in which they were added.
        pub fn interceptor(
            mut self,
            interceptor: impl Fn(
                crate::types::Request<()>,
            ) -> Result<crate::types::Request<()>, crate::types::Status>
            + Send
            + Sync
            + 'static,
        ) -> Self {
            self.middleware.push_interceptor(interceptor);
            self
        }

        /// Passes every call through a tower layer; see [`middleware`](crate::middleware). Its
        /// service is made once, and each call waits until a clone of that is ready.
        pub fn layer<L>(mut self, layer: L) -> Self
        where
            L: tower::Layer<crate::service::middleware::Next> + Send + Sync + 'static,
            L::Service: crate::service::middleware::CallService,
        {
            self.middleware.push_layer(layer);
            self
        }
    };
}

pub(crate) use middleware_setters;
