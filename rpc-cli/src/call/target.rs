//! Finds the method that the user means, and the form of its messages.

use std::path::PathBuf;

use prost_reflect::{DescriptorPool, MethodDescriptor};
use ringcall::codec::{Codec, MessagePack, Prost};
use ringcall::{Code, Method, Shape, inspect};

use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::{list, nearest};

#[derive(Clone)]
pub(super) struct Target {
    pub(super) method: &'static Method,
    pub(super) format: Format,
}

#[derive(Clone)]
pub(super) enum Format {
    Proto(MethodDescriptor),
    /// With the names and types of the arguments, if they are known.
    MessagePack(Option<Vec<(String, String)>>),
}

impl Target {
    fn new(service: &str, name: &str, shape: Shape, format: Format) -> Self {
        let codec = match format {
            Format::Proto(_) => Prost::NAME,
            Format::MessagePack(_) => MessagePack::NAME,
        };
        // A channel takes methods that last as long as the program, which makes only this one.
        let method = Method::new(
            service.to_owned().leak(),
            name.to_owned().leak(),
            shape,
            codec,
        );
        let method = Box::leak(Box::new(method));
        Self { method, format }
    }

    /// An `Any` may hold the types of `others`, and the well-known ones, without an import.
    fn proto(method: MethodDescriptor, others: &[DescriptorPool]) -> Self {
        let mut pool = method.parent_pool().clone();
        for file in others
            .iter()
            .chain([&DescriptorPool::global()])
            .flat_map(DescriptorPool::files)
        {
            // A file that disagrees with the method's own is left out.
            let _ = pool.decode_file_descriptor_proto(&file.encode_to_vec()[..]);
        }
        let service = pool.get_service_by_name(method.parent_service().full_name());
        let widened = service.and_then(|service| service.methods().nth(method.index()));
        let method = widened.unwrap_or(method);
        let shape = Shape::new(method.is_client_streaming(), method.is_server_streaming());
        let format = Format::Proto(method.clone());
        Self::new(
            method.parent_service().full_name(),
            method.name(),
            shape,
            format,
        )
    }

    /// A trait's method of which only the shape is known.
    pub(super) fn of_shape(wanted: &str, shape: Shape) -> Result<Self> {
        let incomplete = || {
            Failure::input(format!(
                "with --shape, write `{wanted}` in full, as Service/method"
            ))
        };
        let parts = wanted.trim_start_matches('/').rsplit_once('/');
        let (service, name) = parts
            .or_else(|| wanted.rsplit_once('.'))
            .ok_or_else(incomplete)?;
        Ok(Self::new(service, name, shape, Format::MessagePack(None)))
    }

    pub(super) fn in_files(wanted: &str, files: &[PathBuf], includes: &[PathBuf]) -> Result<Self> {
        let pool = ringcall_codegen::load_protos(files, includes);
        let pool = pool.map_err(|error| Failure::input(error.to_string()))?;
        let services = pool.services();
        let mut methods: Vec<_> = services
            .flat_map(|s| s.methods().collect::<Vec<_>>())
            .collect();
        let names = methods
            .iter()
            .map(|m| format!("{}/{}", m.parent_service().full_name(), m.name()));
        let index = choose(wanted, &names.collect::<Vec<_>>())?;
        Ok(Self::proto(methods.swap_remove(index), &[]))
    }

    pub(super) async fn listed(wanted: &str, client: &Client) -> Result<Self> {
        let listing = client.brief(inspect::list(&client.channel)).await;
        let listing = listing.map_err(|status| match status.code() {
            Code::Unavailable | Code::DeadlineExceeded => Failure::call(status),
            _ => Failure::call(status).advise(
                "to call with no listing, give --proto FILE, or --shape for a trait's method",
            ),
        })?;
        let names = listing
            .methods
            .iter()
            .map(|m| format!("{}/{}", m.service, m.name));
        let names: Vec<_> = names.collect();
        let index = choose(wanted, &names)?;
        let (method, name) = (&listing.methods[index], &names[index]);
        match &*method.codec {
            MessagePack::NAME => {
                let format = Format::MessagePack(method.arguments.clone());
                Ok(Self::new(
                    &method.service,
                    &method.name,
                    method.shape,
                    format,
                ))
            }
            Prost::NAME => {
                let undescribed = || {
                    Failure::input(format!(
                        "the server has no descriptors of {name}; describe it with --proto FILE"
                    ))
                };
                let pools = list::pools(&listing)?;
                let descriptor = list::descriptor(method, &pools).ok_or_else(undescribed)?;
                Ok(Self::proto(descriptor, &pools))
            }
            codec => Err(Failure::input(format!(
                "{name} has the codec `{codec}`, which cannot be made from JSON; call it from Rust"
            ))),
        }
    }
}

/// The position of the one name, written `package.Service/method`, that is or ends in `wanted`.
fn choose(wanted: &str, names: &[String]) -> Result<usize> {
    let wanted = wanted.trim_start_matches(['/', '.']);
    if let Some(index) = names.iter().position(|name| name == wanted) {
        return Ok(index);
    }
    let dotted = |name: &str| format!(".{}", name.replace('/', "."));
    let fits = |index: &usize| dotted(&names[*index]).ends_with(&dotted(wanted));
    match *(0..names.len()).filter(fits).collect::<Vec<_>>() {
        [index] => Ok(index),
        [] => {
            // Each name is cut to as many parts as the user wrote, so that like is compared with like.
            let parts = wanted.split(['/', '.']).count();
            let start = |name: &str| {
                name.rmatch_indices(['/', '.'])
                    .nth(parts - 1)
                    .map_or(0, |(at, _)| at + 1)
            };
            let ends: Vec<_> = names.iter().map(|name| &name[start(name)..]).collect();
            let advice = match nearest::nearest(wanted, &ends) {
                Some(_) => nearest::advice(wanted, &ends),
                None => nearest::advice(wanted, names),
            };
            Err(Failure::input(format!("no method `{wanted}`; {advice}")))
        }
        ref several => {
            let several: Vec<_> = several.iter().map(|index| &names[*index]).collect();
            Err(Failure::input(format!(
                "`{wanted}` could be {}",
                nearest::either(&several)
            )))
        }
    }
}
