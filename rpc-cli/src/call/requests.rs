//! Makes the body of a call from the user's JSON.

use prost_reflect::MessageDescriptor;
use ringcall::{Body, Payload, Status, Streaming};
use tokio::sync::oneshot;

use super::json::Json;
use super::rust_type::RustType;
use super::target::{Format, Target};
use super::{input, proto, to_msgpack};
use crate::failure::{Failure, Result};
use crate::nearest;

/// The name in a listing of an argument whose fields stand among the others.
const FLATTENED: &str = "..";

/// The key that lets the entries after it go into a flattened map.
const FLATTENS: &str = "\0";

/// What it takes to explain a failure of the call.
#[derive(Default)]
pub(super) struct Sent {
    /// The names of the fields in the arguments, at any depth.
    pub(super) fields: Vec<String>,
    mistake: Option<oneshot::Receiver<Failure>>,
}

impl Sent {
    /// What was wrong with the stream's input, if that ended the call.
    pub(super) fn mistake(&mut self) -> Option<Failure> {
        self.mistake.take()?.try_recv().ok()
    }
}

/// The type of the messages of a stream.
enum Item {
    Proto(MessageDescriptor),
    Rust(RustType),
}

impl Item {
    fn encode(&self, value: &Json) -> std::result::Result<Payload, String> {
        match self {
            Self::Proto(message) => proto::encode(message.clone(), value),
            Self::Rust(ty) => to_msgpack::message(value, ty),
        }
    }

    /// Whether JSON may write one as an array, if that is known.
    fn is_array(&self) -> Option<bool> {
        match self {
            Self::Proto(message) => Some(matches!(
                message.full_name(),
                "google.protobuf.ListValue" | "google.protobuf.Value"
            )),
            Self::Rust(ty) => ty.is_array(),
        }
    }
}

/// `source` is the command's last argument, which holds JSON or says where to read it.
pub(super) fn prepare(target: &Target, source: Option<&str>) -> Result<(Body, Sent)> {
    let mut sent = Sent::default();
    let body = match &target.format {
        Format::Proto(method) if method.is_client_streaming() => {
            let source = source.unwrap_or(input::STDIN);
            stream(None, source, Item::Proto(method.input()), &mut sent)
        }
        format => {
            let source = source.unwrap_or("{}");
            let request = input::value(source)?;
            let body = match format {
                Format::Proto(method) => proto::encode(method.input(), &request).map(Body::One),
                Format::MessagePack(listed) => {
                    of_trait(target, listed.as_deref(), request, source, &mut sent)
                }
            };
            body.map_err(|cause| input::blame(source, Failure::input(cause)))?
        }
    };
    Ok((body, sent))
}

/// The body for a trait's method, whose arguments are `listed` with their types if they are known.
fn of_trait(
    target: &Target,
    listed: Option<&[(String, String)]>,
    request: Json,
    source: &str,
    sent: &mut Sent,
) -> std::result::Result<Body, String> {
    let (method, streamed) = (target.method, target.method.shape().streams_requests());
    let typed = listed
        .into_iter()
        .flatten()
        .map(|(name, ty)| (&**name, RustType::parse(ty)));
    let typed: Vec<_> = typed.collect();
    let names: Vec<_> = typed.iter().map(|(name, _)| *name).collect();
    let of_stream = typed.iter().find_map(|(name, ty)| match ty {
        RustType::Stream(item) => Some((*name, RustType::clone(item))),
        _ => None,
    });
    let (stream_name, item) = of_stream.unzip();
    note_fields(&request, &mut sent.fields);

    let (mut given, inline) = match request {
        Json::Object(mut given) => {
            let position = given
                .iter()
                .position(|(name, _)| Some(&**name) == stream_name);
            let inline = position.map(|position| given.remove(position).1);
            (given, inline)
        }
        Json::Array(_) if streamed => (Vec::new(), Some(request)),
        _ => {
            let example =
                Vec::from_iter(names.iter().map(|name| format!("\"{name}\": …"))).join(", ");
            return Err(format!(
                "{method} takes its arguments by name, as {{{example}}}"
            ));
        }
    };
    let closed = listed.is_some() && !names.contains(&FLATTENED);
    if let Some((wrong, _)) = given
        .iter()
        .find(|(name, _)| closed && !names.contains(&&**name))
    {
        let advice = nearest::advice(wrong, &names);
        return Err(format!("{method} has no argument `{wrong}`; {advice}"));
    }
    if !closed {
        given.insert(0, (FLATTENS.into(), Json::Null));
    }
    let arguments = to_msgpack::arguments(&given, &typed)?;
    let item = Item::Rust(item.unwrap_or(RustType::Other));
    match inline {
        _ if !streamed => Ok(Body::One(arguments)),
        Some(Json::Array(items)) => {
            let items = (1..).zip(&items).map(|(number, value)| numbered(&item, number, value));
            let all: std::result::Result<Vec<_>, _> = [Ok(arguments)].into_iter().chain(items).collect();
            Ok(Body::Many(Streaming::iter(all?)))
        }
        Some(_) => Err(format!(
            "`{}` is a stream: give an array, or leave it out and use standard input",
            stream_name.unwrap_or_default()
        )),
        None if source == input::STDIN => Err(
            "standard input cannot hold both the arguments and the stream; put the stream among the arguments, as an array".into(),
        ),
        None => Ok(stream(Some(arguments), input::STDIN, item, sent)),
    }
}

fn numbered(item: &Item, number: u64, value: &Json) -> std::result::Result<Payload, String> {
    (item.encode(value)).map_err(|cause| format!("message {number} of the stream: {cause}"))
}

/// The messages of `source`: its values, or the items of an array that stands for them.
fn messages(source: &str, item: &Item) -> Result<impl Iterator<Item = Result<Json>> + use<>> {
    let mut values = input::values(source)?.fuse().peekable();
    let start = match (values.next().transpose()?, item.is_array()) {
        (Some(Json::Array(items)), Some(false)) => items,
        (Some(Json::Array(items)), None) if values.peek().is_none() => items,
        (first, _) => Vec::from_iter(first),
    };
    Ok(start.into_iter().map(Ok).chain(values))
}

/// `first`, and then each message of `source` as it comes. A mistake cancels the call, so that the
/// server does not take a part of the stream for the whole.
fn stream(first: Option<Payload>, source: &str, item: Item, sent: &mut Sent) -> Body {
    let (sender, payloads) = Streaming::channel(1);
    let (report, mistake) = oneshot::channel();
    sent.mistake = Some(mistake);
    let (source, runtime) = (source.to_owned(), tokio::runtime::Handle::current());
    // Not one of tokio's threads: the program must be able to end while this waits for input.
    std::thread::spawn(move || {
        let send = |payload| runtime.block_on(sender.send(payload)).is_ok();
        let feed = || -> Result {
            first.map(send);
            for (number, value) in (1..).zip(messages(&source, &item)?) {
                let bad = |cause| input::blame(&source, Failure::input(cause));
                if !send(numbered(&item, number, &value?).map_err(bad)?) {
                    break;
                }
            }
            Ok(())
        };
        if let Err(failure) = feed() {
            let _ = report.send(failure);
            runtime.block_on(sender.fail(Status::cancelled("the input is bad")));
        }
    });
    Body::Many(payloads)
}

fn note_fields(value: &Json, fields: &mut Vec<String>) {
    match value {
        Json::Array(items) => items.iter().for_each(|item| note_fields(item, fields)),
        Json::Object(members) => {
            for (name, member) in members {
                fields.push(name.clone());
                note_fields(member, fields);
            }
        }
        _ => {}
    }
}
