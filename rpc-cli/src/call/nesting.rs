//! Limits how deeply a protobuf message nests. prost's own limit starts afresh inside each `Any`.

use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use ringcall::Bytes;
use ringcall::codec::MAX_DEPTH;
use ringcall::prost_types::Any;

/// Writing an `Any` as JSON keeps copies of all that is inside it, so each level multiplies memory.
const MAX_ANYS: usize = 16;

pub(super) fn check(message: &DynamicMessage) -> Result<(), String> {
    Depth::default().message(message)
}

/// What is around a value.
#[derive(Clone, Copy, Default)]
struct Depth {
    messages: usize,
    anys: usize,
}

impl Depth {
    fn message(mut self, message: &DynamicMessage) -> Result<(), String> {
        self.messages += 1;
        if self.messages > MAX_DEPTH {
            return Err(format!("messages nest more than {MAX_DEPTH} deep"));
        }
        if message.descriptor().full_name() == "google.protobuf.Any" {
            self.anys += 1;
            if self.anys > MAX_ANYS {
                return Err(format!("`Any` nests more than {MAX_ANYS} deep"));
            }
            return unpack(message).map_or(Ok(()), |contents| self.message(&contents));
        }
        let fields = message.fields().map(|(_, value)| value);
        let extensions = message.extensions().map(|(_, value)| value);
        fields
            .chain(extensions)
            .try_for_each(|value| self.value(value))
    }

    fn value(self, value: &Value) -> Result<(), String> {
        match value {
            Value::Message(message) => self.message(message),
            Value::List(items) => items.iter().try_for_each(|item| self.value(item)),
            Value::Map(entries) => entries.values().try_for_each(|value| self.value(value)),
            _ => Ok(()),
        }
    }
}

/// What an `Any` holds. If that cannot be read, writing the JSON stops there too, and says why.
fn unpack(message: &DynamicMessage) -> Option<DynamicMessage> {
    let any: Any = message.transcode_to().ok()?;
    let (_, name) = any.type_url.rsplit_once('/')?;
    let descriptor = message
        .descriptor()
        .parent_pool()
        .get_message_by_name(name)?;
    DynamicMessage::decode(descriptor, Bytes::from(any.value)).ok()
}
