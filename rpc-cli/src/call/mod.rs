//! `ringcall call`: calls a method with JSON, and with no generated code.

mod any;
mod from_msgpack;
mod input;
mod json;
mod proto;
mod requests;
mod rust_type;
mod target;
mod to_msgpack;

use std::path::PathBuf;

use ringcall::codec::{Codec, MessagePack};
use ringcall::{Address, Body, Code, MetadataMap, Method, Payload, Request, Shape, Status};
use serde::Deserialize;
use serde::de::IntoDeserializer;

use self::target::{Format, Target};
use crate::failure::{Exit, Failure, Result};
use crate::output::{self, Output};
use crate::{client, nearest, values};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The server, as host:port or with a scheme such as rdma://
    #[arg(value_parser = values::address)]
    address: Address,
    /// Service/method, or any end of that which only one method has
    method: String,
    /// The request: JSON, @FILE, or - for standard input [default: {}]. A stream of requests that
    /// is not in it is read from standard input
    #[arg(value_name = "JSON", allow_negative_numbers = true)]
    request: Option<String>,
    /// Take the method from this .proto file, and not from the server's listing
    #[arg(long, value_name = "FILE")]
    proto: Vec<PathBuf>,
    /// A folder that imports start from [default: that of each --proto]
    #[arg(short = 'I', long, value_name = "FOLDER", requires = "proto")]
    include: Vec<PathBuf>,
    /// Call a trait's method without the server's listing: unary, client-streaming,
    /// server-streaming or bidirectional
    #[arg(long, conflicts_with = "proto", value_parser = shape)]
    shape: Option<Shape>,
    /// Show the server's metadata and trailers, on standard error
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    client: client::Options,
}

fn shape(text: &str) -> std::result::Result<Shape, serde::de::value::Error> {
    Shape::deserialize(text.into_deserializer())
}

pub(crate) async fn run(options: Options, output: Output) -> Result {
    let outcome = call(options, output).await;
    outcome.map_err(|failure| failure.or_invalid_argument(false))
}

async fn call(options: Options, output: Output) -> Result {
    let known = match options.shape {
        Some(shape) => Some(Target::of_shape(&options.method, shape)?),
        None if options.proto.is_empty() => None,
        None => Some(Target::in_files(
            &options.method,
            &options.proto,
            &options.include,
        )?),
    };
    let client = options.client.connect(&options.address).await?;
    let target = match known {
        Some(target) => target,
        None => Target::listed(&options.method, &client).await?,
    };
    let (body, mut sent) = requests::prepare(&target, options.request.as_deref())?;

    let show = |name: &str, metadata: &MetadataMap| {
        let entries = values::entries(metadata);
        match (options.verbose, output.json) {
            (false, _) => {}
            (true, true) => output::aside(serde_json::json!({ name: entries })),
            (true, false) => (entries.iter())
                .for_each(|(key, value)| output::aside(format_args!("{name}: {key}={value}"))),
        }
    };
    let mut failed = |status: Status| {
        show("trailers", status.metadata());
        let source = options.request.as_deref().unwrap_or_default();
        match sent.mistake() {
            Some(mistake) => mistake.or_invalid_argument(status.may_have_run()),
            None => explain(status, target.method, source, &sent.fields),
        }
    };

    let call = client
        .channel
        .call(target.method, Ok(Request::new(body)), |answer| answer);
    let call = match target.method.shape() {
        Shape::Unary => client.brief(call),
        _ => client.lasting(call),
    };
    let (metadata, body, _) = call.await.map_err(&mut failed)?.into_parts();
    show("metadata", &metadata);
    let mut replies = match body {
        Body::One(reply) => return output.line(decode(&target, reply)?),
        Body::Many(replies) => replies,
    };
    while let Some(reply) = replies.message().await.map_err(&mut failed)? {
        output.line(decode(&target, reply)?)?;
    }
    let trailers = replies.trailers().await.map_err(&mut failed)?;
    show("trailers", &trailers.unwrap_or_default());
    Ok(())
}

fn decode(target: &Target, reply: Payload) -> Result<String> {
    let json = match &target.format {
        Format::Proto(method) => proto::decode(method.output(), reply),
        Format::MessagePack(_) => from_msgpack::decode(reply),
    };
    json.map_err(|cause| Failure::new(Exit::Refused, format!("cannot show the reply: {cause}")))
}

/// The failure of the call, with the handler's own error or with what to write instead.
fn explain(status: Status, method: &Method, source: &str, fields: &[String]) -> Failure {
    let codec = status.metadata().get("ringcall-error");
    if codec.is_some_and(|codec| codec == MessagePack::NAME)
        && let Ok(json) = from_msgpack::decode(Payload::copy_from_slice(status.details()))
    {
        return Failure::call(status).with_value(json);
    }
    if status.code() == Code::Unimplemented && !status.may_have_run() {
        return Failure::call(status).advise(format!("check the name and the shape of {method}"));
    }
    // A listing does not reach inside the user's types, so there the server finds the mistakes.
    let cause = status
        .message()
        .strip_prefix("cannot decode ")
        .unwrap_or_default();
    let misfit = cause.starts_with(&format!("the request of {method}:"))
        || (cause.starts_with("a message of the stream:") && method.shape().streams_requests());
    if !misfit {
        return Failure::call(status);
    }
    let failure = input::blame(source, Failure::input(status.message()));
    let failure = failure.or_invalid_argument(status.may_have_run());
    advice(cause, fields)
        .into_iter()
        .fold(failure, Failure::advise)
}

/// What to write instead, given serde's complaint and the fields that were sent.
fn advice(cause: &str, fields: &[String]) -> Option<String> {
    let (right, _) = cause.split_once("missing field `")?.1.split_once('`')?;
    let others: Vec<_> = fields.iter().filter(|field| *field != right).collect();
    nearest::nearest(right, &others).map(|wrong| format!("should `{wrong}` be `{right}`?"))
}
