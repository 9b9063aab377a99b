//! Conversions to and from the types of tonic and `http`.

use http::HeaderMap;

use super::headers;
use crate::types::{Code, MetadataMap, Status};

impl MetadataMap {
    /// The metadata among `headers`. HTTP's and gRPC's own headers are left out, as are entries
    /// that break the rules of metadata. Values of `-bin` keys are decoded from base64.
    pub fn from_headers(headers: HeaderMap) -> Self {
        headers::to_metadata(&headers)
    }

    /// The headers that gRPC sends for this metadata.
    ///
    /// # Panics
    /// If it has more keys, or a longer one, than a `HeaderMap` can hold.
    pub fn into_headers(self) -> HeaderMap {
        headers::encode(&self).unwrap_or_else(|status| panic!("{}", status.message()))
    }
}

impl From<tonic::Code> for Code {
    fn from(code: tonic::Code) -> Self {
        Self::from_i32(code.into())
    }
}

impl From<Code> for tonic::Code {
    fn from(code: Code) -> Self {
        Self::from_i32(code.into())
    }
}

impl From<tonic::Status> for Status {
    fn from(status: tonic::Status) -> Self {
        let details = status.details().to_vec().into();
        let metadata = headers::to_metadata(status.metadata().as_ref());
        Self::with_details_and_metadata(status.code().into(), status.message(), details, metadata)
    }
}

impl From<Status> for tonic::Status {
    fn from(status: Status) -> Self {
        let (code, details) = (status.code().into(), status.details().to_vec().into());
        let (message, headers) = match headers::encode(status.metadata()) {
            Ok(headers) => (status.message().into(), headers),
            Err(cause) => (headers::marked(&status, &cause), HeaderMap::new()),
        };
        let metadata = tonic::metadata::MetadataMap::from_headers(headers);
        Self::with_details_and_metadata(code, message, details, metadata)
    }
}
