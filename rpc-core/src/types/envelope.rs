//! Messages with what travels beside them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_core::Stream;
use http::Extensions;

use crate::sys::timer::Clock;
use crate::types::{Counters, MetadataMap, Method, Peer};

/// The connection that a request arrived on.
pub(crate) trait Origin: std::any::Any + Send + Sync {
    fn peer(&self) -> &Peer;
    fn counters(&self) -> Counters;
}

/// When a call must end.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Expiry {
    #[default]
    Never,
    /// In nanoseconds from the call's first poll.
    After(u64),
    At(Instant),
}

/// Everything about a request except its message.
///
/// ```
/// use ringcall::{Context, Status};
///
/// #[ringcall::service]
/// trait Account {
///     async fn user(&self, cx: &Context) -> Result<String, Status>;
/// }
///
/// struct Bank;
///
/// impl Account for Bank {
///     async fn user(&self, cx: &Context) -> Result<String, Status> {
///         let user = cx.metadata().get("user");
///         let user = user.ok_or_else(|| Status::unauthenticated("send `user`"))?;
///         Ok(user.to_str()?.into())
///     }
/// }
/// ```
#[derive(Clone, Default)]
pub struct Context {
    pub(crate) metadata: MetadataMap,
    pub(crate) extensions: Extensions,
    pub(crate) expiry: Expiry,
    /// What the deadline is a time of.
    pub(crate) clock: Clock,
    pub(crate) method: Option<&'static Method>,
    pub(crate) origin: Option<Arc<dyn Origin>>,
}

/// Defines the accessors that [`Context`], [`Request`] and [`Response`] share.
macro_rules! attachments {
    ($($field:ident)?) => {
        /// The metadata.
        pub fn metadata(&self) -> &MetadataMap {
            &self$(.$field)?.metadata
        }

        /// The metadata, to change.
        pub fn metadata_mut(&mut self) -> &mut MetadataMap {
            &mut self$(.$field)?.metadata
        }

        /// Typed values that stay in this process.
        pub fn extensions(&self) -> &Extensions {
            &self$(.$field)?.extensions
        }

        /// The extensions, to change.
        pub fn extensions_mut(&mut self) -> &mut Extensions {
            &mut self$(.$field)?.extensions
        }
    };
}

impl Context {
    attachments!();

    /// The method being called. A request that has not reached a stub has none.
    pub fn method(&self) -> Option<&'static Method> {
        self.method
    }

    /// In a handler, when the caller stops waiting. Over a user's stream, compare it with
    /// `tokio::time::Instant::now()`.
    pub fn deadline(&self) -> Option<Instant> {
        match self.expiry {
            Expiry::At(deadline) => Some(deadline),
            Expiry::Never | Expiry::After(_) => None,
        }
    }

    /// In a handler, the caller.
    pub fn peer(&self) -> Option<&Peer> {
        self.origin.as_deref().map(Origin::peer)
    }

    /// In a handler, the server's counters for the connection that the call came on.
    pub fn counters(&self) -> Option<Counters> {
        self.origin.as_deref().map(Origin::counters)
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context")
            .field("method", &self.method.map(Method::to_string))
            .field("metadata", &self.metadata)
            .field("expiry", &self.expiry)
            .field("peer", &self.peer())
            .finish_non_exhaustive()
    }
}

/// Defines the message accessors that [`Request`] and [`Response`] share.
macro_rules! message {
    () => {
        /// The message.
        pub fn get_ref(&self) -> &T {
            &self.message
        }

        /// The message, to change.
        pub fn get_mut(&mut self) -> &mut T {
            &mut self.message
        }

        /// The message alone.
        #[inline]
        pub fn into_inner(self) -> T {
            self.message
        }
    };
}

/// A request's message, or stream of messages, with its [`Context`].
///
/// ```
/// let mut request = ringcall::Request::new("a message");
/// request.set_timeout(std::time::Duration::from_secs(1));
/// request.metadata_mut().insert("user", "ada".parse()?);
/// assert_eq!(request.into_inner(), "a message");
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Clone, Debug)]
pub struct Request<T> {
    pub(crate) context: Context,
    pub(crate) message: T,
}

impl<T> Request<T> {
    /// A request with no metadata and no timeout.
    #[inline]
    pub fn new(message: T) -> Self {
        Self {
            context: Context::default(),
            message,
        }
    }

    message!();
    attachments!(context);

