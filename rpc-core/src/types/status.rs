//! How a call ended.

use std::error::Error;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;

use crate::sys::deferred_drop;
use crate::types::MetadataMap;

macro_rules! codes {
    ($($number:literal $name:ident $constructor:ident $doc:literal)*) => {
        /// The kinds of outcome, with gRPC's numbers and meanings.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            $(#[doc = $doc] $name = $number,)*
        }

        impl Code {
            /// The code with this number, or [`Code::Unknown`].
            pub const fn from_i32(number: i32) -> Self {
                match number {
                    $($number => Self::$name,)*
                    _ => Self::Unknown,
                }
            }

            /// What the code means, in a sentence.
            pub const fn description(&self) -> &'static str {
                match self {
                    $(Self::$name => $doc,)*
                }
            }
        }

        impl Status {
            $(#[doc = $doc]
            pub fn $constructor(message: impl Into<String>) -> Self {
                Self::new(Code::$name, message)
            })*
        }
    };
}

codes! {
    0 Ok ok "The call succeeded."
    1 Cancelled cancelled "The caller gave up."
    2 Unknown unknown "No other code fits."
    3 InvalidArgument invalid_argument "The request is wrong whatever the server's state."
    4 DeadlineExceeded deadline_exceeded "Time ran out."
    5 NotFound not_found "The thing asked for does not exist."
    6 AlreadyExists already_exists "The thing to create exists already."
    7 PermissionDenied permission_denied "The caller may not do this."
    8 ResourceExhausted resource_exhausted "A limit or quota was reached."
    9 FailedPrecondition failed_precondition "The system is not in the state that the call needs."
    10 Aborted aborted "The call lost a conflict with another."
    11 OutOfRange out_of_range "The request reaches past the valid range."
    12 Unimplemented unimplemented "The server has no such method."
    13 Internal internal "Something that should hold did not."
    14 Unavailable unavailable "The server cannot be reached now."
    15 DataLoss data_loss "Data was lost or corrupted."
    16 Unauthenticated unauthenticated "The caller has no valid credentials."
}

impl From<i32> for Code {
    fn from(number: i32) -> Self {
        Self::from_i32(number)
    }
}

impl From<Code> for i32 {
    fn from(code: Code) -> Self {
        code as Self
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The outcome of a call.
pub type Result<T, E = Status> = std::result::Result<T, E>;

/// The error of a call: a code, a message for people, and optional details and metadata.
///
/// A status that was made from an error of the system or of a layer keeps that as its
/// [`source`](Error::source). The source stays in this process: a peer never gets it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// use std::error::Error;
/// use std::io;
/// use ringcall::{Code, Server};
///
/// let first = Server::builder().bind("127.0.0.1:0").await?;
/// let status = Server::builder().bind(first.local_addr()).await.unwrap_err();
/// assert_eq!(status.code(), Code::Unavailable);
///
/// let cause = status.source().and_then(|error| error.downcast_ref::<io::Error>());
/// assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::AddrInUse));
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Status(Box<Inner>);

#[derive(Clone)]
struct Inner {
    code: Code,
    message: String,
    details: Bytes,
    metadata: MetadataMap,
    may_have_run: bool,
    is_refused_by_stub: bool,
    source: Option<Arc<Source>>,
}

type SharedError = Arc<dyn Error + Send + Sync>;

/// The error behind a status. It may be of a user's type, whose drop must be deferred.
struct Source(AssertUnwindSafe<Option<SharedError>>);

impl Drop for Source {
    fn drop(&mut self) {
        struct Owner {
            _error: Option<SharedError>,
        }
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &[]
            }
        }
        let _error = self.0.take();
        drop(deferred_drop::guard(Bytes::from_owner(Owner { _error })));
    }
}

