//! Protocol Buffers to and from their canonical JSON.

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor};
use ringcall::prost::Message;
use ringcall::{Bytes, Payload};
use serde_json::Value;
use serde_path_to_error::{Deserializer, Track};

use super::any;
use super::json::Json;
use crate::nearest::advice;

pub(super) fn encode(message: MessageDescriptor, value: &Json) -> Result<Payload, String> {
    let value = &value.to_value().map_err(|error| error.to_string())?;
    let mut track = Track::new();
    match DynamicMessage::deserialize(message.clone(), Deserializer::new(value, &mut track)) {
        Ok(mut message) => {
            any::check(&mut message).map_err(|error| error.to_string())?;
            Ok(Bytes::from(message.encode_to_vec()).into())
        }
        Err(error) => Err(
            wrong_name(&Kind::Message(message.clone()), value).unwrap_or_else(|| {
                match track.path().to_string().as_str() {
                    "." => format!("bad {}: {error}", message.full_name()),
                    path => format!("bad `{path}` in {}: {error}", message.full_name()),
                }
            }),
        ),
    }
}

pub(super) fn decode(
    message: MessageDescriptor,
    payload: Payload,
) -> Result<String, ringcall::codec::Error> {
    any::to_json(DynamicMessage::decode(message, payload.into_reader())?)
}

/// Describes the first name in `value` that is no field or enum value of its type.
fn wrong_name(kind: &Kind, value: &Value) -> Option<String> {
    match (kind, value) {
        (Kind::Enum(values), Value::String(name)) if values.get_value_by_name(name).is_none() => {
            let names: Vec<_> = values
                .values()
                .map(|value| value.name().to_owned())
                .collect();
            Some(format!(
                "{} has no value `{name}`; {}",
                values.full_name(),
                advice(name, &names)
            ))
        }
        // The well-known types have forms of their own.
        (Kind::Message(message), Value::Object(members))
            if message.package_name() != "google.protobuf" =>
        {
            members.iter().find_map(|(name, member)| {
                let field = message.get_field_by_json_name(name);
                match field.or_else(|| message.get_field_by_name(name)) {
                    Some(field) => wrong_name_in_field(&field, member),
                    None if message.get_extension_by_json_name(name).is_some() => None,
                    None => {
                        let snake = name.contains('_');
                        let spelling = |f: FieldDescriptor| {
                            String::from(if snake { f.name() } else { f.json_name() })
                        };
                        let names: Vec<_> = message.fields().map(spelling).collect();
                        Some(format!(
                            "{} has no field `{name}`; {}",
                            message.full_name(),
                            advice(name, &names)
                        ))
                    }
                }
            })
        }
        _ => None,
    }
}

fn wrong_name_in_field(field: &FieldDescriptor, value: &Value) -> Option<String> {
    match (field.kind(), value) {
        (Kind::Message(entry), Value::Object(entries)) if field.is_map() => {
            let kind = entry.get_field_by_name("value")?.kind();
            entries.values().find_map(|value| wrong_name(&kind, value))
        }
        (kind, Value::Array(items)) => items.iter().find_map(|item| wrong_name(&kind, item)),
        (kind, _) => wrong_name(&kind, value),
    }
}
