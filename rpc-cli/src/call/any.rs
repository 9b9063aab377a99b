//! Looks inside each `Any` of a protobuf message, where prost's limit on nesting starts afresh.

use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use ringcall::Bytes;
use ringcall::codec::{Error, MAX_DEPTH};
use ringcall::prost::Message;
use ringcall::prost_types::Any;

/// Writing an `Any` as JSON keeps copies of all that is inside it, so each level multiplies memory.
const MAX_ANYS: usize = 16;

/// Refuses a message that nests too deeply.
pub(super) fn check(message: &mut DynamicMessage) -> Result<(), Error> {
    Walk::default().message(message)
}

/// The message's JSON. An `Any` that cannot be read is shown as its type URL and its bytes.
pub(super) fn to_json(mut message: DynamicMessage) -> Result<String, Error> {
    // prost-reflect has no such form, but writes one like it for an `Any` of a `BytesValue`.
    let disguise = format!("{:x}/google.protobuf.BytesValue", fastrand::u128(..));
    let walk = Walk {
        disguise: Some(&disguise),
        ..Walk::default()
    };
    walk.message(&mut message)?;
    Ok(serde_json::to_string(&message)?.replace(&disguise, ""))
}

#[derive(Clone, Copy, Default)]
struct Walk<'a> {
    /// How many of each are around the value.
    messages: usize,
    anys: usize,
    /// What to put after the type URL of an `Any` that cannot be read, if that is no error.
    disguise: Option<&'a str>,
}

impl Walk<'_> {
    fn message(mut self, message: &mut DynamicMessage) -> Result<(), Error> {
        self.messages += 1;
        if self.messages > MAX_DEPTH {
            return Err(format!("messages nest more than {MAX_DEPTH} deep").into());
        } else if message.descriptor().full_name() == "google.protobuf.Any" {
            return self.any(message);
        }
        (message.fields_mut()).try_for_each(|(_, value)| self.value(value))?;
        (message.extensions_mut()).try_for_each(|(_, value)| self.value(value))
    }

    fn value(self, value: &mut Value) -> Result<(), Error> {
        match value {
            Value::Message(message) => self.message(message),
            Value::List(items) => items.iter_mut().try_for_each(|item| self.value(item)),
            Value::Map(entries) => entries.values_mut().try_for_each(|value| self.value(value)),
            _ => Ok(()),
        }
    }

    fn any(self, message: &mut DynamicMessage) -> Result<(), Error> {
        let mut any: Any = message.transcode_to()?;
        match (self.contents(&any, message), self.disguise) {
            (Ok(contents), _) => any.value = contents.encode_to_vec(),
            (Err(error), None) => return Err(error),
            (Err(_), Some(disguise)) => {
                any.type_url += disguise;
                any.value = any.value.encode_to_vec();
            }
        }
        Ok(message.transcode_from(&any)?)
    }

    /// What an `Any` holds, if JSON can show it.
    fn contents(mut self, any: &Any, message: &DynamicMessage) -> Result<DynamicMessage, Error> {
        self.anys += 1;
        if self.anys > MAX_ANYS {
            return Err(format!("`Any` nests more than {MAX_ANYS} deep").into());
        }
        let name = any.type_url.rsplit_once('/').map(|(_, name)| name);
        let ty = name.and_then(|name| message.descriptor().parent_pool().get_message_by_name(name));
        let ty = ty.ok_or_else(|| format!("the type `{}` is unknown", any.type_url))?;
        let mut contents = DynamicMessage::decode(ty, Bytes::from(any.value.clone()))?;
        self.message(&mut contents)?;
        serde_json::to_writer(std::io::sink(), &contents)?;
        Ok(contents)
    }
}
