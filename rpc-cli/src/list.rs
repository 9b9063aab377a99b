//! `ringcall list`: shows a server's services and methods.

use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor, MethodDescriptor};
use ringcall::inspect::{self, Listed, Listing};
use ringcall::{Address, Shape};
use serde::Serialize;

use crate::failure::{Exit, Failure, Result};
use crate::output::Output;
use crate::{client, values};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The server, as host:port or with a scheme such as rdma://
    #[arg(value_parser = values::address)]
    address: Address,
    #[command(flatten)]
    client: client::Options,
}

/// A method of either kind. The arguments of a `.proto` method are the fields of its request.
#[derive(Serialize)]
struct Row<'a> {
    service: &'a str,
    name: &'a str,
    shape: Shape,
    codec: &'a str,
    request: Option<String>,
    arguments: Option<Vec<Argument>>,
    returns: Option<String>,
}

#[derive(Serialize)]
struct Argument {
    name: String,
    r#type: String,
}

pub(crate) async fn run(options: Options, output: Output) -> Result {
    let client = options.client.connect(&options.address).await?;
    let listing = client.brief(inspect::list(&client.channel)).await;
    let listing = listing.map_err(Failure::call)?;
    let pools = pools(&listing)?;
    let rows: Vec<_> = listing
        .methods
        .iter()
        .map(|m| Row::new(m, &pools))
        .collect();
    for service in rows.chunk_by(|a, b| (a.service, a.codec) == (b.service, b.codec)) {
        output.text(format_args!(
            "{} ({})",
            service[0].service, service[0].codec
        ))?;
        for row in service {
            output.text(format_args!("  {}{}", row.name, row.signature()))?;
        }
    }
    output.data(&serde_json::json!({ "methods": rows }))
}

/// The descriptors of a listing.
pub(crate) fn pools(listing: &Listing) -> Result<Vec<DescriptorPool>> {
    let pools = listing
        .descriptors
        .iter()
        .map(|set| ringcall_codegen::load_descriptor_set(set));
    let bad = |e| {
        Failure::new(
            Exit::Refused,
            format!("the server's descriptors are bad: {e}"),
        )
    };
    pools.map(|pool| pool.map_err(bad)).collect()
}

pub(crate) fn descriptor(method: &Listed, pools: &[DescriptorPool]) -> Option<MethodDescriptor> {
    let services = pools
        .iter()
        .filter_map(|p| p.get_service_by_name(&method.service));
    services
        .into_iter()
        .find_map(|service| service.methods().find(|m| m.name() == method.name))
}

impl<'a> Row<'a> {
    fn new(method: &'a Listed, pools: &[DescriptorPool]) -> Self {
        let (mut request, mut returns) = (None, method.returns.clone());
        let mut arguments = method.arguments.clone();
        if let Some(proto) = descriptor(method, pools) {
            let side = |message: MessageDescriptor, streamed| {
                format!(
                    "{}{}",
                    if streamed { "stream " } else { "" },
                    message.full_name()
                )
            };
            request = Some(side(proto.input(), proto.is_client_streaming()));
            returns = Some(side(proto.output(), proto.is_server_streaming()));
            let field = |f: FieldDescriptor| (f.json_name().into(), field_type(&f));
            arguments = Some(proto.input().fields().map(field).collect());
        }
        let argument = |(name, r#type)| Argument { name, r#type };
        Self {
            service: &method.service,
            name: &method.name,
            shape: method.shape,
            codec: &method.codec,
            request,
            arguments: arguments.map(|list| list.into_iter().map(argument).collect()),
            returns,
        }
    }

    fn signature(&self) -> String {
        let (Some(arguments), Some(returns)) = (&self.arguments, &self.returns) else {
            return format!(": {:?}", self.shape);
        };
        let arguments = arguments
            .iter()
            .map(|a| format!("{}: {}", a.name, a.r#type));
        let arguments = arguments.collect::<Vec<_>>().join(", ");
        match &self.request {
            Some(request) => format!("({request} {{{arguments}}}) -> {returns}"),
            None => format!("({arguments}) -> {returns}"),
        }
    }
}

fn field_type(field: &FieldDescriptor) -> String {
    let name = |kind| match kind {
        Kind::Message(message) => message.full_name().to_owned(),
        Kind::Enum(values) => values.full_name().to_owned(),
        scalar => format!("{scalar:?}"),
    };
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            let sides: Vec<_> = entry.fields().map(|side| name(side.kind())).collect();
            format!("map<{}>", sides.join(", "))
        }
        kind if field.is_list() => format!("repeated {}", name(kind)),
        kind => name(kind),
    }
}