impl Status {
    /// A status with no details or metadata.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self::with_details(code, message, Bytes::new())
    }

    /// A status with details, which are opaque bytes for programs to read.
    pub fn with_details(code: Code, message: impl Into<String>, details: Bytes) -> Self {
        Self::with_details_and_metadata(code, message, details, MetadataMap::new())
    }

    /// A status with trailing metadata.
    pub fn with_metadata(code: Code, message: impl Into<String>, metadata: MetadataMap) -> Self {
        Self::with_details_and_metadata(code, message, Bytes::new(), metadata)
    }

    /// A status with details and trailing metadata.
    pub fn with_details_and_metadata(
        code: Code,
        message: impl Into<String>,
        details: Bytes,
        metadata: MetadataMap,
    ) -> Self {
        let details = (!details.is_empty()).then(|| deferred_drop::guard(details));
        Self(Box::new(Inner {
            code,
            message: message.into(),
            details: details.unwrap_or_default(),
            metadata,
            may_have_run: true,
            is_refused_by_stub: false,
            source: None,
        }))
    }

    /// The kind of outcome.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// The message as it was written. `Display` escapes its control characters; this does not.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The details, empty if there are none.
    pub fn details(&self) -> &[u8] {
        &self.0.details
    }

    /// The trailing metadata.
    pub fn metadata(&self) -> &MetadataMap {
        &self.0.metadata
    }

    /// The trailing metadata, to change.
    pub fn metadata_mut(&mut self) -> &mut MetadataMap {
        &mut self.0.metadata
    }

    /// False only if the handler certainly never started, so that the call is safe to repeat.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// Keeps the error that this status was made from, as its [`source`](Error::source).
    pub fn set_source(&mut self, error: Arc<dyn Error + Send + Sync>) -> &mut Self {
        self.0.source = Some(Arc::new(Source(AssertUnwindSafe(Some(error)))));
        self
    }

    pub(crate) fn with_source(mut self, error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        self.set_source(error.into().into());
        self
    }

    /// Keeps the first source among the statuses that this one retells.
    pub(crate) fn with_source_of<'a>(mut self, causes: impl IntoIterator<Item = &'a Self>) -> Self {
        self.0.source = causes.into_iter().find_map(|cause| cause.0.source.clone());
        self
    }

    /// Marks a stub's refusal to start its handler. It stays so through the server's middleware.
    pub(crate) fn refused_by_stub(mut self) -> Self {
        self.0.is_refused_by_stub = true;
        self.never_ran()
    }

    pub(crate) fn is_refused_by_stub(&self) -> bool {
        self.0.is_refused_by_stub && !self.0.may_have_run
    }

    pub(crate) fn with_may_have_run(mut self, may_have_run: bool) -> Self {
        self.0.may_have_run = may_have_run;
        self
    }

    /// Marks a call whose handler certainly never started.
    pub(crate) fn never_ran(self) -> Self {
        self.with_may_have_run(false)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.code())?;
        // The message may be a peer's, and must not steer a terminal or forge a log line.
        self.message().chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => write!(f, "{c}"),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Status");
        fields.field("code", &self.code());
        fields.field("message", &self.message());
        if !self.details().is_empty() {
            fields.field("details", &self.0.details);
        }
        if !self.metadata().is_empty() {
            fields.field("metadata", self.metadata());
        }
        if let Some(source) = self.source() {
            fields.field("source", &source);
        }
        fields.field("may_have_run", &self.may_have_run()).finish()
    }
}

impl Error for Status {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.source.as_ref()?.0.as_deref()?)
    }
}

/// The status of a socket or a resolver that has failed.
pub(crate) fn unavailable(error: std::io::Error) -> Status {
    Status::unavailable(error.to_string()).with_source(error)
}

impl From<std::io::Error> for Status {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind as Kind;
        let code = match error.kind() {
            Kind::NotFound => Code::NotFound,
            Kind::AlreadyExists => Code::AlreadyExists,
            Kind::PermissionDenied => Code::PermissionDenied,
            Kind::InvalidInput => Code::InvalidArgument,
            Kind::InvalidData => Code::DataLoss,
            Kind::TimedOut => Code::DeadlineExceeded,
            Kind::UnexpectedEof => Code::OutOfRange,
            Kind::OutOfMemory | Kind::StorageFull => Code::ResourceExhausted,
            Kind::ConnectionRefused | Kind::ConnectionReset | Kind::ConnectionAborted => {
                Code::Unavailable
            }
            _ => Code::Unknown,
        };
        Self::new(code, error.to_string()).with_source(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_one_pointer_and_can_cross_threads_and_panics() {
        fn check<T: Clone + Send + Sync + std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
        check::<Status>();
        assert_eq!(size_of::<Result<(), Status>>(), size_of::<usize>());
    }

    #[test]
    fn a_source_is_not_dropped_under_a_connections_lock() {
        let error = Arc::new(fmt::Error);
        let status = Status::internal("").with_source(error.clone());
        deferred_drop::begin();
        drop(status);
        assert_eq!(Arc::strong_count(&error), 2);
        deferred_drop::end();
        assert_eq!(Arc::strong_count(&error), 1);
    }

    #[test]
    fn display_escapes_control_codes_and_keeps_text() {
        let status = Status::internal("é \"a\"\n\u{1b}[2J");
        assert_eq!(status.to_string(), r#"Internal: é "a"\n\u{1b}[2J"#);
    }
}
