//! Metadata, statuses and method names as protobuf messages.

use std::fmt::Display;

use bytes::{BufMut, Bytes};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::frame::violation;
use crate::memory::{Payload, PayloadWriter};
use crate::types::{Code, MetadataMap, Method, Shape, Status};

/// The body of headers or trailers. Headers use only `metadata`.
#[derive(Message)]
struct Fields {
    /// Written by [`encode_metadata`], and empty until it is read.
    #[prost(message, repeated, tag = "1")]
    metadata: Vec<Pair>,
    #[prost(int32, tag = "2")]
    code: i32,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(bytes = "bytes", tag = "4")]
    details: Bytes,
    #[prost(bool, tag = "5")]
    never_ran: bool,
}

#[derive(Message)]
struct Pair {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

/// Writes each entry as a [`Pair`] of [`Fields`], without copying it into one. The result is in
/// one piece.
pub(super) fn encode_metadata(metadata: &MetadataMap) -> Payload {
    let mut writer = PayloadWriter::new();
    let open = |tag, len, writer: &mut PayloadWriter| {
        encode_key(tag, WireType::LengthDelimited, writer);
        encode_varint(len as u64, writer);
    };
    let field_len = |len| 1 + prost::length_delimiter_len(len) + len;
    for (key, value) in metadata.pairs() {
        open(
            1,
            field_len(key.len()) + field_len(value.len()),
            &mut writer,
        );
        for (tag, bytes) in [(1, key.as_bytes()), (2, value)] {
            open(tag, bytes.len(), &mut writer);
            writer.put_slice(bytes);
        }
    }
    writer.finish()
}

/// Encodes `status`. One that is over `limit` keeps its code and the start of its message.
pub(super) fn encode_status(status: &Status, limit: usize) -> Payload {
    let mut fields = Fields {
        metadata: Vec::new(),
        code: status.code().into(),
        message: status.message().into(),
        details: Bytes::copy_from_slice(status.details()),
        never_ran: !status.may_have_run(),
    };
    let mut metadata = encode_metadata(status.metadata());
    let size = metadata.len() + fields.encoded_len();
    if size > limit {
        let start: String = fields.message.chars().take(512).collect();
        fields.message = format!(
            "{start} [cut short: the status is {size} bytes, and max_metadata_size is {limit}]"
        );
        metadata = Payload::default();
        fields.details.clear();
        if status.code() == Code::Ok {
            fields.code = Code::ResourceExhausted.into();
        }
    }
    Payload::copy_from_slice(&[metadata.pieces().0, &fields.encode_to_vec()].concat())
}

fn decode(mut payload: Payload) -> Result<(MetadataMap, Fields), Status> {
    let bad = |error: &dyn Display| violation(format_args!("bad metadata: {error}"));
    let mut fields: Fields = payload.decode_protobuf().map_err(|error| bad(&error))?;
    let mut metadata = MetadataMap::new();
    for Pair { key, value } in std::mem::take(&mut fields.metadata) {
        metadata
            .append_pair(&key, value)
            .map_err(|error| bad(&error))?;
    }
    Ok((metadata, fields))
}

pub(super) fn decode_metadata(payload: Payload) -> Result<MetadataMap, Status> {
    Ok(decode(payload)?.0)
}

pub(super) fn decode_status(payload: Payload) -> Result<Status, Status> {
    let (metadata, fields) = decode(payload)?;
    let code = Code::from_i32(fields.code);
    let status = Status::with_details_and_metadata(code, fields.message, fields.details, metadata);
    Ok(status.with_may_have_run(!fields.never_ran))
}

/// A method as a client describes it.
#[derive(Message)]
pub(crate) struct Binding {
    #[prost(string, tag = "1")]
    pub(crate) service: String,
    #[prost(string, tag = "2")]
    pub(crate) name: String,
    #[prost(string, tag = "3")]
    pub(crate) codec: String,
    #[prost(bool, tag = "4")]
    streams_requests: bool,
    #[prost(bool, tag = "5")]
    streams_replies: bool,
    #[prost(bool, tag = "6")]
    pub(super) ordered: bool,
    #[prost(bool, tag = "7")]
    pub(crate) one_way: bool,
}

impl Binding {
    pub(super) fn of(method: &Method) -> Self {
        Self {
            service: method.service().into(),
            name: method.name().into(),
            codec: method.codec().into(),
            streams_requests: method.shape().streams_requests(),
            streams_replies: method.shape().streams_replies(),
            ordered: method.ordered,
            one_way: method.one_way,
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape::new(self.streams_requests, self.streams_replies)
    }
}