    /// Everything except the message.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Fails the call with `DeadlineExceeded` if it has not ended this long after it began.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.context.expiry = Expiry::After(timeout.as_nanos().try_into().unwrap_or(u64::MAX));
    }

    /// In a handler, the caller's TCP address.
    pub fn remote_addr(&self) -> Option<SocketAddr> {
        self.context.peer()?.remote_addr()
    }

    /// In a handler, the TCP address that the caller connected to.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.context.peer()?.local_addr()
    }

    /// The same request with another message.
    #[inline]
    pub fn map<U>(self, f: impl FnOnce(T) -> U) -> Request<U> {
        Request {
            context: self.context,
            message: f(self.message),
        }
    }

    /// Takes the request apart. Its timeout or deadline, method and peer go into the extensions.
    pub fn into_parts(self) -> (MetadataMap, Extensions, T) {
        let Context {
            metadata,
            mut extensions,
            expiry,
            clock,
            method,
            origin,
        } = self.context;
        if !matches!((expiry, method, &origin), (Expiry::Never, None, None)) {
            extensions.insert(CallInfo {
                expiry,
                clock,
                method,
                origin,
            });
        }
        (metadata, extensions, self.message)
    }

    /// Puts a request together, with what [`into_parts`](Self::into_parts) left in `extensions`.
    pub fn from_parts(metadata: MetadataMap, mut extensions: Extensions, message: T) -> Self {
        let call: CallInfo = extensions.remove().unwrap_or_default();
        let context = Context {
            metadata,
            extensions,
            expiry: call.expiry,
            clock: call.clock,
            method: call.method,
            origin: call.origin,
        };
        Self { context, message }
    }
}

/// The rest of a [`Context`], while its request is in parts.
#[derive(Clone, Default)]
struct CallInfo {
    expiry: Expiry,
    clock: Clock,
    method: Option<&'static Method>,
    origin: Option<Arc<dyn Origin>>,
}

/// A reply's message, or stream of messages, with its metadata.
///
/// ```
/// let mut response = ringcall::Response::new(42);
/// response.metadata_mut().insert("cache", "hit".parse()?);
/// assert_eq!(*response.get_ref(), 42);
/// # Ok::<(), ringcall::Status>(())
/// ```
#[derive(Clone, Debug)]
pub struct Response<T> {
    pub(crate) metadata: MetadataMap,
    pub(crate) extensions: Extensions,
    pub(crate) message: T,
}

impl<T> Response<T> {
    /// A response with no metadata.
    #[inline]
    pub fn new(message: T) -> Self {
        Self::from_parts(MetadataMap::new(), message, Extensions::new())
    }

    message!();
    attachments!();

    /// The same response with another message.
    #[inline]
    pub fn map<U>(self, f: impl FnOnce(T) -> U) -> Response<U> {
        Response::from_parts(self.metadata, f(self.message), self.extensions)
    }

    /// Takes the response apart.
    #[inline]
    pub fn into_parts(self) -> (MetadataMap, T, Extensions) {
        (self.metadata, self.message, self.extensions)
    }

    /// Puts a response together.
    #[inline]
    pub fn from_parts(metadata: MetadataMap, message: T, extensions: Extensions) -> Self {
        Self {
            metadata,
            extensions,
            message,
        }
    }
}

impl<T> From<T> for Response<T> {
    fn from(message: T) -> Self {
        Self::new(message)
    }
}

/// A message, or a [`Request`] that holds one.
pub trait IntoRequest<T> {
    /// Wraps the message if it is bare.
    fn into_request(self) -> Request<T>;
}

impl<T> IntoRequest<T> for T {
    #[inline]
    fn into_request(self) -> Request<T> {
        Request::new(self)
    }
}

impl<T> IntoRequest<T> for Request<T> {
    #[inline]
    fn into_request(self) -> Self {
        self
    }
}

/// A stream of messages, or a [`Request`] that holds one.
pub trait IntoStreamingRequest {
    /// The stream.
    type Stream: Stream<Item = Self::Message> + Send + 'static;
    /// Its items.
    type Message;

    /// Wraps the stream if it is bare.
    fn into_streaming_request(self) -> Request<Self::Stream>;
}

impl<S: Stream + Send + 'static> IntoStreamingRequest for S {
    type Stream = S;
    type Message = S::Item;

    fn into_streaming_request(self) -> Request<S> {
        Request::new(self)
    }
}

impl<S: Stream + Send + 'static> IntoStreamingRequest for Request<S> {
    type Stream = S;
    type Message = S::Item;

    fn into_streaming_request(self) -> Self {
        self
    }
}
