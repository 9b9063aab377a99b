//! Makes the body of a call from the user's JSON.

use ringcall::{Body, Payload, Status, Streaming};
use serde_json::Value;
use tokio::sync::oneshot;

use super::rust_type::RustType;
use super::target::{Format, Target};
use super::{input, proto, to_msgpack};
use crate::failure::{Failure, Result};
use crate::nearest;

/// The name in a listing of an argument whose fields stand among the others.
const FLATTENED: &str = "..";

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

/// `source` is the command's last argument, which holds JSON or says where to read it.
pub(super) fn prepare(target: &Target, source: Option<&str>) -> Result<(Body, Sent)> {
    let streamed = target.method.shape().streams_requests();
    let mut sent = Sent::default();
    let listed = match target.format.clone() {
        Format::MessagePack(listed) => listed,
        Format::Proto(method) => {
            let encode = move |value: &Value| proto::encode(method.input(), value);
            let body = match streamed {
                true => stream(None, source.unwrap_or(input::STDIN), encode, &mut sent),
                false => Body::One(
                    encode(&input::value(source.unwrap_or("{}"))?).map_err(Failure::input)?,
                ),
            };
            return Ok((body, sent));
        }
    };

    let method = target.method;
    let Value::Object(mut given) = input::value(source.unwrap_or("{}"))? else {
        let example = listed
            .iter()
            .flatten()
            .map(|(name, _)| format!("\"{name}\": …"));
        let example = example.collect::<Vec<_>>().join(", ");
        return Err(Failure::input(format!(
            "{method} takes its arguments by name, as {{{example}}}"
        )));
    };
    let (names, types): (Vec<_>, Vec<_>) = listed
        .iter()
        .flatten()
        .map(|(n, ty)| (&**n, RustType::parse(ty)))
        .unzip();
    let closed = listed.is_some() && !names.contains(&FLATTENED);
    if let Some(wrong) = given
        .keys()
        .find(|key| closed && !names.contains(&key.as_str()))
    {
        let advice = nearest::advice(wrong, &names);
        return Err(Failure::input(format!(
            "{method} has no argument `{wrong}`; {advice}"
        )));
    }
    let typed: Vec<_> = names.into_iter().zip(types).collect();
    let of_stream = typed.iter().find_map(|(name, ty)| match ty {
        RustType::Stream(item) => Some((*name, RustType::clone(item))),
        _ => None,
    });
    let inline = of_stream
        .as_ref()
        .and_then(|(name, _)| given.remove_entry(*name));
    let arguments = to_msgpack::arguments(&given, &typed).map_err(Failure::input)?;
    note_fields(&Value::Object(given), &mut sent.fields);
    if !streamed {
        return Ok((Body::One(arguments), sent));
    }

    let item = of_stream.map_or(RustType::Other, |(_, item)| item);
    let encode = move |value: &Value| to_msgpack::message(value, &item);
    let body = match inline {
        Some((name, Value::Array(items))) => {
            let bad = |cause| Failure::input(format!("{cause}, in `{name}`"));
            let items = items.iter().map(|item| encode(item).map_err(bad));
            let all = [Ok(arguments)]
                .into_iter()
                .chain(items)
                .collect::<Result<Vec<_>>>()?;
            Body::Many(Streaming::iter(all))
        }
        Some((name, _)) => {
            return Err(Failure::input(format!(
                "`{name}` is a stream: give an array, or leave it out and use standard input"
            )));
        }
        None if source == Some(input::STDIN) => {
            return Err(Failure::input(
                "standard input cannot hold both the arguments and the stream; put the stream among the arguments, as an array",
            ));
        }
        None => stream(Some(arguments), input::STDIN, encode, &mut sent),
    };
    Ok((body, sent))
}

/// `first`, and then each value of `source` as it comes. A mistake cancels the call, so that the
/// server does not take a part of the stream for the whole.
fn stream(
    first: Option<Payload>,
    source: &str,
    encode: impl Fn(&Value) -> std::result::Result<Payload, String> + Send + 'static,
    sent: &mut Sent,
) -> Body {
    let (sender, payloads) = Streaming::channel(1);
    let (report, mistake) = oneshot::channel();
    sent.mistake = Some(mistake);
    let (source, runtime) = (source.to_owned(), tokio::runtime::Handle::current());
    // Not one of tokio's threads: the program must be able to end while this waits for input.
    std::thread::spawn(move || {
        let send = |payload| runtime.block_on(sender.send(payload)).is_ok();
        let feed = || -> Result {
            first.map(send);
            for (number, value) in (1_u64..).zip(input::values(&source)?) {
                let bad =
                    |cause| Failure::input(format!("message {number} of the stream: {cause}"));
                if !send(encode(&value?).map_err(bad)?) {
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

fn note_fields(value: &Value, fields: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| note_fields(item, fields)),
        Value::Object(members) => {
            fields.extend(members.keys().cloned());
            members
                .values()
                .for_each(|member| note_fields(member, fields));
        }
        _ => {}
    }
}
