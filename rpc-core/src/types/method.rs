//! What identifies a method on the wire.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

/// Which sides of a call are streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shape {
    /// One request, one reply.
    Unary,
    /// A stream of requests, one reply.
    ClientStreaming,
    /// One request, a stream of replies.
    ServerStreaming,
    /// A stream each way.
    Bidirectional,
}

impl Shape {
    /// The shape with streams on the given sides.
    pub const fn new(streams_requests: bool, streams_replies: bool) -> Self {
        match (streams_requests, streams_replies) {
            (false, false) => Self::Unary,
            (true, false) => Self::ClientStreaming,
            (false, true) => Self::ServerStreaming,
            (true, true) => Self::Bidirectional,
        }
    }

    /// Whether the client sends a stream.
    pub const fn streams_requests(self) -> bool {
        matches!(self, Self::ClientStreaming | Self::Bidirectional)
    }

    /// Whether the server sends a stream.
    pub const fn streams_replies(self) -> bool {
        matches!(self, Self::ServerStreaming | Self::Bidirectional)
    }
}

/// Each argument's name and type, and then the type of the result, as a trait has them.
pub(crate) type Written = (&'static [(&'static str, &'static str)], &'static str);

/// One method of a service. Generated code keeps one in a `static` for each.
#[derive(Debug)]
pub struct Method {
    service: &'static str,
    name: &'static str,
    shape: Shape,
    codec: &'static str,
    pub(crate) run_to_completion: bool,
    pub(crate) always_spawn: bool,
    pub(crate) ordered: bool,
    pub(crate) one_way: bool,
    pub(crate) written: Option<Written>,
    index: OnceLock<usize>,
}

impl Method {
    /// Describes a method. A call reaches a handler only if all four values agree on both sides.
    pub const fn new(
        service: &'static str,
        name: &'static str,
        shape: Shape,
        codec: &'static str,
    ) -> Self {
        Self {
            service,
            name,
            shape,
            codec,
            run_to_completion: false,
            always_spawn: false,
            ordered: false,
            one_way: false,
            written: None,
            index: OnceLock::new(),
        }
    }

    /// Lets the handler finish even after its call is dropped, times out or loses its connection.
    #[must_use]
    pub const fn run_to_completion(mut self) -> Self {
        self.run_to_completion = true;
        self
    }

    /// Gives every call its own task, however quick the handler has been.
    #[must_use]
    pub const fn always_spawn(mut self) -> Self {
        self.always_spawn = true;
        self
    }

    /// Starts a connection's calls of this service's ordered methods in the order in which they
    /// were first polled, each after the one before has ended.
    ///
    /// # Panics
    ///
    /// If its requests are a stream.
    #[must_use]
    pub const fn ordered(mut self) -> Self {
        assert!(
            !self.shape.streams_requests(),
            "an ordered method cannot take a stream"
        );
        self.ordered = true;
        self
    }

    /// Asks for no reply. A call ends with an empty one when the link has taken its request.
    ///
    /// # Panics
    ///
    /// If it has a stream.
    #[must_use]
    pub const fn one_way(mut self) -> Self {
        assert!(
            matches!(self.shape, Shape::Unary),
            "a one-way method cannot have a stream"
        );
        self.one_way = true;
        self
    }

    /// Gives [`inspect::list`](crate::inspect::list) the signature of a trait's method.
    #[doc(hidden)]
    #[must_use]
    pub const fn written(
        mut self,
        arguments: &'static [(&'static str, &'static str)],
        returns: &'static str,
    ) -> Self {
        self.written = Some((arguments, returns));
        self
    }

    /// The service's name, with its package if it has one.
    pub const fn service(&self) -> &'static str {
        self.service
    }

    /// The method's name within its service.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Which sides are streams.
    pub const fn shape(&self) -> Shape {
        self.shape
    }

    /// The name of the codec of its messages.
    pub const fn codec(&self) -> &'static str {
        self.codec
    }

    /// A small number that no other method in this process has.
    pub(crate) fn index(&self) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        *self
            .index
            .get_or_init(|| NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.service, self.name)
    }
}
