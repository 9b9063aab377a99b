//! A service's own error type, which travels in the details of a `Status`.

use super::{decode, encode};
use crate::memory::Payload;
use crate::service::codec::{DecodeOwned, Encode};
use crate::types::metadata::MetadataValue;
use crate::types::{Code, Status};

/// The trailer that marks the details as a service's error. Its value is the codec's name.
const MARK: &str = "ringcall-error";

/// The error of a method that returns `Result<T, E>`, where `E` is not [`Status`].
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError<E> {
    /// The handler returned this error.
    #[error(transparent)]
    Service(E),
    /// The call failed in another way.
    #[error(transparent)]
    Status(#[from] Status),
}

/// What a handler returns under an alias such as `Result<T>`, whose error the macro cannot see.
#[diagnostic::on_unimplemented(
    message = "the error of this `Result` is not `Status`",
    label = "write `Result<T, Status>`, or `Result<T, E>` with an error type that serde can send"
)]
pub trait Aliased<T> {
    /// The same result.
    fn with_status(self) -> Result<T, Status>;
}

impl<T> Aliased<T> for Result<T, Status> {
    #[inline(always)]
    fn with_status(self) -> Self {
        self
    }
}

/// The status that carries a handler's error.
#[cold]
pub fn encode_error<C: Encode<E>, E>(error: E) -> Status {
    let carrier = encode::<C, E>(&error, "the handler's error").and_then(|payload| {
        let message = format!(
            "the handler returned an error of type {}",
            std::any::type_name::<E>()
        );
        let mut status = Status::with_details(Code::Unknown, message, payload.into_bytes());
        status
            .metadata_mut()
            .insert(MARK, MetadataValue::try_from(C::NAME)?);
        Ok(status)
    });
    carrier.unwrap_or_else(|failure| failure)
}

/// The handler's error if `status` carries one, or else the status.
#[cold]
pub fn decode_error<C: DecodeOwned<E>, E>(status: Status) -> CallError<E> {
    if status
        .metadata()
        .get(MARK)
        .is_none_or(|codec| codec != C::NAME)
    {
        return CallError::Status(status);
    }
    let payload = Payload::copy_from_slice(status.details());
    decode::<C, E>(payload, "the handler's error")
        .map_or_else(CallError::Status, CallError::Service)
}
