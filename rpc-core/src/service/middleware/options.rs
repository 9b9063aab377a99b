//! The middleware, limits and compression of one service or one stub.

use std::sync::Mutex;

use tower::layer::layer_fn;
use tower::{Layer, service_fn};

use super::{CallService, Next, Stack};
use crate::memory::{Body, Payload};
use crate::protocol::Side;
use crate::sys::lock;
use crate::types::{Compression, CompressionEncoding, DecodingLimit, Request, Status};

/// What a generated client's or server's `with_interceptor` takes, as in tonic. Every closure of
/// this shape is one.
///
/// ```
/// use ringcall::middleware::Interceptor;
/// use ringcall::{Request, Status};
///
/// #[derive(Clone)]
/// struct Numbering(u64);
///
/// impl Interceptor for Numbering {
///     fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
///         self.0 += 1;
///         request.metadata_mut().insert("number", self.0.into());
///         Ok(request)
///     }
/// }
/// ```
pub trait Interceptor {
    /// Changes a request's metadata and extensions, or fails its call.
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status>;
}

impl<F: FnMut(Request<()>) -> Result<Request<()>, Status>> Interceptor for F {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        self(request)
    }
}

/// In a request's extensions, for the interceptor of a stub's `with_interceptor`: what it calls.
/// All other code finds that in [`Context::method`](crate::Context::method).
#[derive(Clone, Copy, Debug)]
pub struct GrpcMethod<'a>(&'a crate::types::Method);

impl GrpcMethod<'_> {
    /// The service's name, with its package if it has one.
    pub fn service(&self) -> &str {
        self.0.service()
    }

    /// The method's name within its service.
    pub fn method(&self) -> &str {
        self.0.name()
    }
}

/// What the setters of generated clients and servers change.
#[derive(Clone, Debug, Default)]
pub struct Options {
    stack: Stack,
    /// The largest message that it takes.
    pub max_decoding_message_size: Option<usize>,
    /// The largest message that it sends.
    pub max_encoding_message_size: Option<usize>,
    /// How it compresses them over gRPC.
    pub send_compressed: Option<CompressionEncoding>,
}

impl Options {
    /// Adds a stub's interceptor, which sees one call at a time.
    pub fn intercept_client(&mut self, interceptor: impl Interceptor + Send + 'static) {
        let interceptor = Mutex::new(interceptor);
        self.stack.push_interceptor(move |mut request| {
            if let Some(method) = request.context.method {
                request.extensions_mut().insert(GrpcMethod(method));
            }
            lock(&interceptor).call(request)
        });
    }

    /// Adds a service's interceptor, of which each call gets a clone.
    pub fn intercept_server(
        &mut self,
        interceptor: impl Interceptor + Clone + Send + Sync + 'static,
    ) {
        (self.stack).push_interceptor(move |request| interceptor.clone().call(request));
    }

    /// Adds a layer.
    pub fn layer(&mut self, layer: impl Layer<Next, Service: CallService> + Send + Sync + 'static) {
        self.stack.push_layer(layer);
    }

    /// The middleware, and inside it the limits and the compression.
    pub(crate) fn stack(&self, side: Side) -> Stack {
        let mut stack = self.stack.clone();
        let messages = Messages {
            decoding: self.max_decoding_message_size,
            encoding: self.max_encoding_message_size,
            compression: self.send_compressed,
        };
        if messages != Messages::default() {
            stack.push_layer(layer_fn(move |next: Next| {
                service_fn(move |request| messages.call(side, next.clone(), request))
            }));
        }
        stack
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Messages {
    decoding: Option<usize>,
    encoding: Option<usize>,
    compression: Option<CompressionEncoding>,
}

impl Messages {
    async fn call(self, side: Side, next: Next, mut request: Request<Body>) -> super::CallResult {
        let incoming = (self.decoding, "max_decoding_message_size");
        let outgoing = (self.encoding, "max_encoding_message_size");
        let (of_requests, of_replies) = match side {
            Side::Client => (outgoing, incoming),
            Side::Server => (incoming, outgoing),
        };
        request.message = limited(request.message, of_requests).map_err(Status::never_ran)?;
        if side == Side::Client {
            self.compress(request.extensions_mut());
            if let Some(limit) = self.decoding {
                request.extensions_mut().insert(DecodingLimit(limit));
            }
        }
        let mut response = next.run(request).await?;
        response.message = limited(response.message, of_replies)?;
        if side == Side::Server {
            self.compress(response.extensions_mut());
        }
        Ok(response)
    }

    fn compress(self, extensions: &mut http::Extensions) {
        if let Some(encoding) = self.compression {
            extensions.get_or_insert_with(|| Compression::new(encoding));
        }
    }
}

fn limited(body: Body, (limit, setting): (Option<usize>, &'static str)) -> Result<Body, Status> {
    let Some(limit) = limit else { return Ok(body) };
    let check = move |message: Payload| match message.len() {
        len if len > limit => Err(Status::resource_exhausted(format!(
            "a message of {len} bytes is over the limit of {limit} bytes; raise {setting}"
        ))),
        _ => Ok(message),
    };
    match body {
        Body::One(message) => check(message).map(Body::One),
        Body::Many(messages) => Ok(Body::Many(messages.convert(check))),
    }
}
